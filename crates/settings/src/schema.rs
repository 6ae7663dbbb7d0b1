//! The settings as a JSON Schema, and as entries for people to read.

use std::ops::Bound;

use schemars::{JsonSchema, Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::{Map, Value, json};

use crate::{RANGES, Settings};

/// What a `toml::Table` is in a schema.
pub type AnyTable = Map<String, Value>;

/// The schema of `T` as it is written in TOML, in draft 7, which editors know best.
pub fn of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let generator = settings.with_transform(RecursiveTransform(for_toml)).into_generator();
    let mut schema = generator.into_root_schema_for::<T>();
    schema.remove("$schema");
    schema.remove("title");
    schema.to_value()
}

/// The schema of [`Settings`], in which `env.options` may be any table.
pub fn settings() -> Value {
    let mut schema = of::<Settings>();
    for (key, range) in RANGES {
        let setting = key.split('.').fold(&mut schema, |table, name| &mut table["properties"][name]);
        let number = if setting["type"] == "array" { &mut setting["items"] } else { setting };
        let mut bounds = Map::new();
        for (bound, names) in
            [(range.low, ["minimum", "exclusiveMinimum"]), (range.high, ["maximum", "exclusiveMaximum"])]
        {
            match bound {
                Bound::Included(limit) => bounds.insert(names[0].into(), plain_number(limit)),
                Bound::Excluded(limit) => bounds.insert(names[1].into(), plain_number(limit)),
                Bound::Unbounded => None,
            };
        }
        if range.or_zero {
            number["anyOf"] = json!([{ "const": 0 }, bounds]);
        } else {
            bounds.into_iter().for_each(|(name, limit)| number[name] = limit);
        }
    }
    schema
}

fn plain_number(number: f64) -> Value {
    if number.fract() == 0.0 { json!(number as i64) } else { json!(number) }
}

/// TOML has no null, and its editors know none of Rust's number formats.
fn for_toml(schema: &mut Schema) {
    schema.remove("format");
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
        if let [only] = &types[..] {
            let only = only.clone();
            schema.insert("type".into(), only);
        }
    }
    // A table's defaults are those of its settings.
    if schema.get("default").is_some_and(Value::is_null) || schema.get("properties").is_some() {
        schema.remove("default");
    }
    schema.get_mut("default").into_iter().for_each(remove_nulls);
}

fn remove_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        Value::Object(members) => members.retain(|_, member| !member.is_null()),
        _ => {}
    }
}

/// What a setting is when nothing gives it.
#[derive(Clone, Debug, PartialEq)]
pub enum Unset {
    /// An error.
    Required,
    /// Something that no one value stands for, such as "every core".
    Words(String),
    /// As it would be written in TOML.
    Value(String),
    /// Absent or empty.
    Nothing,
}

/// One property of a table's schema.
#[derive(Clone, Debug)]
pub struct Entry<'a> {
    /// Its name in the table.
    pub name: &'a str,
    /// Its schema, which has entries of its own if it is a table of settings.
    pub schema: &'a Value,
    /// One paragraph of Markdown, whose links start from `docs/`.
    pub meaning: String,
    /// Its default.
    pub unset: Unset,
}

impl<'a> Entry<'a> {
    /// The entries of `table`, in the order of their declaration.
    pub fn all(table: &'a Value) -> Vec<Self> {
        table["properties"].as_object().into_iter().flatten().map(|(name, schema)| Self::new(name, schema)).collect()
    }

    fn new(name: &'a str, schema: &'a Value) -> Self {
        let text = schema["description"].as_str().unwrap_or_default();
        let (above, last) = text.rsplit_once('\n').unwrap_or((text, ""));
        let (meaning, unset) = match (last.strip_prefix("Default: "), literal(&schema["default"])) {
            _ if last == "Required." => (above, Unset::Required),
            (Some(words), _) => (above, Unset::Words(words.trim_end_matches('.').into())),
            (None, value) => (text, value.map_or(Unset::Nothing, Unset::Value)),
        };
        Self { name, schema, meaning: meaning.replace('\n', " "), unset }
    }

    /// Whether this is a table of settings, and not a setting.
    pub fn is_table(&self) -> bool {
        self.schema.get("properties").is_some()
    }

    /// The words that the setting, or each item of it, may be. Empty if it is not limited to some.
    pub fn choices(&self) -> Vec<&'a str> {
        let list = if self.schema["type"] == "array" { &self.schema["items"]["enum"] } else { &self.schema["enum"] };
        list.as_array().into_iter().flatten().filter_map(Value::as_str).collect()
    }
}

/// `value` in TOML, unless it is absent or empty.
fn literal(value: &Value) -> Option<String> {
    let text = match value.as_f64() {
        Some(small) if small != 0.0 && small.abs() < 1e-3 => format!("{small:e}"),
        _ => toml::Value::try_from(value).ok()?.to_string(),
    };
    (!["\"\"", "[]", "{}"].contains(&&*text)).then_some(text)
}

/// `markdown` with each link spelled out, for a reader who is not in `docs/`.
pub fn without_links(markdown: &str) -> String {
    let link = markdown.split_once("](").and_then(|(left, right)| left.rsplit_once('[').zip(right.split_once(')')));
    match link {
        Some(((before, words), (page, after))) => format!("{before}{words} (docs/{page}){}", without_links(after)),
        None => markdown.into(),
    }
}

/// The text of the schema's file.
pub fn for_editors(mut schema: Value) -> String {
    fn reword(value: &mut Value) {
        if let Some(Value::String(text)) = value.get_mut("description") {
            *text = without_links(&text.replace('\n', " "));
        }
        match value {
            Value::Array(items) => items.iter_mut().for_each(reword),
            Value::Object(members) => members.values_mut().for_each(reword),
            _ => {}
        }
    }
    reword(&mut schema);
    format!("{schema:#}")
}
