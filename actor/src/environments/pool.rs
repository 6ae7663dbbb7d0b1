//! Which env-servers there are, which of them are up, and which has the fewest of this actor's episodes.
//!
//! Names are resolved and servers are verified in the background, so one that is dead or frozen delays no episode.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    net::lookup_host,
    sync::{Notify, watch},
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep, timeout},
};
use tonic::{Code, Status, transport::Endpoint};
use tracing::{debug, info, warn};
use troupe_input::InputError;
use troupe_proto::{DescribeRequest, MAX_MESSAGE_BYTES, environment_client::EnvironmentClient};
use troupe_service::{
    Credentials,
    dial::{self, Channel},
    net::{self, Backoff},
};

use super::{streak::Streak, within};

/// A name is resolved again this often,
const RESOLVE_EVERY: Duration = Duration::from_secs(5);
/// and sooner after a failure or while none of its servers is up, but never more often than this.
const RESOLVE_PAUSE: Duration = Duration::from_secs(1);

/// A URL, whose name may stand for several servers, and what to show them.
pub(crate) struct Target {
    pub endpoint: Endpoint,
    pub credentials: Credentials,
}

/// Finds a name's addresses.
pub(crate) trait Resolve: Clone + Send + Sync + 'static {
    fn resolve(&self, host: &str, port: u16) -> impl Future<Output = io::Result<Vec<SocketAddr>>> + Send;
}

/// The system's resolver.
#[derive(Clone)]
pub(crate) struct Dns;

impl Resolve for Dns {
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok(lookup_host((host, port)).await?.collect())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Health {
    /// It is new, or has failed, and is being asked for its fingerprint.
    Unchecked,
    Up,
    /// It does not answer, for this reason.
    Down(String),
    /// It answers, and cannot serve this run, for this reason.
    Unfit(String),
}

/// One address of a target.
pub(super) struct Server {
    pub client: EnvironmentClient<Channel>,
    /// It has been full before, and the log has said so.
    pub was_full: AtomicBool,
    name: String,
    address: SocketAddr,
    health: watch::Sender<Health>,
    episodes: AtomicUsize,
    streak: Mutex<Streak>,
}

/// One episode's share of a server's load.
pub(super) struct Seat(pub Arc<Server>);

/// How things stand with all the targets.
#[derive(Default)]
pub(super) struct Survey {
    pub any_up: bool,
    /// No answer is outstanding.
    pub complete: bool,
    /// Why one of the servers is not up.
    problem: Option<String>,
    /// A target that has answered only with servers that cannot serve this run.
    pub unfit: Option<String>,
}

pub(super) struct Pool {
    shared: Arc<Shared>,
    /// Where the search for the least loaded begins, so that equals take turns. Locked while a seat is taken.
    next: Mutex<usize>,
    /// They end when the pool is dropped.
    _followers: JoinSet<()>,
}

struct Shared {
    /// Each target's servers, or why there are none. It also signals every change of health.
    groups: watch::Sender<Vec<Group>>,
    fingerprint: String,
    patience: Duration,
}

#[derive(Clone, Default)]
struct Group {
    servers: Vec<Arc<Server>>,
    /// Why the name gave no addresses the last time.
    unresolved: Option<String>,
}

impl Pool {
    pub fn new(
        targets: Vec<Target>,
        resolver: impl Resolve,
        fingerprint: String,
        patience: Duration,
    ) -> Result<Self, InputError> {
        let groups = watch::Sender::new(vec![Group::default(); targets.len()]);
        let (shared, mut followers) = (Arc::new(Shared { groups, fingerprint, patience }), JoinSet::new());
        for (index, target) in targets.into_iter().enumerate() {
            // What no address could mend is an error now.
            target.credentials.dial(&target.endpoint)?;
            followers.spawn(Arc::clone(&shared).follow(index, target, resolver.clone()));
        }
        Ok(Self { shared, next: Mutex::new(troupe_service::process::random() as u32 as usize), _followers: followers })
    }

