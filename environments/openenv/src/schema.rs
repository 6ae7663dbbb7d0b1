//! JSON Schemas as Pydantic writes them: cut down to what a sampler can follow, and drawn from at random.

use fancy_regex::Regex;
use serde_json::{Map, Value, json};
use troupe_environment::Rng;

/// Keywords that are kept as they are. Whatever is dropped, the server still checks.
const PLAIN: [&str; 16] = [
    "type",
    "description",
    "default",
    "enum",
    "const",
    "required",
    "$ref",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
];
const FORMATS: [&str; 9] = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"];
/// A random value has at most this many parts, however its schema recurses.
const MOST_PARTS: usize = 256;
/// The texts that are tried against a pattern.
const GUESSES: usize = 200;

/// `schema` without titles, and without what the sampler's grammars cannot express.
pub(crate) fn simplify(schema: &Value) -> Value {
    let Some(keywords) = schema.as_object() else { return schema.clone() };
    let keep = |(keyword, value): (&String, &Value)| {
        let value = match (keyword.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.iter().map(|(name, schema)| (name.clone(), simplify(schema))).collect()
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems", Value::Array(list)) => list.iter().map(simplify).collect(),
            ("items" | "additionalProperties", _) => simplify(value),
            ("format", Value::String(format)) if FORMATS.contains(&format.as_str()) => value.clone(),
            ("pattern", Value::String(pattern)) if is_regular(pattern) => value.clone(),
            _ if PLAIN.contains(&keyword.as_str()) => value.clone(),
            _ => return None,
        };
        Some((if keyword == "oneOf" { "anyOf".to_owned() } else { keyword.clone() }, value))
    };
    keywords.iter().filter_map(keep).collect()
}

fn is_regular(pattern: &str) -> bool {
    !["(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B", r"\1"].iter().any(|syntax| pattern.contains(syntax))
}

/// An action's schema as the model should see it: without the `metadata` that the library adds to every action.
pub(crate) fn of_action(schema: &Value) -> Value {
    let mut schema = simplify(schema);
    let Some(keywords) = schema.as_object_mut() else { return json!({ "type": "object" }) };
    let needs_metadata =
        keywords.get("required").and_then(Value::as_array).is_some_and(|names| names.contains(&json!("metadata")));
    keywords.entry("type").or_insert(json!("object"));
    if let Some(Value::Object(fields)) = keywords.get_mut("properties") {
        if !needs_metadata {
            fields.shift_remove("metadata");
        }
        keywords.entry("additionalProperties").or_insert(json!(false));
    }
    schema
}

/// What `schema` refers to within `root`, or else itself.
pub(crate) fn resolve<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)).unwrap_or(schema)
}

/// A random value that fits `root`, formats and narrow patterns aside. Its texts are drawn from `words`.
pub(crate) fn draw(root: &Value, words: &[&str], rng: &mut Rng) -> Value {
    Draw { root, words, rng, parts: 0 }.value(root)
}

struct Draw<'a> {
    root: &'a Value,
    words: &'a [&'a str],
    rng: &'a mut Rng,
    parts: usize,
}

impl Draw<'_> {
    fn value(&mut self, schema: &Value) -> Value {
        self.parts += 1;
        let schema = resolve(schema, self.root);
        if self.parts > MOST_PARTS {
            return Value::Null;
        } else if let Some(fixed) = schema.get("const") {
            return fixed.clone();
        } else if let Some(choice) = self.one_of(&schema["enum"]) {
            return choice.clone();
        } else if let Some(branch) = self.one_of(&schema["anyOf"]).or(schema["allOf"].get(0)) {
            return self.value(branch);
        }
        match self.one_of(&schema["type"]).unwrap_or(&schema["type"]).as_str() {
            Some("null") => Value::Null,
            Some("boolean") => self.rng.chance(0.5).into(),
            Some("integer") => {
                let (low, high) = bounds(schema, 1.0);
                (self.rng.between(low.ceil(), high.floor() + 1.0).floor() as i64).into()
            }
            Some("number") => {
                let (low, high) = bounds(schema, 0.0);
                self.rng.between(low, high).into()
            }
            Some("array") => {
                let (least, most) = lengths(schema, "minItems", "maxItems");
                let count = most.min(least + self.rng.below(3));
                (0..count).map(|at| self.value(schema["prefixItems"].get(at).unwrap_or(&schema["items"]))).collect()
            }
            Some("object") => self.object(schema),
            _ => self.text(schema).into(),
        }
    }

    /// A word or, under a pattern, the first of some guesses at a few words that fits it.
    fn text(&mut self, schema: &Value) -> String {
        let (least, most) = lengths(schema, "minLength", "maxLength");
        let fit =
            |text: String| text.chars().cycle().take(text.chars().count().max(least).min(most)).collect::<String>();
        if let Some(pattern) = schema["pattern"].as_str().and_then(|pattern| Regex::new(pattern).ok()) {
            for _ in 0..GUESSES {
                let words: Vec<_> = (0..=self.rng.below(3)).map(|_| self.word()).collect();
                let guess = fit(words.join(*self.rng.pick(&["", " ", ", "])));
                if pattern.is_match(&guess).unwrap_or(false) {
                    return guess;
                }
            }
        }
        fit(self.word())
    }

    fn word(&mut self) -> String {
        if self.words.is_empty() || self.rng.chance(0.25) {
            self.rng.below(10).to_string()
        } else {
            (*self.rng.pick(self.words)).to_owned()
        }
    }

    fn object(&mut self, schema: &Value) -> Value {
        let mut object = Map::new();
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let required = schema["required"].as_array().is_some_and(|names| names.iter().any(|it| it == name));
            if required || field.get("const").is_some() || (self.parts < MOST_PARTS / 8 && self.rng.chance(0.5)) {
                object.insert(name.clone(), self.value(field));
            }
        }
        object.into()
    }

    fn one_of<'v>(&mut self, list: &'v Value) -> Option<&'v Value> {
        list.as_array().filter(|list| !list.is_empty()).map(|list| self.rng.pick(list))
    }
}

