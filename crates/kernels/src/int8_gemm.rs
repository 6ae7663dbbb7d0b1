//! The base model's projections: int8 weights times int8 activations, block by block.

use std::{array, hint::black_box, ops::Range};

use troupe_model::int8::{BLOCK, BlockScales, BlockValues, Matrix, PANEL, QUAD};

use crate::{
    Isa, Pool, QuantizedBlock, Sum,
    isa::dispatch,
    row_tiles,
    simd::{CACHE_LINE, LANES, Simd},
    with_rows,
};

/// The panels that a task takes together, and the activations that it sweeps them with, each fit this much of the L2 cache.
const CACHE_BYTES: usize = 192 << 10;
/// In multiply-adds. A task begins with weights that nothing has fetched ahead, so shorter ones would mostly wait.
const SHORT_TASK: usize = 2 << 20;
/// Vectors across a panel.
const N: usize = PANEL / LANES;

/// One matrix and its output. Its work is counted in *cells*: a tile of rows against a panel, by panel and then by tile.
struct Product<'a> {
    index: usize,
    input: &'a [QuantizedBlock],
    tiles: &'a [Range<usize>],
    matrix: Matrix<'a>,
    /// Among those of all the products.
    cells: Range<usize>,
    start: Start<'a>,
    sum: Sum,
    out: *mut f32,
}

// SAFETY: `out` comes from a `&mut` slice that outlives the product, and each cell's part is written by one task.
unsafe impl Sync for Product<'_> {}

/// Adds to zeros what a product starts from, given its index, some rows and a panel. It is called where the panel is
/// multiplied, so that what it reads for those columns is read by one thread, and the output written once.
pub type Start<'a> = &'a (dyn Fn(usize, Range<usize>, usize, &mut [f32]) + Sync);

/// For each `(matrix, out)`, puts `start + input · matrixᵀ` in `out`, whose rows are as wide as the matrix's panels.
/// `input` must have been quantized for the same `isa`.
pub fn int8_gemm<'a>(
    isa: Isa,
    pool: &Pool,
    input: &'a [QuantizedBlock],
    products: impl IntoIterator<Item = (Matrix<'a>, &'a mut [f32])>,
    (start, sum): (Start, Sum),
) {
    let mut products = products.into_iter().peekable();
    let Some(blocks) = products.peek().map(|(matrix, _)| matrix.blocks).filter(|_| !input.is_empty()) else { return };
    let (rows, mut cells) = (input.len() / (blocks + 1), 0);
    let tiles = Vec::from_iter(row_tiles(0..rows, dispatch!(isa, |simd| tile_rows(simd))));
    let products = Vec::from_iter(products.enumerate().map(|(index, (matrix, out))| {
        assert!(rows * (matrix.blocks + 1) == input.len() && out.len() == rows * matrix.panels() * PANEL);
        let first = cells;
        cells += matrix.panels() * tiles.len();
        Product { index, input, tiles: &tiles, matrix, cells: first..cells, start, sum, out: out.as_mut_ptr() }
    }));
    let short = SHORT_TASK / (tiles[0].len() * blocks * BLOCK * PANEL);
    pool.for_each(tasks(cells, tiles.len(), short, pool.threads()), |task| {
        for product in &products {
            let Range { start, end } = product.cells;
            let cells = task.start.clamp(start, end) - start..task.end.clamp(start, end) - start;
            if !cells.is_empty() {
                dispatch!(isa, |simd| product.run(simd, cells));
            }
        }
    });
}

/// Cuts `cells` into rounds of a task for each thread. A round takes half of what is left, in whole panels: long tasks
/// stream best, and shorter ones make up for a thread that was held up. The last is even to the cell, so nobody waits.
fn tasks(cells: usize, per_panel: usize, short: usize, threads: usize) -> Vec<Range<usize>> {
    let (mut tasks, mut first) = (Vec::new(), 0);
    while first < cells {
        let half = (cells - first) / (2 * threads * per_panel) * per_panel;
        let round = if half > short { threads * half } else { cells - first };
        let edge = |thread: usize| first + thread * round / threads;
        tasks.extend((0..threads).map(|thread| edge(thread)..edge(thread + 1)).filter(|task| !task.is_empty()));
        first += round;
    }
    tasks
}

