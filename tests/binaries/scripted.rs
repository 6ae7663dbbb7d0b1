//! An environment that a test writes as one function, served on loopback.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use troupe_env_server::{EnvError, Environment, Episode, SERVICE_NAME, service};
use troupe_proto::{Description, Message, Observation, Reply, Scenario, Task};
use troupe_service::net;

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

pub enum Answer {
    Done(f64),
    Continue(f64, &'static str),
    Fail,
    /// Never answers.
    Hang,
}

struct Shared {
    script: Box<dyn Fn(Call) -> Answer + Send + Sync>,
    /// Its form holds for every turn.
    opening: Observation,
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
        let listener = net::listen("127.0.0.1:0", false).await.unwrap();
        let shared = Arc::new(Shared {
            script: Box::new(script),
            opening,
            calls: AtomicUsize::new(0),
            hung: watch::Sender::new(false),
        });
        let scripted = Self { shared, url: net::local_url(&listener).unwrap() };
        tokio::spawn(net::serve(
            listener,
            Routes::new(service(Arc::new(scripted.clone()))),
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
        let scenarios = vec![Scenario { name: "only".into(), train_tasks: 50, eval_tasks: 5, weight: None }];
        Description {
            name: "scripted".into(),
            scenarios,
            reward_names: vec!["score".into()],
            fingerprint: "1".into(),
            ..Default::default()
        }
    }

    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let opening = self.shared.opening.clone().then("user", format!("Task {}", task.seed));
        Ok((Box::new(Play { shared: Arc::clone(&self.shared), task: task.clone(), turn: 0 }), opening))
    }
}

struct Play {
    shared: Arc<Shared>,
    task: Task,
    turn: usize,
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
                Answer::Hang => {
                    self.shared.hung.send_replace(true);
                    std::future::pending().await
                }
            };
        let form = self.shared.opening.form.clone();
        Ok(Observation { done: messages.is_empty(), messages, form, ..Default::default() }.reward("score", reward))
    }

    async fn finish(&mut self) -> Result<Observation, EnvError> {
        Ok(Observation::end().metric("finished_at", self.turn as f64))
    }
}
