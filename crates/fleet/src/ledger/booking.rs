//! What becomes of a lent seat: its episode, a failure, or the loss of whatever was playing it.

use std::{collections::BTreeSet, sync::Arc};

use tracing::warn;
use troupe_episode::{Episode, Fate, GroupId, Split};
use troupe_proto::{Baseline, EpisodeResult, episode_result::Outcome};

use super::{Fatal, Ledger, open_group::OpenGroup};
use crate::{
    episode_check::accept,
    roster::{Actor, ActorId, Standing},
    trails::{Ending, Event},
};

const MAX_FAILURES: u32 = 3;
/// Far more than bad luck gives one episode, yet an end to one that kills whatever plays it.
const MAX_LOSSES: u32 = 10;
const MAX_DROPS_IN_A_ROW: u32 = 10;

/// Why a seat came back without an episode.
pub(super) enum Setback {
    /// The episode ended in an error, or was refused.
    Failure(String),
    /// Its actor, its lease or its env-server went away, most likely through no fault of its own.
    Loss(String),
}

impl Ledger {
    /// Books a result. One that is not owed, such as a duplicate or one for a revoked lease, is ignored.
    pub(crate) fn record(&mut self, actor: ActorId, result: EpisodeResult) {
        if self.book(actor, result).is_none() {
            self.counts.results_ignored += 1;
        }
    }

    /// Takes back an actor's leases. If it did not leave of its own accord, `loss` says what happened.
    pub(crate) fn leave(&mut self, actor: ActorId, loss: Option<&str>) {
        let leases = self.roster.get(actor).map(|actor| actor.leases.clone()).unwrap_or_default();
        self.roster.remove(actor);
        let ending = if loss.is_some() { Ending::Lost } else { Ending::HandedBack };
        for lease in leases {
            if let Some(((group, seats), reason)) = self.revoke(lease, ending).zip(loss) {
                self.set_back(group, &seats, &Setback::Loss(reason.into()));
            }
        }
    }

    fn book(&mut self, actor: ActorId, result: EpisodeResult) -> Option<()> {
        let (lease, index) = (result.lease, result.index as usize);
        let loan = self.loans.get_mut(&lease).filter(|loan| loan.actor == actor && loan.owed.contains(&index))?;
        loan.renewed = self.now;
        let (id, turnaround, is_last) = (loan.group, self.now - loan.lent, loan.owed.len() == 1);
        self.settle(lease, &[index], Ending::Answered);

        let (player, group) = (self.roster.get(actor)?, self.groups.get(&id)?);
        if group.seats[index].is_done() {
            return None;
        }
        if let Some(Outcome::Failure(reason)) = result.outcome.as_ref().filter(|_| result.refused) {
            self.fatal =
                Some(Fatal::Refused(format!("task {} of `{}`: {reason}", group.task.seed, group.task.scenario)));
        }
        let name = Arc::clone(&player.name);
        let transcript = match &result.outcome {
            Some(Outcome::Episode(episode)) if self.rules.has_scorers => Some(episode.into()),
            _ => None,
        };
        match self.examine(player, id, group, result) {
            Ok(episode) => {
                self.note_turnaround(turnaround);
                self.roster.change(actor, |actor| {
                    actor.credit(&episode, self.now);
                    actor.lapses = actor.lapses.saturating_sub(u32::from(is_last));
                });
                let seat = &mut self.groups.get_mut(&id)?.seats[index];
                (seat.result, seat.transcript) = (Some((episode, name)), transcript);
                self.revoke_needless(id, index, lease);
                match self.groups.get(&id)?.is_played() {
                    false => self.requeue(id),
                    true if self.rules.has_scorers => self.offer_to_scorers(id),
                    true => self.complete(id),
                }
            }
            Err(setback) => {
                self.groups.get_mut(&id)?.failed_by.insert(actor);
                if matches!(setback, Setback::Failure(_)) {
                    self.roster.change(actor, |actor| actor.debit(id));
                    if self.roster.get(actor)?.is_failing() {
                        self.rest(actor, "its episodes keep failing");
                    }
                }
                self.set_back(id, &[index], &setback);
            }
        }
        Some(())
    }

    fn examine(
        &self,
        actor: &Actor,
        id: GroupId,
        group: &OpenGroup,
        result: EpisodeResult,
    ) -> Result<Episode, Setback> {
        let episode = match result.outcome {
            Some(Outcome::Episode(episode)) => episode,
            Some(Outcome::Failure(reason)) if result.lost => return Err(Setback::Loss(reason)),
            Some(Outcome::Failure(reason)) => return Err(Setback::Failure(reason)),
            None => return Err(Setback::Failure("the result was empty".into())),
        };
        let version = group.version.as_ref().filter(|_| group.slot.baseline == Baseline::Unspecified);
        let verdict = match version {
            Some(_) if result.model_hash != self.rules.model_hash() => Err("another base model played it"),
            Some(version) if result.version_hash != version.weights.hash() => Err("another version played it"),
            _ => accept(episode, &self.rules.sampling(id.round.purpose), version.map(|_| self.rules.player)),
        };
        verdict.map_err(|problem| {
            Setback::Failure(format!("the episode was refused, as {problem} (from actor {})", actor.name))
        })
    }

