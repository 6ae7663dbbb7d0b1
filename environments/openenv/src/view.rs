//! What the model reads of an observation.

use minijinja::{UndefinedBehavior, value::Serde};
use serde_json::{Map, Value, json};

use crate::{notices::Notices, options::Options, wire::Frame};

/// Without an extension, so that nothing is escaped as HTML.
const TEMPLATE: &str = "template";
/// Nothing marks the field that is meant for a model. These are the usual names, and are shown first and bare.
const TEXT_FIELDS: [&str; 7] = ["prompt", "question", "instruction", "text", "message", "observation", "content"];
/// A field gives the answer away if its name has one of these, unless it has one of the words that follow.
const ANSWERS: [&str; 4] = ["answer", "solution", "groundtruth", "secretword"];
/// Or if it is one of these.
const OTHER_ANSWERS: &str = "expected expectedoutput expectedresult goldsql goldlabel truelabel correctlabel \
                             correctoption correctchoice targetword";
const ABOUT_ANSWERS: &str = "last previous prev past your my submitted given user agent model format type choices options \
                             count attempts length template instructions feedback history";
/// A field is too large to read past the first of these sizes, or past the second if it has no spaces, as an image has.
const MOST_TEXT_BYTES: usize = 256 << 10;
const MOST_DATA_BYTES: usize = 16 << 10;

type Fields = Map<String, Value>;

#[derive(Default)]
pub(crate) struct View {
    /// The options' template, if there is one.
    jinja: Option<minijinja::Environment<'static>>,
    /// Making the default text may warn, which would mislead where a template does not use it.
    uses_default: bool,
    /// The answers that the options list.
    shown: Vec<String>,
    notices: Notices,
}

impl View {
    pub fn new(options: &Options) -> Result<Self, minijinja::Error> {
        let plain = Self { shown: options.show.clone(), ..Self::default() };
        let Some(template) = &options.template else { return Ok(plain) };
        let mut jinja = minijinja::Environment::new();
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // A misspelt field must not pass for an empty one.
        jinja.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        jinja.add_template_owned(TEMPLATE, template.to_owned())?;
        Ok(Self { jinja: Some(jinja), uses_default: template.contains("default_text"), ..plain })
    }

    /// The answer that `frame` has and the model is not shown, if there is one.
    pub fn answer(&self, frame: &Frame) -> String {
        let mut found = Vec::new();
        self.hide_answers(&mut frame.observation.clone(), &mut found);
        found.first().map(|(_, value)| text(value)).unwrap_or_default()
    }

    /// Moves them to `found`, from any depth.
    fn hide_answers(&self, fields: &mut Fields, found: &mut Vec<(String, Value)>) {
        let is_hidden = |(name, value): &(&String, &Value)| {
            let (lower, is_mark) = (name.to_lowercase(), |mark: char| !mark.is_alphanumeric());
            let joined = lower.replace(is_mark, "");
            (ANSWERS.iter().any(|answer| joined.contains(answer))
                || OTHER_ANSWERS.split(' ').any(|other| other == joined))
                && !lower.contains("resolution")
                && !lower.split(is_mark).any(|word| ABOUT_ANSWERS.split(' ').any(|about| about == word))
                && (!value.is_boolean() || lower.ends_with("answer") || lower.ends_with("truth"))
                && !self.shown.contains(name)
        };
        for name in Vec::from_iter(fields.iter().filter(is_hidden).map(|(name, _)| name.clone())) {
            found.extend(fields.shift_remove(&name).filter(|value| !value.is_null()).map(|value| (name, value)));
        }
        for value in fields.values_mut() {
            let items =
                if let Value::Array(items) = value { items.as_mut_slice() } else { std::slice::from_mut(value) };
            items.iter_mut().filter_map(Value::as_object_mut).for_each(|inner| self.hide_answers(inner, found));
        }
    }

