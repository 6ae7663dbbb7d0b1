//! Tells a running total from a step's own reward. Adding up the first would pay for every turn of stalling.
//!
//! A named reward is most often a part of the server's `reward`. So it is a total if its changes account for that
//! better than its values do, and the other way round.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tracing::info;

use crate::{figures::Figures, score::REWARD};

/// Servers round their figures.
const TOLERANCE: f64 = 1e-3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    Total,
    PerStep,
    Unrelated,
}

const READINGS: [Reading; 3] = [Reading::Total, Reading::PerStep, Reading::Unrelated];

/// Whether each reward is a total, once an episode's score has depended on that. It may not change afterwards.
#[derive(Default)]
pub(crate) struct Totals(Mutex<BTreeMap<String, bool>>);

impl Totals {
    pub fn is_known(&self, name: &str) -> bool {
        self.0.lock().get(name) == Some(&true)
    }

    /// Whether `name` is a total, given the rewards of an episode's `steps`. `is_labelled` says that the name of the
    /// field that holds it says so.
    pub fn judge(&self, name: &str, steps: &[Figures], is_labelled: bool) -> Result<bool, String> {
        let values: Vec<f64> = steps.iter().filter_map(|step| step.get(name).copied()).collect();
        if values.iter().rev().skip(1).all(|&value| value == 0.0) {
            return Ok(false);
        }
        let mut settled = self.0.lock();
        let pairs = || values.iter().zip(&values[1..]);
        let looks_like_one = !pairs().any(|(before, after)| *before != 0.0 && *after == 0.0)
            && (values.is_sorted_by(|a, b| a.abs() <= b.abs()) || pairs().any(|(before, after)| before == after));
        let evidence = if name == REWARD { None } else { evidence(name, steps) };
        let is_total = match (evidence, settled.get(name).copied()) {
            (Some(now), Some(before)) if now != before => None,
            (Some(known), _) | (None, Some(known)) => Some(known),
            (None, None) if looks_like_one && is_labelled => Some(true),
            (None, None) => (name == REWARD || !looks_like_one).then_some(false),
        };
        let is_total = is_total.ok_or_else(|| {
            format!(
                "env.options.reward_mode: `{name}` may be a running total, as in {:?}; set {{ {name} = \"last\" }} if \
                 it is, or {{ {name} = \"sum\" }} if each value is a step's own",
                &values[..values.len().min(8)]
            )
        })?;
        if settled.insert(name.into(), is_total).is_none() && is_total {
            info!("the reward `{name}` is a running total, so only its last value counts");
        }
        Ok(is_total)
    }
}

/// Whether `name` is a total, if one reading of it accounts for `reward` on nearly every step, and no other as well.
fn evidence(name: &str, steps: &[Figures]) -> Option<bool> {
    let [total, per_step, unrelated] = READINGS
        .map(|own| READINGS.map(|others| fit(steps, |it| if it == name { own } else { others })).into_iter().max());
    let needed = Some(steps.len().saturating_sub(1).max(3));
    (total.max(per_step) >= needed && total.max(per_step) > unrelated && total != per_step).then_some(total > per_step)
}

/// On how many steps the named rewards leave the same part of `reward` over, such as a cost for each turn. Leaving
/// nothing counts once more.
fn fit(steps: &[Figures], reading: impl Fn(&str) -> Reading) -> usize {
    let (mut before, mut left) = (BTreeMap::new(), vec![0.0]);
    for step in steps {
        let part = |(name, &value): (_, &f64)| match reading(String::as_str(name)) {
            _ if name == REWARD => value,
            Reading::Total => before.insert(name, value).unwrap_or(0.0) - value,
            Reading::PerStep => -value,
            Reading::Unrelated => 0.0,
        };
        left.push(step.iter().map(part).sum());
    }
    left.sort_by(f64::total_cmp);
    let alike = |(at, least): (usize, &f64)| left[at..].partition_point(|other| other - least <= TOLERANCE);
    left.iter().enumerate().map(alike).max().unwrap_or(0)
}