    /// Revokes the leases that owe nothing but done seats, now that `winner` has filled the one at `index`.
    fn revoke_needless(&mut self, id: GroupId, index: usize, winner: u64) {
        let Some(group) = self.groups.get(&id) else { return };
        let needless: BTreeSet<_> = (group.seats[index].leases.iter().chain([&winner]))
            .filter_map(|lease| Some((*lease, self.loans.get(lease)?)))
            .filter(|(_, loan)| loan.owed.iter().all(|&index| group.seats[index].is_done()))
            .map(|(lease, loan)| (lease, loan.actor))
            .collect();
        for (lease, actor) in needless {
            self.revoke(lease, Ending::Revoked);
            if lease < winner {
                self.rest(actor, "another actor overtook it");
            }
        }
    }

    /// Closes a group that has all its episodes and scores.
    pub(super) fn complete(&mut self, id: GroupId) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let mut episodes: Vec<_> =
            group.seats.iter_mut().filter_map(|seat| Some(&mut seat.result.as_mut()?.0)).collect();
        let is_wanted = (self.rules.review)(&mut episodes) || id.round.purpose == Split::Eval;
        let fate =
            if is_wanted || group.slot.refills >= self.rules.max_refills { Fate::Complete } else { Fate::Refilled };
        group.slot.drops_in_a_row = 0;
        self.close(id, fate);
    }

    /// Charges `setback` to `seats`, which are then lent again unless it is one too many.
    /// While a second actor plays a seat, it may yet succeed, so nothing is given up.
    pub(super) fn set_back(&mut self, id: GroupId, seats: &[usize], setback: &Setback) {
        self.note(|| Event::SetBack(id, if matches!(setback, Setback::Failure(_)) { "failure" } else { "loss" }));
        let Some(group) = self.groups.get_mut(&id) else { return };
        let mut exhausted = None;
        for &index in seats {
            let Some(seat) = group.seats.get_mut(index).filter(|seat| !seat.is_done()) else { continue };
            let (spent, reason) = match setback {
                Setback::Failure(reason) => {
                    self.counts.episodes_failed += 1;
                    seat.failures += u32::from(seat.is_open());
                    (seat.failures >= MAX_FAILURES, reason)
                }
                Setback::Loss(reason) => {
                    self.counts.episodes_lost += 1;
                    seat.losses += 1;
                    (seat.losses >= MAX_LOSSES, reason)
                }
            };
            if spent && seat.is_open() {
                exhausted = Some((seat.failures + seat.losses, reason));
            }
        }
        let Some((attempts, reason)) = exhausted else { return self.requeue(id) };
        if matches!(setback, Setback::Failure(_))
            && let Some(actor) = self.second_opinion(id)
        {
            self.roster.end_rest(actor);
            return self.requeue(id);
        }
        self.drop_group(id, &format!("after {attempts} attempts"), reason);
    }

    /// Gives a group up, and the run too if that keeps happening to its slot.
    pub(super) fn drop_group(&mut self, id: GroupId, when: &str, reason: &str) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let task = &group.task;
        warn!("dropped group {id} (task {} of `{}`) {when}: {reason}", task.seed, task.scenario);
        group.slot.drops_in_a_row += 1;
        if group.slot.drops_in_a_row == MAX_DROPS_IN_A_ROW {
            self.fatal = Some(Fatal::Broken(format!(
                "{MAX_DROPS_IN_A_ROW} groups in a row could not be played; the last: {reason}"
            )));
        }
        self.close(id, Fate::Failed(troupe_input::secrets::scrub(reason).into()));
    }

    /// An actor that should try a group before it is dropped, because those that it failed on may be at fault.
    /// There is none once a sound actor has failed it or all have tried, so a broken environment still stops the run.
    fn second_opinion(&self, id: GroupId) -> Option<ActorId> {
        let failed_by = &self.groups.get(&id)?.failed_by;
        let tried = || failed_by.iter().filter_map(|&actor| self.roster.get(actor));
        if tried().any(|actor| actor.works_but_for(id)) {
            return None;
        }
        let latest = tried().filter_map(Actor::last_episode).max();
        // A few bad tasks make a sound actor look failing until its other episodes end.
        let may_work = |actor: &Actor| !actor.is_failing() || actor.load > 0 || actor.last_episode() > latest;
        (self.roster.iter())
            .filter(|(id, actor)| !failed_by.contains(id) && actor.standing != Standing::Quarantined && may_work(actor))
            .max_by_key(|(_, actor)| (actor.standing == Standing::Ready, actor.last_episode()))
            .map(|(id, _)| id)
    }
}
