//! Why something could not be fetched or uploaded.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

/// Why something could not be fetched or uploaded. No message holds the token.
#[derive(Debug, thiserror::Error)]
pub enum HubError {
    /// A name, revision or variable is wrong, or the repository lacks a file that training needs.
    #[error("{0}")]
    Invalid(String),
    /// The repository is gated or private. Without a token, the Hub says the same of one that does not exist.
    #[error("the Hub refuses {name}: {advice}")]
    Denied {
        /// The repository.
        name: String,
        /// What the user can do.
        advice: &'static str,
    },
    /// The Hub cannot be reached, what it sent is wrong, or it did not take what was sent.
    #[error("{problem}")]
    Transfer {
        /// What was being done, and how the last attempt failed.
        problem: String,
        /// How long the server asked to be left alone.
        retry_after: Duration,
    },
    /// The cache cannot be read or written.
    #[error("the Hub's cache: {}: {error}", path.display())]
    Cache {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        error: io::Error,
    },
}

impl HubError {
    /// Whether the user's input is wrong, so that retrying cannot help.
    pub fn is_input(&self) -> bool {
        matches!(self, Self::Invalid(_) | Self::Denied { .. })
    }

    pub(super) fn transfer(problem: String) -> Self {
        Self::Transfer { problem, retry_after: Duration::ZERO }
    }

    /// Blames `path` for an error of the file system.
    pub(super) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |error| Self::Cache { path: path.into(), error }
    }
}
