//! The tuner's `[env.options]`. `make reference` copies their doc comments to `docs/reference/environments.md`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::problem::Kind;

pub(crate) const MAX_TURNS: u32 = 1000;

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    /// The scenarios to serve. With `rows`, it picks the rows of those shapes and difficulties.
    /// Default: all.
    #[schemars(extend("items" = { "enum": Self::default().scenarios }))]
    pub scenarios: Vec<String>,
    /// The turn budget. Keep `sampling.max_turns` at least as high.
    /// Default: 3 a layer + `benchmarks` + 1.
    #[schemars(range(min = 1, max = MAX_TURNS))]
    pub max_turns: Option<u32>,
    /// The benchmark budget.
    #[schemars(range(max = MAX_TURNS))]
    pub benchmarks: u32,
    /// A JSONL file of scenario rows, relative to the run file.
    pub rows: Option<PathBuf>,
    /// The encoding of files that have no byte-order mark, such as `windows-1252` or `utf-16le`.
    /// Default: UTF-8.
    pub encoding: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            scenarios: Kind::all().map(Kind::name).collect(),
            max_turns: None,
            benchmarks: 3,
            rows: None,
            encoding: None,
        }
    }
}