/// A range of numbers within the schema's own. An exclusive bound is moved in by `step`.
fn bounds(schema: &Value, step: f64) -> (f64, f64) {
    let low = schema["minimum"].as_f64().or(schema["exclusiveMinimum"].as_f64().map(|low| low + step));
    let high = schema["maximum"].as_f64().or(schema["exclusiveMaximum"].as_f64().map(|high| high - step));
    let low = low.unwrap_or_else(|| high.map_or(0.0, |high| (high - 9.0).min(0.0)));
    (low, high.unwrap_or(low + 9.0))
}

fn lengths(schema: &Value, least: &str, most: &str) -> (usize, usize) {
    let length = |keyword: &str| schema[keyword].as_u64().map(|length| length.min(MOST_PARTS as u64) as usize);
    (length(least).unwrap_or(0), length(most).unwrap_or(MOST_PARTS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keywords_are_dropped_and_fields_of_the_same_name_are_not() {
        let written = json!({ "title": "Edit", "properties": {
            "metadata": { "type": "object" },
            "title": { "title": "Title", "type": "string", "format": "path", "pattern": "(?!x).*" },
            "to": { "oneOf": [{ "const": 1 }], "discriminator": {} },
        }});
        let fields = json!({ "title": { "type": "string" }, "to": { "anyOf": [{ "const": 1 }] } });
        assert_eq!(
            of_action(&written),
            json!({ "type": "object", "properties": fields, "additionalProperties": false })
        );
    }

    #[test]
    fn draws_vary_within_the_schema() {
        let schema = json!({ "type": "object", "$defs": { "Op": { "enum": ["add", "cut"] } }, "required": ["op", "n", "s"],
            "properties": {
                "op": { "$ref": "#/$defs/Op" },
                "n": { "type": "integer", "exclusiveMinimum": -3, "maximum": -1 },
                "s": { "type": "array", "minItems": 1, "maxItems": 1, "items": { "type": "string", "minLength": 3, "maxLength": 3 } },
        }});
        let mut seen = std::collections::BTreeSet::new();
        for seed in 0..100 {
            let drawn = draw(&schema, &["a", "longer"], &mut Rng::new(seed));
            assert!(drawn["s"].as_array().unwrap().len() == 1 && drawn["s"][0].as_str().unwrap().len() == 3, "{drawn}");
            seen.insert(format!("{}{}", drawn["op"].as_str().unwrap(), drawn["n"]));
        }
        assert_eq!(Vec::from_iter(seen), ["add-1", "add-2", "cut-1", "cut-2"]);
    }

    #[test]
    fn a_pattern_of_a_few_words_is_met() {
        let schema = json!({ "type": "string", "pattern": "^[a-z]+, [a-z]+$" });
        assert!((0..20).all(|seed| draw(&schema, &["ab"], &mut Rng::new(seed)) == "ab, ab"));
    }

    #[test]
    fn a_schema_that_recurses_without_end_gives_a_bounded_value() {
        let schema = json!({ "type": "array", "minItems": 2, "items": { "$ref": "#" } });
        assert!(draw(&schema, &[], &mut Rng::new(0)).to_string().len() < 100 * MOST_PARTS);
    }
}
