//! Rounds activations for the products that add [`GROUP`] terms in 16 bits, which x86 without VNNI does fastest.
//!
//! So that no sum overflows, each group has a step of its own, which bounds its length as [`GROUP_LENGTH`] bounds the
//! weights'. That rounds a block with an outlier more coarsely than one step for the block would. Such a block makes
//! most of a row's error, so what rounding leaves of the coarsest is multiplied too, and the whole comes out finer.

use std::arch::x86_64::*;

use bytemuck::cast;
use troupe_model::int8::{GROUP, GROUP_LENGTH};

use crate::{
    LANES, QuantizedBlock,
    quantize::{Pairs, scale},
    vector::lanes,
};

/// Steps are whole numbers of the row's scale, of which its largest activation has this many. None then reaches 2¹⁴,
/// so a block's four sums fit 32 bits.
const UNITS: f32 = 900_000.0;
/// By Cauchy-Schwarz, a group this long keeps its sum within 16 bits, after rounding has added up to √8 / 2.
const LENGTH: f32 = i16::MAX as f32 / GROUP_LENGTH - 1.5;

const _: () = assert!(GROUP == 8 && UNITS * 2.83 / LENGTH < 16_380.0);

/// In several short loops, since the processor overlaps their turns and not a long one's.
#[target_feature(enable = "avx2,fma")]
pub(crate) fn round_row(row: &[Pairs], out: &mut [QuantizedBlock]) {
    let (scale, inverse) = scale(row.as_flattened().as_flattened(), UNITS);
    for (block, out) in row.iter().zip(&mut *out) {
        (out.steps, out.scale) = (steps(block, inverse), scale);
    }
    for (block, out) in row.iter().zip(&mut *out) {
        round(block, inverse, out);
    }
    let coarseness = |&index: &usize| out[index].steps.as_flattened().iter().map(|&step| i32::from(step)).sum::<i32>();
    let of = (0..row.len()).max_by_key(coarseness).unwrap_or(0);
    let ([even, odd], rounded) = (row[of], out[of]);
    let left = [lanes!(|i| even[i] - rounded.get(2 * i)), lanes!(|i| odd[i] - rounded.get(2 * i + 1))];
    out[row.len()] = QuantizedBlock { steps: steps(&left, inverse), of: of as u32, ..rounded };
    round(&left, inverse, &mut out[row.len()]);
}

/// Each group's least step with which nothing overflows.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn steps(block: &Pairs, inverse: f32) -> [[i16; 2]; 2] {
    let [evens, odds]: [[__m256; 2]; 2] = cast(*block);
    let (inverse, abs) = (_mm256_set1_ps(inverse), |x| _mm256_andnot_ps(_mm256_set1_ps(-0.0), x));
    let half = |half: usize| {
        let (even, odd) = (_mm256_mul_ps(evens[half], inverse), _mm256_mul_ps(odds[half], inverse));
        // The multiply itself adds a pair's products with weights of up to 255, and saturates.
        let reach = _mm256_max_ps(_mm256_max_ps(abs(even), abs(odd)), abs(_mm256_add_ps(even, odd)));
        (reach, _mm256_fmadd_ps(even, even, _mm256_mul_ps(odd, odd)))
    };
    let (low, high) = (half(0), half(1));
    let reach = by_group([low.0, high.0], |a, b| _mm256_max_ps(a, b));
    let length = _mm_sqrt_ps(by_group([low.1, high.1], |a, b| _mm256_add_ps(a, b)));
    let least = _mm_max_ps(_mm_mul_ps(reach, _mm_set1_ps(1.0 / 127.0)), _mm_mul_ps(length, _mm_set1_ps(1.0 / LENGTH)));
    cast(low_halves(_mm_add_epi32(_mm_cvttps_epi32(least), _mm_set1_epi32(1))))
}

/// Rounds a block to the steps that are in `out`.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn round(block: &Pairs, inverse: f32, out: &mut QuantizedBlock) {
    let [evens, odds]: [[__m256; 2]; 2] = cast(*block);
    let steps = _mm_cvtepi32_ps(_mm_cvtepi16_epi32(_mm_cvtsi64_si128(cast(out.steps))));
    let factors: [f64; 2] = cast(_mm_div_ps(_mm_set1_ps(inverse), steps));
    let half = |half: usize| {
        let round = |values| _mm256_cvtps_epi32(_mm256_mul_ps(values, cast(_mm256_set1_pd(factors[half]))));
        let (even, odd) = (round(evens[half]), round(odds[half]));
        let pairs = _mm256_blend_epi16::<0xaa>(even, _mm256_slli_epi32::<16>(odd));
        (pairs, cast(_mm256_add_epi32(even, odd)))
    };
    let (low, high) = (half(0), half(1));
    out.values = cast(_mm256_permute4x64_epi64::<0xd8>(_mm256_packs_epi16(low.0, high.0)));
    let sums = by_group([low.1, high.1], |a, b| cast(_mm256_add_epi32(cast(a), cast(b))));
    out.biases = cast(low_halves(_mm_mullo_epi16(cast(sums), _mm_set1_epi16(-128))));
}

/// What each group's four pairs make together.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn by_group([low, high]: [__m256; 2], combine: impl Fn(__m256, __m256) -> __m256) -> __m128 {
    let twos = combine(_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high));
    let fours = combine(twos, _mm256_permute_ps::<0x4e>(twos));
    _mm256_castps256_ps128(cast(_mm256_permute4x64_pd::<0x08>(cast(fours))))
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn low_halves(words: __m128i) -> i64 {
    _mm_cvtsi128_si64(_mm_shuffle_epi8(words, _mm_cvtsi64_si128(0x0d0c_0908_0504_0100)))
}
