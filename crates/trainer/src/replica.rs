//! One device's part of a gradient, a micro-batch at a time, within its memory.

use anyhow::bail;
use tch::Tensor;
use tracing::warn;
use troupe_episode::seed;
use troupe_torch::{
    Adapter, Backward, Transformer,
    memory::{self, Footprint},
    send,
};

use crate::{Checkpointing, Loss, Options, Taught, Teacher, Tokens, batch::MicroBatch, sum::Sum};

/// Asked before each micro-batch.
pub(crate) type Proceed = dyn Fn() -> anyhow::Result<()> + Send + Sync;

/// What one pass is of.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub loss: &'a dyn Loss,
    /// [`Pass::log_probs`](crate::Pass::log_probs) from the step's first pass, unless this is it.
    pub old: Option<&'a [f32]>,
    /// The optimizer's so far, so that each pass has its own dropout.
    pub updates: u64,
    /// The loss scale's.
    pub factor: f64,
    pub proceed: &'a Proceed,
}

/// The adapters of a pass, on a replica's device.
pub(crate) struct Adapters {
    pub trained: Adapter,
    /// Unless the reference is the base model.
    pub reference: Option<Adapter>,
}

/// The frozen model on one device, and what has been learned of how hard that can be driven.
pub(crate) struct Replica {
    pub model: Transformer,
    pub teacher: Option<Teacher>,
    options: Options,
    checkpointing: Checkpointing,
    /// A micro-batch of more tokens is expected to run out of memory.
    budget: usize,
}

impl Replica {
    pub fn new(model: Transformer, options: Options) -> Self {
        let checkpointing = Checkpointing::new(options.checkpointing, options.limits.room);
        Self { model, teacher: None, options, checkpointing, budget: usize::MAX }
    }

    /// Queues `batches`, whose trained tokens are the step's from `first` on.
    pub fn sum(
        &mut self,
        batches: &[MicroBatch],
        first: usize,
        inputs: Inputs,
        adapters: &Adapters,
    ) -> anyhow::Result<Sum> {
        let values = memory::within(|| adapters.trained.flat().zeros_like())?;
        let mut sum = Sum { values, tokens: first, ..Sum::default() };
        batches.iter().try_for_each(|batch| self.add(batch, inputs, adapters, &mut sum)).map(|()| sum)
    }

    /// Adds `batch` to `total`. If it is too large for the device, its halves add up to the same.
    fn add(&mut self, batch: &MicroBatch, inputs: Inputs, adapters: &Adapters, total: &mut Sum) -> anyhow::Result<()> {
        (inputs.proceed)()?;
        let tokens = batch.tree.tokens();
        if tokens > self.budget && batch.is_divisible() {
            return batch.halves().iter().try_for_each(|half| self.add(half, inputs, adapters, total));
        }
        let footprint = Footprint {
            architecture: self.model.architecture(),
            precision: self.model.precision(),
            quantized: self.model.is_quantized(),
            adapter: adapters.trained.layout().parameters,
            dropout: self.options.dropout > 0.0,
            budget: self.options.limits.tokens,
            tuned: self.model.is_tuned(),
        };
        let checkpointing = self.checkpointing.applies(&footprint, tokens);
        if memory::within(|| self.differentiate(batch, inputs, (adapters, checkpointing), total)).is_ok() {
            return Ok(());
        }
        if batch.is_divisible() {
            self.budget = tokens * 3 / 4;
            warn!(
                "ran out of memory on a micro-batch of {tokens} tokens, so those over {} are now split; \
                 a lower train.micro_batch_tokens saves the failed attempt",
                self.budget
            );
        } else if self.checkpointing.forced.is_none() && !checkpointing {
            warn!("ran out of memory on one sequence of {tokens} tokens, so activations are now always checkpointed");
            self.checkpointing.forced = Some(true);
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
        self.add(batch, inputs, adapters, total)
    }

    /// Adds `batch` to `total`. If memory runs out, it adds nothing.
    fn differentiate(
        &self,
        batch: &MicroBatch,
        inputs: Inputs,
        (adapters, checkpointing): (&Adapters, bool),
        total: &mut Sum,
    ) {
        let (Inputs { loss: objective, old, updates, factor, .. }, first) = (inputs, total.tokens);
        let Options { mut distribution, dropout, seed, .. } = self.options;
        distribution.temperature = objective.temperature().unwrap_or(distribution.temperature);
        let draws = batch.draws();
        let drawn = |values: &Tensor| values.narrow(0, 0, draws as i64);
        // A pass needs a target, and every token may have been forced.
        let (tree, scored) = (&batch.tree, &batch.targets[..draws.max(1)]);
        let taught = self.teacher.as_ref().filter(|_| objective.wants_teacher()).map(|Teacher { model, adapter }| {
            model.as_ref().unwrap_or(&self.model).favour(tree, adapter.as_ref(), scored, distribution)
        });
        let (favourites, teacher) = taught.map(|(favourites, scores)| (favourites, scores.log_probs)).unzip();
        let targets = [&batch.targets[..], favourites.as_deref().unwrap_or_default()].concat();
        let reference = (objective.wants_reference())
            .then(|| drawn(&self.model.evaluate(tree, adapters.reference.as_ref(), scored, distribution).log_probs));
        let old = old.map(|old| send(&old[first..][..draws], self.model.device()));
        let seed = seed::derive("dropout", &[seed, updates, first as u64]) as u32;
        let (backward, mut loss, mut form_loss) = (Backward { checkpointing, dropout, seed }, Tensor::new(), None);
        let objective = |scores: &Tensor| {
            let policy = &drawn(scores);
            let losses = objective.of_tokens(&Tokens {
                policy,
                old: &old.as_ref().unwrap_or(policy).detach(),
                reference: reference.as_ref(),
                teacher: teacher.as_ref().map(|teacher| Taught {
                    drawn: drawn(teacher),
                    favourite: teacher.narrow(0, scored.len() as i64, draws as i64),
                    policy: scores.narrow(0, batch.targets.len() as i64, draws as i64),
                }),
                sampler: &batch.sampler_log_probs,
                advantages: &batch.advantages,
                data: &batch.data,
            });
            form_loss = (!batch.form_weights.is_empty()).then(|| {
                let [within, unmasked] =
                    [0, 1].map(|place| scores.slice(0, (draws + place) as i64, batch.targets.len() as i64, 2));
                (within - unmasked).dot(&send(&batch.form_weights, policy.device()))
            });
            loss = form_loss.iter().fold(losses.dot(&send(&batch.weights, policy.device())), |sum, term| sum + term);
            &loss * factor
        };
        let (scores, values) =
            self.model.differentiate(tree, &adapters.trained, (&targets, distribution), backward, objective);
        total.values += values;
        total.tokens += draws;
        total.losses.push(loss.detach().view([1]));
        total.form_losses.extend(form_loss.map(|term| term.detach().view([1])));
        total.log_probs.push(drawn(&scores.log_probs.detach()));
        total.entropies.push(drawn(&scores.entropies));
        total.reference_log_probs.extend(reference);
        total.teacher_log_probs.extend(teacher.as_ref().map(drawn));
    }
}
