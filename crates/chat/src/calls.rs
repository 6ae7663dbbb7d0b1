//! Reads tool calls out of a reply, in one pass over its text.

use serde_json::{Deserializer, Value};

use crate::ToolCall;

pub const OPEN_CALL: &str = "<tool_call>";
pub const CLOSE_CALL: &str = "</tool_call>";
pub const OPEN_THOUGHT: &str = "<think>";
pub const CLOSE_THOUGHT: &str = "</think>";
const PYTHON_TAG: &str = "<|python_tag|>";

/// The tags that parsing needs to see, even where they are special tokens.
pub const TAGS: [&str; 5] = [OPEN_CALL, CLOSE_CALL, OPEN_THOUGHT, CLOSE_THOUGHT, PYTHON_TAG];

const UNFINISHED: &str = "The tool call is unfinished.";

/// How a model writes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`, anywhere in a reply.
    Hermes,
    /// `{"name": …, "parameters": …}`, as the whole reply or after `<|python_tag|>`.
    Llama,
}

impl Syntax {
    /// The key that holds a call's arguments.
    pub fn arguments_key(self) -> &'static str {
        match self {
            Self::Hermes => "arguments",
            Self::Llama => "parameters",
        }
    }

    /// The text before the first call, and the calls. `thinking` says that the reply starts inside a think block.
    pub fn parse(self, reply: &str, thinking: bool) -> Result<(&str, Vec<ToolCall>), String> {
        let mut rest = if thinking { after_thought(reply) } else { reply };
        let (mut prose, mut calls) = (reply, Vec::new());
        while let Some((start, body)) = self.next_call(rest)? {
            if calls.is_empty() {
                prose = &reply[..reply.len() - start.len()];
            }
            let (call, after) = self.read(body)?;
            calls.push(call);
            rest = self.close(after.trim_start())?;
        }
        Ok((prose, calls))
    }

    /// The text from the next call outside a think block, with and without its opening tag.
    fn next_call(self, mut rest: &str) -> Result<Option<(&str, &str)>, String> {
        let opening = if self == Self::Hermes { OPEN_CALL } else { PYTHON_TAG };
        loop {
            if self == Self::Llama && rest.trim_start().starts_with('{') {
                return Ok(Some((rest, rest)));
            }
            let mut tags = rest.match_indices('<').map(|(at, _)| &rest[at..]);
            let is_cut = |text: &str| text.len() < opening.len() && opening.starts_with(text);
            let Some(tag) = tags.find(|tag| tag.starts_with(opening) || tag.starts_with(OPEN_THOUGHT) || is_cut(tag))
            else {
                return Ok(None);
            };
            match tag.strip_prefix(opening) {
                Some(body) => return Ok(Some((tag, body))),
                None if is_cut(tag) => return Err(UNFINISHED.into()),
                None => rest = after_thought(tag),
            }
        }
    }

    /// The call at the start of `text`, and what follows it. Tags inside its strings are only text.
    fn read(self, text: &str) -> Result<(ToolCall, &str), String> {
        let mut values = Deserializer::from_str(text).into_iter::<Value>();
        let mut call = match values.next() {
            Some(Ok(Value::Object(call))) => call,
            Some(Ok(_)) => return Err("A tool call must be a JSON object.".into()),
            Some(Err(error)) if !error.is_eof() => return Err(format!("The tool call is not valid JSON: {error}.")),
            _ => return Err(UNFINISHED.into()),
        };
        let name = match call.remove("name") {
            Some(Value::String(name)) if !name.is_empty() => name,
            _ => return Err("The tool call needs the tool's \"name\".".into()),
        };
        let key = self.arguments_key();
        // Llama models write either key.
        let Some(Value::Object(arguments)) = call.remove(key).or_else(|| call.remove("arguments")) else {
            return Err(format!("The tool call needs \"{key}\", a JSON object."));
        };
        Ok((ToolCall { name, arguments }, &text[values.byte_offset()..]))
    }

    /// What follows the end of a call, given what follows its JSON.
    fn close(self, after: &str) -> Result<&str, String> {
        match self {
            Self::Hermes => {
                after.strip_prefix(CLOSE_CALL).ok_or_else(|| format!("The tool call must end with {CLOSE_CALL}."))
            }
            Self::Llama => {
                let next = after.strip_prefix(';').unwrap_or(after).trim_start();
                let is_call = next.is_empty() || next.starts_with('{') || next.starts_with(PYTHON_TAG);
                if is_call { Ok(next) } else { Err("No text may follow a tool call.".into()) }
            }
        }
    }
}

fn after_thought(text: &str) -> &str {
    text.split_once(CLOSE_THOUGHT).map_or("", |(_, after)| after)
}
