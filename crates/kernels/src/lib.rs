//! The CPU kernels and their thread pool: int8 for the engine, and float32 for the learner.
//! It must not know libtorch.
//!
//! Each kernel is written once, and compiled for every instruction set. Each output element is reduced in a fixed
//! order, whatever tile or thread computes it, which is what makes results independent of the batch.
#![allow(unsafe_code)]

#[cfg(target_arch = "aarch64")]
mod arm;
mod delta;
mod float_gemm;
#[cfg(target_arch = "x86_64")]
mod groups;
mod int8_gemm;
mod isa;
mod pool;
mod quantize;
mod simd;
mod softmax;
mod storage;
mod strip;
mod strip_ops;
#[cfg(test)]
mod tests;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use delta::{DeltaNet, Forest, convolve, delta_rule};
pub use float_gemm::{Strided, Sum, block_gemm, float_gemm, shared_gemm, strip_gemm};
pub use int8_gemm::{Start, int8_gemm};
pub use isa::Isa;
pub use pool::Pool;
pub use quantize::{QuantizedBlock, quantize};
pub use simd::{CACHE_LINE, LANES};
pub use softmax::{Softmax, SoftmaxGradient};
pub use strip::{STRIP_TOKENS, Strip, View};
pub use strip_ops::{RmsNorm, gate_gradients, rotate_heads};
pub use vector::{exp_sum, gate, max, open, rms_norm, rotate, soft_cap};

/// Calls `$tile::<_, M, ..>` for the run-time row count `$rows`, which is from 1 to 6.
macro_rules! with_rows {
    ($rows:expr, $M:ident => $call:expr) => {
        with_rows!(@ $rows, $M, $call, 1 2 3 4 5 6)
    };
    (@ $rows:expr, $M:ident, $call:expr, $($count:literal)*) => {
        match $rows {
            $($count => {
                const $M: usize = $count;
                $call
            })*
            _ => unreachable!("a tile has at most six rows"),
        }
    };
}
use with_rows;

/// Cuts `rows` into the fewest tiles of at most `most`, evenly, since a thin tile waits on its own results.
#[inline(always)]
fn row_tiles(rows: std::ops::Range<usize>, most: usize) -> impl ExactSizeIterator<Item = std::ops::Range<usize>> {
    let size = rows.len().div_ceil(rows.len().div_ceil(most).max(1)).max(1);
    rows.clone().step_by(size).map(move |start| start..rows.end.min(start + size))
}
