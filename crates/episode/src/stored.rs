//! An episode as a transcript has it, as far as it takes to play it again.
#![allow(missing_docs)]

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{Message, Task, ToolCall};

/// A line of a transcript.
#[derive(Debug, Deserialize)]
pub struct Stored {
    pub group: String,
    pub task: Task,
    pub prompt: Vec<Message>,
    pub reward: Option<f64>,
    pub rewards: BTreeMap<String, f64>,
    pub metrics: BTreeMap<String, f64>,
    pub turns: Vec<StoredTurn>,
}

#[derive(Debug, Deserialize)]
pub struct StoredTurn {
    pub reply: String,
    pub answer: Option<String>,
    pub cut_off: bool,
    pub tool_calls: Option<Vec<ToolCall>>,
    #[serde(default)]
    pub tool_call_error: String,
    #[serde(default)]
    pub tokens: u32,
    pub prompt_tokens: Option<u32>,
    #[serde(default)]
    pub observation: Vec<Message>,
}
