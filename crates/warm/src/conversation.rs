//! One conversation, and the row that spells it.

use serde_json::{Map, Value, json};
use troupe_chat::ToolCall;
use troupe_episode::Task;
use troupe_proto::{Message, Tool};
use troupe_rows::{is_field, messages, quote};
use troupe_run::Look;

/// A prompt, and the replies that are to be learned.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// It may end with the start of the first reply.
    pub(crate) prompt: Vec<Message>,
    pub(crate) tools: Vec<Tool>,
    pub(crate) turns: Vec<Turn>,
    pub(crate) played: Option<Played>,
    /// Where it is from, for messages.
    pub(crate) place: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Turn {
    /// With any thought, in its tags.
    pub text: String,
    pub calls: Vec<ToolCall>,
    pub is_trained: bool,
    pub observation: Vec<Message>,
}

/// The episode that a conversation is of.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Played {
    pub task: Task,
    pub task_key: String,
    pub reward: f64,
}

impl Conversation {
    /// From a JSON object: `messages`, or a `prompt` and a `completion`, and any `tools`.
    pub fn read(row: &str) -> Result<Self, String> {
        let mut row: Map<_, _> = serde_json::from_str(row).map_err(|error| format!("it is no JSON object: {error}"))?;
        let names = Vec::from_iter(row.keys().map(|name| quote(name))).join(", ");
        let has_completion = row.keys().any(|name| is_field(name, "completion"));
        let mut take = |field: &str| take(&mut row, field);
        if let Some(name) = ["image", "images", "chat_template_kwargs"].into_iter().find(|name| take(name).is_some()) {
            return Err(format!("its field `{name}` would be left out; remove it"));
        }
        let whole = ["messages", "conversations"].into_iter().find_map(|name| Some((name, take(name)?)));
        let (mut said, start) = match (take("prompt"), take("completion"), whole) {
            (Some(prompt), Some(completion), _) => {
                let prompt = read_field("prompt", prompt, Some("user"))?;
                let start = prompt.len();
                (prompt.into_iter().chain(read_field("completion", completion, Some("assistant"))?).collect(), start)
            }
            (_, _, Some((name, whole))) => {
                let said = read_field(name, whole, None)?;
                // A greeting answers nothing, so it is a part of the prompt.
                let asked = said.iter().position(|(it, _)| it.role == "user").ok_or("it has no user message")?;
                (said, asked + 1)
            }
            (Some(_), None, _) if has_completion => return Err("its `completion` is empty".into()),
            _ => {
                return Err(format!(
                    "it needs `messages`, or a `prompt` and a `completion` that are not empty, and has {names}"
                ));
            }
        };
        let first = said.iter().skip(start).position(|(message, _)| message.role == "assistant");
        let rest = said.split_off(start + first.ok_or("it has no reply of the assistant's to learn")?);
        let mut prompt = Vec::from_iter(said.into_iter().map(|(message, _)| message));
        if let Some(Value::String(system)) = take("system").or(take("system_prompt"))
            && prompt.first().is_some_and(|first| first.role != "system")
        {
            prompt.insert(0, Message::new("system", system));
        }
        let mut turns = Vec::<Turn>::new();
        for (message, is_trained) in rest {
            match turns.last_mut() {
                Some(turn) if message.role != "assistant" => turn.observation.push(message),
                _ => turns.push(Turn {
                    calls: calls_of(&message),
                    text: message.content,
                    is_trained,
                    observation: Vec::new(),
                }),
            }
        }
        let tools = take("tools").map_or(Some(Vec::new()), messages::tools);
        let tools = tools.ok_or("its `tools` are not a list of definitions, each with a `name`")?;
        let played = take("played").and_then(|played| {
            let task = serde_json::from_value(played["task"].clone()).ok()?;
            Some(Played { task, task_key: played["task_key"].as_str()?.into(), reward: played["reward"].as_f64()? })
        });
        Ok(Self { prompt, tools: tools.iter().map(read_tool).collect(), turns, played, place: String::new() })
    }

    /// What [`Self::read`] makes the same of.
    pub fn to_row(&self) -> Value {
        let completion = self.turns.iter().flat_map(|turn| {
            let mut reply = spell(&turn.message());
            if !turn.is_trained {
                reply["weight"] = 0.into();
            }
            [reply].into_iter().chain(turn.observation.iter().map(spell))
        });
        let mut row = json!({"prompt": Value::from_iter(self.prompt.iter().map(spell)), "completion": Value::from_iter(completion)});
        if !self.tools.is_empty() {
            row["tools"] = self.definitions();
        }
        if let Some(Played { task, task_key, reward }) = &self.played {
            row["played"] = json!({"task": task, "task_key": task_key, "reward": reward});
        }
        row
    }

