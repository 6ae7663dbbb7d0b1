//! `[env.options]`. `make reference` copies their doc comments to `docs/reference/environments.md`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::case::SCENARIOS;

pub(crate) const MIN_TURNS: u32 = 4;
pub(crate) const MAX_TURNS: u32 = 100;

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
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
