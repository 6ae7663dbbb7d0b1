//! Which replies a row's answer accepts.

use bigdecimal::{BigDecimal, Signed, Zero};
use troupe_environment::Fingerprint;
use troupe_input::InputError;
use troupe_proto::Reply;
use troupe_rows::{Value, json, quote, text::normalized};
use troupe_settings::RunFile;

use crate::{
    number,
    options::{Matching, Options},
    pattern::Pattern,
};

/// A row's answer, ready to compare.
#[derive(Clone, Debug)]
pub(crate) enum Answer {
    /// Any of these, in lower case. Only a JSON number such as `18.0` has two: itself and `18`.
    Text(Vec<String>),
    Number(BigDecimal),
}

impl Answer {
    pub fn text(&self) -> String {
        match self {
            Self::Text(spellings) => spellings.first().cloned().unwrap_or_default(),
            Self::Number(number) => number.to_plain_string(),
        }
    }

    pub fn add_to(&self, fingerprint: &mut Fingerprint) {
        match self {
            Self::Text(spellings) => {
                spellings.iter().fold(fingerprint.add(&spellings.len().to_string()), |sum, text| sum.add(text))
            }
            Self::Number(number) => fingerprint.add(&number.to_plain_string()),
        };
    }
}

pub(crate) struct Scoring {
    reply_pattern: Option<Pattern>,
    answer_pattern: Option<Pattern>,
    matching: Matching,
    tolerance: BigDecimal,
}

impl Scoring {
    pub fn new(run: &RunFile, options: &Options) -> Result<Self, InputError> {
        let pattern = |key: &str, source: &Option<String>| {
            let source = source.as_deref().filter(|source| !source.is_empty());
            source.map(Pattern::new).transpose().map_err(|problem| run.error(key, problem))
        };
        // Through its shortest text, so that 0.1 is exactly a tenth.
        let tolerance =
            number::parse(&options.tolerance.to_string()).filter(|tolerance| !tolerance.is_negative()).ok_or_else(
                || run.error("env.options.tolerance", format!("must be 0 or more, not {}", options.tolerance)),
            )?;
        if options.matching == Matching::Text && !tolerance.is_zero() {
            return Err(run.error("env.options.tolerance", "has no effect without match = \"numeric\""));
        }
        Ok(Self {
            reply_pattern: pattern("env.options.reply_pattern", &options.reply_pattern)?,
            answer_pattern: pattern("env.options.answer_pattern", &options.answer_pattern)?,
            matching: options.matching,
            tolerance,
        })
    }

    /// `answer_pattern` is left out, because the answers already show its effect.
    pub fn add_to(&self, fingerprint: &mut Fingerprint) {
        let matching = match self.matching {
            Matching::Text => "text",
            Matching::Numeric => "numeric",
        };
        let reply_pattern = self.reply_pattern.as_ref().map_or("", Pattern::as_str);
        fingerprint.add(matching).add(reply_pattern).add(&self.tolerance.to_plain_string());
    }

    /// Reads a row's answer. With `unsure_of_marks`, a number such as `1,500` is refused, not guessed at.
    /// An error completes the sentence "the answer …".
    pub fn answer(&self, value: &Value, unsure_of_marks: bool) -> Result<Answer, String> {
        let (written, plain) = spellings(value)?;
        let text = &self.narrow(&written)?;
        if self.matching == Matching::Text {
            let plain = plain.and_then(|plain| Some(self.narrow(&plain).ok()?.to_lowercase()));
            let mut spellings: Vec<String> = plain.into_iter().chain([text.to_lowercase()]).collect();
            spellings.dedup();
            return Ok(Answer::Text(spellings));
        }
        match number::parse(text) {
            Some(_) if unsure_of_marks && number::depends_on_locale(text) => Err(format!(
                "{} is ambiguous in a table without commas between its cells, where one is often the decimal mark; \
                 write it as 1500 or 1.5 would be, or save the file with commas",
                quote(text)
            )),
            Some(number) => Ok(Answer::Number(number)),
            None if number::parse(&text.replace('.', "").replace(',', ".")).is_some() && text.contains(',') => {
                Err(format!("{} seems to have a decimal comma; write it with a decimal point", quote(text)))
            }
            None => Err(format!("{} is not a number, which match = \"numeric\" needs", quote(text))),
        }
    }

