//! Activations in int8, as each instruction set's product wants them.

use bytemuck::{Pod, Zeroable};
use troupe_model::int8::{BLOCK, QUAD, group_of, round_to_i8};

use crate::{
    Isa,
    isa::dispatch,
    simd::{LANES, Simd},
    vector::Lanes,
};

/// [`BLOCK`] activations of one row. Rows never share a scale, so a row's result does not depend on its neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct QuantizedBlock {
    pub(crate) values: [[i8; QUAD]; BLOCK / QUAD],
    /// If [`Simd::SHORT`], it is the same throughout a row.
    pub(crate) scale: f32,
    /// Takes back the 128 that is added to each weight. If [`Simd::SHORT`], each has 16 bits for two groups.
    pub(crate) biases: [i32; 2],
    /// By group, in units of the scale.
    pub(crate) steps: [[i16; 2]; 2],
    /// Which of the row's blocks this is the remainder of, if it is the row's last.
    pub(crate) of: u32,
}

impl QuantizedBlock {
    /// How many a row of `width` activations takes: one more than its blocks, for a remainder.
    pub fn in_row(width: usize) -> usize {
        width.div_ceil(BLOCK) + 1
    }

    /// The number that an integer stands for.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    pub(crate) fn get(&self, column: usize) -> f32 {
        let step = self.steps.as_flattened()[group_of(column)];
        f32::from(self.values.as_flattened()[column]) * f32::from(step) * self.scale
    }
}

/// Spreads a `row`, whose length is a multiple of [`BLOCK`], and rounds it. NaN and infinity survive, in the scale.
pub fn quantize(isa: Isa, row: &mut [f32], out: &mut [QuantizedBlock]) {
    assert_eq!(out.len(), QuantizedBlock::in_row(row.len()));
    dispatch!(isa, |simd| quantize_row(simd, bytemuck::cast_slice_mut(row), out));
}

/// A block's even and odd columns. A lane then has two neighbours, as a 16-bit lane of the product will.
pub(crate) type Pairs = [Lanes; 2];

#[inline(always)]
fn quantize_row<S: Simd>(simd: S, row: &mut [Pairs], out: &mut [QuantizedBlock]) {
    for block in &mut *row {
        spread(simd, block);
    }
    #[cfg(target_arch = "x86_64")]
    if S::SHORT {
        // SAFETY: every such instruction set includes AVX2 and FMA.
        return unsafe { crate::groups::round_row(row, out) };
    }
    for (block @ [even, odd], out) in row.iter().zip(out) {
        let ((scale, inverse), mut pairs, mut sum) = (scale(block.as_flattened(), 127.0), [0; LANES], 0);
        for (lane, pair) in pairs.iter_mut().enumerate() {
            let (even, odd) = (round_to_i8(even[lane] * inverse), round_to_i8(odd[lane] * inverse));
            *pair = (u16::from(even as u8) | u16::from(odd as u8) << 8).to_le();
            sum += i32::from(even) + i32::from(odd);
        }
        let values = bytemuck::cast(pairs);
        *out = QuantizedBlock { values, scale, biases: [-128 * sum, 0], steps: [[1; 2]; 2], of: 0 };
    }
}

/// The scale of which the largest of `values` has so many `units`, and its inverse.
#[inline(always)]
pub(crate) fn scale(values: &[f32], units: f32) -> (f32, f32) {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    let largest = f32::from_bits(largest);
    (largest / units, if largest > 1e-30 { units / largest } else { 0.0 })
}

/// Turns a block's two halves into the [`Pairs`] of [`troupe_model::int8::spread`], bit for bit. The compiler does not
/// find these shuffles by itself.
#[inline(always)]
fn spread<S: Simd>(simd: S, block: &mut Pairs) {
    let [mut x, mut y] = [simd.load(&block[0]), simd.load(&block[1])];
    for stage in 0..BLOCK.ilog2() {
        if stage > 0 {
            [x, y] = simd.interleave(x, y);
        }
        [x, y] = [simd.mul_add(y, simd.splat(1.0), x), simd.mul_add(y, simd.splat(-1.0), x)];
    }
    simd.store(x, &mut block[0]);
    simd.store(y, &mut block[1]);
}
