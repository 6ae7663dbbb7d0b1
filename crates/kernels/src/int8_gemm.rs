//! The base model's projections: int8 weights times int8 activations, block by block.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use troupe_model::int8::{BLOCK, BlockScales, BlockValues, Matrix, PANEL, QUAD, round_to_i8};

use crate::{
    Isa, Pool,
    isa::dispatch,
    row_tiles,
    simd::{CACHE_LINE, LANES, Simd},
    with_rows,
};

/// The weights of one task, and the activations that it sweeps them with, each fit this much of the L2 cache.
const CACHE_BYTES: usize = 192 << 10;
/// Each thread that takes some of a panel's rows reads all its weights, so they are cut up no finer than this.
const MOST_PARTS: usize = 4;
const LEAST_ROWS: usize = 12;

/// [`BLOCK`] activations of one row. Rows never share a scale, so a row's result does not depend on its neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct QuantizedBlock {
    pub(crate) values: [[i8; QUAD]; BLOCK / QUAD],
    pub(crate) scale: f32,
    /// −128 times the sum of the values; see [`Simd::start_dot`].
    pub(crate) bias: i32,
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
            let (mut values, mut sum) = ([0; BLOCK], 0);
            for (value, activation) in values.iter_mut().zip(activations) {
                *value = round_to_i8(activation * inverse);
                sum += i32::from(*value);
            }
            *out = QuantizedBlock { values: bytemuck::cast(values), scale: largest / 127.0, bias: -128 * sum };
        }
    });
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

/// Some rows of the input and panels of one matrix, and the part of the output that they alone write.
struct Task<'a> {
    input: &'a [QuantizedBlock],
    matrix: Matrix<'a>,
    panels: Range<usize>,
    out: *mut f32,
}

// SAFETY: `out` comes from a `&mut` slice that outlives the task, and no other task writes this one's part.
unsafe impl Send for Task<'_> {}

/// For each `(matrix, out)`, adds `input · matrixᵀ` to `out`, whose rows are as wide as the matrix's panels.
pub fn int8_gemm<'a>(
    isa: Isa,
    pool: &Pool,
    input: &'a [QuantizedBlock],
    products: impl IntoIterator<Item = (Matrix<'a>, &'a mut [f32])>,
) {
    let products = Vec::from_iter(products);
    let (mut tasks, mut left) = (Vec::new(), products.iter().map(|(matrix, _)| matrix.panels()).sum::<usize>());
    for (matrix, out) in products {
        let (rows, panels) = (input.len() / matrix.blocks, matrix.panels());
        assert!(rows * matrix.blocks == input.len() && out.len() == rows * panels * PANEL);
        let (cached, out) = (CACHE_BYTES / (matrix.blocks * size_of::<BlockValues>()), out.as_mut_ptr());
        // With more rows than one sweep, a task's weights are read again, and must stay in the cache.
        let most = if rows > sweep_rows(matrix.blocks) { cached.max(1) } else { panels };
        let mut start = 0;
        while start < panels {
            // Long tasks stream best, and short ones at the end keep any thread from waiting.
            let size = left.div_ceil(2 * pool.threads()).min(most).min(panels - start);
            // The last few panels would leave most of many threads idle, so their rows are shared too.
            let parts = if left < pool.threads() { pool.threads().div_ceil(left).min(MOST_PARTS) } else { 1 };
            tasks.extend(row_tiles(0..rows, rows.div_ceil(parts).max(LEAST_ROWS)).map(|rows| Task {
                input: &input[rows.start * matrix.blocks..rows.end * matrix.blocks],
                matrix,
                panels: start..start + size,
                out: out.wrapping_add(rows.start * panels * PANEL),
            }));
            (start, left) = (start + size, left - size);
        }
    }
    pool.for_each(tasks, |task| dispatch!(isa, |simd| run(simd, &task)));
}

/// How many rows of activations, of `blocks` each, go over a task's weights together.
fn sweep_rows(blocks: usize) -> usize {
    (CACHE_BYTES / (blocks * size_of::<QuantizedBlock>())).max(1).next_multiple_of(12)
}

