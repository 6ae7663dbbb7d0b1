//! Updates an adapter from data and a loss: prefix trees, micro-batches that fit each replica, and the optimizer.
//!
//! It must not know the run file, the protocol, or where data come from. An algorithm makes each [`Datum`] and gives a
//! [`Loss`], and so shares all the rest with every other.

mod batch;
mod checkpointing;
mod loss;
mod optimizer;
mod replica;
mod replicas;
mod sum;

use std::cell::Cell;

use anyhow::ensure;
use parking_lot::Mutex;
use tch::{Device, Tensor};
use tracing::debug;
use troupe_episode::Sequence;
use troupe_model::Precision;
use troupe_torch::{Adapter, Distribution, Scores, Transformer, memory, to_vec};
use troupe_trainee::{Imitated, LossScale, TrainerState};

use self::{
    batch::MicroBatch,
    loss::Likelihood,
    optimizer::AdamW,
    replica::{Inputs, Proceed, Replica},
};
pub use self::{
    batch::{Packed, Token},
    checkpointing::{Checkpointing, Limits},
    loss::{Datum, Loss, Taught, Tokens},
    optimizer::Adam,
    replicas::{DeviceFailure, at_once},
    sum::{Gradient, Pass},
};

/// What stays the same from step to step.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// How logits become probabilities.
    pub distribution: Distribution,
    /// How a gradient becomes an update.
    pub adam: Adam,
    /// On the adapter's inputs.
    pub dropout: f64,
    /// Of the dropout.
    pub seed: u64,
    /// The longest sequence.
    pub context: usize,
    /// Of a micro-batch.
    pub limits: Limits,
    /// See [`Checkpointing::forced`].
    pub checkpointing: Option<bool>,
}

/// A frozen policy that scores the same tokens, within the same supports.
pub struct Teacher {
    /// Unless it is the one that is trained on.
    pub model: Option<Transformer>,
    /// On that model.
    pub adapter: Option<Adapter>,
}

/// The model's replicas, its adapter and its optimizer.
pub struct Trainer {
    replicas: Vec<Mutex<Replica>>,
    options: Options,
    adapter: Adapter,
    /// Unless the reference is the base model. Its values are on the host too.
    reference: Option<(Adapter, Vec<f32>)>,
    optimizer: AdamW,
    /// Set for float16 alone.
    loss_scale: Cell<Option<LossScale>>,
    /// What the last whole step left, so that a run can be saved when a GPU has failed.
    kept: Kept,
    proceed: Box<Proceed>,
}

/// The part of [`TrainerState`] that an update changes, on the host.
struct Kept {
    updates: u64,
    vectors: [Tensor; 3],
}

impl Kept {
    /// On a CPU, these are the very tensors that are trained. Page-locked memory would be faster, but libtorch aborts if
    /// it frees any that a failed GPU has written.
    fn new(adapter: &Adapter, optimizer: &AdamW) -> Self {
        let vectors = [adapter.flat(), &optimizer.mean, &optimizer.mean_square].map(|vector| vector.to(Device::Cpu));
        Self { updates: optimizer.updates, vectors }
    }
}

impl Trainer {
    /// Trains `adapter` on `model`.
    pub fn new(model: Transformer, adapter: Adapter, options: Options) -> Self {
        let loss_scale = (model.precision() == Precision::F16).then(LossScale::default);
        let optimizer = AdamW::new(adapter.flat());
        Self {
            replicas: vec![Replica::new(model, options).into()],
            options,
            kept: Kept::new(&adapter, &optimizer),
            adapter,
            reference: None,
            optimizer,
            loss_scale: loss_scale.into(),
            proceed: Box::new(|| Ok(())),
        }
    }

    /// Has the same `model`, in the same precision on another device, take a share of each step.
    pub fn add_replica(&mut self, model: Transformer) {
        self.replicas.push(Replica::new(model, self.options).into());
    }

    /// Gives each replica one on its own device, for a loss that asks.
    pub fn set_teachers(&mut self, teachers: impl IntoIterator<Item = Option<Teacher>>) {
        self.replicas.iter_mut().zip(teachers).for_each(|(replica, teacher)| replica.get_mut().teacher = teacher);
    }

    /// Makes the reference the model with the adapter as it is now, in place of the base model.
    pub fn keep_as_reference(&mut self) {
        self.set_reference(to_vec(self.parameters()));
    }

    fn set_reference(&mut self, values: Vec<f32>) {
        let adapter = Adapter::new(self.adapter.layout().clone(), &values, self.adapter.flat().device());
        self.reference = Some((adapter, values));
    }

    /// Has the optimizer forget its updates, whose sizes say nothing of another loss's.
    pub fn restart_optimizer(&mut self) {
        self.optimizer = AdamW::new(self.adapter.flat());
        self.keep();
    }

    fn keep(&mut self) {
        self.kept = Kept::new(&self.adapter, &self.optimizer);
    }

    /// Has `proceed` asked before each micro-batch. Its error fails the step.
    pub fn ask_first(&mut self, proceed: impl Fn() -> anyhow::Result<()> + Send + Sync + 'static) {
        self.proceed = Box::new(proceed);
    }

    /// The adapter as it is now, on the first replica's device.
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// Its values, on the host.
    pub fn parameters(&self) -> &Tensor {
        &self.kept.vectors[0]
    }

