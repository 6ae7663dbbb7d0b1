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

use troupe_proto::{Baseline, Description, Observation, Scenario, Split, Task};
use troupe_service::{InputError, RunFile};

use self::{
    episode::Shift,
    options::Options,
    world::{STAGES, Stage, World},
};
use crate::{EnvError, Environment, Episode, Fingerprint, Rng};

const NAME: &str = "carbon-scheduler";
/// Raise it with any change to the tasks, their text or their scoring.
const REVISION: &str = "1";
const TRAIN_TASKS: u64 = 1_000_000;
const EVAL_TASKS: u64 = 10_000;

const INSTRUCTIONS: &str = "Book each job where and when power is cleanest. A job must start by its deadline and \
    needs free GPUs for its whole run. Reply in JSON, naming every job: {\"JOB\":{\"region\":\"REGION\",\"start\":HOUR}}, \
    or {\"JOB\":\"defer\"} to decide an hour later.";

struct CarbonScheduler {
    stages: Vec<&'static Stage>,
    max_turns: u32,
    options: toml::Table,
}

/// Checks the options. Tasks are generated, so there is nothing to load.
pub(crate) fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    Ok(Arc::new(CarbonScheduler {
        stages: STAGES.iter().filter(|stage| options.scenarios.iter().any(|name| name == stage.name)).collect(),
        max_turns: options.max_turns,
        options: toml::Table::try_from(&options).map_err(|error| run.error("env.options", error))?,
    }))
}

impl CarbonScheduler {
    fn stage_of(&self, task: &Task) -> Result<&'static Stage, String> {
        let (split, tasks) = match task.split() {
            Split::Train => ("train", TRAIN_TASKS),
            Split::Eval => ("eval", EVAL_TASKS),
            Split::Unspecified => return Err("it names no split".into()),
        };
        if task.seed >= tasks {
            return Err(format!("seed {} is beyond the {tasks} tasks of the {split} split", task.seed));
        }
        let stage = self.stages.iter().copied().find(|stage| stage.name == task.scenario);
        stage.ok_or_else(|| format!("this run has no scenario `{}`", task.scenario))
    }
}

#[tonic::async_trait]
impl Environment for CarbonScheduler {
    fn describe(&self) -> Description {
        let mut fingerprint = Fingerprint::default();
        fingerprint.add(NAME).add(REVISION).add(INSTRUCTIONS).add(&self.max_turns.to_string());
        fingerprint.add(&format!("{:?}", self.stages));
        let scenario = |stage: &&Stage| Scenario {
            name: stage.name.into(),
            train_tasks: TRAIN_TASKS,
            eval_tasks: EVAL_TASKS,
            weight: None,
        };
        Description {
            name: NAME.into(),
            scenarios: self.stages.iter().map(scenario).collect(),
            reward_names: episode::REWARDS.map(String::from).into(),
            fingerprint: fingerprint.finish().to_string(),
            baselines: vec![Baseline::Random.into(), Baseline::Heuristic.into()],
            ..Description::default()
        }
    }

    fn options(&self) -> toml::Table {
        self.options.clone()
    }

    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let stage = self.stage_of(task).map_err(EnvError::UnknownTask)?;
        let shift = Shift::new(World::generate(stage, &mut Rng::for_task(task)), self.max_turns);
        let opening = shift.ask(Observation::say("system", INSTRUCTIONS), "");
        Ok((Box::new(shift), opening))
    }
}
