//! `learner sweep`: one run for each setting, one after another, and then one table and one report.

mod child;
mod plan;

use std::{
    fs::{self, File, TryLockError},
    path::{Path, PathBuf},
};

use anyhow::bail;
use serde_json::json;
use tracing::{info, warn};
use troupe_input::{InputError, text};
use troupe_insight::report::{self, LiveArgs};
use troupe_run::{
    files::{remove, write_atomically},
    layout::{ADAPTER, COMPARISON, LOGS, MANIFEST},
};
use troupe_service::{CredentialArgs, exit::Resumable, terminal};
use troupe_settings::{Axis, RunFileArgs};

use self::{
    child::{Job, Launcher, Work},
    plan::Planned,
};

/// In a run's folder once its learner has ended well, uploads and all. It holds a hash of the settings.
const FINISHED: &str = ".finished";

/// What to sweep.
#[derive(clap::Args)]
#[group(id = "sweep")]
pub struct Args {
    #[command(flatten)]
    run: RunFileArgs,
    /// A setting and its values, each as --set takes it; several make a grid
    #[arg(long, value_name = "KEY=A,B,C", required = true)]
    over: Vec<Axis>,
    /// The folder of the runs; those that are already there are resumed [default: runs/NAME-sweep-HASH]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Actors to start for each run [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    local_actors: Option<u8>,
    #[command(flatten)]
    live: LiveArgs,
    /// Allow a --report-bind that other machines can reach, with no credential
    #[arg(long)]
    insecure: bool,
    #[command(flatten)]
    credentials: CredentialArgs,
    /// Be one of a sweep's runs.
    #[arg(long, hide = true)]
    child: bool,
}

/// Checks every run, trains those that have not finished, and prints the table. `service` is the name in traces.
pub fn run(args: Args, service: &'static str) -> anyhow::Result<()> {
    if args.child {
        return child::work(args, service);
    }
    let text = text::read(&args.run.config)?;
    let runs = plan::runs(&args.run, &text, &args.over)?;
    let out = args.out.unwrap_or_else(|| plan::default_folder(&args.run.config, &runs[0].settings, &args.over));
    let refuse = |problem: &dyn std::fmt::Display| InputError(format!("--out {}: {problem}", out.display()));
    if [MANIFEST, LOGS[1]].iter().any(|name| out.join(name).exists()) {
        bail!(refuse(&"it holds a run or an evaluation, and a sweep needs a folder of its own"));
    }
    let launcher = Launcher::new()?;
    let launch = |work| launcher.run(&Job { text: text.clone(), out: out.clone(), work });
    let checked = launch(Work::Check(runs.clone()));
    if launcher.stop.is_cancelled() {
        bail!(Resumable("interrupted before anything was trained".into()));
    }
    checked?;

    let lock = fs::create_dir_all(&out).and_then(|()| File::open(&out)).map_err(|error| refuse(&error))?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        bail!(refuse(&"another sweep is using this directory"));
    }
    info!("the sweep's directory is {}", out.display());
    let (mut problems, mut failed) = (Vec::new(), 0);
    for (run, number) in runs.iter().zip(1..) {
        let (place, marker) = (format!("run {number} of {}", runs.len()), out.join(&run.name).join(FINISHED));
        let problem = if is_finished(run, &out) {
            info!("{place} has already finished: {}", run.name);
            None
        } else if launcher.stop.is_cancelled() {
            Some("waiting".to_owned())
        } else {
            info!("starting {place}: {}", run.name);
            let beside = runs.iter().filter(|it| is_finished(it, &out)).map(|it| out.join(&it.name)).collect();
            let outcome = remove(&marker).and_then(|()| launch(Work::Train { run: run.clone().into(), beside }));
            match outcome.and_then(|()| write_atomically(&marker, stamp(run).as_bytes())) {
                Ok(()) => None,
                Err(error) if error.is::<Resumable>() => Some("stopped".into()),
                Err(error) => {
                    warn!("{place} failed, and the others go on");
                    failed += 1;
                    Some(format!("failed: {error:#}"))
                }
            }
        };
        problems.push((run.name.clone(), problem));
    }

    let ranking = report::close_sweep(&out, &problems, &launcher.stop);
    terminal::print(&ranking);
    ranking.write(&out)?;
    let (left, all) = (problems.iter().filter(|(_, problem)| problem.is_some()).count(), runs.len());
    if failed > 0 && !launcher.stop.is_cancelled() {
        bail!("{failed} of {all} runs failed; the same command tries again");
    } else if left > 0 {
        bail!(Resumable(format!("{left} of {all} runs have not finished; the same command takes them up again")));
    }
    Ok(())
}

fn stamp(run: &Planned) -> String {
    plan::hash(&json!(run.settings).to_string())
}

fn is_finished(run: &Planned, out: &Path) -> bool {
    let folder = out.join(&run.name);
    // A run that is being trained further by hand has no closing table.
    let has_ended = folder.join(ADAPTER).is_dir() && (run.settings.eval.every == 0 || folder.join(COMPARISON).exists());
    has_ended && fs::read_to_string(folder.join(FINISHED)).is_ok_and(|stored| stored == stamp(run))
}
