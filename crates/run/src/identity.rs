//! What must stay the same for a run to be resumed rather than replaced.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use troupe_settings::{Objective, Settings};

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
    "warm_start.data",
    "warm_start.subset",
    "warm_start.split",
    "warm_start.revision",
    "warm_start.encoding",
    "warm_start.url",
    "warm_start.key_variable",
    "warm_start.insecure",
    "warm_start.timeout_seconds",
    "warm_start.run",
    "warm_start.concurrency",
    "teacher.name",
    "teacher.revision",
    "teacher.adapter",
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
    "env.python",
    "env.interpreter",
    "scorer",
    "judge.url",
    "judge.key_variable",
    "judge.insecure",
    "judge.concurrency",
    "judge.timeout_seconds",
];

/// Tables of settings that have no say in what a task is, or in what a reply to it earns.
const OF_THE_POLICY: &[&str] =
    &["seed", "model", "lora", "warm_start", "teacher", "train", "objective", "sampling", "curriculum", "eval"];

/// What a run may be given to learn from, besides its model.
pub(crate) const GIVEN: [&str; 3] = ["the adapter of lora.init", "the source of the warm start", "the teacher"];
pub(crate) const ENVIRONMENT: &str = "the environment's data or options";
/// Until it is settled, it is the run file's, or `null`.
pub(crate) const CONTEXT: &str = "sampling.max_context";
pub(crate) const FORM_WEIGHT: &str = "objective.form_weight";
/// What that is in a run that began before there was such a term.
pub(crate) const NO_FORM_TERM: &str = "off";
/// These three say how a run came about, and are not compared.
pub(crate) const CONTEXT_GIVEN: &str = "context given";
pub(crate) const MODEL_LIMIT: &str = "model's limit";
pub(crate) const OPAQUE: &str = "opaque rewards";

/// By the name that a user knows each part by.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity(pub(crate) BTreeMap<String, Value>);

impl Identity {
    /// For an environment with that `fingerprint`, which is blind to some of its scoring if that is `opaque`.
    pub fn new(settings: &Settings, fingerprint: &str, opaque: bool) -> Self {
        let given = settings.sampling.max_context.is_some();
        Self(parts_of(settings))
            .with([
                (ENVIRONMENT, json!(fingerprint)),
                (OPAQUE, json!(opaque)),
                (CONTEXT_GIVEN, json!(given)),
                (MODEL_LIMIT, Value::Null),
            ])
            .with(GIVEN.map(|name| (name, Value::Null)))
    }

