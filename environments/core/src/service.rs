//! The `troupe.v1.Environment` service.
//!
//! Whatever goes wrong in an episode, a panic included, ends its own stream with an error status. It is never a
//! score, and never touches another episode.

use std::{
    any::Any,
    error::Error,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};
use troupe_input::secrets;
use troupe_proto::{
    DescribeRequest, Description, MAX_MESSAGE_BYTES, Observation, PlayRequest, WAITING_EVERY,
    environment_server::{self, EnvironmentServer},
    play_request::Request::{Baseline, Finish, Reply, Task},
};
use troupe_service::metrics::Counted;

use crate::{
    EnvError, Environment, Place, Rng,
    metrics::{self, FINISH, METRICS, START, STEP},
};

/// The service's name in health checks and reflection.
pub const SERVICE_NAME: &str = environment_server::SERVICE_NAME;

/// The episodes that [`service()`] holds at once. It refuses more with `RESOURCE_EXHAUSTED`.
const MAX_OPEN_EPISODES: usize = 10_000;

/// A larger request is refused with `OUT_OF_RANGE`, from its length alone.
pub const MAX_REQUEST_BYTES: usize = 8 << 20;

type Client = mpsc::Sender<Result<Observation, Status>>;

/// Serves `env` over gRPC.
pub fn service(env: Arc<dyn Environment>) -> EnvironmentServer<EnvironmentService> {
    service_with_limit(env, MAX_OPEN_EPISODES)
}

/// Serves `env` over gRPC, with at most `limit` episodes open at once.
pub fn service_with_limit(env: Arc<dyn Environment>, limit: usize) -> EnvironmentServer<EnvironmentService> {
    metrics::expose();
    let room = Arc::new(Semaphore::new(limit.min(Semaphore::MAX_PERMITS)));
    EnvironmentServer::new(EnvironmentService { env, limit, room })
        .max_decoding_message_size(MAX_REQUEST_BYTES)
        .max_encoding_message_size(MAX_MESSAGE_BYTES)
}

/// The handler inside [`service()`].
pub struct EnvironmentService {
    env: Arc<dyn Environment>,
    limit: usize,
    room: Arc<Semaphore>,
}

impl From<EnvError> for Status {
    fn from(error: EnvError) -> Self {
        let code = match error {
            EnvError::UnknownTask(_) => Code::NotFound,
            EnvError::Failed(_) => Code::Internal,
            EnvError::Refused(_) => Code::FailedPrecondition,
        };
        Self::new(code, secrets::scrub(&error.to_string()))
    }
}

#[tonic::async_trait]
impl environment_server::Environment for EnvironmentService {
    type PlayStream = ReceiverStream<Result<Observation, Status>>;

    async fn describe(&self, _: Request<DescribeRequest>) -> Result<Response<Description>, Status> {
        self.env.settle().await.map_err(|error| match Status::from(error) {
            refusal if refusal.code() == Code::FailedPrecondition => refusal,
            failure => Status::unavailable(failure.message()),
        })?;
        Ok(Response::new(catch_unwind(AssertUnwindSafe(|| self.env.describe())).map_err(panicked)?))
    }

    async fn play(&self, request: Request<Streaming<PlayRequest>>) -> Result<Response<Self::PlayStream>, Status> {
        let full = |_| Status::resource_exhausted(format!("it is at its limit of {} open episodes", self.limit));
        let permit = self.room.clone().try_acquire_owned().inspect_err(|_| _ = METRICS.refused.inc()).map_err(full)?;
        let (client, observations) = mpsc::channel(1);
        let done = Arc::new(AtomicBool::new(false));
        // The episode has a task to itself, so that this one outlives a panic and can report it.
        let mut episode = tokio::spawn(play(self.env.clone(), request.into_inner(), client.clone(), Arc::clone(&done)));
        tokio::spawn(async move {
            let _open = (permit, Counted::new(&METRICS.open_episodes));
            let outcome = tokio::select! {
                outcome = &mut episode => outcome,
                () = client.closed() => {
                    episode.abort();
                    Ok(Ok(()))
                }
            };
            let count = match (&outcome, done.load(Ordering::Relaxed)) {
                (Ok(Ok(())), true) => &METRICS.done,
                (Ok(Ok(())), false) => &METRICS.abandoned,
                _ => &METRICS.failed,
            };
            count.inc();
            let status = match outcome {
                Ok(Ok(())) => return,
                Ok(Err(status)) => status,
                Err(error) => {
                    error.try_into_panic().map_or(Status::unavailable("the server is stopping"), |p| panicked(p).into())
                }
            };
            if status.code() == Code::Internal {
                tracing::warn!("{}", status.message());
            }
            let _ = client.send(Err(status)).await;
        });
        Ok(Response::new(ReceiverStream::new(observations)))
    }
}

