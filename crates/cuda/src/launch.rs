//! The grid and arguments of each kernel that the learner's pass uses. `kernels/` says what each computes.
//!
//! Addresses come in the order of the kernel's own parameters.

use troupe_model::{Activation, Architecture};

use crate::{Address, Attention, Grid, Result, Stream};

/// The threads of a block, in kernels that do not care.
pub(crate) const THREADS: usize = 256;

/// A float32 argument.
pub(crate) fn real(value: f32) -> u64 {
    value.to_bits().into()
}

/// A thread for each of `count` items.
pub(crate) fn flat(count: usize) -> Grid {
    Grid(count.div_ceil(THREADS), 1, THREADS)
}

/// The threads that share a row of `vocab` logits.
pub(crate) fn vocabulary_threads(vocab: usize) -> usize {
    (vocab / 16).next_multiple_of(32).clamp(64, 1024)
}

/// Where each token's key and value go, for attention over a tree.
#[derive(Clone, Copy, Debug)]
pub struct Copies {
    /// Where each token's entries start in `rows`, and then their number.
    pub starts: Address,
    /// Rows of the keys and values.
    pub rows: Address,
    /// How many times each head is written in a row.
    pub repeats: usize,
}

/// A model's kernels, on one stream.
#[derive(Debug)]
pub struct Kernels {
    /// For products, and for waiting.
    pub stream: Stream,
    pub(crate) architecture: Architecture,
}

impl Kernels {
    pub(crate) fn new(stream: Stream, architecture: &Architecture) -> Self {
        Self { stream, architecture: architecture.clone() }
    }

    /// Takes `[residual, table, ids]`.
    pub fn embed(&self, tokens: usize, addresses: [Address; 3]) -> Result<()> {
        self.on_rows("embed", tokens, &addresses, self.architecture.variant.embedding_scale.unwrap_or(1.0))
    }

    /// Takes `[normed, sum, residual, branch, term, branch_weight, weight, rows]`.
    pub fn add_norm(&self, tokens: usize, addresses: [Address; 8]) -> Result<()> {
        self.on_rows("add_norm", tokens, &addresses, self.architecture.norm_epsilon)
    }

    /// Takes `[d_branch, d_residual, branch, weight]`.
    pub fn enter_branch(&self, tokens: usize, addresses: [Address; 4]) -> Result<()> {
        self.on_rows("enter_branch", tokens, &addresses, self.architecture.norm_epsilon)
    }

    /// Takes `[d_residual, d_normed, residual, weight]`.
    pub fn leave_branch(&self, tokens: usize, addresses: [Address; 4]) -> Result<()> {
        self.on_rows("leave_branch", tokens, &addresses, self.architecture.norm_epsilon)
    }

    /// Takes `[out, both, term]`.
    pub fn gate(&self, tokens: usize, addresses: [Address; 3]) -> Result<()> {
        self.on_gates("gate", tokens, &addresses)
    }

    /// Takes `[both, d_out]`.
    pub fn gate_backward(&self, tokens: usize, addresses: [Address; 2]) -> Result<()> {
        self.on_gates("gate_backward", tokens, &addresses)
    }

    /// On `count` numbers.
    pub fn drop_out(&self, count: usize, [out, base, input]: [Address; 3], seed: u64, share: f32) -> Result<()> {
        self.stream.launch("drop_out", flat(count / 8), &[out, base, input, count as u64, seed, real(share)])
    }

    /// Writes `head_dim` floats for each token.
    pub fn angles(&self, tokens: usize, [out, positions, frequencies]: [Address; 3]) -> Result<()> {
        let count = self.architecture.head_dim / 2;
        let grid = Grid(tokens, 1, count.next_multiple_of(32));
        self.stream.launch("angles", grid, &[out, positions, frequencies, count as u64])
    }

    /// Takes `[stacked, angles]`, and writes the queries, keys and values.
    pub fn spread_heads(
        &self,
        tokens: usize,
        source: (&Attention, [Address; 2]),
        copies: Copies,
        heads: [Address; 3],
    ) -> Result<()> {
        let copies = [copies.starts, copies.rows, copies.repeats as u64];
        self.on_heads("spread_heads", tokens, source, &[copies, heads].concat())
    }

    /// Takes the gradients of those three, and writes that of `stacked` to the fourth address.
    pub fn gather_heads(
        &self,
        tokens: usize,
        source: (&Attention, [Address; 2]),
        copies: Copies,
        gradients: [Address; 4],
    ) -> Result<()> {
        let copies = [copies.starts, copies.rows, copies.repeats as u64];
        self.on_heads("gather_heads", tokens, source, &[&copies[..], &gradients].concat())
    }

    /// Writes `count` weights in 16 bits.
    pub fn expand_nf4(&self, count: usize, [out, codes, scales]: [Address; 3]) -> Result<()> {
        self.stream.launch("expand_nf4", flat(count / 8), &[out, codes, scales, count as u64])
    }

    /// Takes `[weights, totals, logits, supports]`. Rows are [`Self::logit_stride`] apart, and `vocab` ids count.
    pub fn weigh_logits(&self, rows: usize, addresses: [Address; 4], vocab: usize, sharpness: f32) -> Result<()> {
        let [weights, totals, logits, supports] = addresses;
        let words = [weights, totals, logits, self.logit_stride() as u64, vocab as u64, supports, real(sharpness)];
        self.stream.launch("weigh_logits", Grid(rows, 1, vocabulary_threads(vocab)), &words)
    }

    /// The distance between rows of logits.
    pub fn logit_stride(&self) -> usize {
        self.architecture.vocab.next_multiple_of(8)
    }

    pub(crate) fn on_heads(
        &self,
        kernel: &str,
        tokens: usize,
        (attention, [stacked, angles]): (&Attention, [Address; 2]),
        rest: &[u64],
    ) -> Result<()> {
        let Architecture { heads, kv_heads, head_dim, norm_epsilon, .. } = self.architecture;
        let addresses = [stacked, attention.bias, attention.query_norm, attention.key_norm, angles];
        let numbers = [heads as u64, kv_heads as u64, head_dim as u64, real(norm_epsilon)];
        let grid = Grid(tokens, (heads + 2 * kv_heads).div_ceil(4), 4 * 32);
        self.stream.launch(kernel, grid, &[&addresses[..], &numbers, rest].concat())
    }

    fn on_rows(&self, kernel: &str, tokens: usize, addresses: &[Address], number: f32) -> Result<()> {
        let width = self.architecture.hidden;
        let grid = Grid(tokens, 1, (width / 8).next_multiple_of(32));
        self.stream.launch(kernel, grid, &[addresses, &[width as u64, real(number)]].concat())
    }

    fn on_gates(&self, kernel: &str, tokens: usize, addresses: &[Address]) -> Result<()> {
        let width = self.architecture.intermediate;
        let [linear, cubic] = match self.architecture.variant.activation {
            Activation::Silu => [1.0, 0.0],
            Activation::GeluTanh => [1.0, 0.044_715].map(|term| term * (8.0 / std::f32::consts::PI).sqrt()),
        };
        let threads = (width / 8).next_multiple_of(32).min(THREADS);
        let grid = Grid(tokens, width.div_ceil(8 * threads), threads);
        self.stream.launch(kernel, grid, &[addresses, &[width as u64, real(linear), real(cubic)]].concat())
    }
}
