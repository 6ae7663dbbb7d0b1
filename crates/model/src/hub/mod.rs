//! Downloads models from the Hugging Face Hub into the cache that `huggingface_hub` uses, and uploads them.
//!
//! Every file of a snapshot comes from one commit, and appears in the cache only when it is whole and checked.
//!
//! `hf-hub` cannot do this job: see the tests in `tests/hf-hub`.

mod cache;
mod download;
mod error;
mod names;
mod remote;
mod snapshot;
mod upload;

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use cache::Cache;
pub use error::HubError;
use remote::Remote;
use snapshot::Snapshot;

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

/// Told a file's name, the bytes of it that have arrived, and its size.
type Progress<'a> = dyn FnMut(&str, u64, u64) + 'a;

/// Where models come from and where they are kept. It is not `Debug`, since it holds the token.
#[derive(Clone)]
pub struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    offline: bool,
    /// How long the server may stay silent.
    stall_limit: Duration,
    /// The wait before the first retry. Each later one is twice as long.
    retry_pause: Duration,
}

impl Hub {
    /// The Hub that the process's environment describes; see [`Hub::from_variables`].
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var(name).ok())
    }

    /// Reads the variables that `huggingface_hub` does: `HF_ENDPOINT`; `HF_HUB_CACHE`, `HF_HOME` and `XDG_CACHE_HOME`;
    /// `HF_TOKEN`, `HF_TOKEN_PATH` and the token file; `HF_HUB_OFFLINE`; and `HF_HUB_DOWNLOAD_TIMEOUT`.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let trimmed = |text: String| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let variable = |name: &str| lookup(name).and_then(trimmed);
        let user_home = variable("HOME").map(PathBuf::from).or_else(env::home_dir).unwrap_or_default();
        let path = |name: &str| {
            let path = PathBuf::from(variable(name)?);
            Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| user_home.join(rest)))
        };
        let home = path("HF_HOME")
            .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(|| user_home.join(".cache")).join("huggingface"));
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let stall_seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<f64>().ok());
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            token: variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok().and_then(trimmed)),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str())),
            stall_limit: Duration::from_secs_f64(
                stall_seconds.filter(|seconds| *seconds > 0.0).map_or(30.0, |seconds| seconds.min(86_400.0)),
            ),
            retry_pause: Duration::from_secs(1),
        }
    }

    /// Sets the wait before the first retry, which is a second otherwise.
    #[must_use]
    pub fn with_retry_pause(self, retry_pause: Duration) -> Self {
        Self { retry_pause, ..self }
    }

    /// The folder that holds `files` of the model `name` at `revision`, which is a branch, tag or commit.
    ///
    /// Downloads what the cache lacks, and tells `progress` each file's name, bytes done and size. A cached model
    /// costs one quick request, and is used even if that fails. This blocks, so keep it off an async runtime's threads.
    pub fn snapshot(
        &self,
        name: &str,
        revision: &str,
        files: Files,
        progress: &mut dyn FnMut(&str, u64, u64),
    ) -> Result<PathBuf, HubError> {
        names::check(name, revision)?;
        let cache = Cache::new(&self.cache, name);
        let cached = Snapshot::cached(&cache, revision, files);
        if self.offline {
            let cache = self.cache.display();
            let problem = format!("HF_HUB_OFFLINE is set, and {cache} has no complete copy of {name} at this revision");
            return cached.map(|snapshot| snapshot.folder()).ok_or(HubError::Invalid(problem));
        }
        match (self.fetch(&cache, name, revision, files, progress), cached) {
            (Err(error @ (HubError::Transfer { .. } | HubError::Denied { .. })), Some(cached)) => {
                tracing::warn!("using the cached copy of {name}: {error}");
                Ok(cached.folder())
            }
            (result, _) => result,
        }
    }

    /// The folder of the model `name`, if all of it is in the cache. Nothing is fetched.
    pub fn cached(&self, name: &str, revision: &str) -> Option<PathBuf> {
        names::check(name, revision).ok()?;
        Snapshot::cached(&Cache::new(&self.cache, name), revision, Files::All).map(|snapshot| snapshot.folder())
    }

    /// Says why an upload to `name` could not even be tried, if it could not.
    pub fn check_upload(&self, name: &str) -> Result<(), HubError> {
        names::check(name, "main")?;
        let problem = match &self.token {
            _ if !name.contains('/') => "write the repository as OWNER/NAME",
            _ if self.offline => "HF_HUB_OFFLINE is set",
            None => "set HF_TOKEN to a token that can write to the repository",
            Some(_) => return Ok(()),
        };
        Err(HubError::Invalid(problem.into()))
    }

    /// Commits the files in `folder` to the model `name`, which is made if need be, and gives its address.
    /// `progress` is told each file's name. This blocks.
    pub fn upload(
        &self,
        name: &str,
        folder: &Path,
        public: bool,
        progress: &mut dyn FnMut(&str),
    ) -> Result<String, HubError> {
        self.check_upload(name)?;
        upload::Upload { remote: Remote::new(self, name, "main")?, name }.run(folder, public, progress)
    }

    fn fetch(
        &self,
        cache: &Cache,
        name: &str,
        revision: &str,
        files: Files,
        progress: &mut Progress,
    ) -> Result<PathBuf, HubError> {
        let remote = Remote::new(self, name, revision)?;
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
}
