//! `env-server check`: finds what would keep a run from learning, with no model. `docs/guides/diagnose.md` has the
//! rules.
//!
//! It is always a gRPC client, like an actor, so it sees what a run would see wherever the environment lives.

mod actions;
mod capacity;
mod client;
mod episodes;
mod errors;
mod exploits;
mod policy;
mod reach;
mod report;
mod rewards;
mod seeds;
mod trials;

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::ensure;
use tokio::time::Instant;
use troupe_service::Credentials;
use troupe_settings::{RunFile, RunFileArgs};

use self::{
    report::{Report, Topic},
    trials::Plan,
};

/// The most episodes that are played at once.
const AT_ONCE: usize = 8;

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

pub async fn run(args: Args, credentials: &Credentials) -> anyhow::Result<()> {
    let mut report = Report::default();
    audit(&args.run.load()?, &args, credentials, &mut report).await?;
    // A closed pipe must not change the verdict.
    drop(writeln!(io::stdout(), "{report}"));
    ensure!(report.is_sound(), "the environment has a fault");
    Ok(())
}

async fn audit(run: &RunFile, args: &Args, credentials: &Credentials, report: &mut Report) -> anyhow::Result<()> {
    let settings = &run.settings;
    let Some((servers, description)) = reach::connect(run, credentials, report).await? else { return Ok(()) };
    let scenarios = reach::scenarios(settings, &description, report);
    let tasks = trials::draw(&scenarios, args.tasks);
    let Some(first) = tasks.first() else { return Ok(()) };

    let (mut playable, mut at_once) = (Vec::new(), AT_ONCE);
    for server in &servers {
        if let Some(open) = capacity::measure(server, first, settings, servers.len(), report).await {
            playable.push(server.clone());
            at_once = at_once.min(open);
        }
    }
    let Some(server) = playable.first() else { return Ok(()) };

    let deadline = Instant::now() + Duration::from_secs(args.seconds);
    let plan =
        Plan { servers: &playable, description: &description, settings, samples: &args.samples, deadline, at_once };
    let trials = plan.play(&tasks).await;
    episodes::judge(&trials, &playable, settings, report);
    if trials.iter().any(|trial| !trial.episodes.is_empty()) {
        errors::judge(&trials, report);
        seeds::judge(&trials, report);
        seeds::judge_held_out(server, &scenarios, &trials, report).await;
        rewards::judge(&trials, &description, settings, report);
        exploits::judge(&trials, report);
    } else {
        report.fault(Topic::Episodes, "no episode was played to its end", "Mend what is named above.");
    }
    Ok(())
}
