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
    /// Where the first cache line of `storage` starts.
    start: usize,
    blocks: usize,
    kv_heads: usize,
    head_dim: usize,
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

fn block_len(head_dim: usize) -> usize {
    BLOCK_TOKENS * (head_dim + value_stride(head_dim))
}

impl KvCache {
    pub fn new(architecture: &Architecture, bytes: usize) -> Result<Self, EngineError> {
        let Architecture { layers, kv_heads, head_dim, .. } = *architecture;
        let per_block = layers * kv_heads * block_len(head_dim);
        let blocks = bytes / size_of::<f16>() / per_block;
        // Zeroed memory comes straight from the kernel, so pages that no block has used cost nothing.
        let storage: Vec<f16> = bytemuck::allocation::try_zeroed_vec(blocks * per_block + CACHE_LINE)
            .map_err(|()| EngineError::Backend(format!("cannot reserve {} MiB for the KV cache", bytes >> 20)))?;
        let start = storage.as_ptr().align_offset(CACHE_LINE);
        Ok(Self { storage, start, blocks, kv_heads, head_dim })
    }

    pub fn blocks(&self) -> usize {
        self.blocks
    }

    pub fn head(&self, layer: usize, head: usize) -> Head<&[f16]> {
        let length = self.blocks * block_len(self.head_dim);
        let storage = &self.storage[self.start + (layer * self.kv_heads + head) * length..][..length];
        Head { storage, head_dim: self.head_dim }
    }

    pub fn heads_mut(&mut self, layer: usize) -> impl Iterator<Item = Head<&mut [f16]>> + Send {
        let head_dim = self.head_dim;
        let heads = self.storage[self.start..].chunks_mut(self.blocks * block_len(head_dim));
        heads.skip(layer * self.kv_heads).take(self.kv_heads).map(move |storage| Head { storage, head_dim })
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

impl Head<&mut [f16]> {
    /// Stores one position. A number beyond float16 becomes infinite, and so surfaces as an error.
    pub fn store(&mut self, block: BlockId, slot: usize, key: &[f32], value: &[f32]) {
        let (keys, values) =
            self.storage[block * block_len(self.head_dim)..].split_at_mut(self.head_dim * BLOCK_TOKENS);
        let row = &mut values[slot * value_stride(self.head_dim)..][..self.head_dim];
        // The value's row serves as scratch, so that the key too is converted a vector at a time.
        row.convert_from_f32_slice(key);
        keys.chunks_exact_mut(BLOCK_TOKENS).zip(&*row).for_each(|(keys, &element)| keys[slot] = element);
        row.convert_from_f32_slice(value);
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
