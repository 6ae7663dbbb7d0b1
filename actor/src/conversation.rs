//! A language model's side of an episode: observations to tokens, and tokens to replies.
//!
//! Replies stay as they were sampled. With the whole history the ids only grow; when the history is cut, the next
//! turn starts a new sequence. Either way each token is trained in the context that it was sampled in.

use anyhow::{Context, bail};
use troupe_chat::{Chat, ChatError, Form, Guide, Message, Tool, begun_reply};
use troupe_engine::{Constraint, Engine, Kept, Policy, Request};
use troupe_input::InputError;
use troupe_proto::{Episode, Mask, Observation, Reply, Sampling, Sequence, StopReason, ToolCall, Turn, reply_form};

pub(crate) struct Conversation<'a> {
    chat: &'a Chat,
    engine: &'a Engine,
    policy: &'a Policy,
    sampling: Sampling,
    tools: Vec<Tool>,
    /// Every message before the last reply.
    messages: Vec<Message>,
    /// The ids of the first prompt.
    opening: Vec<u32>,
    /// The start of the first reply, if that prompt ends with one, and the ids of the prompt without it.
    begun: Option<(String, Vec<u32>)>,
    /// For each earlier turn, its reply's ids and then those of its observation.
    exchanges: Vec<Vec<u32>>,
    /// The ids and text of the reply that awaits its observation.
    last_reply: Option<(Vec<u32>, String)>,
}

impl<'a> Conversation<'a> {
    pub fn new(chat: &'a Chat, engine: &'a Engine, policy: &'a Policy, sampling: Sampling) -> Self {
        let (tools, messages, opening, begun, exchanges, last_reply) = Default::default();
        Self { chat, engine, policy, sampling, tools, messages, opening, begun, exchanges, last_reply }
    }

    /// Answers `observation`, and adds the tokens to `episode`. Gives the turn, unless a limit leaves no room
    /// for one, and the limit that ends the episode, if one does.
    pub async fn reply(
        &mut self,
        observation: &Observation,
        episode: &mut Episode,
        seed: u64,
    ) -> anyhow::Result<(Option<Turn>, Option<StopReason>)> {
        let Sampling { temperature, top_k, top_p, max_new_tokens, max_context, .. } = self.sampling;
        let context = match self.read(observation)? {
            Ok(context) => context,
            Err(limit) => return Ok((None, Some(limit))),
        };
        let room = (max_context as usize).saturating_sub(context.len()).min(max_new_tokens as usize);
        if room == 0 {
            return Ok((None, Some(StopReason::ContextLimit)));
        }

        let request = Request {
            policy: self.policy.clone(),
            prompt: context.clone(),
            sampling: troupe_engine::Sampling {
                temperature: temperature as f32,
                top_k: top_k as usize,
                top_p: top_p as f32,
            },
            max_new_tokens: room,
            // Positions repeat when the history is cut, so each turn has its own stream.
            seed: seed.wrapping_add(episode.turns.len() as u64),
        };
        let budget = self.sampling.thinking_budget.map_or(room * 3 / 4, |tokens| tokens as usize);
        let begun = self.begun.as_ref().filter(|_| self.exchanges.is_empty()).map_or("", |(text, _)| text);
        let guide = self.chat.guide(&context, begun, self.form(observation), budget).map_err(refusal)?;
        let generation = self.engine.generate_within(request, Some(Box::new(Within(guide)))).await?;
        let out_of_context = generation.cut_off && room < max_new_tokens as usize;
        if out_of_context && !episode.turns.is_empty() {
            // Where the context happened to end is no fault of this reply's, so the stump is not scored.
            return Ok((None, Some(StopReason::ContextLimit)));
        }
        let written = self.chat.decode(&generation.ids[..generation.ids.len() - usize::from(!generation.cut_off)])?;
        let was_thinking = self.chat.is_thinking(&context, begun)?;
        let reply = Reply { cut_off: generation.cut_off, ..Reply::written(&written, was_thinking) };
        let reply = read_calls(reply, self.chat, &self.tools);

        if episode.sequences.last().is_some_and(|last| context.starts_with(&last.ids)) {
            episode.sequences.pop();
        }
        episode.sequences.push(Sequence { ids: [&context[..], &generation.ids].concat() });
        episode.computed_tokens += generation.computed_tokens as u32;
        self.last_reply = Some((generation.ids, format!("{}{}", Reply::written(begun, false).text, reply.text)));
        let turn = Turn {
            sequence: episode.sequences.len() as u32 - 1,
            start: context.len() as u32,
            log_probs: generation.log_probs,
            kept: generation.kept.into_iter().map(|kept| to_wire(kept, &mut episode.masks)).collect(),
            reply: Some(reply),
            ..Turn::default()
        };
        let limit = if out_of_context { StopReason::ContextLimit } else { StopReason::TokenLimit };
        Ok((Some(turn), generation.cut_off.then_some(limit)))
    }