/// As many as have registers for their sums across a panel.
#[inline(always)]
fn tile_rows<S: Simd>(_: S) -> usize {
    if S::WIDE { 6 } else { 2 }
}

impl Product<'_> {
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, cells: Range<usize>) {
        let (blocks, count, height) = (self.matrix.blocks, self.tiles.len(), self.tiles[0].len());
        let sweep = (CACHE_BYTES / (blocks * size_of::<QuantizedBlock>())).max(12) / height;
        let cached = (CACHE_BYTES / (blocks * size_of::<BlockValues>())).max(1);
        let mut starts = vec![0.0; sweep.min(count) * height * PANEL];
        for panels in row_tiles(cells.start / count..cells.end.div_ceil(count), cached) {
            for swept in row_tiles(0..count, sweep) {
                for panel in panels.clone() {
                    let own = |tile: usize| {
                        (panel * count + tile).clamp(cells.start, cells.end).saturating_sub(panel * count)
                    };
                    let tiles = &self.tiles[own(swept.start)..own(swept.end)];
                    self.sweep(simd, (tiles, &mut starts), panel, swept.start == 0);
                }
            }
        }
    }

    /// Only a panel's first tile would wait for memory, so the tiles share the work of fetching the next one `ahead`.
    #[inline(always)]
    fn sweep<S: Simd>(&self, simd: S, (tiles, starts): (&[Range<usize>], &mut [f32]), panel: usize, ahead: bool) {
        let Some(all) = tiles.first().zip(tiles.last()).map(|(first, last)| first.start..last.end) else { return };
        let starts = &mut starts[..all.len() * PANEL];
        let (Matrix { blocks, values, scales }, stride) = (self.matrix, self.matrix.panels() * PANEL);
        let (values, scales) = (&values[panel * blocks..][..blocks], &scales[panel * blocks..][..blocks]);
        let lines = if ahead { (size_of::<BlockValues>() / CACHE_LINE).div_ceil(tiles.len()) } else { 0 };
        starts.fill(0.0);
        (self.start)(self.index, all.clone(), panel, starts);
        for (index, rows) in tiles.iter().enumerate() {
            let tile = Tile {
                input: &self.input[rows.start * (blocks + 1)..rows.end * (blocks + 1)],
                values,
                scales,
                start: starts[(rows.start - all.start) * PANEL..].as_chunks().0,
                sum: self.sum,
                out: self.out.wrapping_add(rows.start * stride + panel * PANEL),
                stride,
                ahead: values.as_ptr_range().end.cast::<u8>().wrapping_add(index * blocks * lines * CACHE_LINE),
                lines,
            };
            // SAFETY: `int8_gemm` checked that the output has these rows, and this task owns this panel's columns in them.
            with_rows!(rows.len(), M => if M <= tile_rows(simd) { unsafe { tile.multiply::<S, M>(simd) } });
        }
    }
}

/// A few rows of activations against one panel.
struct Tile<'a> {
    input: &'a [QuantizedBlock],
    values: &'a [BlockValues],
    scales: &'a [BlockScales],
    start: &'a [[f32; LANES]],
    sum: Sum,
    out: *mut f32,
    stride: usize,
    /// Where to start prefetching, and how many lines for each block.
    ahead: *const u8,
    lines: usize,
}

