//! The lines of `metrics.jsonl` and `eval.jsonl`. Fields may be added, and are never renamed or removed.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use troupe_service::Settings;

use crate::{
    fleet::{Fate, Round},
    grpo::{StepReport, reward},
};

/// What a round's episodes did. A mean over nothing is `null`, never 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outcomes {
    pub episodes: usize,
    pub reward_mean: Option<f64>,
    pub reward_std: Option<f64>,
    /// The mean of each named reward, unweighted, over the episodes that have it.
    pub rewards: BTreeMap<String, f64>,
    pub completion_tokens_mean: Option<f64>,
    pub turns_mean: Option<f64>,
    pub stop_reasons: BTreeMap<String, usize>,
}

impl Outcomes {
    fn new(round: &Round, settings: &Settings) -> Self {
        let totals: Vec<f64> =
            round.episodes().filter_map(|episode| reward::total(episode, &settings.env.reward_weights)).collect();
        let (mut named, mut stop_reasons) = (BTreeMap::<&str, Vec<f64>>::new(), BTreeMap::new());
        for episode in round.episodes() {
            reward::named(episode).into_iter().for_each(|(name, reward)| named.entry(name).or_default().push(reward));
            *stop_reasons.entry(episode.stop_reason().label().to_owned()).or_default() += 1;
        }
        Self {
            episodes: round.episodes().count(),
            reward_mean: reward::mean(totals.iter().copied()),
            reward_std: reward::deviation(totals.iter().copied()),
            rewards: named
                .into_iter()
                .filter_map(|(name, rewards)| Some((name.to_owned(), reward::mean(rewards)?)))
                .collect(),
            completion_tokens_mean: reward::mean(round.episodes().map(|episode| episode.completion_tokens() as f64)),
            turns_mean: reward::mean(round.episodes().map(|episode| episode.turns.len() as f64)),
            stop_reasons,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct StepRecord {
    pub step: u64,
    pub wall_seconds: f64,
    #[serde(flatten)]
    pub outcomes: Outcomes,
    pub loss: f64,
    pub grad_norm: f64,
    pub learning_rate: f64,
    pub sampler_kl: f64,
    pub entropy: f64,
    pub staleness_max: u64,
    /// Every group that was played to the end, refilled ones included.
    pub groups: usize,
    pub groups_uniform: usize,
    pub groups_refilled: usize,
    pub groups_failed: usize,
    pub attempts_failed: u32,
    pub trained_tokens: usize,
    pub packed_tokens: usize,
    pub wait_seconds: f64,
    pub train_seconds: f64,
}

impl StepRecord {
    /// The step began `earlier_seconds` into the run, spent `waiting` on episodes, and took `whole` in all.
    pub fn new(
        round: &Round,
        report: &StepReport,
        settings: &Settings,
        earlier_seconds: f64,
        waiting: Duration,
        whole: Duration,
    ) -> Self {
        let refilled = round.with_fate(Fate::Refilled).count();
        Self {
            step: round.id.step,
            wall_seconds: earlier_seconds + whole.as_secs_f64(),
            outcomes: Outcomes::new(round, settings),
            loss: report.loss,
            grad_norm: report.grad_norm,
            learning_rate: report.learning_rate,
            sampler_kl: report.sampler_kl,
            entropy: report.entropy,
            staleness_max: round
                .with_fate(Fate::Complete)
                .map(|group| round.id.step - 1 - group.version)
                .max()
                .unwrap_or(0),
            groups: report.uniform.len() + refilled,
            groups_uniform: report.uniform.iter().filter(|&&uniform| uniform).count() + refilled,
            groups_refilled: refilled,
            groups_failed: round.failed(),
            attempts_failed: round.groups.iter().map(|group| group.failures).sum(),
            trained_tokens: report.trained_tokens,
            packed_tokens: report.packed_tokens,
            wait_seconds: waiting.as_secs_f64(),
            train_seconds: (whole - waiting).as_secs_f64(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct EvalRecord {
    pub step: u64,
    pub policy: String,
    #[serde(flatten)]
    pub outcomes: Outcomes,
    /// Tasks that could not be played, and count in no mean.
    pub tasks_failed: usize,
    pub seconds: f64,
}

impl EvalRecord {
    pub fn new(round: &Round, settings: &Settings, taken: Duration) -> Self {
        Self {
            step: round.id.step,
            policy: "model".into(),
            outcomes: Outcomes::new(round, settings),
            tasks_failed: round.failed(),
            seconds: taken.as_secs_f64(),
        }
    }
}
