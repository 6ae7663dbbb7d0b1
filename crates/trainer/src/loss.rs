//! What is trained on, and what is made small.

use tch::Tensor;
use troupe_episode::{Sequence, Support};

/// Tokens to train on. A micro-batch has all of a datum, or none of it.
#[derive(Clone, Debug)]
pub struct Datum<'a> {
    /// Their draws are the trained tokens, each within its support.
    pub sequences: &'a [Sequence],
    /// For each draw, what its loss is multiplied by. The step's loss is the sum, so micro-batches simply add up.
    pub weights: Vec<f32>,
    /// For each draw, how much it is to be favoured, for a loss that asks.
    pub advantages: Vec<f32>,
    /// For each position that a form limited, the loss also has this times `−log` of the unmasked probability of the ids
    /// that it allowed.
    pub form_weight: f32,
}

impl<'a> Datum<'a> {
    /// One whose draws all have the same weight and advantage.
    pub fn even(sequences: &'a [Sequence], weight: f32, advantage: f32) -> Self {
        let draws = sequences.iter().map(|sequence| sequence.draws.len()).sum();
        Self { sequences, weights: vec![weight; draws], advantages: vec![advantage; draws], form_weight: 0.0 }
    }

    /// The positions of `sequence` whose form is trained.
    pub(crate) fn formed(&self, sequence: &'a Sequence) -> &'a [(u32, Support)] {
        if self.form_weight > 0.0 { &sequence.formed } else { &[] }
    }

    /// What a model must read of each sequence: everything before the last token that is trained.
    pub(crate) fn contexts(&self) -> impl Iterator<Item = &'a [u32]> {
        self.sequences.iter().map(|sequence| {
            let [drawn, formed] =
                [sequence.draws.last().map(|it| it.position), self.formed(sequence).last().map(|it| it.0)];
            &sequence.ids[..drawn.max(formed).unwrap_or(0) as usize]
        })
    }
}

/// A micro-batch's trained tokens. Each field has an entry for each.
pub struct Tokens<'a> {
    /// Log-probabilities under the policy being trained. They carry a gradient.
    pub policy: &'a Tensor,
    /// Under the policy as it was when the step began.
    pub old: &'a Tensor,
    /// Under the reference, if the loss [wants it](Loss::wants_reference).
    pub reference: Option<&'a Tensor>,
    /// What the teacher makes of them, if there is one and the loss [wants it](Loss::wants_teacher).
    pub teacher: Option<Taught>,
    /// Under whatever drew them.
    pub sampler: &'a [f32],
    /// As their data have them.
    pub advantages: &'a [f32],
    /// Which of the micro-batch's data each is of, from 0.
    pub data: &'a [usize],
}

/// Log-probabilities at the same positions. The teacher's *favourite* is its likeliest token there.
pub struct Taught {
    /// The teacher's, of the trained tokens.
    pub drawn: Tensor,
    /// The teacher's, of its favourites.
    pub favourite: Tensor,
    /// The policy's, of those. They carry a gradient too.
    pub policy: Tensor,
}

/// An objective.
pub trait Loss: Sync {
    /// The loss of each token, before its weight. It must not read a tensor's values, or a GPU would wait.
    fn of_tokens(&self, tokens: &Tokens) -> Tensor;

    /// Whether it needs the reference's log-probabilities, which cost another forward pass.
    fn wants_reference(&self) -> bool {
        false
    }

    /// Likewise for the teacher's.
    fn wants_teacher(&self) -> bool {
        false
    }

    /// What divides the logits, if it is not what a sampler used.
    fn temperature(&self) -> Option<f64> {
        None
    }
}

/// The cross-entropy of tokens that were given, and not sampled.
pub(crate) struct Likelihood;

impl Loss for Likelihood {
    fn of_tokens(&self, tokens: &Tokens) -> Tensor {
        -tokens.policy
    }

    fn temperature(&self) -> Option<f64> {
        Some(1.0)
    }
}
