//! Products in float32: the engine's attention and adapters, and all of the learner's.

use std::{hint::black_box, ops::Range};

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
/// ...and, where each lies on a cache line that several tiles read, so that both stay in the L1 cache.
const DEPTH_ACROSS_ROWS: usize = 48;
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
    cached_gemm::<B, CACHED>(isa, [m, k, n], a, b, c, (Sum::Add, std::ptr::null()));
}

/// What becomes of the numbers that were where a product goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Sum {
    Add,
    Overwrite,
}

/// [`float_gemm`] for a `b` that is a block of a KV cache or of an adapter. Each is too short for the processor to see
/// it coming, so the `next` is fetched meanwhile. Asked for all at once, its lines would stall the core.
pub fn block_gemm<B: Element>(
    isa: Isa,
    shape: [usize; 3],
    a: Strided<&[f32]>,
    (b, next): (Strided<&[B]>, &[B]),
    (c, sum): (Strided<&mut [f32]>, Sum),
) {
    cached_gemm::<B, PAGED>(isa, shape, a, b, c, (sum, next.as_ptr()));
}

fn cached_gemm<B: Element, const WALK: u8>(
    isa: Isa,
    [m, k, n]: [usize; 3],
    a: Strided<&[f32]>,
    b: Strided<&[B]>,
    c: Strided<&mut [f32]>,
    (sum, next): (Sum, *const B),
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
    let product = Product::<B, WALK> { k, a: Strided(a.0.as_ptr(), a.1), b, c, sum, next };
    dispatch!(isa, |simd| for (left, vectors) in column_tiles(simd, n) {
        for rows in row_tiles(0..m, 6) {
            // SAFETY: the three lengths were just checked, and the tile lies within the product.
            unsafe { product.tile(simd, rows, left, vectors) };
        }
    });
}

/// Puts `a · b` in `c`, which like `b` is rows of a [`crate::Strip`]. `a` may be far larger than the caches.
pub fn strip_gemm(isa: Isa, a: View, b: &[f32], (c, sum): (&mut [f32], Sum)) {
    let width = c.len() / a.rows;
    assert!(width.is_multiple_of(LANES) && b.len() == a.columns * width && c.len() == a.rows * width);
    // SAFETY: the lengths were just checked, and a view's rows or its columns are adjacent.
    dispatch!(isa, |simd| unsafe {
        if a.steps[1] == 1 {
            sweep::<_, ALONG_ROWS>(simd, a, b, (c, sum))
        } else {
            sweep::<_, ACROSS_ROWS>(simd, a, b, (c, sum))
        }
    });
}

/// # Safety
/// `b` and `c` must have the lengths that [`strip_gemm`] checks, and `a` must lie as `WALK` says.
#[inline(always)]
unsafe fn sweep<S: Simd, const WALK: u8>(simd: S, a: View, b: &[f32], (c, sum): (&mut [f32], Sum)) {
    let (most, stride) = match WALK {
        ALONG_ROWS => (DEPTH_ALONG_ROWS, a.steps[0]),
        _ => (DEPTH_ACROSS_ROWS, a.steps[1]),
    };
    let width = c.len() / a.rows;
    for depth in row_tiles(0..a.columns, most) {
        let product = Product::<f32, WALK> {
            k: depth.len(),
            a: Strided(a.columns(depth.clone()).values.as_ptr(), stride),
            b: Strided(b[depth.start * width..].as_ptr(), width),
            c: Strided(c.as_mut_ptr(), width),
            sum: if depth.start == 0 { sum } else { Sum::Add },
            next: std::ptr::null(),
        };
        for rows in row_tiles(0..a.rows, 6) {
            for (left, vectors) in column_tiles(simd, width) {
                // SAFETY: a view holds its elements, the caller vouches for the rest, and the tile is within them.
                unsafe { product.tile(simd, rows.clone(), left, vectors) };
            }
        }
    }
}

