//! What the three binaries share: settings, logging, serving and shutdown.

pub mod cli;
mod credentials;
pub mod dial;
mod door;
pub mod exit;
pub mod follow;
pub mod metrics;
pub mod net;
pub mod process;
mod run_file;
pub mod schema;
pub mod secrets;
pub mod seed;
pub mod settings;
pub mod terminal;
pub mod text;
mod token;
pub mod traces;
pub mod web;

pub use credentials::{CredentialArgs, Credentials};
pub use door::Door;
pub use exit::InputError;
pub use run_file::{RunFile, RunFileArgs, nearest};
pub use settings::Settings;
