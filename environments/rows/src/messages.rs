//! Messages and tools as transformers and OpenAI's API spell them. What could not reach the model is refused.

use serde_json::{Map, Value as Json, json};

use crate::{literal, quote};

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

/// One that has been checked.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Message {
    pub role: &'static str,
    pub content: String,
    /// Any others, as a JSON object. Otherwise empty.
    pub fields: String,
}

/// An error completes the sentence "the prompt …".
pub fn read(items: Vec<Json>) -> Result<Vec<Message>, String> {
    let numbered = items.into_iter().zip(1..);
    numbered.map(|(item, n)| message(item).map_err(|cause| format!("has a message (number {n}) {cause}"))).collect()
}

/// The one that is meant by `written`.
pub fn role(written: &str) -> Result<&'static str, String> {
    let known = ROLES.into_iter().find(|known| known.eq_ignore_ascii_case(written.trim()));
    known.ok_or_else(|| format!("whose role {} is not one of `{}`", quote(written), ROLES.join("`, `")))
}

/// The definitions that `given` lists, if that is what it does.
pub fn tools(given: Json) -> Option<Vec<Json>> {
    let is_tool = |tool: &Json| tool.get("function").unwrap_or(tool)["name"].is_string();
    listed(given).filter(|tools| tools.iter().all(is_tool))
}

fn message(item: Json) -> Result<Message, String> {
    let Json::Object(mut members) = item else { return Err("that is not an object with `role` and `content`".into()) };
    let mut take = |field: &str| {
        members.shift_remove(field).or_else(|| {
            let alike = members.keys().find(|name| name.trim().eq_ignore_ascii_case(field))?.clone();
            members.shift_remove(&alike)
        })
    };
    let role = role(take("role").ok_or("with no `role`")?.as_str().ok_or("whose `role` is not text")?)?;
    let content = take("content");
    let mut fields = Map::new();
    for (name, value) in members.into_iter().filter(|(_, value)| !is_empty(value)) {
        match (role, name.as_str()) {
            ("assistant", "tool_calls") => fields.insert(name, calls(value)?),
            ("tool", "tool_call_id" | "name") => fields.insert(name, value),
            _ if ["role", "content"].iter().any(|field| name.trim().eq_ignore_ascii_case(field)) => None,
            _ => {
                return Err(format!(
                    "whose {} would be left out; write it in the `content`, or remove it",
                    quote(&name)
                ));
            }
        };
    }
    fields.retain(|_, value| !is_empty(value));
    let content = match content {
        Some(Json::String(text)) => text,
        Some(Json::Array(parts)) => parts.iter().map(part).collect::<Result<_, _>>()?,
        None | Some(Json::Null) if fields.contains_key("tool_calls") => String::new(),
        Some(_) => return Err("whose `content` is not text".into()),
        None => return Err("with no `content`".into()),
    };
    let fields = if fields.is_empty() { String::new() } else { Json::from(fields).to_string() };
    Ok(Message { role, content, fields })
}

fn is_empty(value: &Json) -> bool {
    value.is_null() || *value == "" || value.as_array().is_some_and(Vec::is_empty)
}

fn part(part: &Json) -> Result<&str, String> {
    let text = part["text"].as_str().filter(|_| part["type"] == "text");
    let text =
        text.ok_or_else(|| format!("whose `content` must be text, but has a part of the type {}", part["type"]))?;
    let is_other = |(name, value): &(&String, &Json)| !["type", "text"].contains(&name.as_str()) && !is_empty(value);
    match part.as_object().into_iter().flatten().find(is_other) {
        Some((name, _)) => Err(format!("with a part whose {} would be left out", quote(name))),
        None => Ok(text),
    }
}

/// Each call as `{"type": "function", "function": {"name": …, "arguments": {…}}}`, with any `id`.
fn calls(given: Json) -> Result<Json, String> {
    let call = |mut call: Json| {
        call.as_object_mut()?.retain(|_, value| !value.is_null());
        if call.get("function").is_none() {
            let id = call.as_object_mut()?.shift_remove("id");
            call = json!({"type": "function", "function": call});
            call.as_object_mut()?.extend(id.map(|id| ("id".into(), id)));
        }
        let function = call["function"].as_object_mut().filter(|it| it.get("name").is_some_and(Json::is_string))?;
        let arguments = function.entry("arguments").or_insert(Json::Null);
        *arguments = if is_empty(arguments) { json!({}) } else { unspelt(arguments.take()) };
        arguments.is_object().then_some(call)
    };
    let calls: Option<Json> = listed(given).and_then(|calls| calls.into_iter().map(call).collect());
    calls.ok_or_else(|| {
        "whose `tool_calls` are not a list of calls, each with a `name` and an object of `arguments`".into()
    })
}

/// A list, which like its items may be written as text, since Parquet wants one type for a whole column.
pub fn listed(given: Json) -> Option<Vec<Json>> {
    let Json::Array(items) = unspelt(given) else { return None };
    Some(items.into_iter().map(unspelt).collect())
}

fn unspelt(value: Json) -> Json {
    value.as_str().and_then(literal::to_json).and_then(|spelt| serde_json::from_str(&spelt).ok()).unwrap_or(value)
}