    /// A seat on the least loaded server that is up, other than those `tried`.
    /// A sick one sits out its pause if any is well, even if that one is full.
    pub fn choose(&self, tried: &[Arc<Server>]) -> Option<Seat> {
        let groups = self.shared.groups.borrow();
        let mut open: Vec<_> = groups.iter().flat_map(|group| &group.servers).filter(|server| server.is_up()).collect();
        let (mut next, now) = (self.next.lock(), Instant::now());
        if open.iter().any(|server| !server.streak.lock().is_sick()) {
            open.retain(|server| !server.streak.lock().is_paused(now));
        }
        open.retain(|server| !tried.iter().any(|tried| Arc::ptr_eq(tried, server)));
        let first = next.checked_rem(open.len())?;
        *next = next.wrapping_add(1);
        open.rotate_left(first);
        let server = open.into_iter().min_by_key(|server| server.episodes.load(Ordering::Relaxed))?;
        server.episodes.fetch_add(1, Ordering::Relaxed);
        server.streak.lock().start(now);
        Some(Seat(Arc::clone(server)))
    }

    /// Waits until `is_news` holds.
    pub async fn wait_for(&self, is_news: impl Fn(&Survey) -> bool) {
        // The sender lives as long as `self`.
        drop(self.shared.groups.subscribe().wait_for(|groups| is_news(&Survey::of(groups))).await);
    }

    pub fn survey(&self) -> Survey {
        Survey::of(&self.shared.groups.borrow())
    }
}

impl Survey {
    /// Why no server is up, as the object of a sentence.
    pub fn explain(&self) -> String {
        self.problem.clone().unwrap_or_else(|| "the environment, which has not answered".into())
    }

    fn of(groups: &[Group]) -> Self {
        let mut survey = Self { complete: true, ..Self::default() };
        for Group { servers, unresolved } in groups {
            let (mut up, mut pending, mut unfit) = (false, servers.is_empty() && unresolved.is_none(), None);
            survey.problem = survey.problem.or_else(|| unresolved.clone());
            for server in servers {
                match &*server.health.borrow() {
                    Health::Up => up = true,
                    Health::Unchecked => pending = true,
                    Health::Down(problem) => survey.problem = survey.problem.or_else(|| Some(problem.clone())),
                    Health::Unfit(problem) => {
                        survey.problem = Some(problem.clone());
                        unfit = Some(problem.clone());
                    }
                }
            }
            survey.any_up |= up;
            survey.complete &= !pending;
            survey.unfit = survey.unfit.or(unfit.filter(|_| !up && !pending));
        }
        survey
    }
}

impl Shared {
    /// Keeps one group's servers those of its target's name. If the name stops resolving, they stay.
    async fn follow(self: Arc<Self>, index: usize, target: Target, resolver: impl Resolve) {
        let (uri, failed) = (target.endpoint.uri(), Arc::new(Notify::new()));
        let (mut watchers, mut servers) = (JoinSet::new(), Vec::<(Arc<Server>, AbortHandle)>::new());
        loop {
            let unresolved = match resolver.resolve(dial::host(uri), uri.port_u16().unwrap_or_default()).await {
                Ok(addresses) if !addresses.is_empty() => {
                    // Episodes that are open on a server that has left may still finish.
                    for (_, watcher) in servers.extract_if(.., |(server, _)| !addresses.contains(&server.address)) {
                        watcher.abort();
                    }
                    let mut problem = None;
                    for address in addresses {
                        if servers.iter().any(|(server, _)| server.address == address) {
                            continue;
                        }
                        match Server::new(&target, address) {
                            Ok(server) => {
                                let watch = Arc::clone(&self).watch(Arc::clone(&server), Arc::clone(&failed));
                                servers.push((server, watchers.spawn(watch)));
                            }
                            Err(error) => problem = Some(error.0),
                        }
                    }
                    problem
                }
                Ok(_) => Some("its name has no address".into()),
                Err(error) => Some(error.to_string()),
            };
            while watchers.try_join_next().is_some() {}
            let group = Group {
                servers: servers.iter().map(|(server, _)| Arc::clone(server)).collect(),
                unresolved: unresolved.map(|problem| format!("the environment at {uri}: {problem}")),
            };
            self.groups.send_modify(|groups| groups[index] = group);

            sleep(RESOLVE_PAUSE).await;
            if servers.iter().any(|(server, _)| server.is_up()) {
                drop(timeout(RESOLVE_EVERY - RESOLVE_PAUSE, failed.notified()).await);
            }
        }
    }

