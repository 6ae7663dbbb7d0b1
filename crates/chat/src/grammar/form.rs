//! Writes a reply's form in llguidance's grammar language.

use llguidance::api::TopLevelGrammar;
use serde_json::{Map, Value, json};

use super::failure;
use crate::{
    ChatError, Tool,
    calls::{CLOSE_CALL, CLOSE_THOUGHT, OPEN_CALL, Syntax},
    dialect::Dialect,
    vocabulary::Vocabulary,
};

/// What a whole reply must look like. JSON has `", "` and `": "` as separators, and no other space.
#[derive(Clone, Copy, Debug)]
pub enum Form<'a> {
    /// JSON that is valid under this schema.
    JsonSchema(&'a str),
    /// Text that this expression matches, in Rust's syntax.
    Regex(&'a str),
    /// One of these texts.
    Choices(&'a [String]),
    /// One call to one of these tools, as the template writes calls.
    ///
    /// It has only the arguments that the tool lists, unless its schema sets `additionalProperties`.
    ToolCall(&'a [Tool]),
}

impl Form<'_> {
    pub(crate) fn source(self, dialect: &Dialect, vocabulary: &Vocabulary) -> Result<TopLevelGrammar, ChatError> {
        match self {
            Self::JsonSchema(text) => {
                let schema =
                    serde_json::from_str(text).map_err(|error| failure(format!("the schema is not JSON: {error}")))?;
                Ok(TopLevelGrammar::from_json_schema(with_fixed_layout(keywords(schema)?)))
            }
            Self::Regex("") => Err(failure("the regex is empty")),
            Self::Regex(regex) => Ok(TopLevelGrammar::from_regex(regex)),
            Self::Choices([]) => Err(failure("there are no choices")),
            Self::Choices(choices) => {
                let choices: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
                Ok(TopLevelGrammar::from_lark(format!("start: CHOICE\nCHOICE: {}", choices.join(" | "))))
            }
            Self::ToolCall([]) => Err(failure("there are no tools to call")),
            Self::ToolCall(tools) => tool_call(tools, dialect, vocabulary).map(TopLevelGrammar::from_lark),
        }
    }
}

fn tool_call(tools: &[Tool], dialect: &Dialect, vocabulary: &Vocabulary) -> Result<String, ChatError> {
    let tag = |text| match vocabulary.id(text) {
        Some(id) if vocabulary.is_special(id) => format!("<[{id}]>"),
        _ => literal(text),
    };
    // A call inside a think block would not count.
    let lead = if dialect.opens_thought { format!(r#"{} "\n\n""#, tag(CLOSE_THOUGHT)) } else { String::new() };
    let call = match dialect.syntax {
        Syntax::Hermes => format!(r#"{} "\n" call "}}\n" {}"#, tag(OPEN_CALL), tag(CLOSE_CALL)),
        Syntax::Llama => r#"call "}""#.into(),
    };
    let (mut calls, mut schemas) = (Vec::new(), String::new());
    for (index, tool) in tools.iter().enumerate() {
        if tool.name.is_empty() {
            return Err(failure("a tool has no name"));
        }
        let head = format!(r#"{{"name": {}, "{}": "#, json!(tool.name), dialect.syntax.arguments_key());
        calls.push(format!("{} arguments_{index}", literal(&head)));
        // A schema of its own keeps each tool's `$ref`s pointing where they did.
        schemas += &format!("arguments_{index}: %json {}\n", with_fixed_layout(arguments(tool)?));
    }
    Ok(format!("start: {lead} {call}\ncall: {}\n{schemas}", calls.join(" | ")))
}

/// A tool's schema, narrowed to an object with no invented arguments.
fn arguments(tool: &Tool) -> Result<Map<String, Value>, ChatError> {
    let not_object = || failure(format!("the parameters of {} must be the JSON Schema of an object", tool.name));
    let mut schema = tool.parameters.as_object().ok_or_else(not_object)?.clone();
    if *schema.entry("type").or_insert(json!("object")) != "object" {
        return Err(not_object());
    }
    // With these keywords, arguments may be listed elsewhere.
    if !["$ref", "allOf", "anyOf", "oneOf"].iter().any(|&keyword| schema.contains_key(keyword)) {
        schema.entry("additionalProperties").or_insert(json!(false));
    }
    Ok(schema)
}

fn keywords(schema: Value) -> Result<Map<String, Value>, ChatError> {
    match schema {
        Value::Object(keywords) => Ok(keywords),
        Value::Bool(true) => Ok(Map::new()),
        _ => Err(failure("the schema must be a JSON object")),
    }
}

/// With no choice of spacing, punctuation and keys are forced.
fn with_fixed_layout(mut schema: Map<String, Value>) -> Value {
    let layout = json!({"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false});
    schema.insert("x-guidance".into(), layout);
    Value::Object(schema)
}

/// The grammar language quotes as JSON does, but for one more control character.
fn literal(text: &str) -> String {
    json!(text).to_string().replace('\x7f', "\\u007f")
}
