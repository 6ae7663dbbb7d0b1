//! The audit of `env-server check`: finds what would keep a run from learning, with no model.
//!
//! It is always a gRPC client, like an actor, so it sees what a run would see wherever the environment lives. It
//! must not know of tokens, of libtorch, or which environments there are.

mod actions;
mod capacity;
mod episodes;
mod errors;
mod exploits;
mod policy;
mod reach;
mod report;
mod rewards;
mod seeds;
mod trials;

use std::time::Duration;

use tokio::time::Instant;
use troupe_environment::{Builder, client::Server};
use troupe_proto::Description;
use troupe_service::Credentials;
use troupe_settings::{RunFile, Settings};

pub use self::report::Report;
use self::{report::Topic, trials::Plan};

/// The most episodes that are played at once.
const AT_ONCE: usize = 8;

/// How much to play.
pub struct Effort {
    /// How many tasks, shared among the scenarios.
    pub tasks: u64,
    /// After this long, what there is gets judged.
    pub time: Duration,
    /// Valid replies, for an environment that blind play gets nowhere in.
    pub samples: Vec<String>,
}

/// Audits the servers of the run's `env.urls` or, if it has none, the environment that `build` makes of it.
pub async fn audit(
    run: &RunFile,
    build: Builder,
    effort: &Effort,
    credentials: &Credentials,
) -> anyhow::Result<Report> {
    let mut report = Report::default();
    if let Some((servers, description)) = reach::connect(run, build, credentials, &mut report).await? {
        examine(&servers, &description, &run.settings, effort, &mut report).await;
    }
    Ok(report)
}

async fn examine(
    servers: &[Server],
    description: &Description,
    settings: &Settings,
    effort: &Effort,
    report: &mut Report,
) {
    let scenarios = reach::scenarios(settings, description, report);
    let tasks = trials::draw(&scenarios, effort.tasks);
    let Some(first) = tasks.first() else { return };

    let (mut playable, mut at_once) = (Vec::new(), AT_ONCE);
    for server in servers {
        if let Some(open) = capacity::measure(server, first, settings, servers.len(), report).await {
            playable.push(server.clone());
            at_once = at_once.min(open);
        }
    }
    let Some(server) = playable.first() else { return };

    let deadline = Instant::now() + effort.time;
    let plan = Plan { servers: &playable, description, settings, samples: &effort.samples, deadline, at_once };
    let trials = plan.play(&tasks).await;
    episodes::judge(&trials, &playable, settings, report);
    if trials.iter().any(|trial| !trial.episodes.is_empty()) {
        errors::judge(&trials, report);
        seeds::judge(&trials, report);
        seeds::judge_held_out(server, &scenarios, &trials, report).await;
        rewards::judge(&trials, description, settings, report);
        exploits::judge(&trials, report);
    } else {
        report.fault(Topic::Episodes, "no episode was played to its end", "Mend what is named above.");
    }
}
