//! The tuner's `[env.options]`. `docs/environments/neural-tuner.md` describes them for users.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use troupe_service::{InputError, RunFile, nearest};

use super::problem::Kind;

const MAX_TURNS: u32 = 1000;

#[derive(Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    pub scenarios: Vec<String>,
    /// Unset: enough for the network's layers.
    pub turns: Option<u32>,
    pub benchmarks: u32,
    pub rows: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self { scenarios: Kind::all().map(Kind::name).collect(), turns: None, benchmarks: 3, rows: None }
    }
}

impl Options {
    /// The run's options, with the path made absolute.
    pub fn read(run: &RunFile) -> Result<Self, InputError> {
        let mut options: Self = run.env_options()?;
        let known = Self::default().scenarios;
        if options.scenarios.is_empty() {
            return Err(run.error("env.options.scenarios", "name at least one, or leave it out for all"));
        }
        if let Some(name) = options.scenarios.iter().find(|name| !known.contains(name)) {
            let nearest = nearest(name, known.iter().map(String::as_str)).unwrap_or_default();
            let problem = format!("there is no scenario `{name}`; the nearest one is `{nearest}`");
            return Err(run.error("env.options.scenarios", problem));
        }
        for (key, value, least) in [("turns", options.turns, 1), ("benchmarks", Some(options.benchmarks), 0)] {
            if let Some(value) = value.filter(|value| !(least..=MAX_TURNS).contains(value)) {
                let problem = format!("must be from {least} to {MAX_TURNS}, not {value}");
                return Err(run.error(&format!("env.options.{key}"), problem));
            }
        }
        options.rows = options.rows.map(|path| run.resolve("env.options.rows", path));
        Ok(options)
    }

    /// The chosen scenarios, easiest first.
    pub fn kinds(&self) -> Vec<Kind> {
        Kind::all().filter(|kind| self.scenarios.contains(&kind.name())).collect()
    }
}
