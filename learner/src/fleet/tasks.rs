//! Which task each slot gets. It depends on the seed and the slot alone, so a resume needs no cursor.

use troupe_proto::{Description, Split, Task};
use troupe_service::seed;

use super::group::GroupId;

#[derive(Clone, Debug)]
pub(super) struct Tasks {
    pub seed: u64,
    pub groups_per_step: u32,
    pub description: Description,
}

impl Tasks {
    pub fn count(&self, split: Split) -> u64 {
        self.scenarios(split).fold(0, |total, (_, count)| total.saturating_add(count))
    }

    /// Training goes through its tasks in a new order each epoch. Every evaluation plays the same ones.
    pub fn draw(&self, GroupId { round, slot, draw }: GroupId) -> Task {
        let count = self.count(round.purpose);
        let mut index = if round.purpose == Split::Eval {
            // Not the run's seed, so that runs with different seeds are scored on the same tasks.
            shuffle(slot.into(), count, 0)
        } else if draw > 0 {
            seed::derive("redraw", &[self.seed, round.step, slot.into(), draw.into()]) % count
        } else {
            let place = (round.step - 1) * u64::from(self.groups_per_step) + u64::from(slot);
            shuffle(place % count, count, seed::derive("epoch", &[self.seed, place / count]))
        };
        let mut scenario = "";
        for (name, count) in self.scenarios(round.purpose) {
            scenario = name;
            let Some(rest) = index.checked_sub(count) else { break };
            index = rest;
        }
        Task { scenario: scenario.into(), split: round.purpose.into(), seed: index }
    }

    fn scenarios(&self, split: Split) -> impl Iterator<Item = (&str, u64)> {
        let scenarios = self.description.scenarios.iter();
        scenarios.map(move |scenario| {
            (&*scenario.name, if split == Split::Eval { scenario.eval_tasks } else { scenario.train_tasks })
        })
    }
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

    use troupe_proto::Scenario;

    use super::{super::RoundId, *};

    fn epoch(seed: u64, epoch: u64) -> Vec<(String, u64)> {
        let scenario = |name: &str, train_tasks| Scenario { name: name.into(), train_tasks, eval_tasks: 1 };
        let scenarios = vec![scenario("a", 13), scenario("none", 0), scenario("b", 17)];
        let tasks = Tasks { seed, groups_per_step: 3, description: Description { scenarios, ..Default::default() } };
        let group = |step, slot| GroupId { round: RoundId { step, purpose: Split::Train }, slot, draw: 0 };
        let groups = (1..=10).flat_map(|step| (0..3).map(move |slot| group(10 * epoch + step, slot)));
        groups.map(|id| tasks.draw(id)).map(|task| (task.scenario, task.seed)).collect()
    }

    #[test]
    fn an_epoch_visits_every_task_once_in_its_own_order() {
        let all: BTreeSet<_> =
            (0..13).map(|seed| ("a".into(), seed)).chain((0..17).map(|seed| ("b".into(), seed))).collect();
        let orders = [epoch(0, 0), epoch(0, 1), epoch(1, 0)];
        assert!(orders.iter().all(|order| order.iter().cloned().collect::<BTreeSet<_>>() == all));
        assert_eq!(BTreeSet::from(orders).len(), 3);
    }

    #[test]
    fn the_smallest_and_largest_counts_shuffle() {
        assert_eq!(shuffle(0, 1, 5), 0);
        assert_ne!(shuffle(0, u64::MAX, 5), shuffle(1, u64::MAX, 5));
    }
}
