//! The vocabulary as types: tasks, episodes, groups and token sequences, and the arithmetic of their rewards.
//!
//! It must not know the protocol, whose messages become these types once the fleet has checked them, or any model.

mod fingerprint;
mod group;
pub mod reward;
pub mod seed;
mod sequence;
pub mod stats;
mod stored;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::{
    fingerprint::Fingerprint,
    group::{Fate, GroupId, Played, Round, RoundId, Scoring, Split},
    sequence::{Draw, Sequence, Support},
    stored::{Stored, StoredTurn},
};

/// With its round's split, it fixes everything that the environment does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    /// The family that it is of.
    pub scenario: String,
    /// Its place in that family.
    pub seed: u64,
}

/// One play of a task.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Episode {
    /// The messages that the environment opened with.
    pub prompt: Vec<Message>,
    /// Never empty.
    pub turns: Vec<Turn>,
    /// What a language model read and wrote. There is a new one each time that the history is cut or branches.
    pub sequences: Vec<Sequence>,
    /// Why there are no more turns.
    pub stop_reason: StopReason,
    /// The last value of each of the environment's metrics.
    pub metrics: BTreeMap<String, f64>,
    /// The tokens before the first reply.
    pub prompt_tokens: usize,
    /// Tokens that the actor ran through the model for it, rather than found in its cache.
    pub computed_tokens: usize,
    /// Where its time went.
    pub timing: Option<Timing>,
    /// Equal for tasks that are copies. Empty if the environment does not say.
    pub task_key: String,
    /// The right answer, for reports. It may be empty.
    pub expected: String,
    /// The model was offered tools.
    pub has_tools: bool,
    /// The player gave up.
    pub abandoned: bool,
    /// Why a scorer gave a reward, by its name.
    pub reasons: BTreeMap<String, String>,
}

impl Episode {
    /// How many tokens the model wrote, over all turns.
    pub fn completion_tokens(&self) -> usize {
        self.turns.iter().map(|turn| turn.tokens).sum()
    }

    /// How many of those it chose, rather than had forced on it.
    pub fn sampled_tokens(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.draws.len()).sum()
    }

    /// How many of the tokens that it wrote a reply form limited.
    pub fn formed_tokens(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.formed.len()).sum()
    }

    /// Whether a limit on tokens ended the last reply or the episode.
    pub fn is_cut_off(&self) -> bool {
        matches!(self.stop_reason, StopReason::TokenLimit | StopReason::ContextLimit | StopReason::ObservationLimit)
    }
}

/// One reply, and the environment's answer to it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    /// What the player said.
    pub reply: Reply,
    /// How many tokens a language model wrote it in.
    pub tokens: usize,
    /// How many it read first, if it answered an agent's call.
    pub prompt_tokens: Option<usize>,
    /// If a tabular policy played: the reply's place among the choices, and its log-probability.
    pub choice: Option<(usize, f32)>,
    /// What it was told next.
    pub observation: Vec<Message>,
    /// By name. One that is absent is missing, which is not zero.
    pub rewards: BTreeMap<String, f64>,
    /// The environment could not parse the reply.
    pub malformed: bool,
}

/// What the environment said.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// Such as `user` or `tool`.
    pub role: String,
    /// The text.
    pub content: String,
    /// Any others, such as `tool_calls`, as transformers spells them.
    #[serde(flatten)]
    pub fields: serde_json::Map<String, serde_json::Value>,
}

impl Message {
    /// One whose other `fields` are a JSON object, or are none if they are not.
    pub fn new(role: String, content: String, fields: &str) -> Self {
        Self { role, content, fields: serde_json::from_str(fields).unwrap_or_default() }
    }

    /// The other fields as a JSON object, or nothing if there are none.
    pub fn written_fields(&self) -> String {
        if self.fields.is_empty() { String::new() } else { serde_json::Value::from(self.fields.clone()).to_string() }
    }
}

/// What the player said.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    /// All of it, with any thought.
    pub written: String,
    /// What follows its thought, if it has one.
    pub answer: Option<String>,
    /// The token limit ended it.
    pub cut_off: bool,
    /// Those in its answer.
    pub tool_calls: Vec<ToolCall>,
    /// Why a call could not be read. Otherwise empty.
    pub tool_call_error: String,
}

/// A call of one of the episode's tools.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    /// The tool's.
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// Why an episode ended: the environment said so, or it met one of the run's limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum StopReason {
    #[default]
    Done,
    TokenLimit,
    TurnLimit,
    ContextLimit,
    ObservationLimit,
}

impl StopReason {
    /// The name that metrics and transcripts use.
    pub fn label(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::TokenLimit => "token_limit",
            Self::TurnLimit => "turn_limit",
            Self::ContextLimit => "context_limit",
            Self::ObservationLimit => "observation_limit",
        }
    }
}

/// Where an episode's time went, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timing {
    /// Waiting for the policy's replies.
    pub model: f64,
    /// Waiting for the environment's first observation, in its queue too.
    pub start: f64,
    /// Waiting for its later ones.
    pub steps: f64,
    /// What its replies would take however many actors there were.
    pub passes: f64,
    /// What its tokens added to the engine's passes, which more actors would share.
    pub tokens: f64,
}