    /// The text of `frame`, which answers reply number `turn`, or the reset if that is 0.
    pub fn show(&self, frame: &Frame, previous: Option<&Frame>, scenario: &str, turn: u32) -> Result<String, String> {
        let plain = || self.plain(frame, previous);
        let Some(jinja) = &self.jinja else { return Ok(plain()) };
        let mut variables = frame.observation.clone();
        let ours = [
            ("observation", json!(frame.observation)),
            ("reward", json!(frame.reward)),
            ("done", json!(frame.done)),
            ("scenario", json!(scenario)),
            ("turn", json!(turn)),
            ("default_text", json!(self.uses_default.then(plain))),
        ];
        for (name, value) in ours {
            variables.entry(name).or_insert(value);
        }
        match jinja.get_template(TEMPLATE).and_then(|it| it.render(minijinja::Value::from(Serde(&variables)))) {
            Ok(text) => Ok(text),
            // No model reads the last observation, which often lacks the others' fields.
            Err(_) if frame.done => Ok(plain()),
            Err(error) => {
                let fields = Vec::from_iter(frame.observation.keys().map(String::as_str)).join(", ");
                Err(format!("env.options.template: {error}; the observation's fields are: {fields}"))
            }
        }
    }

    fn plain(&self, frame: &Frame, previous: Option<&Frame>) -> String {
        let (mut fields, mut answers) = (frame.observation.clone(), Vec::new());
        // What a tool gives is what the model asked for.
        let result = fields.contains_key("tool_name").then(|| fields.shift_remove("result")).flatten();
        self.hide_answers(&mut fields, &mut answers);
        for (name, _) in answers {
            let advice = "looks like the answer, so the model is not shown it; env.options.show can list it";
            self.notices.warn(&name, format_args!("the observation's `{name}` {advice}"));
        }
        // It tells the model nothing, and would make copies of a task look different.
        if fields.get("seed").is_some_and(Value::is_u64)
            && fields.values().any(has_text)
            && !self.shown.contains(&"seed".into())
        {
            fields.shift_remove("seed");
        }
        let fields = &fields;
        if let Some(result) = result {
            let result = frame.tool_error().map_or_else(|| tool_result(&result), |(_, why)| format!("Error: {why}"));
            let rest = self.readable(fields, &["metadata", "tool_name", "result", "error"]);
            return format!("{result}\n{}", lines(&rest, false)).trim_end().into();
        }
        let mut shown = self.readable(fields, &["metadata"]);
        let mut is_alone = fields.keys().filter(|name| *name != "metadata").count() == 1;
        // Metadata is for people, unless the environment has nowhere else to put its prompt.
        if !shown.values().any(has_text)
            && let Some(Value::Object(metadata)) = fields.get("metadata")
            && !metadata.is_empty()
            && !frame.done
        {
            self.notices.warn(
                "metadata",
                "an observation has no text, so the model is shown its `metadata`; if that gives the answer away, \
                 choose what is shown with env.options.template",
            );
            is_alone = shown.is_empty() && metadata.len() == 1;
            for (name, value) in self.readable(metadata, &[]) {
                shown.entry(name).or_insert(value);
            }
        }
        match conversation(&shown, previous.map(|frame| &frame.observation)) {
            Some(said) => {
                shown.retain(|name, value| spoken(name, value).is_none());
                format!("{said}\n{}", lines(&shown, false)).trim().into()
            }
            None => lines(&shown, is_alone),
        }
    }

    /// Each field that has something in it that a model could read, apart from `hidden`.
    fn readable(&self, fields: &Fields, hidden: &[&str]) -> Fields {
        let is_empty = |value: &Value| value.is_null() || value == "" || *value == json!([]) || *value == json!({});
        let fits = |name: &str, value: &Value| {
            let text = text(value);
            let most = if text.contains(char::is_whitespace) { MOST_TEXT_BYTES } else { MOST_DATA_BYTES };
            let fits = text.len() <= most || spoken(name, value).is_some();
            if !fits {
                let advice = "is too large to read, so the model is not shown it; env.options.template can show it";
                self.notices.warn(name, format_args!("the observation's `{name}` ({} bytes) {advice}", text.len()));
            }
            fits
        };
        let shown = fields.iter().filter(|(name, value)| !hidden.contains(&name.as_str()) && !is_empty(value));
        shown.filter(|(name, value)| fits(name, value)).map(|(name, value)| (name.clone(), value.clone())).collect()
    }
}

/// Text comes first and bare, as does a string that `is_alone` in its observation.
fn lines(fields: &Fields, is_alone: bool) -> String {
    let is_bare =
        |(name, value): &(&String, &Value)| value.is_string() && (is_alone || TEXT_FIELDS.contains(&name.as_str()));
    let (bare, labelled): (Vec<_>, Vec<_>) = fields.iter().partition(is_bare);
    let labelled = labelled.into_iter().map(|(name, value)| format!("{name}: {}", text(value)));
    bare.into_iter().map(|(_, value)| text(value)).chain(labelled).collect::<Vec<_>>().join("\n")
}

