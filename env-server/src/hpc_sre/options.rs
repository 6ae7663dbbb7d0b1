//! The `[env.options]` of `hpc-sre`. `make reference` copies their doc comments to `docs/reference/environments.md`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_input::InputError;
use troupe_settings::RunFile;

use super::incident::Fault;
use crate::env_options;

const MAX_TURNS: u32 = 200;

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    /// The scenarios to serve.
    /// Default: all.
    #[schemars(extend("items" = { "enum": Self::default().scenarios }))]
    pub scenarios: Vec<String>,
    /// The turn budget.
    #[schemars(range(min = 1, max = MAX_TURNS))]
    pub max_turns: u32,
    /// Narrows the reply form to 12 or 13 commands, useful, useless and harmful, for models too small to write shell.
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
        env_options::within(run, "max_turns", options.max_turns, 1..=MAX_TURNS)?;
        Ok(options)
    }

    /// The faults of the chosen scenarios, easiest first.
    pub fn faults(&self) -> impl Iterator<Item = Fault> {
        Fault::ALL.into_iter().filter(|fault| self.scenarios.iter().any(|name| name == fault.name()))
    }
}
