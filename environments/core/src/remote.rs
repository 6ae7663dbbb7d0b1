//! The environment of `env.urls` or `env.python`, as an [`Environment`].

use tonic::{Code, Status};
use troupe_input::InputError;
use troupe_proto::{Baseline, BaselineTurn, Description, Finish, Observation, Reply, Task, play_request::Request};
use troupe_service::{dial, net};

use crate::{
    EnvError, Environment, Episode, Place, Rng, Servers,
    client::{Server, Stream},
};

/// An env-server.
pub struct Remote {
    server: Server,
    description: Description,
}

impl Remote {
    /// The first of `servers` that answers.
    pub async fn connect(servers: &Servers) -> anyhow::Result<Self> {
        let mut problems = Vec::new();
        for server in servers.dial()? {
            let url = server.name.clone();
            match server.describe().await {
                Ok(description) => return Ok(Self { server, description }),
                Err(status) if let Some(cause) = dial::refusal(&status) => {
                    anyhow::bail!(InputError(format!("{url}: {cause}")))
                }
                Err(status) => problems.push(format!("{url}: {}", dial::explain_first_call(&status))),
            }
        }
        anyhow::bail!("no server of {} answers; {}", servers.key, problems.join("; "))
    }
}

#[tonic::async_trait]
impl Environment for Remote {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    async fn start_queued(&self, task: &Task, _: &Place) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let (stream, opening) = self.server.open(task).await.map_err(failure)?;
        let baselines = self.description.baselines().collect();
        Ok((Box::new(Play { stream, baselines, chosen: None }), opening))
    }
}

struct Play {
    stream: Stream,
    baselines: Vec<Baseline>,
    /// The server is to choose the next reply.
    chosen: Option<BaselineTurn>,
}

#[tonic::async_trait]
impl Episode for Play {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        let request = self.chosen.take().map_or(Request::Reply(reply), Request::Baseline);
        self.stream.ask(request).await.map_err(failure)
    }

    async fn finish(&mut self) -> Result<Observation, EnvError> {
        self.stream.ask(Request::Finish(Finish {})).await.map_err(failure)
    }

    /// The reply is empty, and comes with its answer instead.
    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        let turn = BaselineTurn { policy: policy.into(), seed: rng.below(usize::MAX) as u64 };
        self.chosen = self.baselines.contains(&policy).then_some(turn);
        self.chosen.map(|_| Reply::default())
    }
}

fn failure(status: Status) -> EnvError {
    let said = net::explain(&status);
    if status.code() == Code::FailedPrecondition { EnvError::Refused(said) } else { EnvError::Failed(said) }
}
