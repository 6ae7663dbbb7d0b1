//! The activations of a pass.

use troupe_kernels::Pool;
use troupe_model::int8::BLOCK;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Aligned([f32; BLOCK]);

/// A matrix of activations. Its rows start on cache lines, and are padded to whole blocks.
#[derive(Default)]
pub(super) struct Rows {
    storage: Vec<Aligned>,
    count: usize,
    width: usize,
}

impl Rows {
    /// Sets the shape, and leaves the contents arbitrary.
    pub fn reshape(&mut self, count: usize, width: usize) {
        (self.count, self.width) = (count, width);
        let blocks = count * width.div_ceil(BLOCK);
        if self.storage.len() < blocks {
            self.storage.resize(blocks, Aligned([0.0; BLOCK]));
        }
    }

    /// Sets the shape, and has `pool` call `write` with each row.
    pub fn write(&mut self, pool: &Pool, [count, width]: [usize; 2], write: impl Fn(usize, &mut [f32]) + Sync) {
        self.reshape(count, width);
        self.update(pool, write);
    }

    /// Has `pool` call `update` with each row, and its index.
    pub fn update(&mut self, pool: &Pool, update: impl Fn(usize, &mut [f32]) + Sync) {
        let (width, stride, size) = (self.width, self.stride().max(1), self.count.div_ceil(pool.threads()));
        pool.for_each(self.values_mut().chunks_mut(size * stride).zip((0..).step_by(size)), |(rows, first)| {
            (first..).zip(rows.chunks_mut(stride)).for_each(|(index, row)| update(index, &mut row[..width]));
        });
    }

    /// Leaves only these `rows`, which ascend.
    pub fn retain(&mut self, rows: &[usize]) {
        let blocks = self.width.div_ceil(BLOCK);
        for (to, from) in rows.iter().enumerate().filter(|&(to, &from)| to != from) {
            self.storage.copy_within(from * blocks..(from + 1) * blocks, to * blocks);
        }
        self.count = rows.len();
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn stride(&self) -> usize {
        self.width.next_multiple_of(BLOCK)
    }

    pub fn values(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.storage)[..self.count * self.stride()]
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        let length = self.count * self.stride();
        &mut bytemuck::cast_slice_mut(&mut self.storage)[..length]
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.values()[index * self.stride()..][..self.width]
    }
}
