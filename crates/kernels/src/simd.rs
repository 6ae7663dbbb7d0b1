//! The vector operations that the matrix kernels need, and their portable form.

use std::array::from_fn;

use half::{bf16, f16};
use troupe_model::int8::QUAD;

/// Numbers in a vector. Narrower hardware uses several registers for one.
pub const LANES: usize = 16;

/// Bytes that memory is fetched in.
pub const CACHE_LINE: usize = 64;

/// A value of such a type proves that the CPU has its instructions.
pub trait Simd: Copy {
    type Floats: Copy;
    type Ints: Copy;
    /// Four int8 weights in each lane, ready for [`Self::dot`].
    type Quads: Copy;

    /// Whether there are registers enough for tiles several vectors wide.
    const WIDE: bool;
    /// Whether [`Self::dot`] adds in 16 bits, and so may be given only half a block before [`Self::widen`].
    const SHORT: bool = false;

    /// `a · b + c` for loops that the compiler vectorizes.
    #[inline(always)]
    fn fused(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats;
    fn store(self, values: Self::Floats, out: &mut [f32; LANES]);
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a · b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `a[0], b[0], a[1], b[1]` and so on.
    fn interleave(self, a: Self::Floats, b: Self::Floats) -> [Self::Floats; 2];

    fn load_quads(self, weights: &[[u8; QUAD]; LANES]) -> Self::Quads;
    /// The sums before any [`Self::dot`], given the [bias](crate::QuantizedBlock::biases) of the activations to come.
    fn start_dot(self, bias: i32) -> Self::Ints;
    /// Adds to each lane the dot product of its weights with `activations`.
    fn dot(self, sums: Self::Ints, weights: Self::Quads, activations: [i8; QUAD]) -> Self::Ints;
    /// Multiplies each lane's two short sums by `steps`, and adds them to any `totals`.
    #[inline(always)]
    fn widen(self, _totals: Option<Self::Ints>, sums: Self::Ints, _steps: [i16; 2]) -> Self::Ints {
        sums
    }
    fn to_floats(self, sums: Self::Ints) -> Self::Floats;

    /// A hint to bring the cache line at `address`, which need not be valid, closer.
    fn prefetch(self, address: *const u8);
}

/// Plain Rust, for any CPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

impl Simd for Portable {
    type Floats = [f32; LANES];
    type Ints = [i32; LANES];
    type Quads = [[u8; QUAD]; LANES];

    const WIDE: bool = false;

    /// Not so here: without the instruction, `f32::mul_add` is a slow library call.
    #[inline(always)]
    fn fused(self, a: f32, b: f32, c: f32) -> f32 {
        a * b + c
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        *values
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats {
        values.map(f16::to_f32_const)
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats {
        values.map(|value| f32::from_bits(u32::from(value.to_bits()) << 16))
    }

    #[inline(always)]
    fn store(self, values: Self::Floats, out: &mut [f32; LANES]) {
        *out = values;
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| a[lane] * b[lane])
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        from_fn(|lane| self.fused(a[lane], b[lane], c[lane]))
    }

    #[inline(always)]
    fn interleave(self, a: Self::Floats, b: Self::Floats) -> [Self::Floats; 2] {
        [0, LANES / 2].map(|first| from_fn(|lane| [a, b][lane % 2][first + lane / 2]))
    }

    #[inline(always)]
    fn load_quads(self, weights: &[[u8; QUAD]; LANES]) -> Self::Quads {
        *weights
    }

    #[inline(always)]
    fn start_dot(self, bias: i32) -> Self::Ints {
        [bias; LANES]
    }

    #[inline(always)]
    fn dot(self, sums: Self::Ints, weights: Self::Quads, activations: [i8; QUAD]) -> Self::Ints {
        from_fn(|lane| {
            sums[lane] + (0..QUAD).map(|i| i32::from(weights[lane][i]) * i32::from(activations[i])).sum::<i32>()
        })
    }

    #[inline(always)]
    fn to_floats(self, sums: Self::Ints) -> Self::Floats {
        sums.map(|sum| sum as f32)
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}
}
