//! Turns leases into episodes, between an engine and an environment.
//!
//! Every episode of a lease is answered exactly once, with the episode or with a failure, unless the lease is revoked
//! or the connection is lost. A failure is only ever reported: the learner decides what is played again.
//!
//! It must not know how episodes are trained on, or libtorch, but for its `torch` feature.

mod calls;
mod conversation;
mod dictation;
mod environments;
mod episode;
mod local;
mod metrics;
mod model;
mod replier;
mod sampler;
mod sampling;
mod session;
mod versions;

use anyhow::{Context, bail};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, transport::Endpoint};
use tracing::{debug, warn};
use troupe_engine::CpuOptions;
use troupe_input::InputError;
use troupe_proto::{DescribeRunRequest, MAX_MESSAGE_BYTES, PROTOCOL, learner_client::LearnerClient};
use troupe_service::{
    Credentials,
    dial::{self, Channel},
    net::{self, Backoff},
};

pub use crate::{
    calls::Sampled,
    conversation::open as open_episode,
    dictation::Dictation,
    local::Local,
    replier::{Prompt, Replier, resent, with_calls},
    sampler::Sampler,
    sampling::sampling,
};
use crate::{
    environments::{Dns, Environments, Target},
    model::Model,
    session::Session,
};

type Learner = LearnerClient<Channel>;

/// What an actor is told. Everything else reaches it from the learner.
#[derive(Clone, Debug)]
pub struct Options {
    /// For the learner's logs.
    pub name: String,
    /// Where the learner is.
    pub learner: Endpoint,
    /// Where the environment is, if not where the learner says.
    pub environments: Vec<Endpoint>,
    /// How many episodes to play at once, if not as many as suit a GPU with the engine's KV cache.
    pub episodes: Option<u32>,
    /// What the engine may use.
    pub cpu: CpuOptions,
}

/// What an actor shows at each door. The default shows nothing.
#[derive(Clone, Default)]
pub struct Access {
    /// For the learner, and for an environment that it hosts.
    pub learner: Credentials,
    /// For env-servers.
    pub environments: Credentials,
}

/// Works for the learner until `shutdown`, dialling again whenever the connection is lost.
pub async fn run(
    options: Options,
    sampler: Sampler,
    access: Access,
    shutdown: CancellationToken,
) -> anyhow::Result<()> {
    metrics::expose();
    let learner =
        LearnerClient::new(access.learner.dial(&options.learner)?).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let (mut model, mut backoff) = (None, Backoff::default());
    while !shutdown.is_cancelled() {
        let prepared = prepare(&options, &sampler, &access, learner.clone(), &mut model);
        let outcome = match shutdown.run_until_cancelled(prepared).await {
            None => break,
            Some(Err(error)) => Err(error),
            Some(Ok(session)) => {
                backoff = Backoff::default();
                session.work(&options, &shutdown).await
            }
        };
        match outcome.map_err(anyhow::Error::downcast::<Status>) {
            Ok(()) => {}
            Err(Err(fatal)) => return Err(fatal),
            Err(Ok(status)) if matches!(status.code(), Code::FailedPrecondition | Code::Unimplemented) => {
                bail!(InputError(format!("cannot work for {}: {}", options.learner.uri(), net::explain(&status))));
            }
            Err(Ok(status)) if let Some(cause) = dial::refusal(&status) => {
                bail!(InputError(format!("cannot work for {}: {cause}", options.learner.uri())));
            }
            Err(Ok(status)) if model.is_some() && backoff.is_fresh() => {
                warn!("lost the learner, and will dial again: {}", net::explain(&status));
            }
            Err(Ok(status)) => debug!("no learner yet: {}", net::explain(&status)),
        }
        shutdown.run_until_cancelled(backoff.wait()).await;
    }
    Ok(())
}

/// Gets ready for the run that the learner has now, keeping `model` if it still serves.
/// An error that is a [`Status`] concerns the connection, and is worth another try.
async fn prepare(
    options: &Options,
    sampler: &Sampler,
    access: &Access,
    mut learner: Learner,
    model: &mut Option<Model>,
) -> anyhow::Result<Session> {
    let run = learner.describe_run(DescribeRunRequest { protocol: PROTOCOL }).await?.into_inner();
    let model = match model.take().filter(|model| model.serves(&run)) {
        Some(kept) => model.insert(kept),
        None => model.insert(Model::load(&learner, &run, sampler.clone(), options.cpu).await?),
    };
    let given = |endpoint: &Endpoint| Target { endpoint: endpoint.clone(), credentials: access.environments.clone() };
    let targets = match (&options.environments[..], &run.env_urls[..]) {
        ([], []) => vec![Target { endpoint: options.learner.clone(), credentials: access.learner.clone() }],
        ([], urls) => {
            urls.iter().map(|url| Ok(given(&net::endpoint(url).context("env.urls")?))).collect::<anyhow::Result<_>>()?
        }
        (endpoints, _) => endpoints.iter().map(given).collect(),
    };
    let environments = Environments::new(targets, &run, Dns)?;
    environments.wait_until_ready().await?;
    Ok(Session { learner, incarnation: run.incarnation, model: model.clone(), environments })
}
