//! Serves the environment of a run file.

mod play;

use std::{io::Write, process::ExitCode, time::Duration};

use clap::{Parser, Subcommand};
use tokio::runtime::Runtime;
use tonic::service::Routes;
use tracing::info;
use troupe_audit::{Effort, audit};
use troupe_env_server::{build, front, served};
use troupe_environment::{SERVICE_NAME, service};
use troupe_input::InputError;
use troupe_service::{CredentialArgs, Door, cli, exit, follow, metrics::MetricsArgs, net, process, terminal, traces};
use troupe_settings::RunFileArgs;

/// Serves a run's environment over gRPC, one stream for each episode.
#[derive(Parser)]
#[command(name = "env-server", version)]
#[command(after_help = cli::examples(&[
    ("Serve until stopped, for a run whose env.urls names this address", "env-server --config run.toml --bind 127.0.0.1:50052"),
    ("Serve until a learner's run ends", "env-server --config run.toml --learner http://127.0.0.1:50051"),
]))]
struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: Option<RunFileArgs>,
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:50052")]
    bind: String,
    /// Allow an address that other machines can reach, with no credential
    #[arg(long)]
    insecure: bool,
    /// Exit when this learner's run ends; it may start later
    #[arg(long, value_name = "URL")]
    learner: Option<String>,
    #[command(flatten)]
    metrics: MetricsArgs,
    #[command(flatten)]
    credentials: CredentialArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Audit the environment before training on it; exits with 1 if it has a fault
    #[command(after_help = cli::examples(&[
        ("Look for ignored seeds, and rewards that pay for doing nothing", "env-server check --config run.toml"),
        ("Give it a valid reply, where blind play finds none", "env-server check --config run.toml --reply north --tasks 100"),
    ]))]
    Check {
        #[command(flatten)]
        run: RunFileArgs,
        #[command(flatten)]
        effort: Effort,
        #[command(flatten)]
        credentials: CredentialArgs,
    },
    /// Play an episode yourself, in the terminal
    #[command(after_help = cli::examples(&[
        ("The first task of the first scenario", "env-server play --config run.toml"),
        ("A chosen task of hpc-sre", "env-server play --config run.toml --scenario gpu-ecc --seed 3"),
    ]))]
    Play(play::Args),
}

fn main() -> ExitCode {
    let args = cli::parse::<Args>();
    terminal::init_logging();
    let serves = args.command.is_none();
    let work = || {
        let runtime = Runtime::new()?;
        let outcome = runtime.block_on(run(args));
        // An environment that is stuck in a call must not keep the process from ending.
        runtime.shutdown_timeout(Duration::from_secs(1));
        outcome
    };
    exit::finish(if serves { traces::during("troupe-env-server", work) } else { work() })
}

async fn run(args: Args) -> anyhow::Result<()> {
    let run = match (args.command, args.run) {
        (Some(Command::Check { run, effort, credentials }), _) => return check(run, effort, credentials).await,
        (Some(Command::Play(args)), _) => return play::run(args).await,
        (None, run) => run.ok_or_else(|| InputError::new("--config is required"))?,
    };
    let shutdown = process::shutdown_on_signal()?;
    let learner = args.learner.as_deref().map(net::endpoint).transpose();
    let learner = learner.map_err(|error| InputError(format!("--learner: {error}")))?;
    let credentials = args.credentials.load()?;
    let door = Door::new(&credentials)?;
    let env = served(&run.load()?, &credentials).await?;
    let listener = door.listen(&args.bind, args.insecure).await?;
    args.metrics.serve(&credentials, args.insecure).await?;
    info!("listening on {}", door.url(&listener)?);

    let server = door.serve(listener, Routes::new(service(env)), &[SERVICE_NAME], shutdown.clone());
    let Some(learner) = learner else { return server.await };
    let follow = async {
        shutdown.run_until_cancelled(follow::await_end(&learner, &credentials)).await.transpose()?;
        shutdown.cancel();
        Ok(())
    };
    tokio::try_join!(server, follow).map(|((), ())| ())
}

async fn check(run: RunFileArgs, effort: Effort, credentials: CredentialArgs) -> anyhow::Result<()> {
    let credentials = credentials.load()?;
    let report = audit(&run.load()?, (build, front), &effort, &credentials).await?;
    // A closed pipe must not change the verdict.
    drop(writeln!(std::io::stdout(), "{report}"));
    anyhow::ensure!(report.is_sound(), "the environment has a fault");
    Ok(())
}
