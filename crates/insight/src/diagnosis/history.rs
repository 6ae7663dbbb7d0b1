//! The latest steps of a run, and how it began.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use troupe_episode::stats::mean;

use super::symptoms::{Symptoms, Tally, span};

/// How many steps are kept.
pub(super) const WINDOW: usize = 10;
/// How many steps stand for the untrained policy.
const FIRST_STEPS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct History {
    /// Oldest first.
    pub recent: VecDeque<Symptoms>,
    /// The worst episode's reward so far, and the best one's.
    pub range: Option<(f64, f64)>,
    pub first_entropy: Option<f64>,
    first_rewards: Vec<f64>,
}

impl History {
    pub fn push(&mut self, step: Symptoms) {
        self.range = self.range.into_iter().chain(step.range).reduce(span);
        self.first_entropy = self.first_entropy.or(step.entropy);
        self.first_rewards.extend(step.reward.filter(|_| self.first_rewards.len() < FIRST_STEPS));
        if self.recent.len() >= WINDOW {
            self.recent.pop_front();
        }
        self.recent.push_back(step);
    }

    pub fn sum(&self, count: impl Fn(&Symptoms) -> usize) -> usize {
        self.recent.iter().map(count).sum()
    }

    pub fn share(&self, part: impl Fn(&Symptoms) -> usize, whole: impl Fn(&Symptoms) -> usize) -> f64 {
        self.sum(part) as f64 / self.sum(whole).max(1) as f64
    }

    /// The lower median, which one odd step cannot move.
    pub fn median(&self, figure: impl Fn(&Symptoms) -> Option<f64>) -> Option<f64> {
        let mut values: Vec<_> = self.recent.iter().filter_map(figure).collect();
        values.sort_by(f64::total_cmp);
        values.get(values.len().checked_sub(1)? / 2).copied()
    }

    /// The mean reward of the episodes that `tally` counts.
    pub fn pooled(&self, tally: impl Fn(&Symptoms) -> Tally) -> Option<f64> {
        mean(self.recent.iter().map(tally).flat_map(|tally| std::iter::repeat_n(tally.mean, tally.count)))
    }

    pub fn latest<'a>(&'a self, text: impl Fn(&'a Symptoms) -> &'a Option<String>) -> Option<&'a str> {
        self.recent.iter().rev().find_map(|step| text(step).as_deref())
    }

    /// The mean reward of the newer half of the steps.
    pub fn reward(&self) -> Option<f64> {
        mean(self.recent.iter().skip(self.recent.len() / 2).filter_map(|step| step.reward))
    }

    /// How much of the way the reward has come, from where it began to the best episode's.
    pub fn progress(&self) -> f64 {
        match (mean(self.first_rewards.iter().copied()), self.reward(), self.range) {
            (Some(first), Some(now), Some((worst, best))) if best > worst && best > first => {
                (now - first) / (best - first)
            }
            _ => 0.0,
        }
    }
}
