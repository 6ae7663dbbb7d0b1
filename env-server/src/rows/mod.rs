//! Reads named fields from a JSONL, JSON or CSV file, as people and spreadsheets save them.
//!
//! A file gives the rows that its author meant, or a [`Flaw`] with the line to look at. Time is linear in its size.

pub(crate) mod json;
mod table;
#[cfg(test)]
mod tests;
pub(crate) mod text;

use std::{fmt::Display, path::Path};

use serde_json::value::RawValue;
use troupe_service::{InputError, nearest};

/// The two fields that are read from every row.
pub(crate) type Fields<'a> = [&'a str; 2];

/// A file's rows, each with its cells in the order of the fields asked for. There is at least one.
#[derive(Debug)]
pub(crate) struct Rows {
    pub rows: Vec<[Cell; 2]>,
    /// Spreadsheets separate by semicolons where the decimal mark is a comma, so `1,500` could mean either thing.
    pub semicolons: bool,
}

#[derive(Debug)]
pub(crate) struct Cell {
    pub line: usize,
    pub value: Value,
}

#[derive(Debug)]
pub(crate) enum Value {
    /// From a table, which has no types.
    Untyped(String),
    /// Left as written, so that no number is rounded.
    Json(Box<RawValue>),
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

    pub fn in_file(self, path: &Path) -> InputError {
        InputError(format!("{}:{}: {}", path.display(), self.line, self.cause))
    }
}

/// Reads `fields` from `bytes`, the content of `path`. An extension that names no format leaves it to the content.
pub(crate) fn parse(path: &Path, bytes: &[u8], fields: Fields) -> Result<Rows, Flaw> {
    let text = text::decode(path, bytes)?;
    if text.trim().is_empty() {
        return Err(Flaw::new(1, "the file is empty"));
    }
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let read = match extension.to_str() {
        Some("csv" | "tsv" | "tab") => table::read(&text, fields),
        Some("json" | "jsonl" | "ndjson") => json::read(&text, fields),
        _ if text.trim_start().starts_with(['{', '[']) => json::read(&text, fields),
        _ => table::read(&text, fields),
    }?;
    if read.rows.is_empty() { Err(Flaw::new(1, "the file has no rows")) } else { Ok(read) }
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
    let chars: Vec<char> = text.trim().chars().map(|c| if c.is_control() { ' ' } else { c }).collect();
    if chars.len() <= 2 * END {
        return format!("`{}`", String::from_iter(chars));
    }
    format!("`{}…{}`", String::from_iter(&chars[..END]), String::from_iter(&chars[chars.len() - END..]))
}
