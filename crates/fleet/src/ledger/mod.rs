//! The account of every group. It does no I/O and reads no clock, so its guarantees are tested without either:
//!
//! - A group leaves exactly once: complete, or dropped with a reason.
//! - A step owns fixed slots, which open once version `step − 1 − max_staleness` exists. Nothing is dropped for age.
//! - All of a group's episodes come from one version, and each one's seed from its place alone. So it does not matter
//!   which actor's result for a seat comes first.
//! - A failure is never an episode: it is played again. The third failure of its own drops the group, as does the
//!   tenth loss of whatever was playing it. Failures on actors that may be broken wait for a sounder one to try.
//!
//! Lending and booking take time logarithmic in the number of actors. Only a tick looks at every lease, and only
//! a group that is about to be dropped at every actor.

mod booking;
mod delays;
mod lending;
mod open_group;
mod oversight;
mod scoring;
#[cfg(test)]
pub(super) mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{Arc, Weak},
    time::Duration,
};

use troupe_episode::{Fate, GroupId, Played, Round, RoundId, Split};
use troupe_proto::{Baseline, LedgerStatus, Task, learner_message::Message};
use troupe_service::traces;
use troupe_weights::Weights;

pub use self::scoring::{Scored, Unscored};
use self::{
    lending::{Loan, Queue},
    open_group::{OpenGroup, Slot},
};
use super::{
    audit::Auditor,
    roster::{ActorId, Roster},
    rules::Rules,
    trails::{Ending, Event},
    version::Version,
};

pub(crate) struct Ledger {
    pub rules: Rules,
    /// The sum of the ticks so far.
    now: Duration,
    newest: Option<Arc<Version>>,
    /// Every version that a group may still need.
    versions: Vec<Weak<Version>>,
    /// The last step whose slots have opened.
    opened: u64,
    groups: BTreeMap<GroupId, OpenGroup>,
    /// The groups that have an open seat, but for the suspects, which wait apart so as not to hold up the others.
    lendable: Queue,
    suspects: Queue,
    /// Those that have been played, and not yet given to the scorers.
    unscored: BTreeSet<GroupId>,
    played: BTreeMap<RoundId, Vec<Played>>,
    loans: BTreeMap<u64, Loan>,
    /// How long the latest episodes took, from their lease to their result.
    turnarounds: VecDeque<Duration>,
    /// When an episode was last accepted, or none was owed.
    moved: Duration,
    /// Whether that is recent enough for the environment's queue to be why an actor is late.
    believes_queues: bool,
    roster: Roster,
    /// Who played each episode of the complete groups that have yet to be audited.
    players: BTreeMap<GroupId, Vec<Arc<str>>>,
    auditor: Auditor,
    /// Names, with their reasons.
    quarantined: BTreeMap<Arc<str>, String>,
    /// All but `waiting`, `leased` and `scoring`, which are counted when asked for.
    counts: LedgerStatus,
    outbox: Vec<(ActorId, Message)>,
    /// What has happened since it was last read, if groups are traced.
    journal: Option<Vec<Event>>,
    next_id: u64,
    fatal: Option<Fatal>,
}

/// Why the run must stop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Fatal {
    Broken(String),
    /// A mistake in its input.
    Refused(String),
}

