//! Attention over the paged cache.
//!
//! Neighbouring tokens that hold the same block go through it together, so a group's prompt is read once a pass
//! rather than once an episode. Each token still sums over its own positions in order, from the first that it sees.

use std::ops::Range;

use half::f16;
use troupe_kernels::{self as kernels, Isa, Pool, Strided, float_gemm};
use troupe_model::{Architecture, Norm};

use super::{
    Token,
    block::Block,
    kv_cache::{Head, KvCache, value_stride},
    linear::Rows,
};
use crate::{BLOCK_TOKENS, BlockCopy, BlockId, visible};

/// The most tokens that one task takes, which bounds its scores.
const TOKENS_PER_TASK: usize = 16;

pub(super) struct Attention<'a> {
    pub isa: Isa,
    pub pool: &'a Pool,
    pub architecture: &'a Architecture,
    pub block: &'a Block,
    /// How many positions a token sees, if not all.
    pub window: Option<usize>,
    pub tokens: &'a [Token<'a>],
    pub rotations: &'a Rows,
}

/// Consecutive tokens of a task that read one block.
struct Visit {
    /// Their query rows.
    rows: Range<usize>,
    block: BlockId,
    /// The block's positions that any of them sees.
    positions: Range<usize>,
}

impl Attention<'_> {
    /// Writes the pass's keys and values to the cache, then makes its copies.
    pub fn store(&self, cache: &mut KvCache, key: &Rows, value: &Rows, copies: &[BlockCopy]) {
        let head_dim = self.architecture.head_dim;
        self.pool.for_each(cache.heads_mut(self.block.index).enumerate(), |(index, mut head)| {
            let (columns, mut rotated) = (index * head_dim..(index + 1) * head_dim, vec![0.0; head_dim]);
            for (row, Token { position, blocks, .. }) in self.tokens.iter().enumerate() {
                self.rotate(Norm::Key, &key.row(row)[columns.clone()], row, &mut rotated);
                head.store(
                    blocks[position / BLOCK_TOKENS],
                    position % BLOCK_TOKENS,
                    &rotated,
                    &value.row(row)[columns.clone()],
                );
            }
            copies.iter().for_each(|&copy| head.copy(copy));
        });
    }

    /// Attends for every token, into `out`, which [`Self::gather`] reads.
    pub fn attend(&self, cache: &KvCache, query: &Rows, out: &mut Vec<f32>) {
        let (count, width, kv_heads) = (self.tokens.len(), self.group_width(), self.architecture.kv_heads);
        out.resize(kv_heads * count * width, 0.0);
        let size = (count * kv_heads).div_ceil(3 * self.pool.threads()).min(TOKENS_PER_TASK);
        let tasks = out.chunks_mut(count * width).enumerate().flat_map(|(head, out)| {
            out.chunks_mut(size * width).enumerate().map(move |(index, out)| (head, index * size, out))
        });
        self.pool.for_each(tasks, |(head, first, out)| {
            let queries = self.rotated_queries(query, head, first..first + out.len() / width);
            self.attend_one_head(
                &cache.head(self.block.index, head),
                &self.tokens[first..][..out.len() / width],
                &queries,
                out,
            );
        });
    }

    /// Writes one token's heads side by side.
    pub fn gather(&self, attended: &[f32], row: usize, out: &mut [f32]) {
        let width = self.group_width();
        for (out, head) in out.chunks_mut(width).zip(attended.chunks(self.tokens.len() * width)) {
            out.copy_from_slice(&head[row * width..][..width]);
        }
    }

    /// Query heads for each key-value head.
    fn group(&self) -> usize {
        self.architecture.heads / self.architecture.kv_heads
    }

    fn group_width(&self) -> usize {
        self.group() * self.architecture.head_dim
    }

    /// Writes one head of the token at `row`, normalized if the model has `norm`, and rotated.
    fn rotate(&self, norm: Norm, head: &[f32], row: usize, out: &mut [f32]) {
        let normed = self.block.norm(norm).map(|weight| {
            let mut normed = vec![0.0; weight.len()];
            kernels::rms_norm(self.isa, head, weight, self.architecture.norm_epsilon, &mut normed);
            normed
        });
        kernels::rotate(self.isa, normed.as_deref().unwrap_or(head), self.rotations.row(row), out);
    }

    fn rotated_queries(&self, query: &Rows, kv_head: usize, tokens: Range<usize>) -> Vec<f32> {
        let (width, head_dim) = (self.group_width(), self.architecture.head_dim);
        let mut rotated = vec![0.0; tokens.len() * width];
        for (row, out) in tokens.zip(rotated.chunks_mut(width)) {
            for (head, out) in query.row(row)[kv_head * width..].chunks(head_dim).zip(out.chunks_mut(head_dim)) {
                self.rotate(Norm::Query, head, row, out);
            }
        }
        rotated
    }

    fn attend_one_head(&self, head: &Head<&[f16]>, tokens: &[Token], queries: &[f32], out: &mut [f32]) {
        let (isa, group, head_dim) = (self.isa, self.group(), self.architecture.head_dim);
        let depth = tokens.iter().map(|token| token.position / BLOCK_TOKENS + 1).max().unwrap_or(0);
        let (visits, stride, padded) =
            (visits(tokens, depth, group, self.window), depth * BLOCK_TOKENS, value_stride(head_dim));

        let mut scores = vec![0.0; tokens.len() * group * stride];
        // Blocks lie anywhere, and each is too short for the processor to see it coming.
        let next_block = |index: usize| visits.get(index + 1).map(|next| next.block);
        for (index, Visit { rows, block, positions }) in visits.iter().enumerate() {
            kernels::prefetch(isa, next_block(index).map_or(head.values(visits[0].block), |next| head.keys(next)));
            let queries = Strided(&queries[rows.start * head_dim..], head_dim);
            let scores = Strided(&mut scores[rows.start * stride + positions.start..], stride);
            float_gemm(
                isa,
                [rows.len(), head_dim, BLOCK_TOKENS],
                queries,
                Strided(head.keys(*block), BLOCK_TOKENS),
                scores,
            );
        }

        let scale = self.architecture.attention_scale();
        let softmax = |(row, scores): (usize, &mut [f32])| {
            let positions = visible(tokens[row / group].position, self.window);
            scores[..positions.start].fill(0.0);
            scores[positions.end..].fill(0.0);
            let seen = &mut scores[positions];
            kernels::exp_sum(isa, seen, kernels::max(isa, seen), scale)
        };
        let totals: Vec<f32> = scores.chunks_mut(stride).enumerate().map(softmax).collect();

        let mut mixed = vec![0.0; totals.len() * padded];
        for (index, Visit { rows, block, positions }) in visits.iter().enumerate() {
            kernels::prefetch(isa, next_block(index).map_or(&[], |next| head.values(next)));
            let weights = Strided(&scores[rows.start * stride + positions.start..], stride);
            let mixed = Strided(&mut mixed[rows.start * padded..], padded);
            float_gemm(
                isa,
                [rows.len(), positions.len(), padded],
                weights,
                Strided(head.values(*block), padded),
                mixed,
            );
        }
        for ((out, mixed), total) in out.chunks_mut(head_dim).zip(mixed.chunks(padded)).zip(totals) {
            let inverse = total.recip();
            out.iter_mut().zip(mixed).for_each(|(out, mixed)| *out = mixed * inverse);
        }
    }
}

/// Every block that `tokens` read, in order of position, with the tokens that share it.
fn visits(tokens: &[Token], depth: usize, group: usize, window: Option<usize>) -> Vec<Visit> {
    let mut visits = Vec::new();
    for index in 0..depth {
        let start = index * BLOCK_TOKENS;
        let reads = |seen: Range<usize>| seen.start < start + BLOCK_TOKENS && seen.end > start;
        let block = |token: &Token| reads(visible(token.position, window)).then(|| token.blocks[index]);
        let mut first = 0;
        for run in tokens.chunk_by(|a, b| block(a) == block(b)) {
            if let Some((block, last)) = block(&run[0]).zip(run.iter().map(|token| token.position).max()) {
                let positions = start..(last + 1).min(start + BLOCK_TOKENS);
                visits.push(Visit { rows: first * group..(first + run.len()) * group, block, positions });
            }
            first += run.len();
        }
    }
    visits
}
