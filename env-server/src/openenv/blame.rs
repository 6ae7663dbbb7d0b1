//! What the text of an exception says about whose fault it is.

use std::sync::LazyLock;

use fancy_regex::Regex;
use serde_json::Value;
use troupe_input::InputError;
use troupe_settings::RunFile;

use super::{
    notices::Notices,
    options::Options,
    wire::{self, Fault, Frame},
};

/// The server sends only an exception's text, and that of a time-out or a lack of memory is often empty.
const INFRASTRUCTURE: &str = concat!(
    r"(?i)^\s*$|connection|connect ?error|(not|to|n't) connect|disconnected|unreachable|broken pipe|reset by peer",
    r"|socket|network|name resolution|getaddrinfo|service not known|\b(dns|ssl|tls)\b|timed[ -]?out|time[ -]?out",
    r"|deadline|(code|status|http|error|answered)\W{0,4}(5\d\d|40[1238]|429)\b|^\W*(5\d\d|429)\b|server error",
    r"|bad gateway|unavailable|temporar|try again later|retries|overloaded|rate[ _-]?limit|too many (requests|open)",
    r"|throttl|quota|exhausted|api[ _-]?key|unauthori[sz]ed|credential|out of (memory|disk|space)|memoryerror|\boom",
    r"|allocate|no space left|disk (is )?full|input/output error|i/o error|read-only file|database is (down|locked)",
    r"|\b(cuda|docker)\b|start new thread|no module named",
);

const LOOKS_LIKE_OURS: &str = "that looks like a failure of infrastructure";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// With the reason.
    Ours(&'static str),
    /// The options say that it is the model's.
    Models,
    /// The text does not tell.
    Open,
}

/// What came of a step, if it was a call of an MCP tool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Call {
    Fine,
    /// The tool never ran, because of its name or its arguments.
    Wrong,
    /// The tool raised, which the model can read and go on from.
    Raised,
}

/// A tool's error that is not known to be the model's.
pub(super) struct Doubt {
    pub said: String,
    pub why: &'static str,
    /// It would be, if it repeated while the tool worked for other arguments.
    pub is_open: bool,
}

pub(super) struct Blame {
    ours: Vec<Regex>,
    models: Vec<Regex>,
    score_exceptions: bool,
    /// Apart, so that the model's many mistakes cannot crowd out a server's failure.
    scored: Notices,
    unscored: Notices,
}

impl Blame {
    pub fn new(run: &RunFile, options: &Options) -> Result<Self, InputError> {
        let compile = |key: &str, patterns: &[String]| -> Result<Vec<Regex>, InputError> {
            let compile = |it: &String| Regex::new(it).map_err(|error| run.error(key, format!("`{it}`: {error}")));
            patterns.iter().map(compile).collect()
        };
        Ok(Self {
            ours: compile("env.options.server_errors", &options.server_errors)?,
            models: compile("env.options.model_errors", &options.model_errors)?,
            score_exceptions: options.score_exceptions,
            scored: Notices::default(),
            unscored: Notices::default(),
        })
    }

    /// The verdict on a `fault` that `action` met.
    pub fn judge_fault(&self, fault: &Fault, action: &Value) -> Verdict {
        match (fault, self.judge(&without_echo(fault, action))) {
            // These are in our own words, which always look like infrastructure.
            (Fault::Lost(_) | Fault::Unanswered(_), Verdict::Ours(LOOKS_LIKE_OURS)) => Verdict::Open,
            (_, verdict) => verdict,
        }
    }

    fn judge(&self, text: &str) -> Verdict {
        static BUILT_IN: LazyLock<Option<regex::Regex>> = LazyLock::new(|| regex::Regex::new(INFRASTRUCTURE).ok());
        // A pattern that gives up leaves a doubt, and a doubt is never the model's.
        let may_match = |pattern: &Regex| pattern.is_match(text).unwrap_or(true);
        if !self.score_exceptions {
            Verdict::Ours("env.options.score_exceptions is off")
        } else if self.ours.iter().any(may_match) {
            Verdict::Ours("it matches env.options.server_errors")
        } else if self.models.iter().any(|pattern| pattern.is_match(text).unwrap_or(false)) {
            Verdict::Models
        } else if BUILT_IN.as_ref().is_none_or(|pattern| pattern.is_match(text)) {
            Verdict::Ours(LOOKS_LIKE_OURS)
        } else {
            Verdict::Open
        }
    }

