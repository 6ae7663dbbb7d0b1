//! Products in float32: the engine's attention and adapters, and all of the learner's.

use std::ops::Range;

use half::{bf16, f16};

use crate::{
    Isa, Pool, View,
    isa::dispatch,
    row_tiles,
    simd::{LANES, Simd},
    with_rows,
};

/// The most columns of a [`View`] in one sweep, so that their rows of the strip stay in the L2 cache...
const DEPTH_ALONG_ROWS: usize = 1024;
/// ...and, where each lies on a cache line of its own, so that those lines stay too.
const DEPTH_ACROSS_ROWS: usize = 128;
/// The fewest multiply-adds that are worth handing to another thread.
pub(crate) const LEAST_SHARED: usize = 2 << 20;

/// A matrix's storage, and the distance between its rows.
pub struct Strided<T>(pub T, pub usize);

/// A number that is widened to float32 as it is loaded.
pub trait Element: Copy {
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load(values)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_f16(values)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_bf16(values)
    }
}

/// Adds `a · b` to `c`, where `a` is `m × k`, `b` is `k × n`, and `n` is a multiple of [`LANES`].
/// Each element adds its `k` terms in order, so splitting `k` over several calls changes no bit.
pub fn float_gemm<B: Element>(
    isa: Isa,
    [m, k, n]: [usize; 3],
    a: Strided<&[f32]>,
    b: Strided<&[B]>,
    c: Strided<&mut [f32]>,
) {
    if m == 0 || k == 0 {
        return;
    }
    let holds = |length: usize, stride: usize, rows: usize, columns: usize| length >= (rows - 1) * stride + columns;
    assert!(
        n.is_multiple_of(LANES)
            && holds(a.0.len(), a.1, m, k)
            && holds(b.0.len(), b.1, k, n)
            && holds(c.0.len(), c.1, m, n)
    );
    let (b, c) = (Strided(b.0.as_ptr(), b.1), Strided(c.0.as_mut_ptr(), c.1));
    let product = Product::<B, false> { k, a: a.0.as_ptr(), steps: [a.1, 1], b, c };
    dispatch!(isa, |simd| for (left, vectors) in column_tiles(simd, n) {
        for rows in row_tiles(0..m, 6) {
            // SAFETY: the three lengths were just checked, and the tile lies within the product.
            unsafe { product.tile(simd, rows, left, vectors) };
        }
    });
}

/// Adds `a · b` to `c`, which both are rows of a [`crate::Strip`]. `a` may be far larger than the caches.
pub fn strip_gemm(isa: Isa, a: View, b: &[f32], c: &mut [f32]) {
    let width = c.len() / a.rows;
    assert!(width.is_multiple_of(LANES) && b.len() == a.columns * width && c.len() == a.rows * width);
    let most = if a.steps[1] == 1 { DEPTH_ALONG_ROWS } else { DEPTH_ACROSS_ROWS };
    for depth in row_tiles(0..a.columns, most) {
        let (a, b) = (a.columns(depth.clone()), Strided(b[depth.start * width..].as_ptr(), width));
        let c = Strided(c.as_mut_ptr(), width);
        let product = Product::<f32, true> { k: depth.len(), a: a.values.as_ptr(), steps: a.steps, b, c };
        dispatch!(isa, |simd| for rows in row_tiles(0..a.rows, 6) {
            for (left, vectors) in column_tiles(simd, width) {
                // SAFETY: a view holds its elements, the other two lengths were just checked, and the tile is within them.
                unsafe { product.tile(simd, rows.clone(), left, vectors) };
            }
        });
    }
}

/// [`strip_gemm`] from an item of [`Pool::map`]. Threads that are idle take some of the rows, which changes no bit.
pub fn shared_gemm(isa: Isa, pool: &Pool, a: View, b: &[f32], c: &mut [f32]) {
    let parts = if pool.idle() == 0 { 1 } else { (a.rows * b.len() / LEAST_SHARED).min(4 * pool.threads()) };
    if parts <= 1 {
        return strip_gemm(isa, a, b, c);
    }
    let (rows, width) = (a.rows.div_ceil(parts).next_multiple_of(48), c.len() / a.rows);
    pool.for_each(c.chunks_mut(rows * width).zip((0..).step_by(rows)), |(c, top)| {
        strip_gemm(isa, a.rows(top..top + c.len() / width), b, c);
    });
}

/// The first column of each tile, and its width in vectors.
#[inline(always)]
fn column_tiles<S: Simd>(_: S, columns: usize) -> impl Iterator<Item = (usize, usize)> {
    let most = if S::WIDE { 4 } else { 1 };
    (0..columns).step_by(most * LANES).map(move |left| (left, most.min((columns - left) / LANES)))
}

/// `STREAMED` says that `a` comes from memory, and is to be fetched ahead.
struct Product<B, const STREAMED: bool> {
    k: usize,
    a: *const f32,
    /// To the next row of `a`, and to its next column.
    steps: [usize; 2],
    b: Strided<*const B>,
    c: Strided<*mut f32>,
}

impl<B: Element, const STREAMED: bool> Product<B, STREAMED> {
    /// # Safety
    /// The pointers must be valid for `rows`, and for `vectors` from the column `left`.
    #[inline(always)]
    unsafe fn tile<S: Simd>(&self, simd: S, rows: Range<usize>, left: usize, vectors: usize) {
        // SAFETY: as the caller promises.
        unsafe {
            with_rows!(rows.len(), M => match vectors {
                4 if S::WIDE => self.multiply::<S, M, 4>(simd, rows.start, left),
                3 if S::WIDE => self.multiply::<S, M, 3>(simd, rows.start, left),
                2 if S::WIDE => self.multiply::<S, M, 2>(simd, rows.start, left),
                _ => self.multiply::<S, M, 1>(simd, rows.start, left),
            });
        }
    }

    /// # Safety
    /// The pointers must be valid for `M` rows from `top`, and `N` vectors from the column `left`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn multiply<S: Simd, const M: usize, const N: usize>(&self, simd: S, top: usize, left: usize) {
        // SAFETY: every access is to one of those rows and vectors, at an inner index below `k`.
        unsafe {
            let c = |row: usize, vector: usize| self.c.0.add((top + row) * self.c.1 + left + vector * LANES).cast();
            let mut totals = [[simd.splat(0.0); N]; M];
            for row in 0..M {
                for vector in 0..N {
                    totals[row][vector] = simd.load(&*c(row, vector));
                }
            }
            let [down, across] = self.steps;
            // The next tile's rows; or, where rows are adjacent, those two cache lines on.
            let ahead = top + if down == 1 { 2 * LANES } else { M };
            for inner in 0..self.k {
                if STREAMED {
                    simd.prefetch(self.a.wrapping_add((ahead + inner % 8) * down + inner * across).cast());
                }
                let mut b = [simd.splat(0.0); N];
                for vector in 0..N {
                    b[vector] = B::load(simd, &*self.b.0.add(inner * self.b.1 + left + vector * LANES).cast());
                }
                for row in 0..M {
                    let a = simd.splat(*self.a.add((top + row) * down + inner * across));
                    for vector in 0..N {
                        totals[row][vector] = simd.mul_add(a, b[vector], totals[row][vector]);
                    }
                }
            }
            for row in 0..M {
                for vector in 0..N {
                    simd.store(totals[row][vector], &mut *c(row, vector));
                }
            }
        }
    }
}
