//! Which task each slot gets. It depends on the seed, the slot and the scenarios' weights, so a resume needs no cursor.

use troupe_episode::{GroupId, seed};
use troupe_proto::{Scenario, Split, Task};

/// Multiples of it, less their whole parts, are spread evenly over any run of slots.
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// What a run's tasks are drawn from.
#[derive(Clone, Debug)]
pub struct Tasks {
    /// The run's.
    pub seed: u64,
    /// The slots of a step.
    pub groups_per_step: u32,
    /// Those that it trains and evaluates on.
    pub scenarios: Vec<Scenario>,
}

impl Tasks {
    /// At most `count` held-out tasks, from each scenario in turn. They do not depend on the run's seed,
    /// so that runs are scored alike. Only a dry run asks where there are none, and gets training tasks.
    pub(crate) fn held_out(&self, count: u64) -> Vec<Task> {
        let split =
            if self.scenarios.iter().any(|scenario| scenario.eval_tasks > 0) { Split::Eval } else { Split::Train };
        let size =
            move |scenario: &Scenario| if split == Split::Eval { scenario.eval_tasks } else { scenario.train_tasks };
        let tasks = (0..self.scenarios.iter().map(size).max().unwrap_or(0)).flat_map(|place| {
            let scenarios = self.scenarios.iter().filter(move |scenario| place < size(scenario));
            scenarios.map(move |scenario| task(scenario, split, shuffle(place, size(scenario), 0)))
        });
        tasks.take(count as usize).collect()
    }

    /// A scenario by `weights`, and the next of its tasks in an order that is new each epoch.
    pub fn train(&self, GroupId { round, slot, draw }: GroupId, weights: &[f64]) -> Task {
        let place = (round.step - 1) * u64::from(self.groups_per_step) + u64::from(slot);
        // A redraw keeps its slot's scenario, so that refilling does not shift the mix.
        let fraction = seed::derive("scenario", &[self.seed]).wrapping_add(place.wrapping_mul(GOLDEN_RATIO)) as f64
            / 2f64.powi(64);
        let (mut rest, mut scenario) = (fraction * weights.iter().sum::<f64>(), &self.scenarios[0]);
        for (candidate, weight) in self.scenarios.iter().zip(weights).filter(|(_, weight)| **weight > 0.0) {
            (scenario, rest) = (candidate, rest - weight);
            if rest < 0.0 {
                break;
            }
        }
        let count = scenario.train_tasks.max(1);
        let index = match draw {
            0 => shuffle(place % count, count, seed::derive("epoch", &[self.seed, place / count])),
            _ => seed::derive("redraw", &[self.seed, round.step, slot.into(), draw.into()]) % count,
        };
        task(scenario, Split::Train, index)
    }
}

fn task(scenario: &Scenario, split: Split, seed: u64) -> Task {
    Task { scenario: scenario.name.clone(), split: split.into(), seed }
}

/// Where a permutation of `0..count` sends `index`, in constant memory: a Feistel network on the next even
/// number of bits, applied until it lands in range.
fn shuffle(mut index: u64, count: u64, key: u64) -> u64 {
    let half = (u64::BITS - (count - 1).leading_zeros()).div_ceil(2).max(2);
    let mask = (1 << half) - 1;
    loop {
        let (mut left, mut right) = (index >> half, index & mask);
        for round in 0..6 {
            (left, right) = (right, left ^ (seed::derive("shuffle", &[key, round, right]) & mask));
        }
        index = left << half | right;
        if index < count {
            return index;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use troupe_episode::RoundId;

    use super::*;

    fn tasks(seed: u64) -> Tasks {
        let scenario =
            |name: &str, eval_tasks| Scenario { name: name.into(), train_tasks: 30, eval_tasks, weight: None };
        Tasks { seed, groups_per_step: 3, scenarios: vec![scenario("a", 1), scenario("b", 0), scenario("c", 9)] }
    }

    fn ten_steps(seed: u64, first: u64, weights: [f64; 3]) -> Vec<Task> {
        let group =
            |step, slot| GroupId { round: RoundId { step, purpose: troupe_episode::Split::Train }, slot, draw: 0 };
        (first..first + 10)
            .flat_map(|step| (0..3).map(move |slot| tasks(seed).train(group(step, slot), &weights)))
            .collect()
    }

    #[test]
    fn an_epoch_visits_every_task_once_in_its_own_order() {
        let orders = [(0, 1), (0, 11), (1, 1)].map(|(seed, first)| ten_steps(seed, first, [0.0, 1.0, 0.0]));
        assert!(orders.iter().flatten().all(|task| task.scenario == "b"));
        let orders = orders.map(|order| order.iter().map(|task| task.seed).collect::<Vec<_>>());
        assert!(orders.iter().all(|order| order.iter().copied().collect::<BTreeSet<_>>() == (0..30).collect()));
        assert_eq!(BTreeSet::from(orders).len(), 3);
    }

    #[test]
    fn even_a_few_steps_follow_the_weights() {
        for seed in 0..20 {
            let count = |name| ten_steps(seed, 1, [1.0, 0.0, 2.0]).iter().filter(|task| task.scenario == name).count();
            assert!(count("a").abs_diff(10) <= 2 && count("b") == 0);
        }
    }

    #[test]
    fn held_out_tasks_cover_the_scenarios_and_never_repeat() {
        assert_eq!(tasks(0).held_out(3).iter().map(|task| task.scenario.as_str()).collect::<Vec<_>>(), ["a", "c", "c"]);
        assert_eq!(
            tasks(0).held_out(99).into_iter().map(|task| (task.scenario, task.seed)).collect::<BTreeSet<_>>().len(),
            10
        );
        assert_eq!(tasks(0).held_out(5), tasks(1).held_out(5));
        assert_ne!(shuffle(0, u64::MAX, 5), shuffle(1, u64::MAX, 5));
    }
}
