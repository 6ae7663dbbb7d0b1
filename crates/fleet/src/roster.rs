//! The connected actors, ordered so that the next one to lend to is found without a search.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use troupe_episode::{Episode, GroupId};
use troupe_proto::{ActorStatus, Hello};

use super::TICK;

/// About how many seconds a rate looks back.
const RATE_WINDOW: f64 = 60.0;
/// An actor is failing once this many groups have failed on it with no episode in between.
const FAILING_AFTER: usize = 3;

/// What the status and the metrics say of an actor.
pub(super) const STATES: [&str; 4] = ["idle", "working", "resting", "quarantined"];

/// One connection. An actor that dials again has another.
pub(super) type ActorId = u64;

/// Whether an actor is lent anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Standing {
    #[default]
    Ready,
    /// It held up a step or kept failing, and sits out until then.
    Resting(Duration),
    Quarantined,
}

#[derive(Default)]
pub(super) struct Actor {
    pub name: Arc<str>,
    release: String,
    pub capacity: usize,
    /// The episodes that it owes.
    pub load: usize,
    pub leases: BTreeSet<u64>,
    /// How many of those are of suspect groups.
    pub suspects: usize,
    pub standing: Standing,
    /// Rests that it has not yet made up for with leases delivered whole.
    pub lapses: u32,
    /// Of its latest lease.
    pub version: Option<u64>,
    /// The groups that have failed on it since its last episode, up to [`FAILING_AFTER`].
    failed: BTreeSet<GroupId>,
    output: Output,
}

/// Idle actors come first, and then those with the most room.
type Place = (bool, Reverse<usize>);

impl Actor {
    pub fn new(Hello { name, capacity, release, .. }: Hello, now: Duration) -> Self {
        let output = Output { joined: now, ..Output::default() };
        Self { name: name.into(), release, capacity: capacity as usize, output, ..Self::default() }
    }

    /// Counts an episode that the ledger has accepted.
    pub fn credit(&mut self, episode: &Episode, now: Duration) {
        let [episodes, tokens] = self.output.faded(now);
        self.output.recent = [episodes + 1.0, tokens + episode.completion_tokens() as f64];
        self.output.updated = now;
        self.output.episodes += 1;
        if self.is_failing() && matches!(self.standing, Standing::Resting(_)) {
            self.standing = Standing::Ready;
        }
        self.failed.clear();
    }

    /// Counts a failure. Those of one group count once, since its task may be their cause.
    pub fn debit(&mut self, group: GroupId) {
        if !self.is_failing() {
            self.failed.insert(group);
        }
    }

    pub fn is_failing(&self) -> bool {
        self.failed.len() >= FAILING_AFTER
    }

    /// Whether it has delivered an episode, and nothing but `group` has failed on it since.
    pub fn works_but_for(&self, group: GroupId) -> bool {
        self.last_episode().is_some() && self.failed.iter().all(|&failed| failed == group)
    }

    /// When it last delivered one.
    pub fn last_episode(&self) -> Option<Duration> {
        (self.output.episodes > 0).then_some(self.output.updated)
    }

    pub fn status(&self, now: Duration) -> ActorStatus {
        let age = (now - self.output.joined).max(TICK).as_secs_f64();
        let seconds = -RATE_WINDOW * (-age / RATE_WINDOW).exp_m1();
        let [episodes_per_second, tokens_per_second] = self.output.faded(now).map(|count| count / seconds);
        let state = match self.standing {
            Standing::Ready => usize::from(self.load > 0),
            Standing::Resting(_) => 2,
            Standing::Quarantined => 3,
        };
        ActorStatus {
            name: self.name.to_string(),
            release: self.release.clone(),
            state: STATES[state].into(),
            capacity: self.capacity as u32,
            load: self.load as u32,
            version: self.version,
            episodes: self.output.episodes,
            episodes_per_second,
            tokens_per_second,
        }
    }

    fn place(&self) -> Place {
        (self.load > 0, Reverse(self.capacity - self.load))
    }
}