    /// Takes in an observation, and gives the ids that the model replies to, or the limit that it is far past.
    fn read(&mut self, observation: &Observation) -> anyhow::Result<Result<Vec<u32>, StopReason>> {
        let observed = chat_messages(observation)?;
        let Some((reply_ids, reply_text)) = self.last_reply.take() else {
            (self.tools, self.opening) = open(self.chat, observation, self.sampling.max_context)?;
            self.messages = observed;
            if let Some((text, before)) = begun_reply(&self.messages) {
                let turn = self.chat.prompt(before, &self.tools).map_err(refusal)?;
                self.begun = Some((text.into(), turn));
                self.messages.pop();
            }
            return Ok(Ok(self.opening.clone()));
        };
        let most = self.sampling.max_observation_tokens as usize;
        if most > 0 && self.chat.surely_exceeds(texts(observation), most) {
            return Ok(Err(StopReason::ObservationLimit));
        } else if self.chat.surely_exceeds(texts(observation), self.sampling.max_context as usize) {
            return Ok(Err(StopReason::ContextLimit));
        }
        let suffix = self.chat.next_turn(&self.messages, &self.tools, &reply_ids, &observed).map_err(refusal)?;
        if (1..suffix.len()).contains(&most) {
            return Ok(Err(StopReason::ObservationLimit));
        }
        self.exchanges.push([reply_ids, suffix].concat());
        self.messages.push(Message::new("assistant", reply_text));
        self.messages.extend_from_slice(&observed);

        let seen = self.sampling.history.map_or(usize::MAX, |turns| turns as usize);
        if seen == 0 {
            // A tool's result makes no sense without the call before it, so the user says it.
            let latest: Vec<_> = observed.iter().map(|message| message.content.as_str()).collect();
            let system = self.messages.iter().take_while(|message| message.role == "system").cloned();
            let messages: Vec<_> = system.chain([Message::new("user", latest.join("\n\n"))]).collect();
            return Ok(Ok(self.chat.prompt(&messages, &self.tools).map_err(refusal)?));
        }
        let recent = &self.exchanges[self.exchanges.len().saturating_sub(seen)..];
        // The start of the first reply goes when the rest of it does.
        let cut = self.begun.as_ref().filter(|_| recent.len() < self.exchanges.len());
        Ok(Ok(cut.map_or(&self.opening, |(_, ids)| ids).iter().chain(recent.iter().flatten()).copied().collect()))
    }

    fn form<'b>(&'b self, observation: &'b Observation) -> Option<Form<'b>> {
        Some(match observation.form.as_ref()?.form.as_ref().filter(|_| self.sampling.constrained)? {
            reply_form::Form::JsonSchema(schema) => Form::JsonSchema(schema),
            reply_form::Form::Regex(pattern) => Form::Regex(pattern),
            reply_form::Form::Choices(list) => Form::Choices(&list.choices),
            reply_form::Form::ToolCall(_) => Form::ToolCall(&self.tools),
        })
    }
}

/// Another attempt would fail alike, and which episodes meet it may depend on their replies. So it stops the run.
fn refusal(error: ChatError) -> InputError {
    InputError::new(error)
}

