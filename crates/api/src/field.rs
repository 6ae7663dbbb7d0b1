//! A place in a request's JSON, which an error can name. `null` is the same as absent.

use std::{fmt::Display, ops::RangeInclusive};

use serde::Deserialize;
use serde_json::Value;

use crate::Error;

pub(crate) struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn get(&self, name: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { value: &self.value[name], path: format!("{}{dot}{name}", self.path) }
    }

    /// Itself if it is there, and else `other`.
    pub fn or(self, other: Self) -> Self {
        if self.value.is_null() { other } else { self }
    }

    pub fn error(&self, problem: impl Display) -> Error {
        Error { param: Some(self.path.clone()), ..Error::invalid(format!("`{}`: {problem}", self.path)) }
    }

    pub fn parse<T: Deserialize<'a>>(&self) -> Result<Option<T>, Error> {
        Option::deserialize(self.value).map_err(|error| self.error(format!("{:.200}", error.to_string())))
    }

    pub fn within<T: Deserialize<'a> + PartialOrd + Display>(
        &self,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>, Error> {
        match self.parse()? {
            Some(number) if !range.contains(&number) => {
                Err(self.error(format!("it must be from {} to {}, not {number}", range.start(), range.end())))
            }
            number => Ok(number),
        }
    }

    /// Text that must be there.
    pub fn text(&self) -> Result<&'a str, Error> {
        self.parse()?.ok_or_else(|| self.error("it is required"))
    }

    pub fn text_or_empty(&self) -> Result<&'a str, Error> {
        self.parse().map(Option::unwrap_or_default)
    }

    /// A JSON Schema that must be there.
    pub fn schema(&self) -> Result<String, Error> {
        self.value.is_object().then(|| self.value.to_string()).ok_or_else(|| self.error("it must be a JSON Schema"))
    }

    pub fn items(&self) -> Result<Vec<Self>, Error> {
        let item = |(place, value)| Self { value, path: format!("{}[{place}]", self.path) };
        match self.value {
            Value::Array(items) => Ok(items.iter().enumerate().map(item).collect()),
            Value::Null => Ok(Vec::new()),
            _ => Err(self.error("it must be a list")),
        }
    }

    /// A message's content: text, or a list of parts that are.
    pub fn content(&self) -> Result<String, Error> {
        if let Some(text) = self.value.as_str() {
            return Ok(text.into());
        }
        let parts = self.items().map_err(|_| self.error("it must be text, or a list of parts"))?;
        Ok(parts.iter().map(Self::part).collect::<Result<Vec<_>, _>>()?.join("\n"))
    }

    /// The text of one part of a message.
    pub fn part(&self) -> Result<&'a str, Error> {
        match self.get("type").text()? {
            "refusal" => self.get("refusal").text(),
            kind if kind.ends_with("text") => self.get("text").text(),
            kind => Err(self.error(format!("the model reads only text, and this is `{kind}`"))),
        }
    }

    /// Whether it asks for anything.
    pub fn is_set(&self) -> bool {
        match self.value {
            Value::Null => false,
            Value::Bool(is_on) => *is_on,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(members) => !members.is_empty(),
        }
    }

    /// Refuses those of its members that would change the answer, and that nothing here can honour.
    pub fn refuse(&self, names: &[&str]) -> Result<(), Error> {
        let asked = names.iter().map(|name| self.get(name)).find(Self::is_set);
        asked.map_or(Ok(()), |field| Err(field.error("Troupe does not support it")))
    }
}
