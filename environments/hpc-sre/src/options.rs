//! The `[env.options]` of `hpc-sre`. `make reference` copies their doc comments to `docs/reference/environments.md`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::incident::Fault;

pub(crate) const MAX_TURNS: u32 = 200;

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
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
        Self { scenarios: Fault::VARIANTS.iter().map(Fault::to_string).collect(), max_turns: 24, menu: false }
    }
}
