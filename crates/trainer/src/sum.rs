//! What a pass has found so far. Nothing is read until its last micro-batch is queued, so a GPU never waits for the
//! host in between.

use std::time::Duration;

use tch::{Kind, Tensor};
use troupe_torch::to_vec;

/// The loss and its gradient.
#[derive(Debug)]
pub struct Gradient {
    /// Flat, like the adapter.
    pub values: Tensor,
    /// What else the pass found.
    pub pass: Pass,
}

/// One pass over a step's data. Each list has an entry for each of its [tokens](crate::Packed::tokens).
#[derive(Debug, Default)]
pub struct Pass {
    /// The objective's value.
    pub loss: f64,
    /// The gradient's Euclidean norm.
    pub norm: f64,
    /// Under the adapter as it was then.
    pub log_probs: Vec<f32>,
    /// Of the distributions that those are from.
    pub entropies: Vec<f32>,
    /// Under the reference. Empty if the loss does not want it.
    pub reference_log_probs: Vec<f32>,
    /// Likewise under the teacher.
    pub teacher_log_probs: Vec<f32>,
    /// The part of the loss that is [the forms'](crate::Datum::form_weight).
    pub form_loss: f64,
    /// How long each replica worked.
    pub busy: Vec<Duration>,
}

/// The micro-batches so far, on the device. Each list has a tensor for each that gives one.
#[derive(Default)]
pub(crate) struct Sum {
    /// Times the loss scale.
    pub values: Tensor,
    /// The place in the step of the next trained token.
    pub tokens: usize,
    pub losses: Vec<Tensor>,
    pub form_losses: Vec<Tensor>,
    pub log_probs: Vec<Tensor>,
    pub entropies: Vec<Tensor>,
    pub reference_log_probs: Vec<Tensor>,
    pub teacher_log_probs: Vec<Tensor>,
}

impl Sum {
    /// Adds the micro-batches that come next, from any device.
    pub fn and(mut self, mut next: Self) -> Self {
        let device = self.values.device();
        self.values += next.values.to(device);
        for (own, theirs) in self.lists().into_iter().zip(next.lists()) {
            own.extend(theirs.iter().map(|tensor| tensor.to(device)));
        }
        self
    }

    fn lists(&mut self) -> [&mut Vec<Tensor>; 6] {
        let Self { losses, form_losses, log_probs, entropies, reference_log_probs, teacher_log_probs, .. } = self;
        [losses, form_losses, log_probs, entropies, reference_log_probs, teacher_log_probs]
    }

    /// Waits, and divides by the loss scale's `factor`.
    pub fn read(mut self, factor: f64) -> Gradient {
        if factor != 1.0 {
            self.values /= factor;
        }
        // Threads split this sum, and in float32 their number would show in its last bits.
        let square = self.values.square().sum(Kind::Double).to_kind(Kind::Float).view([1]);
        let lists = self.lists();
        let tensors = Vec::from_iter(lists.iter().flat_map(|list| list.iter()).chain([&square]));
        let mut all = to_vec(&Tensor::cat(&tensors, 0)).into_iter();
        let [losses, form_losses, log_probs, entropies, reference_log_probs, teacher_log_probs]: [Vec<_>; 6] =
            lists.map(|list| all.by_ref().take(list.iter().map(Tensor::numel).sum()).collect());
        let [square, loss, form_loss] = [all.collect(), losses, form_losses]
            .map(|parts| parts.into_iter().fold(0.0, |sum, part| sum + f64::from(part)));
        let (norm, busy) = (square.sqrt(), Vec::new());
        let pass = Pass { loss, norm, log_probs, entropies, reference_log_probs, teacher_log_probs, form_loss, busy };
        Gradient { values: self.values, pass }
    }
}
