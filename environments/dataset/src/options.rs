//! The dataset's `[env.options]`. `make reference` copies their doc comments to `docs/guides/dataset.md`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_input::InputError;
use troupe_settings::RunFile;

use crate::template;

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    /// A [file, glob or folder](guides/dataset.md#sources), relative to the run file, or a dataset on the Hub.
    /// Required.
    pub train: PathBuf,
    /// Which subset of that dataset.
    /// Default: its own default.
    pub subset: Option<String>,
    /// Which of its splits.
    /// Default: `train`.
    pub split: Option<String>,
    /// Its branch, tag or commit.
    /// Default: `main`.
    pub revision: Option<String>,
    /// Held-out rows, named as `train` is.
    /// Default: `train`, if `eval_split` or `eval_subset` is set.
    pub eval: Option<PathBuf>,
    /// The subset of `eval`.
    /// Default: `subset` in the same dataset.
    pub eval_subset: Option<String>,
    /// The split of `eval`.
    /// Default: `test`, or the only one.
    pub eval_split: Option<String>,
    /// The revision of `eval`.
    /// Default: `revision` in the same dataset.
    pub eval_revision: Option<String>,
    /// The share of `train` to hold out when there is no `eval`. 0 needs `eval.every = 0`.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub eval_fraction: f64,
    /// Chooses which rows those are.
    /// Default: `seed`.
    pub eval_seed: Option<u64>,
    /// The encoding of files that have no byte-order mark, such as `windows-1252` or `utf-16le`.
    /// Default: UTF-8.
    pub encoding: Option<String>,
    /// The field with the prompt.
    pub prompt_field: String,
    /// Text or messages in which `{field}` stands for a row's field, in place of `prompt_field`.
    pub prompt_template: Option<template::Written>,
    /// The field with the answer, such as `reward_model.ground_truth`. `""` leaves the rewards to
    /// [a judge or a scorer](guides/scorers.md).
    pub answer_field: String,
    /// Whether an answer that looks like a list is [a list of accepted answers](guides/dataset.md#answers).
    /// Default: by how it is written.
    pub answer_lists: Option<bool>,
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
pub(crate) enum Matching {
    Text,
    Numeric,
    Math,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            train: PathBuf::new(),
            subset: None,
            split: None,
            revision: None,
            eval: None,
            eval_subset: None,
            eval_split: None,
            eval_revision: None,
            eval_fraction: 0.2,
            eval_seed: None,
            encoding: None,
            prompt_field: "prompt".into(),
            prompt_template: None,
            answer_field: "answer".into(),
            answer_lists: None,
            reply_pattern: None,
            answer_pattern: None,
            matching: Matching::Text,
            tolerance: 0.0,
        }
    }
}

impl Options {
    pub fn has_answers(&self) -> bool {
        !self.answer_field.is_empty()
    }

    pub fn read(run: &RunFile) -> Result<Self, InputError> {
        let options: Self = run.env_options()?;
        if options.train.as_os_str().is_empty() {
            return Err(run.error(
                "env.options.train",
                "this setting is required: it names a Parquet, JSON or CSV file, or a dataset on the Hub",
            ));
        }
        if !options.has_answers() && !run.settings.has_scorers() {
            let problem = "with no answers nothing gives a reward; name their field, or add [judge] or [scorer]";
            return Err(run.error("env.options.answer_field", problem));
        }
        let fraction = options.eval_fraction;
        if !(0.0..1.0).contains(&fraction) {
            return Err(
                run.error("env.options.eval_fraction", format!("must be from 0 to just under 1, not {fraction}"))
            );
        }
        if fraction == 0.0 && !options.has_eval() && run.settings.eval.every != 0 {
            let problem = "0 leaves nothing to evaluate on; give an `eval` file, or set eval.every = 0";
            return Err(run.error("env.options.eval_fraction", problem));
        }
        Ok(options)
    }

    /// Whether the held-out rows are named, and so are no share of the training ones.
    pub fn has_eval(&self) -> bool {
        self.eval.is_some() || self.eval_split.is_some() || self.eval_subset.is_some()
    }
}
