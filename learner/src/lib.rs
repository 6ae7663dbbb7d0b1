//! Lends groups to actors, trains on their episodes and publishes the weights.

mod base_model;
mod environment;
mod fleet;
pub mod grpo;
mod output;
mod process;
mod setup;
mod training;

pub use setup::{Options, train};
