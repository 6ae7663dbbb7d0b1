//! What a server's answers mean, whichever way they came.

use std::{borrow::Cow, time::Duration};

use serde_json::{Map, Value};
use troupe_input::secrets;

/// A larger answer is refused before it is read.
pub(super) const MAX_ANSWER_BYTES: usize = 48 << 20;
/// No context holds more of one text, so the rest is not kept.
const MOST_KEPT_BYTES: usize = 4 << 20;
/// Of a server's own words, this many reach a log or the model.
const MOST_QUOTED: usize = 400;

/// The answer to a reset or a step.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Frame {
    /// Without `reward`, `done` and `episode_id`.
    pub observation: Map<String, Value>,
    pub reward: Option<f64>,
    pub done: bool,
}

/// Why a call gave no answer. Only `Invalid` is known to be the model's doing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Fault {
    /// With the server's capacity, if it said.
    #[error("it is full")]
    Full(Option<usize>),
    #[error("{0}")]
    Down(String),
    #[error("it refused the credentials ({0}); see OPENENV_API_KEY and env.options.header_variables")]
    Denied(String),
    #[error("the connection was lost: {0}")]
    Lost(String),
    #[error("it no longer holds the episode (409); env.options.max_sessions may be too high")]
    Evicted,
    /// The action does not fit the schema, and changed nothing.
    #[error("{0}")]
    Invalid(String),
    /// A validator of the environment's own refused a value, which ends the session.
    #[error("a validator refused a value")]
    Refused,
    /// The environment raised an exception, because of the action or not. The text is whole, as its cause may come last.
    #[error("{}", shorten(.0))]
    Raised(String),
    #[error("steps that never returned hold all of its sessions; restart the server")]
    Stuck,
    /// The answer was too late, too large or unreadable, because of the action or not.
    #[error("{0}")]
    Unanswered(String),
    #[error("{0}")]
    Broken(String),
}

impl Fault {
    pub fn too_large() -> Self {
        Self::Unanswered(format!("its answer is larger than the limit of {} MiB", MAX_ANSWER_BYTES >> 20))
    }

    /// Whether the action that met it may be its cause.
    pub fn may_be_provoked(&self) -> bool {
        matches!(self, Self::Refused | Self::Raised(_) | Self::Unanswered(_) | Self::Lost(_))
    }

    /// The meaning of an `error` message on /ws, in answer to a request that carried `sent`.
    pub fn from_error(error: &Value, sent: &Value) -> Self {
        let whole = error["message"].as_str();
        let message = shorten(whole.unwrap_or("no reason was given"));
        match error["code"].as_str().unwrap_or_default() {
            "CAPACITY_REACHED" => Self::Full(error["max_sessions"].as_u64().map(|limit| limit as usize)),
            "FACTORY_ERROR" => Self::Down(format!("it cannot build its environment: {message}")),
            "VALIDATION_ERROR" => match error["errors"].as_array() {
                None => Self::Invalid(message),
                Some(errors) if errors.iter().all(|error| concerns(error, sent)) => Self::Invalid(complaints(errors)),
                // The environment's own code built something invalid.
                Some(errors) => Self::Raised(complaints(errors)),
            },
            // The library trips over its own report of a validator's exception.
            "SESSION_ERROR"
                if message.starts_with("Unable to serialize unknown type") && message.contains("Error'") =>
            {
                Self::Refused
            }
            "EXECUTION_ERROR" | "SESSION_ERROR" => Self::Raised(whole.unwrap_or_default().into()),
            code => Self::Broken(format!("{message} ({})", shorten(code))),
        }
    }
}

