//! What the three binaries share: command lines, logs, telemetry, serving and dialling, TLS, tokens and signals.
//!
//! It must not know the run file, or what any service does.

pub mod cli;
mod credentials;
pub mod dial;
mod door;
pub mod exit;
pub mod follow;
pub mod metrics;
pub mod net;
pub mod process;
pub mod terminal;
mod token;
pub mod traces;
pub mod web;

pub use credentials::{CredentialArgs, Credentials};
pub use door::Door;
