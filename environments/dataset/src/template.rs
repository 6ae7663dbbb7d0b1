//! `prompt_template`: text or messages, in which `{field}` stands for a row's field.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_proto::Message;
use troupe_rows::{Value, json};

use crate::messages;

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "text, or a list of tables with `role` and `content`")]
pub(crate) enum Written {
    Text(String),
    Messages(Vec<Said>),
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Said {
    role: String,
    content: String,
}

/// Each message's role and pieces.
pub(crate) struct Template(Vec<(&'static str, Vec<Piece>)>);

enum Piece {
    Text(String),
    /// By its place among the fields.
    Field(usize),
}

impl Template {
    /// The template, and the fields that it reads.
    pub fn new(written: &Written) -> Result<(Self, Vec<String>), String> {
        let mut fields = Vec::new();
        let messages = match written {
            Written::Text(text) => vec![("user", pieces(text, &mut fields))],
            Written::Messages(messages) => {
                let read = |said: &Said| Ok((messages::role(&said.role)?, pieces(&said.content, &mut fields)));
                messages
                    .iter()
                    .map(read)
                    .collect::<Result<_, String>>()
                    .map_err(|cause| format!("it has a message {cause}"))?
            }
        };
        if fields.is_empty() {
            return Err("it names no field, so every prompt would be the same; write one as in \"{question}\"".into());
        }
        Ok((Self(messages), fields))
    }

    /// Text goes in as it is, null as nothing, and anything else as JSON.
    pub fn fill(&self, values: &[Value]) -> serde_json::Result<Vec<Message>> {
        let add = |mut text: String, piece: &Piece| {
            match piece {
                Piece::Text(own) => text += own,
                Piece::Field(at) => match &values[*at] {
                    Value::Json("null") => {}
                    Value::Json(raw) if raw.starts_with('"') => text += &json::text(raw)?,
                    Value::Json(raw) if raw.starts_with(['[', '{']) => {
                        text += &serde_json::from_str::<serde_json::Value>(raw)?.to_string();
                    }
                    plain => text += plain.written(),
                },
            }
            Ok(text)
        };
        self.0
            .iter()
            .map(|(role, pieces)| Ok(Message::new(*role, pieces.iter().try_fold(String::new(), add)?)))
            .collect()
    }
}

/// As in Python, a doubled brace stands for one. So does any other that is not around a name, as in `\boxed{}`.
fn pieces(mut text: &str, fields: &mut Vec<String>) -> Vec<Piece> {
    let mut pieces = Vec::new();
    while let Some(at) = text.find(['{', '}']) {
        let (brace, rest) = text[at..].split_at(1);
        let is_name = |name: &str| name.starts_with(|c: char| c.is_alphanumeric() || c == '_') && !name.contains('{');
        match rest.split_once('}').filter(|(name, _)| brace == "{" && is_name(name)) {
            Some((name, rest)) => {
                let place = fields.iter().position(|field| field == name).unwrap_or_else(|| {
                    fields.push(name.into());
                    fields.len() - 1
                });
                pieces.extend([Piece::Text(text[..at].into()), Piece::Field(place)]);
                text = rest;
            }
            None => {
                pieces.push(Piece::Text(text[..=at].into()));
                text = rest.strip_prefix(brace).unwrap_or(rest);
            }
        }
    }
    pieces.push(Piece::Text(text.into()));
    pieces
}