    /// Whether this answer proves that its file's decimal mark is the point, as `2.5` and `1,000,000` do.
    pub fn shows_decimal_point(&self, value: &Value) -> bool {
        let Value::Untyped(written) = value else { return false };
        self.narrow(written).is_ok_and(|text| {
            let marked = text.trim_end_matches(['.', ',']).contains(['.', ',']);
            marked && number::parse(&text).is_some() && !number::depends_on_locale(&text)
        })
    }

    /// Whether `reply` gives `answer`. An error says that `reply_pattern` gave up on it, and so found no answer.
    pub fn score(&self, answer: &Answer, reply: &Reply) -> Result<bool, String> {
        match &self.reply_pattern {
            // Such a pattern checks the thought's form, and says for itself where the answer is.
            Some(pattern) if pattern.as_str().contains("think>") && !reply.whole.is_empty() => {
                let opening = if reply.whole.contains("<think>") { "" } else { "<think>" };
                Ok(!reply.text.is_empty() && self.accepts(answer, &format!("{opening}{}", reply.whole))?)
            }
            _ => self.accepts(answer, &reply.text),
        }
    }

    fn accepts(&self, answer: &Answer, reply: &str) -> Result<bool, String> {
        let reply = normalized(reply);
        let found = self.reply_pattern.as_ref().map_or(Ok(Some(&*reply)), |pattern| pattern.extract(&reply))?;
        Ok(found.is_some_and(|given| match answer {
            Answer::Text(spellings) => {
                let given = given.trim().to_lowercase();
                spellings.iter().any(|spelling| normalized(spelling) == normalized(&given))
            }
            Answer::Number(right) => {
                number::parse(given.trim()).is_some_and(|given| (given - right).abs() <= self.tolerance)
            }
        }))
    }

    /// The answer in `value` as its author wrote it.
    pub fn shown(&self, value: &Value) -> String {
        spellings(value).and_then(|(written, _)| self.narrow(&written)).unwrap_or_default()
    }

    /// Whether `reply_pattern` would pick anything out of a reply that is just `answer`.
    pub fn finds_something_in(&self, answer: &Answer) -> bool {
        let text = answer.text();
        let finds =
            |text: &str| self.reply_pattern.as_ref().is_none_or(|pattern| matches!(pattern.extract(text), Ok(Some(_))));
        finds(&text) || finds(&text.to_uppercase())
    }

    /// Whether a reply needs nothing around its answer.
    pub fn has_bare_pattern(&self) -> bool {
        self.reply_pattern.as_ref().is_some_and(|pattern| pattern.is_bare)
    }

    /// Whether `answer`, read from `value`, accepts a reply that repeats it.
    pub fn accepts_itself(&self, answer: &Answer, value: &Value) -> bool {
        let accepts = |reply: &str| self.accepts(answer, reply) == Ok(true);
        let as_read = match answer {
            Answer::Text(spellings) => spellings.iter().any(|text| accepts(text)),
            Answer::Number(number) => accepts(&number.to_plain_string()),
        };
        as_read || spellings(value).is_ok_and(|(written, _)| self.narrow(&written).is_ok_and(|text| accepts(&text)))
    }

    /// The part of `written` that a reply must give.
    fn narrow(&self, written: &str) -> Result<String, String> {
        if written.trim().is_empty() {
            return Err("is empty".into());
        }
        let Some(pattern) = &self.answer_pattern else { return Ok(written.trim().into()) };
        match pattern
            .extract(&normalized(written))
            .map_err(|error| format!("is too much for answer_pattern: {error}"))?
        {
            None => Err(format!("does not match answer_pattern: {}", quote(written))),
            Some(part) if part.trim().is_empty() => Err(format!("is empty after answer_pattern: {}", quote(written))),
            Some(part) => Ok(part.trim().into()),
        }
    }
}

/// A value as text. A JSON number also gets its plain form, since `18.0` is often a program's way to write 18.
fn spellings(value: &Value) -> Result<(String, Option<String>), String> {
    let raw = match value {
        Value::Untyped(text) => return Ok((text.to_string(), None)),
        Value::Json(raw) => raw,
    };
    match raw.as_bytes().first() {
        Some(b'"') => match serde_json::from_str::<String>(raw) {
            Ok(text) => Ok((text, None)),
            Err(error) => Err(format!("is not valid JSON: {}", json::cause(&error))),
        },
        Some(b'{' | b'[' | b'n') => Err(format!("is {}, but must be text, a number or a boolean", json::kind(raw))),
        _ => Ok(((*raw).into(), number::parse(raw).map(|number| number.to_plain_string()))),
    }
}
