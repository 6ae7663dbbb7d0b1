//! The `troupe_learner_*` metrics: the fleet's, and those of the latest step and evaluation.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use troupe_fleet::Fleet;
use troupe_run::{EvalRecord, StepRecord};
use troupe_service::metrics::{self, Sheet};

/// Of rewards or scenarios, whose names an environment chooses. The run directory has them all.
const MOST_NAMES: usize = 64;
const LONGEST_NAME: usize = 128;

#[derive(Default)]
pub(crate) struct Metrics(Mutex<Latest>);

#[derive(Default)]
struct Latest {
    step: Option<StepRecord>,
    eval_reward: Option<f64>,
    /// Since the learner started.
    episodes: BTreeMap<String, f64>,
    trained_tokens: f64,
    wait_seconds: f64,
    train_seconds: f64,
    /// The names that have been let in as labels.
    rewards: Named,
    scenarios: Named,
}

/// The latest value for each of the first names that were seen, so that series do not pile up over time either.
#[derive(Default)]
struct Named(BTreeMap<String, Option<f64>>);

impl Metrics {
    /// Adds them to the process's metrics.
    pub fn expose(fleet: &Arc<Fleet>) -> Arc<Self> {
        let (fleet, own) = (Arc::downgrade(fleet), Arc::<Self>::default());
        let shown = Arc::clone(&own);
        metrics::expose("troupe_learner", move |sheet| {
            if let Some(fleet) = fleet.upgrade() {
                fleet.write_metrics(sheet);
                shown.0.lock().write(sheet);
            }
        });
        own
    }

    pub fn step(&self, record: &StepRecord) {
        let mut latest = self.0.lock();
        for (reason, &count) in &record.outcomes.stop_reasons {
            *latest.episodes.entry(reason.clone()).or_default() += count as f64;
        }
        latest.trained_tokens += record.trained_tokens as f64;
        latest.wait_seconds += record.wait_seconds;
        latest.train_seconds += record.train_seconds;
        latest.rewards.replace(&record.outcomes.rewards);
        latest.scenarios.replace(&record.outcomes.scenarios);
        latest.step = Some(record.clone());
    }

    pub fn evaluation(&self, record: &EvalRecord) {
        self.0.lock().eval_reward = record.outcomes.reward_mean;
    }
}

impl Latest {
    fn write(&self, sheet: &mut Sheet) {
        let episodes = self.episodes.iter().map(|(reason, &count)| (reason.as_str(), count));
        sheet.counters("episodes", "Episodes of the steps so far.", "stop_reason", episodes);
        sheet.counter("trained_tokens", "Tokens that the loss was taken over.", self.trained_tokens);
        let phases = [("wait", self.wait_seconds), ("train", self.train_seconds)];
        sheet.counters("step_seconds", "Where the time of the steps so far went.", "phase", phases);
        sheet.gauge("eval_reward_mean", "The mean reward of the latest evaluation.", self.eval_reward);

        let Some(step @ StepRecord { outcomes, .. }) = &self.step else { return };
        sheet.gauges("reward", "The latest step's mean of each named reward.", "name", self.rewards.values());
        sheet.gauges(
            "scenario_reward",
            "The latest step's mean reward by scenario.",
            "scenario",
            self.scenarios.values(),
        );
        let idle = step.idle_ratio.iter().map(|(device, &ratio)| (device.as_str(), ratio));
        sheet.gauges("idle_ratio", "The share of the latest step in which a device did not work.", "device", idle);
        let uniform = (step.groups > 0).then(|| step.groups_uniform as f64 / step.groups as f64);
        for (name, what, value) in [
            ("reward_mean", "mean reward", outcomes.reward_mean),
            ("reward_std", "deviation of the rewards", outcomes.reward_std),
            ("parse_ok_ratio", "share of replies that were parsed", outcomes.parse_ok_ratio),
            ("uniform_groups_ratio", "share of groups whose rewards were all equal", uniform),
            ("completion_tokens_mean", "mean of an episode's reply tokens", outcomes.completion_tokens_mean),
            ("loss", "loss", Some(step.loss)),
            ("grad_norm", "gradient norm", Some(step.grad_norm)),
            ("learning_rate", "learning rate", Some(step.learning_rate)),
            ("entropy", "entropy", Some(step.entropy)),
            ("sampler_kl", "divergence between sampler and learner", Some(step.sampler_kl)),
            ("staleness_max", "greatest staleness", Some(step.staleness_max as f64)),
        ] {
            sheet.gauge(name, &format!("The latest step's {what}."), value);
        }
    }
}

impl Named {
    fn replace(&mut self, values: &BTreeMap<String, f64>) {
        self.0.values_mut().for_each(|value| *value = None);
        for (name, &value) in values.iter().filter(|(name, _)| name.len() <= LONGEST_NAME) {
            if self.0.len() < MOST_NAMES || self.0.contains_key(name) {
                self.0.insert(name.clone(), Some(value));
            }
        }
    }

    fn values(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().filter_map(|(name, &value)| Some((name.as_str(), value?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_bounded_over_a_whole_run_and_a_missing_one_is_not_repeated() {
        let mut named = Named::default();
        named.replace(&(0..1000).map(|index| (format!("{index:03}"), 1.0)).collect());
        assert_eq!(named.values().count(), MOST_NAMES);
        named.replace(&[("001".into(), 2.0), ("new".into(), 3.0)].into());
        assert_eq!(named.values().collect::<Vec<_>>(), [("001", 2.0)]);
    }
}