#[inline(always)]
fn run<S: Simd>(simd: S, task: &Task) {
    let (input, Matrix { blocks, values, scales }) = (task.input, task.matrix);
    let (rows, stride) = (input.len() / blocks, task.matrix.panels() * PANEL);
    let sweep = sweep_rows(blocks);
    for first in (0..rows).step_by(sweep) {
        for panel in task.panels.clone() {
            let (values, scales) = (&values[panel * blocks..][..blocks], &scales[panel * blocks..][..blocks]);
            let tiles = row_tiles(first..rows.min(first + sweep), if S::WIDE { 6 } else { 4 });
            // Only a panel's first tile waits for memory, so the tiles share the work of fetching the next panel.
            let lines = if first == 0 { (size_of::<BlockValues>() / CACHE_LINE).div_ceil(tiles.len()) } else { 0 };
            for (index, rows) in tiles.enumerate() {
                let ahead = values.as_ptr_range().end.cast::<u8>().wrapping_add(index * blocks * lines * CACHE_LINE);
                let out = task.out.wrapping_add(rows.start * stride + panel * PANEL);
                let tile = Tile {
                    input: &input[rows.start * blocks..rows.end * blocks],
                    values,
                    scales,
                    out,
                    stride,
                    ahead,
                    lines,
                };
                // SAFETY: `int8_gemm` checked that the output has these rows, and this task owns this panel's columns in them.
                unsafe {
                    with_rows!(rows.len(), M => if S::WIDE {
                        tile.multiply::<S, M, 2>(simd, 0);
                    } else {
                        for vector in 0..2 {
                            tile.multiply::<S, M, 1>(simd, vector);
                        }
                    });
                }
            }
        }
    }
}

/// A few rows of activations against one panel.
struct Tile<'a> {
    input: &'a [QuantizedBlock],
    values: &'a [BlockValues],
    scales: &'a [BlockScales],
    out: *mut f32,
    stride: usize,
    /// Where to start prefetching, and how many lines for each block.
    ahead: *const u8,
    lines: usize,
}

impl Tile<'_> {
    /// Computes `M` rows by `N` vectors of the panel, from its vector `first`.
    ///
    /// # Safety
    /// `out` must be valid and unshared for `M` rows of [`PANEL`] floats, `stride` apart.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn multiply<S: Simd, const M: usize, const N: usize>(&self, simd: S, first: usize) {
        let blocks = self.values.len();
        assert!(self.input.len() == M * blocks && first + N <= PANEL / LANES);
        let out = |row: usize, vector: usize| {
            self.out.wrapping_add(row * self.stride + (first + vector) * LANES).cast::<[f32; LANES]>()
        };
        let mut totals = [[simd.splat(0.0); N]; M];
        for row in 0..M {
            for vector in 0..N {
                // SAFETY: within the output, as the caller promises.
                totals[row][vector] = simd.load(unsafe { &*out(row, vector) });
                // The next panel's, which another core may have written.
                simd.prefetch(out(row, vector + PANEL / LANES) as *const u8);
            }
        }
        let mut ahead = self.ahead;
        for (block, (values, scales)) in self.values.iter().zip(self.scales).enumerate() {
            for _ in 0..if first == 0 { self.lines } else { 0 } {
                simd.prefetch(ahead);
                ahead = ahead.wrapping_add(CACHE_LINE);
            }
            // SAFETY: the input's length was checked above.
            let input = |row: usize| unsafe { self.input.get_unchecked(row * blocks + block) };
            let mut sums = [[simd.start_dot(0); N]; M];
            for row in 0..M {
                sums[row] = [simd.start_dot(input(row).bias); N];
            }
            for quad in 0..BLOCK / QUAD {
                for vector in 0..N {
                    let weights = simd.load_quads(&values[quad].as_chunks().0[first + vector]);
                    for row in 0..M {
                        sums[row][vector] = simd.dot(sums[row][vector], weights, input(row).values[quad]);
                    }
                }
            }
            for vector in 0..N {
                let scales = simd.load_bf16(&scales.as_chunks().0[first + vector]);
                for row in 0..M {
                    let scales = simd.mul(scales, simd.splat(input(row).scale));
                    totals[row][vector] = simd.mul_add(simd.to_floats(sums[row][vector]), scales, totals[row][vector]);
                }
            }
        }
        for row in 0..M {
            for vector in 0..N {
                // SAFETY: within the output, as the caller promises.
                simd.store(totals[row][vector], unsafe { &mut *out(row, vector) });
            }
        }
    }
}
