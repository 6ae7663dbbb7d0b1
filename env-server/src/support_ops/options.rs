//! `[env.options]`. `make reference` copies their doc comments to `docs/reference/environments.md`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_input::InputError;
use troupe_settings::RunFile;

use super::case::SCENARIOS;
use crate::env_options;

const MIN_TURNS: u32 = 4;
const MAX_TURNS: u32 = 100;

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    /// The scenarios to serve.
    /// Default: all.
    #[schemars(extend("items" = { "enum": Self::default().scenarios }))]
    pub scenarios: Vec<String>,
    /// The turn budget. The case is then graded as it stands. The heuristic needs 4 for `triage` and up to 13
    /// otherwise.
    #[schemars(range(min = MIN_TURNS, max = MAX_TURNS))]
    pub max_turns: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self { scenarios: SCENARIOS.map(|(name, _)| name.to_owned()).into(), max_turns: 15 }
    }
}

impl Options {
    /// The run's options, with the scenarios easiest first.
    pub fn read(run: &RunFile) -> Result<Self, InputError> {
        let mut options: Self = run.env_options()?;
        options.scenarios = env_options::scenarios(run, &options.scenarios, Self::default().scenarios)?;
        env_options::within(run, "max_turns", options.max_turns, MIN_TURNS..=MAX_TURNS)?;
        Ok(options)
    }
}
