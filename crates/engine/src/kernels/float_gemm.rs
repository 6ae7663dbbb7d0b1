//! Small products of float32 rows with a 16-bit matrix: attention's two, and the adapter's two.

use half::{bf16, f16};

use super::{
    Isa, dispatch, row_tiles,
    simd::{LANES, Simd},
    with_rows,
};

/// A matrix's storage, and the distance between its rows.
pub(crate) struct Strided<T>(pub T, pub usize);

/// A 16-bit number that widens to float32 as it is loaded.
pub(crate) trait Narrow: Copy {
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats;
}

impl Narrow for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_f16(values)
    }
}

impl Narrow for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats {
        simd.load_bf16(values)
    }
}

/// Adds `a · b` to `c`, where `a` is `m × k`, `b` is `k × n`, and `n` is a multiple of [`LANES`].
/// Each element adds its `k` terms in order, so splitting `k` over several calls changes no bit.
pub(crate) fn float_gemm<B: Narrow>(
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
    let whole =
        Tile { k, a: Strided(a.0.as_ptr(), a.1), b: Strided(b.0.as_ptr(), b.1), c: Strided(c.0.as_mut_ptr(), c.1) };
    // SAFETY: the three lengths were just checked.
    dispatch!(isa, |simd| unsafe { whole.multiply_all(simd, m, n) });
}

struct Tile<B> {
    k: usize,
    a: Strided<*const f32>,
    b: Strided<*const B>,
    c: Strided<*mut f32>,
}

impl<B: Narrow> Tile<B> {
    /// # Safety
    /// The pointers must be valid for an `m × k` by `k × n` product.
    #[inline(always)]
    unsafe fn multiply_all<S: Simd>(&self, simd: S, m: usize, n: usize) {
        let mut column = 0;
        while column < n {
            let vectors = if S::WIDE { 1 << ((n - column) / LANES).min(4).ilog2() } else { 1 };
            for rows in row_tiles(0..m, 6) {
                // SAFETY: the tile lies within the product.
                unsafe {
                    with_rows!(rows.len(), M => match vectors {
                        4 => self.multiply::<S, M, 4>(simd, rows.start, column),
                        2 => self.multiply::<S, M, 2>(simd, rows.start, column),
                        _ => self.multiply::<S, M, 1>(simd, rows.start, column),
                    });
                }
            }
            column += vectors * LANES;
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
            for inner in 0..self.k {
                let mut b = [simd.splat(0.0); N];
                for vector in 0..N {
                    b[vector] = B::load(simd, &*self.b.0.add(inner * self.b.1 + left + vector * LANES).cast());
                }
                for row in 0..M {
                    let a = simd.splat(*self.a.0.add((top + row) * self.a.1 + inner));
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
