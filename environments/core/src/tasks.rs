//! Which tasks an environment has: how it describes them, and how it checks one that it is asked to start.

use std::sync::Arc;

use troupe_proto::{Baseline, Description, Observation, Scenario, Split, Task};

use crate::{EnvError, Environment, Episode, Fingerprint, Place};

/// The size of a generated scenario's training split.
pub const TRAIN_TASKS: u64 = 1_000_000;
/// The size of its held-out split.
pub const EVAL_TASKS: u64 = 10_000;

/// A scenario whose tasks are drawn from their seeds.
pub fn generated(name: impl Into<String>) -> Scenario {
    Scenario { name: name.into(), train_tasks: TRAIN_TASKS, eval_tasks: EVAL_TASKS, weight: None }
}

/// The description of an environment that has both baselines.
pub fn describe(
    name: &str,
    scenarios: impl IntoIterator<Item = Scenario>,
    rewards: &[&str],
    fingerprint: &Fingerprint,
) -> Description {
    Description {
        name: name.into(),
        scenarios: scenarios.into_iter().collect(),
        reward_names: rewards.iter().map(|&reward| reward.into()).collect(),
        fingerprint: fingerprint.finish().to_string(),
        baselines: vec![Baseline::Random.into(), Baseline::Heuristic.into()],
        ..Description::default()
    }
}

/// Checks that `description` lists `task`, and gives its scenario's entry in `sources`, which has one for each.
pub fn find<'a, T>(description: &Description, sources: &'a [T], task: &Task) -> Result<&'a T, EnvError> {
    let scenarios = &description.scenarios;
    let Some((scenario, source)) = scenarios.iter().zip(sources).find(|(it, _)| it.name == task.scenario) else {
        let names: Vec<_> = scenarios.iter().map(|scenario| scenario.name.as_str()).collect();
        return Err(EnvError::UnknownTask(format!("the scenarios are {}, not `{}`", names.join(", "), task.scenario)));
    };
    let (split, count) = match task.split() {
        Split::Train => ("train", scenario.train_tasks),
        Split::Eval => ("eval", scenario.eval_tasks),
        Split::Unspecified => return Err(EnvError::UnknownTask("it names no split".into())),
    };
    if task.seed >= count {
        let problem = format!("seed {} is beyond the {count} tasks of the {split} split", task.seed);
        return Err(EnvError::UnknownTask(problem));
    }
    Ok(source)
}

/// An environment whose tasks are known once it is built, and that starts them without waiting.
///
/// `options` are as [`Environment::options`] gives them. `start` sees only tasks that `description` lists, each with
/// its scenario's entry in `sources`.
pub fn environment<T: Send + Sync + 'static, E: Episode + 'static>(
    description: Description,
    options: toml::Table,
    sources: Vec<T>,
    start: impl Fn(&T, &Task) -> Result<(E, Observation), EnvError> + Send + Sync + 'static,
) -> Arc<dyn Environment> {
    let start = move |description: &Description, task: &Task| -> Started {
        let (episode, opening) = start(find(description, &sources, task)?, task)?;
        Ok((Box::new(episode), opening))
    };
    Arc::new(Listed { description, options, start })
}

/// An environment with no tasks at all.
pub fn none() -> Arc<dyn Environment> {
    let start = |_: &Description, _: &Task| -> Started { Err(EnvError::UnknownTask("there are none".into())) };
    Arc::new(Listed { description: Description::default(), options: toml::Table::new(), start })
}

type Started = Result<(Box<dyn Episode>, Observation), EnvError>;

struct Listed<F> {
    description: Description,
    options: toml::Table,
    start: F,
}

#[tonic::async_trait]
impl<F: Fn(&Description, &Task) -> Started + Send + Sync + 'static> Environment for Listed<F> {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn options(&self) -> toml::Table {
        self.options.clone()
    }

    async fn start_queued(&self, task: &Task, _: &Place) -> Started {
        (self.start)(&self.description, task)
    }
}
