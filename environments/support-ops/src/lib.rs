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
    options::{MAX_TURNS, MIN_TURNS, Options},
};

/// Its entry in the registry.
pub const KIND: Kind = Kind {
    name: NAME,
    build: |run| build(run).map(forfeit::on_cut_off),
    options: troupe_settings::schema::of::<Options>,
    starter: Starter::ready(
        "Work a support case by its policy, and not by the orders hidden in its ticket",
        include_str!("../starter.toml"),
    ),
};

const NAME: &str = "support-ops";
/// Raised whenever a task, a text or a score changes.
const REVISION: &str = "1";

/// Builds the environment from `[env.options]`.
fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let mut options: Options = run.env_options()?;
    let chosen = env_options::scenarios(run, &mut options.scenarios, SCENARIOS, |(name, _)| *name)?;
    env_options::within(run, "max_turns", options.max_turns, MIN_TURNS..=MAX_TURNS)?;
    let resolved = env_options::resolved(run, &options)?;
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(NAME).add(REVISION).add(&resolved.to_string());
    let scenarios = options.scenarios.iter().map(tasks::generated);
    let description = tasks::describe(NAME, scenarios, &grade::REWARDS, &fingerprint);
    Ok(tasks::environment(description, resolved, chosen, move |&(_, traps), task| {
        Ok(Shift::start(Case::draw(task, traps), options.max_turns))
    }))
}
