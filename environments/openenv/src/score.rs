//! From a server's figures to named rewards, and the price of a reply that is no action.

use std::collections::BTreeSet;

use troupe_proto::Observation;

use crate::{
    figures::{self, Figures, Paths},
    notices::Notices,
    options::{Options, RewardMode, RewardModes},
    totals::Totals,
    wire::Frame,
};

/// The server's own reward.
pub(crate) const REWARD: &str = "reward";
/// What malformed and rejected replies cost. An episode with none has no such reward, so a missing score stays missing.
pub(crate) const FORMAT: &str = "format";
/// The metric that counts the exceptions which an episode was scored with.
pub(crate) const ERRORS: &str = "errors";
/// The malformed replies that end an episode.
pub(crate) const STRIKES: u32 = 3;

/// What all episodes share. An error from it is a fault of the options.
pub(crate) struct Scoring {
    modes: RewardModes,
    totals: Totals,
    rewards: Paths,
    metrics: Paths,
    penalty: f64,
    /// What `format` comes to in an abandoned episode, its malformed replies included.
    abandon_penalty: f64,
    end_on_answer: bool,
    weights: Figures,
    notices: Notices,
}

/// One episode's account.
#[derive(Default)]
pub(crate) struct Tally {
    strikes: u32,
    /// The latest action was malformed.
    is_astray: bool,
    pub errors: u32,
    /// The server's rewards in each step.
    steps: Vec<Figures>,
    /// What has been paid of them. A total is paid only at the end.
    paid: Figures,
    /// In some step, `reward` was not what a field that is named like a running total held.
    is_unlike_a_total: bool,
    /// The paths that its observations had.
    offered: BTreeSet<String>,
    /// The server ended it.
    is_whole: bool,
}

impl Tally {
    fn has_earned(&self) -> bool {
        self.steps.iter().any(|step| !step.is_empty())
    }

    pub fn report(&self, answer: &mut Observation) {
        answer.metrics.insert(ERRORS.into(), self.errors.into());
    }
}

impl Scoring {
    pub fn new(options: &Options, weights: &Figures) -> Self {
        Self {
            modes: options.reward_mode.clone(),
            totals: Totals::default(),
            rewards: Paths::new("rewards", &options.rewards),
            metrics: Paths::new("metrics", &options.metrics),
            penalty: options.penalty,
            abandon_penalty: options.abandon_penalty.unwrap_or(options.penalty * f64::from(STRIKES)),
            end_on_answer: options.end_on_answer,
            weights: weights.clone(),
            notices: Notices::default(),
        }
    }

    pub fn names(&self) -> Vec<String> {
        [REWARD, FORMAT]
            .into_iter()
            .map(str::to_owned)
            .chain(self.rewards.iter().map(|(name, _)| name.clone()))
            .collect()
    }

    pub fn measure(&self, frame: &Frame, tally: &mut Tally, answer: &mut Observation) -> Result<(), String> {
        answer.metrics.extend(self.metrics.read(frame, &mut tally.offered)?);
        Ok(())
    }

    /// Books what a step earned.
    pub fn credit(&self, frame: &Frame, tally: &mut Tally, answer: &mut Observation) -> Result<(), String> {
        let mut earned = self.rewards.read(frame, &mut tally.offered)?;
        earned.extend(frame.reward.map(|reward| (REWARD.to_owned(), reward)));
        (tally.is_astray, tally.is_whole) = (false, frame.done);
        let is_twin = |(path, value): (String, f64)| {
            // Further in, a `total` is most often the sum of one step's parts.
            let is_named_so =
                path.contains("cumul") || ["total_reward", "total_score", "episode_reward"].contains(&&*path);
            is_named_so && Some(value) == frame.reward
        };
        tally.is_unlike_a_total = tally.is_unlike_a_total || !figures::all_in(frame).into_iter().any(is_twin);
        for (name, &value) in &earned {
            if self.modes.of(name) != RewardMode::Last && !self.totals.is_known(name) {
                pay(answer, name, value);
                *tally.paid.entry(name.clone()).or_default() += value;
            }
        }
        tally.steps.push(earned);
        self.measure(frame, tally, answer)
    }

    /// Charges for a malformed reply. The one that uses up the last strike ends the episode.
    pub fn strike(&self, tally: &mut Tally, answer: &mut Observation) {
        (answer.malformed, tally.is_astray) = (true, true);
        if tally.strikes + 1 >= STRIKES {
            return self.forfeit(tally, answer);
        }
        tally.strikes += 1;
        pay(answer, FORMAT, -self.penalty);
    }

    /// Ends the episode as abandoned.
    pub fn forfeit(&self, tally: &mut Tally, answer: &mut Observation) {
        pay(answer, FORMAT, self.penalty * f64::from(tally.strikes) - self.abandon_penalty);
        (answer.done, answer.abandoned) = (true, true);
    }

    /// Ends the episode at a limit of the run's. Running into that with a malformed reply is a way of giving up.
    pub fn finish(&self, tally: &mut Tally, answer: &mut Observation) {
        if tally.is_astray { self.forfeit(tally, answer) } else { self.close(tally, answer) }
    }

    /// Ends an episode that was played.
    pub fn close(&self, tally: &mut Tally, answer: &mut Observation) {
        // A clean episode with no reward has no advantage. One with nothing but penalties must have no more, so all of
        // those get the same, lowest score.
        if !tally.has_earned() && tally.strikes > 0 {
            return self.forfeit(tally, answer);
        }
        // Stopping before the server has scored anything must not beat losing.
        (answer.done, answer.abandoned) = (true, !tally.is_whole && !tally.has_earned());
    }

    /// Pays the totals of an episode that has ended, and checks its paths.
    pub fn settle(&self, tally: &mut Tally, answer: &mut Observation) -> Result<(), String> {
        [&self.rewards, &self.metrics].into_iter().try_for_each(|paths| paths.check(&tally.offered, tally.is_whole))?;
        let is_labelled = |path: &str| ["cumul", "total"].iter().any(|word| path.to_lowercase().contains(word));
        let named = self.rewards.iter().map(|(name, path)| (name.as_str(), is_labelled(path)));
        let mut earned = 0.0;
        for (name, is_labelled) in named.chain([(REWARD, !tally.is_unlike_a_total)]) {
            let values = || tally.steps.iter().filter_map(|step| step.get(name));
            let Some(&last) = values().next_back() else { continue };
            let is_total = match self.modes.of(name) {
                RewardMode::Auto => self.totals.judge(name, &tally.steps, is_labelled)?,
                mode => mode == RewardMode::Last,
            };
            let (due, paid) = (if is_total { last } else { values().sum() }, tally.paid.get(name).copied());
            if paid != Some(due) {
                pay(answer, name, due - paid.unwrap_or(0.0));
            }
            earned += due * self.weights.get(name).unwrap_or(&1.0);
        }
        if self.end_on_answer && earned < 0.0 {
            self.notices.warn(
                "stopping early",
                format_args!(
                    "an episode lost reward ({earned}), which an early plain answer would avoid; unless that is \
                     meant, turn env.options.end_on_answer off"
                ),
            );
        }
        Ok(())
    }
}

fn pay(answer: &mut Observation, name: &str, value: f64) {
    *answer = std::mem::take(answer).reward(name, value);
}
