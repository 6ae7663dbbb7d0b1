//! The `[env.options]` of `hpc-sre`. `docs/environments/hpc-sre.md` describes them for users.

use serde::{Deserialize, Serialize};
use troupe_service::{InputError, RunFile};

use super::incident::Fault;
use crate::env_options;

#[derive(Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    pub scenarios: Vec<String>,
    pub max_turns: u32,
    /// Narrows the reply form to a short list of commands.
    pub menu: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { scenarios: Fault::ALL.map(|fault| fault.name().into()).into(), max_turns: 24, menu: false }
    }
}

impl Options {
    /// The run's options, with the scenarios easiest first.
    pub fn read(run: &RunFile) -> Result<Self, InputError> {
        let mut options: Self = run.env_options()?;
        options.scenarios = env_options::scenarios(run, &options.scenarios, Self::default().scenarios)?;
        env_options::within(run, "max_turns", options.max_turns, 1..=200)?;
        Ok(options)
    }

    /// The faults of the chosen scenarios, easiest first.
    pub fn faults(&self) -> impl Iterator<Item = Fault> {
        Fault::ALL.into_iter().filter(|fault| self.scenarios.iter().any(|name| name == fault.name()))
    }
}
