//! Gated DeltaNet over a forest of tokens, for the learner. A task has one key head, which stays in its cache.

use std::{iter::successors, ops::Range, sync::Mutex};

use troupe_model::{Delta, Table, Tables};

use super::{
    grid::{Grid, add, dot},
    scan::{Forest, Heads, Scan},
};
use crate::{Isa, Pool, simd::Portable, vector::exp};

/// One layer's mixer, and what it takes.
#[allow(missing_docs)]
pub struct DeltaNet<'a> {
    pub isa: Isa,
    pub pool: &'a Pool,
    pub shape: &'a Delta,
    pub tables: &'a Tables<&'a [f32]>,
    /// Of the norm on what is read.
    pub epsilon: f32,
    pub forest: Forest<'a>,
    /// The stack's projections, by token: the convolution's channels, the gates, the rates and the decays.
    pub parts: [&'a [f32]; 4],
}

/// A query, key or value on its way to the rule.
struct Convolved {
    channels: Range<usize>,
    /// By position, from the token's own backwards.
    taps: Grid,
    sums: Grid,
    /// Their SiLU.
    values: Grid,
}

impl DeltaNet<'_> {
    /// Writes a row for each token.
    pub fn forward(&self, out: &mut [f32]) {
        let (out, width) = (Mutex::new([out]), self.shape.value_dim);
        self.pool.for_each(0..self.shape.key_heads, |key_head| {
            let probes = self.probes(key_head);
            for head in self.value_heads(key_head) {
                let (_, Scan { read, .. }) = self.scan(&probes, head);
                let mixed = Grid::by_rows(read.height, width, |token, row| {
                    let (inverse, gates) = (self.inverse(&read[token]), self.gates(token, head));
                    let factors = read[token].iter().zip(self.tables[Table::DeltaOutput]).zip(gates);
                    row.iter_mut()
                        .zip(factors)
                        .for_each(|(out, ((read, weight), &gate))| *out = inverse * read * weight * silu(gate));
                });
                put(&out, 0, head * width, &mixed);
            }
        });
    }

    /// Writes the gradients at the parts, from `upstream` at those rows.
    pub fn backward(&self, upstream: &[f32], gradients: [&mut [f32]; 4]) {
        let (gradients, tokens, width) = (Mutex::new(gradients), self.forest.parents.len(), self.shape.value_dim);
        self.pool.for_each(0..self.shape.key_heads, |key_head| {
            let probes = self.probes(key_head);
            let mut at_probes = [0; 2].map(|_| Grid::zeros(tokens, self.shape.key_dim));
            for head in self.value_heads(key_head) {
                let (value, scan) = self.scan(&probes, head);
                let mut at_gates = Grid::zeros(tokens, width);
                let at_read = Grid::by_rows(tokens, width, |token, row| {
                    let (read, gates) = (&scan.read[token], self.gates(token, head));
                    let (inverse, weights) = (self.inverse(read), &self.tables[Table::DeltaOutput][..width]);
                    let upstream = &upstream[(token * self.shape.value_heads + head) * width..][..width];
                    for (at, (at_gate, out)) in at_gates[token].iter_mut().zip(&mut *row).enumerate() {
                        let weighted = inverse * upstream[at] * weights[at];
                        (*at_gate, *out) = (weighted * read[at] * silu_slope(gates[at]), weighted * silu(gates[at]));
                    }
                    add(row, -dot(row, read) * inverse * inverse / width as f32, read);
                });
                let at = scan.backward(&at_read);
                for (total, term) in at_probes.iter_mut().zip([&at.query, &at.key]) {
                    (0..tokens).for_each(|token| add(&mut total[token], 1.0, &term[token]));
                }
                let column = |each: &dyn Fn(usize) -> f32| Grid::by_rows(tokens, 1, |token, row| row[0] = each(token));
                let (rates, steepness) = (&scan.heads.rates, self.tables[Table::DecayLog][head].exp());
                put(&gradients, 0, value.channels.start, &self.convolve_backward(&value, at.value));
                put(&gradients, 1, head * width, &at_gates);
                put(&gradients, 2, head, &column(&|it| at.rates[it] * rates[it] * (1.0 - rates[it])));
                put(&gradients, 3, head, &column(&|it| -at.decays[it] * steepness * sigmoid(self.pace(it, head))));
            }
            for ((probe, mut at), length) in probes.iter().zip(at_probes).zip(self.lengths()) {
                let inverses = inverse_lengths(&probe.values, 1.0);
                for (token, inverse) in inverses.iter().enumerate() {
                    let along = dot(&at[token], &probe.values[token]) * inverse * inverse;
                    add(&mut at[token], -along, &probe.values[token]);
                }
                put(
                    &gradients,
                    0,
                    probe.channels.start,
                    &self.convolve_backward(probe, at.scaled(&inverses).scaled(&[length])),
                );
            }
        });
    }

    fn value_heads(&self, key_head: usize) -> Range<usize> {
        let group = self.shape.value_heads / self.shape.key_heads;
        key_head * group..(key_head + 1) * group
    }

    /// The query and the key.
    fn probes(&self, key_head: usize) -> [Convolved; 2] {
        [key_head, self.shape.key_heads + key_head].map(|it| self.convolve(it * self.shape.key_dim, self.shape.key_dim))
    }

    /// Those that they are scaled to.
    fn lengths(&self) -> [f32; 2] {
        [(self.shape.key_dim as f32).sqrt().recip(), 1.0]
    }

    fn scan(&self, probes: &[Convolved; 2], head: usize) -> (Convolved, Scan<'_>) {
        let (&Delta { key_heads, value_heads, key_dim, value_dim, .. }, tokens) =
            (self.shape, 0..self.forest.parents.len());
        let value = self.convolve(2 * key_heads * key_dim + head * value_dim, value_dim);
        let [query, key] = [0, 1].map(|it| (&probes[it].values, self.lengths()[it]));
        let [query, key] = [query, key].map(|(values, length)| values.clone().scaled(&inverse_lengths(values, length)));
        let softplus = |pace: f32| pace.max(0.0) + (-pace.abs()).exp().ln_1p();
        let steepness = self.tables[Table::DecayLog][head].exp();
        let decays = tokens.clone().map(|token| -steepness * softplus(self.pace(token, head))).collect();
        let rates = tokens.map(|token| sigmoid(self.parts[2][token * value_heads + head])).collect();
        let heads = Heads { query, key, value: value.values.clone(), rates, decays };
        (value, Scan::new(self.isa, self.forest, heads))
    }

    fn pace(&self, token: usize, head: usize) -> f32 {
        self.parts[3][token * self.shape.value_heads + head] + self.tables[Table::DecayBias][head]
    }

    fn gates(&self, token: usize, head: usize) -> &[f32] {
        &self.parts[1][(token * self.shape.value_heads + head) * self.shape.value_dim..][..self.shape.value_dim]
    }

    /// Of the root mean square.
    fn inverse(&self, read: &[f32]) -> f32 {
        (dot(read, read) / read.len() as f32 + self.epsilon).sqrt().recip()
    }

    /// The tokens that the convolution reads for `token`, each with its row of taps.
    fn reach(&self, token: usize) -> impl Iterator<Item = (usize, usize)> {
        successors(Some(token), |&token| self.forest.parents[token]).take(self.shape.taps).enumerate()
    }

    fn convolve(&self, first: usize, width: usize) -> Convolved {
        let (count, stored, tokens) = (self.shape.taps, self.tables[Table::Taps], self.forest.parents.len());
        let taps = Grid::by_rows(count, width, |back, row| {
            row.iter_mut().zip(first..).for_each(|(tap, channel)| *tap = stored[(channel + 1) * count - 1 - back]);
        });
        let sums = Grid::by_rows(tokens, width, |token, row| {
            for (back, earlier) in self.reach(token) {
                let terms = taps[back].iter().zip(&self.parts[0][earlier * self.shape.channels() + first..]);
                row.iter_mut().zip(terms).for_each(|(sum, (tap, input))| *sum += tap * input);
            }
        });
        let values = Grid::by_rows(tokens, width, |token, row| {
            row.iter_mut().zip(&sums[token]).for_each(|(value, &sum)| *value = silu(sum));
        });
        Convolved { channels: first..first + width, taps, sums, values }
    }

    fn convolve_backward(&self, Convolved { taps, sums, .. }: &Convolved, mut upstream: Grid) -> Grid {
        let mut at_inputs = Grid::zeros(sums.height, sums.width);
        for token in 0..sums.height {
            upstream[token].iter_mut().zip(&sums[token]).for_each(|(at, &sum)| *at *= silu_slope(sum));
            for (back, earlier) in self.reach(token) {
                let terms = taps[back].iter().zip(&upstream[token]);
                at_inputs[earlier].iter_mut().zip(terms).for_each(|(total, (tap, at))| *total += tap * at);
            }
        }
        at_inputs
    }
}

/// Writes `grid` into the columns from `first` on of one of `wholes`.
fn put<const N: usize>(wholes: &Mutex<[&mut [f32]; N]>, which: usize, first: usize, grid: &Grid) {
    let whole = &mut wholes.lock().expect("copying does not panic")[which];
    let width = whole.len() / grid.height;
    for (token, row) in whole.chunks_mut(width).enumerate() {
        row[first..][..grid.width].copy_from_slice(&grid[token]);
    }
}

/// What scales each row to `length`.
fn inverse_lengths(rows: &Grid, length: f32) -> Vec<f32> {
    (0..rows.height).map(|row| length / (dot(&rows[row], &rows[row]) + Delta::EPSILON).sqrt()).collect()
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(Portable, -x))
}

#[inline(always)]
fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

#[inline(always)]
fn silu_slope(x: f32) -> f32 {
    let open = sigmoid(x);
    open * (1.0 + x * (1.0 - open))
}
