//! Joins a template and a vocabulary into the turns of an episode.

use std::path::Path;

use crate::{
    ChatError, Format, Message, checkpoint,
    template::Template,
    vocabulary::{PLACEHOLDER, Vocabulary},
};

/// A model's tokenizer and chat template. It works on the caller's thread and starts no other.
pub struct Chat {
    format: Format,
    template: Template,
    vocabulary: Vocabulary,
}

impl Chat {
    /// Reads a folder as Transformers saves it.
    ///
    /// The stop ids are every end token that its files name, and the token that closes an assistant's turn.
    pub fn from_checkpoint(folder: &Path) -> Result<Self, ChatError> {
        let tokenizer_json = checkpoint::tokenizer(folder)?;
        let mut chat = Self::assemble(&tokenizer_json, checkpoint::format(folder)?)?;
        let end_token = chat.format.special_tokens.get("eos_token").and_then(|text| chat.vocabulary.id(text));
        let closing_token = chat.closing_token();
        chat.format.stop_ids.extend(end_token.into_iter().chain(closing_token));
        chat.format.stop_ids.sort_unstable();
        chat.format.stop_ids.dedup();
        chat.checked()
    }

    /// Rebuilds a chat from its `tokenizer.json` and its [`Chat::format`], which is taken as it is.
    pub fn new(tokenizer_json: &[u8], format: Format) -> Result<Self, ChatError> {
        Self::assemble(tokenizer_json, format)?.checked()
    }

    /// The template, special tokens and stop ids.
    pub fn format(&self) -> &Format {
        &self.format
    }

    /// The tokenizer's highest id, plus one. An embedding may have more rows.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.size()
    }

    /// The ids of `messages`, followed by the opening of the assistant's turn.
    pub fn prompt(&self, messages: &[Message]) -> Result<Vec<u32>, ChatError> {
        if messages.is_empty() {
            return Err(ChatError::Template("a prompt needs at least one message".into()));
        }
        let messages: Vec<_> = self.escaped(messages).collect();
        self.vocabulary.encode(&self.template.render(&messages, true)?)
    }

    /// The ids to append to a sampled reply: what closes its turn, `observation`, and the opening of the next.
    ///
    /// `history` is every message before the reply, and `reply_ids` ends with its stop id unless it was cut off.
    /// The template's closing token is left out if the reply ends with it, and so follows any other end token.
    pub fn next_turn(
        &self,
        history: &[Message],
        reply_ids: &[u32],
        observation: &[Message],
    ) -> Result<Vec<u32>, ChatError> {
        let mut ids = self.after_reply(history, observation, true)?;
        if let Some(stop) = ids.iter().position(|id| self.format.stop_ids.contains(id))
            && reply_ids.last() == Some(&ids[stop])
            // After text, a stop id closes the observation rather than the reply.
            && self.is_blank(&ids[..stop])?
        {
            ids.drain(..=stop);
        }
        Ok(ids)
    }

    /// The text of a reply, without its special tokens.
    pub fn decode(&self, reply_ids: &[u32]) -> Result<String, ChatError> {
        self.vocabulary.decode(reply_ids)
    }

    fn assemble(tokenizer_json: &[u8], format: Format) -> Result<Self, ChatError> {
        let vocabulary = Vocabulary::new(tokenizer_json, format.special_tokens.values())?;
        Ok(Self { template: Template::new(&format)?, vocabulary, format })
    }

    fn checked(self) -> Result<Self, ChatError> {
        let can_stop = self.format.stop_ids.iter().any(|&id| (id as usize) < self.vocab_size());
        if can_stop { Ok(self) } else { Err(ChatError::NoStop) }
    }

    fn escaped(&self, messages: &[Message]) -> impl Iterator<Item = Message> {
        let escape = |text| self.vocabulary.escape(text);
        messages.iter().map(move |message| Message::new(escape(&message.role), escape(&message.content)))
    }

    /// The ids that the template puts after a reply.
    ///
    /// A placeholder stands for the reply, so it does not matter how the template rewrites replies or what precedes.
    fn after_reply(&self, history: &[Message], observation: &[Message], open: bool) -> Result<Vec<u32>, ChatError> {
        let reply = Message::new("assistant", PLACEHOLDER);
        let messages: Vec<_> = self.escaped(history).chain([reply]).chain(self.escaped(observation)).collect();
        let text = self.template.render(&messages, open)?;
        let (_, rest) = text.rsplit_once(PLACEHOLDER).ok_or_else(|| {
            ChatError::Template("it leaves out the assistant's last reply, so an episode can have only one turn".into())
        })?;
        self.vocabulary.encode_continuation(rest)
    }

    /// The special token that directly follows a final reply, if the template has one.
    fn closing_token(&self) -> Option<u32> {
        // A template may refuse this conversation and still accept the environment's.
        let ids = self.after_reply(&[Message::new("user", "Hello")], &[], false).ok()?;
        let special = ids.iter().position(|&id| self.vocabulary.is_special(id))?;
        self.is_blank(&ids[..special]).ok()?.then_some(ids[special])
    }

    fn is_blank(&self, ids: &[u32]) -> Result<bool, ChatError> {
        Ok(self.decode(ids)?.trim().is_empty())
    }
}
