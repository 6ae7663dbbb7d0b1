//! The JSON Schema of a whole run file: the settings, and each environment's options under its name.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use troupe_environment::Kind;
use troupe_settings::schema;

pub(crate) fn run_file(kinds: &[Kind], names: &[&str]) -> Value {
    let mut root = json!({ "$schema": "http://json-schema.org/draft-07/schema#", "title": "A Troupe run file" });
    schema::settings().as_object_mut().into_iter().flatten().for_each(|(name, part)| root[name.as_str()] = part.take());

    // Servers may call their environment what they like.
    let hosted = json!({ "properties": { "urls": { "type": "array", "maxItems": 0 } } });
    let mut rules = options_by_name(names);
    rules.push(json!({ "if": hosted, "then": known_name(names) }));
    root["properties"]["env"]["allOf"] = rules.into();
    root["properties"]["env"]["properties"]["name"]["examples"] = names.into();

    let options: BTreeMap<_, _> = kinds.iter().map(|kind| (kind.name, (kind.options)())).collect();
    root["definitions"] = options.into_iter().collect();
    let mut part = troupe_env_mix::part_schema();
    part["allOf"] = options_by_name(names).into_iter().chain([known_name(names)]).collect();
    root["definitions"]["part"] = part;
    root
}

/// The options of a mix. A part with no `name` is the environment that its table is named after.
pub(crate) fn mix(names: &[&str]) -> Value {
    let named = json!({ "required": ["name"] });
    let part = |name| json!({ "allOf": [definition("part"), { "if": named, "else": options_of(name) }] });
    let parts: Map<_, _> = names.iter().copied().map(|name| (name.to_owned(), part(name))).collect();
    let description = "Each table is a part, with a `weight`, `options`, a `system_prompt`, and a `name` unless the \
        table is named after its environment; see [mix](reference/environments.md#mix).";
    json!({ "description": description, "type": "object", "properties": parts, "additionalProperties": { "allOf": [definition("part"), named] } })
}

fn known_name(names: &[&str]) -> Value {
    json!({ "properties": { "name": { "enum": names } } })
}

fn options_by_name(names: &[&str]) -> Vec<Value> {
    let is = |name| json!({ "properties": { "name": { "const": name } }, "required": ["name"] });
    names.iter().copied().map(|name| json!({ "if": is(name), "then": options_of(name) })).collect()
}

fn options_of(name: &str) -> Value {
    json!({ "properties": { "options": definition(name) } })
}

fn definition(name: &str) -> Value {
    json!({ "$ref": format!("#/definitions/{name}") })
}
