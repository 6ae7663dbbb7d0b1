//! `ledger.jsonl`: what became of each group.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use troupe_episode::{Fate, Round, Split, Task, reward};
use troupe_settings::Settings;
use troupe_trainee::StepReport;

use crate::{Look, looks, transcript::indexed};

/// One group, with the fields that the manual describes.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Line {
    pub step: u64,
    pub group: String,
    pub task: Task,
    pub version: u64,
    pub fate: String,
    pub reason: Option<String>,
    pub attempts_failed: u32,
    pub look: Option<Look>,
    /// Whether the policy gave up in any of its episodes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub abandoned: bool,
    /// Always written. A reader gives `None` if they are lost.
    pub episodes: Option<Results>,
}

impl Line {
    /// What the group was played for.
    pub fn split(&self) -> Split {
        if self.group.starts_with("eval") { Split::Eval } else { Split::Train }
    }
}

/// How each of a group's episodes did. The ledger has this, since transcripts may be deleted or left in a bucket.
/// It is by column to keep the ledger short, which every checkpoint uploads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Results {
    pub reward: Vec<Option<f64>>,
    pub rewards: BTreeMap<String, Vec<Option<f64>>>,
    pub advantage: Vec<Option<f64>>,
    pub stop_reason: Vec<String>,
    pub turns: Vec<usize>,
    pub tokens: Vec<usize>,
}

impl Results {
    /// Adds an episode, from its reward and advantage, its named rewards, and the tokens of each of its turns.
    pub(crate) fn push<'a>(
        &mut self,
        [reward, advantage]: [Option<f64>; 2],
        named: impl IntoIterator<Item = (&'a str, Option<f64>)>,
        stop_reason: &str,
        tokens: impl ExactSizeIterator<Item = usize>,
    ) {
        let place = self.reward.len();
        self.rewards.values_mut().for_each(|column| column.push(None));
        for (name, reward) in named {
            self.rewards.entry(name.into()).or_insert_with(|| vec![None; place + 1])[place] = reward;
        }
        self.reward.push(reward);
        self.advantage.push(advantage);
        self.stop_reason.push(stop_reason.into());
        self.turns.push(tokens.len());
        self.tokens.push(tokens.sum());
    }
}

/// A line for each group. `report` is the step's, or `None` for an evaluation.
pub(crate) fn lines(round: &Round, report: Option<&StepReport>, settings: &Settings) -> impl Iterator<Item = Line> {
    indexed(round).zip(looks(round)).map(move |((group, index), look)| {
        let (fate, reason) = match (&group.fate, report.zip(index)) {
            (Fate::Failed(reason), _) => ("failed", Some(reason.as_str())),
            (Fate::Refilled, _) => ("refilled", Some("its rewards were all equal")),
            (Fate::Complete, None) => ("evaluated", None),
            (Fate::Complete, Some((report, index))) if report.skips_uniform && report.uniform[index] => {
                ("skipped", Some("its rewards were all equal"))
            }
            (Fate::Complete, Some(_)) => ("trained", None),
        };
        let mut results = Results::default();
        for (place, episode) in group.episodes.iter().enumerate() {
            let advantage = report.zip(index).map(|(report, index)| report.advantages[index][place]);
            results.push(
                [reward::total(episode, &settings.env.reward_weights), advantage],
                reward::named(episode).into_iter().map(|(name, reward)| (name, Some(reward))),
                episode.stop_reason.label(),
                episode.turns.iter().map(|turn| turn.tokens),
            );
        }
        Line {
            step: round.id.step,
            group: group.id.to_string(),
            task: group.task.clone(),
            version: group.version,
            fate: fate.into(),
            reason: reason.map(Into::into),
            attempts_failed: group.failures,
            look,
            abandoned: group.episodes.iter().any(|episode| episode.abandoned),
            episodes: Some(results),
        }
    })
}
