//! The `[env.options]` of `hpc-sre`. `docs/environments/hpc-sre.md` describes them for users.

use serde::{Deserialize, Serialize};
use troupe_service::{InputError, RunFile};

use super::incident::Fault;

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
    /// The run's options, with the scenarios in order of difficulty.
    pub fn read(run: &RunFile) -> Result<Self, InputError> {
        let mut options: Self = run.env_options()?;
        let known = Self::default().scenarios;
        if let Some(name) = options.scenarios.iter().find(|name| !known.contains(name)) {
            return Err(run.error("env.options.scenarios", format!("`{name}` is not one of {}", known.join(", "))));
        }
        if options.scenarios.is_empty() {
            return Err(run.error("env.options.scenarios", format!("must name some of {}", known.join(", "))));
        }
        if !(1..=200).contains(&options.max_turns) {
            return Err(run.error("env.options.max_turns", format!("must be from 1 to 200, not {}", options.max_turns)));
        }
        options.scenarios = options.faults().map(|fault| fault.name().into()).collect();
        Ok(options)
    }

    /// The faults of the chosen scenarios, easiest first.
    pub fn faults(&self) -> impl Iterator<Item = Fault> {
        Fault::ALL.into_iter().filter(|fault| self.scenarios.iter().any(|name| name == fault.name()))
    }
}
