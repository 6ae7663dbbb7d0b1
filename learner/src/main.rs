//! Trains a model from a run file.

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use troupe_learner::Options;
use troupe_service::{RunFileArgs, exit, terminal};

/// Trains a LoRA adapter with GRPO. Without --bind, it starts an actor and the environment in this process.
#[derive(Parser)]
#[command(name = "learner", version)]
struct Args {
    #[command(flatten)]
    run: RunFileArgs,
    /// The run directory; a run that is already there is resumed [default: runs/NAME-HASH, from the settings]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Serve actors at this address; port 0 picks a free one
    #[arg(long, value_name = "ADDR")]
    bind: Option<String>,
    /// Allow an address that other machines can reach, with no encryption or credential
    #[arg(long, requires = "bind")]
    insecure: bool,
    /// Actors to start in this process [default: 1, or 0 with --bind]
    #[arg(long, value_name = "N")]
    local_actors: Option<u8>,
}

fn main() -> ExitCode {
    let Args { run, out, bind, insecure, local_actors } = Args::parse();
    terminal::init_logging();
    let local_actors = local_actors.map_or(usize::from(bind.is_none()), usize::from);
    let options = Options { out, bind, insecure, local_actors };
    exit::finish(run.load().map_err(Into::into).and_then(|run| troupe_learner::train(run, &options)))
}
