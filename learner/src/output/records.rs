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
    /// The mean reward in each scenario.
    pub scenarios: BTreeMap<String, f64>,
    /// The mean of each of the environment's metrics.
    pub metrics: BTreeMap<String, f64>,
    pub parse_ok_ratio: Option<f64>,
    pub completion_tokens_mean: Option<f64>,
    pub turns_mean: Option<f64>,
    pub stop_reasons: BTreeMap<String, usize>,
}

impl Outcomes {
    fn new(round: &Round, settings: &Settings) -> Self {
        let total = |episode| reward::total(episode, &settings.env.reward_weights);
        let totals: Vec<f64> = round.episodes().filter_map(total).collect();
        let by_scenario = round
            .groups
            .iter()
            .flat_map(|group| group.episodes.iter().filter_map(total).map(|total| (&*group.task.scenario, total)));
        let mut stop_reasons = BTreeMap::new();
        round
            .episodes()
            .for_each(|episode| *stop_reasons.entry(episode.stop_reason().label().to_owned()).or_default() += 1);
        Self {
            episodes: round.episodes().count(),
            reward_mean: reward::mean(totals.iter().copied()),
            reward_std: reward::deviation(totals.iter().copied()),
            rewards: means(round.episodes().flat_map(reward::named)),
            scenarios: means(by_scenario),
            metrics: means(
                round.episodes().flat_map(|episode| &episode.metrics).map(|(name, value)| (name.as_str(), *value)),
            ),
            parse_ok_ratio: reward::mean(
                round.episodes().flat_map(|episode| &episode.turns).map(|turn| f64::from(!turn.malformed)),
            ),
            completion_tokens_mean: reward::mean(round.episodes().map(|episode| episode.completion_tokens() as f64)),
            turns_mean: reward::mean(round.episodes().map(|episode| episode.turns.len() as f64)),
            stop_reasons,
        }
    }
}

fn means<'a>(named: impl Iterator<Item = (&'a str, f64)>) -> BTreeMap<String, f64> {
    let mut values = BTreeMap::<_, Vec<_>>::new();
    named.for_each(|(name, value)| values.entry(name).or_default().push(value));
    values.into_iter().filter_map(|(name, values)| Some((name.to_owned(), reward::mean(values)?))).collect()
}

/// When a step began, how long it waited for episodes, and how long it took in all.
pub(crate) struct Timing {
    pub earlier_seconds: f64,
    pub waiting: Duration,
    pub whole: Duration,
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
    /// The curriculum's, from 1.
    pub stage: usize,
    /// Every group that was played to the end, refilled ones included.
    pub groups: usize,
    pub groups_uniform: usize,
    pub groups_refilled: usize,
    pub groups_failed: usize,
    pub attempts_failed: u32,
    /// In every sequence of every episode, as if nothing were shared.
    pub episode_tokens: usize,
    pub actor_tokens: u64,
    pub trained_tokens: usize,
    pub packed_tokens: usize,
    pub wait_seconds: f64,
    pub train_seconds: f64,
}

impl StepRecord {
    pub fn new(round: &Round, report: &StepReport, settings: &Settings, stage: usize, timing: Timing) -> Self {
        let Timing { earlier_seconds, waiting, whole } = timing;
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
            stage: stage + 1,
            groups: report.uniform.len() + refilled,
            groups_uniform: report.uniform.iter().filter(|&&uniform| uniform).count() + refilled,
            groups_refilled: refilled,
            groups_failed: round.failed(),
            attempts_failed: round.groups.iter().map(|group| group.failures).sum(),
            episode_tokens: round
                .episodes()
                .flat_map(|episode| &episode.sequences)
                .map(|sequence| sequence.ids.len())
                .sum(),
            actor_tokens: round.episodes().map(|episode| u64::from(episode.computed_tokens)).sum(),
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
    pub fn new(round: &Round, policy: &str, settings: &Settings, taken: Duration) -> Self {
        Self {
            step: round.id.step,
            policy: policy.into(),
            outcomes: Outcomes::new(round, settings),
            tasks_failed: round.failed(),
            seconds: taken.as_secs_f64(),
        }
    }
}
