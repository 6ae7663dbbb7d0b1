//! Random numbers for environments. Only the bits come from a library, so that no upgrade of it changes a task.

use rand_xoshiro::{
    SplitMix64,
    rand_core::{Rng as _, SeedableRng},
};
use troupe_episode::seed;
use troupe_proto::Task;

/// A small, fast generator.
#[derive(Clone, Debug)]
pub struct Rng(SplitMix64);

impl Rng {
    /// The stream of `seed`.
    pub fn new(seed: u64) -> Self {
        Self(SplitMix64::seed_from_u64(seed))
    }

    /// The stream of a task. Each scenario and each split has its own.
    pub fn for_task(task: &Task) -> Self {
        Self::new(seed::derive(&task.scenario, &[task.split as u64, task.seed]))
    }

    /// A number in [0, 1).
    pub fn uniform(&mut self) -> f64 {
        (self.0.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A number in [`low`, `high`).
    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.uniform()
    }

    /// A whole number below `count`.
    pub fn below(&mut self, count: usize) -> usize {
        (self.uniform() * count as f64) as usize
    }

    /// True with `probability`.
    pub fn chance(&mut self, probability: f64) -> bool {
        self.uniform() < probability
    }

    /// One of `items`, which must not be empty.
    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Rng;

    /// Every generated task depends on these, and so does every stored run.
    #[test]
    fn a_seed_gives_the_same_numbers_for_ever() {
        for (seed, numbers) in [
            (0, [0.8833108082136426, 0.43152799704850997, 0.026433771592597743]),
            (u64::MAX, [0.8939429202831845, 0.9125972035944532, 0.21948196289526756]),
        ] {
            let mut rng = Rng::new(seed);
            assert_eq!(numbers.map(|_| rng.uniform()), numbers);
        }
    }
}
