//! Copies between the host and the GPU. They pass through page-locked memory, from which alone they do not block.

use std::ptr::null_mut;

use bytemuck::Pod;

use super::{Address, Gpu, Stream};
use crate::Result;

/// More than a decode step sends, with a mask of 262,144 ids for each of its sequences.
const BYTES: usize = 20 << 20;

/// It must be used with one stream only, and dropped after that.
#[derive(Debug)]
pub(crate) struct Staging {
    gpu: Gpu,
    memory: *mut u8,
    /// What lies before this may still be on its way.
    used: usize,
}

// SAFETY: it owns its memory.
unsafe impl Send for Staging {}

impl Staging {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let mut memory = null_mut();
        gpu.bind()?;
        call!(driver::cuMemAllocHost_v2(&mut memory, BYTES))?;
        Ok(Self { gpu: gpu.clone(), memory: memory.cast(), used: 0 })
    }

    /// Queues a copy of `values`. It waits only if too much is on its way already.
    pub fn write<T: Pod>(&mut self, stream: &Stream, to: Address, values: &[T]) -> Result<()> {
        for (bytes, to) in bytemuck::cast_slice::<_, u8>(values).chunks(BYTES).zip((to..).step_by(BYTES)) {
            let staged = self.reserve(stream, bytes.len())?;
            // SAFETY: `reserve` gave that many bytes, which no queued copy uses.
            unsafe { staged.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            call!(driver::cuMemcpyHtoDAsync_v2(to, staged.cast(), bytes.len(), stream.handle))?;
        }
        Ok(())
    }

    /// Waits for the stream, and gives `count` values as it leaves them.
    pub fn read<T: Pod>(&mut self, stream: &Stream, from: Address, count: usize) -> Result<Vec<T>> {
        let bytes = count * size_of::<T>();
        let staged = self.reserve(stream, bytes)?;
        call!(driver::cuMemcpyDtoHAsync_v2(staged.cast(), from, bytes, stream.handle))?;
        self.wait(stream)?;
        // SAFETY: the copy into those bytes has ended.
        Ok(bytemuck::pod_collect_to_vec(unsafe { std::slice::from_raw_parts(staged, bytes) }))
    }

    pub fn wait(&mut self, stream: &Stream) -> Result<()> {
        stream.wait().map(|()| self.used = 0)
    }

    fn reserve(&mut self, stream: &Stream, bytes: usize) -> Result<*mut u8> {
        assert!(bytes <= BYTES);
        self.gpu.bind()?;
        if self.used + bytes > BYTES {
            self.wait(stream)?;
        }
        self.used += bytes;
        Ok(self.memory.wrapping_add(self.used - bytes))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        drop(self.gpu.bind().and_then(|()| call!(driver::cuMemFreeHost(self.memory.cast()))));
    }
}
