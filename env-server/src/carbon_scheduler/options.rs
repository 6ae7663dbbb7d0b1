//! The scheduler's `[env.options]`. `make reference` copies their doc comments to `docs/reference/environments.md`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_input::InputError;
use troupe_settings::RunFile;

use super::world::STAGES;
use crate::env_options;

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    /// The scenarios to serve.
    /// Default: all.
    #[schemars(extend("items" = { "enum": Self::default().scenarios }))]
    pub scenarios: Vec<String>,
    /// The turn budget. The default is enough for every task.
    #[schemars(range(min = 1))]
    pub max_turns: u32,
}

impl Default for Options {
    fn default() -> Self {
        // A turn takes at least an hour, and every deadline falls within the day.
        Self { scenarios: STAGES.iter().map(|stage| stage.name.into()).collect(), max_turns: 24 }
    }
}

impl Options {
    /// The run's options, with the scenarios easiest first.
    pub fn read(run: &RunFile) -> Result<Self, InputError> {
        let mut options: Self = run.env_options()?;
        options.scenarios = env_options::scenarios(run, &options.scenarios, Self::default().scenarios)?;
        if options.max_turns == 0 {
            return Err(run.error("env.options.max_turns", "must be at least 1, not 0"));
        }
        Ok(options)
    }
}
