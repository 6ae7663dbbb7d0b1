//! What must stay the same for a run to be resumed rather than replaced.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use troupe_proto::Description;
use troupe_settings::Settings;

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
const ENVIRONMENT: &str = "the environment's data or options";
const CONTEXT: &str = "sampling.max_context";
/// Whether the run file set the context limit. A run without this part settled none, and could not always hold it.
const CONTEXT_GIVEN: &str = "context given";

/// By the name that a user knows each part by.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity(BTreeMap<String, Value>);

impl Identity {
    /// Until the context is settled, `settings` have that of the run file.
    pub fn new(settings: &Settings, base: Option<&BaseModel>, environment: &Description) -> Self {
        let mut parts = BTreeMap::from([(CONTEXT_GIVEN.into(), json!(settings.sampling.max_context.is_some()))]);
        flatten("", json!(settings), &mut parts);
        let defaults = defaults();
        parts.retain(|name, value| !OPTIONAL.contains(&name.as_str()) || defaults.get(name) != Some(value));
        parts.insert(ENVIRONMENT.into(), json!(environment.fingerprint));
        if let Some(base) = base {
            let template = troupe_chat::template_without_tools(&base.chat.format().template);
            let template = blake3::hash(template.as_bytes()).to_string();
            let hashes = [
                ("weights", &base.fingerprint),
                ("tensors", &base.digest),
                ("tokenizer", &base.tokenizer_hash),
                ("chat template", &template),
            ];
            parts.extend(hashes.map(|(name, hash)| (format!("the model's {name}"), json!(hash))));
            parts.extend(base.start.hash().map(|hash| (INITIAL_ADAPTER.into(), json!(hash))));
        }
        Self(parts)
    }

    /// The same run, once its context is settled.
    pub fn with_context(mut self, context: Option<u32>) -> Self {
        self.0.insert(CONTEXT.into(), json!(context));
        self
    }

    /// The context that a stored run goes on with, on a machine where one of `fits` tokens does.
    pub fn context(&self, fits: u32) -> Option<u32> {
        let stored = u32::try_from(self.0.get(CONTEXT)?.as_u64()?).ok()?;
        Some(if self.is_settled() { stored } else { stored.min(fits) })
    }

    /// Whether a stored run's file set its context, which is otherwise at most the model's `limit`.
    pub fn gave_context(&self, limit: Option<u32>) -> bool {
        self.0.get(CONTEXT_GIVEN).and_then(Value::as_bool).unwrap_or_else(|| self.context(u32::MAX) != limit)
    }

    /// Whether a stored run settled its context. Only such a run had a fingerprint that covers all of a reward's code.
    pub fn is_settled(&self) -> bool {
        self.0.contains_key(CONTEXT_GIVEN)
    }

    pub fn has_fingerprint_of(&self, stored: &Self) -> bool {
        self.0.get(ENVIRONMENT) == stored.0.get(ENVIRONMENT)
    }

    /// Says how this differs from what a directory holds, if it does.
    /// A setting that is newer than the directory has nothing to differ from.
    pub fn difference(&self, stored: &Self) -> Option<String> {
        let (defaults, settled) = (defaults(), stored.is_settled());
        let [ours, stored] = [self, stored].map(|Self(parts)| {
            let omitted = OPTIONAL.map(|name| (name, defaults.get(name).unwrap_or(&Value::Null)));
            omitted
                .into_iter()
                .chain(parts.iter().map(|(name, value)| (name.as_str(), value)))
                .collect::<BTreeMap<_, _>>()
        });
        // Fingerprints that were made in different ways, as their labels say, tell nothing of each other.
        let label = |fingerprint: &Value| Some(fingerprint.as_str()?.split_once(':')?.0.to_owned());
        let changed = |(name, old): (&str, &Value)| match ours.get(name).filter(|new| **new != old)? {
            _ if name == CONTEXT_GIVEN => None,
            new if name == CONTEXT && (new.is_null() || !settled && new.as_u64() < old.as_u64()) => None,
            new if name == ENVIRONMENT && !settled && label(new) != label(old) => None,
            _ if name == ENVIRONMENT => Some(format!("{name} changed, or the code of its rewards")),
            _ if name.starts_with("the ") => Some(format!("{name} changed")),
            new => Some(format!("{name} was {old} and is now {new}")),
        };
        let changes: Vec<_> = stored.into_iter().filter_map(changed).collect();
        (!changes.is_empty()).then(|| changes.join("; "))
    }

    /// A name that another command never gets.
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
