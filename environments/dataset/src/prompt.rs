//! From a row's cells to the messages that open its episode.

use serde_json::Value as Json;
use troupe_input::InputError;
use troupe_proto::Message;
use troupe_rows::{Value, is_field, json, literal, quote};
use troupe_settings::RunFile;

use crate::{messages, options::Options, template::Template};

/// About a million tokens.
const MAX_BYTES: usize = 4 << 20;

/// How prompts are made: from one field, or from several by a template.
pub(crate) struct Prompts {
    fields: Vec<String>,
    template: Option<Template>,
}

impl Prompts {
    pub fn new(run: &RunFile, options: &Options) -> Result<Self, InputError> {
        let Some(written) = &options.prompt_template else {
            return Ok(Self { fields: vec![options.prompt_field.clone()], template: None });
        };
        let blame = |problem| run.error("env.options.prompt_template", problem);
        let (template, fields) = Template::new(written).map_err(blame)?;
        if options.prompt_field != Options::default().prompt_field {
            return Err(blame("it takes the place of prompt_field, so set only one of them".into()));
        }
        if let Some(field) = fields.iter().find(|field| is_field(field, &options.answer_field)) {
            return Err(blame(format!(
                "{{{field}}} would give the answer away; to show those words, write {{{{{field}}}}}"
            )));
        }
        Ok(Self { fields, template: Some(template) })
    }

    /// There is at least one.
    pub fn fields(&self) -> &[String] {
        &self.fields
    }

    /// The prompt of a row whose [`Self::fields`] hold `values`.
    pub fn read(&self, values: &[Value], tools: Option<Value>) -> Result<Vec<Message>, String> {
        let mut prompt = self.messages(values).map_err(|cause| match self.template {
            Some(_) => format!("the prompt (from prompt_template) {cause}"),
            None => format!("the prompt (field `{}`) {cause}", self.fields[0]),
        })?;
        if let Some(tools) = tools {
            let problem =
                "the field `tools` is not a list of definitions, each with a `name`; rename it if it is other data";
            messages::show_tools(&mut prompt[0], tools.written()).ok_or(problem)?;
        }
        Ok(prompt)
    }

    /// An error completes the sentence "the prompt …".
    fn messages(&self, values: &[Value]) -> Result<Vec<Message>, String> {
        let bytes: usize = values.iter().map(|value| value.written().len()).sum();
        if bytes > MAX_BYTES {
            return Err(format!("has {bytes} bytes, and the limit is {} MiB", MAX_BYTES >> 20));
        }
        let messages = match &self.template {
            Some(template) => template.fill(values).map_err(unreadable)?,
            None => of_field(&values[0])?,
        };
        if messages.iter().all(|message| message.content.trim().is_empty()) {
            return Err("is empty".into());
        }
        if !messages.iter().any(|message| message.role == "user" && !message.content.trim().is_empty()) {
            return Err("has no user message with any text".into());
        }
        if messages.last().is_some_and(|message| message.role == "assistant" && !message.fields.is_empty()) {
            return Err("ends with a tool call that has no result".into());
        }
        Ok(messages)
    }
}

fn of_field(value: &Value) -> Result<Vec<Message>, String> {
    match value {
        Value::Untyped(text) => match spelt_messages(text)? {
            Some(items) => messages::read(items),
            None => Ok(vec![Message::new("user", &**text)]),
        },
        Value::Json(raw) => match serde_json::from_str(raw).map_err(unreadable)? {
            Json::String(text) => Ok(vec![Message::new("user", text)]),
            Json::Array(items) => messages::read(items),
            _ => Err(format!("is {}, but must be text or a list of messages", json::kind(raw))),
        },
    }
}

/// The messages in a table's cell, which has them in JSON or as pandas writes them. One that only opens like them is
/// refused instead of being trained on as text.
fn spelt_messages(text: &str) -> Result<Option<Vec<Json>>, String> {
    if !text.trim_start().starts_with('[') {
        return Ok(None);
    }
    let opening: String = text.chars().filter(|c| !c.is_whitespace()).take(16).collect();
    let opening = opening.replace('\'', "\"").to_lowercase();
    let opens_so = ["[{\"role\":", "[{\"content\":"].iter().any(|start| opening.starts_with(start));
    let is_message = |item: &Json| item.get("role").is_some() && item.get("content").is_some();
    match serde_json::from_str::<Vec<Json>>(literal::to_json(text).as_deref().unwrap_or(text)) {
        Ok(items) => Ok((opens_so || items.first().is_some_and(is_message)).then_some(items)),
        Err(error) if opens_so => {
            Err(format!("looks like a list of messages but {}, in {}", unreadable(error), quote(text)))
        }
        Err(_) => Ok(None),
    }
}

fn unreadable(error: serde_json::Error) -> String {
    format!("is not valid JSON: {}", json::cause(&error))
}
