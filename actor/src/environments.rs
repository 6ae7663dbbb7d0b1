//! Plays episodes on env-servers, each on the least loaded one that is up.

mod loss;
mod pool;
mod streak;
#[cfg(test)]
mod tests;

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Context, anyhow};
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};
use tracing::{info, warn};
use troupe_input::InputError;
use troupe_proto::{Observation, PlayRequest, Run, Task, WAITING_EVERY, play_request::Request};
use troupe_service::{net::Backoff, traces::Span};

pub(crate) use self::{
    loss::Loss,
    pool::{Dns, Target},
};
use self::{
    loss::is_loss,
    pool::{Pool, Resolve, Seat},
};

/// How long the start waits to hear from every server, so that a wrong one is an error and not a warning.
const ROLL_CALL: Duration = Duration::from_secs(2);

pub(crate) struct Environments {
    pool: Pool,
    patience: Duration,
    lost: Notify,
}

/// One episode's stream. After an error it must be dropped, so a late answer is never taken for the next.
pub(crate) struct Play {
    seat: Seat,
    requests: mpsc::Sender<PlayRequest>,
    observations: Streaming<Observation>,
    patience: Duration,
}

impl Environments {
    pub fn new(targets: Vec<Target>, run: &Run, resolver: impl Resolve) -> anyhow::Result<Self> {
        let patience = Duration::try_from_secs_f64(run.env_timeout_seconds).context("the environment's time-out")?;
        let pool = Pool::new(targets, resolver, run.env_fingerprint.clone(), patience)?;
        Ok(Self { pool, patience, lost: Notify::new() })
    }

    /// Waits for a server to come up, so that no lease is taken before it can be played.
    pub async fn wait_until_ready(&self) -> Result<(), InputError> {
        drop(timeout(ROLL_CALL, self.pool.wait_for(|survey| survey.complete)).await);
        let mut survey = self.pool.survey();
        if !survey.any_up && survey.unfit.is_none() {
            info!("waiting for {}", survey.explain());
            self.pool.wait_for(|survey| survey.any_up || survey.unfit.is_some()).await;
            survey = self.pool.survey();
        }
        survey.unfit.map_or(Ok(()), |problem| Err(InputError(problem)))
    }

    /// Returns when no server has been up for the whole time-out. The actor should then hand its leases back.
    pub async fn lost(&self) {
        self.lost.notified().await;
    }

    /// Starts `task` on the least loaded server that is up and has room, and waits while there is none.
    pub async fn start(&self, task: &Task, rank: u64, span: &Span) -> anyhow::Result<(Play, Observation)> {
        let (mut last_heard, mut backoff) = (Instant::now(), Backoff::default());
        loop {
            let (mut tried, mut any_full, mut problem) = (Vec::new(), false, None);
            while let Some(seat) = self.pool.choose(&tried) {
                let server = Arc::clone(&seat.0);
                let status = match self.open(seat, task, rank, span).await {
                    Ok(mut play) => match play.receive().await {
                        Ok(opening) => return Ok((play, opening)),
                        Err(status) if status.code() == Code::ResourceExhausted => status,
                        Err(status) => return Err(play.failed(&status)),
                    },
                    Err(status) => status,
                };
                if status.code() == Code::ResourceExhausted {
                    (last_heard, any_full) = (Instant::now(), true);
                    if !server.was_full.swap(true, Ordering::Relaxed) {
                        info!("episodes are waiting for {}", server.blame(&status));
                    }
                } else {
                    server.failed();
                    problem = Some(server.blame(&status));
                }
                tried.push(server);
            }
            if !any_full && last_heard.elapsed() >= self.patience {
                warn!("giving up for now on {}", problem.unwrap_or_else(|| self.pool.survey().explain()));
                self.lost.notify_one();
                return std::future::pending().await;
            }
            if tried.is_empty() {
                let left = self.patience.saturating_sub(last_heard.elapsed());
                drop(timeout(left, self.pool.wait_for(|survey| survey.any_up)).await);
            } else {
                backoff.wait().await;
            }
        }
    }

    async fn open(&self, seat: Seat, task: &Task, rank: u64, span: &Span) -> Result<Play, Status> {
        let (requests, outgoing) = mpsc::channel(1);
        // The receiver is still here, so this cannot fail.
        drop(requests.try_send(PlayRequest {
            rank: Some(rank),
            traceparent: span.traceparent(),
            ..Request::Task(task.clone()).into()
        }));
        let observations = within(self.patience, seat.0.client.clone().play(ReceiverStream::new(outgoing))).await?;
        Ok(Play { seat, requests, observations: observations.into_inner(), patience: self.patience })
    }
}

impl Play {
    pub async fn ask(&mut self, request: Request, span: &Span) -> anyhow::Result<Observation> {
        // If the stream has closed, its status says why.
        drop(self.requests.try_send(PlayRequest { traceparent: span.traceparent(), ..request.into() }));
        self.receive().await.map_err(|status| self.failed(&status))
    }

    fn failed(&self, status: &Status) -> anyhow::Error {
        self.seat.0.failed();
        let reason = self.seat.0.blame(status);
        match status.code() {
            _ if is_loss(status) => Loss(reason).into(),
            Code::FailedPrecondition => troupe_input::InputError(reason).into(),
            _ => anyhow!(reason),
        }
    }

    /// The next answer. Time that the episode spends waiting for a session does not count against the time-out.
    async fn receive(&mut self) -> Result<Observation, Status> {
        let mut patience = self.patience;
        loop {
            match within(patience, self.observations.message()).await? {
                Some(observation) if observation.waiting => patience = self.patience.saturating_add(WAITING_EVERY),
                Some(observation) => {
                    if observation.done {
                        self.seat.0.succeeded();
                    }
                    return Ok(observation);
                }
                None => return Err(Status::unavailable("it left the episode unfinished")),
            }
        }
    }
}

async fn within<T>(patience: Duration, call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let late = |_| Status::deadline_exceeded(format!("no answer within env.timeout_seconds ({patience:?})"));
    timeout(patience, call).await.map_err(late)?
}
