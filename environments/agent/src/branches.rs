//! Finds how much of a call's history an earlier turn has had.

use std::collections::HashMap;

use troupe_api::{Ask, Digest};
use troupe_proto::{Branch, Observation, Reply};

#[derive(Default)]
pub struct Branches {
    /// For each start of each conversation, a turn that had it.
    turns: HashMap<Digest, u32>,
    /// How many messages each turn's conversation has, with its reply.
    lengths: Vec<usize>,
    /// The turns whose history went on from a reply as it was sampled.
    extending: usize,
}

impl Branches {
    pub fn turns(&self) -> usize {
        self.lengths.len()
    }

    /// The share of the turns after the first that extended an earlier one.
    pub fn extended_ratio(&self) -> Option<f64> {
        (self.turns() > 1).then(|| self.extending as f64 / (self.turns() - 1) as f64)
    }

    /// What is new in `ask`, whose history has these `digests`.
    pub fn observe(&self, ask: &Ask, digests: &[Digest]) -> Observation {
        let branch = self.longest(digests);
        let goes_on = self.turns() == 0 || self.is_whole(branch) && branch.turn as usize + 1 == self.turns();
        ask.observation(branch.kept as usize, (!goes_on).then_some(branch))
    }

    /// Adds the turn in which `ask` got `reply`.
    pub fn add(&mut self, ask: &Ask, digests: &[Digest], reply: &Reply) {
        let (branch, turn) = (self.longest(digests), self.turns() as u32);
        self.extending += usize::from(self.is_whole(branch));
        let answered = digests.last().map(|last| ask.digest_after(last, reply));
        self.turns.extend(digests[branch.kept as usize + 1..].iter().copied().chain(answered).map(|it| (it, turn)));
        self.lengths.push(digests.len());
    }

    fn longest(&self, digests: &[Digest]) -> Branch {
        let branch = |(kept, digest)| Some(Branch { turn: *self.turns.get(digest)?, kept: kept as u32 });
        digests.iter().enumerate().rev().find_map(branch).unwrap_or_default()
    }

    fn is_whole(&self, Branch { turn, kept }: Branch) -> bool {
        self.lengths.get(turn as usize) == Some(&(kept as usize))
    }
}
