//! Downloads from the Hugging Face Hub into the cache that `huggingface_hub` uses, and uploads to it.
//! It must not know what any file means.
//!
//! Every file of a snapshot comes from one commit, and appears in the cache only when it is whole and checked.
//!
//! `hf-hub` cannot do this job: see the tests in `crates/model/tests/hf-hub`.

mod cache;
mod dataset;
mod download;
mod error;
pub mod names;
mod remote;
mod upload;

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

pub use cache::Cache;
pub use dataset::Dataset;
pub use error::HubError;
pub use remote::{CONFIG, Remote};

/// What a repository holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Model,
    Dataset,
}

impl Kind {
    fn noun(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::Dataset => "dataset",
        }
    }
}

/// Told a file's name, the bytes of it that have arrived, and its size.
pub type Progress<'a> = dyn FnMut(&str, u64, u64) + 'a;

/// Where models and datasets come from and where they are kept. It is not `Debug`, since it holds the token.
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

    /// The part of the cache that holds the repository `name`.
    pub fn cache(&self, kind: Kind, name: &str) -> Cache {
        Cache::new(&self.cache, kind, name)
    }

    /// Whether nothing may be downloaded.
    pub fn is_offline(&self) -> bool {
        self.offline
    }

    /// The error for a repository that is needed while nothing may be downloaded.
    pub fn not_cached(&self, name: &str) -> HubError {
        let cache = self.cache.display();
        HubError::Invalid(format!("HF_HUB_OFFLINE is set, and {cache} has no complete copy of {name} at this revision"))
    }

    /// Says why an upload to `name` could not even be tried, if it could not.
    pub fn check_upload(&self, name: &str) -> Result<(), HubError> {
        names::check(Kind::Model, name, "main")?;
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
        upload::Upload { remote: Remote::new(self, Kind::Model, name, "main")?, name }.run(folder, public, progress)
    }
}
