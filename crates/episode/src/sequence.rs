//! Token ids exactly as a model read and wrote them.

use std::sync::Arc;

/// One context, and the tokens in it that are trained.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sequence {
    /// Prompt, replies and observations alike.
    pub ids: Vec<u32>,
    /// In order of position.
    pub draws: Vec<Draw>,
    /// Likewise, each position that a reply form limited, whether it was drawn or forced, and the ids that it allowed.
    pub formed: Vec<(u32, Support)>,
}

/// A token that was chosen.
#[derive(Clone, Debug, PartialEq)]
pub struct Draw {
    /// Among the sequence's ids. Never 0, since something must precede it.
    pub position: u32,
    /// Under the distribution that it was drawn from.
    pub log_prob: f32,
    /// The ids that it could have been.
    pub support: Support,
}

/// The ids that a distribution is over.
#[derive(Clone, Debug, PartialEq)]
pub enum Support {
    /// The whole vocabulary.
    All,
    /// Those that top-k or top-p kept.
    Ids(Box<[u32]>),
    /// Those that a reply form allowed: bit `id % 32` of word `id / 32`.
    Mask(Arc<[u32]>),
}
