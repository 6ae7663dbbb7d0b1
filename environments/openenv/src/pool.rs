//! The servers as one: an episode asks for a session, and gets one that has been reset.

use std::sync::Arc;

use serde_json::Value;
use tokio::time::Instant;
use tracing::warn;
use troupe_environment::{EnvError, Place};
use troupe_service::net::Backoff;

use crate::{
    capacity::Capacity,
    endpoint::Endpoint,
    queue::Queue,
    session::Session,
    splits::Splits,
    wire::{Fault, Frame},
};

/// A task whose reset has broken this many connections is taken to be the cause.
const MOST_LOSSES: u32 = 5;

pub(crate) struct Pool {
    endpoints: Vec<Arc<Endpoint>>,
    queue: Arc<Queue>,
}

impl Pool {
    pub fn new(endpoints: Vec<Endpoint>, max_sessions: Option<u32>) -> Self {
        let now = Instant::now();
        let servers = endpoints.iter().map(|endpoint| Capacity::new(endpoint.to_string(), max_sessions, now)).collect();
        let patience = endpoints.iter().map(|endpoint| endpoint.patience).max().unwrap_or_default();
        Self { queue: Queue::new(servers, patience), endpoints: endpoints.into_iter().map(Arc::new).collect() }
    }

    /// The splits of the first server that answers, which may yet have to start.
    pub async fn splits(&self, named: Option<&[String]>) -> Result<Option<Splits>, EnvError> {
        let (began, mut backoff) = (Instant::now(), Backoff::default());
        loop {
            let (mut causes, mut has_hope) = (Vec::new(), false);
            for endpoint in &self.endpoints {
                match endpoint.splits(named).await {
                    Ok(splits) => return Ok(splits),
                    Err(Fault::Invalid(problem)) => return Err(EnvError::Refused(problem)),
                    Err(fault) => {
                        has_hope |= !matches!(fault, Fault::Denied(_)) && began.elapsed() < endpoint.patience;
                        causes.push(format!("{endpoint} is down: {fault}"));
                    }
                }
            }
            if !has_hope {
                return Err(EnvError::Failed(causes.join("; ")));
            } else if backoff.is_fresh() {
                warn!("{}; it will be tried again", causes.join("; "));
            }
            backoff.wait().await;
        }
    }

    /// Waits its turn for a session, and resets it with `arguments`.
    pub async fn open(&self, arguments: &Value, place: &Place) -> Result<(Session, Frame), EnvError> {
        let ticket = self.queue.ticket(place.rank());
        let (mut waiting, mut tried, mut losses) = (None, Vec::new(), 0);
        loop {
            let seat = self.queue.seat(&ticket, || waiting = Some(place.wait())).await;
            let seat = Arc::new(seat.map_err(EnvError::Failed)?);
            let endpoint = &self.endpoints[seat.server];
            let fault = match Session::open(endpoint.clone(), seat.clone(), arguments).await {
                Ok(opened) => {
                    seat.accepted();
                    return Ok(opened);
                }
                Err(fault) => fault,
            };
            waiting.get_or_insert_with(|| place.wait());
            match fault {
                Fault::Full(limit) => {
                    seat.refused(limit);
                    continue;
                }
                Fault::Down(_) | Fault::Denied(_) => {}
                Fault::Lost(_) if losses < MOST_LOSSES => losses += 1,
                // Either the task or the server is at fault, and only another server can tell which.
                _ => {
                    tried.push(seat.server);
                    if !self.queue.has_another(&tried) {
                        return Err(EnvError::Failed(format!("{endpoint} could not reset: {fault}")));
                    }
                }
            }
            endpoint.forget();
            seat.failed(&fault);
        }
    }
}