    /// Shares `data` out, and cuts each share into micro-batches, in which a prefix that they share runs once.
    pub fn pack<'a>(&self, data: impl IntoIterator<Item = Datum<'a>>) -> Packed<'a> {
        let Options { limits, context, dropout, .. } = self.options;
        // One datum alone may need the whole context. But autograd copies a prompt's keys for every branch.
        let most = if self.replicas[0].lock().model.trains_on_kernels(dropout) { context } else { limits.most };
        batch::pack(data.into_iter().enumerate().collect(), self.replicas.len(), limits.tokens, most)
    }

    /// Takes `passes` over `packed`, with an update at `rate` after each. With no data, the gradient is zero.
    ///
    /// It fails if one datum is too large for a device, if it is [told to](Self::ask_first), or with a
    /// [`DeviceFailure`]. [`Self::state`] is then what it was before.
    pub fn step(&mut self, packed: &Packed, loss: &dyn Loss, rate: f64, passes: u32) -> anyhow::Result<Vec<Pass>> {
        // A single pass moves the weights only once it has its gradient, so it needs no copy of them.
        let (before, loss_scale) = ((passes > 1).then(|| self.state()), self.loss_scale.get());
        let outcome = DeviceFailure::catch(0, || {
            let mut taken = Vec::<Pass>::new();
            for number in 1..=passes {
                let Gradient { values, pass } = self.gradient(packed, loss, taken.first().map(|it| &*it.log_probs))?;
                self.optimizer.update(&self.options.adam, rate, self.adapter.flat_mut(), values, pass.norm);
                taken.push(pass);
                debug!("update {} was pass {number} of {passes}", self.optimizer.updates);
            }
            self.keep();
            Ok(taken)
        });
        if outcome.is_err() {
            self.loss_scale.set(loss_scale);
            // If the device has failed, nothing more is asked of it, and what is kept is as it was.
            drop(before.map(|state| DeviceFailure::catch(0, || self.restore(&state))));
        }
        outcome
    }

    /// One update at `rate`, on the mean cross-entropy of the draws of `sequences`.
    pub fn imitate(&mut self, sequences: &[Sequence], rate: f64) -> anyhow::Result<Imitated> {
        let weight = (sequences.iter().map(|sequence| sequence.draws.len()).sum::<usize>() as f32).recip();
        let packed = self.pack(sequences.chunks(1).map(|sequence| Datum::even(sequence, weight, 0.0)));
        let Pass { loss, norm, .. } = self.step(&packed, &Likelihood, rate, 1)?.remove(0);
        Ok(Imitated { loss, grad_norm: norm, packed_tokens: packed.sizes().iter().sum() })
    }

    /// The loss and its gradient, at the highest loss scale that does not overflow. `old` is [`Pass::log_probs`] from
    /// the step's first pass, unless this is it.
    pub fn gradient(&self, packed: &Packed, loss: &dyn Loss, old: Option<&[f32]>) -> anyhow::Result<Gradient> {
        let (mut scale, reference) = (self.loss_scale.get(), self.reference.as_ref().map(|(adapter, _)| adapter));
        loop {
            let factor = scale.map_or(1.0, |scale| scale.factor);
            let inputs = Inputs { loss, old, updates: self.optimizer.updates, factor, proceed: &*self.proceed };
            let gradient = replicas::gradient(&self.replicas, packed, inputs, (&self.adapter, reference))?;
            // No scale mends a forward pass that overflowed. The optimizer skips that step.
            match scale.filter(|_| gradient.pass.loss.is_finite() && !packed.0.is_empty()) {
                Some(tried) if gradient.pass.norm.is_finite() => self.loss_scale.set(Some(tried.after_success())),
                Some(tried) if let Some(lower) = tried.lowered() => {
                    scale = Some(lower);
                    continue;
                }
                _ => {}
            }
            return Ok(gradient);
        }
    }

    /// Scores the draws of `sequences`, in order and all at once. There must be one.
    pub fn score<'a>(&self, sequences: impl IntoIterator<Item = &'a Sequence>) -> anyhow::Result<Scores> {
        let data = sequences.into_iter().map(|sequence| Datum::even(std::slice::from_ref(sequence), 0.0, 0.0));
        let MicroBatch { tree, targets, .. } = MicroBatch::new(&data.enumerate().collect::<Vec<_>>());
        let model = &self.replicas[0].lock().model;
        Ok(memory::within(|| model.evaluate(&tree, Some(&self.adapter), &targets, self.options.distribution))?)
    }

    /// A copy of everything that a resume needs, as the last whole step left it. It asks nothing of a GPU.
    pub fn state(&self) -> TrainerState {
        let (&Kept { updates, ref vectors }, loss_scale) = (&self.kept, self.loss_scale.get());
        let reference = self.reference.as_ref().map(|(_, values)| values.clone());
        TrainerState { updates, loss_scale, vectors: vectors.each_ref().map(to_vec), reference }
    }

    /// Continues from `state`.
    pub fn restore(&mut self, state: &TrainerState) -> anyhow::Result<()> {
        let parameters = self.adapter.layout().parameters;
        let fits = state.vectors.iter().chain(&state.reference).all(|values| values.len() == parameters);
        ensure!(fits, "the checkpoint is of another adapter");
        let AdamW { updates, mean, mean_square } = &mut self.optimizer;
        for (tensor, values) in [self.adapter.flat_mut(), mean, mean_square].into_iter().zip(&state.vectors) {
            tensor.copy_(&Tensor::from_slice(values));
        }
        *updates = state.updates;
        state.reference.iter().for_each(|values| self.set_reference(values.clone()));
        // A run may resume in another precision.
        self.loss_scale.update(|own| own.map(|fresh| state.loss_scale.unwrap_or(fresh)));
        self.keep();
        Ok(())
    }
}
