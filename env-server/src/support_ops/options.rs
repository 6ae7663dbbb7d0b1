//! `[env.options]`. `docs/environments/support-ops.md` describes them for users.

use serde::{Deserialize, Serialize};
use troupe_service::{InputError, RunFile};

use super::case::SCENARIOS;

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
        let Self { scenarios: chosen, max_turns } = run.env_options()?;
        let mut scenarios = Self::default().scenarios;
        let known = scenarios.join(", ");
        if let Some(name) = chosen.iter().find(|name| !scenarios.contains(name)) {
            return Err(run.error("env.options.scenarios", format!("`{name}` is not one of {known}")));
        }
        if chosen.is_empty() {
            return Err(run.error("env.options.scenarios", format!("must name at least one of {known}")));
        }
        if !(4..=100).contains(&max_turns) {
            return Err(run.error("env.options.max_turns", format!("must be from 4 to 100, not {max_turns}")));
        }
        scenarios.retain(|name| chosen.contains(name));
        Ok(Self { scenarios, max_turns })
    }
}
