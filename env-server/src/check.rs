//! `env-server check`: the audit's command line.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::ensure;
use troupe_audit::{Effort, audit};
use troupe_env_server::build;
use troupe_service::Credentials;
use troupe_settings::RunFileArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: RunFileArgs,
    /// How many tasks to play, shared among the scenarios; each gets at least 8
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u64).range(1..=10_000))]
    tasks: u64,
    /// Stop playing after this long, and judge what there is
    #[arg(long, value_name = "N", default_value_t = 120, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    seconds: u64,
    /// A valid reply, for an environment that blind play gets nowhere in; a tool call is NAME {"argument": value}.
    /// Repeat the flag for more, which are played in order
    #[arg(long = "reply", value_name = "TEXT", allow_hyphen_values = true)]
    samples: Vec<String>,
}

pub async fn run(Args { run, tasks, seconds, samples }: Args, credentials: &Credentials) -> anyhow::Result<()> {
    let effort = Effort { tasks, time: Duration::from_secs(seconds), samples };
    let report = audit(&run.load()?, build, &effort, credentials).await?;
    // A closed pipe must not change the verdict.
    drop(writeln!(io::stdout(), "{report}"));
    ensure!(report.is_sound(), "the environment has a fault");
    Ok(())
}
