//! A scorer behind the `troupe.v1.Scorer` service.

use std::{
    collections::HashMap,
    error::Error,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures_util::stream;
use parking_lot::Mutex;
use tokio::{net::lookup_host, sync::Semaphore, time::timeout};
use tonic::{Code, Status};
use troupe_environment::Servers;
use troupe_proto::{
    DescribeRequest, Description, MAX_MESSAGE_BYTES, Score, ScoreRequest, WAITING_EVERY, scorer_client::ScorerClient,
};
use troupe_remote::{Patience, Pauses, Reminder};
use troupe_service::{
    dial::{self, Channel},
    net,
};

use crate::{Group, Miss};

/// Groups that are sent at once. A function that is `async` works on them all.
const AT_ONCE: u32 = 256;
/// As for an episode.
const MAX_FAILURES: u32 = 3;
const MAX_LOSSES: u32 = 10;
/// A group that has been lost this often is sent alone, so that one which kills the server takes no other with it.
const SUSPECT_AFTER: u32 = 2;

type Client = ScorerClient<Channel>;

pub(crate) struct Served {
    pub servers: Arc<Servers>,
    pub description: Description,
    /// By a server's place and one of its addresses. A name may stand for several replicas.
    clients: Mutex<HashMap<(usize, SocketAddr), Client>>,
    turn: AtomicUsize,
    room: Semaphore,
    reminder: Reminder,
}

enum Setback {
    /// The server never took the group.
    Down(String),
    /// It went away while it had the group.
    Lost(String),
    Failed(String),
    Refused(String),
}

impl Served {
    pub fn new(servers: Arc<Servers>, description: Description) -> Self {
        let (clients, turn, reminder) = Default::default();
        Self { servers, description, clients, turn, room: Semaphore::new(AT_ONCE as usize), reminder }
    }

    /// Waits for one of `servers` to say what it scores.
    pub async fn describe(servers: Servers, patience: Patience) -> Result<Self, String> {
        let this = Self::new(Arc::new(servers), Description::default());
        let mut pauses = Pauses::new(patience, &this.reminder);
        let ask = |mut client: Client| async move {
            client
                .describe(DescribeRequest {})
                .await
                .map(tonic::Response::into_inner)
                .map_err(|it| classify(&it, false))
        };
        loop {
            match this.on_any(|client| within(this.servers.patience, ask(client))).await {
                Ok(description) => return Ok(Self::new(Arc::clone(&this.servers), description)),
                Err(Setback::Down(problem)) if pauses.after(problem.clone(), Duration::ZERO).await.is_ok() => {}
                Err(Setback::Down(why) | Setback::Lost(why) | Setback::Failed(why) | Setback::Refused(why)) => {
                    return Err(why);
                }
            }
        }
    }

    pub async fn score(&self, group: &Group, patience: Patience) -> Result<Vec<Score>, Miss> {
        let (mut pauses, mut failures, mut losses) = (Pauses::new(patience, &self.reminder), 0, 0);
        loop {
            let place = self.room.acquire_many(if losses < SUSPECT_AFTER { 1 } else { AT_ONCE }).await;
            let outcome = self.on_any(|client| self.attempt(client, group)).await;
            drop(place);
            failures += u32::from(matches!(outcome, Err(Setback::Failed(_))));
            losses += u32::from(matches!(outcome, Err(Setback::Lost(_))));
            match outcome {
                Ok(scores) => return Ok(scores),
                Err(Setback::Refused(why)) => return Err(Miss::Refused(why)),
                Err(Setback::Failed(why) | Setback::Lost(why)) if failures == MAX_FAILURES || losses == MAX_LOSSES => {
                    return Err(Miss::Failed(why));
                }
                Err(Setback::Failed(_)) => {}
                Err(Setback::Lost(_)) => pauses = Pauses::new(patience, &self.reminder),
                Err(Setback::Down(why)) => pauses.after(why, Duration::ZERO).await?,
            }
        }
    }

    /// Makes `call` on each server in turn, from the next in rotation, until one is not down.
    async fn on_any<T, F: Future<Output = Result<T, Setback>>>(
        &self,
        call: impl Fn(Client) -> F,
    ) -> Result<T, Setback> {
        let mut clients = self.resolve().await?;
        let first = self.turn.fetch_add(1, Ordering::Relaxed) % clients.len().max(1);
        clients.rotate_left(first);
        let mut down = format!("no name of {} has an address", self.servers.key);
        for (name, client) in clients {
            let blame = |why| format!("the scorer at {name}: {why}");
            match call(client).await {
                Ok(answer) => return Ok(answer),
                Err(Setback::Down(why)) => down = blame(why),
                Err(Setback::Lost(why)) => return Err(Setback::Lost(blame(why))),
                Err(Setback::Failed(why)) => return Err(Setback::Failed(blame(why))),
                Err(Setback::Refused(why)) => return Err(Setback::Refused(blame(why))),
            }
        }
        Err(Setback::Down(down))
    }

    /// A client for each address that the servers have now.
    async fn resolve(&self) -> Result<Vec<(&str, Client)>, Setback> {
        let (mut found, refused) = (Vec::new(), |error: troupe_input::InputError| Setback::Refused(error.0));
        for (place, (_, url)) in self.servers.urls.iter().enumerate() {
            let endpoint = net::endpoint(url).map_err(refused)?;
            let named = (dial::host(endpoint.uri()).to_owned(), endpoint.uri().port_u16().unwrap_or_default());
            let addresses = lookup_host(named).await.into_iter().flatten();
            found.extend(addresses.map(|address| ((place, address), endpoint.clone())));
        }
        found.sort_by_key(|(key, _)| *key);
        let mut clients = self.clients.lock();
        clients.retain(|key, _| found.iter().any(|(it, _)| it == key));
        let client = |(key, endpoint): &((usize, SocketAddr), _)| {
            if !clients.contains_key(key) {
                let channel = self.servers.credentials.dial_at(endpoint, key.1).map_err(refused)?;
                clients.insert(*key, ScorerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES));
            }
            Ok((self.servers.urls[key.0].0.as_str(), clients[key].clone()))
        };
        found.iter().map(client).collect()
    }

    async fn attempt(&self, mut client: Client, group: &Group) -> Result<Vec<Score>, Setback> {
        let request = |episode| ScoreRequest { episode: Some(episode), ..ScoreRequest::default() };
        let mut requests: Vec<_> = group.episodes.iter().cloned().map(request).collect();
        if let Some(first) = requests.first_mut() {
            (first.fingerprint, first.task) = (self.description.fingerprint.clone(), Some(group.task.clone()));
        }
        let patience = self.servers.patience.saturating_mul(requests.len() as u32);
        let call = async { client.score(stream::iter(requests)).await.map_err(|status| classify(&status, false)) };
        let (mut answers, mut limit) = (within(patience, call).await?.into_inner(), patience);
        loop {
            let late = format!("no scores in {patience:?}, which is env.timeout_seconds for each episode");
            match timeout(limit, answers.message()).await.map_err(|_| Setback::Failed(late))? {
                Ok(Some(answer)) if answer.waiting => limit = patience.saturating_add(WAITING_EVERY),
                Ok(Some(answer)) => return self.check(answer.episodes, group).map_err(Setback::Failed),
                Ok(None) => return Err(Setback::Lost("it left the group unscored".into())),
                Err(status) => return Err(classify(&status, true)),
            }
        }
    }

    fn check(&self, scores: Vec<Score>, group: &Group) -> Result<Vec<Score>, String> {
        let mut figures = scores.iter().flat_map(|score| score.rewards.iter().chain(&score.metrics));
        let mut names = scores.iter().flat_map(|score| score.rewards.keys());
        if scores.len() != group.episodes.len() {
            return Err(format!("it gave {} scores for {} episodes", scores.len(), group.episodes.len()));
        } else if let Some((name, value)) = figures.find(|(_, value)| !value.is_finite()) {
            return Err(format!("`{name}` is {value}, which is not finite"));
        } else if let Some(name) = names.find(|name| !self.description.reward_names.contains(name)) {
            return Err(format!("the reward `{name}` is not one that it declared"));
        }
        Ok(scores)
    }
}

async fn within<T>(patience: Duration, call: impl Future<Output = Result<T, Setback>>) -> Result<T, Setback> {
    timeout(patience, call).await.unwrap_or_else(|_| Err(Setback::Down(format!("no answer in {patience:?}"))))
}

fn classify(status: &Status, has_group: bool) -> Setback {
    let said = net::explain(status);
    // Only this side's transport errors have a source.
    let is_gone = status.source().is_some() || matches!(status.code(), Code::Unavailable | Code::Cancelled);
    match status.code() {
        _ if let Some(cause) = dial::refusal(status) => Setback::Refused(cause),
        _ if is_gone && has_group => Setback::Lost(said),
        _ if is_gone => Setback::Down(said),
        Code::Aborted => Setback::Down(said),
        Code::Unimplemented => Setback::Refused("it is no scorer; in Python, serve a troupe.Scorer".into()),
        Code::FailedPrecondition => Setback::Refused(said),
        _ => Setback::Failed(said),
    }
}
