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

use troupe_input::InputError;
use troupe_proto::{Description, Observation, Scenario, Split, Task};
use troupe_settings::RunFile;

use self::{
    corpus::Corpus,
    episode::{Compilation, REWARDS},
    options::{Options, Source},
    passes::Pass,
};
use crate::{EnvError, Environment, Episode, Fingerprint, env_options, tasks};

const NAME: &str = "compiler-opt";
/// Raise it with any change to the programs, the passes, the text or the rewards.
const REVISION: &str = "1";

struct CompilerOpt {
    sources: Vec<Source>,
    max_turns: u32,
    corpus: Corpus,
    description: Description,
    resolved: toml::Table,
}

pub(crate) fn schema() -> serde_json::Value {
    troupe_settings::schema::of::<Options>()
}

/// Reads and runs every program of the user's, so that nothing in the files can fail once the run has started.
pub(crate) fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    let corpus = options.programs.as_ref().map(|path| Corpus::load(run, path, &options)).transpose()?;
    let corpus = corpus.unwrap_or_default();
    let scenarios = options.scenarios.iter().map(|&source| scenario(source, &corpus));
    let description = Description {
        choices: Pass::ALL.map(|pass| pass.name().into()).into(),
        ..tasks::describe(NAME, scenarios, &REWARDS, &fingerprint(&options, &corpus))
    };
    let resolved = env_options::resolved(run, &options)?;
    Ok(Arc::new(CompilerOpt {
        sources: options.scenarios,
        max_turns: options.max_turns,
        corpus,
        description,
        resolved,
    }))
}

fn scenario(source: Source, corpus: &Corpus) -> Scenario {
    // Equal weights, or a million generated tasks would crowd out the user's programs.
    let scenario = Scenario { weight: Some(1.0), ..tasks::generated(source.name()) };
    match source.shape() {
        Some(_) => scenario,
        None => Scenario { train_tasks: corpus.train.len() as u64, eval_tasks: corpus.eval.len() as u64, ..scenario },
    }
}

fn fingerprint(options: &Options, corpus: &Corpus) -> Fingerprint {
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(NAME).add(REVISION).add(&options.max_turns.to_string());
    for source in &options.scenarios {
        fingerprint.add(&source.name());
    }
    corpus.add_to(&mut fingerprint);
    fingerprint
}

#[tonic::async_trait]
impl Environment for CompilerOpt {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn options(&self) -> toml::Table {
        self.resolved.clone()
    }

    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let source = *tasks::find(&self.description, &self.sources, task)?;
        let programs = if task.split() == Split::Eval { &self.corpus.eval } else { &self.corpus.train };
        let problem = match source.shape() {
            Some(shape) => Arc::new(generate::problem(shape, task).map_err(EnvError::Failed)?),
            None => programs[task.seed as usize].clone(),
        };
        let (episode, opening) = Compilation::start(problem, self.max_turns, source == Source::Hinted);
        Ok((Box::new(episode), opening))
    }
}
