//! [`Simd`] for AVX2 and for AVX-512, each with and without VNNI.

use std::arch::{asm, x86_64::*};

use bytemuck::cast;
use half::{bf16, f16};
use troupe_model::int8::QUAD;

use crate::{
    isa::{intrinsics, registers, token},
    simd::{LANES, Simd},
};

token!(Avx2, is_x86_feature_detected, "avx2", "fma", "f16c");
token!(AvxVnni, is_x86_feature_detected, "avx2", "fma", "f16c", "avxvnni");
token!(Avx512, is_x86_feature_detected, "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl");
#[rustfmt::skip]
token!(Avx512Vnni, is_x86_feature_detected, "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni");

macro_rules! halves {
    (|$half:ident| $each:expr) => {
        registers!([0 1] |$half| $each)
    };
}

/// Defines a function that has its argument in a register at that point. Left to itself, the compiler regroups a
/// block's short sums, and spills their terms.
macro_rules! pin {
    ($name:ident, $feature:literal, $type:ty, $class:ident) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sums: $type) -> $type {
            // SAFETY: it does nothing.
            unsafe { asm!("/* {} */", inout($class) sums, options(nomem, nostack, preserves_flags)) };
            sums
        }
    };
}

pin!(pin, "avx2", __m256i, ymm_reg);
pin!(pin_wide, "avx512f", __m512i, zmm_reg);

/// All that the two sets with 256-bit registers share, which is all but the int8 product.
macro_rules! avx2_floats {
    () => {
        type Floats = [__m256; 2];
        type Ints = [__m256i; 2];

        const WIDE: bool = false;

        intrinsics! {
            fn splat(value: f32) -> Self::Floats { [_mm256_set1_ps(value); 2] }
            fn load(values: &[f32; LANES]) -> Self::Floats { cast(*values) }
            fn load_f16(values: &[f16; LANES]) -> Self::Floats {
                halves!(|h| _mm256_cvtph_ps(cast::<_, [__m128i; 2]>(*values)[h]))
            }
            fn load_bf16(values: &[bf16; LANES]) -> Self::Floats {
                halves!(|h| cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(cast::<_, [__m128i; 2]>(*values)[h]))))
            }
            fn store(values: Self::Floats, out: &mut [f32; LANES]) { *out = cast(values) }
            fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats { halves!(|h| _mm256_mul_ps(a[h], b[h])) }
            fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
                halves!(|h| _mm256_fmadd_ps(a[h], b[h], c[h]))
            }
            fn interleave(a: Self::Floats, b: Self::Floats) -> [Self::Floats; 2] {
                halves!(|h| {
                    let (low, high) = (_mm256_unpacklo_ps(a[h], b[h]), _mm256_unpackhi_ps(a[h], b[h]));
                    [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
                })
            }
            fn to_floats(sums: Self::Ints) -> Self::Floats { halves!(|h| _mm256_cvtepi32_ps(sums[h])) }
            fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        }
    };
}

impl Simd for Avx2 {
    avx2_floats!();

    const SHORT: bool = true;

    type Quads = [__m256i; 2];

    intrinsics! {
        fn load_quads(weights: &[[u8; QUAD]; LANES]) -> Self::Quads { cast(*weights) }
        fn start_dot(bias: i32) -> Self::Ints { [_mm256_set1_epi32(bias); 2] }
        fn dot(sums: Self::Ints, weights: Self::Quads, activations: [i8; QUAD]) -> Self::Ints {
            halves!(|h| pin(_mm256_add_epi16(sums[h], _mm256_maddubs_epi16(weights[h], _mm256_set1_epi32(cast(activations))))))
        }
        fn widen(totals: Option<Self::Ints>, sums: Self::Ints, steps: [i16; 2]) -> Self::Ints {
            let wide = halves!(|h| pin(_mm256_madd_epi16(sums[h], _mm256_set1_epi32(cast(steps)))));
            let Some(totals) = totals else { return wide };
            halves!(|h| pin(_mm256_add_epi32(totals[h], wide[h])))
        }
    }
}

impl Simd for AvxVnni {
    avx2_floats!();

    type Quads = [__m256i; 2];

    intrinsics! {
        fn load_quads(weights: &[[u8; QUAD]; LANES]) -> Self::Quads { cast(*weights) }
        fn start_dot(bias: i32) -> Self::Ints { [_mm256_set1_epi32(bias); 2] }
        fn dot(sums: Self::Ints, weights: Self::Quads, activations: [i8; QUAD]) -> Self::Ints {
            halves!(|h| _mm256_dpbusd_avx_epi32(sums[h], weights[h], _mm256_set1_epi32(cast(activations))))
        }
    }
}

/// All that the two sets with 512-bit registers share.
macro_rules! avx512_floats {
    () => {
        type Floats = __m512;
        type Ints = __m512i;

        const WIDE: bool = true;

        intrinsics! {
            fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
            fn load(values: &[f32; LANES]) -> __m512 { cast(*values) }
            fn load_f16(values: &[f16; LANES]) -> __m512 { _mm512_cvtph_ps(cast(*values)) }
            fn load_bf16(values: &[bf16; LANES]) -> __m512 {
                cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*values))))
            }
            fn store(values: __m512, out: &mut [f32; LANES]) { *out = cast(values) }
            fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
            fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
            fn interleave(a: __m512, b: __m512) -> [__m512; 2] {
                let first = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
                halves!(|h| _mm512_permutex2var_ps(a, _mm512_add_epi32(first, _mm512_set1_epi32(8 * h as i32)), b))
            }
            fn to_floats(sums: __m512i) -> __m512 { _mm512_cvtepi32_ps(sums) }
            fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        }
    };
}

impl Simd for Avx512 {
    avx512_floats!();

    const SHORT: bool = true;

    type Quads = __m512i;

    intrinsics! {
        fn load_quads(weights: &[[u8; QUAD]; LANES]) -> __m512i { cast(*weights) }
        fn start_dot(bias: i32) -> __m512i { _mm512_set1_epi32(bias) }
        fn dot(sums: __m512i, weights: __m512i, activations: [i8; QUAD]) -> __m512i {
            pin_wide(_mm512_add_epi16(sums, _mm512_maddubs_epi16(weights, _mm512_set1_epi32(cast(activations)))))
        }
        fn widen(totals: Option<__m512i>, sums: __m512i, steps: [i16; 2]) -> __m512i {
            let wide = pin_wide(_mm512_madd_epi16(sums, _mm512_set1_epi32(cast(steps))));
            let Some(totals) = totals else { return wide };
            _mm512_add_epi32(totals, wide)
        }
    }
}

impl Simd for Avx512Vnni {
    avx512_floats!();

    type Quads = __m512i;

    intrinsics! {
        fn load_quads(weights: &[[u8; QUAD]; LANES]) -> __m512i { cast(*weights) }
        fn start_dot(bias: i32) -> __m512i { _mm512_set1_epi32(bias) }
        fn dot(sums: __m512i, weights: __m512i, activations: [i8; QUAD]) -> __m512i {
            _mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(cast(activations)))
        }
    }
}
