//! The dataset's `[env.options]`. `make reference` copies their doc comments to `docs/guides/dataset.md`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_input::InputError;
use troupe_settings::RunFile;

use crate::template;

troupe_rows::options! {
    /// The field with the prompt.
    prompt_field: String = "prompt".into(),
    /// Text or messages in which `{field}` stands for a row's field, in place of `prompt_field`.
    prompt_template: Option<template::Written> = None,
    /// The field with the answer, such as `reward_model.ground_truth`. `""` leaves the rewards to
    /// [a judge or a scorer](guides/scorers.md).
    answer_field: String = "answer".into(),
    /// Whether an answer that looks like a list is [a list of accepted answers](guides/dataset.md#answers).
    /// Default: by how it is written.
    answer_lists: Option<bool> = None,
    /// Picks the part of the reply to compare. No match scores 0.
    /// Default: the whole reply.
    reply_pattern: Option<String> = None,
    /// Picks the part of the answer to compare. It must match in every row.
    /// Default: the whole answer.
    answer_pattern: Option<String> = None,
    /// How the reply and the answer are [compared](guides/dataset.md#scoring).
    #[serde(rename = "match")]
    matching: Matching = Matching::Text,
    /// The largest absolute difference that `"numeric"` accepts.
    tolerance: f64 = 0.0,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Matching {
    Text,
    Numeric,
    Math,
}

impl Options {
    pub fn has_answers(&self) -> bool {
        !self.answer_field.is_empty()
    }

    pub fn read(run: &RunFile) -> Result<Self, InputError> {
        let mut options: Self = run.env_options()?;
        options.splits().check(run)?;
        if !options.has_answers() && !run.settings.has_scorers() {
            let problem = "with no answers nothing gives a reward; name their field, or add [judge] or [scorer]";
            return Err(run.error("env.options.answer_field", problem));
        }
        Ok(options)
    }
}
