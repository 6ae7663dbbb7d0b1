//! The `compiler-opt` environment: the agent orders optimization passes over a Bril-like program.
//!
//! It must not know of tokens, of libtorch, or of other environments.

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

use strum::VariantArray;
use troupe_environment::{EnvError, Environment, Fingerprint, Kind, Starter, env_options, forfeit, tasks};
use troupe_input::InputError;
use troupe_proto::{Description, Scenario, Split};
use troupe_settings::RunFile;

use self::{
    corpus::Corpus,
    episode::{Compilation, REWARDS},
    options::{Options, Source},
    passes::Pass,
};

/// Its entry in the registry.
pub const KIND: Kind = Kind {
    name: NAME,
    build: |run| build(run).map(forfeit::on_cut_off),
    options: troupe_settings::schema::of::<Options>,
    starter: Starter::ready("Order optimization passes over a program", include_str!("../starter.toml")),
};

const NAME: &str = "compiler-opt";
/// Raise it with any change to the programs, the passes, the text or the rewards.
const REVISION: &str = "1";

/// Reads and runs every program of the user's, so that nothing in the files can fail once the run has started.
fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    let corpus = options.programs.as_ref().map(|path| corpus::load(run, path, &options)).transpose()?;
    let corpus = corpus.unwrap_or_default();
    let scenarios = options.scenarios.iter().map(|&source| scenario(source, &corpus));
    let description = Description {
        choices: Pass::VARIANTS.iter().map(Pass::to_string).collect(),
        ..tasks::describe(NAME, scenarios, &REWARDS, &fingerprint(&options, &corpus))
    };
    let resolved = env_options::resolved(run, &options)?;
    Ok(tasks::environment(description, resolved, options.scenarios, move |&source, task| {
        let programs = &corpus[usize::from(task.split() == Split::Eval)];
        let problem = match generate::shape(source) {
            Some(shape) => Arc::new(generate::problem(shape, task).map_err(EnvError::Failed)?),
            None => programs[task.seed as usize].clone(),
        };
        Ok(Compilation::start(problem, options.max_turns, source == Source::Hinted))
    }))
}

fn scenario(source: Source, [train, eval]: &Corpus) -> Scenario {
    // Equal weights, or a million generated tasks would crowd out the user's programs.
    let scenario = Scenario { weight: Some(1.0), ..tasks::generated(source.to_string()) };
    match source {
        Source::Programs => Scenario { train_tasks: train.len() as u64, eval_tasks: eval.len() as u64, ..scenario },
        _ => scenario,
    }
}

/// Covers the programs and their split, and nothing about where or how they were saved.
fn fingerprint(options: &Options, corpus: &Corpus) -> Fingerprint {
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(NAME).add(REVISION).add(&options.max_turns.to_string());
    for source in &options.scenarios {
        fingerprint.add(&source.to_string());
    }
    for problems in corpus {
        fingerprint.add(&problems.len().to_string());
        for problem in problems {
            fingerprint.add(&problem.program.to_string());
        }
    }
    fingerprint
}
