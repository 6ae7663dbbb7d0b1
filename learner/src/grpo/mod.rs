//! The GRPO step: rewards to advantages, episodes to prefix trees, and their loss to an update.

mod batch;
mod checkpointing;
mod clipping;
mod gradient;
mod loss_scale;
mod objective;
mod optimizer;
pub mod reward;
mod trainer;

pub(crate) use checkpointing::Checkpointing;
pub use checkpointing::Limits;
pub(crate) use clipping::capped_share;
pub use gradient::Gradient;
pub use loss_scale::LossScale;
pub(crate) use optimizer::learning_rate;
pub use trainer::{Prepared, StepReport, Trainer, TrainerState};
