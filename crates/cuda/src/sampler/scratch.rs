//! The sampler's memory. It is all taken at the start, because a graph keeps the addresses that it was recorded with.

use troupe_engine::{BLOCK_TOKENS, MAX_KEPT};
use troupe_model::{Architecture, LoraLayout, Stack};

use super::{CudaBackend, CudaOptions, MAX_SEQUENCES, PASS_TOKENS, draws::ANSWER_WORDS, tasks::MAX_PARTS};
use crate::{Address, Gpu, Packing, Result, device::Buffer, padded_head};

/// What a pass and a draw send at first. Either grows if it must.
const INPUT_BYTES: usize = 1 << 20;

/// Rows are by token, in 16 bits unless they say otherwise.
pub(super) struct Scratch {
    /// Float32.
    pub residual: Address,
    pub normed: Address,
    /// A stack's output, and the adapter's term for it.
    pub projected: [Address; 2],
    /// What an outlet takes.
    pub inner: Address,
    /// Between the adapter's two products.
    pub low_rank: Address,
    pub queries: Address,
    /// Parts of attention, in float32.
    pub partial: Address,
    /// In layers that see every position, and in those that slide, like the next.
    pub frequencies: [Address; 2],
    pub angles: [Address; 2],
    /// Float32.
    pub logits: Address,
    pub answers: Address,
    /// An adapter as it arrives, and [`Packing::pieces`].
    pub flat_adapter: Address,
    pub pieces: Address,
    pub plan: Buffer,
    pub choices: Buffer,
    pub blocks: usize,
    /// By layer, keys and then values.
    cache: Buffer,
    layers: usize,
    _memory: Vec<Buffer>,
}

impl Scratch {
    pub fn new(
        gpu: &Gpu,
        architecture: &Architecture,
        adapter: (&LoraLayout, &Packing),
        options: CudaOptions,
    ) -> Result<Self> {
        let memory = sizes(architecture, adapter, options.sequences).map(|bytes| gpu.allocate(bytes));
        let memory = memory.into_iter().collect::<Result<Vec<_>>>()?;
        #[rustfmt::skip]
        let [
            residual, normed, projected, term, inner, low_rank, queries, partial,
            frequencies, sliding_frequencies, angles, sliding_angles, logits, answers, flat_adapter, pieces,
        ] = std::array::from_fn(|index| memory[index].address);
        let block_bytes = BLOCK_TOKENS * CudaBackend::kv_bytes_per_token(architecture);
        // A slot is a 32-bit number.
        let blocks = (options.kv_cache_bytes / block_bytes).min(i32::MAX as usize / BLOCK_TOKENS);
        Ok(Self {
            residual,
            normed,
            projected: [projected, term],
            inner,
            low_rank,
            queries,
            partial,
            frequencies: [frequencies, sliding_frequencies],
            angles: [angles, sliding_angles],
            logits,
            answers,
            flat_adapter,
            pieces,
            plan: gpu.allocate(INPUT_BYTES)?,
            choices: gpu.allocate(INPUT_BYTES + options.sequences * architecture.vocab / 8)?,
            blocks,
            cache: gpu.allocate(blocks * block_bytes)?,
            layers: architecture.layers,
            _memory: memory,
        })
    }

    /// All but the KV cache and the inputs.
    pub fn bytes(architecture: &Architecture, adapter: (&LoraLayout, &Packing), sequences: usize) -> usize {
        sizes(architecture, adapter, sequences).iter().sum()
    }

    /// A layer's keys and values.
    pub fn cache(&self, layer: usize) -> [Address; 2] {
        [0, 1].map(|side| self.cache.address + (self.cache.bytes / (2 * self.layers) * (2 * layer + side)) as u64)
    }
}

/// The bytes of each address in [`Scratch`], in its order.
fn sizes(architecture: &Architecture, (layout, packing): (&LoraLayout, &Packing), sequences: usize) -> [usize; 16] {
    let Architecture { vocab, hidden, heads, head_dim, .. } = *architecture;
    let widest =
        |side: usize| Stack::ALL.iter().map(|&stack| architecture.stacked_shape(stack)[side]).max().unwrap_or(0);
    let (rows, head) = (|width: usize| 2 * PASS_TOKENS * width, padded_head(architecture));
    [
        2 * rows(hidden),
        rows(hidden),
        rows(widest(0)),
        rows(widest(0)),
        rows(widest(1)),
        rows(packing.widest()),
        rows(heads * head),
        4 * MAX_PARTS * heads * (head + 2),
        2 * head_dim,
        2 * head_dim,
        2 * rows(head_dim),
        2 * rows(head_dim),
        4 * sequences * vocab.next_multiple_of(8),
        4 * MAX_SEQUENCES * (ANSWER_WORDS + MAX_KEPT),
        2 * layout.parameters,
        size_of_val(&packing.pieces[..]),
    ]
}
