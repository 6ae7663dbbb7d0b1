//! Attention over a prefix tree, a strip of queries against a strip of keys at a time.
//!
//! Scores are never kept: the gradient finds them again. Strips that hold no ancestor of a query are never visited.

use std::{mem::take, ops::Range};

use troupe_engine::visible;
use troupe_kernels::{Softmax, SoftmaxGradient, Strip, Sum, View, strip_gemm};

use super::{layer::Tape, partition::Partition};
use crate::PrefixTree;

/// Consecutive nodes of one strip, which some queries see.
struct Keys {
    strip: usize,
    nodes: Range<usize>,
    /// `None` if every query sees them all.
    mask: Option<Vec<u64>>,
}

/// What a strip's queries see in the layers of one kind.
pub(super) struct Sight {
    /// Rows of cosines, then of sines.
    rotation: Strip,
    keys: Vec<Keys>,
}

impl Sight {
    pub fn new(
        tree: &PrefixTree,
        strips: &[Range<usize>],
        queries: &Range<usize>,
        shape: &troupe_model::Attention,
    ) -> Self {
        let (nodes, frequencies, window) = (&tree.nodes[queries.clone()], &shape.rope.frequencies, shape.window);
        let angles = || frequencies.iter().flat_map(|pace| nodes.iter().map(move |node| node.position as f32 * pace));
        let rotation: Vec<_> =
            angles().map(f32::cos).chain(angles().map(f32::sin)).map(|it| it * shape.rope.gain).collect();

        // A node is seen by itself and its descendants, which follow it up to its end.
        let seers = |key: usize| {
            let descendants = key.max(queries.start)..tree.nodes[key].end.min(queries.end);
            let near = |&query: &usize| visible(tree.nodes[query].position, window).start <= tree.nodes[key].position;
            descendants.filter(near).fold(0, |bits, query| bits | 1u64 << (query - queries.start))
        };
        let strip_of = |key: usize| strips.partition_point(|strip| strip.end <= key);
        let seen = tree.keys(queries.clone()).into_iter().map(|key| (key, strip_of(key), seers(key)));
        let seen: Vec<_> = seen.filter(|&(_, _, seers)| seers != 0).collect();
        let keys = seen.chunk_by(|a, b| (a.0 + 1, a.1) == (b.0, b.1)).map(|run| {
            let ((first, strip, _), mask) = (run[0], run.iter().map(|&(_, _, seers)| seers));
            let hides = mask.clone().any(|seers| seers.count_ones() as usize != queries.len());
            Keys { strip, nodes: first..first + run.len(), mask: hides.then(|| mask.collect()) }
        });
        Self { rotation: Strip::of(View::new(&rotation, queries.len())), keys: keys.collect() }
    }
}

/// What one query head adds to the gradients.
pub(super) struct HeadGradients {
    /// By strip.
    queries: Vec<Strip>,
    /// These two have a row for each node.
    keys: Strip,
    values: Strip,
}

pub(super) struct Attention<'a> {
    pub shape: &'a troupe_model::Attention,
    pub partition: &'a Partition,
    pub sights: &'a [Sight],
}

