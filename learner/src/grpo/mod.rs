//! The GRPO step: rewards to advantages, episodes to prefix trees, and their loss to an update.

mod batch;
mod objective;
mod optimizer;
pub mod reward;
mod trainer;

pub(crate) use optimizer::learning_rate;
pub use trainer::{Gradient, Prepared, StepReport, Trainer, TrainerState};
