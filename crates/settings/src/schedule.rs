//! What the settings of the learning rate come to, as transformers applies them.

use std::f64::consts::PI;

use crate::{Schedule, Train};

impl Train {
    /// The rate of `step`, counted from 1. As in transformers, a warm-up starts from exactly 0.
    pub fn rate_at(&self, step: u64) -> f64 {
        let Some(since_warmup) = (step - 1).checked_sub(self.warmup_steps) else {
            return self.learning_rate * (step - 1) as f64 / self.warmup_steps as f64;
        };
        let progress = since_warmup as f64 / self.steps.saturating_sub(self.warmup_steps).max(1) as f64;
        self.learning_rate
            * match self.lr_schedule {
                Schedule::Constant => 1.0,
                Schedule::Linear => 1.0 - progress,
                Schedule::Cosine => (1.0 + (PI * progress).cos()) / 2.0,
            }
    }
}
