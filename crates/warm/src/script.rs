//! Writes down an episode as it is played: one conversation, and another for each branch of an agent's.

use serde_json::{Map, Value};
use troupe_chat::{Chat, ToolCall, spaced};
use troupe_proto::{Branch, Observation, Reply, reply_form::Form};

use crate::conversation::{Conversation, Turn, with_thought};

#[derive(Default)]
pub struct Script {
    pub conversations: Vec<Conversation>,
    /// That of each turn.
    places: Vec<usize>,
    /// That of the next reply.
    pub form: Option<Form>,
}

impl Script {
    /// Takes in an observation that is to be answered.
    pub fn hear(&mut self, observation: &Observation) {
        let (messages, call) = (observation.messages.clone(), observation.call.clone().unwrap_or_default());
        self.form = observation.form.clone().and_then(|form| form.form);
        let last = self.conversations.last_mut().and_then(|conversation| conversation.turns.last_mut());
        // Only a prompt can end with the start of a reply.
        if let Some(turn) = last.filter(|_| call.branch.is_none() && !call.begun) {
            return turn.observation = messages;
        }
        let whole = Branch { turn: self.places.len().saturating_sub(1) as u32, kept: u32::MAX };
        let Branch { turn, kept } = call.branch.unwrap_or(whole);
        let earlier =
            self.places.get(turn as usize).into_iter().flat_map(|&place| self.conversations[place].messages());
        let prompt = earlier.take(kept as usize).chain(messages).collect();
        self.conversations.push(Conversation { prompt, tools: observation.tools.clone(), ..Conversation::default() });
    }

    /// Takes in its reply, spelt as a model would have to spell it inside the form.
    pub fn say(&mut self, chat: &Chat, reply: &Reply, is_trained: bool) {
        let Some(conversation) = self.conversations.last_mut() else { return };
        let schema = |text: &str| serde_json::from_str::<Value>(text).unwrap_or_default();
        let call = |call: &troupe_proto::ToolCall| {
            let tool = conversation.tools.iter().find(|tool| tool.name == call.name);
            let arguments =
                in_order(schema(&call.arguments), &tool.map(|tool| schema(&tool.parameters)).unwrap_or_default());
            ToolCall { name: call.name.clone(), arguments: arguments.as_object().cloned().unwrap_or_default() }
        };
        let (calls, reply) = (Vec::from_iter(reply.tool_calls.iter().map(call)), reply.clone().parted());
        let json = |text: &str| Some(spaced(&in_order(serde_json::from_str(&reply.text).ok()?, &schema(text))));
        let answer = match &self.form {
            Some(Form::ToolCall(_)) if !calls.is_empty() => Some(String::new()),
            _ if !calls.is_empty() => match chat.prose_and_calls(&reply.text, &[]) {
                Ok((prose, written)) if !written.is_empty() => Some(prose.trim().into()),
                _ => Some(reply.prose.clone()),
            },
            Some(Form::JsonSchema(schema)) => json(schema),
            Some(Form::ToolCall(any)) => json(&any.or_json_schema),
            _ => None,
        };
        let text = match answer {
            None if reply.whole.trim_start().starts_with("<think>") => reply.whole.clone(),
            answer => with_thought(&reply.thought, answer.as_ref().unwrap_or(&reply.text)),
        };
        conversation.turns.push(Turn { text, calls, is_trained, observation: Vec::new() });
        self.places.push(self.conversations.len() - 1);
    }
}

/// `value` with its keys in the order of `schema`, which is the only one that a form allows.
fn in_order(value: Value, schema: &Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(|item| in_order(item, &schema["items"])).collect(),
        Value::Object(mut fields) => {
            let listed = schema["properties"].as_object().into_iter().flatten();
            let mut ordered = Map::from_iter(
                listed.filter_map(|(key, own)| Some((key.clone(), in_order(fields.shift_remove(key)?, own)))),
            );
            ordered.extend(fields);
            ordered.into()
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use troupe_environment::rollout::{held_out, play_baseline};
    use troupe_proto::{Baseline, Call, Tool};
    use troupe_settings::RunFile;

    use super::*;

    fn chat() -> Chat {
        let folder = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/tiny-llama"));
        Chat::from_folders((folder, folder), None, Map::new()).unwrap()
    }

    #[tokio::test]
    async fn every_heuristics_replies_are_taught_as_their_form_lets_a_model_write_them() {
        let (chat, mut checked) = (chat(), 0);
        for name in ["carbon-scheduler", "compiler-opt", "hpc-sre", "neural-tuner", "support-ops"] {
            let run = RunFile::implied(Path::new("run.toml"), &toml::Table::new(), &[format!("env.name={name}")]);
            let env = troupe_env_server::build(&run.unwrap()).unwrap();
            let task = held_out(&env.describe().scenarios.pop().unwrap().name, 0);
            let (rollout, mut script) =
                (play_baseline(&*env, &task, Baseline::Heuristic).await.unwrap(), Script::default());
            let tool = |Tool { name, description, parameters }: Tool| troupe_chat::Tool {
                name,
                description,
                parameters: parameters.parse().unwrap(),
            };
            let tools = Vec::from_iter(rollout.opening.tools.iter().cloned().map(tool));
            let asked = [&rollout.opening].into_iter().chain(rollout.turns.iter().map(|(_, answer)| answer));
            for (observation, (reply, _)) in asked.zip(&rollout.turns).take(6) {
                script.hear(observation);
                script.say(&chat, reply, true);
                let form = match &script.form {
                    Some(Form::JsonSchema(schema)) => troupe_chat::Form::JsonSchema(schema),
                    Some(Form::Regex(regex)) => troupe_chat::Form::Regex(regex),
                    Some(Form::Choices(list)) => troupe_chat::Form::Choices(&list.choices),
                    Some(Form::ToolCall(_)) => troupe_chat::Form::ToolCall(&tools),
                    None => continue,
                };
                let (mut grammar, turn) = (chat.grammar(form).unwrap(), script.conversations[0].turns.last().unwrap());
                for id in chat.dictate(&[], "", &turn.text, &turn.calls).unwrap() {
                    assert!(grammar.consume(id).is_ok(), "{name}: {turn:?}");
                }
                checked += 1;
            }
        }
        assert!(checked > 20, "{checked}");
    }

    #[test]
    fn each_reply_of_an_agents_is_taught_once_after_what_it_read() {
        let (chat, mut script) = (chat(), Script::default());
        let calls =
            [(None, "1", "a"), (None, "2", "b"), (Some((1, 2)), "3", "c"), (None, "{", "d"), (Some((3, 5)), "4", "e")];
        for (branch, said, reply) in calls {
            let call = Call {
                branch: branch.map(|(turn, kept)| Branch { turn, kept }),
                begun: said == "{",
                ..Call::default()
            };
            let role = if call.begun { "assistant" } else { "user" };
            script.hear(&Observation { call: Some(call), ..Observation::say(role, said) });
            script.say(&chat, &Reply::text(reply), true);
        }
        let shape = |it: &Conversation| {
            (
                String::from_iter(it.messages().map(|said| said.content)),
                String::from_iter(it.turns.iter().map(|turn| &*turn.text)),
            )
        };
        let expected = [("1a2b", "ab"), ("1a3c", "c"), ("1a3c{d", "d"), ("1a3c{d4e", "e")];
        let expected = expected.map(|(all, taught)| (all.to_owned(), taught.to_owned()));
        assert_eq!(Vec::from_iter(script.conversations.iter().map(shape)), expected);
    }
}
