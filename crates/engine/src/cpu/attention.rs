//! Attention over the paged cache.
//!
//! Neighbouring tokens that hold the same block go through it together, so a group's prompt is read once a pass
//! rather than once an episode. Each token still sums over its own positions in order, from the first that it sees.

use std::{borrow::Cow, cell::Cell, collections::BTreeMap, ops::Range};

use half::f16;
use troupe_kernels::{self as kernels, Isa, Pool, Strided, Sum, block_gemm};
use troupe_model::{Table, Tables};

use super::{
    Token,
    kv_cache::{Head, KvCache, value_stride},
    rows::Rows,
};
use crate::{BLOCK_TOKENS, BlockCopy, BlockId, visible};

/// The most tokens that one task takes, which bounds its scores.
const TOKENS_PER_TASK: usize = 16;

pub(super) struct Attention<'a> {
    pub isa: Isa,
    pub pool: &'a Pool,
    pub layer: usize,
    pub shape: &'a troupe_model::Attention,
    pub tables: &'a Tables<Vec<f32>>,
    pub epsilon: f32,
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

/// What a pass puts in each layer's cache.
pub(super) struct Writes<'a> {
    /// Rising blocks, each with the rows of its tokens.
    blocks: Vec<(BlockId, Vec<usize>)>,
    copies: &'a [BlockCopy],
}

impl<'a> Writes<'a> {
    pub fn new(tokens: &[Token], copies: &'a [BlockCopy]) -> Self {
        let mut blocks = BTreeMap::<_, Vec<_>>::new();
        for (row, token) in tokens.iter().enumerate() {
            blocks.entry(token.blocks[token.position / BLOCK_TOKENS]).or_default().push(row);
        }
        Self { blocks: blocks.into_iter().collect(), copies }
    }
}

