//! Reads named fields from Parquet, JSONL, JSON and CSV files, as people, spreadsheets and programs save them.
//!
//! A file gives the rows that its author meant, or a [`Flaw`] with the line to look at. Time is linear in its size,
//! and the text is held once: a cell is a place in it.
//!
//! It must not know how a row becomes a task, or how one is scored.

mod cells;
mod fields;
pub mod json;
pub mod layout;
pub mod literal;
pub mod messages;
mod parquet;
pub mod source;
mod spill;
pub mod splits;
mod table;
#[cfg(test)]
mod tests;
pub mod text;

use std::{borrow::Cow, fmt::Display, io::Read, path::Path};

pub use fields::is_field;
use flate2::read::MultiGzDecoder;
use troupe_environment::env_options;
pub use troupe_hub::Hub;
use troupe_input::InputError;
use troupe_settings::RunFile;

/// The fields that are read from every row. A dot leads into an object or a list, unless a column's name has it.
/// With none, each row has one cell, which is all of it as a JSON object.
pub type Fields<'a> = &'a [&'a str];

/// A file's rows, each with its cells in the order of the fields asked for. There may be none.
#[derive(Debug)]
pub struct Rows {
    text: String,
    found: Found,
    width: usize,
    format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Format {
    Json,
    /// With its separator.
    Table(char),
    Parquet,
}

/// Small, since a file may have tens of millions.
#[derive(Clone, Debug)]
pub struct Cell {
    /// In the file's text, or past its end in [`Found::made`].
    start: usize,
    length: u32,
    line: u32,
}

impl Cell {
    /// The line on which its row starts in a table, or its value in JSON. In Parquet, the number of its row.
    pub fn line(&self) -> usize {
        self.line as usize
    }
}

/// What a cell holds.
#[derive(Clone, Debug)]
pub enum Value<'a> {
    /// From a table, which has no types.
    Untyped(Cow<'a, str>),
    /// Left as written, so that no number is rounded.
    Json(&'a str),
}

impl Value<'_> {
    /// Its text, or its JSON.
    pub fn written(&self) -> &str {
        match self {
            Self::Untyped(text) => text,
            Self::Json(raw) => raw,
        }
    }
}

impl Rows {
    /// Reads `fields` from the file at `path`, to which the setting `key` leads. Text is in the options' `encoding`.
    pub fn read(
        run: &RunFile,
        key: &str,
        path: &Path,
        encoding: Option<&str>,
        fields: Fields,
    ) -> Result<Self, InputError> {
        let (mut bytes, mut name) = (env_options::read_file(run, key, path)?, Cow::from(path));
        let has_extension = |end| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(end));
        if has_extension("gz") {
            let packed = std::mem::take(&mut bytes);
            let unpacked = MultiGzDecoder::new(&*packed).read_to_end(&mut bytes);
            unpacked.map_err(|error| Flaw::of_file(format!("this cannot be read as gzip: {error}")).in_file(path))?;
            name = path.with_extension("").into();
        }
        let rows = if has_extension("parquet") || parquet::is_parquet(&bytes) {
            let rows = |found| Self { text: String::new(), found, width: fields.len().max(1), format: Format::Parquet };
            parquet::read(bytes, fields).map(rows)
        } else {
            parse(&name, text::decoded(run, (key, path), bytes, encoding)?, fields)
        };
        rows.map_err(|flaw| flaw.in_file(path))
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.found.cells.len() / self.width
    }

    /// The cells of a row.
    pub fn row(&self, row: usize) -> &[Cell] {
        &self.found.cells[row * self.width..][..self.width]
    }

    /// A row's field `tools`, if it holds definitions and was not asked for.
    pub fn tools(&self, row: usize) -> Option<&Cell> {
        let tools = &self.found.tools;
        tools.binary_search_by_key(&(row * self.width), |(first, _)| *first).ok().map(|at| &tools[at].1)
    }

    /// What `cell`, which is one of these rows', holds.
    pub fn value(&self, cell: &Cell) -> Value<'_> {
        let made = cell.start.checked_sub(self.text.len() + 1);
        let (before, rest) = made.map_or_else(|| self.text.split_at(cell.start), |at| self.found.made.split_at(at));
        let written = rest.get(..cell.length as usize).unwrap_or(rest);
        if made.is_none() && self.format != Format::Json {
            Value::Untyped(cells::unescaped(written, before.ends_with('"')))
        } else {
            Value::Json(written)
        }
    }

    /// A flaw in `cell`.
    pub fn flaw(&self, cell: &Cell, cause: impl Display) -> Flaw {
        if self.format == Format::Parquet { Flaw::of_row(cell.line(), cause) } else { Flaw::new(cell.line(), cause) }
    }

    /// Spreadsheets avoid commas between cells where the decimal mark is one, so `1,500` could then mean either thing.
    pub fn may_have_decimal_commas(&self) -> bool {
        matches!(self.format, Format::Table(separator) if separator != ',')
    }
}

/// The cells that have been found in a file's `text`.
#[derive(Debug, Default)]
struct Found {
    cells: Vec<Cell>,
    /// The rows that have tools, each by the place of its first cell.
    tools: Vec<(usize, Cell)>,
    /// The JSON of values that are no slice of the text.
    made: String,
}

