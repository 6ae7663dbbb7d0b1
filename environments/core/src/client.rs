//! Calls to an env-server, for whoever plays a few episodes without an actor. Each ends within `env.timeout_seconds`.

use std::time::Duration;

use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};
use troupe_input::InputError;
use troupe_proto::{
    AgentAccess, DescribeRequest, Description, MAX_MESSAGE_BYTES, Observation, PlayRequest, Task,
    environment_client::EnvironmentClient, play_request::Request,
};
use troupe_service::{
    Credentials,
    dial::{self, Channel},
    net::{self, Backoff},
};

/// How long a server gets to let go of an episode before the next is started.
const CLOSING: Duration = Duration::from_secs(1);

/// An env-server.
#[derive(Clone)]
pub struct Server {
    /// For messages.
    pub name: String,
    /// How long a call may take.
    pub patience: Duration,
    pub(crate) client: EnvironmentClient<Channel>,
}

/// One episode's stream.
pub struct Stream {
    requests: mpsc::Sender<PlayRequest>,
    observations: Streaming<Observation>,
    patience: Duration,
}

impl Server {
    /// Connects at the first call, so the server may start later.
    pub fn dial(name: &str, url: &str, patience: Duration, credentials: &Credentials) -> Result<Self, InputError> {
        let client = EnvironmentClient::new(credentials.dial(&net::endpoint(url)?)?);
        Ok(Self { name: name.into(), patience, client: client.max_decoding_message_size(MAX_MESSAGE_BYTES) })
    }

    /// Asks what it serves.
    pub async fn describe(&self) -> Result<Description, Status> {
        let call = || async { self.client.clone().describe(DescribeRequest {}).await };
        Ok(within(self.patience, dial::knock(call)).await?.into_inner())
    }

    /// Starts `task`, and waits its turn if the server says that it is full.
    pub async fn start(&self, task: &Task) -> Result<(Stream, Observation), Status> {
        let mut backoff = Backoff::default();
        within(self.patience, async {
            loop {
                match self.try_start(task).await {
                    Err(status) if status.code() == Code::ResourceExhausted => backoff.wait().await,
                    started => return started,
                }
            }
        })
        .await
    }

    /// Starts `task`, unless the server is full. Like an actor, it refuses an opening with nothing to reply to.
    pub async fn try_start(&self, task: &Task) -> Result<(Stream, Observation), Status> {
        let (stream, opening) = self.open(task).await?;
        if opening.done || opening.messages.is_empty() {
            return Err(Status::failed_precondition("it opened with nothing to reply to"));
        }
        Ok((stream, opening))
    }

    /// Starts the agent of a server that runs one. Its end has no time limit, and dropping that future cancels it.
    pub async fn start_agent(
        &self,
        task: &Task,
        access: AgentAccess,
    ) -> Result<(impl Future<Output = Result<Observation, Status>> + use<>, Observation), Status> {
        let (mut stream, opening) = self.open_with(task, Some(access)).await?;
        stream.patience = Duration::MAX;
        Ok((async move { stream.receive().await }, opening))
    }

    pub(crate) async fn open(&self, task: &Task) -> Result<(Stream, Observation), Status> {
        self.open_with(task, None).await
    }

    async fn open_with(&self, task: &Task, access: Option<AgentAccess>) -> Result<(Stream, Observation), Status> {
        let (requests, outgoing) = mpsc::channel(1);
        drop(requests.try_send(PlayRequest { access, ..Request::Task(task.clone()).into() }));
        let answer = within(self.patience, self.client.clone().play(ReceiverStream::new(outgoing))).await?;
        let mut stream = Stream { requests, observations: answer.into_inner(), patience: self.patience };
        let opening = stream.receive().await?;
        Ok((stream, opening))
    }
}

impl Stream {
    /// Sends `request`, and gives the answer.
    pub async fn ask(&mut self, request: Request) -> Result<Observation, Status> {
        send(&self.requests, request);
        self.receive().await
    }

    /// Ends the episode, and waits for the server to free its place.
    pub async fn close(self) {
        let Self { requests, mut observations, .. } = self;
        drop(requests);
        drop(timeout(CLOSING, observations.message()).await);
    }

    async fn receive(&mut self) -> Result<Observation, Status> {
        let message = within(self.patience, self.observations.message()).await?;
        let observation = message.ok_or_else(|| Status::aborted("it left the episode unfinished"))?;
        match observation.rewards.iter().find(|(_, value)| !value.is_finite()) {
            Some((name, value)) => {
                Err(Status::internal(format!("the reward `{name}` is {value}, which is not finite")))
            }
            None => Ok(observation),
        }
    }
}

/// If the stream has closed, its status says why. There is no rank, so no notice of waiting can prolong a call.
fn send(requests: &mpsc::Sender<PlayRequest>, request: Request) {
    drop(requests.try_send(request.into()));
}

async fn within<T>(patience: Duration, call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let late = || Err(Status::deadline_exceeded(format!("no answer in {patience:?} (env.timeout_seconds)")));
    timeout(patience, call).await.unwrap_or_else(|_| late())
}
