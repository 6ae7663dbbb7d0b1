//! The audit of `env-server check`: finds what would keep a run from learning, with no model.
//!
//! It is always a gRPC client, like an actor, so it sees what a run would see wherever the environment lives. It
//! must not know of tokens, of libtorch, or which environments there are.

mod capacity;
mod episodes;
mod errors;
mod exploits;
mod policy;
mod reach;
mod report;
mod rewards;
mod scoring;
mod seeds;
mod trials;

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use troupe_environment::{Builder, Front, Servers};
use troupe_scorer::{Patience, Scorers};
use troupe_service::Credentials;
use troupe_settings::RunFile;

pub use self::report::Report;
use self::{report::Topic, trials::Plan};

/// The most episodes that are played at once.
const AT_ONCE: usize = 8;

/// How much to play.
#[derive(clap::Args)]
pub struct Effort {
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

/// Audits the servers of the run's `env.urls` or `env.python` or, if it has none, the environment that `build` makes of it.
/// A server that runs an agent gets a `front`.
pub async fn audit(
    run: &RunFile,
    (build, front): (Builder, Front),
    effort: &Effort,
    credentials: &Credentials,
) -> anyhow::Result<Report> {
    let mut report = Report::default();
    let named = Servers::of_env(run, credentials).await?.map(Arc::new);
    let servers = match &named {
        Some(named) => named.dial()?,
        None => reach::host(run, reach::load(run, build).await?).await?,
    };
    let mut reached = reach::connect(servers, &mut report).await?;
    if let Some((named, (_, description))) = named.as_ref().zip(reached.as_ref()).filter(|it| it.1.1.agent.is_some()) {
        reached = reach::connect(reach::host(run, front(run, named, description)?).await?, &mut report).await?;
    }
    let Some((servers, mut description)) = reached else { return Ok(report) };
    let scorers = &Scorers::find(run, named.as_ref(), &mut description, credentials, Patience::Brief).await?;
    let (servers, description) = (&servers, &description);
    for warning in &description.warnings {
        report.warn(Topic::Rewards, warning, "Correct env.options, or the data.");
    }
    let settings = &run.settings;
    let scenarios = reach::scenarios(settings, description, &mut report);
    let tasks = trials::draw(&scenarios, effort.tasks);
    let Some(first) = tasks.first() else { return Ok(report) };

    let (mut playable, mut at_once) = (Vec::new(), AT_ONCE);
    for server in servers {
        if let Some(open) = capacity::measure(server, first, settings, servers.len(), &mut report).await {
            playable.push(server.clone());
            at_once = at_once.min(open);
        }
    }
    let Some(server) = playable.first() else { return Ok(report) };

    let time = Duration::from_secs(effort.seconds);
    let deadline = Instant::now() + time;
    let plan = Plan { servers: &playable, description, scorers, settings, samples: &effort.samples, deadline, at_once };
    let mut trials = plan.play(&tasks).await;
    episodes::judge(&trials, &playable, settings, &mut report);
    if trials.iter().any(|trial| !trial.episodes.is_empty()) {
        errors::judge(&trials, &mut report);
        seeds::judge(&trials, &mut report);
        seeds::judge_held_out(server, &scenarios, &trials, &mut report).await;
        if let Some(judge) = &scorers.judge {
            scoring::judge(judge, &mut trials, (description, settings), Instant::now() + time, &mut report).await;
        }
        if !trials.is_empty() {
            rewards::judge(&trials, description, settings, &mut report);
            exploits::judge(&trials, &mut report);
        }
    } else {
        report.fault(Topic::Episodes, "no episode was played to its end", "Mend what is named above.");
    }
    Ok(report)
}
