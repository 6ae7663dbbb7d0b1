//! Who plays a warm start's episodes, and how a model on another server is asked.

use std::{collections::VecDeque, time::Duration};

use serde_json::{Value, json};
use troupe_environment::EnvError;
use troupe_episode::{Scoring, Stored};
use troupe_input::InputError;
use troupe_proto::{Message, Reply, ToolCall, reply_form::Form};
use troupe_remote::{Client, Outage, Patience, Pauses, Reminder, Server, Trouble};
use troupe_settings::{RunFile, WarmStart};

use crate::{conversation::calls_of, script::Script};

/// How often a server may fail at one reply, where that is no outage.
const ATTEMPTS: u32 = 3;

/// Who chooses the replies.
pub enum Player {
    /// The environment's own policy.
    Heuristic,
    /// The model of `warm_start.url`.
    Remote(Box<Remote>),
    /// These are played again, so that they are scored by this run's rewards.
    Earlier(Vec<Stored>),
}

pub struct Remote {
    client: Client,
    limit: Duration,
    reminder: Reminder,
}

impl Player {
    pub(crate) fn remote(run: &RunFile) -> Result<Self, InputError> {
        let WarmStart { url, model, key_variable, insecure, options, timeout_seconds, .. } = &run.settings.warm_start;
        let [url, model] = [url, model].map(|it| it.as_deref().unwrap_or_default());
        let needs_key = *key_variable != WarmStart::default().key_variable;
        let server = Server { table: "warm_start", url, model, key_variable, needs_key, insecure: *insecure, options };
        let (client, limit) = (Client::new(run, &server)?, Duration::from_secs_f64(*timeout_seconds));
        Ok(Self::Remote(Box::new(Remote { client, limit, reminder: Reminder::default() })))
    }
}

impl Remote {
    /// Its next reply in `script`. An outage is waited out.
    pub(crate) async fn reply(&self, script: &Script) -> Result<Reply, EnvError> {
        let conversation = script.conversations.last().cloned().unwrap_or_default();
        let mut required = vec![("messages", history(conversation.messages()))];
        required.extend((!conversation.tools.is_empty()).then(|| ("tools", conversation.definitions())));
        let optional = Vec::from_iter(match &script.form {
            Some(Form::ToolCall(any)) if any.or_json_schema.is_empty() => {
                vec![("tool_choice", json!("required")), ("parallel_tool_calls", json!(false))]
            }
            Some(Form::JsonSchema(schema)) => {
                let format =
                    json!({"name": "reply", "schema": serde_json::from_str::<Value>(schema).unwrap_or_default()});
                vec![("response_format", json!({"type": "json_schema", "json_schema": format}))]
            }
            _ => Vec::new(),
        });
        let (mut pauses, mut failures) = (Pauses::new(Patience::Endless, &self.reminder), 0);
        loop {
            let trouble = match self
                .client
                .complete(required.clone(), optional.clone(), self.limit, &mut Scoring::default())
                .await
            {
                Ok((_, true)) => {
                    return Err(EnvError::Failed(
                        "a reply was cut off; warm_start.options may raise max_tokens".into(),
                    ));
                }
                Ok((message, false)) => return Ok(read(&message, conversation.begun())),
                Err(trouble) => trouble,
            };
            let problem = format!("the model of warm_start.url {trouble}");
            let asked = match trouble {
                Trouble::Reworded => continue,
                Trouble::Denied(_) => return Err(EnvError::Refused(problem)),
                Trouble::Busy(_, asked) => asked,
                Trouble::Late(_) | Trouble::Broken(_) if failures + 1 < ATTEMPTS => {
                    failures += 1;
                    Duration::ZERO
                }
                _ => return Err(EnvError::Failed(problem)),
            };
            pauses.after(problem, asked).await.map_err(|Outage(problem)| EnvError::Failed(problem))?;
        }
    }
}

/// As Chat Completions takes it, where each call has an id and exactly one result.
fn history(messages: impl Iterator<Item = Message>) -> Value {
    let (mut history, mut open, mut count) = (Vec::new(), VecDeque::new(), 0);
    let result = |id: String, content: &str| json!({"role": "tool", "tool_call_id": id, "content": content});
    for message in messages {
        if let Some(id) = open.pop_front_if(|_| message.role == "tool") {
            history.push(result(id, &message.content));
            continue;
        }
        history.extend(open.drain(..).map(|id| result(id, "")));
        let role = if message.role == "tool" { "user" } else { &message.role };
        let mut said = json!({"role": role, "content": message.content});
        let calls = Vec::from_iter(calls_of(&message).into_iter().map(|call| {
            count += 1;
            // Some templates insist on nine characters.
            open.push_back(format!("call{count:05}"));
            let function = json!({"name": call.name, "arguments": Value::from(call.arguments).to_string()});
            json!({"id": open.back(), "type": "function", "function": function})
        }));
        if !calls.is_empty() {
            said["tool_calls"] = calls.into();
        }
        history.push(said);
    }
    history.into()
}

/// Some servers go on from a reply that is `begun`, and others write it whole.
fn read(message: &Value, begun: &str) -> Reply {
    let written = message["content"].as_str().unwrap_or_default();
    let mut reply = Reply::written(written.strip_prefix(begun).unwrap_or(written), false);
    for function in message["tool_calls"].as_array().into_iter().flatten().map(|call| &call["function"]) {
        let arguments = match &function["arguments"] {
            Value::String(text) if text.trim().is_empty() => json!({}),
            Value::String(text) => serde_json::from_str(text).unwrap_or_default(),
            given => given.clone(),
        };
        match function["name"].as_str().filter(|_| arguments.is_object()) {
            Some(name) => reply.tool_calls.push(ToolCall { name: name.into(), arguments: arguments.to_string() }),
            None => reply.tool_call_error = "The tool call needs a name, and a JSON object of arguments.".into(),
        }
    }
    if !reply.tool_call_error.is_empty() {
        reply.tool_calls.clear();
    }
    Reply { prose: if reply.tool_calls.is_empty() { String::new() } else { reply.text.clone() }, ..reply }
}
