//! The bytes that each part of training and sampling takes, counted from the tensors that the code holds.

use troupe_model::{Architecture, Precision, Projection, Stack, nf4};

use crate::{
    attention::MAX_SEGMENT,
    cpu,
    head::{CHUNK_IDS, CHUNK_KEPT, CHUNK_ROWS},
    pass::FEED_FORWARD_ROWS,
    sampler::{GATHERED_POSITIONS, GPU_PASS_TOKENS, HEAD_ROWS},
    tuned::head_rows,
};

const FLOAT: usize = size_of::<f32>();

/// The keys and values of one token, in every layer.
pub fn kv_bytes_per_token(architecture: &Architecture, precision: Precision) -> usize {
    architecture.layers * 2 * architecture.kv_heads * architecture.head_dim * precision.size()
}

/// A model as it is held on a device.
#[derive(Clone, Copy, Debug)]
pub struct Footprint<'a> {
    /// Its shape.
    pub architecture: &'a Architecture,
    /// Of the products with its weights.
    pub precision: Precision,
    /// Whether its blocks stay in NF4.
    pub quantized: bool,
    /// The adapter's parameters.
    pub adapter: usize,
    /// Whether the adapter has dropout, which keeps a second copy of its inputs.
    pub dropout: bool,
    /// The most tokens in a micro-batch that branches under autograd. A larger one is a single sequence.
    pub budget: usize,
    /// Whether the pass runs on Troupe's CUDA kernels.
    pub tuned: bool,
}

