//! `[env.options]`. `docs/environments/support-ops.md` describes them for users.

use serde::{Deserialize, Serialize};
use troupe_service::{InputError, RunFile};

use super::case::SCENARIOS;
use crate::env_options;

#[derive(Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    pub scenarios: Vec<String>,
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
        env_options::within(run, "max_turns", options.max_turns, 4..=100)?;
        Ok(options)
    }
}
