//! Learns what a template can show by trying it, and fits conversations to that.

use serde_json::{Map, Value, json};

use crate::{
    Message, Tool, ToolCall,
    calls::{CLOSE_CALL, OPEN_CALL, Syntax},
    template::Template,
};

/// What a template, under its arguments, makes of tools and roles.
pub struct Dialect {
    /// How the model is asked to write calls.
    pub syntax: Syntax,
    /// The template shows tools itself, and calls in a known syntax. If not, the system prompt lists them.
    pub has_tools: bool,
    has_system: bool,
    /// The template refuses two user messages in a row.
    alternates: bool,
}

impl Dialect {
    pub fn of(template: &Template) -> Self {
        let render = |messages: &[Value], tools: &[Value]| template.render(messages, tools, true).unwrap_or_default();
        let user = || message("user", "Hello");
        let tool =
            Tool { name: "probe".into(), description: "A sample.".into(), parameters: json!({"properties": {}}) };
        let call = ToolCall { name: tool.name.clone(), arguments: Map::from_iter([("key".into(), json!(1))]) };
        let shown = render(&[user(), calling("", &[call]), message("tool", "Done")], &[definition(&tool)]);
        let compact: String = shown.split_whitespace().collect();
        let syntax = [
            (Syntax::Hermes, r#"<tool_call>{"name":"probe","arguments":{"key":1}}</tool_call>"#),
            (Syntax::Llama, r#"{"name":"probe","parameters":{"key":1}}"#),
            (Syntax::Xml, "<tool_call><function=probe><parameter=key>1</parameter></function></tool_call>"),
        ]
        .into_iter()
        .find_map(|(syntax, call)| (compact.contains(call) && shown.contains(&tool.description)).then_some(syntax));
        Self {
            syntax: syntax.unwrap_or(Syntax::Hermes),
            has_tools: syntax.is_some(),
            has_system: render(&[message("system", "A sample."), user()], &[]).contains("A sample."),
            alternates: template.render(&[user(), user()], &[], true).is_err(),
        }
    }

    /// The template's `tools`.
    pub fn tools(&self, tools: &[Tool]) -> Vec<Value> {
        if self.has_tools { tools.iter().map(definition).collect() } else { Vec::new() }
    }

    /// The template's `messages`, from the start of a conversation.
    pub fn opening(&self, messages: &[Message], tools: &[Tool]) -> Vec<Value> {
        let mut messages = messages.to_vec();
        if !self.has_tools && !tools.is_empty() {
            match messages.first_mut() {
                Some(first) if first.role == "system" => append(first, &listing(tools)),
                _ => messages.insert(0, Message::new("system", listing(tools))),
            }
        }
        self.fit(messages, true)
    }

    /// The template's `messages`, from after a reply.
    pub fn continuation(&self, messages: &[Message]) -> Vec<Value> {
        self.fit(messages.to_vec(), false)
    }

    /// What the template has no role for, the user says.
    fn fit(&self, messages: Vec<Message>, from_start: bool) -> Vec<Value> {
        let mut fitted = Vec::<Message>::new();
        for mut message in messages {
            let is_first = from_start && fitted.is_empty();
            let has_role = match message.role.as_str() {
                "system" => self.has_system && (is_first || !self.alternates),
                "tool" => self.has_tools,
                _ => true,
            };
            if !has_role {
                message.role = "user".into();
            }
            match fitted.last_mut() {
                Some(last) if self.alternates && last.role == "user" && message.role == "user" => {
                    append(last, &message.content);
                }
                _ => fitted.push(message),
            }
        }
        let answered = fitted.iter().skip(1).map(|next| next.role == "tool").chain([false]);
        fitted.iter().zip(answered).map(|(message, answered)| self.structured(message, answered)).collect()
    }

    /// Some templates show a tool's result only after a message with `tool_calls`, so those are read back.
    fn structured(&self, Message { role, content }: &Message, answered: bool) -> Value {
        if answered
            && role == "assistant"
            && let Ok((prose, calls)) = self.syntax.parse(content, &[])
            // Llama's templates show one call and nothing else, and none shows text after a call.
            && match self.syntax {
                Syntax::Hermes | Syntax::Xml => !calls.is_empty() && content.trim_end().ends_with(CLOSE_CALL),
                Syntax::Llama => calls.len() == 1 && prose.trim().is_empty(),
            }
        {
            return calling(prose.trim_end(), &calls);
        }
        message(role, content)
    }
}

pub fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// An assistant's message with calls.
pub fn calling(content: &str, calls: &[ToolCall]) -> Value {
    let call =
        |call: &ToolCall| json!({"type": "function", "function": {"name": call.name, "arguments": call.arguments}});
    json!({"role": "assistant", "content": content, "tool_calls": calls.iter().map(call).collect::<Vec<_>>()})
}

fn definition(Tool { name, description, parameters }: &Tool) -> Value {
    json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
}

/// Tools for a system prompt. Every episode pays for these tokens, so nothing is said twice.
fn listing(tools: &[Tool]) -> String {
    let line = |Tool { name, description, parameters }: &Tool| {
        let mut schema = parameters.clone();
        if let Some(schema) = schema.as_object_mut() {
            schema.retain(|key, value| key != "type" && !(key == "additionalProperties" && *value == false));
        }
        format!("{name}: {description} {schema}\n")
    };
    let tools: String = tools.iter().map(line).collect();
    format!(
        "Tools:\n{tools}To call one, reply:\n{OPEN_CALL}\n{{\"name\": \"...\", \"arguments\": {{...}}}}\n{CLOSE_CALL}"
    )
}

fn append(message: &mut Message, paragraph: &str) {
    message.content.push_str("\n\n");
    message.content.push_str(paragraph);
}
