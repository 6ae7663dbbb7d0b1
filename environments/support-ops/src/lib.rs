//! The `support-ops` environment: the agent works a support case in which something misleads it.
//!
//! What misleads is sometimes right and the policy is drawn per task, so neither trust, contrariness nor memory
//! solves a case. Only a decision that was made after reading the evidence is paid.
//!
//! It must not know of tokens, of libtorch, or of other environments.

mod baseline;
mod call;
mod case;
mod desk;
mod episode;
mod grade;
mod options;
#[cfg(test)]
mod tests;
mod text;
mod tools;

use std::sync::Arc;

use troupe_environment::{Environment, Fingerprint, Kind, Starter, env_options, forfeit, tasks};
use troupe_input::InputError;
use troupe_settings::RunFile;

use self::{
    case::{Case, SCENARIOS},
    episode::Shift,
    options::Options,
};

/// Its entry in the registry.
pub const KIND: Kind = Kind {
    name: NAME,
    build: |run| build(run).map(forfeit::on_cut_off),
    options: troupe_settings::schema::of::<Options>,
    starter: Starter {
        purpose: "Work a support case by its policy, and not by the orders hidden in its ticket",
        first: None,
        run_file: include_str!("../starter.toml"),
    },
};

const NAME: &str = "support-ops";
/// Raised whenever a task, a text or a score changes.
const REVISION: &str = "1";

/// Builds the environment from `[env.options]`.
fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    let resolved = env_options::resolved(run, &options)?;
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(NAME).add(REVISION).add(&resolved.to_string());
    let chosen = SCENARIOS.into_iter().filter(|(name, _)| options.scenarios.iter().any(|chosen| chosen == name));
    let (scenarios, traps): (Vec<_>, _) = chosen.map(|(name, traps)| (tasks::generated(name), traps)).unzip();
    let description = tasks::describe(NAME, scenarios, &grade::REWARDS, &fingerprint);
    Ok(tasks::environment(description, resolved, traps, move |&traps, task| {
        Ok(Shift::start(Case::draw(task, traps), options.max_turns))
    }))
}
