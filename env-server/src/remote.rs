//! The environment of `env.urls`, for whoever plays a few episodes without an actor.

use std::time::Duration;

use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};
use troupe_input::InputError;
use troupe_proto::{
    Baseline, BaselineTurn, DescribeRequest, Description, Finish, MAX_MESSAGE_BYTES, Observation, PlayRequest, Reply,
    Task, environment_client::EnvironmentClient, play_request::Request,
};
use troupe_service::{
    Credentials,
    dial::{self, Channel},
    net,
};

use crate::{EnvError, Environment, Episode, Rng};

/// An env-server.
pub struct Remote {
    client: EnvironmentClient<Channel>,
    description: Description,
    patience: Duration,
}

impl Remote {
    /// The first of `env.urls` that answers.
    pub async fn connect(env: &troupe_settings::Env, credentials: &Credentials) -> anyhow::Result<Self> {
        let (patience, mut problems) = (Duration::try_from_secs_f64(env.timeout_seconds)?, Vec::new());
        for url in &env.urls {
            let client = EnvironmentClient::new(credentials.dial(&net::endpoint(url)?)?);
            let client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
            match within(patience, dial::knock(|| async { client.clone().describe(DescribeRequest {}).await })).await {
                Ok(description) => return Ok(Self { client, description: description.into_inner(), patience }),
                Err(status) if let Some(cause) = dial::refusal(&status) => {
                    anyhow::bail!(InputError(format!("{url}: {cause}")))
                }
                Err(status) => problems.push(format!("{url}: {}", dial::explain(&status))),
            }
        }
        anyhow::bail!("no server of env.urls answers; {}", problems.join("; "))
    }
}

#[tonic::async_trait]
impl Environment for Remote {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let (requests, outgoing) = mpsc::channel(1);
        drop(requests.try_send(Request::Task(task.clone()).into()));
        let answer = within(self.patience, self.client.clone().play(ReceiverStream::new(outgoing))).await;
        let observations = answer.map_err(failure)?.into_inner();
        let baselines = self.description.baselines().collect();
        let mut stream = Stream { requests, observations, patience: self.patience, baselines, chosen: None };
        let opening = stream.receive().await?;
        Ok((Box::new(stream), opening))
    }
}

struct Stream {
    requests: mpsc::Sender<PlayRequest>,
    observations: Streaming<Observation>,
    patience: Duration,
    baselines: Vec<Baseline>,
    /// The server is to choose the next reply.
    chosen: Option<BaselineTurn>,
}

impl Stream {
    async fn ask(&mut self, request: Request) -> Result<Observation, EnvError> {
        // If the stream has closed, its status says why.
        drop(self.requests.try_send(request.into()));
        self.receive().await
    }

    async fn receive(&mut self) -> Result<Observation, EnvError> {
        let answer = within(self.patience, self.observations.message()).await.map_err(failure)?;
        answer.ok_or_else(|| EnvError::Failed("it left the episode unfinished".into()))
    }
}

#[tonic::async_trait]
impl Episode for Stream {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        let request = self.chosen.take().map_or(Request::Reply(reply), Request::Baseline);
        self.ask(request).await
    }

    async fn finish(&mut self) -> Result<Observation, EnvError> {
        self.ask(Request::Finish(Finish {})).await
    }

    /// The reply is empty, and comes with its answer instead.
    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        let turn = BaselineTurn { policy: policy.into(), seed: rng.below(usize::MAX) as u64 };
        self.chosen = self.baselines.contains(&policy).then_some(turn);
        self.chosen.map(|_| Reply::default())
    }
}

async fn within<T>(patience: Duration, call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let late = |_| Status::deadline_exceeded(format!("no answer within env.timeout_seconds ({patience:?})"));
    timeout(patience, call).await.map_err(late)?
}

fn failure(status: Status) -> EnvError {
    let said = net::explain(&status);
    if status.code() == Code::FailedPrecondition { EnvError::Refused(said) } else { EnvError::Failed(said) }
}
