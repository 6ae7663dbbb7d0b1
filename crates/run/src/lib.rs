//! What a run stores: its directory, logs, transcripts and checkpoints, and their copy in a bucket.
//!
//! It must not know what any of that means: diagnoses, verdicts and the report read what is written here, and what they
//! keep in a checkpoint is opaque to it. Only [`migration`] knows what an earlier release wrote.

mod best;
mod bucket;
mod checkpoint;
mod directory;
mod eval_directory;
pub mod files;
mod identity;
pub mod layout;
pub mod ledger;
mod lines;
mod look;
mod manifest;
pub mod migration;
mod records;
pub mod transcript;
mod warm_start;

pub use self::{
    best::Best,
    bucket::Bucket,
    checkpoint::{Notes, Progress, Saved},
    directory::RunDirectory,
    eval_directory::EvalDirectory,
    identity::Identity,
    lines::{Follower, json_lines},
    look::{Look, looks},
    manifest::has_steps,
    migration::LedgerReader,
    records::{Counts, EvalRecord, Outcomes, StepRecord, Supply, Timing},
    warm_start::{WarmStart, WarmStep},
};

/// The context of a failure that ends this learner but not the run, which another is to take up.
/// It has no say in the exit code.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Setback(pub String);
