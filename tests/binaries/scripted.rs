//! An environment that a test writes as one function, served on loopback.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use troupe_environment::{EnvError, Environment, Episode, Place, Rng, SERVICE_NAME, service_with_limit};
use troupe_proto::{Baseline, Description, Message, Observation, Reply, ReplyForm, Scenario, Split, Task};
use troupe_service::Door;

use crate::support::eventually;

/// One reply, and where it stands.
pub struct Call<'a> {
    pub task: &'a Task,
    pub reply: &'a Reply,
    /// From 1, within the episode.
    pub turn: usize,
    /// From 0, over all episodes.
    pub serial: usize,
}

#[expect(clippy::large_enum_variant, reason = "scripts read better without a box")]
pub enum Answer {
    Done(f64),
    Continue(f64, &'static str),
    Fail,
    /// Never answers.
    Hang,
    /// Exactly this.
    Say(Observation),
    /// Ends the episode with a reward, after a while.
    Slow(Duration, f64),
}

/// Everything about an environment but its answers.
#[derive(Clone)]
pub struct Stage {
    pub scenario: &'static str,
    /// Its form holds for every turn, and an assistant's message is the start of the first reply.
    pub opening: Observation,
    /// From the task, and how many episodes started before.
    pub prompt: fn(&Task, usize) -> String,
    /// Choices that only the first observation offers.
    pub menu: Option<fn(&Task) -> Vec<String>>,
    pub choices: &'static [&'static str],
    /// The reply of each of its own policies.
    pub random: Option<fn(&mut Rng) -> Reply>,
    pub heuristic: Option<fn(&Task) -> Reply>,
    pub eval_tasks: u64,
    pub fingerprint: &'static str,
    pub opaque: bool,
    /// How many episodes it holds at once.
    pub capacity: usize,
    /// Whether the others wait, or fail.
    pub queues: bool,
    /// Beyond this many, the service itself says that it is full.
    pub limit: usize,
}

impl Default for Stage {
    fn default() -> Self {
        Self {
            scenario: "only",
            opening: Observation::default(),
            prompt: |task, _| format!("Task {}", task.seed + if task.split() == Split::Eval { 50 } else { 0 }),
            menu: None,
            choices: &[],
            random: None,
            heuristic: None,
            eval_tasks: 5,
            fingerprint: "1",
            opaque: false,
            capacity: Semaphore::MAX_PERMITS,
            queues: true,
            limit: usize::MAX,
        }
    }
}

struct Shared {
    script: Box<dyn Fn(Call) -> Answer + Send + Sync>,
    stage: Stage,
    places: Arc<Semaphore>,
    starts: AtomicUsize,
    calls: AtomicUsize,
    hung: watch::Sender<bool>,
}

#[derive(Clone)]
pub struct Scripted {
    shared: Arc<Shared>,
    pub url: String,
}

impl Scripted {
    pub async fn serve(script: impl Fn(Call) -> Answer + Send + Sync + 'static) -> Self {
        Self::serve_with(Observation::default(), script).await
    }

    /// With the tools and the form of `opening`.
    pub async fn serve_with(opening: Observation, script: impl Fn(Call) -> Answer + Send + Sync + 'static) -> Self {
        Self::serve_on(Stage { opening, ..Stage::default() }, script).await
    }

    pub async fn serve_on(stage: Stage, script: impl Fn(Call) -> Answer + Send + Sync + 'static) -> Self {
        let listener = Door::default().listen("127.0.0.1:0", false).await.unwrap();
        let shared = Arc::new(Shared {
            script: Box::new(script),
            places: Arc::new(Semaphore::new(stage.capacity)),
            stage,
            starts: AtomicUsize::new(0),
            calls: AtomicUsize::new(0),
            hung: watch::Sender::new(false),
        });
        let scripted = Self { shared, url: Door::default().url(&listener).unwrap() };
        tokio::spawn(Door::default().serve(
            listener,
            Routes::new(service_with_limit(Arc::new(scripted.clone()), scripted.shared.stage.limit)),
            &[SERVICE_NAME],
            CancellationToken::new(),
        ));
        scripted
    }

    /// Waits until an episode hangs, which holds its step open.
    pub async fn hangs(&self) {
        drop(eventually(self.shared.hung.subscribe().wait_for(|hung| *hung)).await);
        self.shared.hung.send_replace(false);
    }
}

/// A reward that varies between replies, and depends on nothing else.
pub fn by_length(call: &Call) -> Answer {
    Answer::Done(-(call.reply.text.len() as f64))
}

#[tonic::async_trait]
impl Environment for Scripted {
    fn describe(&self) -> Description {
        let Stage { scenario, choices, random, heuristic, eval_tasks, fingerprint, opaque, .. } = self.shared.stage;
        let baselines = [random.map(|_| Baseline::Random), heuristic.map(|_| Baseline::Heuristic)];
        let scenarios = vec![Scenario { name: scenario.into(), train_tasks: 50, eval_tasks, weight: None }];
        Description {
            name: "scripted".into(),
            scenarios,
            reward_names: vec!["score".into()],
            fingerprint: fingerprint.into(),
            opaque,
            baselines: baselines.into_iter().flatten().map(Into::into).collect(),
            choices: choices.iter().map(|&choice| choice.into()).collect(),
            ..Description::default()
        }
    }

    async fn start_queued(&self, task: &Task, _: &Place) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let Shared { stage, places, starts, .. } = &*self.shared;
        let places = Arc::clone(places);
        let place = if stage.queues { places.acquire_owned().await.ok() } else { places.try_acquire_owned().ok() };
        let _place = place.ok_or_else(|| EnvError::Failed("the server is full".into()))?;
        let mut opening =
            stage.opening.clone().then("user", (stage.prompt)(task, starts.fetch_add(1, Ordering::Relaxed)));
        if opening.messages[0].role == "assistant" {
            opening.messages.rotate_left(1);
        }
        opening.form = stage.menu.map(|menu| ReplyForm::choices(menu(task))).or(opening.form);
        Ok((Box::new(Play { shared: Arc::clone(&self.shared), task: task.clone(), turn: 0, _place }), opening))
    }
}

struct Play {
    shared: Arc<Shared>,
    task: Task,
    turn: usize,
    _place: OwnedSemaphorePermit,
}

#[tonic::async_trait]
impl Episode for Play {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        self.turn += 1;
        let serial = self.shared.calls.fetch_add(1, Ordering::Relaxed);
        let (reward, messages) =
            match (self.shared.script)(Call { task: &self.task, reply: &reply, turn: self.turn, serial }) {
                Answer::Done(reward) => (reward, Vec::new()),
                Answer::Continue(reward, text) => (reward, vec![Message::new("user", text)]),
                Answer::Fail => return Err(EnvError::Failed("the script says so".into())),
                Answer::Say(observation) => return Ok(observation),
                Answer::Slow(pause, reward) => {
                    tokio::time::sleep(pause).await;
                    (reward, Vec::new())
                }
                Answer::Hang => {
                    self.shared.hung.send_replace(true);
                    std::future::pending().await
                }
            };
        let form = self.shared.stage.opening.form.clone();
        Ok(Observation { done: messages.is_empty(), messages, form, ..Default::default() }.reward("score", reward))
    }

    async fn finish(&mut self) -> Result<Observation, EnvError> {
        Ok(Observation::end().metric("finished_at", self.turn as f64))
    }

    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        match policy {
            Baseline::Heuristic => Some(self.shared.stage.heuristic?(&self.task)),
            _ => Some(self.shared.stage.random?(rng)),
        }
    }
}
