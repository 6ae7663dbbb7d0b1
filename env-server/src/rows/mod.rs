//! Reads named fields from a JSONL, JSON or CSV file, as people and spreadsheets save them.
//!
//! A file gives the rows that its author meant, or a [`Flaw`] with the line to look at. Time is linear in its size,
//! and the text is held once: a cell is a place in it.

pub(crate) mod json;
mod spill;
mod table;
#[cfg(test)]
mod tests;
pub(crate) mod text;

use std::{borrow::Cow, fmt::Display, path::Path};

use troupe_input::{InputError, nearest};

/// The two fields that are read from every row.
pub(crate) type Fields<'a> = [&'a str; 2];

/// A file's rows, each with its cells in the order of the fields asked for. There is at least one.
#[derive(Debug)]
pub(crate) struct Rows {
    text: String,
    pub rows: Vec<[Cell; 2]>,
    /// `None` for JSON.
    separator: Option<char>,
}

/// Small, since a file may have tens of millions.
#[derive(Clone, Debug)]
pub(crate) struct Cell {
    start: usize,
    length: u32,
    line: u32,
}

impl Cell {
    /// The cell `part`, which is a slice of `text` and lacks any quotes that a table gave it.
    fn new(text: &str, part: &str, line: usize) -> Self {
        let [length, line] = [part.len(), line].map(|count| u32::try_from(count).unwrap_or(u32::MAX));
        Self { start: offset(text, part), length, line }
    }

    pub fn line(&self) -> usize {
        self.line as usize
    }
}

#[derive(Debug)]
pub(crate) enum Value<'a> {
    /// From a table, which has no types.
    Untyped(Cow<'a, str>),
    /// Left as written, so that no number is rounded.
    Json(&'a str),
}

impl Rows {
    pub fn value(&self, cell: &Cell) -> Value<'_> {
        let (before, rest) = self.text.split_at(cell.start);
        let written = rest.get(..cell.length as usize).unwrap_or(rest);
        if self.separator.is_some() {
            Value::Untyped(table::unescaped(written, before.ends_with('"')))
        } else {
            Value::Json(written)
        }
    }

    /// Spreadsheets avoid commas between cells where the decimal mark is one, so `1,500` could then mean either thing.
    pub fn may_have_decimal_commas(&self) -> bool {
        self.separator.is_some_and(|separator| separator != ',')
    }
}

/// Where `part` starts in `text`, of which it is a slice.
fn offset(text: &str, part: &str) -> usize {
    part.as_ptr().addr() - text.as_ptr().addr()
}

/// Refuses a field that is not read, if its `value` looks like a part of the prompt.
fn check_unread(name: &str, value: &str) -> Result<(), String> {
    let (value, is_one_of) =
        (value.trim_matches('"'), |fields: &[&str]| fields.iter().any(|field| is_field(name, field)));
    let is_filled = || value.starts_with(['[', '{']) && value.contains(char::is_alphanumeric);
    if is_one_of(&["tools", "chat_template_kwargs"]) && is_filled()
        || is_one_of(&["image", "images"])
            && (is_filled() || [".png", ".jpg", ".jpeg", ".webp"].iter().any(|end| value.ends_with(end)))
        || is_one_of(&["system", "system_prompt"]) && value.split_whitespace().nth(2).is_some()
    {
        return Err(format!(
            "the field `{name}` would be left out of the prompt, which is the messages of one field; put it there, or \
             remove it"
        ));
    }
    Ok(())
}

/// What is wrong with a file, and on which line.
#[derive(Debug)]
pub(crate) struct Flaw {
    line: usize,
    cause: String,
}

impl Flaw {
    pub fn new(line: usize, cause: impl Display) -> Self {
        Self { line, cause: cause.to_string() }
    }

    pub fn cause(self) -> String {
        self.cause
    }

    pub fn in_file(self, path: &Path) -> InputError {
        InputError(format!("{}:{}: {}", path.display(), self.line, self.cause))
    }
}

/// Reads `fields` from `text`, the content of `path`. An extension that names no format leaves it to the content.
pub(crate) fn parse(path: &Path, text: String, fields: Fields) -> Result<Rows, Flaw> {
    if text.trim().is_empty() {
        return Err(Flaw::new(1, "the file is empty"));
    }
    let is_json = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("csv" | "tsv" | "tab") => false,
        Some("json" | "jsonl" | "ndjson") => true,
        _ => text.trim_start().starts_with(['{', '[']),
    };
    let (rows, separator) = match is_json {
        true => (json::read(&text, fields)?, None),
        false => table::read(&text, fields).map(|(rows, separator)| (rows, Some(separator)))?,
    };
    if rows.is_empty() { Err(Flaw::new(1, "the file has no rows")) } else { Ok(Rows { text, rows, separator }) }
}

/// Whether `name` is `field`, apart from case, surrounding space and how its words are joined.
fn is_field(name: &str, field: &str) -> bool {
    fn fold(name: &str) -> impl Iterator<Item = char> {
        let joined = name.trim().chars().map(|c| if c.is_whitespace() || c == '-' { '_' } else { c });
        joined.flat_map(char::to_lowercase)
    }
    fold(name).eq(fold(field))
}

/// Where `field` is among `names`. Its exact spelling wins over one that is only alike.
fn find_field(names: &[&str], field: &str) -> Result<usize, String> {
    let mut found: Vec<(usize, &str)> =
        names.iter().copied().enumerate().filter(|(_, name)| is_field(name, field)).collect();
    if found.iter().any(|(_, name)| *name == field) {
        found.retain(|(_, name)| *name == field);
    }
    match found.as_slice() {
        [(place, _)] => Ok(*place),
        [] => {
            let names: Vec<&str> = names.iter().copied().filter(|name| !name.is_empty()).collect();
            Err(match nearest(field, names.iter().copied()) {
                Some(near) => {
                    format!("no field `{field}`; the fields are {}, and the nearest is {}", list(&names), quote(near))
                }
                None => format!("no field `{field}`; the row has no fields"),
            })
        }
        several => Err(format!("{} fields are called `{field}`; rename all but one", several.len())),
    }
}

fn list(names: &[&str]) -> String {
    const SHOWN: usize = 20;
    let shown = names.iter().take(SHOWN).map(|name| quote(name)).collect::<Vec<_>>().join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

/// A user's text for a message: on one line, and with its middle left out if it is long.
pub(crate) fn quote(text: &str) -> String {
    const END: usize = 40;
    let (text, plain) = (text.trim(), |part: &str| part.replace(char::is_control, " "));
    match (text.char_indices().nth(END), text.char_indices().nth_back(END - 1)) {
        (Some((head, _)), Some((tail, _))) if head < tail => {
            format!("`{}…{}`", plain(&text[..head]), plain(&text[tail..]))
        }
        _ => format!("`{}`", plain(text)),
    }
}
