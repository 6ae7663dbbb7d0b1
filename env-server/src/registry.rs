//! The environments that `env.name` can name.

use std::sync::Arc;

use troupe_env_mix as mix;
use troupe_environment::{Environment, Kind, Remote, Servers, with_system_prompt};
use troupe_input::{InputError, nearest};
use troupe_service::Credentials;
use troupe_settings::RunFile;

use crate::schema;

/// Every environment, in the order in which `learner init` offers them.
pub const KINDS: &[Kind] = &[
    troupe_env_dataset::KIND,
    troupe_env_agent::KIND,
    troupe_env_openenv::KIND,
    troupe_env_support_ops::KIND,
    troupe_env_hpc_sre::KIND,
    troupe_env_neural_tuner::KIND,
    troupe_env_compiler_opt::KIND,
    troupe_env_carbon_scheduler::KIND,
    MIX,
];

const SERVE_IN_PYTHON: &str = "only the learner, `check` and `play` start it, unless it is an agent; to serve it apart, use `python -m troupe serve`";

/// Its parts come from this registry.
const MIX: Kind = Kind {
    name: mix::NAME,
    build: |run| mix::build(run, build),
    options: || schema::mix(&names()),
    starter: mix::STARTER,
};

/// Builds the environment that `run` names, under its `env.system_prompt`. All input is read and checked here.
pub fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    if run.settings.env.python.is_some() {
        return Err(run.error("env.python", SERVE_IN_PYTHON));
    }
    let name = &run.settings.env.name;
    let kind = KINDS.iter().find(|kind| kind.name == name).ok_or_else(|| run.error("env.name", unknown(name)))?;
    Ok(with_system_prompt(run, (kind.build)(run)?))
}

/// What an env-server serves: the agent of `env.python`, whose endpoint it hosts, or else what [`build`] makes.
pub async fn served(run: &RunFile, credentials: &Credentials) -> anyhow::Result<Arc<dyn Environment>> {
    if run.settings.env.python.is_some()
        && let Some(servers) = Servers::of_env(run, credentials).await?.map(Arc::new)
        && let description = Remote::connect(&servers).await?.describe()
        && description.agent.is_some()
    {
        return Ok(troupe_env_agent::front(run, &servers, &description)?);
    }
    Ok(build(run)?)
}

/// The names of the environments that bring their own tasks, and so need no options.
pub fn built_in() -> impl Iterator<Item = &'static str> {
    KINDS.iter().filter(|kind| kind.starter.first.is_none() && kind.name != mix::NAME).map(|kind| kind.name)
}

/// The run file's schema. The options of the environment `NAME` are at `definitions.NAME`.
///
/// It requires no setting, since a variable or a flag may give any of them.
pub fn run_file_schema() -> serde_json::Value {
    schema::run_file(KINDS, &names())
}

/// In alphabetical order.
fn names() -> Vec<&'static str> {
    let mut names: Vec<_> = KINDS.iter().map(|kind| kind.name).collect();
    names.sort_unstable();
    names
}

fn unknown(name: &str) -> String {
    let known = names();
    let problem = match nearest(name, known.iter().copied()) {
        Some(near) if !name.is_empty() => format!("there is no environment `{name}` (the nearest is `{near}`)"),
        _ => "this setting is required".into(),
    };
    format!("{problem}; the known environments are `{}`. For one in Python, set env.python", known.join("`, `"))
}
