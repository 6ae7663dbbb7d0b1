//! Which actor is lent which seats, and the record of what each owes.

use std::{collections::BTreeMap, time::Duration};

use troupe_episode::GroupId;
use troupe_proto::{EpisodeTicket, Lease, learner_message::Message};

use super::Ledger;
use crate::{
    roster::ActorId,
    trails::{Ending, Event},
};

/// A lease, as the ledger remembers it.
pub(super) struct Loan {
    pub actor: ActorId,
    pub group: GroupId,
    /// The seats that it has not answered.
    pub owed: Vec<usize>,
    is_suspect: bool,
    pub lent: Duration,
    pub renewed: Duration,
    /// From when its slowness counts: time in the environment's queue does not.
    pub timed_from: Duration,
}

/// Groups, most urgent first, and how many open seats they have.
#[derive(Default)]
pub(super) struct Queue {
    groups: BTreeMap<GroupId, usize>,
    seats: usize,
}

impl Queue {
    fn set(&mut self, id: GroupId, seats: usize) {
        let before = if seats == 0 { self.groups.remove(&id) } else { self.groups.insert(id, seats) };
        self.seats = self.seats + seats - before.unwrap_or(0);
    }
}

impl Ledger {
    /// Lends what can be lent, most urgent first, and returns every message that is due to an actor.
    /// A group stays on one actor, to share its prompt, unless others would be idle.
    pub(crate) fn lend(&mut self) -> Vec<(ActorId, Message)> {
        self.lend_open_seats();
        std::mem::take(&mut self.outbox)
    }

    pub(super) fn lend_open_seats(&mut self) {
        self.roster.wake(self.now);
        for suspect in [true, false] {
            while self.fatal.is_none() && self.lend_next(suspect).is_some() {}
        }
    }

    fn lend_next(&mut self, suspect: bool) -> Option<()> {
        let (&id, &open) = (if suspect { &self.suspects } else { &self.lendable }).groups.first_key_value()?;
        // A group stays whole, to share its prompt, unless that would leave actors idle.
        let share = open.min((self.lendable.seats + self.suspects.seats).div_ceil(self.roster.idle().max(1)));
        let group = self.groups.get(&id)?;
        let all_failed =
            group.failed_by.iter().filter(|&&actor| self.roster.is_ready(actor)).count() == self.roster.ready();
        let (holder, actor) = self.roster.with_room(share).find(|(holder, actor)| {
            (all_failed || !group.failed_by.contains(holder)) && !(suspect && actor.suspects > 0)
        })?;
        let seats = group.open_seats().take(share.min(actor.capacity)).collect();
        self.grant(holder, id, seats)
    }

    /// Lends `seats` of a group to an actor that has room for them.
    pub(super) fn grant(&mut self, holder: ActorId, id: GroupId, seats: Vec<usize>) -> Option<()> {
        let group = self.groups.get_mut(&id)?;
        let version = group.version.get_or_insert(self.newest.clone()?);
        let version = troupe_proto::Version { number: version.number, hash: version.weights.hash().to_vec() };
        self.next_id += 1;
        let (lease, is_suspect, now) = (self.next_id, group.is_suspect(), self.now);
        let ticket = |&index: &usize| {
            let seat = &mut group.seats[index];
            seat.leases.push(lease);
            let attempt = seat.failures + seat.losses + 1;
            EpisodeTicket { index: index as u32, seed: self.rules.episode_seed(id, index), attempt }
        };
        let episodes: Vec<_> = seats.iter().map(ticket).collect();
        if let Some((journal, actor)) = self.journal.as_mut().zip(self.roster.get(holder)) {
            let attempt = episodes.iter().map(|ticket| ticket.attempt).max().unwrap_or(1);
            let (actor, episodes, version) = (actor.name.clone(), episodes.len(), version.number);
            journal.push(Event::Lent { lease, group: id, actor, episodes, attempt, version });
        }
        self.roster.change(holder, |actor| {
            actor.load += seats.len();
            actor.leases.insert(lease);
            actor.suspects += usize::from(is_suspect);
            actor.version = Some(version.number);
        });
        let mut sampling = self.rules.sampling(id.round.purpose);
        sampling.constrained &= !group.slot.is_unconstrained;
        let message = Message::Lease(Lease {
            id: lease,
            incarnation: self.rules.run.incarnation,
            group: id.to_string(),
            task: Some(group.task.clone()),
            episodes,
            version: Some(version),
            sampling: Some(sampling),
            baseline: group.slot.baseline.into(),
            rank: id.rank(),
            seconds: self.rules.lease().as_secs_f64(),
            traceparent: String::new(),
        });
        self.outbox.push((holder, message));
        let loan = Loan { actor: holder, group: id, owed: seats, is_suspect, lent: now, renewed: now, timed_from: now };
        self.loans.insert(lease, loan);
        self.counts.leases += 1;
        self.requeue(id);
        Some(())
    }

    /// Ends a lease's debt of `seats`, and the lease itself with its last. The caller requeues the group.
    pub(super) fn settle(&mut self, lease: u64, seats: &[usize], ending: Ending) {
        let Some(loan) = self.loans.get_mut(&lease) else { return };
        loan.owed.retain(|index| !seats.contains(index));
        if let Some(group) = self.groups.get_mut(&loan.group) {
            seats.iter().for_each(|&index| group.seats[index].leases.retain(|&held| held != lease));
        }
        self.roster.change(loan.actor, |actor| {
            actor.load -= seats.len();
            if loan.owed.is_empty() {
                actor.leases.remove(&lease);
                actor.suspects -= usize::from(loan.is_suspect);
            }
        });
        if loan.owed.is_empty() {
            self.loans.remove(&lease);
            self.note(|| Event::Returned(lease, ending));
        }
    }

    /// Takes a lease back and tells its actor. Gives the group, and the seats that it owed.
    pub(super) fn revoke(&mut self, lease: u64, ending: Ending) -> Option<(GroupId, Vec<usize>)> {
        let Loan { actor, group, ref owed, .. } = *self.loans.get(&lease)?;
        let owed = owed.clone();
        self.settle(lease, &owed, ending);
        self.requeue(group);
        self.outbox.push((actor, Message::Revoke(lease)));
        Some((group, owed))
    }

    /// Brings the queues up to date with a group's seats.
    pub(super) fn requeue(&mut self, id: GroupId) {
        let (open, suspect) =
            self.groups.get(&id).map_or((0, false), |group| (group.open_seats().count(), group.is_suspect()));
        self.lendable.set(id, if suspect { 0 } else { open });
        self.suspects.set(id, if suspect { open } else { 0 });
    }
}
