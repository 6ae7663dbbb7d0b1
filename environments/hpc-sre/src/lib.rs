//! The `hpc-sre` environment: the agent repairs a small Slurm cluster through a shell.
//!
//! The shell, its files and the cluster's tools all live in memory, so no command reaches the real host.
//!
//! It must not know of tokens, of libtorch, or of other environments.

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

use strum::VariantArray;
use troupe_environment::{Environment, Fingerprint, Kind, Starter, env_options, forfeit, tasks};
use troupe_input::InputError;
use troupe_settings::RunFile;

use self::{
    episode::Repair,
    incident::{Fault, Incident},
    options::Options,
};

/// Its entry in the registry.
pub const KIND: Kind = Kind {
    name: NAME,
    build: |run| build(run).map(forfeit::on_cut_off),
    options: troupe_settings::schema::of::<Options>,
    starter: Starter::ready("Repair a Slurm cluster through a simulated shell", include_str!("../starter.toml")),
};

const NAME: &str = "hpc-sre";
/// Raise this when a task, a command's output or a reward changes.
const REVISION: &str = "1";

/// Builds the environment from the run's options.
fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let mut options: Options = run.env_options()?;
    let faults = env_options::scenarios(run, &mut options.scenarios, Fault::VARIANTS, |fault| fault.to_string())?;
    env_options::within(run, "max_turns", options.max_turns, 1..=options::MAX_TURNS)?;
    let resolved = env_options::resolved(run, &options)?;
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(NAME).add(REVISION).add(&resolved.to_string());
    let scenarios = faults.iter().map(|fault| tasks::generated(fault.to_string()));
    let description = tasks::describe(NAME, scenarios, &episode::REWARDS, &fingerprint);
    Ok(tasks::environment(description, resolved, faults, move |&&fault, task| {
        Ok(Repair::open(Incident::draw(fault, task), &options))
    }))
}