    /// Its scenario and its look, by which an evaluation knows a task that was trained on.
    pub fn look(&self) -> (String, Look) {
        let said = |Message { role, content, fields }: &Message| {
            troupe_episode::Message::new(role.clone(), content.clone(), fields)
        };
        let Played { task, task_key, .. } = self.played.clone().unwrap_or_default();
        (task.scenario, Look::new(&Vec::from_iter(self.prompt.iter().map(said)), &task_key))
    }

    /// The start of the next reply, if it has one.
    pub(crate) fn begun(&self) -> &str {
        self.prompt.last().filter(|last| last.role == "assistant" && self.turns.is_empty()).map_or("", |it| &it.content)
    }

    /// All its messages, in order. A reply and its start are one.
    pub(crate) fn messages(&self) -> impl Iterator<Item = Message> {
        let later = self.turns.iter().flat_map(|turn| [turn.message()].into_iter().chain(turn.observation.clone()));
        let (mut prompt, mut later) = (self.prompt.clone(), Vec::from_iter(later));
        if let Some(first) = later.first_mut()
            && let Some(begun) = prompt.pop_if(|last| last.role == "assistant")
        {
            first.content.insert_str(0, &begun.content);
        }
        prompt.into_iter().chain(later)
    }

    /// Its tools, as chat APIs take them.
    pub(crate) fn definitions(&self) -> Value {
        let definition = |Tool { name, description, parameters }: &Tool| {
            let parameters: Value = serde_json::from_str(parameters).unwrap_or_default();
            json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
        };
        self.tools.iter().map(definition).collect()
    }
}

impl Played {
    pub fn place(&self) -> String {
        format!("task {} of `{}`", self.task.seed, self.task.scenario)
    }
}

impl Turn {
    fn message(&self) -> Message {
        let call =
            |it: &ToolCall| json!({"type": "function", "function": {"name": it.name, "arguments": it.arguments}});
        let fields = json!({"tool_calls": Value::from_iter(self.calls.iter().map(call))});
        let fields = if self.calls.is_empty() { String::new() } else { fields.to_string() };
        Message { fields, ..Message::new("assistant", &self.text) }
    }
}

/// A message as a JSON object.
pub(crate) fn spell(Message { role, content, fields }: &Message) -> Value {
    let fields: Map<_, _> = serde_json::from_str(fields).unwrap_or_default();
    [("role".into(), json!(role)), ("content".into(), json!(content))].into_iter().chain(fields).collect()
}

pub(crate) fn calls_of(message: &Message) -> Vec<ToolCall> {
    let fields: Value = serde_json::from_str(&message.fields).unwrap_or_default();
    let call = |call: &Value| {
        let function = call.get("function").unwrap_or(call);
        Some(ToolCall {
            name: function["name"].as_str()?.into(),
            arguments: function["arguments"].as_object()?.clone(),
        })
    };
    fields["tool_calls"].as_array().into_iter().flatten().filter_map(call).collect()
}

/// The field, however its name is typed, unless it is empty.
fn take(object: &mut Map<String, Value>, field: &str) -> Option<Value> {
    let name = object.keys().find(|name| is_field(name, field))?.clone();
    let is_empty = |value: &Value| [json!(null), json!(""), json!([]), json!({})].contains(value);
    object.shift_remove(&name).filter(|value| !is_empty(value))
}

/// The messages of a field, each with whether it is trained. Text is what a `speaker` says, if the field has one.
fn read_field(name: &str, value: Value, speaker: Option<&str>) -> Result<Vec<(Message, bool)>, String> {
    let has_role =
        |item: &Value| item.as_object().is_some_and(|it| it.keys().any(|key| is_field(key, "role") || key == "from"));
    let listed =
        messages::listed(value.clone()).filter(|items| value.is_array() || items.first().is_some_and(has_role));
    let mut items = match (listed, speaker, value) {
        (Some(items), ..) => items,
        (None, Some(role), Value::String(text)) => return Ok(vec![(Message::new(role, text), true)]),
        (None, Some(role), Value::Number(number)) => return Ok(vec![(Message::new(role, number.to_string()), true)]),
        _ => return Err(format!("its field `{name}` is not a list of messages")),
    };
    let trained: Vec<_> = items.iter_mut().map(simplify).collect::<Result<_, _>>()?;
    let read = messages::read(items).map_err(|cause| format!("its field `{name}` {cause}"))?;
    let sent = |messages::Message { role, content, fields }| Message { role: role.into(), content, fields };
    Ok(read.into_iter().map(sent).zip(trained).collect())
}