/// What is new in an observation that has a list of messages. Such a one often repeats its prompt and its history.
fn conversation(fields: &Fields, previous: Option<&Fields>) -> Option<String> {
    let mut parts: Vec<_> =
        fields.iter().filter_map(|(name, value)| Some((value.is_array(), name, spoken(name, value)?))).collect();
    parts.sort_by_key(|(is_list, ..)| *is_list);
    let (_, _, latest) = parts.last().filter(|(is_list, ..)| *is_list)?;
    let mut news = Vec::new();
    for (index, (_, name, text)) in parts.iter().enumerate() {
        let before = previous.and_then(|fields| spoken(name, fields.get(*name)?));
        let known = before.iter().chain(parts.iter().take(index).map(|(.., text)| text));
        news.push(known.filter_map(|known| beyond(text, known)).min_by_key(|rest| rest.len()).unwrap_or(text));
    }
    news.retain(|text| !text.is_empty());
    // The same words twice over may be the answer to the same mistake twice over.
    Some(if news.is_empty() { latest.lines().last().unwrap_or_default().into() } else { news.join("\n") })
}

/// The lines that `text` adds to `known`, if it starts with that.
fn beyond<'a>(text: &'a str, known: &str) -> Option<&'a str> {
    let rest = text.strip_prefix(known.trim_end())?;
    (rest.trim().is_empty() || rest.trim_start_matches(' ').starts_with('\n')).then(|| rest.trim())
}

/// The words of a text field, or of a list of messages.
fn spoken(name: &str, value: &Value) -> Option<String> {
    match value {
        Value::String(text) if TEXT_FIELDS.contains(&name) => Some(text.clone()),
        // Records that have other things to say, such as files with their paths, are not messages.
        Value::Array(items) if !items.is_empty() && items.iter().all(is_message) => {
            Some(Vec::from_iter(items.iter().filter_map(|item| item["content"].as_str())).join("\n"))
        }
        _ => None,
    }
}

fn is_message(item: &Value) -> bool {
    let has_sender = |fields: &Fields| fields.keys().any(|name| name == "role" || name.starts_with("sender"));
    item["content"].is_string() && item.as_object().is_some_and(|fields| fields.len() == 1 || has_sender(fields))
}

fn has_text(value: &Value) -> bool {
    match value {
        Value::String(text) => !text.trim().is_empty(),
        Value::Array(items) => items.iter().any(has_text),
        Value::Object(fields) => fields.values().any(has_text),
        _ => false,
    }
}

fn tool_result(result: &Value) -> String {
    let parts: Vec<_> =
        result["content"].as_array().into_iter().flatten().filter_map(|it| it["text"].as_str()).collect();
    if parts.is_empty() { text(result.get("data").unwrap_or(result)) } else { parts.join("\n") }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(observation: Value) -> Frame {
        Frame::read(json!({ "observation": observation })).unwrap()
    }

    #[test]
    fn metadata_is_shown_only_for_want_of_text_and_images_never_are() {
        let (view, image) = (View::default(), "A".repeat(MOST_DATA_BYTES + 1));
        let show = |out| {
            view.plain(&frame(json!({ "out": out, "code": 0, "png": image, "metadata": { "task": "Add." } })), None)
        };
        assert_eq!((show("hi").as_str(), view.notices.topics()), ("out: hi\ncode: 0", vec!["png".to_owned()]));
        assert_eq!(show(""), "code: 0\ntask: Add.");
        assert_eq!(view.notices.topics(), ["metadata", "png"]);
    }

    #[test]
    fn messages_are_text_and_only_what_is_new_is_shown() {
        let said = |texts: &[&str]| {
            let messages = Vec::from_iter(texts.iter().map(|text| json!({ "sender_id": -1, "content": text })));
            frame(json!({ "messages": messages, "prompt": "Guess." }))
        };
        assert_eq!(View::default().plain(&said(&["Guess."]), None), "Guess.");
        for (before, now, shown) in [
            (&["Guess."][..], &["Guess.\nGX"][..], "GX"),
            (&["a", "b"], &["a", "b", "b"], "b"),
            (&["No"], &["No"], "No"),
            (&["No"], &["Not so"], "Not so"),
        ] {
            assert_eq!(View::default().plain(&said(now), Some(&said(before))), shown);
        }
    }
}
