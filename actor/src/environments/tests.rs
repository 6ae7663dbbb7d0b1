use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::{Mutex, atomic::AtomicUsize},
};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::{Response, service::Routes};
use troupe_proto::{
    DescribeRequest, Description,
    environment_server::{Environment, EnvironmentServer},
};
use troupe_service::{Credentials, Door, net};

use super::*;

static UNTRACED: std::sync::LazyLock<Span> = std::sync::LazyLock::new(Span::default);

/// Opens every episode by saying its name and the episode's rank, and then goes on with `sequel`, if any.
/// Before that, it is full `refusals` times, or fails `failures` times.
#[derive(Default)]
struct Replica {
    name: &'static str,
    fingerprint: &'static str,
    refusals: usize,
    failures: usize,
    sequel: Option<Result<Observation, Status>>,
    calls: AtomicUsize,
}

#[tonic::async_trait]
impl Environment for Replica {
    type PlayStream = tokio_stream::Iter<std::vec::IntoIter<Result<Observation, Status>>>;

    async fn describe(&self, _: tonic::Request<DescribeRequest>) -> Result<Response<Description>, Status> {
        Ok(Response::new(Description { fingerprint: self.fingerprint.into(), ..Description::default() }))
    }

    async fn play(
        &self,
        requests: tonic::Request<Streaming<PlayRequest>>,
    ) -> Result<Response<Self::PlayStream>, Status> {
        let rank = requests.into_inner().message().await?.and_then(|request| request.rank);
        let waiting = Ok(Observation { waiting: true, ..Observation::default() });
        // It refuses both before and after it opens a stream.
        let answer = match self.calls.fetch_add(1, Ordering::Relaxed) {
            call if call < self.failures => Err(Status::internal("sick")),
            call if call >= self.refusals => Ok(Observation::say(self.name, format!("{rank:?}"))),
            call if call % 2 == 0 => return Err(Status::resource_exhausted("full")),
            _ => Err(Status::resource_exhausted("full")),
        };
        Ok(Response::new(tokio_stream::iter(
            [waiting, answer].into_iter().chain(self.sequel.clone()).collect::<Vec<_>>(),
        )))
    }
}

impl Replica {
    fn named(name: &'static str) -> Self {
        Self { name, ..Self::default() }
    }

    async fn serve(self) -> SocketAddr {
        self.serve_until(CancellationToken::new()).await.0
    }

    async fn serve_until(self, shutdown: CancellationToken) -> (SocketAddr, impl Future) {
        let listener = Door::default().listen("127.0.0.1:0", false).await.unwrap();
        let (address, routes) = (listener.local_addr().unwrap(), Routes::new(EnvironmentServer::new(self)));
        (address, tokio::spawn(Door::default().serve(listener, routes, &[], shutdown)))
    }
}

/// What every name resolves to. With no addresses, the look-up fails.
#[derive(Clone, Default)]
struct Zone(Arc<Mutex<Vec<SocketAddr>>>);

impl Resolve for Zone {
    async fn resolve(&self, _: &str, _: u16) -> io::Result<Vec<SocketAddr>> {
        Some(self.0.lock().unwrap().clone()).filter(|found| !found.is_empty()).ok_or(io::ErrorKind::NotFound.into())
    }
}

impl Zone {
    fn list(&self, addresses: &[SocketAddr]) -> &Self {
        *self.0.lock().unwrap() = addresses.into();
        self
    }

    fn environments(&self, env_timeout_seconds: f64) -> Environments {
        let target = Target { endpoint: net::endpoint("localhost:1").unwrap(), credentials: Credentials::default() };
        Environments::new(vec![target], &Run { env_timeout_seconds, ..Run::default() }, self.clone()).unwrap()
    }
}

/// Starts `count` episodes, and keeps them open, by the name of their server.
async fn start(environments: &Environments, count: usize) -> BTreeMap<String, Vec<Play>> {
    let mut plays = BTreeMap::<_, Vec<_>>::new();
    for _ in 0..count {
        let (play, opening) = environments.start(&Task::default(), 0, &UNTRACED).await.unwrap();
        plays.entry(opening.messages[0].role.clone()).or_default().push(play);
    }
    plays
}

/// Waits until episodes go to exactly the servers `names`.
async fn comes_to_use(environments: &Environments, names: &[&str]) {
    let settled = async {
        while !start(environments, 6).await.keys().eq(names) {
            sleep(Duration::from_millis(50)).await;
        }
    };
    timeout(Duration::from_secs(240), settled).await.expect("it hung");
}

#[tokio::test]
async fn episodes_go_to_the_least_loaded_server() {
    let servers = [Replica::named("a").serve().await, Replica::named("b").serve().await];
    let environments = Zone::default().list(&servers).environments(60.0);
    comes_to_use(&environments, &["a", "b"]).await;
    let mut open = start(&environments, 8).await;
    assert_eq!((open["a"].len(), open["b"].len()), (4, 4));
    open.remove("b");
    assert_eq!(start(&environments, 4).await["b"].len(), 4);
}

