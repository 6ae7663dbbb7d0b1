//! Gated DeltaNet, a token at a time, so that its bits do not depend on where a sequence's spans were cut.
//!
//! A task has one span and one key head, with that head's value heads. Its part of the state, a *cell*, stays in the
//! processor's cache for the whole span.

use std::{collections::HashMap, ops::Range};

use troupe_kernels::{self as kernels, Isa, LANES, Pool};
use troupe_model::{Architecture, Delta, Table, Tables};

use super::{kv_cache::reserve, rows::Rows};
use crate::{EngineError, Recurrence};

/// A span's rows in the pass, and its state.
pub(super) type Run = (Range<usize>, Recurrence);

/// The lengths of a cell's two parts: a matrix for each value head, and the convolution's history.
fn cell(shape: &Delta) -> [usize; 2] {
    let matrices = shape.value_heads / shape.key_heads * shape.key_dim * shape.value_dim.next_multiple_of(LANES);
    [matrices, shape.history() / shape.key_heads]
}

fn cell_len(shape: &Delta) -> usize {
    cell(shape).iter().sum::<usize>().next_multiple_of(LANES)
}

/// The numbers in a state, in the layers before `end`.
pub(super) fn state_before(architecture: &Architecture, end: usize) -> usize {
    (0..end).filter_map(|layer| architecture.mixer(layer).delta()).map(|it| it.key_heads * cell_len(it)).sum()
}

/// Every recurrent state, each by layer and then by cell.
pub(super) struct StateCache {
    storage: Vec<f32>,
    start: usize,
    length: usize,
    pub count: usize,
}

impl StateCache {
    pub fn new(architecture: &Architecture, count: usize) -> Result<Self, EngineError> {
        let length = state_before(architecture, architecture.layers.len());
        reserve(count * length).map(|(storage, start)| Self { storage, start, length, count })
    }
}

pub(super) struct Recurrent<'a> {
    pub isa: Isa,
    pub pool: &'a Pool,
    pub shape: &'a Delta,
    /// With its taps [by cell](taps_by_cell).
    pub tables: &'a Tables<Vec<f32>>,
    pub epsilon: f32,
    /// Of its layer within a state.
    pub offset: usize,
}

impl Recurrent<'_> {
    /// Mixes every token into `out`, by key head and then by token. `parts` are the stack's projections.
    pub fn mix(&self, cache: &mut StateCache, runs: &[Run], parts: &[Rows], out: &mut Vec<f32>) {
        let (&Delta { key_heads, value_heads, value_dim, .. }, length) = (self.shape, cell_len(self.shape));
        let (tokens, width) = (runs.last().map_or(0, |(rows, _)| rows.end), value_heads / key_heads * value_dim);
        out.resize(key_heads * tokens * width, 0.0);
        let states = cache.storage[cache.start..].chunks_mut(cache.length).take(cache.count);
        let mut read: HashMap<_, _> =
            states.map(|it| &mut it[self.offset..][..key_heads * length]).enumerate().collect();
        let written = Vec::from_iter(runs.iter().map(|(_, state)| read.remove(&state.to).expect("one span writes it")));

        let (mut outs, mut tasks) = (Vec::from_iter(out.chunks_mut(tokens * width)), Vec::new());
        for (run, state) in runs.iter().zip(written) {
            for (head, (cell, out)) in state.chunks_mut(length).zip(&mut outs).enumerate() {
                tasks.push((run, head, cell, out.split_off_mut(..run.0.len() * width).unwrap_or_default()));
            }
        }
        self.pool.for_each(tasks, |((rows, state), head, cell, out)| {
            match state.from {
                None => cell.fill(0.0),
                Some(from) if from != state.to => cell.copy_from_slice(&read[&from][head * length..][..length]),
                Some(_) => {}
            }
            self.run(head, cell, parts, rows.clone().zip(out.chunks_mut(width)));
        });
    }

    fn run<'o>(
        &self,
        head: usize,
        state: &mut [f32],
        parts: &[Rows],
        rows: impl Iterator<Item = (usize, &'o mut [f32])>,
    ) {
        let (Self { isa, tables, .. }, &Delta { key_heads, value_heads, key_dim, value_dim, taps }) =
            (self, self.shape);
        let ([heads, gates, rates, decays], [of_matrices, of_history]) =
            ([0, 1, 2, 3].map(|it| &parts[it]), cell(self.shape));
        let (matrices, history) = state[..of_matrices + of_history].split_at_mut(of_matrices);
        let (group, channels) = (value_heads / key_heads, self.shape.channels() / key_heads);
        let taps = &tables[Table::Taps][head * taps * channels..][..taps * channels];
        // A unit length is a root mean square of this, and a query is then divided by its root again.
        let lengths = [key_dim as f32, (key_dim as f32).sqrt()].map(|divisor| vec![divisor.recip(); key_dim]);
        let [mut input, mut mixed, mut probes, mut normed, mut scratch] =
            [channels, channels, 2 * key_dim, value_dim, 2 * value_dim.next_multiple_of(LANES)].map(|it| vec![0.0; it]);
        for (row, out) in rows {
            input.clear();
            columns(self.shape, head).into_iter().for_each(|own| input.extend_from_slice(&heads.row(row)[own]));
            kernels::convolve(*isa, taps, history, &input, &mut mixed);
            for ((probe, raw), length) in probes.chunks_mut(key_dim).zip(mixed.chunks(key_dim)).zip(&lengths) {
                kernels::rms_norm(*isa, raw, length, Delta::EPSILON / key_dim as f32, probe);
            }
            let values = mixed[2 * key_dim..].chunks(value_dim).zip(out.chunks_mut(value_dim));
            for ((own, matrix), (value, out)) in
                (head * group..).zip(matrices.chunks_mut(of_matrices / group)).zip(values)
            {
                let pace = decays.row(row)[own] + tables[Table::DecayBias][own];
                let softplus = pace.max(0.0) + (-pace.abs()).exp().ln_1p();
                // Any less is as good as 0, and would make slow subnormal numbers.
                let decay = (-tables[Table::DecayLog][own].exp() * softplus).max(-40.0).exp();
                let rate = (1.0 + (-rates.row(row)[own]).exp()).recip();
                let read = kernels::delta_rule(*isa, matrix, (&probes, value), [decay, rate], &mut scratch);
                kernels::rms_norm(*isa, read, &tables[Table::DeltaOutput], self.epsilon, &mut normed);
                kernels::gate(*isa, troupe_model::Activation::Silu, &gates.row(row)[own * value_dim..], &normed, out);
            }
        }
    }
}

/// The channels of a cell: its query, its key and its values.
fn columns(shape: &Delta, head: usize) -> [Range<usize>; 3] {
    let (keys, values) = (shape.key_heads * shape.key_dim, shape.value_heads / shape.key_heads * shape.value_dim);
    [(0, shape.key_dim), (keys, shape.key_dim), (2 * keys, values)]
        .map(|(first, width)| first + head * width..first + (head + 1) * width)
}

/// The convolution's weights by cell, position and channel.
pub(super) fn taps_by_cell(shape: &Delta, stored: &[f32]) -> Vec<f32> {
    let places = (0..shape.key_heads).flat_map(|head| (0..shape.taps).map(move |tap| (head, tap)));
    let row = |(head, tap)| columns(shape, head).into_iter().flatten().map(move |it| stored[it * shape.taps + tap]);
    places.flat_map(row).collect()
}
