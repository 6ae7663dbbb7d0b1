//! A model that answers one prompt at a time: ids in, and a reply out.

use std::sync::Arc;

use anyhow::Context;
use tokio::sync::watch;
use troupe_chat::{Chat, ChatError, Form, Guide, Message, Tool};
use troupe_engine::{Constraint, Engine, Generation, Policy, Request};
use troupe_episode::StoredTurn;
use troupe_proto::{Observation, Reply, Sampling, ToolCall, Usage, reply_form};

/// One version of a model, and how it samples.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Replier {
    pub chat: Arc<Chat>,
    pub engine: Engine,
    pub policy: Policy,
    pub sampling: Sampling,
}

/// A reply that is ready to be sampled.
pub struct Prompt {
    /// What the model reads.
    pub context: Vec<u32>,
    /// Whether the reply starts inside a thought.
    pub is_thinking: bool,
    /// The most tokens that it may have.
    pub room: usize,
    guide: Guide,
}

impl Replier {
    /// The tokens that a reply to `context` may have.
    pub(crate) fn room(&self, context: &[u32]) -> usize {
        (self.sampling.max_context as usize).saturating_sub(context.len()).min(self.sampling.max_new_tokens as usize)
    }

    /// Readies the reply to `observation`, which has `tools`. `begun` is any start of it that `context` ends with.
    pub(crate) fn prompt(
        &self,
        (context, begun): (Vec<u32>, &str),
        observation: &Observation,
        tools: &[Tool],
    ) -> Result<Prompt, ChatError> {
        let call = observation.call.as_ref();
        let room = self.room(&context).min(call.and_then(|call| call.max_tokens).map_or(usize::MAX, |it| it as usize));
        let budget = self.sampling.thinking_budget.map_or(room * 3 / 4, |tokens| tokens as usize);
        let mut named = Vec::new();
        let form = observation.form.as_ref().and_then(|form| form.form.as_ref()).filter(|_| self.sampling.constrained);
        let form = form.map(|form| match form {
            reply_form::Form::JsonSchema(schema) => Form::JsonSchema(schema),
            reply_form::Form::Regex(pattern) => Form::Regex(pattern),
            reply_form::Form::Choices(list) => Form::Choices(&list.choices),
            reply_form::Form::ToolCall(any) => {
                named.extend(tools.iter().filter(|it| any.names.is_empty() || any.names.contains(&it.name)).cloned());
                match &*any.or_json_schema {
                    "" => Form::ToolCall(&named),
                    schema => Form::ToolCallOr(&named, schema),
                }
            }
        });
        let mut guide = self.chat.guide(&context, begun, form, budget)?;
        self.chat.stop_at(&mut guide, call.map_or(&[], |call| &call.stop))?;
        Ok(Prompt { is_thinking: self.chat.is_thinking(&context, begun)?, context, room, guide })
    }

    /// Samples the reply, and gives its ids to any `watcher` as they come. Dropping the future cancels it.
    pub async fn reply(
        &self,
        Prompt { context, is_thinking, room, guide }: Prompt,
        seed: u64,
        watcher: Option<watch::Sender<Vec<u32>>>,
    ) -> anyhow::Result<(Generation, Reply)> {
        let Sampling { temperature, top_k, top_p, .. } = self.sampling;
        let sampling =
            troupe_engine::Sampling { temperature: temperature as f32, top_k: top_k as usize, top_p: top_p as f32 };
        let request = Request { policy: self.policy.clone(), prompt: context, sampling, max_new_tokens: room, seed };
        let generation = self.engine.generate_within(request, Some(Box::new(Within(guide, watcher)))).await?;
        let written = self.chat.decode(&generation.ids[..generation.ids.len() - usize::from(!generation.cut_off)])?;
        let reply = Reply { cut_off: generation.cut_off, ..Reply::written(&written, is_thinking) };
        Ok((generation, reply))
    }

    /// That of a `reply` that has these `ids`, and follows `prompt` tokens.
    pub fn usage(&self, prompt: usize, ids: &[u32], reply: &Reply) -> Usage {
        let lengths = Vec::from_iter(0..ids.len());
        let before_answer = reply.whole.len().saturating_sub(reply.text.len());
        let is_short = |&length: &usize| self.chat.decode(&ids[..length]).is_ok_and(|it| it.len() < before_answer);
        let thought = if before_answer > 0 { lengths.partition_point(is_short) } else { 0 };
        Usage { prompt: prompt as u32, completion: ids.len() as u32, thought: thought as u32 }
    }
}

