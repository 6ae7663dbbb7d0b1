//! Rows from JSON: an object a line, an array of objects, or an object that holds one such array.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use crate::{
    Fields, Flaw, Found, Value,
    fields::{find, leads_to},
    is_prompt_part, list, offset, quote,
};

pub(crate) fn read(text: &str, fields: Fields, may_wrap: bool) -> Result<Found, Flaw> {
    let source = Source::new(text);
    let mut values = source.values()?;
    if let [only] = values[..]
        && (may_wrap || only.get().starts_with('['))
    {
        values = source.unwrap_rows(only, fields)?;
    }
    let mut found = Found::default();
    found.cells.reserve(values.len() * fields.len());
    values.into_iter().try_for_each(|row| source.row(row, fields, &mut found)).map(|()| found)
}

/// The object of these names, each with its value in JSON.
pub(crate) fn object<'a>(members: impl Iterator<Item = (&'a str, impl fmt::Display)>) -> String {
    let members = members.map(|(name, value)| format!("{}:{value}", serde_json::Value::from(name)));
    format!("{{{}}}", Vec::from_iter(members).join(","))
}

/// What sort of value `raw` is, for a message.
pub fn kind(raw: &str) -> &'static str {
    match raw.as_bytes().first() {
        Some(b'{') => "an object",
        Some(b'[') => "a list",
        Some(b'"') => "text",
        Some(b't' | b'f') => "a boolean",
        Some(b'n') => "null",
        _ => "a number",
    }
}

/// `error` without its position, which counts from the start of whatever piece was being parsed.
pub fn cause(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause).to_owned()
}

/// The parser reports this common slip only as a missing value.
fn is_trailing_comma(parsed: &str, error: &serde_json::Error) -> bool {
    let line_start: usize = parsed.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
    let consumed = parsed.get(..line_start + error.column()).unwrap_or_default();
    consumed.strip_suffix([']', '}']).is_some_and(|before| before.trim_end().ends_with(','))
}

/// A file's text. Values are slices of it, so each one knows its line.
struct Source<'a> {
    text: &'a str,
    newlines: Vec<usize>,
}

impl<'a> Source<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, newlines: text.match_indices('\n').map(|(offset, _)| offset).collect() }
    }

    fn line_of(&self, slice: &str) -> usize {
        let offset = offset(self.text, slice);
        1 + self.newlines.partition_point(|&newline| newline < offset)
    }

    fn values(&self) -> Result<Vec<&'a RawValue>, Flaw> {
        let mut stream = serde_json::Deserializer::from_str(self.text).into_iter();
        let mut values = Vec::new();
        loop {
            let rest = self.text.get(stream.byte_offset()..).unwrap_or_default().trim_start();
            match stream.next() {
                Some(Ok(value)) => values.push(value),
                Some(Err(error)) => return Err(self.broken(rest, !values.is_empty(), &error)),
                None => return Ok(values),
            }
        }
    }

    /// The value that `rest` starts with did not parse.
    fn broken(&self, rest: &str, follows_another: bool, error: &serde_json::Error) -> Flaw {
        // In a file with a row on each line, one that is cut short only upsets the parser on the next line.
        let mut lines = rest.lines().filter(|line| !line.trim().is_empty());
        let first = lines.next().unwrap_or_default();
        let is_row = |line: &str| line.starts_with('{') && line.trim_end().len() > 1;
        let whole_line = is_row(first) && (follows_another || lines.next().is_none_or(is_row));
        let alone = whole_line.then(|| serde_json::from_str::<&RawValue>(first).err()).flatten();
        let (line, error) = match &alone {
            Some(error) => (self.line_of(rest), error),
            None => (error.line().clamp(1, self.text.trim_end().lines().count().max(1)), error),
        };
        let source = quote(self.text.lines().nth(line - 1).unwrap_or_default());
        let parsed = if alone.is_some() { first } else { self.text };
        let cause = match error.is_eof() {
            true => "it ends too soon".into(),
            false if is_trailing_comma(parsed, error) => "a comma comes just before the closing bracket".into(),
            false => cause(error),
        };
        Flaw::new(line, format!("this is not valid JSON: {cause}, in {source}"))
    }

    /// The rows of a file that is a single value.
    fn unwrap_rows(&self, only: &'a RawValue, fields: Fields) -> Result<Vec<&'a RawValue>, Flaw> {
        if only.get().starts_with('[') {
            return self.parse(only);
        }
        let Members { names, values } = self.members(only)?;
        // Where whole rows are read, a list of messages is one row's.
        let wanted = if fields.is_empty() { &["messages"] } else { fields };
        if names.iter().any(|name| wanted.iter().any(|field| leads_to(name, field))) {
            return Ok(vec![only]);
        }
        let holds_rows = |value: &str| value.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{'));
        let arrays: Vec<_> = names.iter().zip(values).filter(|(_, value)| holds_rows(value.get())).collect();
        match arrays[..] {
            [] => Ok(vec![only]),
            [(_, rows)] => self.parse(rows),
            _ => {
                let names = list(&arrays.iter().map(|(name, _)| name.as_ref()).collect::<Vec<_>>());
                let cause = format!("there are several arrays of rows ({names}); give each a file of its own");
                Err(Flaw::new(self.line_of(only.get()), cause))
            }
        }
    }

    fn row(&self, row: &'a RawValue, fields: Fields, found: &mut Found) -> Result<(), Flaw> {
        let Members { names, values } = self.members(row)?;
        if fields.is_empty() {
            found.add(self.text, row.get(), self.line_of(row.get()));
            return Ok(());
        }
        for (name, value) in names.iter().zip(&values).filter(|(name, _)| is_prompt_part(name)) {
            if !fields.iter().any(|field| leads_to(name, field)) {
                let line = self.line_of(value.get());
                found
                    .unread(self.text, name, Value::Json(value.get()), line)
                    .map_err(|cause| Flaw::new(line, cause))?;
            }
        }
        fields.iter().try_for_each(|field| {
            let (place, path) = find(&names, field).map_err(|cause| Flaw::new(self.line_of(row.get()), cause))?;
            let (raw, line) = (values[place].get(), self.line_of(values[place].get()));
            found.json(self.text, raw, (field, path), line).map_err(|cause| Flaw::new(line, cause))
        })
    }

    fn members(&self, row: &'a RawValue) -> Result<Members<'a>, Flaw> {
        if !row.get().starts_with('{') {
            let cause = format!("a row must be an object, but {} is {}", quote(row.get()), kind(row.get()));
            return Err(Flaw::new(self.line_of(row.get()), cause));
        }
        self.parse(row)
    }

    fn parse<T: Deserialize<'a>>(&self, value: &'a RawValue) -> Result<T, Flaw> {
        serde_json::from_str(value.get()).map_err(|error| {
            let line = self.line_of(value.get()) + error.line().saturating_sub(1);
            Flaw::new(line, format!("this is not valid JSON: {}", cause(&error)))
        })
    }
}

/// An object's members as written. A map would hide a repeated name.
#[derive(Default)]
pub(crate) struct Members<'a> {
    pub names: Vec<Cow<'a, str>>,
    pub values: Vec<&'a RawValue>,
}

/// Text that is copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// The text that the JSON string `raw` stands for.
pub fn text(raw: &str) -> serde_json::Result<Cow<'_, str>> {
    serde_json::from_str(raw).map(|Text(text)| text)
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Text(name), value)) = map.next_entry()? {
            self.names.push(name);
            self.values.push(value);
        }
        Ok(self)
    }
}