/// Plays one episode until it is done or the client stops.
async fn play(
    env: Arc<dyn Environment>,
    mut requests: Streaming<PlayRequest>,
    client: Client,
    is_done: Arc<AtomicBool>,
) -> Result<(), Status> {
    let Some(PlayRequest { request: Some(Task(task)), rank, traceparent, .. }) = requests.message().await? else {
        return Err(Status::invalid_argument("a Play stream must open with a task"));
    };
    let place = Place::new(rank.unwrap_or_default());
    let notices = Notices { place: &place, client: rank.map(|_| &client) };
    let (mut episode, mut observation) =
        START.measure(&traceparent, notices.during(env.start_queued(&task, &place))).await?;
    loop {
        if let Some((name, value)) =
            observation.rewards.iter().chain(&observation.metrics).find(|(_, value)| !value.is_finite())
        {
            return Err(
                EnvError::Failed(format!("the reward or metric `{name}` is {value}, which is not finite")).into()
            );
        }
        let done = observation.done;
        // Before the client hears, since it may leave at once.
        is_done.store(done, Ordering::Relaxed);
        METRICS.malformed.inc_by(observation.malformed.into());
        if client.send(Ok(observation)).await.is_err() || done {
            return Ok(());
        }
        let PlayRequest { request, traceparent, .. } = match requests.message().await {
            Ok(Some(request)) => request,
            // Only an error of the connection has a source.
            Err(status) if status.source().is_none() && status.code() != Code::Cancelled => return Err(status),
            _ => return Ok(()),
        };
        observation = match request {
            Some(Reply(reply)) => STEP.measure(&traceparent, notices.during(episode.step(reply.parted()))).await?,
            Some(Baseline(turn)) => {
                let missing =
                    || Status::unimplemented(format!("the environment has no {} policy", turn.policy().label()));
                let reply = episode.baseline(turn.policy(), &mut Rng::new(turn.seed)).ok_or_else(missing)?;
                let answer = STEP.measure(&traceparent, notices.during(episode.step(reply.clone()))).await?;
                Observation { baseline_reply: Some(reply), ..answer }
            }
            Some(Finish(_)) => {
                Observation { done: true, ..FINISH.measure(&traceparent, notices.during(episode.finish())).await? }
            }
            Some(Task(_)) => return Err(Status::invalid_argument("a Play stream carries one task; open another")),
            None => return Err(Status::invalid_argument("expected a reply, but the request is empty")),
        };
    }
}

/// Tells a client that its episode is waiting.
struct Notices<'a> {
    place: &'a Place,
    /// `None` if it gave no rank, and so would take a notice for an answer.
    client: Option<&'a Client>,
}

impl Notices<'_> {
    async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        let Some(client) = self.client else { return work.await };
        let remind = async {
            loop {
                self.place.until_waiting().await;
                drop(client.send(Ok(Observation { waiting: true, ..Observation::default() })).await);
                tokio::time::sleep(WAITING_EVERY).await;
            }
        };
        tokio::select! {
            biased;
            result = work => result,
            never = remind => never,
        }
    }
}

fn panicked(payload: Box<dyn Any + Send>) -> EnvError {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    EnvError::Failed(format!("it panicked: {}", text.unwrap_or("no message")))
}
