//! From a model's reply to an environment's actions, and the form that the reply is asked for in.

use serde_json::{Deserializer, Value, json};
use troupe_environment::Rng;
use troupe_proto::{Reply, ReplyForm, Tool};

use crate::{
    options::{Options, ReplyKind},
    schema,
};

/// Past any of these limits a reply is malformed, and is not sent.
pub(crate) const MAX_REPLY_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 64;
const MAX_CALLS: usize = 16;

/// The tool that stands for the action of an environment that has no tools of its own.
const ACT: &str = "act";

pub(crate) enum Actions {
    /// The reply, or what `tag` encloses in it, is one action.
    Written { tag: Option<String>, content: Content },
    /// Each call is one action: a call of an MCP tool, or else the call's arguments.
    Called { tools: Vec<(Tool, Value)>, mcp: bool },
}

pub(crate) enum Content {
    Json { schema: Value },
    Text { field: String, schema: Value },
}

/// Whether an environment with this action schema may have MCP tools that the options would use.
pub(crate) fn may_have_tools(options: &Options, schema: &Value) -> bool {
    let fields = schema["properties"].as_object();
    let fits = fields.is_some_and(|it| it.is_empty() || (it.contains_key("tool_name") && it.contains_key("arguments")));
    match options.reply {
        ReplyKind::Tools => fits || fields.is_none(),
        ReplyKind::Auto => fits && options.action_field.is_none(),
        _ => false,
    }
}

impl Actions {
    /// Chooses the form, from the options, the action's `schema` and the MCP tools that were `listed`.
    pub fn new(options: &Options, schema: Value, listed: &[Value]) -> Result<Self, String> {
        if !listed.is_empty() {
            return Ok(Self::Called { tools: listed.iter().map(mcp_tool).collect::<Result<_, _>>()?, mcp: true });
        }
        let text = match &options.action_field {
            Some(field) if schema["additionalProperties"] == false && schema["properties"].get(field).is_none() => {
                return Err(format!("its action has no field `{field}`, which env.options.action_field names"));
            }
            Some(field) => Some(field.clone()),
            None => text_field(&schema, options.reply),
        };
        let content = match (options.reply, text) {
            (ReplyKind::Tools, _) => {
                let description = schema["description"].as_str().unwrap_or("Takes one action.");
                return Ok(Self::Called { tools: vec![tool(ACT, description, schema.clone())], mcp: false });
            }
            (ReplyKind::Text, None) => {
                return Err(
                    "its action is not one string; set env.options.action_field to the field for the reply".into()
                );
            }
            (ReplyKind::Json, _) | (_, None) => Content::Json { schema },
            (_, Some(field)) => {
                Content::Text { schema: schema::resolve(&schema["properties"][&field], &schema).clone(), field }
            }
        };
        Ok(Self::Written { tag: (options.reply == ReplyKind::Tag).then(|| options.tag.clone()), content })
    }

    /// What the model is told of the form. Tools speak for themselves, and so may plain text.
    pub fn instructions(&self) -> String {
        let Self::Written { tag, content } = self else { return String::new() };
        let wanted = match content {
            Content::Json { schema } => Some(format!("one JSON object that fits this schema: {schema}")),
            Content::Text { field, schema } => match (choices(schema), schema["description"].as_str()) {
                (Some(choices), _) => Some(format!("one of: {}", choices.join(", "))),
                (None, Some(description)) => Some(format!("the {field}: {description}")),
                (None, None) => tag.as_ref().map(|_| format!("the {field}.")),
            },
        };
        match (wanted, tag) {
            (Some(wanted), Some(tag)) => format!("End each reply with <{tag}>...</{tag}> around {wanted}"),
            (Some(wanted), None) => format!("Reply with {wanted}"),
            (None, _) => String::new(),
        }
    }

    pub fn tools(&self) -> Vec<Tool> {
        match self {
            Self::Called { tools, .. } => tools.iter().map(|(tool, _)| tool.clone()).collect(),
            Self::Written { .. } => Vec::new(),
        }
    }

    pub fn form(&self) -> Option<ReplyForm> {
        match self {
            Self::Called { .. } => Some(ReplyForm::tool_call()),
            // What comes before a tag is free, and so there is nothing to hold the model to.
            Self::Written { tag: Some(_), .. } => None,
            Self::Written { content: Content::Json { schema }, .. } => Some(ReplyForm::json_schema(schema)),
            Self::Written { content: Content::Text { schema, .. }, .. } => {
                choices(schema).map(ReplyForm::choices).or_else(|| whole_pattern(schema).map(ReplyForm::regex))
            }
        }
    }