impl Tile<'_> {
    /// # Safety
    /// `out` must be valid and unshared for `M` rows of [`PANEL`] floats, `stride` apart.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn multiply<S: Simd, const M: usize>(&self, simd: S) {
        let (blocks, mut ahead) = (self.values.len(), self.ahead);
        assert!(self.input.len() == M * (blocks + 1));
        let out = |row: usize, vector: usize| {
            self.out.wrapping_add(row * self.stride + vector * LANES).cast::<[f32; LANES]>()
        };
        let totals = &mut [[simd.splat(0.0); N]; M];
        // There are no registers for them, and the compiler would copy them about.
        let totals = if S::SHORT { black_box(totals) } else { totals };
        // Another core may have written them.
        (0..M).for_each(|row| (0..N).for_each(|vector| simd.prefetch(out(row, vector) as *const u8)));
        let mut rows = [self.input.as_ptr(); M];
        for row in 0..M {
            rows[row] = rows[row].wrapping_add(row * (blocks + 1));
        }
        // Left to itself, the compiler finds each row from the last at every step.
        let rows = black_box(rows);
        for (block, (values, scales)) in self.values.iter().zip(self.scales).enumerate() {
            for _ in 0..self.lines {
                simd.prefetch(ahead);
                ahead = ahead.wrapping_add(CACHE_LINE);
            }
            simd.prefetch(std::ptr::from_ref(scales).wrapping_add(blocks).cast());
            // SAFETY: the input's length was checked above.
            let input = rows.map(|row| unsafe { &*row.add(block) });
            add_block(simd, input, (values, scales), totals);
        }
        if S::SHORT {
            for row in 0..M {
                let left = &self.input[row * (blocks + 1) + blocks];
                let weights = (&self.values[left.of as usize], &self.scales[left.of as usize]);
                add_block(simd, [left], weights, array::from_mut(&mut totals[row]));
            }
        }
        for row in 0..M {
            let scale = simd.splat(if S::SHORT { self.input[row * (blocks + 1)].scale } else { 1.0 });
            for vector in 0..N {
                let mut total = simd.mul_add(totals[row][vector], scale, simd.load(&self.start[row * N + vector]));
                // SAFETY: within the output, as the caller promises.
                let out = unsafe { &mut *out(row, vector) };
                if self.sum == Sum::Add {
                    total = simd.mul_add(simd.load(out), simd.splat(1.0), total);
                }
                simd.store(total, out);
            }
        }
    }
}

/// Adds one block's products to each row's `totals`, which if [`Simd::SHORT`] are in units of its scale.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn add_block<S: Simd, const M: usize>(
    simd: S,
    input: [&QuantizedBlock; M],
    (values, scales): (&BlockValues, &BlockScales),
    totals: &mut [[S::Floats; N]; M],
) {
    let sums = if S::SHORT {
        let first = dot::<S, M, { BLOCK / QUAD / 2 }>(simd, input, values, None);
        dot::<S, M, { BLOCK / QUAD / 2 }>(simd, input, values, Some(first))
    } else {
        dot::<S, M, { BLOCK / QUAD }>(simd, input, values, None)
    };
    for vector in 0..N {
        let scales = simd.load_bf16(&scales.as_chunks().0[vector]);
        for row in 0..M {
            let scales = if S::SHORT { scales } else { simd.mul(scales, simd.splat(input[row].scale)) };
            totals[row][vector] = simd.mul_add(simd.to_floats(sums[row][vector]), scales, totals[row][vector]);
        }
    }
}

/// The sums over a block's first `QUADS`, or given those, over the next too.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn dot<S: Simd, const M: usize, const QUADS: usize>(
    simd: S,
    input: [&QuantizedBlock; M],
    values: &BlockValues,
    first: Option<[[S::Ints; N]; M]>,
) -> [[S::Ints; N]; M] {
    let (part, mut sums) = (usize::from(first.is_some()), [[simd.start_dot(0); N]; M]);
    for row in 0..M {
        sums[row] = [simd.start_dot(input[row].biases[part]); N];
    }
    for quad in part * QUADS..(part + 1) * QUADS {
        for vector in 0..N {
            let weights = simd.load_quads(&values[quad].as_chunks().0[vector]);
            for row in 0..M {
                sums[row][vector] = simd.dot(sums[row][vector], weights, input[row].values[quad]);
            }
        }
    }
    for row in 0..M {
        for vector in 0..N {
            let first = first.map(|first| first[row][vector]);
            sums[row][vector] = simd.widen(first, sums[row][vector], input[row].steps[part]);
        }
    }
    sums
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::tasks;

    proptest! {
        #[test]
        fn tasks_hold_every_cell_once_and_end_together(panels in 1..400usize, tiles in 1..40usize, short in 0..50usize, threads in 1..70usize) {
            let tasks = tasks(panels * tiles, tiles, short, threads);
            prop_assert!(tasks.iter().cloned().flatten().eq(0..panels * tiles));
            let mut loads = vec![0; threads];
            tasks.iter().for_each(|task| *loads.iter_mut().min().unwrap() += task.len());
            prop_assert_eq!(loads.into_iter().max(), Some((panels * tiles).div_ceil(threads)));
        }
    }
}
