//! The learner's side of the fleet: the ledger, and the connections that feed it.
//!
//! It must not know the algorithm, the model or the run file. [`Rules`] says what to have played, and [`Fleet::take`]
//! gives each round once it is whole.

mod audit;
mod census;
mod connection;
mod demand;
mod episode_check;
mod ledger;
mod roster;
mod rules;
mod service;
mod tasks;
#[cfg(test)]
mod tests;
mod trails;
mod transfer;
mod version;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::bail;
use parking_lot::Mutex;
use tokio::{
    sync::{
        Notify,
        mpsc::{self, error::TrySendError},
        watch,
    },
    time::{self, Instant},
};
use tracing::warn;
use troupe_episode::{GroupId, Round, RoundId, Scoring, Split};
use troupe_input::InputError;
use troupe_proto::{Baseline, Hello, RunEnd, learner_message::Message};
use troupe_service::traces::Span;
use troupe_weights::Weights;

use self::{
    demand::{Cost, Demand},
    ledger::{Fatal, Ledger},
    roster::ActorId,
    trails::Trails,
    version::{Traffic, Version},
};
pub use self::{
    ledger::{Scored, Unscored},
    rules::{Player, Review, Rules},
    service::SERVICE_NAMES,
    tasks::Tasks,
};

/// The ledger's time passes in these.
const TICK: Duration = Duration::from_millis(100);
const RELEASE: &str = env!("CARGO_PKG_VERSION");

#[derive(Clone, Debug)]
enum Phase {
    Running,
    Ended(RunEnd),
    /// Stopped without ending: peers should dial again.
    Suspended,
}

struct State {
    ledger: Ledger,
    outboxes: HashMap<ActorId, mpsc::Sender<Message>>,
    /// When the learner started, or last lost an actor.
    disturbed: Instant,
    trails: Trails,
    demand: Demand,
    /// What the episodes of the step that is being trained cost, and when it was taken.
    training: Option<(Cost, Instant)>,
}

impl State {
    fn leave(&mut self, actor: ActorId, loss: Option<&str>) {
        self.outboxes.remove(&actor);
        self.ledger.leave(actor, loss);
        if loss.is_some() {
            self.disturbed = Instant::now();
        }
    }

    fn take(&mut self, id: RoundId) -> Result<Option<Round>, Fatal> {
        let round = self.ledger.take(id)?;
        if let Some(round) = round.as_ref().filter(|_| id.purpose == Split::Train) {
            self.trails.begin_step(round);
            self.training = Some((Cost::of(round.episodes()), Instant::now()));
        }
        Ok(round)
    }

    /// Sends what the ledger lends. It never waits for an actor: one that has stopped reading is let go.
    fn deliver(&mut self) {
        let messages = self.ledger.lend();
        self.ledger.read_journal().for_each(|event| _ = self.trails.note(event));
        for (actor, mut message) in messages {
            if let Message::Lease(lease) = &mut message {
                lease.traceparent = self.trails.traceparent(lease.id);
            }
            // A closed outbox belongs to an actor that is about to leave, which takes its leases back.
            if let Some(outbox) = self.outboxes.get(&actor)
                && let Err(TrySendError::Full(_)) = outbox.try_send(message)
            {
                let loss = "lost an actor that had stopped reading its leases";
                warn!("{loss}");
                self.leave(actor, Some(loss));
            }
        }
    }
}

/// Shares the ledger between the training loop and the actors' streams, and delivers what it lends.
pub struct Fleet {
    state: Mutex<State>,
    news: Notify,
    unscored: Notify,
    phase: watch::Sender<Phase>,
    traffic: Arc<Traffic>,
}

impl Fleet {
    /// One with no actors and no version yet.
    pub fn new(rules: Rules) -> Arc<Self> {
        Self::keeping(Ledger::new(rules))
    }

    fn keeping(ledger: Ledger) -> Arc<Self> {
        let state = Mutex::new(State {
            ledger,
            outboxes: HashMap::new(),
            disturbed: Instant::now(),
            trails: Trails::default(),
            demand: Demand::default(),
            training: None,
        });
        Arc::new(Self {
            state,
            news: Notify::new(),
            unscored: Notify::new(),
            phase: watch::Sender::new(Phase::Running),
            traffic: Arc::default(),
        })
    }

    /// How many actors may be lent to.
    pub fn actors(&self) -> usize {
        self.state.lock().ledger.ready_actors()
    }

    /// How many of a round's groups are complete, and how many are open.
    pub fn tally(&self, round: RoundId) -> (usize, usize) {
        self.state.lock().ledger.tally(round)
    }

