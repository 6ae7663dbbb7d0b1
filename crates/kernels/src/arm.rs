//! [`Simd`] for Arm's NEON with the dot-product extension: Graviton 2, Ampere Altra, Apple's M1, and all since.

use std::arch::{aarch64::*, asm};

use bytemuck::cast;
use half::{bf16, f16};
use troupe_model::int8::QUAD;

use crate::{
    isa::{intrinsics, registers, token},
    simd::{LANES, Simd},
};

token!(Neon, is_aarch64_feature_detected, "neon", "dotprod");

macro_rules! quarters {
    (|$quarter:ident| $each:expr) => {
        registers!([0 1 2 3] |$quarter| $each)
    };
}

impl Simd for Neon {
    type Floats = [float32x4_t; 4];
    type Ints = [int32x4_t; 4];
    type Quads = [int8x16_t; 4];

    const WIDE: bool = false;

    intrinsics! {
        fn splat(value: f32) -> Self::Floats { [vdupq_n_f32(value); 4] }
        fn load(values: &[f32; LANES]) -> Self::Floats { cast(*values) }
        fn load_f16(values: &[f16; LANES]) -> Self::Floats {
            quarters!(|q| widen(cast::<_, [uint16x4_t; 4]>(*values)[q]))
        }
        fn load_bf16(values: &[bf16; LANES]) -> Self::Floats {
            quarters!(|q| cast(vshll_n_u16::<16>(cast::<_, [uint16x4_t; 4]>(*values)[q])))
        }
        fn store(values: Self::Floats, out: &mut [f32; LANES]) { *out = cast(values) }
        fn mul(a: Self::Floats, b: Self::Floats) -> Self::Floats { quarters!(|q| vmulq_f32(a[q], b[q])) }
        fn mul_add(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
            quarters!(|q| vfmaq_f32(c[q], a[q], b[q]))
        }
        fn interleave(a: Self::Floats, b: Self::Floats) -> [Self::Floats; 2] {
            cast(quarters!(|q| [vzip1q_f32(a[q], b[q]), vzip2q_f32(a[q], b[q])]))
        }
        fn load_quads(weights: &[[u8; QUAD]; LANES]) -> Self::Quads {
            quarters!(|q| veorq_s8(cast::<_, [int8x16_t; 4]>(*weights)[q], vdupq_n_s8(i8::MIN)))
        }
        fn start_dot(_bias: i32) -> Self::Ints { [vdupq_n_s32(0); 4] }
        fn dot(sums: Self::Ints, weights: Self::Quads, activations: [i8; QUAD]) -> Self::Ints {
            let activations = cast(vdupq_n_s32(cast(activations)));
            quarters!(|q| signed_dot(sums[q], weights[q], activations))
        }
        fn to_floats(sums: Self::Ints) -> Self::Floats { quarters!(|q| vcvtq_f32_s32(sums[q])) }
        fn prefetch(address: *const u8) {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
    }
}

// These two are in assembly because their intrinsics are not stable.

#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: it touches only its registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline(always)]
fn widen(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: it touches only its registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}
