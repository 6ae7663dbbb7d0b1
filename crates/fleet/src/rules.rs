//! What does not change during a run.

use std::time::Duration;

use troupe_episode::{Episode, GroupId, Split, seed};
use troupe_proto::{Room, Run, Sampling};

use crate::{TICK, Tasks};

/// Reads a group once all its episodes are in, and scored. It may add rewards, and says whether the group has anything to teach.
pub type Review = Box<dyn Fn(&mut [&mut Episode]) -> bool + Send>;

/// What a version's episodes are made of.
#[derive(Clone, Copy, Debug)]
pub enum Player {
    /// Ids below `vocab`.
    Language {
        /// The size of the vocabulary.
        vocab: usize,
    },
    /// One of the run's choices for each turn.
    Tabular {
        /// How many there are.
        choices: usize,
    },
}

/// All that the fleet is told.
pub struct Rules {
    /// What actors are told.
    pub run: Run,
    /// Who plays, when no baseline does.
    pub player: Player,
    /// What is played.
    pub tasks: Tasks,
    /// The last step.
    pub steps: u64,
    /// The episodes of a step's group.
    pub group_size: u32,
    /// The most tasks of an evaluation.
    pub eval_tasks: u64,
    /// How many versions old a step's groups may be.
    pub max_staleness: u64,
    /// For steps, and for evaluations.
    pub sampling: [Sampling; 2],
    /// Whether a group that has been played waits for [`Fleet::scored`](crate::Fleet::scored).
    pub has_scorers: bool,
    /// What is done with a group before it counts as complete.
    pub review: Review,
    /// How often a step's slot is drawn again for a group with nothing to teach.
    pub max_refills: u32,
    /// How long a lease lasts without progress.
    pub lease: Duration,
    /// How many may be connected at once.
    pub max_actors: usize,
    /// The episodes that an actor is taken to play at once, until one has joined.
    pub usual_capacity: u32,
    /// Whether an actor that keeps disagreeing with the learner is shut out.
    pub quarantine: bool,
}

impl Rules {
    pub(crate) fn lease(&self) -> Duration {
        self.lease.max(4 * TICK)
    }

    /// Of the base model. Empty if there is none.
    pub(crate) fn model_hash(&self) -> &str {
        self.run.model.as_ref().map_or("", |model| &model.hash)
    }

    /// How many steps may be open at once.
    pub(crate) fn open_steps(&self) -> u64 {
        self.steps.min(self.max_staleness + 1)
    }

    /// How many actors the run can use: a group's episodes can each go to their own.
    pub(crate) fn room(&self) -> Room {
        let episodes = self.open_steps() * u64::from(self.tasks.groups_per_step) * u64::from(self.group_size);
        let allowed = self.max_actors as u64;
        let setting = if allowed < episodes { "fleet.max_actors" } else { "train.groups_per_step" };
        Room { episodes, actors: episodes.min(allowed), setting: setting.into() }
    }

    pub(crate) fn sampling(&self, purpose: Split) -> Sampling {
        self.sampling[purpose as usize]
    }

    /// Every evaluation of a run uses the same seeds, so that two differ by their policies alone.
    pub(crate) fn episode_seed(&self, GroupId { round, slot, draw }: GroupId, index: usize) -> u64 {
        let step = if round.purpose == Split::Eval { 0 } else { round.step };
        seed::derive(round.purpose.label(), &[self.tasks.seed, step, slot.into(), draw.into(), index as u64])
    }
}
