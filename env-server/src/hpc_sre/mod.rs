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

use troupe_input::InputError;
use troupe_proto::{Description, Observation, Task};
use troupe_settings::RunFile;

use self::{
    episode::Repair,
    incident::{Fault, Incident},
    options::Options,
};
use crate::{EnvError, Environment, Episode, Fingerprint, env_options, tasks};

const NAME: &str = "hpc-sre";
/// Raise this when a task, a command's output or a reward changes.
const REVISION: &str = "1";

struct HpcSre {
    faults: Vec<Fault>,
    options: Options,
    description: Description,
    resolved: toml::Table,
}

pub(crate) fn schema() -> serde_json::Value {
    troupe_settings::schema::of::<Options>()
}

/// Builds the environment from the run's options.
pub(crate) fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    let resolved = env_options::resolved(run, &options)?;
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(NAME).add(REVISION).add(&resolved.to_string());
    let faults: Vec<_> = options.faults().collect();
    let scenarios = faults.iter().map(|fault| tasks::generated(fault.name()));
    let description = tasks::describe(NAME, scenarios, &episode::REWARDS, &fingerprint);
    Ok(Arc::new(HpcSre { faults, options, description, resolved }))
}

#[tonic::async_trait]
impl Environment for HpcSre {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn options(&self) -> toml::Table {
        self.resolved.clone()
    }

    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let fault = *tasks::find(&self.description, &self.faults, task)?;
        let (episode, opening) = Repair::open(Incident::draw(fault, task), &self.options);
        Ok((Box::new(episode), opening))
    }
}
