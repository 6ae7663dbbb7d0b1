//! The tokens of an episode whose replies are given, in the contexts that an actor would have sampled them in.

use troupe_chat::{Chat, ToolCall};
use troupe_episode::{Draw, Sequence, Support};
use troupe_input::InputError;
use troupe_proto::{Observation, Reply, Sampling};

use crate::conversation::Conversation;

/// One such episode.
pub struct Dictation<'a> {
    chat: &'a Chat,
    sampling: &'a Sampling,
    conversation: Conversation,
    /// Their draws are the tokens of the replies that are trained.
    pub sequences: Vec<Sequence>,
}

impl<'a> Dictation<'a> {
    /// One with no turns yet.
    pub fn new(chat: &'a Chat, sampling: &'a Sampling) -> Self {
        Self { chat, sampling, conversation: Conversation::default(), sequences: Vec::new() }
    }

    /// Answers `observation` with `text` and `calls`, and gives the reply's length. With `None`, the context or a limit
    /// on observations leaves no room for it, and the episode is over.
    pub fn reply(
        &mut self,
        observation: &Observation,
        (text, calls): (&str, &[ToolCall]),
        is_trained: bool,
    ) -> anyhow::Result<Option<usize>> {
        let Self { chat, sampling, conversation, sequences } = self;
        let room = sampling.max_context as usize;
        let context = match conversation.read(chat, sampling, observation) {
            Ok(Ok(context)) if !chat.surely_exceeds([text].into_iter(), room) => context,
            Err(error) if error.is::<InputError>() || error.is::<troupe_chat::ChatError>() => return Err(error),
            _ => return Ok(None),
        };
        let ids = chat.dictate(&context, conversation.begun(), text, calls)?;
        let (start, end) = (context.len(), context.len() + ids.len());
        if end > room {
            return Ok(None);
        }
        if sequences.last().is_none_or(|last| !context.starts_with(&last.ids)) {
            sequences.push(Sequence::default());
        }
        let reply =
            Reply::written(&chat.decode(&ids[..ids.len() - 1])?, chat.is_thinking(&context, conversation.begun())?);
        if let Some(Sequence { ids: whole, draws, .. }) = sequences.last_mut() {
            let draw = |position| Draw { position: position as u32, log_prob: 0.0, support: Support::All };
            draws.extend((start..end).filter(|_| is_trained).map(draw));
            *whole = [&context[..], &ids].concat();
        }
        conversation.say(ids, &reply);
        Ok(Some(end - start))
    }
}
