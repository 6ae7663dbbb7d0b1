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

use troupe_proto::{Baseline, Description, Observation, Scenario, Split, Task};
use troupe_service::{InputError, RunFile};

use self::{case::Case, episode::Shift, options::Options};
use crate::{EnvError, Environment, Episode, Fingerprint};

const NAME: &str = "support-ops";
/// Raised whenever a task, a text or a score changes.
const REVISION: &str = "1";
const TRAIN_TASKS: u64 = 1_000_000;
const EVAL_TASKS: u64 = 10_000;

struct SupportOps {
    options: Options,
    resolved: toml::Table,
}

/// Builds the environment from `[env.options]`.
pub(crate) fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    let resolved = toml::Table::try_from(&options).map_err(|error| run.error("env.options", error))?;
    Ok(Arc::new(SupportOps { options, resolved }))
}

#[tonic::async_trait]
impl Environment for SupportOps {
    fn describe(&self) -> Description {
        let scenario = |name: &String| Scenario {
            name: name.clone(),
            train_tasks: TRAIN_TASKS,
            eval_tasks: EVAL_TASKS,
            weight: None,
        };
        let mut fingerprint = Fingerprint::default();
        fingerprint.add(NAME).add(REVISION).add(&self.resolved.to_string());
        Description {
            name: NAME.into(),
            scenarios: self.options.scenarios.iter().map(scenario).collect(),
            reward_names: grade::REWARDS.map(String::from).into(),
            fingerprint: fingerprint.finish().to_string(),
            baselines: vec![Baseline::Random.into(), Baseline::Heuristic.into()],
            ..Description::default()
        }
    }

    fn options(&self) -> toml::Table {
        self.resolved.clone()
    }

    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let served = &self.options.scenarios;
        let Some(&(_, traps)) =
            case::SCENARIOS.iter().find(|(name, _)| *name == task.scenario && served.contains(&task.scenario))
        else {
            let problem = format!("the scenarios are {}, not `{}`", served.join(", "), task.scenario);
            return Err(EnvError::UnknownTask(problem));
        };
        let tasks = match task.split() {
            Split::Train => TRAIN_TASKS,
            Split::Eval => EVAL_TASKS,
            Split::Unspecified => return Err(EnvError::UnknownTask("it names no split".into())),
        };
        if task.seed >= tasks {
            return Err(EnvError::UnknownTask(format!("seed {} is beyond the {tasks} tasks of its split", task.seed)));
        }
        let (shift, opening) = Shift::start(Case::draw(task, traps), self.options.max_turns);
        Ok((Box::new(shift), opening))
    }
}