impl Attention<'_> {
    /// Writes the pass's keys and values to the cache, then makes its copies.
    pub fn store(&self, cache: &mut KvCache, [key, value]: [&Rows; 2], Writes { blocks, copies }: &Writes) {
        let (head_dim, mut places) = (self.shape.head_dim, Vec::with_capacity(self.shape.kv_heads * blocks.len()));
        // A model may have two heads or one, so its blocks are shared out too.
        for (index, head) in cache.heads_mut(self.layer).enumerate() {
            let own = head.blocks_mut(blocks.iter().map(|(id, _)| *id));
            places.extend(
                own.zip(blocks).map(|(block, (_, rows))| (index * head_dim..(index + 1) * head_dim, block, rows)),
            );
        }
        let size = places.len().div_ceil(2 * self.pool.threads());
        self.pool.for_each(places.chunks_mut(size), |places| {
            let mut rotated = vec![0.0; head_dim];
            for (columns, block, rows) in places {
                for &row in *rows {
                    self.rotate(Table::Key, &key.row(row)[columns.clone()], row, &mut rotated);
                    let value = self.normed(Table::Value, &value.row(row)[columns.clone()]);
                    block.store(self.tokens[row].position % BLOCK_TOKENS, &rotated, &value);
                }
            }
        });
        if !copies.is_empty() {
            self.pool.for_each(cache.heads_mut(self.layer), |mut head| copies.iter().for_each(|&copy| head.copy(copy)));
        }
    }

    /// Attends for every token, into `out`, by key-value head and then by token.
    pub fn attend(&self, cache: &KvCache, query: &Rows, out: &mut Vec<f32>) {
        let (count, width, kv_heads) = (self.tokens.len(), self.group_width(), self.shape.kv_heads);
        out.resize(kv_heads * count * width, 0.0);
        let size = (count * kv_heads).div_ceil(3 * self.pool.threads()).min(TOKENS_PER_TASK);
        let tasks = out.chunks_mut(count * width).enumerate().flat_map(|(head, out)| {
            out.chunks_mut(size * width).enumerate().map(move |(index, out)| (head, index * size, out))
        });
        self.pool.for_each(tasks, |(head, first, out)| {
            let queries = self.rotated_queries(query, head, first..first + out.len() / width);
            self.attend_one_head(
                &cache.head(self.layer, head),
                &self.tokens[first..][..out.len() / width],
                &queries,
                out,
            );
        });
    }

    /// Multiplies one token's heads by their gates, if they have any. `query` is its whole projection.
    pub fn open(&self, query: &[f32], heads: &mut [f32]) {
        let head_dim = self.shape.head_dim;
        for (head, both) in heads.chunks_mut(head_dim).zip(query.chunks(2 * head_dim)).filter(|_| self.shape.gated) {
            kernels::open(self.isa, &both[head_dim..], head);
        }
    }

    /// Query heads for each key-value head.
    fn group(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    fn group_width(&self) -> usize {
        self.group() * self.shape.head_dim
    }

    /// It does nothing if the model has no such norm.
    fn normed<'h>(&self, norm: Table, head: &'h [f32]) -> Cow<'h, [f32]> {
        let Some(weight) = self.tables.get(norm) else { return head.into() };
        let mut normed = vec![0.0; weight.len()];
        kernels::rms_norm(self.isa, head, weight, self.epsilon, &mut normed);
        normed.into()
    }

    /// Writes one head of the token at `row`, normalized and rotated.
    fn rotate(&self, norm: Table, head: &[f32], row: usize, out: &mut [f32]) {
        kernels::rotate(self.isa, &self.normed(norm, head), self.rotations.row(row), out);
    }

    fn rotated_queries(&self, query: &Rows, kv_head: usize, tokens: Range<usize>) -> Vec<f32> {
        let (width, head_dim) = (self.group_width(), self.shape.head_dim);
        let (mut rotated, stride) = (vec![0.0; tokens.len() * width], (1 + usize::from(self.shape.gated)) * head_dim);
        for (row, out) in tokens.zip(rotated.chunks_mut(width)) {
            let heads = query.row(row).chunks(stride).skip(kv_head * self.group());
            for (head, out) in heads.zip(out.chunks_mut(head_dim)) {
                self.rotate(Table::Query, &head[..head_dim], row, out);
            }
        }
        rotated
    }

    fn attend_one_head(&self, head: &Head<&[f16]>, tokens: &[Token], queries: &[f32], out: &mut [f32]) {
        let (isa, group, head_dim) = (self.isa, self.group(), self.shape.head_dim);
        let depth = tokens.iter().map(|token| token.position / BLOCK_TOKENS + 1).max().unwrap_or(0);
        let (visits, stride, padded) =
            (visits(tokens, depth, group, self.shape.window), depth * BLOCK_TOKENS, value_stride(head_dim));

        // Every score that is read is written first, so a thread's buffer is never cleared.
        thread_local!(static SCORES: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });
        let (mut buffer, length) = (SCORES.take(), tokens.len() * group * stride);
        buffer.resize(buffer.len().max(length), 0.0);
        let (scores, next_block) = (&mut buffer[..length], |index: usize| visits.get(index + 1).map(|next| next.block));
        for (index, Visit { rows, block, positions }) in visits.iter().enumerate() {
            let next = next_block(index).map_or(head.values(visits[0].block), |next| head.keys(next));
            block_gemm(
                isa,
                [rows.len(), head_dim, BLOCK_TOKENS],
                Strided(&queries[rows.start * head_dim..], head_dim),
                (Strided(head.keys(*block), BLOCK_TOKENS), next),
                (Strided(&mut scores[rows.start * stride + positions.start..], stride), Sum::Overwrite),
            );
        }

        let scale = self.shape.scale;
        let softmax = |(row, scores): (usize, &mut [f32])| {
            let positions = visible(tokens[row / group].position, self.shape.window);
            scores[..positions.start].fill(0.0);
            scores[positions.end..].fill(0.0);
            let seen = &mut scores[positions];
            kernels::exp_sum(isa, seen, kernels::max(isa, seen), scale)
        };
        let totals: Vec<f32> = scores.chunks_mut(stride).enumerate().map(softmax).collect();

        let mut mixed = vec![0.0; totals.len() * padded];
        for (index, Visit { rows, block, positions }) in visits.iter().enumerate() {
            block_gemm(
                isa,
                [rows.len(), positions.len(), padded],
                Strided(&scores[rows.start * stride + positions.start..], stride),
                (Strided(head.values(*block), padded), head.values(next_block(index).unwrap_or(*block))),
                (Strided(&mut mixed[rows.start * padded..], padded), Sum::Add),
            );
        }
        SCORES.set(buffer);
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