    /// Verifies `server` at first, after each failure, and for as long as it is not up.
    async fn watch(self: Arc<Self>, server: Arc<Server>, failed: Arc<Notify>) {
        let (mut backoff, mut last) = (Backoff::default(), Health::Unchecked);
        loop {
            let health = self.verify(&server).await;
            match (&last, &health) {
                (Health::Up, Health::Down(problem)) => {
                    warn!("lost {problem}");
                    failed.notify_one();
                }
                (Health::Unfit(_), Health::Unfit(_)) | (Health::Up, Health::Up) => {}
                (_, Health::Unfit(problem)) => warn!("will not use {problem}"),
                (Health::Unchecked, Health::Up) => debug!("the environment at {} is up", server.name),
                (_, Health::Up) => info!("the environment at {} is up", server.name),
                _ => {}
            }
            last = health.clone();
            server.health.send_replace(health);
            self.groups.send_modify(|_| ());
            match last {
                Health::Up => {
                    backoff = Backoff::default();
                    drop(server.health.subscribe().wait_for(|health| *health != Health::Up).await);
                }
                Health::Unfit(_) => sleep(RESOLVE_EVERY).await,
                _ => backoff.wait().await,
            }
        }
    }

    async fn verify(&self, server: &Server) -> Health {
        match within(self.patience, server.client.clone().describe(DescribeRequest {})).await {
            Ok(description) if description.get_ref().fingerprint == self.fingerprint => Health::Up,
            Ok(_) => Health::Unfit(server.say(
                "it serves other tasks or scoring than the learner's; start both with the same run file, data and seed",
            )),
            Err(status) if let Some(cause) = dial::refusal(&status) => Health::Unfit(server.say(&cause)),
            Err(status) if matches!(status.code(), Code::FailedPrecondition | Code::Unimplemented) => {
                Health::Unfit(server.blame(&status))
            }
            Err(status) => Health::Down(server.say(&dial::explain_first_call(&status))),
        }
    }
}

impl Server {
    fn new(target: &Target, address: SocketAddr) -> Result<Arc<Self>, InputError> {
        let (uri, channel) = (target.endpoint.uri(), target.credentials.dial_at(&target.endpoint, address)?);
        Ok(Arc::new(Self {
            client: EnvironmentClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES),
            was_full: AtomicBool::new(false),
            name: if dial::host(uri) == address.ip().to_string() {
                uri.to_string()
            } else {
                format!("{uri} ({address})")
            },
            address,
            health: watch::Sender::new(Health::Unchecked),
            episodes: AtomicUsize::new(0),
            streak: Mutex::default(),
        }))
    }

    /// Notes that an episode was played to its end.
    pub fn succeeded(&self) {
        *self.streak.lock() = Streak::default();
    }

    /// Notes that an episode was not, and gives it no more until it has shown its fingerprint again.
    pub fn failed(&self) {
        self.streak.lock().fail(Instant::now());
        self.health.send_if_modified(|health| {
            let was_up = *health == Health::Up;
            if was_up {
                *health = Health::Unchecked;
            }
            was_up
        });
    }

    pub fn blame(&self, status: &Status) -> String {
        self.say(&net::explain(status))
    }

    fn say(&self, problem: &str) -> String {
        format!("the environment at {}: {problem}", self.name)
    }

    fn is_up(&self) -> bool {
        *self.health.borrow() == Health::Up
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.episodes.fetch_sub(1, Ordering::Relaxed);
    }
}
