//! The loss, as TRL's GRPOTrainer computes it, with a per-token correction for the sampler.
//! `docs/reference/objective.md` gives the formulas.

use tch::Tensor;
use troupe_settings::{Loss, Objective, Ratio, Settings};
use troupe_torch::{indices, send};

use super::batch::MicroBatch;

/// Far outside any clip range, and far inside what float32 can exponentiate and differentiate.
const MAX_LOG_RATIO: f64 = 20.0;

/// Log-probabilities of a micro-batch's trained tokens.
pub(super) struct LogProbs<'a> {
    /// Under the policy being trained. Only these carry a gradient.
    pub policy: &'a Tensor,
    /// Under the policy as it was when the step began.
    pub old: &'a Tensor,
    /// Under the base model, if there is a KL term.
    pub reference: Option<&'a Tensor>,
}

/// A step's size, counting groups that are skipped, so that skipping never changes the gradient.
#[derive(Clone, Copy, Debug)]
pub(super) struct StepSize {
    pub episodes: usize,
    /// Without those of masked episodes.
    pub tokens: usize,
}

/// What each token's loss is multiplied by, in an episode of `tokens` trained tokens.
pub(super) fn token_share(settings: &Settings, step: StepSize, tokens: usize) -> f64 {
    let divisor = match settings.objective.loss {
        Loss::Dapo | Loss::Cispo => step.tokens,
        Loss::Grpo => step.episodes * tokens,
        Loss::DrGrpo => step.episodes * settings.sampling.max_new_tokens as usize,
    };
    (divisor.max(1) as f64).recip()
}

/// The micro-batch's part of the step's loss.
pub(super) fn loss(objective: &Objective, batch: &MicroBatch, log_probs: LogProbs) -> Tensor {
    let LogProbs { policy, old, reference } = log_probs;
    let per_token = |values: &[f32]| send(values, policy.device());
    let advantages = per_token(&batch.advantages);
    let log_ratio = (policy - old).clamp_max(MAX_LOG_RATIO);
    let ratio = match objective.ratio {
        Ratio::Token => log_ratio.exp(),
        Ratio::Episode => episode_means(&log_ratio, &batch.episodes).exp(),
    };

    let surrogate = if objective.loss == Loss::Cispo {
        ratio.clamp_max(objective.cispo_cap).detach() * advantages * policy
    } else {
        let clipped = ratio.clamp(1.0 - objective.epsilon_low, 1.0 + objective.epsilon_high);
        (ratio * &advantages).minimum(&(clipped * advantages))
    };
    let corrected = match objective.sampler_weight_cap {
        0.0 => surrogate,
        cap => surrogate * (old - per_token(&batch.sampler_log_probs)).exp().clamp_max(cap),
    };
    let losses = match reference.map(|reference| reference - policy) {
        Some(gap) => objective.beta * log_ratio.exp() * (gap.expm1() - gap) - corrected,
        None => -corrected,
    };
    losses.dot(&per_token(&batch.shares))
}

/// For each token, the mean of `values` over its episode.
fn episode_means(values: &Tensor, episodes: &[usize]) -> Tensor {
    let episodes = indices(episodes.iter().copied(), values.device());
    let sums = |values: &Tensor| values.zeros_like().index_add(0, &episodes, values).index_select(0, &episodes);
    sums(values) / sums(&values.ones_like())
}
