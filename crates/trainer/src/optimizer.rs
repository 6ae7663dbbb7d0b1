//! AdamW with clipping, as transformers applies it.

use tch::Tensor;

/// The optimizer's constants, as PyTorch names them.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Adam {
    pub betas: [f64; 2],
    pub epsilon: f64,
    pub weight_decay: f64,
    /// 0 is no clipping.
    pub max_grad_norm: f64,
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
    pub fn update(&mut self, adam: &Adam, rate: f64, parameters: &mut Tensor, mut gradient: Tensor, norm: f64) {
        if !norm.is_finite() {
            return;
        }
        let mut scratch = gradient.square();
        if adam.max_grad_norm > 0.0 {
            let clip = (adam.max_grad_norm / (norm + 1e-6)).min(1.0);
            gradient *= clip;
            scratch *= clip * clip;
        }
        self.updates += 1;
        let [unbias_mean, unbias_square] = adam.betas.map(|beta| 1.0 - beta.powf(self.updates as f64));
        let _ = self.mean.lerp_(&gradient, 1.0 - adam.betas[0]);
        let _ = self.mean_square.lerp_(&scratch, 1.0 - adam.betas[1]);
        // In the two buffers at hand, since each is as large as the adapter.
        let mut divisor = self.mean_square.sqrt_out(&scratch);
        divisor += adam.epsilon * unbias_square.sqrt();
        let mut change = self.mean.div_out(&gradient, &divisor);
        change *= rate * unbias_square.sqrt() / unbias_mean;
        *parameters *= 1.0 - rate * adam.weight_decay;
        *parameters -= change;
    }
}
