//! The five tools: their schemas, and reading a reply as a call of one.

use serde_json::{Map, Value, json};
use troupe_proto::{Reply, Tool};

use crate::plan::{Layer, Level, PRECISIONS, PRUNINGS};

/// The most characters of a parser's complaint that are passed on, since it may quote the reply.
const MAX_COMPLAINT: usize = 160;

/// A valid call. Layers are given by their index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Call {
    Profile(usize),
    Quantize(usize, Level),
    Prune(usize, Level),
    Benchmark,
    Submit,
}

pub(crate) fn schemas(layers: &[Layer]) -> Vec<Tool> {
    let tool = |name: &str, description: &str, arguments: &[(&str, &[&str])]| {
        let properties: Map<_, _> = arguments.iter().map(|&(key, all)| (key.into(), json!({"enum": all}))).collect();
        let mut schema = json!({"type": "object", "properties": properties});
        if !arguments.is_empty() {
            schema["required"] = arguments.iter().map(|&(key, _)| key).collect();
        }
        schema["additionalProperties"] = false.into();
        Tool { name: name.into(), description: description.into(), parameters: schema.to_string() }
    };
    let names: Vec<_> = layers.iter().map(|layer| layer.name).collect();
    let layer = ("layer", names.as_slice());
    vec![
        tool("profile", "Show sensitivity", &[layer]),
        tool("quantize", "Set precision", &[layer, ("dtype", &PRECISIONS.map(|level| level.name))]),
        tool("prune", "Set pruning", &[layer, ("level", &PRUNINGS.map(|level| level.name))]),
        tool("benchmark", "Measure", &[]),
        tool("submit", "Finish", &[]),
    ]
}

impl Call {
    /// The one call in `reply`, or what to tell the model instead.
    pub fn read(reply: &Reply, layers: &[Layer]) -> Result<Self, String> {
        if reply.cut_off {
            return Err("the reply was cut off".into());
        }
        if !reply.tool_call_error.is_empty() {
            return Err(reply.tool_call_error.trim_end_matches('.').chars().take(MAX_COMPLAINT).collect());
        }
        let [call] = reply.tool_calls.as_slice() else { return Err("call exactly one tool".into()) };
        let arguments =
            &mut serde_json::from_str(&call.arguments).map_err(|_| "the arguments must be a JSON object")?;
        let mut layer = || take(arguments, "layer", &Vec::from_iter(layers.iter().map(|layer| layer.name)));
        let names = |levels: [Level; 4]| levels.map(|level| level.name);
        let read = match call.name.as_str() {
            "profile" => Self::Profile(layer()?),
            "quantize" => Self::Quantize(layer()?, PRECISIONS[take(arguments, "dtype", &names(PRECISIONS))?]),
            "prune" => Self::Prune(layer()?, PRUNINGS[take(arguments, "level", &names(PRUNINGS))?]),
            "benchmark" => Self::Benchmark,
            "submit" => Self::Submit,
            _ => return Err("the tools are profile, quantize, prune, benchmark and submit".into()),
        };
        if arguments.is_empty() { Ok(read) } else { Err(format!("too many arguments for {}", call.name)) }
    }

    /// The reply that makes this call.
    pub fn reply(self, layers: &[Layer]) -> Reply {
        match self {
            Self::Profile(at) => Reply::call("profile", json!({"layer": layers[at].name})),
            Self::Quantize(at, to) => Reply::call("quantize", json!({"layer": layers[at].name, "dtype": to.name})),
            Self::Prune(at, to) => Reply::call("prune", json!({"layer": layers[at].name, "level": to.name})),
            Self::Benchmark => Reply::call("benchmark", "{}"),
            Self::Submit => Reply::call("submit", "{}"),
        }
    }
}

/// Removes `key` from `arguments`, and gives the place of its value among `choices`.
fn take(arguments: &mut Map<String, Value>, key: &str, choices: &[&str]) -> Result<usize, String> {
    let given = arguments.remove(key).unwrap_or_default();
    choices.iter().position(|&name| given == name).ok_or_else(|| format!("{key} must be one of {}", choices.join(", ")))
}
