//! Lends groups to actors, trains on their episodes and publishes the weights.

mod base_model;
mod compute;
mod curriculum;
mod diagnosis;
mod environment;
mod evaluation;
pub mod export;
mod fleet;
pub mod grpo;
mod held_out;
pub mod init;
mod lineage;
mod metrics;
mod output;
pub mod plan;
mod process;
mod replay;
pub mod report;
mod resume;
mod services;
mod setup;
mod start;
pub mod status;
mod tabular;
mod trainee;
mod training;

pub use evaluation::{PolicyKind, dry_run, evaluate};
pub use setup::Options;
pub use training::train;

const _: () =
    assert!(troupe_settings::MAX_KEPT as usize == troupe_engine::MAX_KEPT, "sampling.top_k is bounded by the sampler");
