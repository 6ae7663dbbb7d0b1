//! One actor's `Work` stream, from its hello until its leases are taken back.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedSemaphorePermit, oneshot},
    time::timeout,
};
use tokio_stream::{Stream, StreamExt, wrappers::ReceiverStream};
use tonic::{Code, Status};
use tracing::{debug, info, warn};
use troupe_proto::{ActorMessage, Hello, LearnerMessage, Run, actor_message::Message, episode_result::Outcome};
use troupe_service::net;

use super::{ActorId, Fleet, RELEASE, service::Responses};

const HELLO_WITHIN: Duration = Duration::from_secs(10);
const MAX_CAPACITY: u32 = 65_536;
/// In characters. Both reach logs, and a reason also the run directory.
const MAX_NAME: usize = 256;
const MAX_REASON: usize = 2000;

/// Admits the actor whose stream is `inbox`, and gives the messages for it. `place` is held until it leaves.
pub(super) async fn admit(
    fleet: &Arc<Fleet>,
    run: &Run,
    place: OwnedSemaphorePermit,
    mut inbox: impl Stream<Item = Result<ActorMessage, Status>> + Send + Unpin + 'static,
) -> Result<Responses<LearnerMessage>, Status> {
    let late = |_| Status::deadline_exceeded(format!("no hello within {HELLO_WITHIN:?}"));
    let first = timeout(HELLO_WITHIN, inbox.try_next()).await.map_err(late)??;
    let Some(Message::Hello(hello @ Hello { capacity: 1.., .. })) = first.and_then(|first| first.message) else {
        return Err(Status::invalid_argument("the stream must open with a hello that has a capacity"));
    };
    if hello.capacity > MAX_CAPACITY {
        let problem =
            format!("an actor may play {MAX_CAPACITY} episodes at once, not {}; lower --episodes", hello.capacity);
        return Err(Status::failed_precondition(problem));
    } else if hello.incarnation != run.incarnation || !fleet.is_running() {
        return Err(Status::aborted("the learner has stopped or restarted; describe the run again"));
    }
    let [name, release] = [&hello.name, &hello.release].map(|text| printable(text, MAX_NAME));
    if let Some(held) = hello.max_context.filter(|&held| held < run.max_context.into()) {
        let problem = format!(
            "its KV cache holds {held} tokens, and the run's context is {}; raise its --kv-cache-mib in proportion",
            run.max_context
        );
        warn!("turned actor {name} away: {problem}");
        return Err(Status::failed_precondition(problem));
    }
    info!("actor {name} joined");
    if release != RELEASE {
        warn!("actor {name} is of release {release} and the learner of {RELEASE}, so their episodes may differ");
    }

    let (actor, outgoing) = fleet.join(Hello { name: name.clone(), release, ..hello });
    let (fleet, (objection, mut objected)) = (Arc::clone(fleet), oneshot::channel());
    tokio::spawn(async move {
        let error = receive(&fleet, actor, &name, &mut inbox).await.err();
        let loss = error.as_ref().map(|status| format!("lost actor {name}: {}", net::explain(status)));
        if let Some(too_large) = error.filter(|status| status.code() == Code::OutOfRange) {
            drop(objection.send(too_large));
        }
        if fleet.is_running() {
            match &loss {
                Some(loss) => warn!("{loss}"),
                None => info!("actor {name} left"),
            }
            fleet.update(|state| state.leave(actor, loss.as_deref()));
        }
        drop(place);
    });
    let outgoing = ReceiverStream::new(outgoing).map(|message| Ok(LearnerMessage { message: Some(message) }));
    let last_word = tokio_stream::once(()).filter_map(move |()| objected.try_recv().ok().map(Err));
    Ok(Box::pin(outgoing.chain(last_word)))
}

/// Books an actor's results and progress until its stream ends.
async fn receive(
    fleet: &Fleet,
    actor: ActorId,
    name: &str,
    inbox: &mut (impl Stream<Item = Result<ActorMessage, Status>> + Unpin),
) -> Result<(), Status> {
    let mut has_failed = false;
    while let Some(ActorMessage { message }) = inbox.try_next().await? {
        match message {
            Some(Message::Result(mut result)) => {
                if let Some(Outcome::Failure(reason)) = &mut result.outcome {
                    *reason = printable(reason, MAX_REASON);
                    if std::mem::replace(&mut has_failed, true) {
                        debug!("an episode failed on actor {name}: {reason}");
                    } else {
                        warn!("an episode failed on actor {name}, and is not scored: {reason}");
                    }
                }
                fleet.update(|state| state.ledger.record(actor, result));
            }
            Some(Message::Progress(progress)) => fleet.state.lock().ledger.renew(actor, &progress),
            Some(Message::Hello(_)) | None => {}
        }
    }
    Ok(())
}

/// The start of a peer's text, on one line and with nothing that a terminal would obey.
fn printable(text: &str, most: usize) -> String {
    text.chars().take(most).map(|character| if character.is_control() { ' ' } else { character }).collect()
}
