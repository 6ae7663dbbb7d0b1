//! Messages to tokens and back: the tokenizer, chat templates, tool calls and grammars.
//! It must not know the protocol.
//!
//! An episode's ids only grow: [`Chat::prompt`], a reply as it was sampled, [`Chat::next_turn`], the next reply, and
//! so on. Every sampled token thus keeps the context it was sampled in, whatever the template does to earlier turns.

mod calls;
mod chat;
mod checkpoint;
mod dialect;
mod grammar;
mod guide;
mod template;
mod tojson;
mod vocabulary;

use std::{collections::BTreeMap, path::PathBuf};

pub use chat::Chat;
pub use checkpoint::{checkpoint_template, checkpoint_tokenizer, template_without_tools};
pub use grammar::{Form, Grammar};
pub use guide::Guide;
use serde_json::{Map, Value};
pub use template::standalone_template;
pub use tojson::spaced;

/// The file in which a checkpoint keeps its chat template.
pub const TEMPLATE: &str = "chat_template.jinja";

/// One message of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// "system", "user", "assistant" or "tool".
    pub role: String,
    /// Plain text, even where it spells a special token.
    pub content: String,
    /// Any others, as Transformers spells them, such as `tool_calls`. Those of `tools` are shown beside the episode's.
    pub fields: Map<String, Value>,
}

impl Message {
    /// A message from `role` that says `content`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), fields: Map::new() }
    }
}

/// The start of the assistant's reply, if `prompt` ends with one, and the messages before it.
pub fn begun_reply(prompt: &[Message]) -> Option<(&str, &[Message])> {
    prompt.split_last().filter(|(last, _)| last.role == "assistant").map(|(last, before)| (&*last.content, before))
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    /// What a call names.
    pub name: String,
    /// What the model is told that it does.
    pub description: String,
    /// The JSON Schema of its arguments, which are an object.
    pub parameters: Value,
}

/// A call as the model wrote it. The tool may not exist, and the arguments may not fit it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    /// The tool's name.
    pub name: String,
    /// The arguments by name.
    pub arguments: Map<String, Value>,
}

/// All that a [`Chat`] needs besides `tokenizer.json`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Format {
    /// The Jinja source of the chat template.
    pub template: String,
    /// The text of each token that the template may name, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    /// The ids that end a reply.
    pub stop_ids: Vec<u32>,
    /// More variables for the template, such as `enable_thinking`.
    pub arguments: Map<String, Value>,
    /// Prompts are text that is ready for the model, and get no template.
    pub raw_prompts: bool,
}

/// Why a checkpoint cannot chat, or a conversation cannot become tokens. Retrying never helps.
#[derive(Debug, thiserror::Error)]
pub enum ChatError {
    /// A file of the checkpoint is missing, unreadable or malformed.
    #[error("{}: {problem}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// The checkpoint in this folder has no chat template.
    #[error("{} has no chat template, in chat_template.jinja or tokenizer_config.json", .0.display())]
    NoTemplate(PathBuf),
    /// Nothing could end a reply.
    #[error("the model has no end token; set eos_token_id in generation_config.json to an id of the tokenizer")]
    NoStop,
    /// The tokenizer is malformed, or cannot spell some text.
    #[error("tokenizer.json: {0}")]
    Tokenizer(String),
    /// The template is malformed, or refuses the conversation.
    #[error("chat template: {0}")]
    Template(String),
    /// A prompt has been through a template already, or has not and should have.
    #[error("{0}")]
    Templated(String),
    /// A form is malformed or too complex, or a token is outside it.
    #[error("reply form: {0}")]
    Grammar(String),
}
