//! The `compiler-opt` environment: the agent orders optimization passes over a Bril-like program.

mod bril;
mod corpus;
mod dataflow;
mod episode;
mod generate;
mod interpreter;
mod ir;
mod options;
mod passes;
mod problem;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use troupe_proto::{Baseline, Description, Observation, Scenario, Split, Task};
use troupe_service::{InputError, RunFile};

use self::{
    corpus::Corpus,
    episode::{Compilation, REWARDS},
    options::{Options, Source},
    passes::Pass,
};
use crate::{EnvError, Environment, Episode, Fingerprint};

const NAME: &str = "compiler-opt";
/// Raise it with any change to the programs, the passes, the text or the rewards.
const REVISION: &str = "1";
const TRAIN_TASKS: u64 = 1_000_000;
const EVAL_TASKS: u64 = 10_000;

struct CompilerOpt {
    sources: Vec<Source>,
    turns: u32,
    corpus: Corpus,
    options: toml::Table,
}

/// Reads and runs every program of the user's, so that nothing in the files can fail once the run has started.
pub(crate) fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    let corpus = options.programs.as_ref().map(|path| Corpus::load(run, path, options.eval_fraction)).transpose()?;
    Ok(Arc::new(CompilerOpt {
        options: toml::Table::try_from(&options).map_err(|error| run.error("env.options", error))?,
        sources: options.scenarios,
        turns: options.turns,
        corpus: corpus.unwrap_or_default(),
    }))
}

impl CompilerOpt {
    fn scenario(&self, source: Source) -> Scenario {
        let (train_tasks, eval_tasks) = match source.shape() {
            Some(_) => (TRAIN_TASKS, EVAL_TASKS),
            None => (self.corpus.train.len() as u64, self.corpus.eval.len() as u64),
        };
        // Equal weights, or a million generated tasks would crowd out the user's programs.
        Scenario { name: source.name(), train_tasks, eval_tasks, weight: Some(1.0) }
    }

    fn fingerprint(&self) -> String {
        let mut fingerprint = Fingerprint::default();
        fingerprint.add(NAME).add(REVISION).add(&self.turns.to_string());
        for source in &self.sources {
            fingerprint.add(&source.name());
        }
        self.corpus.add_to(&mut fingerprint);
        fingerprint.finish().to_string()
    }
}

#[tonic::async_trait]
impl Environment for CompilerOpt {
    fn describe(&self) -> Description {
        Description {
            name: NAME.into(),
            scenarios: self.sources.iter().map(|&source| self.scenario(source)).collect(),
            reward_names: REWARDS.map(String::from).into(),
            fingerprint: self.fingerprint(),
            baselines: vec![Baseline::Random.into(), Baseline::Heuristic.into()],
            choices: Pass::ALL.map(|pass| pass.name().into()).into(),
        }
    }

    fn options(&self) -> toml::Table {
        self.options.clone()
    }

    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let Some(&source) = self.sources.iter().find(|source| source.name() == task.scenario) else {
            return Err(EnvError::UnknownTask(format!("there is no scenario `{}`", task.scenario)));
        };
        let scenario = self.scenario(source);
        let (count, programs) = match task.split() {
            Split::Train => (scenario.train_tasks, &self.corpus.train),
            Split::Eval => (scenario.eval_tasks, &self.corpus.eval),
            Split::Unspecified => return Err(EnvError::UnknownTask("it names no split".into())),
        };
        if task.seed >= count {
            return Err(EnvError::UnknownTask(format!("seed {} is beyond the {count} tasks of its split", task.seed)));
        }
        let problem = match source.shape() {
            Some(shape) => Arc::new(generate::problem(shape, task).map_err(EnvError::Failed)?),
            None => programs[task.seed as usize].clone(),
        };
        let (episode, opening) = Compilation::start(problem, self.turns, source == Source::Hinted);
        Ok((Box::new(episode), opening))
    }
}
