//! Chat Completions, Responses and Anthropic's Messages, over HTTP. Each request becomes an [`Ask`], and each
//! [`Answer`] goes back in the API that it was asked in.
//!
//! It must not know who answers, or of tokens.

mod answer;
mod ask;
mod chat;
mod error;
mod field;
mod history;
mod messages;
mod recent;
mod responses;
mod server;
mod stream;
#[cfg(test)]
mod tests;

use serde_json::Value;

pub use self::{
    answer::{Answer, Ending, Part},
    ask::{Ask, Draw},
    error::Error,
    history::Digest,
    recent::Recent,
    responses::Items,
    server::{Host, MAX_BODY_BYTES, Progress, refuse, router},
};
use self::{field::Field, stream::Event};

/// One of the three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    /// OpenAI's `/v1/chat/completions`.
    Chat,
    /// OpenAI's `/v1/responses`.
    Responses,
    /// Anthropic's `/v1/messages`.
    Messages,
}

/// A request: what it asks, and how it wants the answer.
#[derive(Debug)]
pub struct Request {
    /// For the model.
    pub ask: std::sync::Arc<Ask>,
    api: Api,
    body: Value,
    /// How many replies.
    count: usize,
    is_streamed: bool,
    /// Tells its answer from all others.
    id: String,
    /// In seconds since 1970.
    created: u64,
}

impl Api {
    /// Reads a request's `body`, which may refer to earlier `items`.
    pub fn read(self, body: &[u8], items: &Items) -> Result<Request, Error> {
        let mut body: Value =
            serde_json::from_slice(body).map_err(|error| Error::invalid(format!("the body is not JSON: {error}")))?;
        if !body.is_object() {
            return Err(Error::invalid("the body must be a JSON object"));
        } else if self == Self::Responses {
            responses::resolve(&mut body, items)?;
        }
        let root = Field::root(&body);
        let (ask, count) = match self {
            Self::Chat => (chat::read(&root)?, root.get("n").within(1..=128)?.unwrap_or(1)),
            Self::Responses => (responses::read(&root)?, 1),
            Self::Messages => (messages::read(&root)?, 1),
        };
        let is_streamed = root.get("stream").parse()?.unwrap_or(false);
        let created = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Ok(Request { ask: ask.checked()?.into(), api: self, body, count, is_streamed, id: answer::new_id(), created })
    }
}

impl Request {
    /// The body of the response, when it is not streamed. There is an answer for each reply that was asked for.
    pub fn whole(&self, answers: &[Answer]) -> Value {
        match (self.api, answers) {
            (Api::Responses, [answer]) => responses::whole(self, Some(answer)),
            (Api::Messages, [answer]) => messages::whole(self, Some(answer)),
            _ => chat::whole(self, answers),
        }
    }

    fn events(&self, choice: usize, event: Event) -> Vec<Value> {
        match self.api {
            Api::Chat => chat::events(self, choice, event),
            Api::Responses => responses::events(self, event),
            Api::Messages => messages::events(self, event),
        }
    }
}
