//! Lists and objects that are written as text: in JSON, or as pandas and numpy print them to a table.

use serde_json::value::RawValue;

const MAX_DEPTH: usize = 64;

/// `text` as JSON, if it spells a list or an object, such as `["a"]`, `['a', 'b']`, `['a' 'b']` or `{'a': None}`.
pub fn to_json(text: &str) -> Option<String> {
    let text = text.trim();
    if !text.starts_with(['[', '{']) && !text.starts_with("array([") {
        return None;
    }
    if serde_json::from_str::<&RawValue>(text).is_ok() {
        return Some(text.into());
    }
    let mut printed = Printed { rest: text, json: String::with_capacity(text.len()) };
    printed.value(0)?;
    printed.rest.is_empty().then_some(printed.json)
}

/// What Python printed, and the JSON of as much as has been read.
struct Printed<'a> {
    rest: &'a str,
    json: String,
}

impl Printed<'_> {
    fn take(&mut self, mark: char) -> bool {
        self.rest.trim_start().strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        self.rest = self.rest.trim_start();
        match self.rest.chars().next().filter(|_| depth < MAX_DEPTH)? {
            '[' => self.items(['[', ']'], depth),
            '{' => self.items(['{', '}'], depth),
            '\'' | '"' => self.text(),
            _ => self.word(depth),
        }
    }

    fn items(&mut self, [open, close]: [char; 2], depth: usize) -> Option<()> {
        self.take(open);
        self.json.push(open);
        let mut is_closed = self.take(close);
        while !is_closed {
            if open == '{' {
                self.text()?;
                self.take(':').then(|| self.json.push(':'))?;
            }
            self.value(depth + 1)?;
            // numpy puts only space between items.
            let is_parted = self.take(',') || open == '[' && self.rest.starts_with(char::is_whitespace);
            is_closed = self.take(close);
            if !is_closed {
                is_parted.then(|| self.json.push(','))?;
            }
        }
        self.json.push(close);
        Some(())
    }

    fn text(&mut self) -> Option<()> {
        let (mut chars, mut text) = (self.rest.trim_start().chars(), String::new());
        let quote = chars.next().filter(|first| matches!(first, '\'' | '"'))?;
        let code = |chars: &mut std::str::Chars, digits| {
            char::from_u32(u32::from_str_radix(&String::from_iter(chars.take(digits)), 16).ok()?)
        };
        loop {
            let character = match chars.next()? {
                last if last == quote => break,
                '\\' => match chars.next()? {
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    'x' => code(&mut chars, 2)?,
                    'u' => code(&mut chars, 4)?,
                    'U' => code(&mut chars, 8)?,
                    plain @ ('\\' | '\'' | '"') => plain,
                    other => {
                        text.push('\\');
                        other
                    }
                },
                plain => plain,
            };
            text.push(character);
        }
        self.rest = chars.as_str();
        self.json += &serde_json::to_string(&text).ok()?;
        Some(())
    }

    /// A constant, a number, or one of numpy's wrappings, such as `np.int64(1)` and `array([1], dtype=object)`.
    fn word(&mut self, depth: usize) -> Option<()> {
        let end = self.rest.find(|c: char| !c.is_ascii_alphanumeric() && !"._+-".contains(c))?;
        let word;
        (word, self.rest) = self.rest.split_at(end);
        if (word == "array" || word.starts_with("np.")) && self.take('(') {
            self.value(depth + 1)?;
            if self.take(',') {
                self.rest = self.rest.trim_start().strip_prefix("dtype=")?.trim_start_matches(|c| c != ')');
            }
            return self.take(')').then_some(());
        }
        match word {
            "None" | "nan" => self.json += "null",
            "True" | "np.True_" => self.json += "true",
            "False" | "np.False_" => self.json += "false",
            _ => {
                // numpy leaves out the zero of `1.0`.
                let number = word.replace(".e", ".0e") + if word.ends_with('.') { "0" } else { "" };
                serde_json::from_str::<f64>(&number).ok()?;
                self.json += &number;
            }
        }
        Some(())
    }
}
