//! A language model's side of an agent's episode, in which each call says what the model reads.
//!
//! A history that keeps an earlier reply keeps the ids up to that reply's end, and only the rest is rendered. So
//! sequences branch where histories do, and each token is trained in the context that it was sampled in.

use std::sync::Arc;

use anyhow::{Context, ensure};
use troupe_chat::{ChatError, Message, Tool};
use troupe_episode::seed;
use troupe_proto::{Branch, Episode, Observation, Refusal, Reply, Turn};

use crate::{
    conversation::record,
    replier::{Prompt, Replier, chat_messages, chat_tools, texts, with_calls},
};

/// The ids of a conversation, up to the end of a reply that was sampled.
#[derive(Clone, Copy)]
pub struct Sampled<'a> {
    /// How many messages they hold. The last is that reply.
    pub messages: usize,
    /// As the model read and wrote them.
    pub ids: &'a [u32],
}

impl Replier {
    /// Readies the reply to an agent's `call`, whose messages are its whole history, and go on from any that were
    /// `sampled`.
    pub fn read_call(&self, call: &Observation, sampled: Option<Sampled>) -> Result<Prompt, Refusal> {
        let messages = chat_messages(&call.messages).map_err(invalid)?;
        self.read_history(call, &messages, sampled)
    }

    fn read_history(
        &self,
        call: &Observation,
        history: &[Message],
        sampled: Option<Sampled>,
    ) -> Result<Prompt, Refusal> {
        let (tools, limit) = (chat_tools(&call.tools).map_err(invalid)?, self.sampling.max_context);
        let too_long = |tokens: &str| Refusal {
            reason: format!(
                "prompt is too long: it has {tokens} tokens, and the model's maximum context length is {limit} \
                 (sampling.max_context)"
            ),
            too_long: true,
        };
        if self.chat.surely_exceeds(texts(call), limit as usize) {
            return Err(too_long("too many"));
        }
        let begun = history.last().filter(|_| call.call.as_ref().is_some_and(|call| call.begun));
        let context = self.context(history, &tools, begun, sampled).map_err(|error| invalid(error.into()))?;
        if self.room(&context) == 0 {
            return Err(too_long(&context.len().to_string()));
        }
        let begun = begun.map_or("", |message| &message.content);
        self.prompt((context, begun), call, &tools).map_err(|error| invalid(error.into()))
    }

    /// The ids of `history`, whose last message may be the reply that is `begun`.
    fn context(
        &self,
        history: &[Message],
        tools: &[Tool],
        begun: Option<&Message>,
        sampled: Option<Sampled>,
    ) -> Result<Vec<u32>, ChatError> {
        if let Some(Sampled { messages, ids }) = sampled
            && let Some(start) = begun.map_or(Ok(Some(Vec::new())), |begun| self.chat.begun(&begun.content))?
        {
            let new = &history[messages..history.len() - usize::from(begun.is_some())];
            return Ok([ids, &self.chat.next_turn(&history[..messages - 1], tools, ids, new)?, &start].concat());
        }
        self.chat.render(history, tools, begun.is_some())
    }
}

fn invalid(error: anyhow::Error) -> Refusal {
    Refusal { reason: format!("{error:#}"), too_long: false }
}

/// One message of a conversation. A reply has the place of its end: a sequence, and a length.
#[derive(Clone)]
struct Said(Arc<Message>, Option<(usize, usize)>);

/// The calls of one episode.
#[derive(Default)]
pub(crate) struct Calls {
    /// For each turn: all that the model read, and its reply.
    conversations: Vec<Vec<Said>>,
    /// A hash of each turn's context.
    contexts: Vec<u64>,
}

impl Calls {
    /// Answers `observation`, and adds the tokens to `episode`. The turn's reply may be a refusal.
    pub async fn reply(
        &mut self,
        replier: &Replier,
        observation: &Observation,
        episode: &mut Episode,
        seed: u64,
    ) -> anyhow::Result<Turn> {
        let call = observation.call.as_ref().context("the environment mixed an agent's calls with other turns")?;
        let mut conversation = self.kept(call.branch).context("the environment named a history that there is not")?;
        conversation.extend(chat_messages(&observation.messages)?.into_iter().map(|it| Said(Arc::new(it), None)));
        ensure!(!call.begun || !observation.messages.is_empty(), "the environment began a reply with no message");
        let sampled = conversation.iter().enumerate().rev().find_map(|(place, Said(_, end))| {
            end.map(|(sequence, end)| Sampled { messages: place + 1, ids: &episode.sequences[sequence].ids[..end] })
        });
        let history = Vec::from_iter(conversation.iter().map(|Said(message, _)| Message::clone(message)));
        let prompt = match replier.read_history(observation, &history, sampled) {
            Ok(prompt) => prompt,
            Err(refusal) => return Ok(Turn { reply: Some(Reply::refusal(refusal)), ..Turn::default() }),
        };

        // By what is asked and not by when, since calls that are made at once arrive in any order.
        let context = prompt.context.clone();
        let asked = seed::derive("context", &Vec::from_iter(context.iter().copied().map(u64::from)));
        let repeats = self.contexts.iter().filter(|&&earlier| earlier == asked).count() as u64;
        let (generation, reply) = replier.reply(prompt, seed::derive("call", &[seed, asked, repeats]), None).await?;
        let usage = Some(replier.usage(context.len(), &generation.ids, &reply));
        let reply = Reply { usage, ..with_calls(reply, &replier.chat, observation) };

        let begun = conversation.pop_if(|_| call.begun).map(|Said(message, _)| message.content.clone());
        let message = Message::new("assistant", begun.unwrap_or_default() + &reply.text);
        let turn = record(episode, &context, generation, reply);
        let end = (turn.sequence as usize, context.len() + turn.log_probs.len());
        conversation.push(Said(Arc::new(message), Some(end)));
        self.conversations.push(conversation);
        self.contexts.push(asked);
        Ok(turn)
    }

    fn kept(&self, branch: Option<Branch>) -> Option<Vec<Said>> {
        match branch {
            None => Some(self.conversations.last().cloned().unwrap_or_default()),
            Some(Branch { kept: 0, .. }) => Some(Vec::new()),
            Some(Branch { turn, kept }) => Some(self.conversations.get(turn as usize)?.get(..kept as usize)?.into()),
        }
    }
}