#[tokio::test]
async fn servers_join_die_and_leave_under_one_name() {
    let (zone, death) = (Zone::default(), CancellationToken::new());
    let environments = zone.environments(60.0);
    let (a, dead) = Replica::named("a").serve_until(death.clone()).await;
    let (b, c) = (Replica::named("b").serve().await, Replica::named("c").serve().await);
    environments.pool.wait_for(|survey| survey.complete && !survey.any_up).await;
    zone.list(&[a, b]);
    comes_to_use(&environments, &["a", "b"]).await;

    death.cancel();
    dead.await;
    assert!(start(&environments, 6).await.keys().eq(["b"]), "no episode fails for a server that is already dead");
    zone.list(&[c]);
    comes_to_use(&environments, &["c"]).await;

    zone.list(&[]);
    environments.pool.wait_for(|survey| survey.explain().contains("not found")).await;
    assert!(start(&environments, 1).await.contains_key("c"), "the resolver's failure is not the servers'");
}

#[tokio::test]
async fn a_server_that_is_frozen_or_has_another_fingerprint_gets_no_episode() {
    let frozen = Door::default().listen("127.0.0.1:0", false).await.unwrap();
    let other = Replica { fingerprint: "other", ..Replica::named("other") }.serve().await;
    let servers = [frozen.local_addr().unwrap(), other, Replica::named("right").serve().await];
    let environments = Zone::default().list(&servers).environments(60.0);
    environments.wait_until_ready().await.unwrap();
    assert!(start(&environments, 6).await.keys().eq(["right"]));

    let error = Zone::default().list(&[other]).environments(60.0).wait_until_ready().await.unwrap_err();
    assert!(error.0.contains("other tasks or scoring") && error.0.contains(&other.to_string()), "{error}");
}

#[tokio::test]
async fn a_full_server_is_waited_for_beyond_the_time_out() {
    // The pauses between this many refusals add up to more than the time-out.
    let crowded = Replica { refusals: 8, ..Replica::named("user") }.serve().await;
    let (environments, task) = (Zone::default().list(&[crowded]).environments(1.5), Task::default());
    tokio::select! {
        started = environments.start(&task, 7, &UNTRACED) => assert_eq!(started.unwrap().1, Observation::say("user", "Some(7)")),
        () = environments.lost() => panic!("it gave up"),
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_server_the_actor_gives_up_at_the_time_out() {
    let (environments, task, began) = (Zone::default().environments(60.0), Task::default(), Instant::now());
    tokio::select! {
        _ = environments.start(&task, 0, &UNTRACED) => panic!("it started"),
        () = environments.lost() => assert_eq!(began.elapsed().as_secs(), 60),
    }
}

#[tokio::test]
async fn a_server_whose_episodes_all_fail_gets_few() {
    let sick = Replica { failures: usize::MAX, ..Replica::named("sick") }.serve().await;
    let environments = Zone::default().list(&[sick, Replica::named("well").serve().await]).environments(60.0);
    let mut plays = Vec::new();
    for _ in 0..60 {
        environments.pool.wait_for(|survey| survey.complete).await;
        plays.extend(environments.start(&Task::default(), 0, &UNTRACED).await);
    }
    assert!((45..=58).contains(&plays.len()), "{}", plays.len());
}

#[tokio::test]
async fn a_server_that_recovers_gets_its_share_again() {
    let sequel = Some(Ok(Observation { done: true, ..Observation::default() }));
    let mended = Replica { failures: 2, sequel, ..Replica::named("mended") }.serve().await;
    let environments = Zone::default().list(&[mended, Replica::named("well").serve().await]).environments(60.0);
    let tried_again = async {
        loop {
            match environments.start(&Task::default(), 0, &UNTRACED).await {
                Ok((play, opening)) if opening.messages[0].role == "mended" => break play,
                _ => sleep(Duration::from_millis(50)).await,
            }
        }
    };
    let mut play = timeout(Duration::from_secs(240), tried_again).await.expect("it hung");
    play.ask(Request::Finish(Default::default()), &UNTRACED).await.unwrap();
    drop(play);
    assert_eq!(start(&environments, 8).await["mended"].len(), 4);
}

#[tokio::test]
async fn a_loss_is_known_by_its_status_and_not_by_the_environments_words() {
    for (end, lost) in [
        (None, true),
        (Some(Status::unavailable("Cancelling all calls")), true),
        (Some(Status::cancelled("")), true),
        (Some(Status::internal("the tool said: h2 protocol error; the server is stopping")), false),
        (Some(Status::unknown("OSError: missing grpc-status trailer")), false),
        (Some(Status::deadline_exceeded("operation was canceled")), false),
    ] {
        let server = Replica { sequel: end.map(Err), ..Replica::named("a") }.serve().await;
        let environments = Zone::default().list(&[server]).environments(60.0);
        let (mut play, _) = environments.start(&Task::default(), 0, &UNTRACED).await.unwrap();
        let error = play.ask(Request::Finish(Default::default()), &UNTRACED).await.unwrap_err();
        assert_eq!(error.is::<Loss>(), lost, "{error}");
    }
}
