//! An actor that is nothing but the protocol, for a tabular run: it answers at once, and plays no environment.

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming, transport::Channel};
use troupe_proto::{
    ActorMessage, Choice, DescribeRunRequest, Episode, EpisodeResult, GetStatusRequest, Hello, LearnerMessage, Lease,
    MAX_MESSAGE_BYTES, PROTOCOL, RunStatus, StopReason, Turn, actor_message, episode_result::Outcome,
    learner_client::LearnerClient, learner_message::Message, monitor_client::MonitorClient,
};
use troupe_service::net;

pub struct Puppet {
    #[allow(dead_code, reason = "only the benchmarks fetch weights")]
    pub learner: LearnerClient<Channel>,
    choices: u32,
    outbox: mpsc::Sender<ActorMessage>,
    inbox: Streaming<LearnerMessage>,
}

impl Puppet {
    /// Joins on a connection of its own. It sends no progress.
    pub async fn join(url: &str, name: &str, capacity: u32) -> Result<Self, Status> {
        let mut learner = LearnerClient::new(net::endpoint(url).unwrap().connect_lazy());
        let run = learner.describe_run(DescribeRunRequest { protocol: PROTOCOL }).await?.into_inner();
        let release = env!("CARGO_PKG_VERSION").into();
        let hello = Hello { name: name.into(), capacity, incarnation: run.incarnation, release, max_context: None };
        let (outbox, outgoing) = mpsc::channel(capacity as usize);
        outbox.try_send(ActorMessage { message: Some(actor_message::Message::Hello(hello)) }).unwrap();
        let inbox = learner.work(ReceiverStream::new(outgoing)).await?.into_inner();
        Ok(Self { learner, choices: run.choices.len() as u32, outbox, inbox })
    }

    pub async fn receive(&mut self) -> Result<Message, Status> {
        self.inbox.message().await?.and_then(|message| message.message).ok_or_else(|| Status::cancelled("it ended"))
    }

    /// Answers as the untrained policy would, but with log-probabilities that are too low by `error`.
    pub async fn answer(&self, lease: &Lease, error: f32) {
        for ticket in &lease.episodes {
            let choice = ticket.seed as u32 % self.choices;
            let turn = Turn {
                choice: Some(Choice { index: choice, log_prob: -(self.choices as f32).ln() - error }),
                rewards: [("score".into(), f64::from(choice % 2))].into(),
                ..Turn::default()
            };
            let episode = Episode { turns: vec![turn], stop_reason: StopReason::Done.into(), ..Episode::default() };
            self.send(EpisodeResult {
                lease: lease.id,
                index: ticket.index,
                outcome: Some(Outcome::Episode(episode)),
                version_hash: lease.version.clone().unwrap().hash,
                ..EpisodeResult::default()
            })
            .await;
        }
    }

    /// Keeps renewing every lease that it is given, and answers none.
    #[allow(dead_code, reason = "the benchmarks answer")]
    pub async fn stall(mut self) {
        let mut progress = troupe_proto::Progress::default();
        loop {
            match tokio::time::timeout(std::time::Duration::from_millis(200), self.receive()).await {
                Ok(Ok(Message::Lease(lease))) => progress.leases.push(lease.id),
                Ok(Err(_)) => return,
                _ => {}
            }
            let message = Some(actor_message::Message::Progress(progress.clone()));
            drop(self.outbox.send(ActorMessage { message }).await);
        }
    }

    pub async fn send(&self, result: EpisodeResult) {
        // If the stream has ended, `receive` says why.
        drop(self.outbox.send(ActorMessage { message: Some(actor_message::Message::Result(result)) }).await);
    }
}

/// Asks for the learner's status until it `holds`.
pub async fn status_when(url: &str, holds: impl Fn(&RunStatus) -> bool) -> RunStatus {
    let mut monitor =
        MonitorClient::new(net::endpoint(url).unwrap().connect_lazy()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    loop {
        let status = monitor.get_status(GetStatusRequest {}).await.unwrap().into_inner();
        if holds(&status) {
            return status;
        }
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
}
