//! When a micro-batch is worth a second forward pass, to save its activations' memory.

use troupe_torch::memory::Footprint;

/// The activations that a CPU keeps whole.
const CPU_ALLOWANCE: usize = 2 << 30;

/// How large a micro-batch may be.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Its distinct tokens.
    pub tokens: usize,
    /// What a long shared prompt may stretch that to on a GPU.
    pub most: usize,
    /// The bytes that a GPU has free for its activations.
    pub room: Option<usize>,
}

impl Limits {
    /// What suits both its device and an `other` of the same kind.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self { tokens: self.tokens.min(other.tokens), most: self.most.min(other.most), room: self.room.min(other.room) }
    }
}

/// The rule for which micro-batches are checkpointed.
#[derive(Clone, Copy, Debug)]
pub struct Checkpointing {
    /// All or none. Otherwise it is those that would not fit.
    pub forced: Option<bool>,
    allowance: usize,
    on_cpu: bool,
}

impl Checkpointing {
    /// `room` is that of [`Limits`].
    pub fn new(forced: Option<bool>, room: Option<usize>) -> Self {
        Self { forced, allowance: room.unwrap_or(CPU_ALLOWANCE), on_cpu: room.is_none() }
    }

    /// Whether a micro-batch of `tokens` is checkpointed.
    pub fn applies(&self, footprint: &Footprint, tokens: usize) -> bool {
        // NF4 is chosen to save memory, and autograd's graph would hold every one of its weights dense.
        self.forced.unwrap_or_else(|| {
            footprint.quantized && !footprint.tuned || self.activations(footprint, tokens, false) > self.allowance
        })
    }

    /// The most that any micro-batch of up to `tokens` takes.
    pub fn peak(&self, footprint: &Footprint, tokens: usize) -> usize {
        match (self.applies(footprint, tokens), self.applies(footprint, 1)) {
            // A smaller one is kept whole, and may then take more. On a GPU that is only what is free.
            (true, false) if self.on_cpu => self.activations(footprint, tokens, true).max(self.allowance),
            (applies, _) => self.activations(footprint, tokens, applies),
        }
    }

    /// What one micro-batch takes.
    pub fn activations(&self, footprint: &Footprint, tokens: usize, checkpointing: bool) -> usize {
        if self.on_cpu {
            footprint.cpu_activations(tokens, checkpointing)
        } else {
            footprint.activations(tokens, checkpointing)
        }
    }
}
