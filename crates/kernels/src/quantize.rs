//! Activations in int8, as each instruction set's product wants them.

use bytemuck::{Pod, Zeroable};
use troupe_model::int8::{BLOCK, QUAD, round_to_i8};

use crate::{
    Isa,
    isa::dispatch,
    simd::{LANES, Simd},
};

/// [`BLOCK`] activations of one row. Rows never share a scale, so a row's result does not depend on its neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct QuantizedBlock {
    /// Their magnitudes, for kernels that are [`Simd::UNSIGNED`].
    pub(crate) values: [[i8; QUAD]; BLOCK / QUAD],
    pub(crate) scale: f32,
    /// Takes back what a kernel adds to the weights: −1 where it complements them, or else 128.
    pub(crate) bias: i32,
    /// −1 where `values` has lost a minus sign.
    pub(crate) signs: [[i8; QUAD]; BLOCK / QUAD],
}

/// Spreads and rounds `activations`, whose length is a multiple of [`BLOCK`]. NaN and infinity survive, in the scale.
pub fn quantize(isa: Isa, activations: &[f32], out: &mut [QuantizedBlock]) {
    dispatch!(isa, |simd| {
        for (activations, out) in activations.as_chunks::<BLOCK>().0.iter().zip(out) {
            let activations = spread(simd, activations);
            let mut largest = 0;
            for activation in activations {
                largest = largest.max(activation.abs().to_bits());
            }
            let largest = f32::from_bits(largest);
            let inverse = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
            out.scale = largest / 127.0;
            round(simd, &activations, inverse, out);
        }
    });
}

#[inline(always)]
fn round<S: Simd>(_: S, activations: &[f32; BLOCK], factor: f32, out: &mut QuantizedBlock) {
    let (mut values, mut signs, mut sum) = ([0; BLOCK], [0; BLOCK], 0);
    for ((value, sign), activation) in values.iter_mut().zip(&mut signs).zip(activations) {
        let negative = activation.to_bits() as i32 >> 31;
        *value = round_to_i8(if S::UNSIGNED { activation.abs() } else { *activation } * factor);
        *sign = negative as i8;
        sum += i32::from(*value) & if S::UNSIGNED { negative } else { -1 };
    }
    (out.values, out.bias) = (bytemuck::cast(values), if S::UNSIGNED { sum } else { -128 * sum });
    if S::UNSIGNED {
        out.signs = bytemuck::cast(signs);
    }
}

/// [`troupe_model::int8::spread`], bit for bit. The compiler does not find these shuffles by itself.
#[inline(always)]
fn spread<S: Simd>(simd: S, block: &[f32; BLOCK]) -> [f32; BLOCK] {
    let (halves, mut out) = (block.as_chunks().0, [[0.0; LANES]; 2]);
    let [mut x, mut y] = [simd.load(&halves[0]), simd.load(&halves[1])];
    for _ in 0..BLOCK.ilog2() {
        [x, y] = simd.interleave(simd.mul_add(y, simd.splat(1.0), x), simd.mul_add(y, simd.splat(-1.0), x));
    }
    simd.store(x, &mut out[0]);
    simd.store(y, &mut out[1]);
    bytemuck::cast(out)
}
