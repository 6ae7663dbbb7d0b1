//! When a micro-batch is worth a second forward pass, to save its activations' memory.

use troupe_service::settings::Switch;
use troupe_torch::memory::Footprint;

/// The activations that a CPU keeps whole. A GPU keeps an eighth of its memory's worth.
const CPU_ALLOWANCE: usize = 2 << 30;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Checkpointing {
    pub switch: Switch,
    allowance: usize,
    on_cpu: bool,
}

impl Checkpointing {
    /// `memory` is a GPU's bytes.
    pub fn new(switch: Switch, memory: Option<usize>) -> Self {
        Self { switch, allowance: memory.map_or(CPU_ALLOWANCE, |memory| memory / 8), on_cpu: memory.is_none() }
    }

    /// Whether a micro-batch of `tokens` is checkpointed.
    pub fn applies(&self, footprint: &Footprint, tokens: usize) -> bool {
        match self.switch {
            Switch::On => true,
            Switch::Off => false,
            // NF4 is chosen to save memory, and autograd's graph would hold every one of its weights dense.
            Switch::Auto => footprint.quantized || self.activations(footprint, tokens, false) > self.allowance,
        }
    }

    /// The most that any micro-batch of up to `tokens` takes.
    pub fn peak(&self, footprint: &Footprint, tokens: usize) -> usize {
        match (self.applies(footprint, tokens), self.applies(footprint, 1)) {
            // A smaller one is kept whole, and may then take more.
            (true, false) => self.activations(footprint, tokens, true).max(self.allowance),
            (applies, _) => self.activations(footprint, tokens, applies),
        }
    }

    fn activations(&self, footprint: &Footprint, tokens: usize, checkpointing: bool) -> usize {
        if self.on_cpu {
            footprint.cpu_activations(tokens, checkpointing)
        } else {
            footprint.activations(tokens, checkpointing)
        }
    }
}
