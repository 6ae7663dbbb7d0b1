//! Well-formed replies, made from nothing but what an observation declares.

use serde_json::{Map, Value, json};
use troupe_proto::{Observation, Reply, Tool, reply_form::Form};

use crate::Rng;

/// The most actions that are tried on a task, unless it has more tools or choices than this.
const ACTIONS: usize = 24;
/// The most values in one example, as a schema may refer to itself.
const VALUES: usize = 256;
/// How deeply an example nests.
const DEPTH: usize = 12;

/// What can be said in answer to one observation.
pub struct Offer<'a> {
    /// Those that may be called.
    pub tools: &'a [Tool],
    /// The environment's fixed list, if it has one.
    pub choices: &'a [String],
    /// What is answered.
    pub observation: &'a Observation,
}

impl Offer<'_> {
    /// Each choice, or each tool or variant of the JSON schema with a few sets of arguments. None for free text.
    pub fn actions(&self) -> Vec<Reply> {
        let count = match self.choices().len() {
            0 => ACTIONS.max(self.tools.len()),
            choices => choices,
        };
        let mut actions = Vec::new();
        for index in 0..count.min(8 * ACTIONS) {
            actions.extend(self.nth(index).filter(|action| !actions.contains(action)));
        }
        actions
    }

    /// Every choice, tool or variant comes up before any comes up again, with other arguments.
    pub fn nth(&self, index: usize) -> Option<Reply> {
        let (mut first, round) = (Some(index), index / self.tools.len().max(1));
        self.reply(&mut |options| first.take().unwrap_or(round) % options)
    }

    /// Whether the actions may differ from one observation to the next.
    pub fn is_changeable(&self) -> bool {
        self.choices.is_empty() && matches!(self.form(), Some(Form::Choices(_) | Form::JsonSchema(_)))
    }

    /// Any well-formed reply. In free text, that is one of the observation's own words.
    pub fn guess(&self, rng: &mut Rng) -> Reply {
        self.reply(&mut |options| rng.below(options)).unwrap_or_else(|| {
            let said = self.observation.messages.last().map_or("", |message| &message.content);
            let words: Vec<_> = said.split_whitespace().chain(["0", "1", "yes", "no"]).collect();
            Reply::text(*rng.pick(&words))
        })
    }

    /// A reply that the user wrote. Where there are tools, `NAME {…}` is a call, and anything else is plain text.
    pub fn read(&self, text: &str) -> Reply {
        let call = |tool: &Tool| match text.strip_prefix(&tool.name)?.trim() {
            "" => Some(Reply::call(&tool.name, "{}")),
            rest => Some(Reply::call(&tool.name, serde_json::from_str(rest).ok().filter(Value::is_object)?)),
        };
        self.tools.iter().find_map(call).unwrap_or_else(|| Reply::text(text))
    }

    /// The replies that are listed, which are then all that there are.
    pub fn choices(&self) -> &[String] {
        match self.form() {
            Some(Form::Choices(list)) => &list.choices,
            _ => self.choices,
        }
    }

    fn form(&self) -> Option<&Form> {
        self.observation.form.as_ref()?.form.as_ref()
    }

    /// `pick` is given a number of options, and says which to take.
    fn reply(&self, pick: &mut dyn FnMut(usize) -> usize) -> Option<Reply> {
        if let Some(choice) = one_of(self.choices(), pick) {
            Some(Reply::text(choice))
        } else if let Some(Form::JsonSchema(schema)) = self.form() {
            Some(Reply::text(example(schema, pick)?.to_string()))
        } else {
            let tool = one_of(self.tools, pick)?;
            let arguments = example(&tool.parameters, pick).filter(Value::is_object);
            Some(Reply::call(&tool.name, arguments.unwrap_or_else(|| json!({}))))
        }
    }
}

fn one_of<'a, T>(options: &'a [T], pick: &mut dyn FnMut(usize) -> usize) -> Option<&'a T> {
    if options.is_empty() { None } else { options.get(pick(options.len())) }
}

/// A value that fits the JSON Schema, as far as its types, lists, bounds and local references go.
fn example(schema: &str, pick: &mut dyn FnMut(usize) -> usize) -> Option<Value> {
    let root: Value = serde_json::from_str(schema).ok()?;
    Some(Example { root: &root, pick, values_left: VALUES }.of(&root, 0))
}

struct Example<'a> {
    root: &'a Value,
    pick: &'a mut dyn FnMut(usize) -> usize,
    values_left: usize,
}

impl<'a> Example<'a> {
    fn of(&mut self, schema: &'a Value, depth: usize) -> Value {
        if depth > DEPTH || self.values_left == 0 {
            return Value::Null;
        }
        self.values_left -= 1;
        if let Some(value) = schema.get("const").or_else(|| self.among(schema, "enum")) {
            return value.clone();
        }
        let referred = schema["$ref"].as_str().and_then(|path| self.root.pointer(path.strip_prefix('#')?));
        let branch = || ["anyOf", "oneOf", "allOf"].into_iter().find_map(|key| self.among(schema, key));
        if let Some(inner) = referred.or_else(branch) {
            return self.of(inner, depth + 1);
        }
        let kind = self.among(schema, "type").unwrap_or(&schema["type"]).as_str();
        let at_least = |key: &str| schema[key].as_u64().unwrap_or(1).clamp(1, VALUES as u64) as usize;
        match kind.unwrap_or(if schema["properties"].is_object() { "object" } else { "string" }) {
            "object" => {
                let properties = schema["properties"].as_object().into_iter().flatten();
                properties.map(|(name, inner)| (name.clone(), self.of(inner, depth + 1))).collect::<Map<_, _>>().into()
            }
            "array" => (0..at_least("minItems")).map(|_| self.of(&schema["items"], depth + 1)).collect(),
            "integer" | "number" => self.number(schema),
            "boolean" => ((self.pick)(2) == 1).into(),
            "null" => Value::Null,
            _ => ["a", "1"][(self.pick)(2)].repeat(at_least("minLength")).into(),
        }
    }

    fn among(&mut self, schema: &'a Value, key: &str) -> Option<&'a Value> {
        one_of(schema[key].as_array()?, self.pick)
    }

    /// One of a few, spread from the lower bound to the upper.
    fn number(&mut self, schema: &Value) -> Value {
        let bound = |key: &str, exclusive: &str, inward: f64| {
            schema[key].as_f64().or_else(|| Some(schema[exclusive].as_f64()? + inward))
        };
        let (low, high) = (bound("minimum", "exclusiveMinimum", 1.0), bound("maximum", "exclusiveMaximum", -1.0));
        let low = low.unwrap_or(high.map_or(0.0, |high| (high - 7.0).min(0.0)));
        let value = low + (high.unwrap_or(low + 7.0) - low) * (self.pick)(8) as f64 / 7.0;
        if schema["type"] == "number" { value.into() } else { (value.round() as i64).into() }
    }
}
