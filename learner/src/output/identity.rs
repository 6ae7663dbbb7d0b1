//! What must stay the same for a run to be resumed rather than replaced.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use troupe_proto::Description;
use troupe_service::Settings;

use crate::base_model::BaseModel;

/// Settings that say where and how fast a run goes, or how far, and may change at a resume.
/// The model and the environment's options are compared by their contents instead, so that files may move.
const FREE: &[&str] = &[
    "device",
    "threads",
    "model.name",
    "model.revision",
    "model.chat_template",
    "model.precision",
    "lora.init",
    "train.steps",
    "train.activation_checkpointing",
    "train.backend",
    "train.max_staleness",
    "train.micro_batch_tokens",
    "eval.every",
    "checkpoint",
    "output",
    "wandb",
    "fleet",
    "actor",
    "env.urls",
    "env.timeout_seconds",
    "env.options",
];

/// Left out while they have their defaults, as they are from the directories of releases that lacked them.
/// So those runs keep their default folders, and are still told apart from ones that set these.
const OPTIONAL: [&str; 6] = [
    "model.raw_prompts",
    "sampling.thinking_budget",
    "model.quantization",
    "lora.targets",
    "lora.dropout",
    INITIAL_ADAPTER,
];
const INITIAL_ADAPTER: &str = "the adapter of lora.init";

/// By the name that a user knows each part by.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity(BTreeMap<String, Value>);

impl Identity {
    pub fn new(settings: &Settings, base: Option<&BaseModel>, environment: &Description) -> Self {
        let mut parts = BTreeMap::new();
        flatten("", json!(settings), &mut parts);
        let defaults = defaults();
        parts.retain(|name, value| !OPTIONAL.contains(&name.as_str()) || defaults.get(name) != Some(value));
        parts.insert("the environment's data or options".into(), json!(environment.fingerprint));
        if let Some(base) = base {
            let template = blake3::hash(base.chat.format().template.as_bytes()).to_string();
            let hashes =
                [("weights", &base.fingerprint), ("tokenizer", &base.tokenizer.hash), ("chat template", &template)];
            parts.extend(hashes.map(|(name, hash)| (format!("the model's {name}"), json!(hash))));
            parts.extend(base.start.hash().map(|hash| (INITIAL_ADAPTER.into(), json!(hash))));
        }
        Self(parts)
    }

    /// Says how this differs from what a directory holds, if it does.
    /// A setting that is newer than the directory has nothing to differ from.
    pub fn difference(&self, stored: &Self) -> Option<String> {
        let defaults = defaults();
        let [ours, stored] = [self, stored].map(|Self(parts)| {
            let omitted = OPTIONAL.map(|name| (name, defaults.get(name).unwrap_or(&Value::Null)));
            omitted
                .into_iter()
                .chain(parts.iter().map(|(name, value)| (name.as_str(), value)))
                .collect::<BTreeMap<_, _>>()
        });
        let changed = |(name, old): (&str, &Value)| match ours.get(name).filter(|new| **new != old)? {
            _ if name.starts_with("the ") => Some(format!("{name} changed")),
            new => Some(format!("{name} was {old} and is now {new}")),
        };
        let changes: Vec<_> = stored.into_iter().filter_map(changed).collect();
        (!changes.is_empty()).then(|| changes.join("; "))
    }

    /// The same command finds its run again, and another command never meets it.
    pub fn default_folder(&self, run_file: &Path, settings: &Settings) -> PathBuf {
        let whole = json!([self, settings.train.steps, settings.train.max_staleness, settings.eval]).to_string();
        let run_file = std::path::absolute(run_file).unwrap_or_else(|_| run_file.into());
        let parts = [run_file.parent().and_then(Path::file_name), run_file.file_stem()];
        let name = parts.into_iter().flatten().map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("-");
        Path::new("runs").join(format!("{name}-{:.8}", blake3::hash(whole.as_bytes()).to_hex().as_str()))
    }
}

fn defaults() -> BTreeMap<String, Value> {
    let mut parts = BTreeMap::new();
    flatten("", json!(Settings::default()), &mut parts);
    parts
}

fn flatten(key: &str, value: Value, parts: &mut BTreeMap<String, Value>) {
    match value {
        _ if FREE.contains(&key) => {}
        Value::Object(table) if !key.contains('.') => {
            table
                .into_iter()
                .for_each(|(name, value)| flatten(format!("{key}.{name}").trim_start_matches('.'), value, parts));
        }
        value => drop(parts.insert(key.to_owned(), value)),
    }
}