/// Takes out of a message what only fine-tuning data has, and says whether it is trained.
fn simplify(item: &mut Value) -> Result<bool, String> {
    let Some(message) = item.as_object_mut() else { return Ok(true) };
    // ShareGPT's names.
    if let Some(from) = message.shift_remove("from") {
        let role = [("human", "user"), ("gpt", "assistant")].into_iter().find(|(name, _)| from == *name);
        let content = message.shift_remove("value").unwrap_or_default();
        message.extend([("role".into(), role.map_or(from, |(_, role)| role.into())), ("content".into(), content)]);
    }
    if let Some(Value::String(thought)) =
        ["reasoning_content", "reasoning", "thinking"].into_iter().find_map(|it| take(message, it))
    {
        match message.entry("content").or_insert(Value::Null) {
            Value::Array(parts) => parts.insert(0, json!({"type": "text", "text": with_thought(&thought, "")})),
            content => *content = with_thought(&thought, content.as_str().unwrap_or_default()).into(),
        }
    }
    match take(message, "weight") {
        Some(weight) if weight.as_f64() == Some(0.0) => Ok(false),
        Some(weight) if weight.as_f64() != Some(1.0) => {
            Err(format!("a message's `weight` must be 0 or 1, not {weight}"))
        }
        _ => Ok(true),
    }
}

pub(crate) fn with_thought(thought: &str, answer: &str) -> String {
    if thought.trim().is_empty() { answer.into() } else { format!("<think>\n{}\n</think>\n\n{answer}", thought.trim()) }
}

fn read_tool(tool: &Value) -> Tool {
    let tool = tool.get("function").unwrap_or(tool);
    let [name, description] = ["name", "description"].map(|key| tool[key].as_str().unwrap_or_default().into());
    let parameters = Some(&tool["parameters"]).filter(|schema| schema.is_object());
    Tool {
        name,
        description,
        parameters: parameters.unwrap_or(&json!({"type": "object", "properties": {}})).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn every_way_to_spell_a_conversation_gives_the_same_one() {
        let plain = Conversation::read(r#"{"prompt": "Q", "completion": "7"}"#).unwrap();
        for row in [
            r#"{" Prompt": "Q", "COMPLETION": 7, "tools": null, "id": 3}"#,
            r#"{"prompt": "Q", "messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "7", "weight": 1}]}"#,
            r#"{"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "7"}]}"#,
            r#"{"prompt": "[{'role': 'user', 'content': 'Q'}]", "completion": [{"role": "assistant", "content": "7", "thinking": null}]}"#,
        ] {
            assert_eq!(Conversation::read(row).unwrap(), plain, "{row}");
        }
        assert_eq!(Conversation::read(r#"{"prompt": "Q", "completion": "[1, 2]"}"#).unwrap().turns[0].text, "[1, 2]");
    }

    #[test]
    fn a_greeting_and_a_prompts_own_replies_are_not_trained() {
        let said = |roles: &str| {
            let role = |letter| if letter == 'u' { "user" } else { "assistant" };
            Value::from_iter(roles.chars().map(|letter| json!({"role": role(letter), "content": "Text"})))
        };
        for (row, shape) in [
            (json!({"messages": said("auauau")}), (2, 2)),
            (json!({"prompt": said("uaua"), "completion": "x"}), (4, 1)),
        ] {
            let read = Conversation::read(&row.to_string()).unwrap();
            assert_eq!((read.prompt.len(), read.turns.len()), shape);
        }
    }

    #[test]
    fn what_cannot_be_learned_as_it_is_meant_is_refused_by_name() {
        for (row, words) in [
            (r#"{"question": "Q", "answer": "A"}"#, "has `question`, `answer`"),
            (r#"{"prompt": "Q", "completion": ""}"#, "its `completion` is empty"),
            (r#"{"conversations": "Hello"}"#, "field `conversations`"),
            (r#"{"messages": [{"role": "user", "content": "Q"}]}"#, "no reply"),
            (r#"{"messages": "Hello"}"#, "not a list of messages"),
            (r#"{"prompt": "Q", "completion": [{"role": "bot", "content": "A"}]}"#, "role `bot`"),
            (r#"{"prompt": "Q", "completion": [{"role": "assistant", "content": "A", "weight": 0.5}]}"#, "0 or 1"),
            (r#"{"prompt": "Q", "completion": "A", "images": ["a.png"]}"#, "`images` would be left out"),
            (r#"{"prompt": "Q", "completion": "A", "tools": ["search"]}"#, "definitions"),
        ] {
            let error = Conversation::read(row).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

        #[test]
        fn any_conversation_survives_being_stored(
            prompt in ".{0,20}", turns in prop::collection::vec((".{0,20}", any::<bool>(), any::<bool>(), ".{0,9}"), 1..4),
        ) {
            let turn = |(text, has_call, is_trained, result): (String, bool, bool, String)| {
                let call = ToolCall { name: "f".into(), arguments: Map::from_iter([("x".into(), json!(result))]) };
                Turn { text, calls: Vec::from_iter(has_call.then_some(call)), is_trained, observation: vec![Message::new("tool", result)] }
            };
            let conversation = Conversation {
                prompt: vec![Message::new("user", prompt)],
                tools: vec![read_tool(&json!({"name": "f"}))],
                turns: turns.into_iter().map(turn).collect(),
                played: Some(Played { reward: 0.1, ..Played::default() }),
                place: String::new(),
            };
            prop_assert_eq!(Conversation::read(&conversation.to_row().to_string()), Ok(conversation));
        }
    }
}
