//! A group while it is in the ledger.

use std::{collections::BTreeSet, sync::Arc};

use troupe_episode::{Episode, Scoring};
use troupe_proto::{Baseline, Task, Transcript};

use crate::{roster::ActorId, version::Version};

/// Losses of one episode from which its group may be their cause. No actor holds two such groups, so a group that
/// kills its actors does not take those beside it down with it.
const SUSPECT_AFTER: u32 = 3;

/// One episode of a group: done if it has a result, else lent if it has a lease, else open.
#[derive(Clone, Default)]
pub(super) struct Seat {
    /// Those that owe it: two if it has straggled.
    pub leases: Vec<u64>,
    /// With the name of the actor that played it.
    pub result: Option<(Episode, Arc<str>)>,
    /// The same episode as the scorers read it, until they have taken it.
    pub transcript: Option<Transcript>,
    pub failures: u32,
    pub losses: u32,
}

impl Seat {
    pub fn is_done(&self) -> bool {
        self.result.is_some()
    }

    pub fn is_open(&self) -> bool {
        self.leases.is_empty() && !self.is_done()
    }
}

/// What a group hands on to the one that replaces it.
#[derive(Clone, Default)]
pub(super) struct Slot {
    /// Who plays, if not the version.
    pub baseline: Baseline,
    /// Its replies keep to no form, whatever the run's do.
    pub is_unconstrained: bool,
    /// Of the scenarios, when the slot opened.
    pub weights: Arc<[f64]>,
    /// Uniform groups that have held it.
    pub refills: u32,
    /// Counted by slot, because failures come back sooner than episodes, and so would bunch up in time.
    pub drops_in_a_row: u32,
}

pub(super) struct OpenGroup {
    pub task: Task,
    /// Fixed by its first lease.
    pub version: Option<Arc<Version>>,
    pub seats: Vec<Seat>,
    pub slot: Slot,
    /// The fault may be theirs, so a replay goes to another actor if there is one.
    pub failed_by: BTreeSet<ActorId>,
    pub scoring: Option<Scoring>,
}

impl OpenGroup {
    pub fn new(task: Task, size: usize, slot: Slot) -> Self {
        Self {
            task,
            version: None,
            seats: vec![Seat::default(); size],
            slot,
            failed_by: BTreeSet::new(),
            scoring: None,
        }
    }

    pub fn open_seats(&self) -> impl Iterator<Item = usize> {
        self.seats.iter().enumerate().filter(|(_, seat)| seat.is_open()).map(|(index, _)| index)
    }

    /// Each once for every seat that it owes.
    pub fn leases(&self) -> impl Iterator<Item = u64> {
        self.seats.iter().flat_map(|seat| seat.leases.iter().copied())
    }

    pub fn is_played(&self) -> bool {
        self.seats.iter().all(Seat::is_done)
    }

    pub fn is_suspect(&self) -> bool {
        self.losses() >= SUSPECT_AFTER
    }

    /// The most that any seat without a result has had.
    pub fn losses(&self) -> u32 {
        self.seats.iter().filter(|seat| !seat.is_done()).map(|seat| seat.losses).max().unwrap_or(0)
    }
}