    /// Adds a language model: the hash of each of its parts, its `limit` on the context, and the hashes of any
    /// `lora.init`, warm start's source and teacher that it is `given`.
    #[must_use]
    pub fn on_model(
        self,
        hashes: impl IntoIterator<Item = (&'static str, String)>,
        limit: u32,
        given: [Option<String>; 3],
    ) -> Self {
        self.with(hashes.into_iter().map(|(name, hash)| (format!("the model's {name}"), json!(hash))))
            .with(GIVEN.into_iter().zip(given.map(Value::from)).chain([(MODEL_LIMIT, json!(limit))]))
    }

    /// The same run, once its context is settled.
    #[must_use]
    pub fn with_context(self, context: Option<u32>) -> Self {
        self.with([(CONTEXT, json!(context))])
    }

    /// Settles the form term's weight, here and in `settings`. It is 0 in a run that goes on from an `earlier` one with none.
    #[must_use]
    pub fn after(self, earlier: Option<&Self>, settings: &mut Settings) -> Self {
        let had_none = earlier.and_then(|earlier| earlier.0.get(FORM_WEIGHT)).is_some_and(|it| it == NO_FORM_TERM);
        let usual = if had_none { 0.0 } else { Objective::default().form_weight() };
        let weight = *settings.objective.form_weight.get_or_insert(usual);
        self.with([(FORM_WEIGHT, if had_none && weight == 0.0 { json!(NO_FORM_TERM) } else { json!(weight) })])
    }

    fn with(mut self, parts: impl IntoIterator<Item = (impl Into<String>, Value)>) -> Self {
        self.0.extend(parts.into_iter().map(|(name, value)| (name.into(), value)));
        self
    }

    /// The context that a stored run goes on with.
    pub fn context(&self) -> Option<u32> {
        u32::try_from(self.0.get(CONTEXT)?.as_u64()?).ok()
    }

    /// Whether the run file set the context.
    pub fn gave_context(&self) -> bool {
        self.0.get(CONTEXT_GIVEN) == Some(&json!(true))
    }

    /// Whether its rewards could change and leave its fingerprint as it is.
    pub fn is_opaque(&self) -> bool {
        self.0.get(OPAQUE) == Some(&json!(true))
    }

    /// Whether both are known to have the same tasks.
    pub fn has_fingerprint_of(&self, stored: &Self) -> bool {
        self.0.get(ENVIRONMENT) == stored.0.get(ENVIRONMENT)
    }

    /// Says how this differs from a `stored` run, if it does, in the parts that both have.
    pub fn difference(&self, stored: &Self) -> Option<String> {
        let changed = |(name, old): (&String, &Value)| match (&**name, self.0.get(name).filter(|new| *new != old)?) {
            (CONTEXT_GIVEN | MODEL_LIMIT | OPAQUE, _) => None,
            (CONTEXT, new) if new.is_null() || old.is_null() => None,
            (FORM_WEIGHT, new) if old == NO_FORM_TERM && new.as_f64().is_none_or(|weight| weight == 0.0) => None,
            (FORM_WEIGHT, Value::Null) if *old == Objective::default().form_weight() => None,
            (ENVIRONMENT, _) => Some(format!("{name} changed, or the code of its rewards")),
            _ if name.starts_with("the ") => Some(format!("{name} changed")),
            (_, new) => Some(format!("{name} was {old} and is now {new}")),
        };
        let changes: Vec<_> = stored.0.iter().filter_map(changed).collect();
        (!changes.is_empty()).then(|| changes.join("; "))
    }

    /// That of the run in `path`, to compare with those of other stored runs.
    pub fn read(path: &Path) -> Option<Self> {
        Self::new(&Settings::default(), "", false).stored_in(path)
    }

    /// The parts in which the tasks or the rewards of two runs differ, or are not known to be the same.
    pub fn scoring_differences(&self, other: &Self) -> Vec<String> {
        let scores = |name: &str| {
            !(OF_THE_POLICY.contains(&name.split('.').next().unwrap_or(name))
                || name.starts_with("the model's")
                || GIVEN.contains(&name)
                || [CONTEXT_GIVEN, MODEL_LIMIT, OPAQUE].contains(&name))
        };
        let differs = |name: &str| match (name, [self, other].map(|it| it.0.get(name))) {
            // It may be left out with `env.urls`.
            ("env.name", [Some(ours), Some(theirs)]) if ours == "" || theirs == "" => false,
            ("env.reward_weights", [Some(Value::Object(ours)), Some(Value::Object(theirs))]) => {
                let one = json!(1.0);
                ours.keys()
                    .chain(theirs.keys())
                    .any(|it| ours.get(it).unwrap_or(&one) != theirs.get(it).unwrap_or(&one))
            }
            (_, [ours, theirs]) => ours.is_none() || ours != theirs,
        };
        let names: BTreeSet<_> = self.0.keys().chain(other.0.keys()).map(String::as_str).chain([ENVIRONMENT]).collect();
        names.into_iter().filter(|name| scores(name) && differs(name)).map(Into::into).collect()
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

pub(crate) fn parts_of(settings: &Settings) -> BTreeMap<String, Value> {
    let mut parts = BTreeMap::new();
    flatten("", json!(settings), &mut parts);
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