    /// The actions in `reply`, or what to tell the model.
    pub fn read(&self, reply: &Reply) -> Result<Vec<Value>, String> {
        let called: usize = reply.tool_calls.iter().map(|call| call.arguments.len()).sum();
        if reply.text.len().max(called) > MAX_REPLY_BYTES {
            return Err(format!("The reply is longer than {} MiB.", MAX_REPLY_BYTES >> 20));
        }
        match self {
            // Text is still text when it stops short.
            Self::Written { tag: None, content: content @ Content::Text { .. } } => content.read(&reply.text),
            _ if reply.cut_off => Err("The reply was cut off.".into()),
            Self::Written { tag: None, content } => content.read(&reply.text),
            Self::Written { tag: Some(tag), content } => {
                let before = reply.text.rsplit_once(&format!("</{tag}>")).map(|(before, _)| before);
                let inside = before.and_then(|before| before.rsplit_once(&format!("<{tag}>")));
                content.read(inside.ok_or_else(|| format!("Put the action between <{tag}> and </{tag}>."))?.1.trim())
            }
            Self::Called { .. } if !reply.tool_call_error.is_empty() => Err(reply.tool_call_error.clone()),
            Self::Called { .. } if !(1..=MAX_CALLS).contains(&reply.tool_calls.len()) => {
                Err(format!("Make at least 1 tool call and at most {MAX_CALLS}."))
            }
            Self::Called { tools, mcp } => (reply.tool_calls.iter())
                .map(|call| {
                    let names = || tools.iter().map(|(tool, _)| tool.name.as_str());
                    if !names().any(|name| name == call.name) {
                        return Err(format!("The tools are {}.", Vec::from_iter(names()).join(", ")));
                    }
                    let arguments = object(&call.arguments)?;
                    if !mcp {
                        return Ok(arguments);
                    }
                    Ok(json!({ "type": "call_tool", "tool_name": call.name, "arguments": arguments }))
                })
                .collect(),
        }
    }

    /// A well-formed reply, chosen blindly. Its free text is made of the words in `seen`.
    pub fn draw(&self, seen: &str, rng: &mut Rng) -> Reply {
        let words: Vec<_> = seen.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let (tag, content) = match self {
            Self::Called { tools, .. } => {
                let (tool, parameters) = rng.pick(tools);
                return Reply::call(&tool.name, schema::draw(parameters, &words, rng));
            }
            Self::Written { tag, content } => (tag, content),
        };
        let text = match content {
            Content::Json { schema } => schema::draw(schema, &words, rng).to_string(),
            Content::Text { schema, .. } => match schema::draw(schema, &words, rng) {
                Value::String(text) => text,
                other => other.to_string(),
            },
        };
        Reply::text(tag.as_ref().map_or(text.clone(), |tag| format!("<{tag}>{text}</{tag}>")))
    }
}

impl Content {
    fn read(&self, text: &str) -> Result<Vec<Value>, String> {
        Ok(vec![match self {
            Self::Json { .. } => object(text)?,
            Self::Text { field, schema } if schema.get("enum").is_some() => json!({ field: text.trim() }),
            Self::Text { field, .. } => json!({ field: text }),
        }])
    }
}

/// The first JSON object in `text`. Unconstrained models like to put words or a fence around it.
fn object(text: &str) -> Result<Value, String> {
    let start = text.find('{').ok_or("Reply with a JSON object.")?;
    match Deserializer::from_str(&text[start..]).into_iter::<Value>().next() {
        Some(Ok(object)) if depth(&object) <= MAX_DEPTH => Ok(object),
        Some(Err(error)) => Err(format!("The JSON cannot be read: {error}.")),
        _ => Err(format!("The JSON is nested more than {MAX_DEPTH} deep.")),
    }
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// The action's only field, if it takes a string. When text was asked for, fields that may be left out do not count.
fn text_field(schema: &Value, asked: ReplyKind) -> Option<String> {
    let is_required = |name: &str| schema["required"].as_array().is_some_and(|names| names.iter().any(|it| it == name));
    let mut fields: Vec<_> = schema["properties"].as_object()?.iter().collect();
    fields.retain(|(name, field)| is_required(name) || field.get("const").is_none());
    if fields.len() > 1 && asked == ReplyKind::Text {
        fields.retain(|(name, _)| is_required(name));
    }
    let [(name, field)] = fields[..] else { return None };
    let field = schema::resolve(field, schema);
    let is_optional_text = field["anyOf"] == json!([{ "type": "string" }, { "type": "null" }]);
    (field["type"] == "string" || is_optional_text).then(|| name.clone())
}

fn choices(schema: &Value) -> Option<Vec<&str>> {
    schema["enum"].as_array().filter(|choices| !choices.is_empty())?.iter().map(Value::as_str).collect()
}

/// A string's pattern without its anchors, if it has one at each end and no others.
fn whole_pattern(schema: &Value) -> Option<&str> {
    let inner = schema["pattern"].as_str()?.strip_prefix('^')?.strip_suffix('$')?;
    (!inner.is_empty() && !inner.ends_with('\\') && !inner.replace("[^", "").contains(['^', '$'])).then_some(inner)
}

fn mcp_tool(listed: &Value) -> Result<(Tool, Value), String> {
    let name = listed["name"].as_str().filter(|name| !name.is_empty()).ok_or("it lists a tool with no name")?;
    // The key depends on the server's release of FastMCP.
    let parameters = ["input_schema", "inputSchema"].iter().find_map(|key| listed.get(key).filter(|it| it.is_object()));
    let mut parameters = parameters.map_or(json!({}), schema::simplify);
    parameters["type"] = json!("object");
    Ok(tool(name, listed["description"].as_str().unwrap_or_default(), parameters))
}

fn tool(name: &str, description: &str, parameters: Value) -> (Tool, Value) {
    (Tool { name: name.into(), description: description.into(), parameters: parameters.to_string() }, parameters)
}
