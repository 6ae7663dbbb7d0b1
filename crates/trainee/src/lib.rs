//! What the training loop asks of whatever it trains: a step, its report, and the state that a checkpoint keeps.
//!
//! It must not know any algorithm, libtorch or the run file.

mod loss_scale;

use std::time::Duration;

use half::bf16;
use troupe_episode::{Episode, Sequence, stats};

pub use self::loss_scale::LossScale;

/// The name and contents of each file of an adapter.
pub type Files = Vec<(&'static str, Vec<u8>)>;

/// Has a sampler load weights, which may be at an address on its device.
pub type Load<'a> = dyn FnMut(Option<u64>) -> anyhow::Result<()> + 'a;

/// A policy, and the means to improve it.
pub trait Trainee {
    /// The parameters, as actors receive them.
    fn weights(&self) -> Vec<bf16>;

    /// Calls `load` for one of the learner's own samplers, with the address of those weights on its GPU if they can be
    /// put there.
    fn lend(&self, _sampler: usize, load: &mut Load) -> anyhow::Result<()> {
        load(None)
    }

    /// Trains on the `groups` of `step`, which is counted from 1. A step that fails changes nothing.
    fn step(&mut self, step: u64, groups: &[&[Episode]]) -> anyhow::Result<StepReport>;

    /// Makes the draws of `sequences` more likely, by one update at `rate`. One that fails changes nothing.
    fn imitate(&mut self, _sequences: &[Sequence], _rate: f64) -> anyhow::Result<Imitated> {
        anyhow::bail!("only a language model has a warm start")
    }

    /// Makes the policy as it is now version 0, as if the run had been given it.
    fn begin(&mut self) -> anyhow::Result<()> {
        Ok(())
    }

    /// A copy of everything that a resume needs.
    fn state(&self) -> TrainerState;

    /// Continues from `state`.
    fn restore(&mut self, state: &TrainerState) -> anyhow::Result<()>;

    /// Those of the run's `adapter/`.
    fn files(&self) -> anyhow::Result<Files>;

    /// What a run's summary should say of it.
    fn summary(&self) -> Vec<String> {
        Vec::new()
    }
}

/// What a supervised step did.
#[derive(Clone, Copy, Debug)]
pub struct Imitated {
    /// The mean over its trained tokens, in nats.
    pub loss: f64,
    /// Before clipping. If it is not finite, the update was skipped.
    pub grad_norm: f64,
    /// Those that it ran through the model.
    pub packed_tokens: usize,
}

/// What a step did. With several passes, the loss, the norm and the clipped share are their means.
/// A figure that has no tokens to be measured on is NaN.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct StepReport {
    pub loss: f64,
    /// Before clipping. If it is not finite, the update was skipped.
    pub grad_norm: f64,
    pub learning_rate: f64,
    /// The mean per-token KL divergence from the sampler to the learner.
    pub sampler_kl: f64,
    /// The same for each episode, by group. `None` for one that was not scored.
    pub divergences: Vec<Vec<Option<f64>>>,
    /// The mean per-token KL divergence from the policy to the reference, if the loss has a KL term.
    pub reference_kl: f64,
    /// The same to the teacher, if there is one.
    pub teacher_kl: Option<f64>,
    /// The mean of `−log` of the unmasked probability of what a reply form allowed, if that is trained.
    pub form_loss: Option<f64>,
    pub clipped_ratio: f64,
    pub sampler_capped_ratio: f64,
    pub entropy: f64,
    pub trained_tokens: usize,
    pub packed_tokens: usize,
    /// How long each replica worked.
    pub busy: Vec<Duration>,
    pub advantages: Vec<Vec<f64>>,
    /// By group, episode and turn. `None` if every turn has its episode's.
    pub turn_advantages: Option<Vec<Vec<Vec<f64>>>>,
    pub uniform: Vec<bool>,
    pub skips_uniform: bool,
}

/// Everything that training has changed.
#[derive(Clone, Debug, PartialEq)]
pub struct TrainerState {
    /// How many times the optimizer has moved the weights.
    pub updates: u64,
    /// Set when computing in float16.
    pub loss_scale: Option<LossScale>,
    /// The parameters, then two running statistics: for an adapter, AdamW's moments.
    pub vectors: [Vec<f32>; 3],
    /// The parameters that a KL term holds it near, unless that is the base model.
    pub reference: Option<Vec<f32>>,
}

/// [`StepReport::sampler_capped_ratio`], from each draw's log-ratio of the learner to the sampler. A `cap` of 0 is none.
pub fn capped_share(cap: f64, log_ratios: impl IntoIterator<Item = f64>) -> f64 {
    stats::mean(log_ratios.into_iter().map(|gap| f64::from(cap > 0.0 && gap.exp() > cap))).unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    #[test]
    fn nothing_is_capped_when_the_correction_is_off() {
        let share = |cap| super::capped_share(cap, [0.1, 1.9, 2.1, 1.0].map(f64::ln));
        assert_eq!((share(2.0), share(0.0)), (0.25, 0.0));
    }
}
