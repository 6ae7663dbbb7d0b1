//! The learner's commands and its loop: it wires a fleet, a trainee and a run directory together.
//!
//! It may know every other crate, so it should hold no job that one of them could.

mod curriculum;
mod display;
mod environment;
mod evaluation;
mod host;
pub mod init;
mod metrics;
mod replay;
mod resume;
mod rules;
mod scoring;
mod services;
mod setup;
pub mod status;
mod subject;
pub mod sweep;
mod trainee;
mod training;

pub use evaluation::{PolicyKind, dry_run, evaluate};
pub use host::Options;
pub use training::train;

const _: () = assert!(
    troupe_settings::MAX_KEPT as usize == troupe_engine::MAX_KEPT && troupe_proto::MAX_KEPT == troupe_engine::MAX_KEPT,
    "sampling.top_k and the protocol are bounded by the sampler"
);
