//! The gradient of a step's loss, a micro-batch at a time, within the device's memory and precision.

use std::cell::Cell;

use anyhow::bail;
use tch::Tensor;
use tokio_util::sync::CancellationToken;
use tracing::warn;
use troupe_model::Precision;
use troupe_service::{Settings, exit::Resumable, seed, settings::Switch};
use troupe_torch::{
    Adapter, Backward, Distribution, Scores, Transformer,
    memory::{self, Footprint},
    to_vec,
};

use super::{
    Checkpointing, LossScale,
    batch::MicroBatch,
    objective::{self, LogProbs},
};

/// One pass over a step's episodes.
#[derive(Debug)]
pub struct Gradient {
    /// The objective's value.
    pub loss: f64,
    /// Flat, like the adapter.
    pub values: Tensor,
    /// Of each trained token, under the adapter as it is.
    pub log_probs: Vec<f32>,
    pub(super) entropies: Vec<f32>,
    /// Under the reference. Empty without a KL term.
    pub(super) reference_log_probs: Vec<f32>,
}

/// What one pass is of.
#[derive(Clone, Copy)]
pub(super) struct Inputs<'a> {
    pub settings: &'a Settings,
    pub adapter: &'a Adapter,
    /// [`Gradient::log_probs`] from the step's first pass, unless this is it.
    pub old: Option<&'a [f32]>,
    /// The optimizer's so far, so that each pass has its own dropout.
    pub updates: u64,
}

/// The frozen model, and what has been learned of how hard it can be driven.
#[derive(Debug)]
pub(super) struct Differentiator {
    pub model: Transformer,
    pub distribution: Distribution,
    /// What the KL term is measured against, if not the base model.
    pub reference: Option<Adapter>,
    pub checkpointing: Cell<Checkpointing>,
    /// Set for float16 alone.
    pub loss_scale: Cell<Option<LossScale>>,
    /// Once it is cancelled, no further micro-batch is begun.
    pub stop: CancellationToken,
    /// A micro-batch of more tokens is expected to run out of memory.
    budget: Cell<usize>,
}

impl Differentiator {
    pub fn new(model: Transformer, distribution: Distribution, checkpointing: Checkpointing) -> Self {
        let loss_scale = Cell::new((model.precision() == Precision::F16).then(LossScale::default));
        Self {
            model,
            distribution,
            reference: None,
            checkpointing: checkpointing.into(),
            loss_scale,
            stop: CancellationToken::new(),
            budget: usize::MAX.into(),
        }
    }

    pub fn evaluate(&self, batch: &MicroBatch, adapter: Option<&Adapter>) -> Scores {
        self.model.evaluate(&batch.tree, adapter, &batch.targets, self.distribution)
    }

    pub fn gradient(&self, batches: &[MicroBatch], inputs: Inputs) -> anyhow::Result<Gradient> {
        let values = memory::within(|| inputs.adapter.flat().zeros_like())?;
        let (log_probs, entropies, reference_log_probs) = Default::default();
        let mut total = Gradient { loss: 0.0, values, log_probs, entropies, reference_log_probs };
        batches.iter().try_for_each(|batch| self.add(batch, inputs, &mut total))?;
        Ok(total)
    }

    /// Adds `batch` to `total`. If it is too large for the device, its halves add up to the same.
    fn add(&self, batch: &MicroBatch, inputs: Inputs, total: &mut Gradient) -> anyhow::Result<()> {
        if self.stop.is_cancelled() {
            bail!(Resumable("interrupted while training a step; the same command takes it up again".into()));
        }
        let tokens = batch.tree.tokens();
        if tokens > self.budget.get() && batch.is_divisible() {
            return batch.halves().iter().try_for_each(|half| self.add(half, inputs, total));
        }
        let footprint = Footprint {
            architecture: self.model.architecture(),
            precision: self.model.precision(),
            quantized: self.model.is_quantized(),
            adapter: inputs.adapter.layout().parameters,
            dropout: inputs.settings.lora.dropout > 0.0,
            budget: inputs.settings.train.micro_batch_tokens,
        };
        let mut rule = self.checkpointing.get();
        let (checkpointing, first) = (rule.applies(&footprint, tokens), total.log_probs.len());
        if let Ok(part) = memory::within(|| self.unscaled(batch, inputs, first, checkpointing)) {
            total.loss += part.loss;
            total.values += part.values;
            total.log_probs.extend(part.log_probs);
            total.entropies.extend(part.entropies);
            total.reference_log_probs.extend(part.reference_log_probs);
            return Ok(());
        }
        if batch.is_divisible() {
            self.budget.set(tokens * 3 / 4);
            warn!(
                "ran out of memory on a micro-batch of {tokens} tokens, so those over {} are now split; \
                 a lower train.micro_batch_tokens saves the failed attempt",
                self.budget.get()
            );
        } else if rule.switch == Switch::Auto && !checkpointing {
            warn!("ran out of memory on one sequence of {tokens} tokens, so activations are now always checkpointed");
            rule.switch = Switch::On;
            self.checkpointing.set(rule);
        } else {
            let remedy = match (checkpointing, footprint.quantized) {
                (false, _) => "set train.activation_checkpointing = \"auto\"",
                (true, false) => {
                    "lower sampling.max_context or actor.kv_cache_mib, or set model.quantization = \"nf4\""
                }
                (true, true) => "lower sampling.max_context or actor.kv_cache_mib",
            };
            bail!("ran out of memory on one episode of {tokens} tokens, which cannot be split; {remedy}");
        }
        self.add(batch, inputs, total)
    }

    /// The part of `batch`, whose first token is the step's `first`, at the highest loss scale that does not overflow.
    fn unscaled(&self, batch: &MicroBatch, inputs: Inputs, first: usize, checkpointing: bool) -> Gradient {
        let Inputs { settings, adapter, old, updates } = inputs;
        let reference =
            (settings.objective.beta > 0.0).then(|| self.evaluate(batch, self.reference.as_ref()).log_probs);
        let old = old.map(|old| Tensor::from_slice(&old[first..][..batch.targets.len()]).to(self.model.device()));
        let seed = seed::derive("dropout", &[settings.seed, updates, first as u64]) as u32;
        let backward = Backward { checkpointing, dropout: settings.lora.dropout, seed };
        let mut scale = self.loss_scale.get();
        loop {
            let (factor, mut loss) = (scale.map_or(1.0, |scale| scale.factor), Tensor::new());
            let objective = |policy: &Tensor| {
                let log_probs =
                    LogProbs { policy, old: &old.as_ref().unwrap_or(policy).detach(), reference: reference.as_ref() };
                loss = objective::loss(&settings.objective, batch, log_probs);
                &loss * factor
            };
            let (scores, mut values) = self.model.differentiate(
                &batch.tree,
                adapter,
                (&batch.targets, self.distribution),
                backward,
                objective,
            );
            let loss = loss.double_value(&[]);
            // No scale mends a forward pass that overflowed. The optimizer skips that step.
            if let Some(tried) = scale.filter(|_| loss.is_finite()) {
                if values.isfinite().all().int64_value(&[]) == 1 {
                    self.loss_scale.set(Some(tried.after_success()));
                } else if let Some(lower) = tried.lowered() {
                    scale = Some(lower);
                    continue;
                }
                values /= factor;
            }
            return Gradient {
                loss,
                values,
                log_probs: to_vec(&scores.log_probs),
                entropies: to_vec(&scores.entropies),
                reference_log_probs: reference.as_ref().map(to_vec).unwrap_or_default(),
            };
        }
    }
}
