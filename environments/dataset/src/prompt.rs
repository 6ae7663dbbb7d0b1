//! From a row's prompt cell to the messages that open its episode.

use serde_json::Value as Json;
use troupe_proto::Message;
use troupe_rows::{Value, json, quote};

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];
/// About a million tokens.
const MAX_BYTES: usize = 4 << 20;

/// An error completes the sentence "the prompt …".
pub(crate) fn read(value: Value) -> Result<Vec<Message>, String> {
    let unreadable = |error| format!("is not valid JSON: {}", json::cause(&error));
    let bytes = match &value {
        Value::Untyped(text) => text.len(),
        Value::Json(raw) => raw.len(),
    };
    if bytes > MAX_BYTES {
        return Err(format!("has {bytes} bytes, and the limit is {} MiB", MAX_BYTES >> 20));
    }
    let messages = match value {
        Value::Untyped(text) if spells_messages(&text) => {
            let items: Vec<Json> = serde_json::from_str(&text).map_err(|error| {
                format!("looks like a list of messages but {}, in {}", unreadable(error), quote(&text))
            })?;
            messages(&items)?
        }
        Value::Untyped(text) => vec![Message::new("user", text)],
        Value::Json(raw) => match serde_json::from_str(raw).map_err(unreadable)? {
            Json::String(text) => vec![Message::new("user", text)],
            Json::Array(items) => messages(&items)?,
            _ => return Err(format!("is {}, but must be text or a list of messages", json::kind(raw))),
        },
    };
    if messages.iter().all(|message| message.content.trim().is_empty()) {
        return Err("is empty".into());
    }
    if !messages.iter().any(|message| message.role == "user" && !message.content.trim().is_empty()) {
        return Err("has no user message with any text".into());
    }
    if messages.last().is_some_and(|message| message.role == "assistant") {
        return Err("ends with an assistant message, which is the turn that the model must write".into());
    }
    Ok(messages)
}

/// Whether a table's cell opens like `[{"role":`. Single quotes count, so that the Python repr which pandas writes
/// is refused instead of being trained on as text.
fn spells_messages(text: &str) -> bool {
    let opening: String = text.chars().filter(|c| !c.is_whitespace()).take(16).collect();
    let opening = opening.replace('\'', "\"").to_lowercase();
    let is_message = |item: &Json| item.get("role").is_some() && item.get("content").is_some();
    ["[{\"role\":", "[{\"content\":"].iter().any(|start| opening.starts_with(start))
        || serde_json::from_str::<Vec<Json>>(text).is_ok_and(|items| items.first().is_some_and(is_message))
}

fn messages(items: &[Json]) -> Result<Vec<Message>, String> {
    let numbered = items.iter().zip(1..);
    numbered.map(|(item, n)| message(item).map_err(|cause| format!("has a message (number {n}) {cause}"))).collect()
}

fn message(item: &Json) -> Result<Message, String> {
    let members = item.as_object().ok_or("that is not an object with `role` and `content`")?;
    let text = |field: &str| {
        let alike = || members.iter().find(|(name, _)| name.trim().eq_ignore_ascii_case(field)).map(|(_, value)| value);
        let value = members.get(field).or_else(alike).ok_or_else(|| format!("with no `{field}`"))?;
        value.as_str().ok_or_else(|| format!("whose `{field}` is not text"))
    };
    let is_dropped = |(name, value): &(&String, &Json)| {
        let is_empty = value.is_null() || *value == "" || value.as_array().is_some_and(Vec::is_empty);
        !is_empty && !["role", "content"].iter().any(|field| name.trim().eq_ignore_ascii_case(field))
    };
    if let Some((name, _)) = members.iter().find(is_dropped) {
        return Err(format!("whose {} would be left out, as a message has only `role` and `content`", quote(name)));
    }
    let role = text("role")?;
    let known = ROLES.into_iter().find(|known| known.eq_ignore_ascii_case(role.trim()));
    let role = known.ok_or_else(|| format!("whose role {} is not one of `{}`", quote(role), ROLES.join("`, `")))?;
    Ok(Message::new(role, text("content")?))
}
