//! Keys and values in float16, by layer, head and block.
//!
//! A block holds its keys transposed, a row for each element, and then its values, a row for each position.
//! Both of attention's products are then plain sweeps of the float kernel.

use half::{f16, slice::HalfFloatSliceExt};
use troupe_kernels::{CACHE_LINE, LANES};
use troupe_model::Architecture;

use crate::{BLOCK_TOKENS, BlockCopy, BlockId, EngineError};

pub(super) struct KvCache {
    storage: Vec<f16>,
    blocks: usize,
    /// For each layer, where its heads start in `storage`, how many it has, and their width.
    layers: Vec<[usize; 3]>,
}

/// One head of one layer, in every block.
pub(super) struct Head<T> {
    storage: T,
    head_dim: usize,
}

/// The distance between two positions' values.
pub(super) fn value_stride(head_dim: usize) -> usize {
    head_dim.next_multiple_of(LANES)
}

pub(super) fn block_len(head_dim: usize) -> usize {
    BLOCK_TOKENS * (head_dim + value_stride(head_dim))
}

/// `count` zeros after the index that is given, which is that of a cache line. They come straight from the kernel, so
/// pages that nothing has used cost nothing.
pub(super) fn reserve<T: bytemuck::Pod>(count: usize) -> Result<(Vec<T>, usize), EngineError> {
    let refusal = || format!("cannot reserve {} MiB for the KV cache", (count * size_of::<T>()) >> 20);
    let storage = bytemuck::allocation::try_zeroed_vec::<T>(count + CACHE_LINE);
    let storage = storage.map_err(|()| EngineError::Backend(refusal()))?;
    let start = storage.as_ptr().align_offset(CACHE_LINE);
    Ok((storage, start))
}

impl KvCache {
    pub fn new(architecture: &Architecture, blocks: usize) -> Result<Self, EngineError> {
        let (storage, mut end) = reserve(blocks * architecture.sum_cached(|it| it.kv_heads * block_len(it.head_dim)))?;
        let mut layers = Vec::new();
        for (index, layer) in architecture.layers.iter().enumerate() {
            let [heads, head_dim] = architecture.cached(index).map_or([0; 2], |it| [it.kv_heads, it.head_dim]);
            layers.push(layer.lender.map_or([end, heads, head_dim], |lender| layers[lender]));
            end += heads * blocks * block_len(head_dim);
        }
        Ok(Self { storage, blocks, layers })
    }

    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The layer's own, or its lender's.
    pub fn head(&self, layer: usize, head: usize) -> Head<&[f16]> {
        let [start, _, head_dim] = self.layers[layer];
        let length = self.blocks * block_len(head_dim);
        Head { storage: &self.storage[start + head * length..][..length], head_dim }
    }

    pub fn heads_mut(&mut self, layer: usize) -> impl Iterator<Item = Head<&mut [f16]>> + Send {
        let [start, heads, head_dim] = self.layers[layer];
        let heads = self.storage[start..].chunks_mut(self.blocks * block_len(head_dim)).take(heads);
        heads.map(move |storage| Head { storage, head_dim })
    }
}

impl Head<&[f16]> {
    /// `head_dim × BLOCK_TOKENS`.
    pub fn keys(&self, block: BlockId) -> &[f16] {
        &self.storage[block * block_len(self.head_dim)..][..self.head_dim * BLOCK_TOKENS]
    }

    /// `BLOCK_TOKENS × value_stride`.
    pub fn values(&self, block: BlockId) -> &[f16] {
        &self.storage[block * block_len(self.head_dim)..][self.head_dim * BLOCK_TOKENS..block_len(self.head_dim)]
    }
}

/// One block of a [`Head`].
pub(super) struct Block<'a> {
    storage: &'a mut [f16],
    head_dim: usize,
}

impl Block<'_> {
    /// Stores one position. A number beyond float16 becomes infinite, and so surfaces as an error.
    pub fn store(&mut self, slot: usize, key: &[f32], value: &[f32]) {
        let (keys, values) = self.storage.split_at_mut(self.head_dim * BLOCK_TOKENS);
        let row = &mut values[slot * value_stride(self.head_dim)..][..self.head_dim];
        // The value's row serves as scratch, so that the key too is converted a vector at a time.
        row.convert_from_f32_slice(key);
        keys.chunks_exact_mut(BLOCK_TOKENS).zip(&*row).for_each(|(keys, &element)| keys[slot] = element);
        row.convert_from_f32_slice(value);
    }
}

impl<'a> Head<&'a mut [f16]> {
    /// The blocks of these `ids`, which must rise.
    pub fn blocks_mut(self, ids: impl Iterator<Item = BlockId>) -> impl Iterator<Item = Block<'a>> {
        let (head_dim, mut all, mut passed) = (self.head_dim, self.storage.chunks_mut(block_len(self.head_dim)), 0);
        ids.map(move |id| {
            let storage = all.nth(id - std::mem::replace(&mut passed, id + 1)).expect("the block is in the cache");
            Block { storage, head_dim }
        })
    }

    pub fn copy(&mut self, copy: BlockCopy) {
        let [from, to] = [copy.from, copy.to].map(|block| block * block_len(self.head_dim));
        let keys = (0..self.head_dim).map(|element| (element * BLOCK_TOKENS, copy.tokens));
        let values = (self.head_dim * BLOCK_TOKENS, copy.tokens * value_stride(self.head_dim));
        for (offset, length) in keys.chain([values]) {
            self.storage.copy_within(from + offset..from + offset + length, to + offset);
        }
    }
}
