//! The scheduler's `[env.options]`. `make reference` copies their doc comments to `docs/reference/environments.md`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::world::STAGES;

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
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
