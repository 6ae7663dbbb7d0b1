//! Which files make up a model, and fetching those that the cache lacks.

use std::{collections::BTreeSet, path::PathBuf};

use troupe_hub::{CONFIG, Cache, Kind, Progress, Remote, names};
pub use troupe_hub::{Hub, HubError};

use crate::{
    Architecture,
    checkpoint::{INDEX, WEIGHTS, indexed_shards},
};

const TOKENIZER: &str = "tokenizer.json";
const OPTIONAL: [&str; 6] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// A merged multimodal model needs these to read images.
const PROCESSOR: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];

/// Which of a model's files to fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    /// Only `config.json`: enough to refuse a model before its weights arrive.
    Config,
    /// Also the small files in which a chat template may be.
    Template,
    /// The configuration, tokenizer, chat template and safetensors weights.
    All,
}

/// The models of a [`Hub`].
pub trait Models {
    /// The folder that holds `files` of the model `name` at `revision`, which is a branch, tag or commit.
    ///
    /// Downloads what the cache lacks, and tells `progress` each file's name, bytes done and size. A cached model
    /// costs one quick request, and is used even if that fails. This blocks, so keep it off an async runtime's threads.
    fn snapshot(&self, name: &str, revision: &str, files: Files, progress: &mut Progress) -> Result<PathBuf, HubError>;

    /// The folder of the model `name`, if all of it is in the cache. Nothing is fetched.
    fn cached(&self, name: &str, revision: &str) -> Option<PathBuf>;
}

impl Models for Hub {
    fn snapshot(&self, name: &str, revision: &str, files: Files, progress: &mut Progress) -> Result<PathBuf, HubError> {
        names::check(Kind::Model, name, revision)?;
        let cache = self.cache(Kind::Model, name);
        let cached = Snapshot::cached(&cache, revision, files);
        if self.is_offline() {
            return cached.map(|snapshot| snapshot.folder()).ok_or_else(|| self.not_cached(name));
        }
        match (fetch(self, &cache, name, revision, files, progress), cached) {
            (Err(error @ (HubError::Transfer { .. } | HubError::Denied { .. })), Some(cached)) => {
                tracing::warn!("using the cached copy of {name}: {error}");
                Ok(cached.folder())
            }
            (result, _) => result,
        }
    }

    fn cached(&self, name: &str, revision: &str) -> Option<PathBuf> {
        names::check(Kind::Model, name, revision).ok()?;
        Snapshot::cached(&self.cache(Kind::Model, name), revision, Files::All).map(|snapshot| snapshot.folder())
    }
}

fn fetch(
    hub: &Hub,
    cache: &Cache,
    name: &str,
    revision: &str,
    files: Files,
    progress: &mut Progress,
) -> Result<PathBuf, HubError> {
    let remote = Remote::new(hub, Kind::Model, name, revision)?;
    let commit = if names::is_commit(revision) {
        revision.to_owned()
    } else {
        remote.commit(Snapshot::cached(cache, revision, files).is_some())?
    };
    let snapshot = Snapshot::new(cache, commit.clone());
    snapshot.fill(&remote, files, progress)?;
    // A newer config.json alone must not hide a whole snapshot from runs without a network.
    if files == Files::All || Snapshot::cached(cache, revision, Files::All).is_none() {
        cache.set_commit(revision, &commit)?;
    }
    Ok(snapshot.folder())
}

/// The cached files of one commit.
struct Snapshot<'a> {
    cache: &'a Cache,
    commit: String,
}

impl<'a> Snapshot<'a> {
    fn new(cache: &'a Cache, commit: String) -> Self {
        Self { cache, commit }
    }

    /// The snapshot that `revision` last named, if it has `files`.
    ///
    /// Optional files do not count, because `huggingface_hub` does not always record that one is absent.
    fn cached(cache: &'a Cache, revision: &str, files: Files) -> Option<Self> {
        let snapshot = Self::new(cache, cache.commit(revision)?);
        let whole = snapshot.has(CONFIG)
            && match files {
                Files::Config => true,
                Files::Template => snapshot.has("tokenizer_config.json"),
                Files::All => snapshot.has(TOKENIZER) && snapshot.has_weights(),
            };
        whole.then_some(snapshot)
    }

    fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// Downloads the missing ones of `files`.
    fn fill(&self, remote: &Remote, files: Files, progress: &mut Progress) -> Result<(), HubError> {
        // Without this file the commit itself is in doubt, so its absence is not recorded.
        if !self.cache.fetch(remote, &self.commit, CONFIG, progress)? {
            return Err(remote.missing());
        }
        if files == Files::Config {
            return Ok(());
        }
        let mut fetch = |file: &str| {
            let found = self.has(file)
                || !self.cache.is_absent(&self.commit, file)
                    && self.cache.fetch(remote, &self.commit, file, progress)?;
            if !found {
                self.cache.set_absent(&self.commit, file);
            }
            Ok::<_, HubError>(found)
        };
        // These go first, so that an interrupted download never passes for a whole one.
        for file in OPTIONAL {
            fetch(file)?;
        }
        if files == Files::Template {
            return Ok(());
        }
        if Architecture::read(&self.folder()).is_ok_and(|architecture| architecture.variant.text_tower) {
            PROCESSOR.into_iter().try_for_each(|file| fetch(file).map(drop))?;
        }
        if !fetch(TOKENIZER)? {
            return Err(remote.unusable(format!("it has no {TOKENIZER}")));
        }
        if self.has_weights() || fetch(WEIGHTS)? {
            return Ok(());
        }
        if !fetch(INDEX)? {
            return Err(remote.unusable(format!("it has no safetensors weights, neither {WEIGHTS} nor {INDEX}")));
        }
        for shard in self.shards().map_err(|problem| remote.unusable(format!("{INDEX}: {problem}")))? {
            if !fetch(&shard)? {
                return Err(remote.unusable(format!("{INDEX} lists {shard}, which does not exist")));
            }
        }
        Ok(())
    }

    fn has(&self, file: &str) -> bool {
        self.folder().join(file).is_file()
    }

    fn has_weights(&self) -> bool {
        self.has(WEIGHTS) || self.shards().is_ok_and(|shards| shards.iter().all(|shard| self.has(shard)))
    }

    fn shards(&self) -> Result<BTreeSet<String>, String> {
        let shards = indexed_shards(&self.folder()).map_err(|error| error.problem)?;
        match shards.iter().find(|shard| !names::is_plain(shard) || !shard.ends_with(".safetensors")) {
            Some(shard) => Err(format!("{shard:?} is not the name of a safetensors file beside it")),
            None => Ok(shards),
        }
    }
}
