//! A softmax down each column of scores that arrive a few rows at a time: attention's keys, or the vocabulary's ids.
//!
//! A mask has a word for each row, and in it a bit for each column that sees the row. No mask hides nothing.

use crate::{
    Isa, LANES, Strip,
    isa::dispatch,
    simd::Simd,
    vector::{Lanes, column, column_mut, exp, lanes},
};

/// Lower exponents add nothing to a float32 sum, and their products would be slow subnormal numbers.
const MIN_EXPONENT: f32 = -50.0;

#[inline(always)]
fn weight(simd: impl Simd, exponent: f32) -> f32 {
    if exponent < MIN_EXPONENT { 0.0 } else { exp(simd, exponent) }
}

/// The scores of one vector of `row`, scaled, and −∞ where they are hidden.
#[inline(always)]
fn seen(scores: &Lanes, scale: f32, mask: Option<&[u64]>, [row, vector]: [usize; 2]) -> Lanes {
    let bits = mask.map_or(u32::MAX, |mask| (mask[row] >> (vector * LANES)) as u32);
    lanes!(|lane| if bits & (1 << lane) == 0 { f32::NEG_INFINITY } else { scores[lane] * scale })
}

/// The sums of one softmax, so far.
#[derive(Debug)]
pub struct Softmax {
    scale: f32,
    max: Vec<Lanes>,
    total: Vec<Lanes>,
}

impl Softmax {
    /// For scores that are `width` wide, and are to be multiplied by `scale`.
    pub fn new(width: usize, scale: f32) -> Self {
        // Finite, so that rows which are all hidden give no NaN.
        Self { scale, max: vec![[-1e30; LANES]; width / LANES], total: vec![[0.0; LANES]; width / LANES] }
    }

    /// Turns `scores` into weights, and brings `mixed`, which sums earlier weights' products, to the same scale.
    pub fn absorb(&mut self, isa: Isa, scores: &mut [f32], mask: Option<&[u64]>, mixed: &mut [f32]) {
        let (vectors, scale) = (self.max.len(), self.scale);
        dispatch!(isa, |simd| for vector in 0..vectors {
            let (before, mut max) = (self.max[vector], self.max[vector]);
            for (row, scores) in column_mut(scores, vector, vectors).enumerate() {
                *scores = seen(scores, scale, mask, [row, vector]);
                max = lanes!(|lane| if scores[lane] > max[lane] { scores[lane] } else { max[lane] });
            }
            let mut total = [0.0; LANES];
            for scores in column_mut(scores, vector, vectors) {
                *scores = lanes!(|lane| weight(simd, scores[lane] - max[lane]));
                total = lanes!(|lane| total[lane] + scores[lane]);
            }
            let decay = lanes!(|lane| weight(simd, before[lane] - max[lane]));
            if max != before {
                for mixed in column_mut(mixed, vector, vectors) {
                    *mixed = lanes!(|lane| mixed[lane] * decay[lane]);
                }
            }
            self.total[vector] = lanes!(|lane| self.total[vector][lane] * decay[lane] + total[lane]);
            self.max[vector] = max;
        });
    }

    /// Makes `mixed` a mean, and writes the logarithm of each column's sum of exponentials.
    pub fn finish(self, mixed: &mut [f32], log_totals: &mut [f32]) {
        let (max, total) = (self.max.as_flattened(), self.total.as_flattened());
        let inverses: Vec<f32> = total.iter().map(|total| total.recip()).collect();
        for row in mixed.chunks_mut(total.len()) {
            row.iter_mut().zip(&inverses).for_each(|(value, inverse)| *value *= inverse);
        }
        for ((out, max), total) in log_totals.iter_mut().zip(max).zip(total) {
            *out = max + total.ln();
        }
    }
}

/// A finished softmax, and the gradient at the mean that it made.
#[derive(Debug)]
pub struct SoftmaxGradient<'a> {
    scale: f32,
    log_totals: &'a [Lanes],
    /// The mean's dot product with its gradient.
    baselines: Vec<Lanes>,
}

impl<'a> SoftmaxGradient<'a> {
    /// `mixed` and `log_totals` are as [`Softmax::finish`] left them.
    pub fn new(isa: Isa, scale: f32, log_totals: &'a [f32], mixed: &[f32], upstream: &[f32]) -> Self {
        let log_totals = log_totals.as_chunks().0;
        let (vectors, mut baselines) = (log_totals.len(), vec![[0.0; LANES]; log_totals.len()]);
        dispatch!(isa, |_| for (vector, baseline) in baselines.iter_mut().enumerate() {
            let mut sum = [0.0; LANES];
            for (mixed, upstream) in column(mixed, vector, vectors).zip(column(upstream, vector, vectors)) {
                sum = lanes!(|lane| sum[lane] + mixed[lane] * upstream[lane]);
            }
            *baseline = sum;
        });
        Self { scale, log_totals, baselines }
    }

    /// Turns `scores` into probabilities, and the `gradients` at those into the gradients at the scores.
    pub fn apply(&self, isa: Isa, scores: &mut Strip, mask: Option<&[u64]>, gradients: &mut Strip) {
        let (vectors, scale) = (self.baselines.len(), self.scale);
        dispatch!(isa, |simd| for vector in 0..vectors {
            let (log_total, baseline) = (self.log_totals[vector], self.baselines[vector]);
            let rows = column_mut(scores, vector, vectors).zip(column_mut(gradients, vector, vectors));
            for (row, (scores, gradients)) in rows.enumerate() {
                let seen = seen(scores, scale, mask, [row, vector]);
                *scores = lanes!(|lane| weight(simd, seen[lane] - log_total[lane]));
                *gradients = lanes!(|lane| scores[lane] * (gradients[lane] - baseline[lane]) * scale);
            }
        });
    }
}
