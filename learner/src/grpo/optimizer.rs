//! AdamW with clipping, and the learning rate's schedule, as transformers applies them.

use std::f64::consts::PI;

use tch::Tensor;
use troupe_settings::{Schedule, Train};

/// The rate of `step`, counted from 1. As in transformers, a warm-up starts from exactly 0.
pub(crate) fn learning_rate(train: &Train, step: u64) -> f64 {
    let Some(since_warmup) = (step - 1).checked_sub(train.warmup_steps) else {
        return train.learning_rate * (step - 1) as f64 / train.warmup_steps as f64;
    };
    let progress = since_warmup as f64 / train.steps.saturating_sub(train.warmup_steps).max(1) as f64;
    train.learning_rate
        * match train.lr_schedule {
            Schedule::Constant => 1.0,
            Schedule::Linear => 1.0 - progress,
            Schedule::Cosine => (1.0 + (PI * progress).cos()) / 2.0,
        }
}

#[derive(Debug)]
pub(super) struct AdamW {
    pub updates: u64,
    pub mean: Tensor,
    pub mean_square: Tensor,
}

impl AdamW {
    pub fn new(parameters: &Tensor) -> Self {
        Self { updates: 0, mean: parameters.zeros_like(), mean_square: parameters.zeros_like() }
    }

    /// Updates `parameters` by a `gradient` of that `norm`. If the norm is not finite, nothing changes.
    pub fn update(&mut self, train: &Train, rate: f64, parameters: &mut Tensor, mut gradient: Tensor, norm: f64) {
        if !norm.is_finite() {
            return;
        }
        let mut scratch = gradient.square();
        if train.max_grad_norm > 0.0 {
            let clip = (train.max_grad_norm / (norm + 1e-6)).min(1.0);
            gradient *= clip;
            scratch *= clip * clip;
        }
        self.updates += 1;
        let [unbias_mean, unbias_square] =
            [train.adam_beta1, train.adam_beta2].map(|beta| 1.0 - beta.powf(self.updates as f64));
        let _ = self.mean.lerp_(&gradient, 1.0 - train.adam_beta1);
        let _ = self.mean_square.lerp_(&scratch, 1.0 - train.adam_beta2);
        // In the two buffers at hand, since each is as large as the adapter.
        let mut divisor = self.mean_square.sqrt_out(&scratch);
        divisor += train.adam_epsilon * unbias_square.sqrt();
        let mut change = self.mean.div_out(&gradient, &divisor);
        change *= rate * unbias_square.sqrt() / unbias_mean;
        *parameters *= 1.0 - rate * train.weight_decay;
        *parameters -= change;
    }
}
