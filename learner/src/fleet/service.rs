//! The `troupe.v1.Learner` service.

use std::{pin::Pin, sync::Arc};

use tokio_stream::{Stream, StreamExt, wrappers::UnboundedReceiverStream};
use tokio_util::io::ReaderStream;
use tonic::{Request, Response, Status, Streaming};
use tracing::{debug, info, warn};
use troupe_model::StoredFile;
use troupe_proto::{
    ActorMessage, AwaitEndRequest, Chunk, DescribeRunRequest, FetchFileRequest, FetchWeightsRequest, Hello,
    LearnerMessage, MAX_MESSAGE_BYTES, PROTOCOL, Run, RunEnd,
    actor_message::Message,
    episode_result::Outcome,
    learner_server::{self, Learner, LearnerServer},
};
use troupe_service::net;

use super::{ActorId, Fleet, Phase};

pub(crate) const SERVICE_NAME: &str = learner_server::SERVICE_NAME;
const CHUNK_BYTES: usize = 1 << 20;

type Responses<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

pub(crate) struct LearnerService {
    fleet: Arc<Fleet>,
    run: Run,
    files: Vec<StoredFile>,
}

pub(crate) fn service(fleet: Arc<Fleet>, run: Run, files: Vec<StoredFile>) -> LearnerServer<LearnerService> {
    LearnerServer::new(LearnerService { fleet, run, files }).max_decoding_message_size(MAX_MESSAGE_BYTES)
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
                "the learner speaks protocol {PROTOCOL} and the actor {other}; install the same release of both"
            ))),
        }
    }

    async fn fetch_file(&self, request: Request<FetchFileRequest>) -> Result<Response<Responses<Chunk>>, Status> {
        let file = self.files.iter().find(|file| file.hash == request.get_ref().hash);
        let file =
            tokio::fs::File::open(&file.ok_or_else(|| Status::not_found("the run has no such file"))?.path).await?;
        let chunks = ReaderStream::with_capacity(file, CHUNK_BYTES).map(|data| Ok(Chunk { data: data? }));
        Ok(Response::new(Box::pin(chunks)))
    }

    async fn fetch_weights(&self, request: Request<FetchWeightsRequest>) -> Result<Response<Responses<Chunk>>, Status> {
        let FetchWeightsRequest { hash, held } = request.into_inner();
        let version = self.fleet.version(&hash).ok_or_else(|| Status::not_found("no lease needs that version"))?;
        let mut rest = version.encoded_for(&held).await?;
        let next = move || (!rest.is_empty()).then(|| Ok(Chunk { data: rest.split_to(rest.len().min(CHUNK_BYTES)) }));
        Ok(Response::new(Box::pin(tokio_stream::iter(std::iter::from_fn(next)))))
    }

    async fn work(&self, request: Request<Streaming<ActorMessage>>) -> Result<Response<Self::WorkStream>, Status> {
        let mut inbox = request.into_inner();
        let Some(ActorMessage { message: Some(Message::Hello(Hello { name, capacity: capacity @ 1.., incarnation })) }) =
            inbox.message().await?
        else {
            return Err(Status::invalid_argument("the stream must open with a hello that has a capacity"));
        };
        if incarnation != self.run.incarnation || !self.fleet.is_running() {
            return Err(Status::aborted("the learner has stopped or restarted; describe the run again"));
        }
        let name: String = name.escape_debug().take(80).collect();
        info!("actor {name} joined");
        let (actor, outgoing) = self.fleet.join(capacity as usize);
        tokio::spawn(receive(Arc::clone(&self.fleet), actor, name, inbox));
        Ok(Response::new(Box::pin(UnboundedReceiverStream::new(outgoing).map(Ok))))
    }

    async fn await_end(&self, _: Request<AwaitEndRequest>) -> Result<Response<RunEnd>, Status> {
        let mut phase = self.fleet.phase.subscribe();
        match phase.wait_for(|phase| !matches!(phase, Phase::Running)).await.as_deref() {
            Ok(Phase::Ended(end)) => Ok(Response::new(end.clone())),
            _ => Err(Status::unavailable("the learner has stopped, and can be resumed")),
        }
    }
}

/// Books an actor's results until its stream ends, then takes its leases back.
async fn receive(fleet: Arc<Fleet>, actor: ActorId, name: String, mut inbox: Streaming<ActorMessage>) {
    let mut has_failed = false;
    let failure = loop {
        match inbox.message().await {
            Ok(Some(ActorMessage { message: Some(Message::Result(result)) })) => {
                if let Some(Outcome::Failure(reason)) = &result.outcome {
                    if std::mem::replace(&mut has_failed, true) {
                        debug!("an episode failed on actor {name}: {reason}");
                    } else {
                        warn!("an episode failed on actor {name}, and is not scored: {reason}");
                    }
                }
                fleet.record(actor, result);
            }
            Ok(Some(_)) => {}
            Ok(None) => break None,
            Err(status) => break Some(format!("lost actor {name}: {}", net::explain(&status))),
        }
    };
    if fleet.is_running() {
        match &failure {
            Some(failure) => warn!("{failure}"),
            None => info!("actor {name} left"),
        }
        fleet.leave(actor, failure.as_deref());
    }
}
