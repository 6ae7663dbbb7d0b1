//! Renders a chat template in the Jinja dialect that Transformers sets up.

use jiff::{
    civil::{DateTime, datetime},
    fmt::strtime,
};
use minijinja::{Environment, Error, ErrorKind, Value, context, syntax::SyntaxConfig};
use serde_json::{Map, Value as Json};

use crate::{ChatError, Format, tojson::tojson};

/// Without an extension, so that nothing is escaped as HTML.
const NAME: &str = "template";

/// What a template is told that the time is. With the real one, a run's prompts would change at midnight. It is the
/// day that Llama 3's templates fall back on.
const NOW: DateTime = datetime(2024, 7, 26, 0, 0, 0, 0);

/// `source` with `arguments` as its defaults and the time fixed, so that anyone renders it as training does.
pub fn standalone_template(source: &str, arguments: &Map<String, Json>) -> String {
    let default =
        |(name, value)| format!("{{% if {name} is not defined %}}{{% set {name} = {value} %}}{{% endif %}}\n");
    let replace = |code| format!(" | replace('%{code}', '{}')", NOW.strftime(&format!("%{code}")));
    let replacements = String::from_iter("a A b B d -d e F H m M S y Y".split(' ').map(replace));
    let clock = format!("{{% macro strftime_now(format) %}}{{{{ format{replacements} }}}}{{% endmacro %}}\n");
    let clock = (source.contains("strftime_now") && !source.contains(&clock)).then_some(clock);
    arguments.iter().map(default).chain(clock).chain([source.into()]).collect()
}

pub struct Template {
    environment: Environment<'static>,
}

impl Template {
    pub fn new(format: &Format) -> Result<Self, ChatError> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failure)?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // MiniJinja can loop over none, but templates ask this to learn whether there are tools.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        for (name, text) in &format.special_tokens {
            environment.add_global(name.clone(), text.clone());
        }
        environment.add_global("documents", ());
        for (name, argument) in &format.arguments {
            if ["messages", "tools", "add_generation_prompt"].contains(&name.as_str()) {
                return Err(ChatError::Template(format!("{name} comes from the episode, and cannot be an argument")));
            }
            environment.add_global(name.clone(), value(argument));
        }
        // Jinja reads every line ending as a line feed.
        let source = format.template.replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(NAME, without_generation_tags(&source)).map_err(failure)?;
        Ok(Self { environment })
    }

    pub fn render(&self, messages: &[Json], tools: &[Json], add_generation_prompt: bool) -> Result<String, ChatError> {
        let tools = if tools.is_empty() { Value::from(()) } else { tools.iter().map(value).collect() };
        let messages: Value = messages.iter().map(value).collect();
        let variables = context! { messages, tools, add_generation_prompt };
        self.environment.get_template(NAME).and_then(|template| template.render(variables)).map_err(failure)
    }
}

fn value(json: &Json) -> Value {
    Value::from(minijinja::value::Serde(json))
}

/// Transformers' own `{% generation %}` tag marks replies and prints its body, as a bare `{% with %}` does.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |part: &str| {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => part.replacen("generation", "with", 1),
            _ => part.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rewrite).collect()
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::new(ErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    strtime::format(format, NOW).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

fn failure(error: Error) -> ChatError {
    let problem = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    ChatError::Template(match error.line() {
        Some(line) => format!("line {line}: {problem}"),
        None => problem,
    })
}
