//! The `carbon-scheduler` environment: book compute jobs into the regions and hours with the cleanest electricity.

mod board;
mod episode;
mod options;
mod plan;
mod policy;
#[cfg(test)]
mod tests;
mod world;

use std::sync::Arc;

use troupe_input::InputError;
use troupe_proto::{Description, Observation, Task};
use troupe_settings::RunFile;

use self::{
    episode::Shift,
    options::Options,
    world::{STAGES, Stage, World},
};
use crate::{EnvError, Environment, Episode, Fingerprint, Rng, env_options, tasks};

const NAME: &str = "carbon-scheduler";
/// Raise it with any change to the tasks, their text or their scoring.
const REVISION: &str = "1";

const INSTRUCTIONS: &str = "Book each job where and when power is cleanest. A job must start by its deadline and \
    needs free GPUs for its whole run. Reply in JSON, naming every job: {\"JOB\":{\"region\":\"REGION\",\"start\":HOUR}}, \
    or {\"JOB\":\"defer\"} to decide an hour later.";

struct CarbonScheduler {
    stages: Vec<&'static Stage>,
    max_turns: u32,
    description: Description,
    resolved: toml::Table,
}

pub(crate) fn schema() -> serde_json::Value {
    troupe_settings::schema::of::<Options>()
}

/// Checks the options. Tasks are generated, so there is nothing to load.
pub(crate) fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    let stages: Vec<_> =
        STAGES.iter().filter(|stage| options.scenarios.iter().any(|name| name == stage.name)).collect();
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(NAME).add(REVISION).add(INSTRUCTIONS).add(&options.max_turns.to_string());
    fingerprint.add(&format!("{stages:?}"));
    let scenarios = stages.iter().map(|stage| tasks::generated(stage.name));
    Ok(Arc::new(CarbonScheduler {
        description: tasks::describe(NAME, scenarios, &episode::REWARDS, &fingerprint),
        resolved: env_options::resolved(run, &options)?,
        max_turns: options.max_turns,
        stages,
    }))
}

#[tonic::async_trait]
impl Environment for CarbonScheduler {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn options(&self) -> toml::Table {
        self.resolved.clone()
    }

    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let stage = *tasks::find(&self.description, &self.stages, task)?;
        let shift = Shift::new(World::generate(stage, &mut Rng::for_task(task)), self.max_turns);
        let opening = shift.ask(Observation::say("system", INSTRUCTIONS), "");
        Ok((Box::new(shift), opening))
    }
}
