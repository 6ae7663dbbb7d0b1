//! The `neural-tuner` environment: profile, quantize and prune a network's layers until it meets its limits.
//!
//! It must not know of tokens, of libtorch, or of other environments.

mod episode;
mod options;
mod plan;
mod policy;
mod problem;
mod rows;
mod score;
#[cfg(test)]
mod tests;
mod tools;

use std::{path::Path, sync::Arc};

use troupe_environment::{Environment, Fingerprint, Rng, Starter, env_options, forfeit, tasks};
use troupe_input::InputError;
use troupe_proto::Split;
use troupe_settings::RunFile;

use self::{episode::Tuning, options::Options, problem::Kind, rows::Row};

/// Its entry in the registry.
pub const KIND: troupe_environment::Kind = troupe_environment::Kind {
    name: NAME,
    build: |run| build(run).map(forfeit::on_cut_off),
    options: troupe_settings::schema::of::<Options>,
    starter: Starter::ready(
        "Profile, quantize and prune a network to meet its limits",
        include_str!("../starter.toml"),
    ),
};

const NAME: &str = "neural-tuner";
/// Raise it with any change to the tasks, their text or their scoring.
const REVISION: &str = "1";
/// The one scenario of a run that has a file of rows.
const ROWS: &str = "rows";

/// A scenario. The seeds of each split go round its rows, of which there is at least one.
struct Family {
    name: String,
    train: Vec<Row>,
    eval: Vec<Row>,
}

impl Family {
    fn built_in(kind: Kind) -> Self {
        let rows = vec![Row { id: kind.name(), kind, hint: String::new() }];
        Self { name: kind.name(), train: rows.clone(), eval: rows }
    }

    fn from_file(run: &RunFile, path: &Path, options: &Options, kinds: &[Kind]) -> Result<Self, InputError> {
        let (key, file) = ("env.options.rows", path.display());
        let text = troupe_rows::text::read(run, key, path, options.encoding.as_deref())?;
        let mut rows = rows::parse(path, &text).map_err(|flaw| flaw.in_file(path))?;
        rows.retain(|row| kinds.contains(&row.kind));
        if rows.len() < 2 {
            let problem = format!("a split needs 2 rows, and {file} has {} in the chosen scenarios", rows.len());
            return Err(run.error(key, problem));
        }
        let [train, eval] = rows::split(rows, run.settings.seed);
        tracing::info!("{NAME}: {} training rows and {} held out", train.len(), eval.len());
        Ok(Self { name: ROWS.into(), train, eval })
    }
}

/// Reads the options and checks every row, so that nothing can fail once the run has started.
fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let mut options: Options = run.env_options()?;
    let kinds = env_options::scenarios(run, &mut options.scenarios, Kind::all(), |kind| kind.name())?;
    env_options::within(run, "max_turns", options.max_turns.unwrap_or(1), 1..=options::MAX_TURNS)?;
    env_options::within(run, "benchmarks", options.benchmarks, 0..=options::MAX_TURNS)?;
    options.rows = options.rows.map(|path| run.resolve("env.options.rows", path));
    let families = match &options.rows {
        Some(path) => vec![Family::from_file(run, path, &options, &kinds)?],
        None => kinds.into_iter().map(Family::built_in).collect(),
    };
    let scenarios = families.iter().map(|family| tasks::generated(&family.name));
    let description = tasks::describe(NAME, scenarios, &score::REWARDS, &fingerprint(&options, &families));
    let resolved = env_options::resolved(run, &options)?;
    Ok(tasks::environment(description, resolved, families, move |family, task| {
        let rows = if task.split() == Split::Eval { &family.eval } else { &family.train };
        let row = &rows[task.seed as usize % rows.len()];
        let (brief, hidden) = problem::draw(row.kind, &mut Rng::for_task(task));
        let episode = Tuning::new(brief, hidden, &options);
        let opening = episode.opening(&row.hint);
        Ok((episode, opening))
    }))
}

fn fingerprint(options: &Options, families: &[Family]) -> Fingerprint {
    let Options { max_turns, benchmarks, .. } = options;
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(NAME).add(REVISION).add(&max_turns.unwrap_or(0).to_string()).add(&benchmarks.to_string());
    for Family { name, train, eval } in families {
        for rows in [train, eval] {
            fingerprint.add(name).add(&rows.len().to_string());
            for Row { kind, hint, .. } in rows {
                fingerprint.add(&kind.name()).add(hint);
            }
        }
    }
    fingerprint
}
