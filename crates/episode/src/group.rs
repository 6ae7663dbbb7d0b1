//! Groups, and the rounds that they are played in.

use std::{fmt, ops::Add};

use serde::{Deserialize, Serialize};

use crate::{Episode, Task};

/// What a round is for. The two share no task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Split {
    /// A step.
    Train,
    /// An evaluation.
    Eval,
}

impl Split {
    /// The name that files and logs use.
    pub fn label(self) -> &'static str {
        if self == Self::Eval { "eval" } else { "train" }
    }
}

/// The groups of one step, or of the evaluation after it. Ordered by urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RoundId {
    /// From 1. The untrained policy is evaluated at 0.
    pub step: u64,
    /// Which of the two it is.
    pub purpose: Split,
}

impl fmt::Display for RoundId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.purpose == Split::Eval { "the evaluation of " } else { "" };
        write!(formatter, "{prefix}step {}", self.step)
    }
}

/// A group's name. Ordered by urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupId {
    /// The one that it is played for.
    pub round: RoundId,
    /// Its place in that round.
    pub slot: u32,
    /// How many groups held this slot before, and were dropped.
    pub draw: u32,
}

impl GroupId {
    /// Its urgency as one number, in the order of the ids themselves.
    pub fn rank(self) -> u64 {
        (2 * self.round.step + u64::from(self.round.purpose == Split::Eval)) << 24 | u64::from(self.slot.min(0xff_ffff))
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}.{}.{}", self.round.purpose.label(), self.round.step, self.slot, self.draw)
    }
}

/// How a group left the ledger.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It fills its slot.
    Complete,
    /// It had nothing to teach, and its slot was drawn again.
    Refilled,
    /// One of its episodes could not be played, or it could not be scored, for this reason.
    Failed(String),
}

/// A group that has left the ledger.
#[derive(Clone, Debug)]
pub struct Played {
    /// Its name.
    pub id: GroupId,
    /// What all its episodes played.
    pub task: Task,
    /// The version that sampled it.
    pub version: u64,
    /// In order. Empty if it failed.
    pub episodes: Vec<Episode>,
    /// Attempts at its episodes that failed.
    pub failures: u32,
    /// How it left.
    pub fate: Fate,
    /// What its scorers took, if the run has any.
    pub scoring: Option<Scoring>,
}

/// What scoring one group, or several at once, took. Attempts that failed count too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scoring {
    /// For the slowest group, with its waits.
    pub seconds: f64,
    /// Requests to the judge.
    pub judge_calls: u64,
    /// What the judge read, by its own count.
    pub judge_prompt_tokens: u64,
    /// What it wrote.
    pub judge_completion_tokens: u64,
}

impl Add for Scoring {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            seconds: self.seconds.max(other.seconds),
            judge_calls: self.judge_calls + other.judge_calls,
            judge_prompt_tokens: self.judge_prompt_tokens.saturating_add(other.judge_prompt_tokens),
            judge_completion_tokens: self.judge_completion_tokens.saturating_add(other.judge_completion_tokens),
        }
    }
}

/// Every group that a round drew, in an order that does not depend on who played them.
#[derive(Clone, Debug)]
pub struct Round {
    /// Its name.
    pub id: RoundId,
    /// By slot, and then by draw.
    pub groups: Vec<Played>,
}

impl Round {
    /// The groups that left in that way.
    pub fn with_fate(&self, fate: Fate) -> impl Iterator<Item = &Played> {
        self.groups.iter().filter(move |group| group.fate == fate)
    }

    /// How many groups could not be played.
    pub fn failed(&self) -> usize {
        self.failures().count()
    }

    /// Why each group that failed did.
    pub fn failures(&self) -> impl Iterator<Item = &str> {
        self.groups
            .iter()
            .filter_map(|group| if let Fate::Failed(reason) = &group.fate { Some(&**reason) } else { None })
    }

    /// Those of refilled groups too, since leaving them out would skew every mean.
    pub fn episodes(&self) -> impl Iterator<Item = &Episode> {
        self.groups.iter().flat_map(|group| &group.episodes)
    }
}
