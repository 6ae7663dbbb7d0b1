//! How a process that was started for a run learns that the run is over.

use tonic::{Code, transport::Endpoint};
use tracing::{info, warn};
use troupe_input::InputError;
use troupe_proto::{AwaitEndRequest, learner_client::LearnerClient};

use crate::{Credentials, dial, net::Backoff};

/// Waits for the run to end, however late the learner starts and however often it restarts.
pub async fn await_end(learner: &Endpoint) -> Result<(), InputError> {
    await_end_with(learner, &Credentials::default()).await
}

/// [`await_end`], for a learner that asks for `credentials`.
pub async fn await_end_with(learner: &Endpoint, credentials: &Credentials) -> Result<(), InputError> {
    let mut client = LearnerClient::new(credentials.dial(learner)?);
    let mut backoff = Backoff::default();
    let end = loop {
        match client.await_end(AwaitEndRequest {}).await {
            Ok(end) => break end.into_inner(),
            Err(status) if status.code() == Code::Unimplemented => {
                return Err(InputError(format!("--learner: the server at {} is not a learner", learner.uri())));
            }
            Err(status) if let Some(cause) = dial::refusal(&status) => {
                return Err(InputError(format!("--learner {}: {cause}", learner.uri())));
            }
            Err(status) if backoff.is_fresh() => {
                info!("waiting for the learner at {}: {}", learner.uri(), dial::explain(&status));
            }
            Err(_) => {}
        }
        backoff.wait().await;
    };
    if end.error.is_empty() {
        info!("the run is complete");
    } else {
        warn!("the run ended early: {}", end.error);
    }
    Ok(())
}
