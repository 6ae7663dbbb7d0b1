//! What an environment's crate tells the registry.

use std::sync::Arc;

use troupe_input::InputError;
use troupe_proto::Description;
use troupe_settings::RunFile;

use crate::{Environment, Servers};

/// Reads `[env.options]` and checks all input, so that none can fail once the run has started.
pub type Builder = fn(&RunFile) -> Result<Arc<dyn Environment>, InputError>;

/// Makes an environment of a server whose description says that it runs an agent.
pub type Front = fn(&RunFile, &Arc<Servers>, &Description) -> Result<Arc<dyn Environment>, InputError>;

/// An environment that a run file can name.
pub struct Kind {
    /// Its `env.name`.
    pub name: &'static str,
    /// Makes one for a run.
    pub build: Builder,
    /// The JSON Schema of its `[env.options]`.
    pub options: fn() -> serde_json::Value,
    /// What `learner init` writes for it.
    pub starter: Starter,
}

/// A run file to start from.
#[derive(Clone, Copy)]
pub struct Starter {
    /// What the model is to do, in a line with no full stop.
    pub purpose: &'static str,
    /// What the user must do before the file will run.
    pub first: Option<&'static str>,
    /// TOML with no table headers: each setting is one line of `TABLE.NAME = VALUE`.
    pub run_file: &'static str,
}

impl Starter {
    /// One that runs as it is.
    pub const fn ready(purpose: &'static str, run_file: &'static str) -> Self {
        Self { purpose, first: None, run_file }
    }

    /// The value of `key` as it is written, with its comment if it has one.
    pub fn value(&self, key: &str) -> Option<&'static str> {
        self.run_file.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(" = "))
    }
}
