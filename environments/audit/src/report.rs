//! Findings, and how they are shown.

use std::fmt::{self, Display};

use troupe_proto::Observation;

/// The most characters that are quoted from a reply or an observation.
const QUOTED: usize = 80;

/// In the order that they are shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Reach,
    Capacity,
    Latency,
    Episodes,
    Errors,
    Seeds,
    Judge,
    Rewards,
    Policies,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Ok,
    /// The run can learn, but worse, or the check cannot tell.
    Warning,
    /// The run would fail, learn nothing or learn the wrong thing.
    Fault,
}

struct Finding {
    level: Level,
    topic: Topic,
    seen: String,
    advice: String,
}

/// What the audit found, ordered by topic.
#[derive(Default)]
pub struct Report(Vec<Finding>);

impl Report {
    pub(crate) fn add(&mut self, level: Level, topic: Topic, seen: impl Into<String>, advice: impl Into<String>) {
        self.0.push(Finding { level, topic, seen: seen.into(), advice: advice.into() });
        self.0.sort_by_key(|finding| finding.topic);
    }

    pub(crate) fn ok(&mut self, topic: Topic, seen: impl Into<String>) {
        self.add(Level::Ok, topic, seen, "");
    }

    pub(crate) fn warn(&mut self, topic: Topic, seen: impl Into<String>, advice: impl Into<String>) {
        self.add(Level::Warning, topic, seen, advice);
    }

    pub(crate) fn fault(&mut self, topic: Topic, seen: impl Into<String>, advice: impl Into<String>) {
        self.add(Level::Fault, topic, seen, advice);
    }

    /// Whether there is no fault.
    pub fn is_sound(&self) -> bool {
        self.count(Level::Fault) == 0
    }

    fn count(&self, level: Level) -> usize {
        self.0.iter().filter(|finding| finding.level == level).count()
    }
}

impl Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { level, topic, seen, advice } in &self.0 {
            let level = match level {
                Level::Ok => "ok",
                Level::Warning => "warning",
                Level::Fault => "FAULT",
            };
            // A server's words may hold a traceback, which keeps its lines, but nothing that drives a terminal.
            let seen = seen.replace(|c: char| c.is_control() && c != '\n', " ").replace('\n', &format!("\n{:18}", ""));
            writeln!(formatter, "{level:<8}{:<10}{seen}", format!("{topic:?}").to_lowercase())?;
            if !advice.is_empty() {
                writeln!(formatter, "{:18}{advice}", "")?;
            }
        }
        write!(formatter, "\nFaults: {}. Warnings: {}.", self.count(Level::Fault), self.count(Level::Warning))
    }
}

/// The start of `text`, escaped and in backticks.
pub fn quote(text: &str) -> String {
    quote_up_to(QUOTED, text)
}

/// An answer's messages, at a length that leaves room for an error's cause.
pub fn quote_answer(answer: &Observation) -> String {
    let messages: Vec<_> = answer.messages.iter().map(|message| message.content.as_str()).collect();
    quote_up_to(4 * QUOTED, &messages.join(" "))
}

fn quote_up_to(length: usize, text: &str) -> String {
    let start: String = text.chars().take(length).collect();
    let more = if start.len() < text.len() { "…" } else { "" };
    format!("`{}{more}`", start.replace('\n', "\\n"))
}

/// Both texts, from a little before they part.
pub fn contrast(a: &str, b: &str) -> String {
    let shared = a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count();
    let rest = |text: &str| quote(&text.chars().skip(shared.saturating_sub(QUOTED / 3)).collect::<String>());
    format!("{} and then {}", rest(a), rest(b))
}
