//! Serves the environment of a run file.

use std::process::ExitCode;

use clap::Parser;
use tonic::{Code, service::Routes, transport::Endpoint};
use tracing::{info, warn};
use troupe_env_server::{SERVICE_NAME, build, service};
use troupe_proto::{AwaitEndRequest, RunEnd, learner_client::LearnerClient};
use troupe_service::{
    InputError, RunFileArgs, exit,
    net::{self, Backoff},
    process, terminal,
};

/// Serves a run's environment over gRPC, one stream for each episode.
#[derive(Parser)]
#[command(name = "env-server", version)]
struct Args {
    #[command(flatten)]
    run: RunFileArgs,
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:50052")]
    bind: String,
    /// Allow an address that other machines can reach, with no encryption or credential
    #[arg(long)]
    insecure: bool,
    /// Exit when this learner's run ends; it may start later
    #[arg(long, value_name = "URL")]
    learner: Option<String>,
}

#[tokio::main]
async fn main() -> ExitCode {
    let args = Args::parse();
    terminal::init_logging();
    exit::finish(run(args).await)
}

async fn run(args: Args) -> anyhow::Result<()> {
    let shutdown = process::shutdown_on_signal()?;
    let learner = args.learner.as_deref().map(net::endpoint).transpose();
    let learner = learner.map_err(|error| InputError(format!("--learner: {error}")))?;
    let env = build(&args.run.load()?)?;
    let listener = net::listen(&args.bind, args.insecure).await?;
    info!("listening on http://{}", listener.local_addr()?);

    let server = net::serve(listener, Routes::new(service(env)), &[SERVICE_NAME], shutdown.clone());
    let Some(learner) = learner else { return server.await };
    let follow = async {
        match shutdown.run_until_cancelled(await_end(&learner)).await.transpose()? {
            Some(RunEnd { error }) if error.is_empty() => info!("the run is complete"),
            Some(RunEnd { error }) => warn!("the run ended early: {error}"),
            None => {}
        }
        shutdown.cancel();
        Ok(())
    };
    tokio::try_join!(server, follow).map(|((), ())| ())
}

/// Waits for the run to end, however late the learner starts and however often it restarts.
async fn await_end(learner: &Endpoint) -> Result<RunEnd, InputError> {
    let mut client = LearnerClient::new(learner.connect_lazy());
    let mut backoff = Backoff::default();
    loop {
        match client.await_end(AwaitEndRequest {}).await {
            Ok(end) => return Ok(end.into_inner()),
            Err(status) if status.code() == Code::Unimplemented => {
                return Err(InputError(format!("--learner: the server at {} is not a learner", learner.uri())));
            }
            Err(status) if backoff.is_fresh() => {
                info!("waiting for the learner at {}: {}", learner.uri(), net::explain(&status));
            }
            Err(_) => {}
        }
        backoff.wait().await;
    }
}
