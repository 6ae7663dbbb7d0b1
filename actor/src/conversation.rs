//! A language model's side of an episode: observations to tokens, and tokens to replies.
//!
//! Replies stay as they were sampled. With the whole history the ids only grow; when the history is cut, the next
//! turn starts a new sequence. Either way each token is trained in the context that it was sampled in.

use anyhow::bail;
use troupe_chat::{Chat, ChatError, Message, Tool, begun_reply};
use troupe_engine::{Generation, Kept};
use troupe_input::InputError;
use troupe_proto::{Episode, Mask, Observation, Reply, Sampling, Sequence, StopReason, Turn};

use crate::replier::{Replier, chat_messages, chat_tools, read_calls, texts};

#[derive(Default)]
pub(crate) struct Conversation {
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

impl Conversation {
    /// Answers `observation`, and adds the tokens to `episode`. Gives the turn, unless a limit leaves no room
    /// for one, and the limit that ends the episode, if one does.
    pub async fn reply(
        &mut self,
        replier: &Replier,
        observation: &Observation,
        episode: &mut Episode,
        seed: u64,
    ) -> anyhow::Result<(Option<Turn>, Option<StopReason>)> {
        let context = match self.read(&replier.chat, &replier.sampling, observation)? {
            Ok(context) => context,
            Err(limit) => return Ok((None, Some(limit))),
        };
        let room = replier.room(&context);
        if room == 0 {
            return Ok((None, Some(StopReason::ContextLimit)));
        }

        let prompt = replier.prompt((context.clone(), self.begun()), observation, &self.tools).map_err(refusal)?;
        // Positions repeat when the history is cut, so each turn has its own stream.
        let (generation, reply) = replier.reply(prompt, seed.wrapping_add(episode.turns.len() as u64), None).await?;
        let out_of_context = generation.cut_off && room < replier.sampling.max_new_tokens as usize;
        if out_of_context && !episode.turns.is_empty() {
            // Where the context happened to end is no fault of this reply's, so the stump is not scored.
            return Ok((None, Some(StopReason::ContextLimit)));
        }
        let reply = read_calls(reply, &replier.chat, &self.tools, false);
        self.say(generation.ids.clone(), &reply);
        let limit = if out_of_context { StopReason::ContextLimit } else { StopReason::TokenLimit };
        let limit = generation.cut_off.then_some(limit);
        Ok((Some(record(episode, &context, generation, reply)), limit))
    }

    /// The start of the next reply, if its context ends with one.
    pub fn begun(&self) -> &str {
        self.begun.as_ref().filter(|_| self.exchanges.is_empty()).map_or("", |(text, _)| text)
    }

    /// Takes in a reply, and its ids.
    pub fn say(&mut self, ids: Vec<u32>, reply: &Reply) {
        self.last_reply = Some((ids, format!("{}{}", Reply::written(self.begun(), false).text, reply.text)));
    }

    /// Takes in an observation, and gives the ids that the model replies to, or the limit that it is far past.
    pub fn read(
        &mut self,
        chat: &Chat,
        sampling: &Sampling,
        observation: &Observation,
    ) -> anyhow::Result<Result<Vec<u32>, StopReason>> {
        let observed = chat_messages(&observation.messages)?;
        let Some((reply_ids, reply_text)) = self.last_reply.take() else {
            (self.tools, self.opening) = open(chat, observation, sampling.max_context)?;
            self.messages = observed;
            if let Some((text, before)) = begun_reply(&self.messages) {
                let turn = chat.prompt(before, &self.tools).map_err(refusal)?;
                self.begun = Some((text.into(), turn));
                self.messages.pop();
            }
            return Ok(Ok(self.opening.clone()));
        };
        let most = sampling.max_observation_tokens as usize;
        if most > 0 && chat.surely_exceeds(texts(observation), most) {
            return Ok(Err(StopReason::ObservationLimit));
        } else if chat.surely_exceeds(texts(observation), sampling.max_context as usize) {
            return Ok(Err(StopReason::ContextLimit));
        }
        let suffix = chat.next_turn(&self.messages, &self.tools, &reply_ids, &observed).map_err(refusal)?;
        if (1..suffix.len()).contains(&most) {
            return Ok(Err(StopReason::ObservationLimit));
        }
        self.exchanges.push([reply_ids, suffix].concat());
        self.messages.push(Message::new("assistant", reply_text));
        self.messages.extend_from_slice(&observed);

        let seen = sampling.history.map_or(usize::MAX, |turns| turns as usize);
        if seen == 0 {
            // A tool's result makes no sense without the call before it, so the user says it.
            let latest: Vec<_> = observed.iter().map(|message| message.content.as_str()).collect();
            let system = self.messages.iter().take_while(|message| message.role == "system").cloned();
            let messages: Vec<_> = system.chain([Message::new("user", latest.join("\n\n"))]).collect();
            return Ok(Ok(chat.prompt(&messages, &self.tools).map_err(refusal)?));
        }
        let recent = &self.exchanges[self.exchanges.len().saturating_sub(seen)..];
        // The start of the first reply goes when the rest of it does.
        let cut = self.begun.as_ref().filter(|_| recent.len() < self.exchanges.len());
        Ok(Ok(cut.map_or(&self.opening, |(_, ids)| ids).iter().chain(recent.iter().flatten()).copied().collect()))
    }
}

/// Adds a reply's tokens to the sequence that its `context` goes on from, or else to a new one, and gives its turn.
pub(crate) fn record(episode: &mut Episode, context: &[u32], generation: Generation, reply: Reply) -> Turn {
    let Episode { sequences, masks, computed_tokens, .. } = episode;
    let place = sequences.iter().rposition(|sequence| context.starts_with(&sequence.ids)).unwrap_or_else(|| {
        sequences.push(Sequence::default());
        sequences.len() - 1
    });
    sequences[place].ids = [context, &generation.ids].concat();
    *computed_tokens += generation.computed_tokens as u32;
    Turn {
        sequence: place as u32,
        start: context.len() as u32,
        log_probs: generation.log_probs,
        kept: generation.kept.into_iter().map(|kept| to_wire(kept, masks)).collect(),
        allowed: generation.allowed.into_iter().map(|allowed| to_wire(allowed, masks)).collect(),
        reply: Some(reply),
        ..Turn::default()
    }
}

/// Another attempt would fail alike, and which episodes meet it may depend on their replies. So it stops the run.
fn refusal(error: ChatError) -> InputError {
    InputError::new(error)
}

/// The tools and the ids of an episode's first observation, or why the model cannot answer it.
pub fn open(chat: &Chat, opening: &Observation, max_context: u32) -> anyhow::Result<(Vec<Tool>, Vec<u32>)> {
    let (tools, messages) = (chat_tools(&opening.tools)?, chat_messages(&opening.messages)?);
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