/// `reply` with the calls that its answer makes, in an episode that had this `opening`.
pub fn with_calls(reply: Reply, chat: &Chat, opening: &Observation) -> Reply {
    read_calls(reply, chat, &Vec::from_iter(opening.tools.iter().flat_map(read_tool)))
}

fn read_calls(reply: Reply, chat: &Chat, tools: &[Tool]) -> Reply {
    let to_wire = |call: troupe_chat::ToolCall| ToolCall {
        name: call.name,
        arguments: serde_json::Value::from(call.arguments).to_string(),
    };
    match (!tools.is_empty()).then(|| chat.tool_calls(&reply.text, tools)) {
        None => reply,
        Some(Ok(calls)) => Reply { tool_calls: calls.into_iter().map(to_wire).collect(), ..reply },
        Some(Err(tool_call_error)) => Reply { tool_call_error, ..reply },
    }
}

/// The tools and the ids of an episode's first observation, or why the model cannot answer it.
pub fn open(chat: &Chat, opening: &Observation, max_context: u32) -> anyhow::Result<(Vec<Tool>, Vec<u32>)> {
    let tools = opening.tools.iter().map(read_tool).collect::<Result<Vec<_>, _>>()?;
    let messages = chat_messages(opening)?;
    chat.check_untemplated(&messages).map_err(refusal)?;
    let length =
        match (!chat.surely_exceeds(texts(opening), max_context as usize)).then(|| chat.prompt(&messages, &tools)) {
            Some(Ok(ids)) if ids.len() < max_context as usize => return Ok((tools, ids)),
            Some(Ok(ids)) => ids.len().to_string(),
            Some(Err(error @ ChatError::Templated(_))) => bail!(refusal(error)),
            Some(Err(error)) => bail!(error),
            None => "too many".into(),
        };
    let start = String::from_iter(messages.last().into_iter().flat_map(|it| it.content.escape_debug()).take(40));
    bail!("the prompt \"{start}…\" has {length} tokens, and sampling.max_context is {max_context}")
}

fn texts(observation: &Observation) -> impl Iterator<Item = &str> + Clone {
    let tools = observation.tools.iter().flat_map(|tool| [&*tool.description, &*tool.parameters]);
    observation.messages.iter().flat_map(|message| [&*message.content, &*message.fields]).chain(tools)
}

fn chat_messages(observation: &Observation) -> anyhow::Result<Vec<Message>> {
    let read = |troupe_proto::Message { role, content, fields }: &troupe_proto::Message| {
        let fields = serde_json::from_str(if fields.is_empty() { "{}" } else { fields });
        Ok(Message { fields: fields.context("the fields of a message")?, ..Message::new(role, content) })
    };
    observation.messages.iter().map(read).collect()
}

fn read_tool(tool: &troupe_proto::Tool) -> anyhow::Result<Tool> {
    let parameters =
        serde_json::from_str(&tool.parameters).with_context(|| format!("the parameters of tool `{}`", tool.name))?;
    Ok(Tool { name: tool.name.clone(), description: tool.description.clone(), parameters })
}

/// A grammar repeats a few masks many times, so an episode carries each once.
fn to_wire(kept: Kept, masks: &mut Vec<Mask>) -> troupe_proto::Kept {
    match kept {
        Kept::Ids(ids) => troupe_proto::Kept { ids, ..Default::default() },
        Kept::Forced => troupe_proto::Kept { forced: true, ..Default::default() },
        Kept::All => troupe_proto::Kept { all: true, ..Default::default() },
        Kept::Mask(words) => {
            let index = masks.iter().position(|mask| mask.words == *words).unwrap_or_else(|| {
                masks.push(Mask { words: words.to_vec() });
                masks.len() - 1
            });
            troupe_proto::Kept { mask: Some(index as u32), ..Default::default() }
        }
    }
}

struct Within(Guide);

impl Constraint for Within {
    fn forced(&mut self) -> Result<Vec<u32>, String> {
        Ok(self.0.forced())
    }

    fn has_masks(&self) -> bool {
        self.0.has_form()
    }

    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        Ok(self.0.allowed())
    }

    fn consume(&mut self, id: u32) -> Result<(), String> {
        self.0.consume(id).map_err(|error| error.to_string())
    }
}
