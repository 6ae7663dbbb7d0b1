//! Which files make up a model, and fetching those that the cache lacks.

use std::{collections::BTreeSet, path::PathBuf};

use super::{Files, HubError, Progress, cache::Cache, download::download, names, remote::Remote};
use crate::{
    Architecture,
    checkpoint::{INDEX, WEIGHTS, indexed_shards},
};

pub const CONFIG: &str = "config.json";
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

/// The cached files of one commit.
pub struct Snapshot<'a> {
    cache: &'a Cache,
    commit: String,
}

impl<'a> Snapshot<'a> {
    pub fn new(cache: &'a Cache, commit: String) -> Self {
        Self { cache, commit }
    }

    /// The snapshot that `revision` last named, if it has `files`.
    ///
    /// Optional files do not count, because `huggingface_hub` does not always record that one is absent.
    pub fn cached(cache: &'a Cache, revision: &str, files: Files) -> Option<Self> {
        let snapshot = Self::new(cache, cache.commit(revision)?);
        let whole = snapshot.has(CONFIG)
            && match files {
                Files::Config => true,
                Files::Template => snapshot.has("tokenizer_config.json"),
                Files::All => snapshot.has(TOKENIZER) && snapshot.has_weights(),
            };
        whole.then_some(snapshot)
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// Downloads the missing ones of `files`.
    pub fn fill(&self, remote: &Remote, files: Files, progress: &mut Progress) -> Result<(), HubError> {
        // Without this file the commit itself is in doubt, so its absence is not recorded.
        if !self.fetch(remote, CONFIG, progress)? {
            return Err(remote.no_model());
        }
        if files == Files::Config {
            return Ok(());
        }
        let mut fetch = |file: &str| {
            let found =
                self.has(file) || !self.cache.is_absent(&self.commit, file) && self.fetch(remote, file, progress)?;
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

    /// Brings `file` into the snapshot, and says whether it exists.
    fn fetch(&self, remote: &Remote, file: &str, progress: &mut Progress) -> Result<bool, HubError> {
        if self.has(file) {
            return Ok(true);
        }
        let Some(entry) = remote.entry(&self.commit, file)? else { return Ok(false) };
        self.cache.insert(&self.commit, file, &entry.etag, |path| download(remote, &entry, path, progress))?;
        Ok(true)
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
