//! The dataset's `[env.options]`. `make reference` copies their doc comments to `docs/guides/dataset.md`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_input::InputError;
use troupe_settings::RunFile;

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    /// A JSONL, JSON or CSV file, relative to the run file.
    /// Required.
    pub train: PathBuf,
    /// A file of held-out rows.
    pub eval: Option<PathBuf>,
    /// The share of `train` to hold out when there is no `eval` file. 0 needs `eval.every = 0`.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub eval_fraction: f64,
    /// The encoding of files that have no byte-order mark, such as `windows-1252` or `utf-16le`.
    /// Default: UTF-8.
    pub encoding: Option<String>,
    /// The field with the prompt.
    pub prompt_field: String,
    /// The field with the answer.
    pub answer_field: String,
    /// Picks the part of the reply to compare. No match scores 0.
    /// Default: the whole reply.
    pub reply_pattern: Option<String>,
    /// Picks the part of the answer to compare. It must match in every row.
    /// Default: the whole answer.
    pub answer_pattern: Option<String>,
    /// How the reply and the answer are [compared](guides/dataset.md#scoring).
    #[serde(rename = "match")]
    pub matching: Matching,
    /// The largest absolute difference that `"numeric"` accepts.
    pub tolerance: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Matching {
    Text,
    Numeric,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            train: PathBuf::new(),
            eval: None,
            eval_fraction: 0.2,
            encoding: None,
            prompt_field: "prompt".into(),
            answer_field: "answer".into(),
            reply_pattern: None,
            answer_pattern: None,
            matching: Matching::Text,
            tolerance: 0.0,
        }
    }
}

impl Options {
    /// The run's options, with paths made absolute.
    pub fn read(run: &RunFile) -> Result<Self, InputError> {
        let mut options: Self = run.env_options()?;
        if options.train.as_os_str().is_empty() {
            return Err(run.error("env.options.train", "this setting is required: it names a JSONL, JSON or CSV file"));
        }
        let fraction = options.eval_fraction;
        if !(0.0..1.0).contains(&fraction) {
            return Err(
                run.error("env.options.eval_fraction", format!("must be from 0 to just under 1, not {fraction}"))
            );
        }
        if fraction == 0.0 && options.eval.is_none() && run.settings.eval.every != 0 {
            let problem = "0 leaves nothing to evaluate on; give an `eval` file, or set eval.every = 0";
            return Err(run.error("env.options.eval_fraction", problem));
        }
        options.train = run.resolve("env.options.train", &options.train);
        options.eval = options.eval.map(|path| run.resolve("env.options.eval", path));
        Ok(options)
    }
}
