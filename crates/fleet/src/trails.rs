//! A trace for each group, from its opening to the step that trained it. The ledger reads no clock, so it only keeps a
//! journal, which becomes spans here.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use troupe_episode::{Fate, GroupId, Round, Split};
use troupe_proto::Task;
use troupe_service::traces::Span;

/// A line of the ledger's journal.
pub(super) enum Event {
    Opened(GroupId, Task),
    Lent {
        lease: u64,
        group: GroupId,
        actor: Arc<str>,
        episodes: usize,
        attempt: u32,
        version: u64,
    },
    Returned(u64, Ending),
    /// An attempt at an episode came to nothing, through a `failure` or a `loss`.
    SetBack(GroupId, &'static str),
    /// All its episodes are in, and it waits for its scorers.
    Played(GroupId),
    Closed(GroupId, Fate),
}

/// How a lease ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    /// With an episode or a failure, for each that it owed.
    Answered,
    HandedBack,
    Lost,
    Expired,
    /// Its episodes were no longer wanted from that actor.
    Revoked,
}

struct Trail {
    /// Once the group is played: its scoring, its wait for its step, and then that step. It is dropped first.
    stage: Span,
    group: Span,
}

impl Trail {
    fn end(self, outcome: &'static str) {
        self.stage.end("ok");
        self.group.end(outcome);
    }
}

#[derive(Default)]
pub(super) struct Trails {
    leases: HashMap<u64, Span>,
    groups: BTreeMap<GroupId, Trail>,
}

impl Trails {
    pub fn note(&mut self, event: Event) -> Option<()> {
        match event {
            Event::Opened(id, task) => {
                let mut group = Span::root("group");
                group.set("troupe.group", id.to_string());
                group.set("troupe.purpose", id.round.purpose.label());
                group.count("troupe.step", id.round.step);
                group.set("troupe.scenario", task.scenario);
                group.set("troupe.task", task.seed.to_string());
                self.groups.insert(id, Trail { stage: Span::default(), group });
            }
            Event::Lent { lease, group, actor, episodes, attempt, version } => {
                let mut span = self.groups.get(&group)?.group.call("lease");
                span.set("troupe.actor", actor);
                span.count("troupe.episodes", episodes);
                span.count("troupe.attempt", attempt);
                span.count("troupe.version", version);
                self.leases.insert(lease, span);
            }
            Event::Returned(lease, ending) => {
                let span = self.leases.remove(&lease)?;
                match ending {
                    Ending::Answered => span.end("answered"),
                    Ending::HandedBack => span.end("handed_back"),
                    Ending::Revoked => span.end("revoked"),
                    Ending::Lost => span.fail("lost"),
                    Ending::Expired => span.fail("expired"),
                }
            }
            Event::SetBack(id, cause) => self.groups.get_mut(&id)?.group.event("setback", "troupe.cause", cause),
            Event::Played(id) => {
                let trail = self.groups.get_mut(&id)?;
                trail.stage = trail.group.child("score");
            }
            Event::Closed(id, Fate::Failed(_)) => {
                let Trail { stage, group } = self.groups.remove(&id)?;
                stage.fail("dropped");
                group.fail("dropped");
            }
            Event::Closed(id, Fate::Refilled) => self.groups.remove(&id)?.end("refilled"),
            Event::Closed(id, Fate::Complete) if id.round.purpose == Split::Eval => {
                self.groups.remove(&id)?.end("evaluated");
            }
            Event::Closed(id, Fate::Complete) => {
                let trail = self.groups.get_mut(&id)?;
                std::mem::take(&mut trail.stage).end("ok");
                trail.stage = trail.group.child("queued");
            }
        }
        Some(())
    }

    /// What the actor of `lease` continues the trace from.
    pub fn traceparent(&self, lease: u64) -> String {
        self.leases.get(&lease).map(Span::traceparent).unwrap_or_default()
    }

    pub fn begin_step(&mut self, round: &Round) {
        for group in round.with_fate(Fate::Complete) {
            if let Some(trail) = self.groups.get_mut(&group.id) {
                std::mem::take(&mut trail.stage).end("ok");
                trail.stage = trail.group.child("step");
                trail.stage.count("troupe.step", round.id.step);
                trail.stage.count("troupe.staleness", round.id.step.saturating_sub(1 + group.version));
            }
        }
    }

    pub fn end_step(&mut self, round: &Round, describe: impl Fn(usize, &mut Span)) {
        for (place, group) in round.with_fate(Fate::Complete).enumerate() {
            if let Some(Trail { mut stage, group }) = self.groups.remove(&group.id) {
                describe(place, &mut stage);
                stage.end("ok");
                group.end("trained");
            }
        }
    }
}
