//! Tool calls as JSON. One list of signatures gives the reply form, the validation and the random policy, so
//! the three cannot disagree.

use serde_json::{Map, Value, json};
use troupe_environment::Rng;
use troupe_proto::{Reply, ReplyForm};

use crate::tools::Tool;

const MAX_REPLY_BYTES: usize = 4096;
const MAX_TEXT_CHARS: usize = 80;

/// What an argument may be.
#[derive(Clone, Debug)]
pub(crate) enum Values {
    OneOf(Vec<String>),
    Text,
}

impl Values {
    pub fn one_of(words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::OneOf(words.into_iter().map(Into::into).collect())
    }

    fn admit(&self, value: &str) -> bool {
        match self {
            Self::OneOf(words) => words.iter().any(|word| word == value),
            Self::Text => value.chars().count() <= MAX_TEXT_CHARS,
        }
    }
}

/// One way to call a tool.
#[derive(Clone, Debug)]
pub(crate) struct Signature {
    pub tool: Tool,
    pub parameters: Vec<(&'static str, Values)>,
}

impl Signature {
    fn schema(&self) -> Value {
        let mut properties = Map::from_iter([("tool".to_owned(), json!({ "const": self.tool.name() }))]);
        for (name, values) in &self.parameters {
            let schema = match values {
                Values::OneOf(words) => json!({ "enum": words }),
                Values::Text => json!({ "type": "string", "maxLength": MAX_TEXT_CHARS }),
            };
            properties.insert((*name).into(), schema);
        }
        let required: Vec<_> = properties.keys().collect();
        json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false })
    }

    fn bind(&self, object: &Map<String, Value>) -> Option<Call> {
        let argument = |(name, values): &(&str, Values)| {
            let value = object.get(*name)?.as_str().filter(|value| values.admit(value))?;
            Some((name.to_string(), value.to_owned()))
        };
        let arguments: Vec<_> = self.parameters.iter().map(argument).collect::<Option<_>>()?;
        (object.len() == arguments.len() + 1).then_some(Call { tool: self.tool, arguments })
    }

    fn usage(&self) -> String {
        let parameter = |(name, values): &(&str, Values)| match values {
            Values::OneOf(words) => format!("{name}: {}", words.join("|")),
            Values::Text => format!("{name}: up to {MAX_TEXT_CHARS} characters"),
        };
        format!("{}({})", self.tool.name(), self.parameters.iter().map(parameter).collect::<Vec<_>>().join(", "))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub tool: Tool,
    pub arguments: Vec<(String, String)>,
}

impl Call {
    /// A call with `values` for the tool's documented parameters.
    pub fn new(tool: Tool, values: &[&str]) -> Self {
        let arguments = tool.parameters().iter().zip(values).map(|(name, value)| (name.to_string(), value.to_string()));
        Self { tool, arguments: arguments.collect() }
    }

    /// The argument at `position`, if there is one.
    pub fn value(&self, position: usize) -> Option<&str> {
        self.arguments.get(position).map(|(_, value)| value.as_str())
    }

    fn json(&self) -> Value {
        let arguments = self.arguments.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        [("tool", self.tool.name())].into_iter().chain(arguments).collect()
    }
}

/// The reply that makes `calls`.
pub(crate) fn reply(calls: &[Call]) -> Reply {
    let json = match calls {
        [call] => call.json(),
        calls => calls.iter().map(Call::json).collect(),
    };
    Reply::text(json.to_string())
}

/// What one turn may call. It is never empty, and nor is any list of values in it.
pub(crate) struct Menu {
    pub signatures: Vec<Signature>,
    pub max_calls: usize,
}

impl Menu {
    pub fn form(&self) -> ReplyForm {
        let call = json!({ "anyOf": self.signatures.iter().map(Signature::schema).collect::<Vec<_>>() });
        if self.max_calls == 1 {
            return ReplyForm::json_schema(call);
        }
        let one = json!({ "$ref": "#/$defs/call" });
        let list = json!({ "type": "array", "items": one, "minItems": 1, "maxItems": self.max_calls });
        ReplyForm::json_schema(json!({ "$defs": { "call": call }, "anyOf": [one, list] }))
    }

    /// The calls in `reply`, or what to tell the model. The feedback never quotes the reply.
    pub fn read(&self, reply: &Reply) -> Result<Vec<Call>, String> {
        if reply.cut_off || reply.text.len() > MAX_REPLY_BYTES {
            return Err("The reply is too long.".into());
        }
        // Unconstrained models like to fence their JSON.
        let text = reply.text.trim().trim_start_matches("```json").trim_matches('`');
        match serde_json::from_str(text) {
            Ok(Value::Array(calls)) if (1..=self.max_calls).contains(&calls.len()) => {
                calls.iter().map(|call| self.bind(call)).collect()
            }
            Ok(Value::Array(_)) => Err(format!("Make at least 1 call and at most {}.", self.max_calls)),
            Ok(call) => Ok(vec![self.bind(&call)?]),
            Err(_) => Err("Reply with JSON only.".into()),
        }
    }

    fn bind(&self, call: &Value) -> Result<Call, String> {
        let (Some(object), Some(name)) = (call.as_object(), call.get("tool").and_then(Value::as_str)) else {
            return Err("A call is an object with a \"tool\".".into());
        };
        let mut signatures = self.signatures.iter().filter(|signature| signature.tool.name() == name);
        if let Some(call) = signatures.clone().find_map(|signature| signature.bind(object)) {
            return Ok(call);
        }
        Err(match signatures.next_back() {
            Some(signature) => format!("Expected {}.", signature.usage()),
            None => "That tool is not available now.".into(),
        })
    }

    pub fn random_call(&self, rng: &mut Rng) -> Call {
        let Signature { tool, parameters } = rng.pick(&self.signatures);
        let argument = |(name, values): &(&str, Values)| match values {
            Values::OneOf(words) => (name.to_string(), rng.pick(words).clone()),
            Values::Text => (name.to_string(), "Seen.".into()),
        };
        Call { tool: *tool, arguments: parameters.iter().map(argument).collect() }
    }
}
