//! Sampling inside a grammar, which the engine knows only by its masks.

use std::sync::Arc;

use crate::MAX_KEPT;

/// What a reply may be. It is asked for `forced` tokens, then for the `allowed` ones, and told each that was taken.
pub trait Constraint: Send {
    /// The tokens that must come next, if any.
    fn forced(&mut self) -> Result<Vec<u32>, String>;

    /// Whether to ask which are [`Self::allowed`]. One that only ever forces tokens needs no masks.
    fn has_masks(&self) -> bool {
        true
    }

    /// Whether the limit on the next token is one that the model should learn to keep to by itself.
    fn is_in_form(&self) -> bool {
        true
    }

    /// The tokens that may come next: bit `id % 32` of word `id / 32`.
    fn allowed(&mut self) -> Result<Vec<u32>, String>;

    /// Moves past a token.
    fn consume(&mut self, id: u32) -> Result<(), String>;
}

/// What a token was drawn from. The learner normalizes over the same ids, so its gradient is exact.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kept {
    /// These ids, of which there are at most [`MAX_KEPT`].
    Ids(Vec<u32>),
    /// The ids of this mask, as [`Constraint::allowed`] gave it.
    Mask(Arc<[u32]>),
    /// Nothing: the constraint left no choice.
    Forced,
    /// Every id, in a reply where other tokens were not.
    All,
}

/// Whether `id` is in `mask`: bit `id % 32` of word `id / 32`.
#[inline]
pub fn allows(mask: &[u32], id: usize) -> bool {
    mask.get(id / 32).is_some_and(|word| word >> (id % 32) & 1 == 1)
}

/// `logits` with those outside `mask` at minus infinity.
pub(crate) fn exclude(logits: &[f32], mask: &[u32]) -> Vec<f32> {
    logits.iter().enumerate().map(|(id, &logit)| if allows(mask, id) { logit } else { f32::NEG_INFINITY }).collect()
}

/// A mask as a list if that is short, since the learner then projects to those ids alone. A long thought repeats
/// one mask, which is then shared with the token `before`.
pub(crate) fn kept_under(mask: Vec<u32>, before: Option<&Kept>) -> Kept {
    if let Some(Kept::Mask(same)) = before
        && **same == *mask
    {
        return Kept::Mask(same.clone());
    } else if mask.iter().map(|word| word.count_ones() as usize).sum::<usize>() > MAX_KEPT {
        return Kept::Mask(mask.into());
    }
    Kept::Ids((0..32 * mask.len()).filter(|&id| allows(&mask, id)).map(|id| id as u32).collect())
}