impl Ledger {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            now: Duration::ZERO,
            newest: None,
            versions: Vec::new(),
            opened: 0,
            groups: BTreeMap::new(),
            lendable: Queue::default(),
            suspects: Queue::default(),
            unscored: BTreeSet::new(),
            played: BTreeMap::new(),
            loans: BTreeMap::new(),
            turnarounds: VecDeque::new(),
            moved: Duration::ZERO,
            believes_queues: true,
            roster: Roster::default(),
            players: BTreeMap::new(),
            auditor: Auditor::default(),
            quarantined: BTreeMap::new(),
            counts: LedgerStatus::default(),
            outbox: Vec::new(),
            journal: traces::is_on().then(Vec::new),
            next_id: 0,
            fatal: None,
        }
    }

    /// Makes `weights` the version that new groups are sampled from.
    pub(super) fn publish(&mut self, number: u64, weights: Weights) {
        let previous = self.newest.take().map(|version| version.weights.clone());
        let version = self.newest.insert(Arc::new(Version::new(number, weights, previous)));
        self.versions.retain(|version| version.strong_count() > 0);
        self.versions.push(Arc::downgrade(version));
        self.opened = self.opened.max(number);
    }

    pub(super) fn version(&self, hash: &[u8]) -> Option<Arc<Version>> {
        self.versions.iter().rev().filter_map(Weak::upgrade).find(|version| version.weights.hash() == hash)
    }

    /// Opens the slots of every step that the newest version is fresh enough for, with the scenarios' `weights` for each.
    pub(super) fn open_steps(&mut self, weights: impl Fn(u64) -> Vec<f64>) {
        let (slots, last) = (
            self.rules.tasks.groups_per_step,
            self.rules.steps.min(self.newest_number() + 1 + self.rules.max_staleness),
        );
        while self.opened < last {
            self.opened += 1;
            let round = RoundId { step: self.opened, purpose: Split::Train };
            let fresh = Slot { weights: weights(round.step).into(), ..Slot::default() };
            (0..slots).for_each(|slot| self.draw_group(GroupId { round, slot, draw: 0 }, fresh.clone()));
        }
    }

    /// Opens an evaluation of `baseline`, or else of the newest version. It must be taken before the next is opened.
    pub(super) fn open_evaluation(&mut self, baseline: Baseline, is_unconstrained: bool) -> RoundId {
        let round = RoundId { step: self.newest_number(), purpose: Split::Eval };
        self.played.insert(round, Vec::new());
        for (task, slot) in self.rules.tasks.held_out(self.rules.eval_tasks).into_iter().zip(0..) {
            let fresh = Slot { baseline, is_unconstrained, ..Slot::default() };
            self.open_group(GroupId { round, slot, draw: 0 }, task, 1, fresh);
        }
        round
    }

    /// Whether a round waits to be taken, or the run must stop.
    pub(super) fn has_news(&self) -> bool {
        self.fatal.is_some() || self.played.keys().any(|&round| !self.is_open(round))
    }

    /// The round, once none of its groups is open. An error says why the run must stop.
    pub(super) fn take(&mut self, id: RoundId) -> Result<Option<Round>, Fatal> {
        if let Some(reason) = &self.fatal {
            return Err(reason.clone());
        } else if self.is_open(id) {
            return Ok(None);
        }
        Ok(self.played.remove(&id).map(|mut groups| {
            groups.sort_by_key(|group| group.id);
            let round = Round { id, groups };
            let complete = round.with_fate(Fate::Complete).count() as u64;
            self.counts.queued -= complete;
            *(if id.purpose == Split::Eval { &mut self.counts.evaluated } else { &mut self.counts.trained }) +=
                complete;
            round
        }))
    }

    /// How many of a round's groups are complete, and how many are open.
    pub(super) fn tally(&self, round: RoundId) -> (usize, usize) {
        let complete = self.played.get(&round).into_iter().flatten().filter(|group| group.fate == Fate::Complete);
        let open = self.groups.range(GroupId { round, slot: 0, draw: 0 }..).take_while(|(id, _)| id.round == round);
        (complete.count(), open.count())
    }

    pub(super) fn read_journal(&mut self) -> impl Iterator<Item = Event> {
        self.journal.iter_mut().flat_map(|journal| journal.drain(..))
    }

    fn note(&mut self, event: impl FnOnce() -> Event) {
        if let Some(journal) = &mut self.journal {
            journal.push(event());
        }
    }

    fn is_open(&self, round: RoundId) -> bool {
        self.groups.range(GroupId { round, slot: 0, draw: 0 }..).next().is_some_and(|(group, _)| group.round == round)
    }

    fn newest_number(&self) -> u64 {
        self.newest.as_ref().map_or(0, |version| version.number)
    }

    fn draw_group(&mut self, id: GroupId, slot: Slot) {
        self.open_group(id, self.rules.tasks.train(id, &slot.weights), self.rules.group_size, slot);
    }

    fn open_group(&mut self, id: GroupId, task: Task, size: u32, slot: Slot) {
        self.note(|| Event::Opened(id, task.clone()));
        self.groups.insert(id, OpenGroup::new(task, size as usize, slot));
        self.counts.opened += 1;
        self.requeue(id);
    }

    /// Moves a group to its round, revokes what is still lent of it, and draws its slot again if it was dropped.
    fn close(&mut self, id: GroupId, fate: Fate) {
        let leases: BTreeSet<u64> = self.groups.get(&id).into_iter().flat_map(OpenGroup::leases).collect();
        leases.into_iter().for_each(|lease| _ = self.revoke(lease, Ending::Revoked));
        let Some(OpenGroup { task, version, seats, slot, scoring, .. }) = self.groups.remove(&id) else { return };
        self.requeue(id);
        self.note(|| Event::Closed(id, fate.clone()));
        let failures = seats.iter().map(|seat| seat.failures + seat.losses).sum();
        let results: Option<Vec<_>> = seats.into_iter().map(|seat| seat.result).collect();
        let (episodes, players) = results.into_iter().flatten().unzip();
        *(if fate == Fate::Complete { &mut self.counts.queued } else { &mut self.counts.dropped }) += 1;
        match (id.round.purpose, &fate) {
            // An evaluation is of fixed tasks, so it goes without one that fails.
            (Split::Eval, _) => {}
            (_, Fate::Complete) => _ = self.players.insert(id, players),
            _ => {
                let refills = slot.refills + u32::from(fate == Fate::Refilled);
                self.draw_group(GroupId { draw: id.draw + 1, ..id }, Slot { refills, ..slot });
            }
        }
        let version = version.map_or(0, |version| version.number);
        let task = troupe_episode::Task { scenario: task.scenario, seed: task.seed };
        self.played.entry(id.round).or_default().push(Played { id, task, version, episodes, failures, fate, scoring });
    }
}
