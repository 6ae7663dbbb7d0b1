//! The accepted answers in a row's cell: one, or a list of them.

use serde_json::value::RawValue;
use troupe_rows::{Value, json, literal};

use crate::{number, options::Matching};

/// There is at least one.
pub(crate) struct Answers {
    pub written: Vec<Written>,
    /// How text that looks like a list was read, if nothing said how to.
    pub guess: Option<Guess>,
}

pub(crate) struct Written {
    pub text: String,
    /// That of a JSON number, since `18.0` is often a program's way to write 18.
    pub plain: Option<String>,
}

#[derive(Clone, Copy)]
pub(crate) enum Guess {
    List,
    Text,
}

/// `lists` is the option `answer_lists`. An error completes the sentence "the answer …".
pub(crate) fn read(value: &Value, lists: Option<bool>, matching: Matching) -> Result<Answers, String> {
    let one = match value {
        Value::Json(raw) if raw.starts_with('[') && lists != Some(false) => return list(raw, None),
        Value::Json(raw) if raw.starts_with('[') => Written { text: (*raw).into(), plain: None },
        Value::Json(raw) => scalar(raw)?,
        Value::Untyped(text) => Written { text: text.to_string(), plain: None },
    };
    // Python prints a tuple or a set of texts as it does a list, but for the brackets.
    let is_tuple = |[open, close]: &[&str; 2]| one.text.starts_with(open) && one.text.ends_with(close);
    let relisted =
        [["('", ")"], ["{'", "}"]].iter().any(is_tuple).then(|| format!("[{}]", &one.text[1..one.text.len() - 1]));
    let spelt = literal::to_json(relisted.as_ref().unwrap_or(&one.text)).filter(|spelt| spelt.starts_with('['));
    let guess = match (spelt, lists) {
        (None, _) | (_, Some(false)) => None,
        (Some(spelt), Some(true)) => return list(&spelt, None),
        (Some(spelt), None) => {
            // Only a table has to write a list as text. There `[1, 2]` may be an interval, unless it must be a number.
            let is_list = matches!(value, Value::Untyped(_)) && (spelt.contains('"') || matching == Matching::Numeric);
            match list(&spelt, Some(Guess::List)) {
                Ok(answers) if is_list => return Ok(answers),
                Err(_) if spelt != "[]" => None,
                _ => Some(Guess::Text),
            }
        }
    };
    Ok(Answers { written: vec![one], guess })
}

fn list(raw: &str, guess: Option<Guess>) -> Result<Answers, String> {
    let items: Vec<&RawValue> = serde_json::from_str(raw).map_err(|error| unreadable(&error))?;
    let read = |item: &RawValue| scalar(item.get()).map_err(|cause| format!("has an item that {cause}"));
    let mut written: Vec<_> = items.into_iter().map(read).collect::<Result<_, _>>()?;
    written.retain(|item| !item.text.trim().is_empty());
    if written.is_empty() { Err("is an empty list".into()) } else { Ok(Answers { written, guess }) }
}

fn scalar(raw: &str) -> Result<Written, String> {
    match raw.as_bytes().first() {
        Some(b'"') => Ok(Written { text: json::text(raw).map_err(|error| unreadable(&error))?.into(), plain: None }),
        Some(b'{') => Err("is an object; name one of its fields, as in answer_field = \"FIELD.INNER\"".into()),
        Some(b'[' | b'n') => Err(format!("is {}, but must be text, a number or a boolean", json::kind(raw))),
        _ => Ok(Written { text: raw.into(), plain: number::parse(raw).map(|number| number.to_plain_string()) }),
    }
}

fn unreadable(error: &serde_json::Error) -> String {
    format!("is not valid JSON: {}", json::cause(error))
}
