//! Which replies a row's answer accepts.

use bigdecimal::{BigDecimal, Signed, Zero};
use troupe_environment::Fingerprint;
use troupe_input::InputError;
use troupe_proto::{Message, Reply};
use troupe_rows::{Value, quote, text::normalized};
use troupe_settings::RunFile;

use crate::{
    answers::{self, Answers, Written},
    number,
    options::{Matching, Options},
    pattern::Pattern,
};

/// A row's accepted answers, ready to compare.
#[derive(Clone, Debug)]
pub(crate) enum Answer {
    /// In lower case. A JSON number such as `18.0` is two: itself and `18`.
    Text(Vec<String>),
    Number(Vec<BigDecimal>),
    /// Each as it is written too.
    Math(Vec<(String, troupe_maths::Answer)>),
}

impl Answer {
    /// A reply for each.
    fn texts(&self) -> Vec<String> {
        match self {
            Self::Text(spellings) => spellings.clone(),
            Self::Number(numbers) => numbers.iter().map(BigDecimal::to_plain_string).collect(),
            Self::Math(values) => values.iter().map(|(text, _)| text.clone()).collect(),
        }
    }

    pub fn text(&self) -> String {
        self.texts().into_iter().next().unwrap_or_default()
    }

    pub fn add_to(&self, fingerprint: &mut Fingerprint) {
        let texts = self.texts();
        match self {
            Self::Number(_) => fingerprint.add(&texts.join(" ")),
            _ => texts.iter().fold(fingerprint.add(&texts.len().to_string()), |sum, text| sum.add(text)),
        };
    }
}

pub(crate) struct Scoring {
    reply_pattern: Option<Pattern>,
    answer_pattern: Option<Pattern>,
    matching: Matching,
    lists: Option<bool>,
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
        if options.matching != Matching::Numeric && !tolerance.is_zero() {
            return Err(run.error("env.options.tolerance", "has no effect without match = \"numeric\""));
        }
        Ok(Self {
            reply_pattern: pattern("env.options.reply_pattern", &options.reply_pattern)?,
            answer_pattern: pattern("env.options.answer_pattern", &options.answer_pattern)?,
            matching: options.matching,
            lists: options.answer_lists,
            tolerance,
        })
    }

    /// `answer_pattern` is left out, because the answers already show its effect.
    pub fn add_to(&self, fingerprint: &mut Fingerprint) {
        let matching = match self.matching {
            Matching::Text => "text",
            Matching::Numeric => "numeric",
            Matching::Math => "math",
        };
        let reply_pattern = self.reply_pattern.as_ref().map_or("", Pattern::as_str);
        fingerprint.add(matching).add(reply_pattern).add(&self.tolerance.to_plain_string());
    }

    pub fn is_math(&self) -> bool {
        self.matching == Matching::Math
    }

    /// A `\boxed{` that the start of the reply in `prompt` leaves open, without which the rest is no expression.
    pub fn lead<'a>(&self, prompt: &'a [Message]) -> &'a str {
        let begun =
            prompt.last().filter(|last| last.role == "assistant" && self.is_math() && self.reply_pattern.is_none());
        let boxed = begun.and_then(|begun| Some(&begun.content[begun.content.rfind(r"\boxed{")?..]));
        boxed.filter(|boxed| boxed.matches('{').count() > boxed.matches('}').count()).unwrap_or_default()
    }

    /// The answers in a row's cell. An error completes the sentence "the answer …", as in what follows.
    pub fn answers(&self, value: &Value) -> Result<Answers, String> {
        answers::read(value, self.lists, self.matching)
    }

    /// Reads a row's answers. With `unsure_of_marks`, a number such as `1,500` is refused, not guessed at.
    pub fn answer(&self, answers: &Answers, unsure_of_marks: bool) -> Result<Answer, String> {
        let texts = answers.written.iter().map(|written| self.narrow(&written.text));
        Ok(match self.matching {
            Matching::Text => {
                let mut spellings = Vec::new();
                for (Written { plain, .. }, text) in answers.written.iter().zip(texts) {
                    let plain = plain.as_ref().and_then(|plain| self.narrow(plain).ok());
                    spellings.extend(plain.into_iter().chain([text?]).map(|text| text.to_lowercase()));
                }
                spellings.dedup();
                Answer::Text(spellings)
            }
            Matching::Numeric => {
                Answer::Number(texts.map(|text| Self::number(&text?, unsure_of_marks)).collect::<Result<_, _>>()?)
            }
            Matching::Math => {
                let read = |(written, text): (&Written, Result<String, String>)| {
                    // In LaTeX, the `e` of a JSON number such as `1e-5` is a letter.
                    let text = written.plain.clone().filter(|_| self.answer_pattern.is_none()).map_or(text, Ok)?;
                    if unsure_of_marks && number::parse(&text.replace(',', ".")).is_some() && text.contains(',') {
                        Self::number(&text, unsure_of_marks)?;
                    }
                    let value =
                        troupe_maths::Answer::parse(&text).map_err(|cause| format!("cannot be earned: {cause}"))?;
                    Ok((text, value))
                };
                Answer::Math(answers.written.iter().zip(texts).map(read).collect::<Result<_, String>>()?)
            }
        })
    }

    fn number(text: &str, unsure_of_marks: bool) -> Result<BigDecimal, String> {
        match number::parse(text) {
            Some(_) if unsure_of_marks && number::depends_on_locale(text) => Err(format!(
                "{} is ambiguous in a table without commas between its cells, where one is often the decimal mark; \
                 write it as 1500 or 1.5 would be, or save the file with commas",
                quote(text)
            )),
            Some(number) => Ok(number),
            None if number::parse(&text.replace('.', "").replace(',', ".")).is_some() && text.contains(',') => {
                Err(format!("{} seems to have a decimal comma; write it with a decimal point", quote(text)))
            }
            None => {
                Err(format!("{} is not a number, which match = \"numeric\" needs; \"math\" reads more", quote(text)))
            }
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
            Answer::Number(numbers) => number::parse(given.trim())
                .is_some_and(|given| numbers.iter().any(|right| (&given - right).abs() <= self.tolerance)),
            Answer::Math(values) => values.iter().any(|(_, value)| value.accepts(given)),
        }))
    }

    /// The answers as their author wrote them.
    pub fn shown(&self, answers: &Answers) -> Vec<String> {
        answers.written.iter().filter_map(|written| self.narrow(&written.text).ok()).collect()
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

    /// Whether `answer`, read from `answers`, accepts a reply that repeats one of them.
    pub fn accepts_itself(&self, answer: &Answer, answers: &Answers) -> bool {
        let Some(pattern) = &self.reply_pattern else { return true };
        // Comparing values is too slow for a million rows, and is only in doubt if the pattern leaves something out.
        let is_whole = |reply: &str| self.is_math() && pattern.extract(reply) == Ok(Some(reply));
        let accepts = |reply: &String| is_whole(reply) || self.accepts(answer, reply) == Ok(true);
        answer.texts().iter().any(accepts) || self.shown(answers).iter().any(accepts)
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
