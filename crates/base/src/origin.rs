//! `troupe_adapter.json`: what an adapter was trained on.

use std::{fs, io, path::Path};

use anyhow::bail;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use troupe_input::InputError;
use troupe_model::{Checkpoint, ModelError};
use troupe_settings::Settings;

use crate::BaseModel;

pub(crate) const ORIGIN: &str = "troupe_adapter.json";
const FORMAT: u32 = 1;

/// How an adapter was trained.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    format: u32,
    /// Whether the base was in NF4.
    pub nf4: bool,
    base_fingerprint: String,
    /// Without it, the fingerprint must do.
    base_digest: Option<String>,
    /// Whether its prompts were plain text, with no chat template.
    #[serde(default)]
    pub raw_prompts: bool,
    /// How it was trained, in words, unless that is by GRPO alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub methods: Option<String>,
    /// The environment's name. A plain fine-tune may have none.
    pub environment: String,
    /// The settings that a card shows, by name.
    pub settings: Map<String, Value>,
}

impl Origin {
    pub(crate) fn new(base: &BaseModel, settings: &Settings, environment: &str) -> serde_json::Result<Self> {
        let all = serde_json::to_value(settings)?;
        let shown = [
            "train.steps",
            "train.groups_per_step",
            "train.group_size",
            "train.learning_rate",
            "objective.loss",
            "lora.rank",
            "lora.alpha",
            "sampling.temperature",
        ];
        let value = |key: &str| key.split('.').fold(&all, |table, part| &table[part]).clone();
        let (plays, share) = (settings.train.steps > 0, settings.teacher.weight());
        let methods = [
            (settings.warm_start.is_on(), "supervised steps"),
            (plays && share > 0.0, "on-policy distillation"),
            (plays && share < 1.0, "GRPO"),
        ];
        let methods = Vec::from_iter(methods.into_iter().filter(|(is_used, _)| *is_used).map(|(_, name)| name));
        Ok(Self {
            methods: (methods != ["GRPO"]).then(|| methods.join(" and ")),
            format: FORMAT,
            nf4: base.checkpoint.is_nf4(),
            base_fingerprint: base.fingerprint.clone(),
            base_digest: Some(base.digest.clone()),
            raw_prompts: base.chat.format().raw_prompts,
            environment: environment.into(),
            settings: shown.into_iter().map(|key| (key.to_owned(), value(key))).collect(),
        })
    }

    /// Whether these are the weights that it was trained on.
    pub fn has_base(&self, base: &Checkpoint) -> Result<bool, ModelError> {
        Ok(match &self.base_digest {
            Some(digest) => base.digest()? == *digest,
            None => base.fingerprint()? == self.base_fingerprint,
        })
    }

    /// `None` for an adapter that does not say.
    pub fn read(adapter: &Path) -> anyhow::Result<Option<Self>> {
        let path = adapter.join(ORIGIN);
        let blame = |problem: &dyn std::fmt::Display| InputError(format!("{}: {problem}", path.display()));
        let fields: Value = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => serde_json::from_slice(&bytes.map_err(|error| blame(&error))?).map_err(|error| blame(&error))?,
        };
        if fields["format"] != FORMAT {
            bail!(blame(&format!("it has format {}, and this Troupe reads {FORMAT}", fields["format"])));
        }
        Ok(Some(serde_json::from_value(fields).map_err(|error| blame(&error))?))
    }
}
