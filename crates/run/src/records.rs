//! The lines of `metrics.jsonl` and `eval.jsonl`. Fields may be added, and are never renamed or removed.
//!
//! The manual's list of metrics says what each means.
#![allow(missing_docs)]

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use troupe_episode::{Episode, Fate, Round, Scoring, reward, stats};
use troupe_settings::Settings;
use troupe_trainee::StepReport;

/// What a round's episodes did. A mean over nothing is `null`, never 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcomes {
    pub episodes: usize,
    pub reward_mean: Option<f64>,
    pub reward_std: Option<f64>,
    /// The mean of each named reward, unweighted, over the episodes that have it.
    pub rewards: BTreeMap<String, f64>,
    /// The deviation of each, if two episodes have it.
    #[serde(default)]
    pub rewards_std: BTreeMap<String, f64>,
    /// The mean reward in each scenario.
    pub scenarios: BTreeMap<String, f64>,
    /// The mean of each of the environment's metrics.
    pub metrics: BTreeMap<String, f64>,
    pub parse_ok_ratio: Option<f64>,
    pub completion_tokens_mean: Option<f64>,
    pub completion_tokens_max: Option<usize>,
    /// Before an episode's first reply.
    pub prompt_tokens_mean: Option<f64>,
    pub turns_mean: Option<f64>,
    pub turns_max: Option<usize>,
    pub stop_reasons: BTreeMap<String, usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scoring: Option<Scoring>,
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
            .for_each(|episode| *stop_reasons.entry(episode.stop_reason.label().to_owned()).or_default() += 1);
        Self {
            episodes: round.episodes().count(),
            reward_mean: stats::mean(totals.iter().copied()),
            reward_std: stats::deviation(totals.iter().copied()),
            rewards: means(round.episodes().flat_map(reward::named)),
            rewards_std: by_name(round.episodes().flat_map(reward::named), |values| {
                stats::deviation(values.iter().copied())
            }),
            scenarios: means(by_scenario),
            metrics: means(
                round.episodes().flat_map(|episode| &episode.metrics).map(|(name, value)| (name.as_str(), *value)),
            ),
            parse_ok_ratio: stats::mean(
                round.episodes().flat_map(|episode| &episode.turns).map(|turn| f64::from(!turn.malformed)),
            ),
            completion_tokens_mean: stats::mean(round.episodes().map(|episode| episode.completion_tokens() as f64)),
            completion_tokens_max: round.episodes().map(Episode::completion_tokens).max(),
            prompt_tokens_mean: stats::mean(round.episodes().map(|episode| episode.prompt_tokens as f64)),
            turns_max: round.episodes().map(|episode| episode.turns.len()).max(),
            turns_mean: stats::mean(round.episodes().map(|episode| episode.turns.len() as f64)),
            stop_reasons,
            scoring: round.groups.iter().filter_map(|group| group.scoring).reduce(|a, b| a + b),
        }
    }
}

fn means<'a>(named: impl Iterator<Item = (&'a str, f64)>) -> BTreeMap<String, f64> {
    by_name(named, |values| stats::mean(values.iter().copied()))
}

fn by_name<'a>(
    named: impl Iterator<Item = (&'a str, f64)>,
    reduce: fn(&[f64]) -> Option<f64>,
) -> BTreeMap<String, f64> {
    let mut values = BTreeMap::<_, Vec<_>>::new();
    named.for_each(|(name, value)| values.entry(name).or_default().push(value));
    // One that overflowed would be written as `null`, which a checkpoint's evaluations could not be read back with.
    let finite = |values: &[f64]| reduce(values).filter(|figure| figure.is_finite());
    values.into_iter().filter_map(|(name, values)| Some((name.to_owned(), finite(&values)?))).collect()
}

fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1e3
}

/// When a step began, how long it waited for episodes, and how long it took in all.
pub struct Timing {
    pub earlier_seconds: f64,
    /// On the last step's logs and checkpoint. It is no part of `whole`.
    pub saving: Duration,
    /// A part of `waiting`.
    pub publishing: Duration,
    pub waiting: Duration,
    pub whole: Duration,
    /// How long each device worked.
    pub busy: BTreeMap<String, Duration>,
}