    /// What came of the call that `frame` answers.
    pub fn call(&self, frame: &Frame) -> Result<Call, Doubt> {
        let Some((kind, message)) = frame.tool_error() else { return Ok(Call::Fine) };
        // The library guesses the kind from words in the message, so FastMCP's own wording counts for more.
        let raised = message.strip_prefix("Error calling tool '").and_then(|it| it.split_once("':")).map(|it| it.1);
        let is_misfit =
            message.lines().next().is_some_and(|it| it.contains("validation error") && it.contains("call["));
        // With no words to guess from, the kind is the environment's own.
        let is_declared = kind == "invalid_args" && message.is_empty();
        if raised.is_none() && (is_misfit || is_declared || message.starts_with("Unknown tool")) {
            return Ok(Call::Wrong);
        }
        let (tool, said) = (frame.observation["tool_name"].as_str().unwrap_or_default(), wire::shorten(message));
        let (why, is_open) = match self.judge(raised.map_or(message, str::trim_start)) {
            Verdict::Ours(why) => (why, why == LOOKS_LIKE_OURS),
            Verdict::Open if matches!(kind, "timeout" | "transport_error") => ("the tool did not answer", true),
            Verdict::Open if kind == "invalid_args" && raised.is_none() => return Ok(Call::Wrong),
            Verdict::Open | Verdict::Models => {
                self.scored.warn(
                    tool,
                    format_args!(
                        "the tool `{tool}` raised ({said}); the model reads that and plays on, and the metric \
                         `errors` counts it. If the server is at fault, add the text to env.options.server_errors"
                    ),
                );
                return Ok(Call::Raised);
            }
        };
        Err(Doubt { said, why, is_open })
    }

    /// Notes an exception that is charged to the model.
    pub fn charge(&self, said: &str) {
        self.scored.warn(
            &gist(said),
            format_args!(
                "an action made the OpenEnv environment raise ({said}); that is scored as the model's fault, and the \
                 metric `errors` counts it. If the server is at fault, add the text to env.options.server_errors"
            ),
        );
    }

    /// Notes an exception that fails the attempt, and words the failure.
    pub fn excuse(&self, said: &str, why: &str) -> String {
        let failure = format!("a step failed ({said}), and {why}");
        self.unscored.warn(
            &gist(said),
            format_args!(
                "{failure}, so the attempt is not scored. If the model is at fault, add the text to \
                 env.options.model_errors"
            ),
        );
        failure
    }
}

/// A fault's whole text, less the model's own words where it quotes them, since those say nothing of the server.
fn without_echo(fault: &Fault, action: &Value) -> String {
    let Fault::Raised(whole) = fault else { return fault.to_string() };
    let words = action.as_object().into_iter().flatten().filter_map(|(_, value)| Some(value.as_str()?.trim()));
    let words = words.filter(|words| words.len() > 2);
    words.fold(whole.clone(), |text, words| {
        let text = text.replace(&format!("'{words}'"), "'…'").replace(&format!("\"{words}\""), "\"…\"");
        text.strip_suffix(words).filter(|rest| rest.ends_with(": ")).map_or(text.clone(), str::to_owned)
    })
}

/// An error without the ids and figures that differ each time.
fn gist(text: &str) -> String {
    Vec::from_iter(text.split_whitespace().filter(|word| !word.contains(|c: char| c.is_ascii_digit()))).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blame() -> Blame {
        let (scored, unscored) = Default::default();
        Blame { ours: Vec::new(), models: Vec::new(), score_exceptions: true, scored, unscored }
    }

    #[test]
    fn infrastructure_is_told_from_bad_play() {
        for text in ["", "Error code: 503", "Read timed out.", "CUDA out of memory", "RateLimitError", "No space left"]
        {
            assert!(matches!(blame().judge(text), Verdict::Ours(_)), "{text}");
        }
        for text in ["illegal action 503", "'answer'", "no such room"] {
            assert_eq!(blame().judge(text), Verdict::Open, "{text}");
        }
        for text in ["unknown word 'network'", "not in the list: network"] {
            let guess = serde_json::json!({ "guess": "network" });
            assert_eq!(blame().judge_fault(&Fault::Raised(text.into()), &guess), Verdict::Open, "{text}");
        }
    }

    #[test]
    fn each_error_is_warned_of_once_and_only_so_many_are() {
        let blame = blame();
        (0..100).for_each(|id| blame.charge(&format!("bad move req_{id}")));
        assert_eq!(blame.scored.topics(), ["bad move"]);
        (1..100).for_each(|length| blame.charge(&"a".repeat(length)));
        assert_eq!(blame.scored.topics().len(), 32);
    }
}
