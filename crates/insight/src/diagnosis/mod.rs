//! Why a run is not learning. Each cause is named once, with what to change. `docs/guides/diagnose.md` lists them.

mod history;
mod rules;
mod signs;
mod symptoms;
#[cfg(test)]
mod tests;

use std::{fmt, path::Path};

use serde::{Deserialize, Serialize};
use tracing::warn;
use troupe_run::{Counts, files::write_atomically};

use self::history::History;
pub use self::{rules::Context, symptoms::Symptoms};
use crate::comparison::{Estimate, Verdict};

const FORMAT: u32 = 1;

/// The names are stored, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Cause {
    MissingRewards,
    EndlessEpisodes,
    DifferentStarts,
    DifferentAnswers,
    FailingActions,
    CutOffReplies,
    MalformedReplies,
    UniformGroups,
    EntropyCollapse,
    SamplerDrift,
    StarvedByEnvironment,
    StarvedByActors,
    NoBetterThanRandom,
    DroppedGroups,
    LeftOutTasks,
    TrainedOnTasks,
    NoToolCalls,
    StarvedByScorers,
}

/// A cause that has shown.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Diagnosis {
    /// Which.
    pub cause: Cause,
    /// The step after which it was found.
    pub step: u64,
    /// What was seen.
    pub problem: String,
    /// What to change.
    pub advice: String,
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "at step {}, {}. {}", self.step, self.problem, self.advice)
    }
}

/// What has been found so far, and the evidence for what may yet be. It is saved with the run, so every number
/// in it is finite.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Diagnoses {
    found: Vec<Diagnosis>,
    history: History,
}

impl Diagnoses {
    /// In the order that they showed.
    pub fn found(&self) -> &[Diagnosis] {
        &self.found
    }

    /// Takes in a step, and logs each cause that shows for the first time. Says whether there was one.
    pub fn observe(&mut self, step: u64, symptoms: Symptoms, context: &Context) -> bool {
        self.history.push(symptoms);
        self.add(rules::apply(&self.history, step, context))
    }

    /// Likewise for an evaluation, with the reason why its first task that failed did.
    pub fn observe_evaluation(&mut self, step: u64, counts: Option<Counts>, failure: Option<&str>) -> bool {
        counts.is_some_and(|counts| self.add(rules::evaluation(step, &counts, failure)))
    }

    /// What a summary should say that is no problem.
    pub fn remark(&self) -> Option<String> {
        let remark = "The reward has risen to about the best that any episode earned, so more steps on these tasks \
                      would teach little.";
        rules::is_learned(&self.history).then(|| remark.into())
    }

    /// Forgets the last verdict, for a run that is trained further.
    pub fn withdraw_verdict(&mut self) {
        self.found.retain(|diagnosis| diagnosis.cause != Cause::NoBetterThanRandom);
    }

    /// Takes in the trained policy's lift over the random one.
    pub fn judge(&mut self, step: u64, (lift, verdict): (Estimate, Verdict), context: &Context) {
        if matches!(verdict, Verdict::Worse | Verdict::Unclear) {
            self.add(rules::against_random(&self.history, step, lift, context));
        }
    }

    /// Replaces the file in the run directory `folder`.
    pub fn write(&self, folder: &Path) -> anyhow::Result<()> {
        let stored = serde_json::json!({"format": FORMAT, "diagnoses": self.found});
        write_atomically(&folder.join(troupe_run::layout::DIAGNOSES), &serde_json::to_vec_pretty(&stored)?)
    }

    /// Says whether any of them is new.
    fn add(&mut self, mut diagnoses: Vec<Diagnosis>) -> bool {
        diagnoses.retain(|diagnosis| self.found.iter().all(|known| known.cause != diagnosis.cause));
        diagnoses.iter().for_each(|diagnosis| warn!("{diagnosis}"));
        self.found.extend_from_slice(&diagnoses);
        !diagnoses.is_empty()
    }
}