/// The fleet, as a step left it.
pub struct Supply {
    pub actors: usize,
    /// Fetches of weights since the step before, and the bytes of them all.
    pub syncs: u64,
    pub sync_bytes: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct StepRecord {
    pub step: u64,
    pub wall_seconds: f64,
    /// When the step ended, in seconds since 1970.
    pub unix_time: f64,
    #[serde(flatten)]
    pub outcomes: Outcomes,
    /// The deviation of the rewards within a group, averaged over the groups.
    pub reward_group_std: Option<f64>,
    pub loss: f64,
    pub grad_norm: f64,
    pub learning_rate: f64,
    pub sampler_kl: f64,
    /// NaN without a KL term.
    pub reference_kl: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub teacher_kl: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub form_loss: Option<f64>,
    pub clipped_ratio: f64,
    pub sampler_capped_ratio: f64,
    pub entropy: f64,
    pub staleness_max: u64,
    pub staleness_mean: Option<f64>,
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
    /// Tokens that the policy wrote, over the step's whole time.
    pub tokens_per_second: f64,
    pub episodes_per_second: f64,
    pub actors: usize,
    /// Fetches of weights since the step before, and their mean size.
    pub weight_syncs: u64,
    pub weight_sync_bytes: Option<f64>,
    pub wait_seconds: f64,
    pub train_seconds: f64,
    /// The part of `wait_seconds` that went on publishing the version before.
    pub publish_seconds: f64,
    /// On the logs and checkpoint of the step before. It is no part of `wall_seconds`.
    pub save_seconds: f64,
    /// By device, the share of the step in which it neither trained nor sampled.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub idle_ratio: BTreeMap<String, f64>,
    /// How long the mean episode waited for the policy, and for its environment.
    pub episode_model_seconds: Option<f64>,
    pub episode_env_seconds: Option<f64>,
}

impl StepRecord {
    pub fn new(
        round: &Round,
        report: &StepReport,
        settings: &Settings,
        stage: usize,
        timing: Timing,
        supply: Supply,
    ) -> Self {
        let (
            Timing { earlier_seconds, saving, publishing, waiting, whole, busy },
            Supply { actors, syncs, sync_bytes },
        ) = (timing, supply);
        let total = |episode| reward::total(episode, &settings.env.reward_weights);
        let staleness = || round.with_fate(Fate::Complete).map(|group| round.id.step - 1 - group.version);
        let timings = || round.episodes().filter_map(|episode| episode.timing);
        let per_second = |count: usize| count as f64 / whole.as_secs_f64();
        let refilled = round.with_fate(Fate::Refilled).count();
        Self {
            step: round.id.step,
            wall_seconds: earlier_seconds + whole.as_secs_f64(),
            outcomes: Outcomes::new(round, settings),
            unix_time: unix_time(),
            reward_group_std: stats::mean(
                round.groups.iter().filter_map(|group| stats::deviation(group.episodes.iter().filter_map(total))),
            ),
            loss: report.loss,
            grad_norm: report.grad_norm,
            learning_rate: report.learning_rate,
            sampler_kl: report.sampler_kl,
            entropy: report.entropy,
            reference_kl: report.reference_kl,
            teacher_kl: report.teacher_kl,
            form_loss: report.form_loss,
            clipped_ratio: report.clipped_ratio,
            sampler_capped_ratio: report.sampler_capped_ratio,
            staleness_max: staleness().max().unwrap_or(0),
            staleness_mean: stats::mean(staleness().map(|steps| steps as f64)),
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
            actor_tokens: round.episodes().map(|episode| episode.computed_tokens as u64).sum(),
            trained_tokens: report.trained_tokens,
            packed_tokens: report.packed_tokens,
            tokens_per_second: per_second(round.episodes().map(Episode::completion_tokens).sum()),
            episodes_per_second: per_second(round.episodes().count()),
            actors,
            weight_syncs: syncs,
            weight_sync_bytes: (syncs > 0).then(|| sync_bytes as f64 / syncs as f64),
            wait_seconds: waiting.as_secs_f64(),
            train_seconds: (whole - waiting).as_secs_f64(),
            publish_seconds: publishing.as_secs_f64(),
            save_seconds: saving.as_secs_f64(),
            idle_ratio: BTreeMap::from_iter(
                busy.into_iter().map(|(device, busy)| (device, whole.saturating_sub(busy).div_duration_f64(whole))),
            ),
            episode_model_seconds: stats::mean(timings().map(|timing| timing.model)),
            episode_env_seconds: stats::mean(timings().map(|timing| timing.start + timing.steps)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EvalRecord {
    pub step: u64,
    pub policy: String,
    #[serde(flatten)]
    pub outcomes: Outcomes,
    /// Tasks that could not be played, and count in no mean.
    pub tasks_failed: usize,
    /// `reward_mean` and `reward_std` are over the tasks that count.
    #[serde(flatten)]
    pub counts: Option<Counts>,
    pub seconds: f64,
    /// When it ended, in seconds since 1970.
    pub unix_time: Option<f64>,
}

impl EvalRecord {
    /// `rewards` are those of the tasks that count.
    pub fn new(
        round: &Round,
        policy: &str,
        (rewards, counts): (Vec<f64>, Counts),
        settings: &Settings,
        taken: Duration,
    ) -> Self {
        let (reward_mean, reward_std) =
            (stats::mean(rewards.iter().copied()), stats::deviation(rewards.iter().copied()));
        Self {
            step: round.id.step,
            policy: policy.into(),
            outcomes: Outcomes { reward_mean, reward_std, ..Outcomes::new(round, settings) },
            counts: Some(counts),
            tasks_failed: round.failed(),
            seconds: taken.as_secs_f64(),
            unix_time: Some(unix_time()),
        }
    }
}

/// What became of an evaluation's tasks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    /// Those that count.
    pub tasks: usize,
    /// Those that could not be played, or got no reward.
    pub left_out: usize,
    /// Those that count as one with another.
    pub copies: usize,
    /// Those that were trained on. They do not count, unless there are no others.
    pub trained_on: usize,
    /// Whether those that count were never trained on.
    pub held_out: bool,
}

impl Counts {
    /// What a reward on these tasks may be called.
    pub fn title(&self) -> &'static str {
        if self.held_out { "Held-out reward" } else { "Reward on tasks that were trained on" }
    }

    /// Each kind of task that does not count, in words.
    pub fn remarks(&self) -> impl Iterator<Item = String> + use<> {
        [
            (self.left_out, "left out, as they could not be played or got no reward"),
            (self.copies, "copies, counted once with their originals"),
            (if self.held_out { self.trained_on } else { 0 }, "not counted, as they were trained on"),
        ]
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, words)| format!("{count} {words}"))
    }
}