impl Found {
    /// The cell `part`, which is JSON, or else a slice of `text` that lacks any quotes that a table gave it.
    fn cell(&mut self, text: &str, part: &str, line: usize) -> Cell {
        let [length, line] = [part.len(), line].map(|count| u32::try_from(count).unwrap_or(u32::MAX));
        if part.is_empty() || text.as_bytes().as_ptr_range().contains(&part.as_ptr()) {
            return Cell { start: offset(text, part), length, line };
        }
        self.made += part;
        Cell { start: text.len() + 1 + self.made.len() - part.len(), length, line }
    }

    fn add(&mut self, text: &str, part: &str, line: usize) {
        let cell = self.cell(text, part, line);
        self.cells.push(cell);
    }

    /// Adds `field`, which is at `path` in the JSON `raw`.
    fn json(&mut self, text: &str, raw: &str, (field, path): (&str, &str), line: usize) -> Result<(), String> {
        fields::inside(raw, path).map(|part| self.add(text, &part, line)).map_err(|cause| no_field(field, path, &cause))
    }

    /// Takes in a field that was not asked for, before the others of its row. Tools are kept, and what else looks like
    /// a part of the prompt is refused.
    fn unread(&mut self, text: &str, name: &str, value: Value, line: usize) -> Result<(), String> {
        if !is_prompt_part(name) {
            return Ok(());
        }
        let (written, is_one_of) =
            (value.written().trim_matches('"'), |fields: &[&str]| fields.iter().any(|field| is_field(name, field)));
        let is_filled = written.starts_with(['[', '{']) && written.contains(char::is_alphanumeric);
        // A list of names is the task's own data.
        if is_field(name, "tools") && is_filled && written.contains('{') {
            let cell = match value {
                Value::Untyped(written) => self.cell(text, &serde_json::Value::from(written).to_string(), line),
                Value::Json(raw) => self.cell(text, raw, line),
            };
            self.tools.push((self.cells.len(), cell));
        } else if is_one_of(&["chat_template_kwargs"]) && is_filled
            || is_one_of(&["image", "images"])
                && (is_filled || [".png", ".jpg", ".jpeg", ".webp"].iter().any(|end| written.ends_with(end)))
            || is_one_of(&["system", "system_prompt"]) && written.split_whitespace().nth(2).is_some()
        {
            return Err(format!(
                "the field `{name}` would be left out of the prompt; put it there, as `prompt_template` can with text, \
                 or remove it"
            ));
        }
        Ok(())
    }
}

/// Whether a field called `name` may be meant for the prompt.
fn is_prompt_part(name: &str) -> bool {
    ["tools", "chat_template_kwargs", "image", "images", "system", "system_prompt"].iter().any(|it| is_field(name, it))
}

/// Says that the column at the start of `field` does not have the rest, which is `path`.
fn no_field(field: &str, path: &str, cause: &str) -> String {
    format!("no field `{field}` in `{}`: {cause}", field[..field.len() - path.len()].trim_end_matches('.'))
}

/// Where `part` starts in `text`, of which it is a slice.
fn offset(text: &str, part: &str) -> usize {
    part.as_ptr().addr() - text.as_ptr().addr()
}

/// What is wrong with a file, and where.
#[derive(Debug)]
pub struct Flaw {
    line: Option<usize>,
    cause: String,
}

impl Flaw {
    /// A flaw on `line`, which counts from 1.
    pub fn new(line: usize, cause: impl Display) -> Self {
        Self { line: Some(line), cause: cause.to_string() }
    }

    fn of_file(cause: impl Display) -> Self {
        Self { line: None, cause: cause.to_string() }
    }

    /// In a file that has no lines.
    fn of_row(number: usize, cause: impl Display) -> Self {
        Self::of_file(format!("row {number}: {cause}"))
    }

    /// As an error that points into the file at `path`.
    pub fn in_file(self, path: &Path) -> InputError {
        let line = self.line.map_or(String::new(), |line| format!(":{line}"));
        InputError(format!("{}{line}: {}", path.display(), self.cause))
    }
}

/// Reads `fields` from `text`, the content of `path`. An extension that names no format leaves it to the content.
fn parse(path: &Path, text: String, fields: Fields) -> Result<Rows, Flaw> {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    // With no field to look for, only the file's name says that its one object is a row, and does not hold the rows.
    let may_wrap = !fields.is_empty() || extension == "json";
    let is_json = match extension.to_str() {
        _ if text.trim().is_empty() => true,
        Some("csv" | "tsv" | "tab") => false,
        Some("json" | "jsonl" | "ndjson") => true,
        _ => text.trim_start().starts_with(['{', '[']),
    };
    let (found, format) = match is_json {
        true => {
            (if text.trim().is_empty() { Found::default() } else { json::read(&text, fields, may_wrap)? }, Format::Json)
        }
        false => table::read(&text, fields).map(|(found, separator)| (found, Format::Table(separator)))?,
    };
    Ok(Rows { text, found, width: fields.len().max(1), format })
}

fn list(names: &[&str]) -> String {
    const SHOWN: usize = 20;
    let shown = names.iter().take(SHOWN).map(|name| quote(name)).collect::<Vec<_>>().join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

/// A user's text for a message: on one line, and with its middle left out if it is long.
pub fn quote(text: &str) -> String {
    const END: usize = 40;
    let (text, plain) = (text.trim(), |part: &str| part.replace(char::is_control, " "));
    match (text.char_indices().nth(END), text.char_indices().nth_back(END - 1)) {
        (Some((head, _)), Some((tail, _))) if head < tail => {
            format!("`{}…{}`", plain(&text[..head]), plain(&text[tail..]))
        }
        _ => format!("`{}`", plain(text)),
    }
}
