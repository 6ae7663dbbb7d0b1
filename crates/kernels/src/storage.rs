//! The memory of a [`crate::Strip`].
//!
//! A pass makes and drops thousands of strips, of a few sizes. Each thread keeps its last few, which are still in its
//! cache. Through the allocator, two threads that share a heap would often sleep on its lock.

use std::{cell::RefCell, collections::VecDeque, mem::take, panic};

use crate::LANES;

/// How many a thread keeps, and the most vectors in one. Larger ones are too rare to be worth their memory.
const KEPT: usize = 32;
const LARGEST_KEPT: usize = 8 << 10;

#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Vector([f32; LANES]);

thread_local!(static SPARE: RefCell<VecDeque<Vec<Vector>>> = const { RefCell::new(VecDeque::new()) });

#[derive(Debug, Default)]
pub(crate) struct Storage(Vec<Vector>);

impl Storage {
    /// It holds any numbers. If memory runs out, this unwinds with the words that libtorch's allocator would.
    pub fn new(vectors: usize) -> Self {
        let spare = SPARE.with_borrow_mut(|spare| spare.remove(spare.iter().position(|it| it.len() == vectors)?));
        let mut storage = Self(spare.unwrap_or_default());
        if storage.0.try_reserve_exact(vectors - storage.0.len()).is_err() {
            panic::resume_unwind(Box::new(String::from("can't allocate memory")));
        }
        storage.0.resize(vectors, Vector([0.0; LANES]));
        storage
    }

    #[inline]
    pub fn floats(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }

    #[inline]
    pub fn floats_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if (1..=LARGEST_KEPT).contains(&self.0.len()) {
            SPARE.with_borrow_mut(|spare| {
                spare.truncate(KEPT - 1);
                spare.push_front(take(&mut self.0));
            });
        }
    }
}
