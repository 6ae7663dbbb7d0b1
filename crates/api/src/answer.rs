//! What a client is given of a reply.

use std::hash::{BuildHasher, RandomState};

use troupe_proto::{Reply, Usage};

use crate::Ask;

const THOUGHT_TAGS: [&str; 2] = ["<think>", "</think>"];

/// A reply, as a request asked for it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    /// Any thought, any text, and then any calls.
    pub parts: Vec<Part>,
    /// Why there is no more.
    pub ending: Ending,
    /// What it took.
    pub usage: Usage,
    /// The tokens of the prompt that were not computed again.
    pub cached_tokens: u32,
}

/// A piece of an answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Part {
    Thought(String),
    Text(String),
    Call { id: String, name: String, arguments: String },
}

/// What ended a reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    /// The model did.
    #[default]
    Done,
    /// It did, having made calls.
    Calls,
    /// A limit on its tokens.
    Length,
    /// This stop string.
    Stop(String),
}

impl Part {
    /// What is streamed of it.
    pub(crate) fn body(&self) -> &str {
        let (Self::Thought(body) | Self::Text(body) | Self::Call { arguments: body, .. }) = self;
        body
    }

    pub(crate) fn with_body(&self, body: &str) -> Self {
        let mut part = self.clone();
        let (Self::Thought(own) | Self::Text(own) | Self::Call { arguments: own, .. }) = &mut part;
        body.clone_into(own);
        part
    }
}

impl Ask {
    /// The answer that `reply` makes. Its calls get ids that hold `label`, or random ones without it.
    pub fn answer(&self, reply: &Reply, label: Option<usize>) -> Answer {
        let most = if self.takes_calls() { if self.is_one_call { 1 } else { usize::MAX } } else { 0 };
        let label = label.map_or_else(new_id, |label| label.to_string());
        let calls = reply.tool_calls.iter().take(most).enumerate().map(|(place, call)| Part::Call {
            id: format!("call_{label}_{place}"),
            name: call.name.clone(),
            arguments: call.arguments.clone(),
        });
        let has_calls = calls.len() > 0;
        let text = self.before_stop(if has_calls { &reply.prose } else { &reply.text }).0;
        let mut parts = self.parts(&reply.thought, if has_calls { text.trim_end() } else { text });
        if !has_calls && text.is_empty() {
            parts.push(Part::Text(String::new()));
        }
        parts.extend(calls);
        let ending = match self.before_stop(&reply.text).1 {
            _ if has_calls && !reply.cut_off => Ending::Calls,
            Some(stop) => Ending::Stop(stop.into()),
            None if reply.cut_off => Ending::Length,
            None => Ending::Done,
        };
        Answer { parts, ending, usage: reply.usage.unwrap_or_default(), cached_tokens: 0 }
    }

    /// As much of the answer as is sure, when `reply` is only what has been written so far.
    pub fn settled(&self, reply: &Reply) -> Vec<Part> {
        let may_call = reply.text.find(['<', '{']).filter(|_| self.takes_calls());
        let text = self.before_stop(&reply.text[..may_call.unwrap_or(reply.text.len())]).0;
        let thought = if reply.text.is_empty() { Self::sure_of(&reply.thought, &[]) } else { &reply.thought };
        self.parts(thought, Self::sure_of(text, &self.stop))
    }

    fn parts(&self, thought: &str, text: &str) -> Vec<Part> {
        let thought = (!self.hides_thought).then(|| Part::Thought(thought.into()));
        thought.into_iter().chain([Part::Text(text.into())]).filter(|part| !part.body().is_empty()).collect()
    }

    /// `text` up to its first stop string, and that string.
    fn before_stop<'a>(&'a self, text: &'a str) -> (&'a str, Option<&'a str>) {
        let first = self.stop.iter().filter_map(|stop| Some((text.find(stop)?, stop))).min();
        first.map_or((text, None), |(at, stop)| (&text[..at], Some(stop)))
    }

    /// `text` without an end that may yet become a tag, one of `stops` or a character, or be trimmed.
    fn sure_of<'a>(text: &'a str, stops: &[String]) -> &'a str {
        let text = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let starts = THOUGHT_TAGS.into_iter().chain(stops.iter().map(String::as_str)).flat_map(|mark| {
            (1..mark.len()).filter_map(|length| mark.get(..length)).filter(|start| text.ends_with(start))
        });
        text[..text.len() - starts.map(str::len).max().unwrap_or(0)].trim_end()
    }
}

pub(crate) fn new_id() -> String {
    let state = RandomState::new();
    format!("{:016x}{:08x}", state.hash_one(0), state.hash_one(1) as u32)
}
