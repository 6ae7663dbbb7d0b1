//! Scenario rows from a user's JSONL file, and their split.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use serde_json::{Map, Value};
use strum::VariantArray;
use troupe_environment::hold_out;
use troupe_episode::seed;
use troupe_rows::Flaw;

use crate::problem::{Difficulty, Kind, SHAPES};

/// A family of tasks: every seed draws a new network for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Row {
    pub id: String,
    pub kind: Kind,
    pub hint: String,
}

/// Reads the `content` of `path`.
pub(crate) fn parse(path: &Path, content: &str) -> Result<Vec<Row>, Flaw> {
    let (mut rows, mut ids, mut unused) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
    for (text, line) in content.lines().zip(1..) {
        if text.trim().is_empty() {
            continue;
        }
        let mut fields = Fields::parse(text).map_err(|cause| Flaw::new(line, cause))?;
        let row = fields.row().map_err(|cause| Flaw::new(line, cause))?;
        if let Some(first) = ids.insert(row.id.clone(), line) {
            return Err(Flaw::new(line, format!("the id `{}` is already used on line {first}", row.id)));
        }
        for name in fields.0.into_keys().filter(|name| name != "notes" && name != "target_behavior") {
            if unused.insert(name.clone()) {
                tracing::warn!("{}:{line}: the field `{name}` is not used", path.display());
            }
        }
        rows.push(row);
    }
    if rows.is_empty() { Err(Flaw::new(1, "the file is empty")) } else { Ok(rows) }
}

/// Training and held-out rows, four to one. The split depends on `seed` and the ids, not on their order.
pub(crate) fn split(rows: Vec<Row>, seed: u64) -> [Vec<Row>; 2] {
    let salt = seed::derive("held-out rows", &[seed]).to_string();
    hold_out(rows, 0.2, &salt, |row| row.id.clone())
}

/// The fields of a row that have not been read yet, by their names in snake case.
struct Fields(BTreeMap<String, Value>);

impl Fields {
    fn parse(line: &str) -> Result<Self, String> {
        let object: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
            let cause = error.to_string().replace(" at line 1 column ", " at column ");
            format!("each line must hold one JSON object: {cause}")
        })?;
        let mut fields = BTreeMap::new();
        for (name, value) in object {
            if fields.insert(name.trim().to_lowercase().replace([' ', '-'], "_"), value).is_some() {
                return Err(format!("the field `{name}` is given twice"));
            }
        }
        Ok(Self(fields))
    }

    fn row(&mut self) -> Result<Row, String> {
        let id = self.required("id")?;
        let shape = self.choice("model_id", &SHAPES, |shape| shape.name.into())?;
        let difficulty = *self.choice("difficulty", Difficulty::VARIANTS, Difficulty::to_string)?;
        Ok(Row { id, kind: Kind { shape, difficulty }, hint: self.text("scenario_hint")? })
    }

    fn text(&mut self, name: &str) -> Result<String, String> {
        match self.0.remove(name).unwrap_or_default() {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(text.trim().into()),
            Value::Number(number) => Ok(number.to_string()),
            _ => Err(format!("the field `{name}` must be text")),
        }
    }

    fn required(&mut self, name: &str) -> Result<String, String> {
        let text = self.text(name)?;
        if text.is_empty() { Err(format!("the field `{name}` is missing or empty")) } else { Ok(text) }
    }

    fn choice<'a, T>(&mut self, name: &str, all: &'a [T], label: fn(&T) -> String) -> Result<&'a T, String> {
        let (given, labels) = (self.required(name)?, Vec::from_iter(all.iter().map(label)));
        let found = all.iter().find(|choice| label(choice).eq_ignore_ascii_case(&given));
        found.ok_or_else(|| format!("the field `{name}` must be one of {}, not `{given}`", labels.join(", ")))
    }
}
