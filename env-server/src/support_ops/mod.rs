//! The `support-ops` environment: the agent works a support case in which something misleads it.
//!
//! What misleads is sometimes right and the policy is drawn per task, so neither trust, contrariness nor memory
//! solves a case. Only a decision that was made after reading the evidence is paid.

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

use troupe_input::InputError;
use troupe_proto::{Description, Observation, Task};
use troupe_settings::RunFile;

use self::{
    case::{Case, SCENARIOS, Traps},
    episode::Shift,
    options::Options,
};
use crate::{EnvError, Environment, Episode, Fingerprint, env_options, tasks};

const NAME: &str = "support-ops";
/// Raised whenever a task, a text or a score changes.
const REVISION: &str = "1";

struct SupportOps {
    traps: Vec<Traps>,
    max_turns: u32,
    description: Description,
    resolved: toml::Table,
}

pub(crate) fn schema() -> serde_json::Value {
    troupe_settings::schema::of::<Options>()
}

/// Builds the environment from `[env.options]`.
pub(crate) fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    let resolved = env_options::resolved(run, &options)?;
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(NAME).add(REVISION).add(&resolved.to_string());
    let chosen = SCENARIOS.into_iter().filter(|(name, _)| options.scenarios.iter().any(|chosen| chosen == name));
    let (scenarios, traps): (Vec<_>, _) = chosen.map(|(name, traps)| (tasks::generated(name), traps)).unzip();
    let description = tasks::describe(NAME, scenarios, &grade::REWARDS, &fingerprint);
    Ok(Arc::new(SupportOps { traps, max_turns: options.max_turns, description, resolved }))
}

#[tonic::async_trait]
impl Environment for SupportOps {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn options(&self) -> toml::Table {
        self.resolved.clone()
    }

    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let traps = *tasks::find(&self.description, &self.traps, task)?;
        let (shift, opening) = Shift::start(Case::draw(task, traps), self.max_turns);
        Ok((Box::new(shift), opening))
    }
}
