//! Tells whether one history goes on from another, however a client has spelt it again.
//!
//! Ids, the order of keys, the spelling of numbers and the space around a reply do not count. All else does. So a reply
//! that comes back without its thought, or without the stop string that it ended in, is another reply: the model then
//! reads what the client sent, as it would from any other server.

use blake3::Hasher;
use serde_json::Value;
use troupe_proto::Reply;

use crate::{
    Ask,
    ask::{Called, Said},
};

/// Stands for a request's tools, and the start of its history.
pub type Digest = [u8; 32];

impl Ask {
    /// One for each start of the messages before the reply, from none of them to all.
    pub fn digests(&self) -> Vec<Digest> {
        let mut tools = Hasher::new();
        for tool in &self.tools {
            [&tool.name, &tool.description, &tool.parameters].into_iter().for_each(|text| add(&mut tools, text));
        }
        let mut digests = vec![*tools.finalize().as_bytes()];
        for said in &self.history[..self.history.len() - usize::from(self.is_begun)] {
            digests.push(then(&digests[digests.len() - 1], said));
        }
        digests
    }

    /// The digest that follows the `last` of [`Self::digests`], once a client sends `reply` back whole.
    pub fn digest_after(&self, last: &Digest, reply: &Reply) -> Digest {
        let begun = self.history.last().filter(|_| self.is_begun).map_or("", |said| &said.content);
        let calls = reply.tool_calls.iter().filter(|_| self.takes_calls());
        let calls = Vec::from_iter(calls.map(|call| Called::new("", &call.name, &call.arguments.as_str().into())));
        let content = [begun, if calls.is_empty() { &reply.text } else { &reply.prose }].concat();
        then(last, &Said { thought: reply.thought.clone(), calls, ..Said::new("assistant", content) })
    }
}

fn then(before: &Digest, Said { role, content, thought, calls, .. }: &Said) -> Digest {
    let mut hasher = Hasher::new_keyed(before);
    let content = if *role == "assistant" { content.trim() } else { content };
    [role, content, thought.trim()].into_iter().for_each(|text| add(&mut hasher, text));
    for call in calls {
        add(&mut hasher, &call.name);
        add(&mut hasher, &plain(&call.arguments).to_string());
    }
    *hasher.finalize().as_bytes()
}

fn add(hasher: &mut Hasher, text: &str) {
    hasher.update(&text.len().to_le_bytes()).update(text.as_bytes());
}

/// JavaScript has one type of number, and many languages sort an object's keys.
fn plain(value: &Value) -> Value {
    match value {
        Value::Number(number) => number.as_f64().map(|number| number + 0.0).into(),
        Value::Array(items) => items.iter().map(plain).collect(),
        Value::Object(members) => {
            let mut members = Vec::from_iter(members.iter().map(|(name, value)| (name.clone(), plain(value))));
            members.sort_by(|(a, _), (b, _)| a.cmp(b));
            members.into_iter().collect()
        }
        other => other.clone(),
    }
}