/// `reply` with the calls that its answer makes of the tools of `offer`: an episode's opening, or an agent's call.
pub fn with_calls(reply: Reply, chat: &Chat, offer: &Observation) -> Reply {
    read_calls(reply, chat, &chat_tools(&offer.tools).unwrap_or_default(), offer.call.is_some())
}

/// The reply of a stored `turn`, as the environment got it.
pub fn resent(turn: &StoredTurn, chat: Option<&Chat>, offer: &Observation) -> Reply {
    let mut reply = Reply::written(&turn.reply, turn.answer.as_deref() == Some(""));
    (reply.text, reply.cut_off) = (turn.answer.as_ref().unwrap_or(&turn.reply).clone(), turn.cut_off);
    reply.usage = turn.prompt_tokens.map(|prompt| Usage { prompt, completion: turn.tokens, thought: 0 });
    // The text outside an agent's calls is not stored.
    match (turn.tool_calls.clone().filter(|_| offer.call.is_none()), chat) {
        (Some(calls), _) => Reply {
            tool_calls: calls.into_iter().map(|call| ToolCall { name: call.name, arguments: call.arguments }).collect(),
            tool_call_error: turn.tool_call_error.clone(),
            ..reply
        },
        (None, Some(chat)) => with_calls(reply, chat, offer),
        (None, None) => reply,
    }
}

pub(crate) fn read_calls(reply: Reply, chat: &Chat, tools: &[Tool], with_prose: bool) -> Reply {
    let to_wire = |call: troupe_chat::ToolCall| ToolCall {
        name: call.name,
        arguments: serde_json::Value::from(call.arguments).to_string(),
    };
    match (!tools.is_empty()).then(|| chat.prose_and_calls(&reply.text, tools)) {
        None => reply,
        Some(Ok((prose, calls))) => Reply {
            prose: if with_prose && !calls.is_empty() { prose } else { String::new() },
            tool_calls: calls.into_iter().map(to_wire).collect(),
            ..reply
        },
        Some(Err(tool_call_error)) => Reply { tool_call_error, ..reply },
    }
}

/// All the text of an observation that the model reads.
pub(crate) fn texts(observation: &Observation) -> impl Iterator<Item = &str> + Clone {
    let tools = observation.tools.iter().flat_map(|tool| [&*tool.description, &*tool.parameters]);
    observation.messages.iter().flat_map(|message| [&*message.content, &*message.fields]).chain(tools)
}

pub(crate) fn chat_messages(messages: &[troupe_proto::Message]) -> anyhow::Result<Vec<Message>> {
    let read = |troupe_proto::Message { role, content, fields }: &troupe_proto::Message| {
        let fields = serde_json::from_str(if fields.is_empty() { "{}" } else { fields });
        Ok(Message { fields: fields.context("the fields of a message")?, ..Message::new(role, content) })
    };
    messages.iter().map(read).collect()
}

pub(crate) fn chat_tools(tools: &[troupe_proto::Tool]) -> anyhow::Result<Vec<Tool>> {
    let read = |troupe_proto::Tool { name, description, parameters }: &troupe_proto::Tool| {
        let parameters =
            serde_json::from_str(parameters).with_context(|| format!("the parameters of tool `{name}`"))?;
        Ok(Tool { name: name.clone(), description: description.clone(), parameters })
    };
    tools.iter().map(read).collect()
}

struct Within(Guide, Option<watch::Sender<Vec<u32>>>);

impl Constraint for Within {
    fn forced(&mut self) -> Result<Vec<u32>, String> {
        Ok(self.0.forced())
    }

    fn has_masks(&self) -> bool {
        self.0.has_form()
    }

    fn is_in_form(&self) -> bool {
        self.0.is_in_form()
    }

    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        Ok(self.0.allowed())
    }

    fn consume(&mut self, id: u32) -> Result<(), String> {
        self.1.iter().for_each(|watcher| watcher.send_modify(|ids| ids.push(id)));
        self.0.consume(id).map_err(|error| error.to_string())
    }
}
