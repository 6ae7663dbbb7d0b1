//! The `troupe.v1.Learner` and `Monitor` services. Each kind of stream has a limit, past which a call is refused at once.

use std::{collections::HashMap, path::PathBuf, pin::Pin, sync::Arc};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_stream::Stream;
use tonic::{Request, Response, Status, Streaming, service::Routes};
use troupe_proto::{
    ActorMessage, AwaitEndRequest, Chunk, DescribeRunRequest, FetchFileRequest, FetchWeightsRequest, GetStatusRequest,
    LearnerMessage, MAX_MESSAGE_BYTES, PROTOCOL, Run, RunEnd, RunStatus,
    learner_server::{self, Learner, LearnerServer},
    monitor_server::{self, Monitor, MonitorServer},
};

use super::{Fleet, Phase, RELEASE, connection, transfer, version::Form};

/// For the health service.
pub const SERVICE_NAMES: [&str; 2] = [learner_server::SERVICE_NAME, monitor_server::SERVICE_NAME];
/// Each holds a file open, and more would only share the same link.
const MAX_FILE_FETCHES: usize = 256;

pub(super) type Responses<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

struct LearnerService {
    fleet: Arc<Fleet>,
    run: Run,
    files: HashMap<String, PathBuf>,
    actors: Limit,
    file_fetches: Limit,
    weight_fetches: Limit,
    followers: Limit,
}

impl Fleet {
    /// The two services, for actors that may fetch `files`: each one's hash and path.
    pub fn routes(self: &Arc<Self>, files: HashMap<String, PathBuf>) -> Routes {
        let (fleet, state) = (Arc::clone(self), self.state.lock());
        let (run, max_actors) = (state.ledger.rules.run.clone(), state.ledger.rules.max_actors);
        // An actor needs one of each, and so does an env-server that follows the run.
        let ample = max_actors.saturating_mul(2).saturating_add(256);
        let service = Arc::new(LearnerService {
            fleet,
            run,
            files,
            actors: Limit::new(max_actors, "actors (fleet.max_actors)"),
            file_fetches: Limit::new(MAX_FILE_FETCHES, "fetches of a file"),
            weight_fetches: Limit::new(ample, "fetches of weights"),
            followers: Limit::new(ample, "callers that await the end"),
        });
        Routes::new(LearnerServer::from_arc(Arc::clone(&service)).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(MonitorServer::from_arc(service))
    }
}

/// How many streams of one kind may be open.
struct Limit {
    places: Arc<Semaphore>,
    refusal: String,
}

impl Limit {
    fn new(most: usize, what: &str) -> Self {
        let places = Arc::new(Semaphore::new(most.min(Semaphore::MAX_PERMITS)));
        Self { places, refusal: format!("the learner is at its limit of {most} {what}") }
    }

    fn enter(&self) -> Result<OwnedSemaphorePermit, Status> {
        Arc::clone(&self.places).try_acquire_owned().map_err(|_| Status::resource_exhausted(&self.refusal))
    }
}

#[tonic::async_trait]
impl Learner for LearnerService {
    type FetchFileStream = Responses<Chunk>;
    type FetchWeightsStream = Responses<Chunk>;
    type WorkStream = Responses<LearnerMessage>;

    async fn describe_run(&self, request: Request<DescribeRunRequest>) -> Result<Response<Run>, Status> {
        match request.get_ref().protocol {
            PROTOCOL => Ok(Response::new(self.run.clone())),
            other => Err(Status::failed_precondition(format!(
                "the learner (release {RELEASE}) speaks protocol {PROTOCOL} and the actor {other}; install the same release of both"
            ))),
        }
    }

    async fn fetch_file(&self, request: Request<FetchFileRequest>) -> Result<Response<Responses<Chunk>>, Status> {
        let file = self.files.get(&request.get_ref().hash);
        let file = file.ok_or_else(|| Status::not_found("the run has no such file"))?;
        transfer::file(file, self.file_fetches.enter()?).await.map(Response::new)
    }

    async fn fetch_weights(&self, request: Request<FetchWeightsRequest>) -> Result<Response<Responses<Chunk>>, Status> {
        let FetchWeightsRequest { hash, held } = request.into_inner();
        let version = self.fleet.version(&hash).ok_or_else(transfer::not_needed)?;
        let place = self.weight_fetches.enter()?;
        Ok(Response::new(transfer::weights(version, &held, Arc::clone(&self.fleet.traffic), place)))
    }

    async fn work(&self, request: Request<Streaming<ActorMessage>>) -> Result<Response<Self::WorkStream>, Status> {
        connection::admit(&self.fleet, &self.run, self.actors.enter()?, request.into_inner()).await.map(Response::new)
    }

    async fn await_end(&self, _: Request<AwaitEndRequest>) -> Result<Response<RunEnd>, Status> {
        let _place = self.followers.enter()?;
        let mut phase = self.fleet.phase.subscribe();
        match phase.wait_for(|phase| !matches!(phase, Phase::Running)).await.as_deref() {
            Ok(Phase::Ended(end)) => Ok(Response::new(end.clone())),
            _ => Err(Status::unavailable("the learner has stopped, and can be resumed")),
        }
    }
}

#[tonic::async_trait]
impl Monitor for LearnerService {
    async fn get_status(&self, _: Request<GetStatusRequest>) -> Result<Response<RunStatus>, Status> {
        let mut status = RunStatus { release: RELEASE.into(), ..self.fleet.state.lock().ledger.status() };
        let weights = status.weights.get_or_insert_default();
        [weights.deltas, weights.snapshots] =
            [Form::Delta, Form::Snapshot].map(|form| Some(self.fleet.traffic.of(form)));
        Ok(Response::new(status))
    }
}
