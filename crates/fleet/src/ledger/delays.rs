//! What the passing of time does: a lease without progress moves on, and a straggler is also lent to an idle actor.

use std::time::Duration;

use tracing::{debug, info, warn};
use troupe_proto::Progress;

use super::{Ledger, booking::Setback, open_group::OpenGroup};
use crate::{
    TICK,
    roster::{ActorId, Standing},
    trails::Ending,
};

/// A lease straggles once it has taken this many times as long as the median episode,
const STRAGGLES_AT: u32 = 3;
/// and at least this long, in which an actor can report that it waits for the environment.
const LEAST_PATIENCE: Duration = Duration::from_secs(2);
/// How many of the latest episodes that median is of.
const TURNAROUNDS: usize = 255;
/// After this many times a lease's term with no episode from anyone, a queue no longer excuses a lease.
const QUEUE_TERMS: u32 = 5;
const LONGEST_REST: Duration = Duration::from_secs(600);

impl Ledger {
    /// Renews those of the leases in `progress` that are the actor's.
    pub(crate) fn renew(&mut self, actor: ActorId, progress: &Progress) {
        let most = self.roster.get(actor).map_or(0, |actor| actor.capacity);
        let queued = if self.believes_queues { &progress.queued[..] } else { &[] };
        for (leases, queued) in [(&progress.leases[..], false), (queued, true)] {
            for lease in leases.iter().take(most) {
                if let Some(loan) = self.loans.get_mut(lease).filter(|loan| loan.actor == actor) {
                    *(if queued { &mut loan.timed_from } else { &mut loan.renewed }) = self.now;
                }
            }
        }
    }

    /// Lets one [`TICK`] pass.
    pub(crate) fn tick(&mut self) {
        self.now += TICK;
        self.expire_leases();
        // Work that nobody has comes first.
        self.lend_open_seats();
        if self.loans.is_empty() {
            self.moved = self.now;
        }
        let patience = self.patience();
        self.believes_queues = self.now - self.moved <= patience.max(self.rules.lease() * QUEUE_TERMS);
        if self.roster.idle() > 0 && self.fatal.is_none() {
            let late = self.loans.iter().filter(|(_, loan)| self.now - loan.timed_from > patience);
            let mut late: Vec<_> = late.map(|(&lease, loan)| (loan.group, lease)).collect();
            late.sort_unstable();
            for (_, lease) in late {
                while self.double(lease).is_some() {}
            }
        }
    }

    pub(super) fn note_turnaround(&mut self, turnaround: Duration) {
        self.moved = self.now;
        self.turnarounds.truncate(TURNAROUNDS - 1);
        self.turnarounds.push_front(turnaround);
    }

    /// Lends an actor that holds up the run nothing for a while, which doubles each time, if others can work.
    pub(super) fn rest(&mut self, id: ActorId, reason: &str) {
        if self.roster.is_ready(id) && self.roster.can_replace(id) {
            let (now, patience) = (self.now, self.patience());
            self.roster.change(id, |actor| {
                actor.lapses = (actor.lapses + 1).min(10);
                let rest = (patience * (1 << actor.lapses)).min(LONGEST_REST);
                actor.standing = Standing::Resting(now + rest);
                info!("actor {} gets no lease for {} s, as {reason}", actor.name, rest.as_secs());
            });
        }
    }

    /// How long a lease may take before it straggles.
    /// Until the first episode there is no median, so it is a lease's term.
    fn patience(&self) -> Duration {
        let mut turnarounds: Vec<_> = self.turnarounds.iter().copied().collect();
        let middle = turnarounds.len() / 2;
        let usual = (!turnarounds.is_empty()).then(|| *turnarounds.select_nth_unstable(middle).1 * STRAGGLES_AT);
        usual.unwrap_or(self.rules.lease()).max(LEAST_PATIENCE)
    }

    fn expire_leases(&mut self) {
        let term = self.rules.lease();
        let silent = self.loans.iter().map(|(&lease, loan)| (lease, loan.actor, self.now - loan.renewed));
        let silent: Vec<_> = silent.filter(|(.., silence)| *silence > term).collect();
        let mut told = None;
        for (lease, holder, silence) in silent {
            // The wait doubles with each loss, or actors that are all slow would pass a group round until it is dropped.
            let group = self.loans.get(&lease).and_then(|loan| self.groups.get(&loan.group));
            let wait = term.saturating_mul(2u32.saturating_pow(group.map_or(0, OpenGroup::losses)));
            if silence > wait && !self.roster.can_replace(holder) {
                self.roster.wake_stand_in();
            }
            let Some(actor) = self.roster.get(holder) else { continue };
            let reason = format!("actor {} made no progress in fleet.lease_seconds ({term:?})", actor.name);
            // Taking it from the only actor would just make that start again.
            let moves = self.roster.can_replace(holder);
            if (moves || silence <= term + TICK) && told.replace(holder) != Some(holder) {
                warn!("{reason}, and {}", if moves { "its episodes go to another" } else { "no other can take over" });
            }
            if moves && let Some((group, seats)) = self.revoke(lease, Ending::Expired) {
                self.counts.leases_expired += 1;
                self.rest(holder, "its lease expired");
                self.set_back(group, &seats, &Setback::Loss(reason));
            }
        }
    }

    /// Lends an idle actor seats that only `lease` is playing.
    fn double(&mut self, lease: u64) -> Option<()> {
        let loan = self.loans.get_mut(&lease)?;
        let (id, group) = (loan.group, self.groups.get(&loan.group).filter(|group| !group.is_suspect())?);
        let idle = || self.roster.with_room(usize::MAX);
        let (holder, actor) = idle().find(|(actor, _)| !group.failed_by.contains(actor)).or_else(|| idle().next())?;
        let is_alone = |&index: &usize| !group.seats[index].is_done() && group.seats[index].leases.len() == 1;
        let seats: Vec<_> = loan.owed.iter().copied().filter(is_alone).take(actor.capacity).collect();
        if seats.is_empty() {
            return None;
        }
        debug!("group {id} straggles, and is also lent to actor {}", actor.name);
        // If the second actor fails, the next is not asked at once.
        loan.timed_from = self.now;
        self.counts.leases_doubled += 1;
        self.grant(holder, id, seats)
    }
}
