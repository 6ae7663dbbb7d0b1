//! The learner as a server: its runtime, its ports, and who may come in.

use anyhow::bail;
use tokio::{net::TcpListener, runtime::Runtime};
use troupe_input::InputError;
use troupe_service::{
    CredentialArgs, Credentials, Door,
    metrics::{Exposition, MetricsArgs},
    net::LOOPBACK,
    process,
};
use troupe_settings::{Devices, Settings};

/// Where the actors are.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Options {
    /// Serve actors at this address; port 0 picks a free one
    #[arg(long, value_name = "ADDR")]
    pub bind: Option<String>,
    /// Allow an address that other machines can reach, with no credential
    #[arg(long)]
    pub insecure: bool,
    /// Actors to start in this process [default: 1 for each GPU that samples, or 0 with --bind]
    #[arg(long, value_name = "N")]
    pub local_actors: Option<u8>,
    /// Where Prometheus finds the metrics.
    #[command(flatten)]
    pub metrics: MetricsArgs,
    /// What actors must show, and what env-servers are shown.
    #[command(flatten)]
    pub credentials: CredentialArgs,
}

impl Options {
    /// How many actors this process starts, at least.
    pub fn local_actors(&self, settings: &Settings) -> usize {
        let wanted = self.bind.is_none() || settings.actor.device != Devices::Auto;
        self.local_actors.map_or(usize::from(wanted), usize::from)
    }
}

pub(crate) struct Host {
    pub local_actors: usize,
    pub serves_remote: bool,
    pub credentials: Credentials,
    /// The door of `--bind`.
    pub door: Door,
    /// The port of `--metrics-bind`.
    pub exposition: Option<Exposition>,
    pub runtime: Runtime,
}

impl Host {
    pub fn new(options: &Options, settings: &Settings) -> anyhow::Result<Self> {
        let (serves_remote, local_actors) = (options.bind.is_some(), options.local_actors(settings));
        if !serves_remote && local_actors == 0 {
            bail!(InputError::new("--local-actors 0 needs --bind, or no actor could ever join"));
        }
        let credentials = options.credentials.load()?;
        let door = if serves_remote { Door::new(&credentials)? } else { Door::default() };
        let runtime = process::light_runtime()?;
        let exposition = runtime.block_on(options.metrics.serve(&credentials, options.insecure))?;
        Ok(Self { local_actors, serves_remote, credentials, door, exposition, runtime })
    }

    pub fn listen(&self, options: &Options) -> anyhow::Result<TcpListener> {
        self.runtime.block_on(self.door.listen(options.bind.as_deref().unwrap_or(LOOPBACK), options.insecure))
    }
}