impl Frame {
    /// Reads an answer that has `reward` and `done` beside its observation, or inside it.
    pub fn read(mut answer: Value) -> Result<Self, Fault> {
        let mut observation = match answer.get_mut("observation").map(Value::take) {
            Some(Value::Object(fields)) => fields,
            Some(Value::Null) => Map::new(),
            Some(other) => Map::from_iter([("text".to_owned(), other)]),
            None => return Err(Fault::Broken("its answer has no `observation`".into())),
        };
        observation.shift_remove("episode_id");
        observation.values_mut().for_each(scrub);
        let [reward, done] = ["reward", "done"].map(|name| {
            let inside = observation.shift_remove(name);
            answer.get(name).filter(|beside| !beside.is_null()).cloned().or(inside).unwrap_or_default()
        });
        let done = number(&done, "done").map_err(Fault::Broken)?.is_some_and(|done| done != 0.0);
        Ok(Self { observation, reward: number(&reward, "reward").map_err(Fault::Broken)?, done })
    }

    /// The kind and the message of a tool's failure, if that is what this reports.
    pub fn tool_error(&self) -> Option<(&str, &str)> {
        let error = self.observation.get("error").filter(|_| self.observation.contains_key("tool_name"))?;
        Some((error["error_type"].as_str()?, error["message"].as_str().unwrap_or_default()))
    }
}

/// An observation may echo a credential, which the model would then read and the transcripts keep.
fn scrub(value: &mut Value) {
    match value {
        Value::String(text) => {
            text.truncate(text.floor_char_boundary(MOST_KEPT_BYTES));
            text.shrink_to_fit();
            if let Cow::Owned(clean) = secrets::scrub(text) {
                *text = clean;
            }
        }
        Value::Array(items) => items.iter_mut().for_each(scrub),
        Value::Object(fields) => fields.values_mut().for_each(scrub),
        _ => {}
    }
}

/// The figure in the field `name`. Null is missing, which is not zero.
pub(super) fn number(value: &Value, name: &str) -> Result<Option<f64>, String> {
    match value {
        Value::Null => Ok(None),
        Value::Bool(flag) => Ok(Some(f64::from(*flag))),
        Value::Number(number) => Ok(number.as_f64()),
        other => Err(format!("`{name}` is {}, which is neither a number nor a boolean", shorten(&other.to_string()))),
    }
}

/// Parses an answer. The parser refuses more than 127 levels of nesting.
pub(super) fn parse(bytes: &[u8]) -> Result<Value, Fault> {
    serde_json::from_slice(bytes)
        .map_err(|error| Fault::Unanswered(format!("its answer cannot be read as JSON: {error}")))
}

/// Gives up on `call` after `patience`. Its connection must then be dropped, as the answer may still come.
pub(super) async fn within<T>(patience: Duration, call: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    let late = |_| Fault::Unanswered(format!("no answer within env.timeout_seconds ({patience:?})"));
    tokio::time::timeout(patience, call).await.map_err(late)?
}

/// Pydantic's list of errors, as one line.
pub(super) fn complaints(errors: &[Value]) -> String {
    let complaint = |error: &Value| {
        let path = error["loc"].as_array().into_iter().flatten();
        let path: Vec<_> = path.map(|part| part.as_str().map_or_else(|| part.to_string(), str::to_owned)).collect();
        format!("{}: {}", path.join("."), error["msg"].as_str().unwrap_or("invalid"))
    };
    shorten(&errors.iter().map(complaint).collect::<Vec<_>>().join("; "))
}

/// The start of a server's words, on one line and without what it may have echoed of the request.
pub(super) fn shorten(text: &str) -> String {
    let text = secrets::scrub_echo(text);
    let mut chars = text.trim().chars().map(|c| if c.is_control() { ' ' } else { c });
    let start: String = chars.by_ref().take(MOST_QUOTED).collect();
    if chars.next().is_some() { start + "…" } else { start }
}

/// Whether one of Pydantic's errors is about `sent`, judging by the input that it quotes.
fn concerns(error: &Value, sent: &Value) -> bool {
    fn holds(whole: &Value, part: &Value) -> bool {
        whole == part
            || whole.as_array().is_some_and(|items| items.iter().any(|item| holds(item, part)))
            || whole.as_object().is_some_and(|fields| fields.values().any(|field| holds(field, part)))
    }
    let Some(input) = error.get("input") else { return true };
    input == sent || error["loc"][0].as_str().and_then(|field| sent.get(field)).is_some_and(|field| holds(field, input))
}
