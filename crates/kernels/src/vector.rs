//! Kernels over one row. They are plain loops with lane-wise sums, which the compiler vectorizes without
//! reordering.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use troupe_model::{Activation, int8::ROUND};

use crate::{
    Isa,
    isa::dispatch,
    simd::{LANES, Simd},
};

/// GELU is `x` times the sigmoid of `GELU[0] · (x + GELU[1] · x³)`.
pub(crate) const GELU: [f32; 2] = [SQRT_2 * FRAC_2_SQRT_PI, 0.044_715];

pub(crate) type Lanes = [f32; LANES];

/// A vector with `$each` in every lane. Unlike a closure, this is always inlined.
macro_rules! lanes {
    (|$lane:ident| $each:expr) => {{
        let mut out = [0.0; LANES];
        #[allow(clippy::needless_range_loop)]
        for $lane in 0..LANES {
            out[$lane] = $each;
        }
        out
    }};
}
pub(crate) use lanes;

/// The vector at `index` of every row, where rows have `vectors` each.
#[inline(always)]
pub(crate) fn column(rows: &[f32], index: usize, vectors: usize) -> impl Iterator<Item = &Lanes> {
    rows.as_chunks().0.chunks_exact(vectors).map(move |row| &row[index])
}

#[inline(always)]
pub(crate) fn column_mut(rows: &mut [f32], index: usize, vectors: usize) -> impl Iterator<Item = &mut Lanes> {
    rows.as_chunks_mut().0.chunks_exact_mut(vectors).map(move |row| &mut row[index])
}

/// Folds element `i` into lane `i % LANES`, and then the lanes together.
#[inline(always)]
fn reduce(values: &[f32], start: f32, map: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [start; LANES];
    let (vectors, rest) = values.as_chunks::<LANES>();
    for vector in vectors {
        for (lane, &value) in lanes.iter_mut().zip(vector) {
            *lane = combine(*lane, map(value));
        }
    }
    for (lane, &value) in lanes.iter_mut().zip(rest) {
        *lane = combine(*lane, map(value));
    }
    lanes.into_iter().fold(start, combine)
}

/// `eˣ` to a few units in the last place. It is exactly 0 below −87, and stops growing at 88.
#[inline(always)]
pub(crate) fn exp(simd: impl Simd, x: f32) -> f32 {
    // ln 2 in two parts, the first so short that multiplying it by `n` is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let bounded = x.clamp(-87.0, 88.0);
    let rounded = simd.fused(bounded, LOG2_E, ROUND);
    let n = rounded - ROUND;
    let r = simd.fused(n, -LN_2[1], simd.fused(n, -LN_2[0], bounded));
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = simd.fused(series, r, coefficient);
    }
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

/// The largest value, NaN aside.
pub fn max(isa: Isa, values: &[f32]) -> f32 {
    dispatch!(isa, |_| reduce(values, f32::NEG_INFINITY, |x| x, |a, b| if b > a { b } else { a }))
}

/// Replaces each value with `exp((value − shift) · scale)`, and returns their sum.
pub fn exp_sum(isa: Isa, values: &mut [f32], shift: f32, scale: f32) -> f32 {
    dispatch!(isa, |simd| {
        for value in values.iter_mut() {
            *value = exp(simd, (*value - shift) * scale);
        }
        reduce(values, 0.0, |x| x, |a, b| a + b)
    })
}

/// Writes the first `weight.len()` of `input`, divided by their root mean square and times `weight`.
pub fn rms_norm(isa: Isa, input: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
    dispatch!(isa, |_| {
        let squares = reduce(&input[..weight.len()], 0.0, |x| x * x, |a, b| a + b);
        let inverse = (squares / weight.len() as f32 + epsilon).sqrt().recip();
        for ((out, input), weight) in out.iter_mut().zip(input).zip(weight) {
            *out = input * inverse * weight;
        }
    });
}

/// Writes `activation(gate) · up`. Both activations are `x` times the sigmoid of a polynomial in `x`.
pub fn gate(isa: Isa, activation: Activation, gate: &[f32], up: &[f32], out: &mut [f32]) {
    #[inline(always)]
    fn each(simd: impl Simd, gate: &[f32], up: &[f32], out: &mut [f32], polynomial: impl Fn(f32) -> f32) {
        for ((out, &gate), up) in out.iter_mut().zip(gate).zip(up) {
            *out = gate / (1.0 + exp(simd, -polynomial(gate))) * up;
        }
    }
    dispatch!(isa, |simd| match activation {
        Activation::Silu => each(simd, gate, up, out, |x| x),
        Activation::GeluTanh => each(simd, gate, up, out, |x| GELU[0] * (x + GELU[1] * x * x * x)),
    });
}

/// Multiplies each value by the sigmoid of its gate.
pub fn open(isa: Isa, gates: &[f32], values: &mut [f32]) {
    dispatch!(isa, |simd| for (value, gate) in values.iter_mut().zip(gates) {
        *value /= 1.0 + exp(simd, -gate);
    });
}

/// Replaces each value with `cap · tanh(value / cap)`.
pub fn soft_cap(isa: Isa, values: &mut [f32], cap: f32) {
    dispatch!(isa, |simd| for value in values.iter_mut() {
        *value = cap - 2.0 * cap / (1.0 + exp(simd, 2.0 / cap * *value));
    });
}

/// Writes one head, rotated for its position. `rotation` holds the cosines, then the sines, of the elements that turn.
pub fn rotate(isa: Isa, head: &[f32], rotation: &[f32], out: &mut [f32]) {
    let half = rotation.len() / 2;
    let (cos, sin, x, y) = (&rotation[..half], &rotation[half..][..half], &head[..half], &head[half..][..half]);
    out[2 * half..].copy_from_slice(&head[2 * half..]);
    let (out_x, out_y) = out[..2 * half].split_at_mut(half);
    dispatch!(isa, |_| {
        for (i, (out_x, out_y)) in out_x.iter_mut().zip(out_y).enumerate() {
            (*out_x, *out_y) = (x[i] * cos[i] - y[i] * sin[i], y[i] * cos[i] + x[i] * sin[i]);
        }
    });
}
