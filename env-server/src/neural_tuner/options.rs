//! The tuner's `[env.options]`. `docs/environments/neural-tuner.md` describes them for users.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use troupe_service::{InputError, RunFile};

use super::problem::Kind;
use crate::env_options;

const MAX_TURNS: u32 = 1000;

#[derive(Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    pub scenarios: Vec<String>,
    /// Unset: enough for the network's layers.
    pub max_turns: Option<u32>,
    pub benchmarks: u32,
    pub rows: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self { scenarios: Kind::all().map(Kind::name).collect(), max_turns: None, benchmarks: 3, rows: None }
    }
}

impl Options {
    /// The run's options, with the scenarios easiest first and the path made absolute.
    pub fn read(run: &RunFile) -> Result<Self, InputError> {
        let mut options: Self = run.env_options()?;
        options.scenarios = env_options::scenarios(run, &options.scenarios, Self::default().scenarios)?;
        if let Some(max_turns) = options.max_turns {
            env_options::within(run, "max_turns", max_turns, 1..=MAX_TURNS)?;
        }
        env_options::within(run, "benchmarks", options.benchmarks, 0..=MAX_TURNS)?;
        options.rows = options.rows.map(|path| run.resolve("env.options.rows", path));
        Ok(options)
    }

    /// The chosen scenarios, easiest first.
    pub fn kinds(&self) -> Vec<Kind> {
        Kind::all().filter(|kind| self.scenarios.contains(&kind.name())).collect()
    }
}
