//! The report: one page with a run's verdict, curves and episodes, as a file or live. See `docs/guides/watch.md#in-a-browser`.
//!
//! It is made from the run directory alone, so training never waits for it. The page itself is in `assets/`.

mod curves;
mod file;
mod groups;
mod live;
mod page;
mod run;
mod server;
#[cfg(test)]
mod tests;

use std::{
    cell::OnceCell,
    collections::HashSet,
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::bail;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use troupe_input::InputError;
use troupe_run::{
    files::names_in,
    layout::{EPISODES, RANKING, REPORT},
};
use troupe_service::terminal;

use self::run::{Run, kind_of};
pub use self::server::LiveArgs;
use crate::ranking::{Entrant, Ranking};

/// How long a learner that has been told to stop goes on adding episodes to its report.
const AFTER_STOP: Duration = Duration::from_secs(2);
/// Bytes of transcripts that take long enough to be announced.
const LARGE: u64 = 50_000_000;
/// The generator tag is within this many bytes of a report's start.
const HEAD: u64 = 4096;

/// Which runs to report on.
#[derive(clap::Args)]
pub struct Args {
    /// Run directories, or those of a sweep or of `learner eval --out`; several are compared
    #[arg(value_name = "DIR", required = true)]
    runs: Vec<PathBuf>,
    /// The page to write [default: DIR/report.html, or ./report.html for several]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

/// Writes the page, and prints its path.
pub fn write(args: &Args) -> anyhow::Result<()> {
    let mut runs = Vec::new();
    for path in &args.runs {
        if kind_of(path).is_none() && path.join(RANKING).is_file() {
            let mut within: Vec<_> = names_in(path)?.iter().map(|name| path.join(name)).collect();
            within.retain(|folder| kind_of(folder).is_some());
            within.sort();
            runs.extend(within);
        // `SWEEP/*` names these too.
        } else if args.runs.len() == 1 || ![RANKING, REPORT].iter().any(|name| path.ends_with(name)) {
            runs.push(path.clone());
        }
    }
    // With none, the first is refused for what it is.
    let runs = if runs.is_empty() { &args.runs } else { &runs };
    let mut runs = runs.iter().map(|path| Run::open(path)).collect::<Result<Vec<_>, _>>()?;
    if runs.iter().map(|run| &run.name).collect::<HashSet<_>>().len() < runs.len() {
        runs.iter_mut().for_each(|run| run.name = run.path.display().to_string());
    }
    let out = match (&args.out, &args.runs[..]) {
        (Some(out), _) => out.clone(),
        (None, [only]) => only.join(REPORT),
        (None, _) => REPORT.into(),
    };
    let is_html = out.extension().is_some_and(|end| ["html", "htm"].iter().any(|it| end.eq_ignore_ascii_case(it)));
    if out.is_dir() {
        bail!(InputError(format!("{} is a directory; give --out a file, such as {REPORT}", out.display())));
    } else if is_foreign(&out) && !(out.is_file() && is_html) {
        bail!(InputError(format!("{} exists and is not an .html file, so it is not replaced", out.display())));
    } else if args.out.is_none() && is_foreign(&out) {
        bail!(InputError(format!("{} is not Troupe's; move it away, or name a file with --out", out.display())));
    }
    let entrants =
        if runs.len() > 1 { runs.iter_mut().map(entrant).collect::<anyhow::Result<_>>()? } else { Vec::new() };
    let ranking = (runs.len() > 1).then(|| Ranking::of_runs(&entrants.iter().collect::<Vec<_>>()));
    file::write(&mut runs, ranking.as_ref(), &out, &|| false)?;
    for run in &runs {
        run.notes().iter().for_each(|note| warn!("{}: {note}", run.path.display()));
    }
    terminal::print(out.display());
    Ok(())
}

fn entrant(run: &mut Run) -> anyhow::Result<Entrant> {
    run.follow(&|| false)?;
    let summary = run.summary();
    Ok(run.entrant(&summary))
}

/// Ranks the runs in a sweep's `directory`, each of which has a name and may have a problem, and leaves a report there.
pub fn close_sweep(directory: &Path, names: &[(String, Option<String>)], stop: &CancellationToken) -> Ranking {
    let (mut runs, mut entrants) = (Vec::new(), Vec::new());
    for (name, problem) in names {
        let folder = directory.join(name);
        let read = Run::open(&folder).map_err(Into::into).and_then(|mut run| {
            let entrant = entrant(&mut run)?;
            runs.push(run);
            anyhow::Ok(entrant)
        });
        let unscored = |problem| Entrant::read(name, &folder, Err(problem));
        entrants.push(match problem {
            Some(problem) => unscored(problem.clone()),
            None => read.unwrap_or_else(|error| unscored(format!("unreadable: {error:#}"))),
        });
    }
    let ranking = Ranking::of_runs(&entrants.iter().collect::<Vec<_>>());
    if !runs.is_empty() {
        leave_of(Ok(runs), Some(&ranking), directory, stop);
    }
    ranking
}

/// Whether there is a file at `path` that is not a report.
pub fn is_foreign(path: &Path) -> bool {
    let mut head = Vec::new();
    let is_read = path.is_file() && File::open(path).and_then(|file| file.take(HEAD).read_to_end(&mut head)).is_ok();
    let is_report = head.starts_with(b"<!doctype html>") && String::from_utf8_lossy(&head).contains(page::GENERATOR);
    path.exists() && !path.is_dir() && !(is_read && is_report)
}

/// Leaves a report in the directory of a run that is ending. A failure is only logged.
pub fn leave(directory: &Path, stop: &CancellationToken) {
    leave_of(Run::open(directory).map(|run| vec![run]), None, directory, stop);
}

fn leave_of(runs: Result<Vec<Run>, InputError>, ranking: Option<&Ranking>, directory: &Path, stop: &CancellationToken) {
    let (out, stopped) = (directory.join(REPORT), OnceCell::new());
    if is_foreign(&out) {
        let (out, directory) = (out.display(), directory.display());
        warn!("no report was written: {out} is not Troupe's; move it away, and run `learner report {directory}`");
        return;
    }
    let transcripts = runs.iter().flatten().flat_map(|run| fs::read_dir(run.path.join(EPISODES))).flatten();
    let bytes: u64 = transcripts.filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum();
    if bytes >= LARGE {
        info!("writing the report, from {} MB of transcripts", bytes / 1_000_000);
    }
    let out_of_time = || stop.is_cancelled() && stopped.get_or_init(Instant::now).elapsed() > AFTER_STOP;
    match runs.map_err(Into::into).and_then(|mut runs| file::write(&mut runs, ranking, &out, &out_of_time)) {
        Ok(()) => info!("the report is {}", out.display()),
        Err(error) => warn!("no report was written: {error:#}; `learner report {}` tries again", directory.display()),
    }
}
