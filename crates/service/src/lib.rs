//! What the three binaries share: settings, logging, serving and shutdown.

pub mod exit;
pub mod follow;
pub mod net;
pub mod process;
mod run_file;
pub mod seed;
pub mod settings;
pub mod terminal;

pub use exit::InputError;
pub use run_file::{RunFile, RunFileArgs, nearest};
pub use settings::Settings;
