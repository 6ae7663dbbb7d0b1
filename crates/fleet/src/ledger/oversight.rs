//! Who may work for the run, and the account that it gives of itself.

use std::sync::Arc;

use tracing::warn;
use troupe_episode::{Fate, Round};
use troupe_proto::{Hello, LedgerStatus, RunStatus, WeightsStatus, learner_message::Message};

use super::Ledger;
use crate::{
    audit::Reading,
    roster::{Actor, ActorId, Standing},
    trails::Ending,
};

impl Ledger {
    pub(crate) fn join(&mut self, hello: Hello) -> ActorId {
        self.next_id += 1;
        let reason = self.quarantined.get(hello.name.as_str()).cloned();
        self.roster.add(self.next_id, Actor::new(hello, self.now));
        if let Some(reason) = reason {
            self.shut_out(self.next_id, reason);
        }
        self.next_id
    }

    /// How many actors may be lent to.
    pub(crate) fn ready_actors(&self) -> usize {
        self.roster.ready()
    }

    /// Holds each actor to the `divergences` of the episodes that it played, given for the round's complete groups.
    pub(crate) fn audit(&mut self, round: &Round, divergences: &[Vec<Option<f64>>]) {
        let mut readings = Vec::new();
        for (index, group) in round.with_fate(Fate::Complete).enumerate() {
            let (players, staleness) = (self.players.remove(&group.id), round.id.step - 1 - group.version);
            let scored = players.into_iter().flatten().zip(divergences.get(index).into_iter().flatten());
            let trusted = scored.filter(|(actor, _)| !self.quarantined.contains_key(actor));
            readings.extend(
                trusted.filter_map(|(actor, scored)| Some(Reading { actor, staleness, divergence: (*scored)? })),
            );
        }
        if self.rules.quarantine {
            for (name, reason) in self.auditor.observe(round.id.step, readings) {
                self.quarantine(name, reason);
            }
        }
    }

    /// All that the ledger knows of the run's status.
    pub(crate) fn status(&self) -> RunStatus {
        let bf16_bytes = self.newest.as_ref().map_or(0, |version| size_of_val(version.weights.values()) as u64);
        let leased = self.groups.values().filter(|group| group.leases().next().is_some()).count() as u64;
        let scoring = self.groups.values().filter(|group| group.is_played()).count() as u64;
        RunStatus {
            step: self.newest_number(),
            steps: self.rules.steps,
            actors: self.roster.iter().map(|(_, actor)| actor.status(self.now)).collect(),
            ledger: Some(LedgerStatus { waiting: self.groups.len() as u64 - leased, leased, scoring, ..self.counts }),
            room: Some(self.rules.room()),
            weights: Some(WeightsStatus { bf16_bytes, ..WeightsStatus::default() }),
            ..RunStatus::default()
        }
    }

    /// Quarantines every connection of that name, unless no other actor would be left.
    /// A name is a host and a process id. Episodes that it has already delivered are still trained.
    fn quarantine(&mut self, name: Arc<str>, reason: String) {
        if !self.roster.iter().any(|(_, actor)| actor.name != name && actor.standing != Standing::Quarantined) {
            return;
        }
        warn!("quarantined actor {name}: {reason}. Check its machine and its build, or set fleet.quarantine = false");
        let connections: Vec<_> =
            self.roster.iter().filter(|(_, actor)| actor.name == name).map(|(id, _)| id).collect();
        connections.into_iter().for_each(|id| self.shut_out(id, reason.clone()));
        self.quarantined.insert(name, reason);
    }

    fn shut_out(&mut self, id: ActorId, reason: String) {
        self.roster.change(id, |actor| actor.standing = Standing::Quarantined);
        let leases = self.roster.get(id).map(|actor| actor.leases.clone()).unwrap_or_default();
        leases.into_iter().for_each(|lease| _ = self.revoke(lease, Ending::Revoked));
        self.outbox.push((id, Message::Quarantine(reason)));
    }
}
