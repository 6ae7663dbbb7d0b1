//! The environments that `env.name` can name.

use std::sync::Arc;

use troupe_input::{InputError, nearest};
use troupe_settings::RunFile;

use crate::{Environment, forfeit, system_prompt::WithSystemPrompt};

pub(crate) type Builder = fn(&RunFile) -> Result<Arc<dyn Environment>, InputError>;
type OptionsSchema = fn() -> serde_json::Value;

/// A new environment is a module and a line here.
pub(crate) const ENVIRONMENTS: &[(&str, Builder, OptionsSchema)] = &[
    (
        "carbon-scheduler",
        |run| crate::carbon_scheduler::build(run).map(forfeit::on_cut_off),
        crate::carbon_scheduler::schema,
    ),
    ("compiler-opt", |run| crate::compiler_opt::build(run).map(forfeit::on_cut_off), crate::compiler_opt::schema),
    ("dataset", crate::dataset::build, crate::dataset::schema),
    ("hpc-sre", |run| crate::hpc_sre::build(run).map(forfeit::on_cut_off), crate::hpc_sre::schema),
    ("mix", crate::mix::build, crate::schema::mix),
    ("neural-tuner", |run| crate::neural_tuner::build(run).map(forfeit::on_cut_off), crate::neural_tuner::schema),
    ("openenv", crate::openenv::build, crate::openenv::schema),
    ("support-ops", |run| crate::support_ops::build(run).map(forfeit::on_cut_off), crate::support_ops::schema),
];

/// Builds the environment that `run` names, under its `env.system_prompt`. All input is read and checked here.
pub fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let env = &run.settings.env;
    let Some((_, builder, _)) = ENVIRONMENTS.iter().find(|(name, ..)| *name == env.name) else {
        return Err(run.error("env.name", unknown(&env.name)));
    };
    let inner = builder(run)?;
    Ok(match env.system_prompt.clone() {
        Some(prompt) => Arc::new(WithSystemPrompt { inner, prompt }),
        None => inner,
    })
}

fn unknown(name: &str) -> String {
    let known: Vec<&str> = ENVIRONMENTS.iter().map(|(name, ..)| *name).collect();
    let problem = match nearest(name, known.iter().copied()) {
        Some(near) if !name.is_empty() => format!("there is no environment `{name}` (the nearest is `{near}`)"),
        _ => "this setting is required".into(),
    };
    format!("{problem}; the known environments are `{}`", known.join("`, `"))
}