impl Footprint<'_> {
    /// The frozen weights.
    pub fn weights(&self) -> usize {
        let Architecture { layers, vocab, hidden, tied, .. } = *self.architecture;
        let (blocks, tables) = (layers * self.architecture.block_weights(), vocab * hidden * if tied { 1 } else { 2 });
        if self.quantized {
            blocks / 2 + FLOAT * blocks / nf4::BLOCK + 2 * tables
        } else {
            (blocks + tables) * self.precision.size()
        }
    }

    /// The adapter, AdamW's two moments, the step's gradient and a micro-batch's.
    pub fn optimizer(&self) -> usize {
        5 * FLOAT * self.adapter
    }

    /// The most that a micro-batch of `tokens` takes, which is when every token is trained.
    pub fn activations(&self, tokens: usize, checkpointing: bool) -> usize {
        if self.tuned {
            return self.tuned_activations(tokens, checkpointing);
        }
        let Architecture { layers, hidden, intermediate, .. } = *self.architecture;
        let (rows, stream) = (tokens.min(FEED_FORWARD_ROWS), FLOAT * tokens * hidden);
        let (gathered, kv) = (self.gathered(tokens), self.kv_width() * self.precision.size());
        let masks = gathered
            * MAX_SEGMENT
            * self.precision.size()
            * (1 + usize::from(self.architecture.variant.window.is_some()));
        let attention = FLOAT * tokens * self.attention_width() + gathered * kv;
        let feed_forward = |rows: usize| FLOAT * rows * (3 * hidden + (4 + usize::from(self.dropout)) * intermediate);
        // While a half is differentiated, the gradients of its widest tensors exist beside them.
        let gradients = (2 * FLOAT * rows * intermediate).max(2 * gathered * kv) + 4 * stream;
        let block = attention + feed_forward(rows) + gradients + self.dense_block();
        let head = 8 * stream + self.head_chunk();
        if checkpointing {
            masks + layers * stream + block.max(head) + self.dequantizing()
        } else {
            masks + layers * (attention + feed_forward(tokens) + self.dense_block()) + gradients.max(head)
        }
    }

    fn tuned_activations(&self, tokens: usize, checkpointing: bool) -> usize {
        /// The rows of keys that a token stands for, since each episode of a group has its own copy of the prompt's.
        const COPIES: usize = 4;
        let Architecture { layers, hidden, intermediate, vocab, ref variant, .. } = *self.architecture;
        let shapes = Stack::ALL.map(|stack| self.architecture.stacked_shape(stack));
        let ([stacked, _], [_, mixed]) = (shapes[0], shapes[1]);
        let sides: usize = Projection::ALL.into_iter().flat_map(|on| self.architecture.shape(on)).sum();
        let ranks = Projection::ALL.len() * self.adapter.div_ceil(layers * sides).next_multiple_of(16);
        let norms = 2 * (1 + usize::from(variant.output_norms)) * hidden;
        let layer = 2 * FLOAT * hidden + 2 * (norms + stacked + mixed + 3 * intermediate + ranks);
        let kept = if checkpointing { layers * FLOAT * hidden + layer } else { layers * layer };
        // Attention's copies with their gradients, or the feed-forward's gradient, or the head's copies of the stream.
        let passing = (2 * (6 + 4 * COPIES) * mixed).max(2 * (1 + usize::from(self.dropout)) * intermediate);
        let head = 6 * head_rows(vocab).min(tokens) * vocab;
        let expanded = usize::from(self.quantized) * 2 * 2 * intermediate * hidden;
        // The packed adapter and its gradient are about twice the flat ones.
        tokens * (kept + passing.max(12 * FLOAT * hidden)) + head.max(expanded) + 2 * (2 + FLOAT) * self.adapter
    }

    /// Whether Troupe's own kernels would take the pass on this machine's CPU.
    pub fn suits_kernels(&self) -> bool {
        self.precision == Precision::F32 && !self.dropout && cpu::kernels().is_some()
    }

    /// [`Self::activations`] on a CPU, where Troupe's own kernels keep less, if they take the pass.
    pub fn cpu_activations(&self, tokens: usize, checkpointing: bool) -> usize {
        if !self.suits_kernels() {
            return self.activations(tokens, checkpointing);
        }
        let Architecture { layers, hidden, intermediate, heads, ref variant, .. } = *self.architecture;
        let ([query, _], kv) = (self.architecture.shape(Projection::Query), self.kv_width());
        let norms = usize::from(variant.head_norms) * (query + kv / 2) + usize::from(variant.output_norms) * 2 * hidden;
        let sides: usize = Projection::ALL.into_iter().flat_map(|on| self.architecture.shape(on)).sum();
        let inners = Projection::ALL.len() * self.adapter.div_ceil(layers * sides);
        let attention = 2 * hidden + 2 * query + kv + norms + heads + inners;
        let kept = if checkpointing { layers * hidden + attention } else { layers * (attention + 2 * intermediate) };
        // The gradients that pass between strips, or else the head's copies of the stream.
        let passing = (4 * hidden + 4 * query).max(8 * hidden);
        FLOAT * tokens * (kept + passing) + self.head_chunk() + self.dense_block() + self.dequantizing()
    }

    /// What sampling `episodes` at once with libtorch takes beside the KV cache, with `versions` of the adapter loaded.
    pub fn sampling(&self, episodes: usize, versions: usize) -> usize {
        let Architecture { vocab, hidden, intermediate, .. } = *self.architecture;
        let pass = FLOAT * GPU_PASS_TOKENS * (4 * hidden + 3 * intermediate);
        let gathered = GATHERED_POSITIONS * self.kv_width() * self.precision.size();
        let logits = FLOAT * (2 * episodes * vocab + HEAD_ROWS as usize * hidden);
        pass + gathered + logits + self.dense_block() + self.dequantizing() + versions * FLOAT * self.adapter
    }

    /// Keys that the segments with a mask gather, in all.
    fn gathered(&self, tokens: usize) -> usize {
        let branching = tokens.min(self.budget);
        let sliding = self
            .architecture
            .variant
            .window
            .as_ref()
            .map_or(0, |window| tokens * window.size.min(tokens).div_ceil(MAX_SEGMENT) + tokens);
        sliding.max(branching * (branching.div_ceil(MAX_SEGMENT) + 1) / 2)
    }

    /// A slice of the vocabulary and its logits, or else the rows that a truncated distribution keeps.
    fn head_chunk(&self) -> usize {
        let hidden = self.architecture.hidden;
        FLOAT * (CHUNK_IDS as usize * (CHUNK_ROWS + hidden)).max(CHUNK_KEPT * hidden)
    }

    fn kv_width(&self) -> usize {
        2 * self.architecture.kv_heads * self.architecture.head_dim
    }

    /// Numbers that attention keeps for each token's gradient.
    fn attention_width(&self) -> usize {
        let (variant, hidden) = (&self.architecture.variant, self.architecture.hidden);
        let [query, _] = self.architecture.shape(Projection::Query);
        let norms = usize::from(variant.head_norms) * 2 * (query + self.kv_width() / 2)
            + usize::from(variant.output_norms) * 4 * hidden;
        3 * hidden + 3 * query + norms + usize::from(self.dropout) * 12 * hidden
    }

    /// One NF4 block while it is dense.
    fn dense_block(&self) -> usize {
        usize::from(self.quantized) * self.architecture.block_weights() * self.precision.size()
    }

    /// The indices and float32 values that dequantizing the largest matrix passes through.
    fn dequantizing(&self) -> usize {
        usize::from(self.quantized) * self.architecture.hidden * self.architecture.intermediate * (FLOAT + 2)
    }
}
