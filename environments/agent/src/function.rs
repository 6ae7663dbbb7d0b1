//! A program that is a function of `troupe.from_agent`, in a Python server on this machine.

use std::sync::Arc;

use tokio::time::Instant;
use tonic::{Code, Status};
use troupe_environment::{EnvError, Environment, Servers, client::Server};
use troupe_input::{InputError, secrets};
use troupe_proto::{AgentAccess, Description, Message, Observation, Task};
use troupe_service::net::{self, Backoff};
use troupe_settings::RunFile;

use crate::program::{Ending, Program, Started, Tail};

struct Function {
    server: Server,
    servers: Arc<Servers>,
    has_scorers: bool,
}

/// The environment in front of the one of `servers`, whose `description` says that it runs an agent.
pub fn front(
    run: &RunFile,
    servers: &Arc<Servers>,
    description: &Description,
) -> Result<Arc<dyn Environment>, InputError> {
    let is_here = |url: &str| net::endpoint(url).is_ok_and(|it| it.uri().host().is_some_and(secrets::is_loopback));
    let (Some(server), [(_, url)]) = (servers.dial()?.pop(), &servers.urls[..]) else {
        return Err(run.error(
            servers.key,
            "an agent's server takes no replies, so give just one, or put an env-server before each",
        ));
    };
    if !is_here(url) {
        let problem = "it runs an agent, whose endpoint is on loopback. Serve it with `env-server` and env.python \
                       instead, or in Helm with agent.enabled";
        return Err(run.error(servers.key, format!("{url}: {problem}")));
    } else if !run.settings.env.options.is_empty() {
        return Err(run.error("env.options", "they do not reach a Python agent; give them to `from_agent`"));
    }
    let function = Function { server, servers: Arc::clone(servers), has_scorers: run.settings.has_scorers() };
    crate::environment(run, function, (description.clone(), toml::Table::new()), description.agent.unwrap_or_default())
}

#[tonic::async_trait]
impl Program for Function {
    async fn start(&self, task: &Task, access: AgentAccess) -> Result<Started, EnvError> {
        let starting = async {
            let (began, mut backoff) = (Instant::now(), Backoff::default());
            loop {
                match self.server.start_agent(task, access.clone()).await {
                    // A server that crashed is on its way back.
                    Err(status) if is_gone(&status) && began.elapsed() < self.server.patience => backoff.wait().await,
                    started => return started.map_err(|status| EnvError::Failed(net::explain(&status))),
                }
            }
        };
        let (ending, opening) = tokio::select! {
            started = starting => started?,
            InputError(cause) = self.servers.failure() => return Err(EnvError::Refused(cause)),
        };
        let has_scorers = self.has_scorers;
        let ending = async move {
            Ok(match ending.await {
                Ok(Observation { abandoned: true, messages, .. }) => {
                    Ending::Died(messages.iter().map(Message::text).collect())
                }
                Ok(last) if last.rewards.is_empty() && !has_scorers => Ending::Died("returned no reward".into()),
                Ok(last) => Ending::Earned(last.rewards),
                Err(status) if status.code() == Code::FailedPrecondition => {
                    return Err(EnvError::Refused(status.message().into()));
                }
                // Other episodes die with it, so this is never the doing of one reply.
                Err(status) => return Err(EnvError::Failed(format!("the agent's server: {}", net::explain(&status)))),
            })
        };
        Ok(Started { ending: Box::pin(ending), errors: Tail::default(), about: opening, starting: None })
    }
}

fn is_gone(status: &Status) -> bool {
    status.code() == Code::Unavailable || std::error::Error::source(status).is_some()
}
