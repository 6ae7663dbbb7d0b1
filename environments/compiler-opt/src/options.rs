//! `[env.options]`. `make reference` copies their doc comments to `docs/reference/environments.md`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_environment::env_options;
use troupe_input::InputError;
use troupe_settings::RunFile;

pub(crate) const MAX_TURNS: u32 = 64;

/// Where a scenario's programs come from, easiest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Source {
    Hinted,
    Straight,
    Branches,
    Loops,
    Programs,
}

impl Source {
    pub const GENERATED: [Self; 4] = [Self::Hinted, Self::Straight, Self::Branches, Self::Loops];
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    /// The scenarios to serve, at equal weights.
    /// Default: `["programs"]` if `programs` is set, otherwise the other four.
    // Empty only until `read` has filled in the default.
    pub scenarios: Vec<Source>,
    /// The turn budget.
    #[schemars(range(min = 1, max = MAX_TURNS))]
    pub max_turns: u32,
    /// A file or a folder of your own programs, relative to the run file.
    pub programs: Option<PathBuf>,
    /// The share of `programs` to hold out. If they are the only scenario, 0 needs `eval.every = 0`.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub eval_fraction: f64,
    /// The encoding of files that have no byte-order mark, such as `windows-1252` or `utf-16le`.
    /// Default: UTF-8.
    pub encoding: Option<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self { scenarios: Vec::new(), max_turns: 8, programs: None, eval_fraction: 0.2, encoding: None }
    }
}

impl Options {
    /// The run's options, with the scenarios in order and the path made absolute.
    pub fn read(run: &RunFile) -> Result<Self, InputError> {
        let mut options: Self = run.env_options()?;
        let refuse = |key: &str, problem: &str| Err(run.error(&format!("env.options.{key}"), problem));
        let eval_fraction = options.eval_fraction;
        let has_programs = options.programs.is_some();
        env_options::within(run, "max_turns", options.max_turns, 1..=MAX_TURNS)?;
        if !(0.0..1.0).contains(&eval_fraction) {
            return refuse("eval_fraction", &format!("must be from 0 to just under 1, not {eval_fraction}"));
        }
        if !run.settings.env.options.contains_key("scenarios") {
            options.scenarios = if has_programs { vec![Source::Programs] } else { Source::GENERATED.into() };
        }
        options.scenarios.sort();
        options.scenarios.dedup();
        if options.scenarios.is_empty() {
            return refuse("scenarios", "name at least one, or leave the setting out");
        }
        match (has_programs, options.scenarios.contains(&Source::Programs)) {
            (false, true) => return refuse("scenarios", "`programs` needs the option `programs`: a file or a folder"),
            (true, false) => return refuse("scenarios", "add `programs`, or the option `programs` has no effect"),
            _ => {}
        }
        if options.scenarios == [Source::Programs] && eval_fraction == 0.0 && run.settings.eval.every != 0 {
            return refuse("eval_fraction", "0 leaves nothing to evaluate on; raise it, or set eval.every = 0");
        }
        options.programs = options.programs.map(|path| run.resolve("env.options.programs", path));
        Ok(options)
    }
}
