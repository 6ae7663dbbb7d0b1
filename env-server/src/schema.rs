//! The JSON Schema of a whole run file: the settings, and each environment's options under its name.

use serde_json::{Map, Value, json};
use troupe_settings::schema;

use crate::registry::ENVIRONMENTS;

/// The run file's schema. The options of the environment `NAME` are at `definitions.NAME`.
///
/// It requires no setting, since a variable or a flag may give any of them.
pub fn run_file_schema() -> Value {
    let mut root = json!({ "$schema": "http://json-schema.org/draft-07/schema#", "title": "A Troupe run file" });
    schema::settings().as_object_mut().into_iter().flatten().for_each(|(name, part)| root[name.as_str()] = part.take());

    // Servers may call their environment what they like.
    let hosted = json!({ "properties": { "urls": { "type": "array", "maxItems": 0 } } });
    let mut rules = options_by_name();
    rules.push(json!({ "if": hosted, "then": known_name() }));
    root["properties"]["env"]["allOf"] = rules.into();
    root["properties"]["env"]["properties"]["name"]["examples"] = names().collect();

    for (name, _, options) in ENVIRONMENTS {
        root["definitions"][name] = options();
    }
    let mut part = crate::mix::part_schema();
    part["allOf"] = options_by_name().into_iter().chain([known_name()]).collect();
    root["definitions"]["part"] = part;
    root
}

/// The options of a mix. A part with no `name` is the environment that its table is named after.
pub(crate) fn mix() -> Value {
    let named = json!({ "required": ["name"] });
    let part = |name| json!({ "allOf": [definition("part"), { "if": named, "else": options_of(name) }] });
    let parts: Map<_, _> = names().map(|name| (name.to_owned(), part(name))).collect();
    let description = "Each table is a part, with a `weight`, `options`, a `system_prompt`, and a `name` unless the \
        table is named after its environment; see [mix](reference/environments.md#mix).";
    json!({ "description": description, "type": "object", "properties": parts, "additionalProperties": { "allOf": [definition("part"), named] } })
}

fn names() -> impl Iterator<Item = &'static str> {
    ENVIRONMENTS.iter().map(|(name, ..)| *name)
}

fn known_name() -> Value {
    json!({ "properties": { "name": { "enum": names().collect::<Value>() } } })
}

fn options_by_name() -> Vec<Value> {
    let is = |name| json!({ "properties": { "name": { "const": name } }, "required": ["name"] });
    names().map(|name| json!({ "if": is(name), "then": options_of(name) })).collect()
}

fn options_of(name: &str) -> Value {
    json!({ "properties": { "options": definition(name) } })
}

fn definition(name: &str) -> Value {
    json!({ "$ref": format!("#/definitions/{name}") })
}