impl Attention<'_> {
    pub fn rotation(&self, strip: usize) -> &Strip {
        &self.sights[strip].rotation
    }

    /// Mixes the values for every tape's queries.
    pub fn forward(&self, tapes: &mut [Tape]) {
        // From the last, which tend to see the most.
        let mixed = self.partition.pool.map((0..tapes.len()).rev(), |strip| self.mix(tapes, strip));
        for (tape, mixed) in tapes.iter_mut().rev().zip(mixed) {
            (tape.mixed, tape.log_totals) = mixed;
        }
    }

    fn mix(&self, tapes: &[Tape], strip: usize) -> (Strip, Strip) {
        let (isa, queries) = (self.partition.isa, &tapes[strip].heads[0]);
        let (mut mixed, mut log_totals) = (queries.blank(queries.height()), queries.blank(self.shape.heads));
        let heads = mixed.chunks_mut(self.shape.head_dim * queries.width()).zip(log_totals.chunks_mut(queries.width()));
        self.partition.spread(heads.enumerate(), |(head, (mixed, log_totals))| {
            let mut softmax = Softmax::new(queries.width(), self.shape.scale);
            for run in &self.sights[strip].keys {
                let ([keys, values], mut scores) = (self.read(tapes, head, run), queries.room(run.nodes.len()));
                strip_gemm(isa, keys.t(), queries.rows(self.rows(head)), (&mut scores, Sum::Overwrite));
                softmax.absorb(isa, &mut scores, run.mask.as_deref(), mixed);
                strip_gemm(isa, values, &scores, (mixed, Sum::Add));
            }
            softmax.finish(mixed, log_totals);
        });
        (mixed, log_totals)
    }

    /// From the gradients at every strip's mixed values, those of each query head.
    pub fn backward(&self, tapes: &[Tape], upstream: &[Strip]) -> Vec<HeadGradients> {
        self.partition.pool.map(0..self.shape.heads, |head| self.head_backward(tapes, upstream, head))
    }

    fn head_backward(&self, tapes: &[Tape], upstream: &[Strip], head: usize) -> HeadGradients {
        let (isa, rows, scale) = (self.partition.isa, self.rows(head), self.shape.scale);
        let by_node = || Strip::zeros(self.partition.strips.last().map_or(0, |last| last.end), rows.len());
        let mut sums = HeadGradients { queries: Vec::new(), keys: by_node(), values: by_node() };
        for ((tape, upstream), sight) in tapes.iter().zip(upstream).zip(self.sights) {
            let [queries, mixed, at_mixed] = [&tape.heads[0], &tape.mixed, upstream].map(|it| it.rows(rows.clone()));
            let [queries_t, at_mixed_t] =
                [&tape.heads[0], upstream].map(|it| Strip::of(it.view().rows(rows.clone()).t()));
            let softmax = SoftmaxGradient::new(isa, scale, tape.log_totals.rows(head..head + 1), mixed, at_mixed);
            // Each run has its own rows of the keys' and values' gradients, and its own term of the queries'.
            let [at_keys, at_values] = [&mut sums.keys, &mut sums.values].map(|sums| rows_of_runs(sums, &sight.keys));
            let runs = sight.keys.iter().zip(at_keys.zip(at_values));
            let terms = self.partition.spread(runs, |(run, (at_keys, at_values))| {
                let [keys, values] = self.read(tapes, head, run);
                let [mut scores, mut at_scores] = [(); 2].map(|()| upstream.room(run.nodes.len()));
                strip_gemm(isa, keys.t(), queries, (&mut scores, Sum::Overwrite));
                strip_gemm(isa, values.t(), at_mixed, (&mut at_scores, Sum::Overwrite));
                softmax.apply(isa, &mut scores, run.mask.as_deref(), &mut at_scores);
                let mut term = upstream.room(rows.len());
                strip_gemm(isa, keys, &at_scores, (&mut term, Sum::Overwrite));
                strip_gemm(isa, at_scores.view(), &queries_t, (at_keys, Sum::Add));
                strip_gemm(isa, scores.view(), &at_mixed_t, (at_values, Sum::Add));
                term
            });
            // Every query sees itself, so there is a term.
            sums.queries.extend(terms.into_iter().reduce(|mut sum, term| {
                sum += &term;
                sum
            }));
        }
        sums
    }

    /// The gradients at one strip's queries, keys and values.
    pub fn gather(&self, heads: &[HeadGradients], strip: usize) -> [Strip; 3] {
        let (&troupe_model::Attention { kv_heads, head_dim, .. }, nodes) = (self.shape, &self.partition.strips[strip]);
        let [mut queries, mut keys, mut values] =
            [heads.len(), kv_heads, kv_heads].map(|count| Strip::zeros(count * head_dim, nodes.len()));
        for (head, sums) in heads.iter().enumerate() {
            queries.add(head * head_dim, sums.queries[strip].view());
            keys.add(self.shared_rows(head).start, sums.keys.view().rows(nodes.clone()).t());
            values.add(self.shared_rows(head).start, sums.values.view().rows(nodes.clone()).t());
        }
        [queries, keys, values]
    }

    /// The keys and values that a query `head` reads, a column for each node.
    fn read<'t>(&self, tapes: &'t [Tape], head: usize, run: &Keys) -> [View<'t>; 2] {
        let (heads, first) = (&tapes[run.strip].heads, self.partition.strips[run.strip].start);
        let columns = run.nodes.start - first..run.nodes.end - first;
        [&heads[1], &heads[2]].map(|heads| heads.view().rows(self.shared_rows(head)).columns(columns.clone()))
    }

    fn rows(&self, head: usize) -> Range<usize> {
        head * self.shape.head_dim..(head + 1) * self.shape.head_dim
    }

    /// The rows of the key-value head that serves a query `head`.
    fn shared_rows(&self, head: usize) -> Range<usize> {
        self.rows(head / (self.shape.heads / self.shape.kv_heads))
    }
}

/// Each run's own rows of `sums`, which has one for each node.
fn rows_of_runs<'a>(sums: &'a mut Strip, runs: &'a [Keys]) -> impl Iterator<Item = &'a mut [f32]> {
    let (width, mut rest, mut passed) = (sums.width(), &mut sums[..], 0);
    runs.iter().map(move |Keys { nodes, .. }| {
        let (rows, after) = take(&mut rest)[(nodes.start - passed) * width..].split_at_mut(nodes.len() * width);
        (rest, passed) = (after, nodes.end);
        rows
    })
}
