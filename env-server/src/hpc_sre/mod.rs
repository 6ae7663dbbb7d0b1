//! The `hpc-sre` environment: the agent repairs a small Slurm cluster through a shell.
//!
//! The shell, its files and the cluster's tools all live in memory, so no command reaches the real host.

mod cluster;
mod config;
mod disk;
mod episode;
mod incident;
mod options;
mod policy;
mod shell;
#[cfg(test)]
mod tests;
mod tools;

use std::sync::Arc;

use troupe_proto::{Baseline, Description, Observation, Scenario, Split, Task};
use troupe_service::{InputError, RunFile};

use self::{episode::Repair, incident::Incident, options::Options};
use crate::{EnvError, Environment, Episode, Fingerprint};

const NAME: &str = "hpc-sre";
/// Raise this when a task, a command's output or a reward changes.
const REVISION: &str = "1";
const TRAIN_TASKS: u64 = 1_000_000;
const EVAL_TASKS: u64 = 10_000;

struct HpcSre {
    options: Options,
    resolved: toml::Table,
}

/// Builds the environment from the run's options.
pub(crate) fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    let resolved = toml::Table::try_from(&options).map_err(|error| run.error("env.options", error))?;
    Ok(Arc::new(HpcSre { options, resolved }))
}

#[tonic::async_trait]
impl Environment for HpcSre {
    fn describe(&self) -> Description {
        let scenarios = self.options.faults().map(|fault| Scenario {
            name: fault.name().into(),
            train_tasks: TRAIN_TASKS,
            eval_tasks: EVAL_TASKS,
            weight: None,
        });
        let fingerprint = Fingerprint::default().add(NAME).add(REVISION).add(&self.resolved.to_string()).finish();
        Description {
            name: NAME.into(),
            scenarios: scenarios.collect(),
            reward_names: episode::REWARDS.map(String::from).into(),
            fingerprint: fingerprint.to_string(),
            baselines: vec![Baseline::Random.into(), Baseline::Heuristic.into()],
            ..Description::default()
        }
    }

    fn options(&self) -> toml::Table {
        self.resolved.clone()
    }

    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let Some(fault) = self.options.faults().find(|fault| fault.name() == task.scenario) else {
            let known = self.options.scenarios.join(", ");
            return Err(EnvError::UnknownTask(format!("`{}` is not one of the scenarios: {known}", task.scenario)));
        };
        let count = match task.split() {
            Split::Train => TRAIN_TASKS,
            Split::Eval => EVAL_TASKS,
            Split::Unspecified => return Err(EnvError::UnknownTask("it names no split".into())),
        };
        if task.seed >= count {
            return Err(EnvError::UnknownTask(format!("seed {} is beyond the {count} tasks of its split", task.seed)));
        }
        let (episode, opening) = Repair::open(Incident::draw(fault, task), &self.options);
        Ok((Box::new(episode), opening))
    }
}
