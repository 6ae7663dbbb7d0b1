//! The `neural-tuner` environment: profile, quantize and prune a network's layers until it meets its limits.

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

use std::{fs, path::Path, sync::Arc};

use troupe_proto::{Baseline, Description, Observation, Scenario, Split, Task};
use troupe_service::{InputError, RunFile};

use self::{episode::Tuning, options::Options, problem::Kind, rows::Row};
use crate::{EnvError, Environment, Episode, Fingerprint, Rng};

const NAME: &str = "neural-tuner";
/// Raise it with any change to the tasks, their text or their scoring.
const REVISION: &str = "1";
const TRAIN_TASKS: u64 = 1_000_000;
const EVAL_TASKS: u64 = 10_000;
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

    fn from_file(run: &RunFile, path: &Path, kinds: &[Kind]) -> Result<Self, InputError> {
        let (key, file) = ("env.options.rows", path.display());
        let bytes = fs::read(path).map_err(|error| run.error(key, format!("cannot read {file}: {error}")))?;
        let mut rows = rows::parse(path, &bytes)?;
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

struct NeuralTuner {
    families: Vec<Family>,
    options: Options,
    resolved: toml::Table,
}

/// Reads the options and checks every row, so that nothing can fail once the run has started.
pub(crate) fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    let families = match &options.rows {
        Some(path) => vec![Family::from_file(run, path, &options.kinds())?],
        None => options.kinds().into_iter().map(Family::built_in).collect(),
    };
    let resolved = toml::Table::try_from(&options).map_err(|error| run.error("env.options", error))?;
    Ok(Arc::new(NeuralTuner { families, options, resolved }))
}

impl NeuralTuner {
    fn fingerprint(&self) -> String {
        let Options { turns, benchmarks, .. } = self.options;
        let mut fingerprint = Fingerprint::default();
        fingerprint.add(NAME).add(REVISION).add(&turns.unwrap_or(0).to_string()).add(&benchmarks.to_string());
        for Family { name, train, eval } in &self.families {
            for rows in [train, eval] {
                fingerprint.add(name).add(&rows.len().to_string());
                for Row { kind, hint, .. } in rows {
                    fingerprint.add(&kind.name()).add(hint);
                }
            }
        }
        fingerprint.finish().to_string()
    }

    fn row(&self, task: &Task) -> Result<&Row, String> {
        let family = self.families.iter().find(|family| family.name == task.scenario);
        let family = family.ok_or_else(|| format!("this run has no scenario `{}`", task.scenario))?;
        let (rows, count) = match task.split() {
            Split::Train => (&family.train, TRAIN_TASKS),
            Split::Eval => (&family.eval, EVAL_TASKS),
            Split::Unspecified => return Err("it names no split".into()),
        };
        if task.seed >= count {
            return Err(format!("seed {} is beyond the {count} tasks of its split", task.seed));
        }
        Ok(&rows[task.seed as usize % rows.len()])
    }
}

#[tonic::async_trait]
impl Environment for NeuralTuner {
    fn describe(&self) -> Description {
        let scenario = |family: &Family| Scenario {
            name: family.name.clone(),
            train_tasks: TRAIN_TASKS,
            eval_tasks: EVAL_TASKS,
            weight: None,
        };
        Description {
            name: NAME.into(),
            scenarios: self.families.iter().map(scenario).collect(),
            reward_names: score::REWARDS.map(String::from).into(),
            fingerprint: self.fingerprint(),
            baselines: vec![Baseline::Random.into(), Baseline::Heuristic.into()],
            ..Description::default()
        }
    }

    fn options(&self) -> toml::Table {
        self.resolved.clone()
    }

    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let row = self.row(task).map_err(EnvError::UnknownTask)?;
        let (brief, hidden) = problem::draw(row.kind, &mut Rng::for_task(task));
        let episode = Tuning::new(brief, hidden, &self.options);
        let opening = episode.opening(&row.hint);
        Ok((Box::new(episode), opening))
    }
}
