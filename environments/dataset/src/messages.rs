//! A row's messages and tools, as the protocol has them.

use serde_json::{Map, Value as Json};
use troupe_proto::Message;
use troupe_rows::messages;
pub(crate) use troupe_rows::messages::role;

/// An error completes the sentence "the prompt …".
pub(crate) fn read(items: Vec<Json>) -> Result<Vec<Message>, String> {
    let sent = |messages::Message { role, content, fields }| Message { role: role.into(), content, fields };
    Ok(messages::read(items)?.into_iter().map(sent).collect())
}

/// Has `message` show the tools that `raw` defines.
pub(crate) fn show_tools(message: &mut Message, raw: &str) -> Option<()> {
    let tools = messages::tools(serde_json::from_str(raw).ok()?)?;
    let mut fields: Map<String, Json> = serde_json::from_str(&message.fields).unwrap_or_default();
    fields.insert("tools".into(), tools.into());
    message.fields = Json::from(fields).to_string();
    Some(())
}