    /// For how long no peer is known to have been dialling.
    pub fn undisturbed_for(&self) -> Duration {
        self.state.lock().disturbed.elapsed()
    }

    /// Makes `weights` the version that new groups are sampled from.
    pub fn publish(&self, number: u64, weights: Weights) {
        let mut state = self.state.lock();
        state.ledger.publish(number, weights);
        if let Some((played, taken)) = state.training.take() {
            state.demand.observe(played, taken.elapsed());
        }
    }

    /// How many fetches of weights there have been since this was last called, and the bytes of them all.
    pub fn take_syncs(&self) -> (u64, u64) {
        self.traffic.take_syncs()
    }

    /// Opens every step that the newest version is fresh enough for, with the scenarios' `weights` for each.
    pub fn open_steps(&self, weights: impl Fn(u64) -> Vec<f64>) {
        self.update(|state| state.ledger.open_steps(weights));
    }

    /// Opens an evaluation of `baseline`, or else of the newest version. It must be taken before the next is opened.
    /// If it `is_unconstrained`, its replies keep to no form.
    pub fn open_evaluation(&self, baseline: Baseline, is_unconstrained: bool) -> RoundId {
        self.update(|state| state.ledger.open_evaluation(baseline, is_unconstrained))
    }

    /// Waits until every slot of the round is filled, or the run must stop.
    pub async fn take(&self, id: RoundId) -> anyhow::Result<Round> {
        loop {
            let taken = self.state.lock().take(id);
            match taken {
                Ok(Some(round)) => return Ok(round),
                Ok(None) => self.news.notified().await,
                Err(Fatal::Broken(reason)) => bail!(reason),
                Err(Fatal::Refused(reason)) => bail!(InputError(reason)),
            }
        }
    }

    /// Waits for the most urgent group that has been played. It stays open until it is [`Self::scored`].
    pub async fn take_unscored(&self) -> Unscored {
        loop {
            let taken = self.state.lock().ledger.take_unscored();
            match taken {
                Some(group) => return group,
                None => self.unscored.notified().await,
            }
        }
    }

    /// Books what the scorers made of a group, and what that took.
    pub fn scored(&self, id: GroupId, scored: Scored, taken: Scoring) {
        self.update(|state| state.ledger.record_scores(id, scored, taken));
    }

    /// Takes note that a step has been trained. `divergences` says how far each episode of its complete groups was
    /// from the learner, and `describe` adds to the span of the group at a place among those.
    pub fn trained(&self, round: &Round, divergences: &[Vec<Option<f64>>], describe: impl Fn(usize, &mut Span)) {
        self.update(|state| {
            state.trails.end_step(round, describe);
            state.ledger.audit(round, divergences);
        });
    }

    /// Moves the ledger's time on, for ever. Ticks that are missed are not made up, so a learner that was frozen
    /// does not blame its actors for the silence.
    pub async fn keep_time(&self) {
        loop {
            time::sleep(TICK).await;
            self.update(|state| state.ledger.tick());
        }
    }

    /// Tells every peer that the run is over, because of `error` if there is one.
    pub fn end(&self, error: Option<String>) {
        self.phase.send_replace(Phase::Ended(RunEnd { error: error.unwrap_or_default() }));
    }

    /// Closes every stream.
    pub fn close(&self) {
        self.phase.send_modify(|phase| {
            if matches!(phase, Phase::Running) {
                *phase = Phase::Suspended;
            }
        });
        let mut state = self.state.lock();
        state.outboxes.clear();
        // The spans of unfinished groups end here, in time to be sent.
        state.trails = Trails::default();
    }

    /// Whether the run is over, rather than running or left to be resumed.
    pub fn has_ended(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Ended(_))
    }

    fn join(&self, hello: Hello) -> (ActorId, mpsc::Receiver<Message>) {
        // A lease and its revocation for each episode, twice over.
        let (outbox, outgoing) = mpsc::channel(4 * hello.capacity as usize + 64);
        self.update(|state| {
            let actor = state.ledger.join(hello);
            state.outboxes.insert(actor, outbox);
            (actor, outgoing)
        })
    }

    fn version(&self, hash: &[u8]) -> Option<Arc<Version>> {
        self.state.lock().ledger.version(hash)
    }

    fn is_running(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Running)
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        state.deliver();
        if state.ledger.has_news() {
            self.news.notify_one();
        }
        if state.ledger.has_unscored() {
            self.unscored.notify_one();
        }
        result
    }
}
