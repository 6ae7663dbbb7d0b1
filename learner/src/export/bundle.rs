//! What goes with an adapter's matrices: the tokenizer, template and end tokens of its training, its origin, and a card.

use std::{fs, io, path::Path};

use anyhow::bail;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use troupe_chat::standalone_template;
use troupe_input::{InputError, text};
use troupe_model::{Checkpoint, ModelError};
use troupe_settings::Settings;

use super::card::{Subject, card};
use crate::base_model::BaseModel;

pub(super) const TEMPLATE: &str = "chat_template.jinja";
pub(super) const CARD: &str = "README.md";
pub(super) const GENERATION: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const TOKENIZER_FILES: [&str; 4] = [TOKENIZER, "special_tokens_map.json", TOKENIZER_CONFIG, TEMPLATE];

const ORIGIN: &str = "troupe_adapter.json";
const FORMAT: u32 = 1;

/// How an adapter was trained.
#[derive(Serialize, Deserialize)]
pub(crate) struct Origin {
    format: u32,
    /// Whether the base was in NF4.
    pub nf4: bool,
    base_fingerprint: String,
    /// The first release recorded none.
    base_digest: Option<String>,
    #[serde(default)]
    pub raw_prompts: bool,
    pub environment: String,
    /// The settings that a card shows, by name.
    pub settings: Map<String, Value>,
}

impl Origin {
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

/// The name and contents of each file that an adapter trained on `base` carries.
pub(crate) fn companions(
    base: &BaseModel,
    settings: &Settings,
    environment: &str,
) -> anyhow::Result<Vec<(&'static str, Vec<u8>)>> {
    let format = base.chat.format();
    let mut files = vec![
        (TEMPLATE, standalone_template(&format.template, &format.arguments).into_bytes()),
        (GENERATION, generation_config(base.checkpoint.folder(), &format.stop_ids)?),
    ];
    for name in TOKENIZER_FILES.into_iter().filter(|name| *name != TEMPLATE) {
        let path = if name == TOKENIZER { base.tokenizer.path.clone() } else { base.token_names.join(name) };
        if !path.exists() {
            continue;
        }
        let mut text = text::read(&path)?;
        if name == TOKENIZER_CONFIG {
            // Some readers would prefer the template in here to the one that was trained with.
            let mut config: Map<String, Value> = serde_json::from_str(&text)?;
            config.shift_remove("chat_template");
            text = serde_json::to_string_pretty(&config)?;
        }
        files.push((name, text.into_bytes()));
    }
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
    let origin = Origin {
        format: FORMAT,
        nf4: base.checkpoint.is_nf4(),
        base_fingerprint: base.fingerprint.clone(),
        base_digest: Some(base.digest.clone()),
        raw_prompts: format.raw_prompts,
        environment: environment.into(),
        settings: shown.into_iter().map(|key| (key.to_owned(), value(key))).collect(),
    };
    files.push((CARD, card(&base.name, base.start.layout.rank, Some(&origin), Subject::Adapter).into_bytes()));
    files.push((ORIGIN, serde_json::to_vec_pretty(&origin)?));
    Ok(files)
}

/// That of the model in `folder`, with every id that ended a reply in training.
pub(super) fn generation_config(folder: &Path, stop_ids: &[u32]) -> anyhow::Result<Vec<u8>> {
    let path = folder.join(GENERATION);
    let mut config: Map<String, Value> =
        if path.exists() { serde_json::from_str(&text::read(&path)?)? } else { Map::new() };
    // Transformers would make it again from config.json.
    config.shift_remove("_from_model_config");
    config.insert("eos_token_id".into(), stop_ids.into());
    Ok(serde_json::to_vec_pretty(&config)?)
}