/// [`strip_gemm`] from an item of [`Pool::map`]. Threads that are idle take some of the rows, which changes no bit.
pub fn shared_gemm(isa: Isa, pool: &Pool, a: View, b: &[f32], (c, sum): (&mut [f32], Sum)) {
    let parts = if pool.idle() == 0 { 1 } else { (a.rows * b.len() / LEAST_SHARED).min(4 * pool.threads()) };
    if parts <= 1 {
        return strip_gemm(isa, a, b, (c, sum));
    }
    let (rows, width) = (a.rows.div_ceil(parts).next_multiple_of(48), c.len() / a.rows);
    pool.for_each(c.chunks_mut(rows * width).zip((0..).step_by(rows)), |(c, top)| {
        strip_gemm(isa, a.rows(top..top + c.len() / width), b, (c, sum));
    });
}

/// The first column of each tile, and its width in vectors.
#[inline(always)]
fn column_tiles<S: Simd>(_: S, columns: usize) -> impl Iterator<Item = (usize, usize)> {
    let most = if S::WIDE { 4 } else { 1 };
    (0..columns).step_by(most * LANES).map(move |left| (left, most.min((columns - left) / LANES)))
}

// How a product walks `a`. As a constant it saves the inner loop's address arithmetic, which counts where another
// hardware thread shares the core.
/// Along its rows, which are in the cache.
const CACHED: u8 = 0;
/// Along its rows, which come from memory and are fetched ahead.
const ALONG_ROWS: u8 = 1;
/// The same, but `a` is a transpose, and its stride is that between columns.
const ACROSS_ROWS: u8 = 2;
/// As [`CACHED`], while the next `b` is fetched.
const PAGED: u8 = 3;

struct Product<B, const WALK: u8> {
    k: usize,
    a: Strided<*const f32>,
    b: Strided<*const B>,
    c: Strided<*mut f32>,
    sum: Sum,
    /// It need not be valid.
    next: *const B,
}

impl<B: Element, const WALK: u8> Product<B, WALK> {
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
            if WALK == CACHED || self.sum == Sum::Add {
                for row in 0..M {
                    for vector in 0..N {
                        totals[row][vector] = simd.load(&*c(row, vector));
                    }
                }
            }
            let [down, across] = if WALK == ACROSS_ROWS { [1, self.a.1] } else { [self.a.1, 1] };
            let start = |row: usize| self.a.0.wrapping_add((top + row) * down);
            let mut rows = [start(0); M];
            for row in 0..M {
                rows[row] = start(row);
            }
            // A narrow tile fetches two of the next rows, and its neighbours the others.
            let mut next = [start(M + 2 * left / LANES), start(M + 2 * left / LANES + 1)];
            if WALK != ACROSS_ROWS {
                // Left to itself, the compiler finds each row from the last at every step.
                (rows, next) = black_box((rows, next));
            }
            let mut of_b = self.b.0.add(left);
            for inner in 0..self.k {
                let fetch = |row: *const f32| simd.prefetch(row.wrapping_add(inner * across).cast());
                match WALK {
                    ALONG_ROWS if S::WIDE => fetch(start(M + inner % 8)),
                    ALONG_ROWS => next.into_iter().for_each(fetch),
                    // Two cache lines on.
                    ACROSS_ROWS => fetch(start(2 * LANES)),
                    // Two vectors of float16 to a cache line.
                    PAGED if top == 0 => (0..N).step_by(2).for_each(|vector| {
                        simd.prefetch(self.next.wrapping_add(inner * self.b.1 + left + vector * LANES).cast());
                    }),
                    _ => {}
                }
                let mut b = [simd.splat(0.0); N];
                for vector in 0..N {
                    b[vector] = B::load(simd, &*of_b.add(vector * LANES).cast());
                }
                of_b = of_b.wrapping_add(self.b.1);
                for row in 0..M {
                    let a = simd.splat(*rows[row].add(inner * across));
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
