//! The `tojson` filter as Python's `json.dumps`. MiniJinja's own escapes HTML, which changes the tokens.

use minijinja::{Error, ErrorKind, Value, value::Kwargs};
use serde_json::Value as Json;

/// Wider indentation is a mistake, and would only exhaust memory.
const MAX_INDENT: usize = 64;

pub fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let invalid = |problem: String| Error::new(ErrorKind::InvalidOperation, format!("tojson: {problem}"));
    let indent = options.get::<Option<usize>>("indent")?;
    if indent.is_some_and(|indent| indent > MAX_INDENT) {
        return Err(invalid(format!("indent must be at most {MAX_INDENT}")));
    }
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| invalid("separators must be a pair".into()))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let mut json = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")?.unwrap_or(false) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    let text = Layout { indent, comma, colon }.write(&json, 0);
    Ok(if ensure_ascii { to_ascii(&text) } else { text })
}

/// `json` as templates write it, and as reply forms do.
pub fn spaced(json: &Json) -> String {
    Layout { indent: None, comma: ", ".into(), colon: ": ".into() }.write(json, 0)
}

struct Layout {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl Layout {
    fn write(&self, json: &Json, depth: usize) -> String {
        let inner = |value| self.write(value, depth + 1);
        let (open, items, close): (_, Vec<_>, _) = match json {
            Json::Array(values) if !values.is_empty() => ('[', values.iter().map(inner).collect(), ']'),
            Json::Object(entries) if !entries.is_empty() => {
                let entry =
                    |(key, value): (&String, _)| format!("{}{}{}", Json::from(&**key), self.colon, inner(value));
                ('{', entries.iter().map(entry).collect(), '}')
            }
            Json::Number(number) if number.is_f64() => return number.as_f64().map(float).unwrap_or_default(),
            _ => return json.to_string(),
        };
        let line = |depth| self.indent.map(|width| format!("\n{}", " ".repeat(width * depth))).unwrap_or_default();
        let items = items.join(&format!("{}{}", self.comma, line(depth + 1)));
        format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
    }
}

/// Python turns to an exponent where Rust does, but gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

fn to_ascii(text: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    text.encode_utf16().map(escape).collect()
}