/// What an actor has delivered.
#[derive(Default)]
struct Output {
    joined: Duration,
    episodes: u64,
    /// Episodes and tokens, each counting for less as it ages.
    recent: [f64; 2],
    updated: Duration,
}

impl Output {
    fn faded(&self, now: Duration) -> [f64; 2] {
        self.recent.map(|count| count * (-(now - self.updated).as_secs_f64() / RATE_WINDOW).exp())
    }
}

#[derive(Default)]
pub(super) struct Roster {
    actors: BTreeMap<ActorId, Actor>,
    index: Index,
}

#[derive(Default)]
struct Index {
    ready: BTreeSet<(Place, ActorId)>,
    /// Those of them that owe nothing.
    idle: usize,
    resting: BTreeSet<(Duration, ActorId)>,
}

impl Index {
    fn add(&mut self, id: ActorId, actor: &Actor) {
        match actor.standing {
            Standing::Ready => {
                self.ready.insert((actor.place(), id));
                self.idle += usize::from(actor.load == 0);
            }
            Standing::Resting(until) => _ = self.resting.insert((until, id)),
            Standing::Quarantined => {}
        }
    }

    fn remove(&mut self, id: ActorId, actor: &Actor) {
        match actor.standing {
            Standing::Ready => {
                self.ready.remove(&(actor.place(), id));
                self.idle -= usize::from(actor.load == 0);
            }
            Standing::Resting(until) => _ = self.resting.remove(&(until, id)),
            Standing::Quarantined => {}
        }
    }
}

impl Roster {
    pub fn add(&mut self, id: ActorId, actor: Actor) {
        self.index.add(id, &actor);
        self.actors.insert(id, actor);
    }

    pub fn remove(&mut self, id: ActorId) {
        if let Some(actor) = self.actors.remove(&id) {
            self.index.remove(id, &actor);
        }
    }

    pub fn get(&self, id: ActorId) -> Option<&Actor> {
        self.actors.get(&id)
    }

    pub fn change(&mut self, id: ActorId, change: impl FnOnce(&mut Actor)) {
        if let Some(actor) = self.actors.get_mut(&id) {
            self.index.remove(id, actor);
            change(actor);
            self.index.add(id, actor);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (ActorId, &Actor)> {
        self.actors.iter().map(|(&id, actor)| (id, actor))
    }

    /// How many actors may be lent to.
    pub fn ready(&self) -> usize {
        self.index.ready.len()
    }

    /// How many of those owe nothing.
    pub fn idle(&self) -> usize {
        self.index.idle
    }

    pub fn is_ready(&self, id: ActorId) -> bool {
        self.get(id).is_some_and(|actor| actor.standing == Standing::Ready)
    }

    /// Whether any other actor than `id` may be lent to.
    pub fn can_replace(&self, id: ActorId) -> bool {
        self.ready() > usize::from(self.is_ready(id))
    }

    /// The ready actors that are idle or have room for `episodes`, best first.
    pub fn with_room(&self, episodes: usize) -> impl Iterator<Item = (ActorId, &Actor)> {
        let fitting = self.index.ready.iter().take_while(move |((busy, Reverse(room)), _)| !busy || *room >= episodes);
        fitting.filter_map(|&(_, id)| Some((id, self.get(id)?)))
    }

    /// Ends the rests that are over, and the shortest one if nobody else could work.
    pub fn wake(&mut self, now: Duration) {
        while let Some(&(_, id)) = self.index.resting.first().filter(|(until, _)| *until <= now || self.ready() == 0) {
            self.end_rest(id);
        }
    }

    /// Ends the shortest rest of an actor that is not failing.
    pub fn wake_stand_in(&mut self) {
        let mut resting = self.index.resting.iter().map(|&(_, id)| id);
        if let Some(id) = resting.find(|&id| self.get(id).is_some_and(|actor| !actor.is_failing())) {
            self.end_rest(id);
        }
    }

    /// Makes an actor that is not quarantined ready.
    pub fn end_rest(&mut self, id: ActorId) {
        self.change(id, |actor| {
            if actor.standing != Standing::Quarantined {
                actor.standing = Standing::Ready;
            }
        });
    }
}
