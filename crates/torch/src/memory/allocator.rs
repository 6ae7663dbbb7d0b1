//! How the host's allocator treats tensors.

/// Makes glibc keep freed tensors for the next ones. By default it returns each to the kernel and faults
/// it in again, page by page. This holds for the main thread, which is why training runs there.
pub fn retain_freed() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (parameter, value) in [(libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, i32::MAX), (libc::M_TOP_PAD, 64 << 20)] {
        tune(parameter, value);
    }
}

/// Gives glibc one heap for each core, in place of eight. Once freed memory is kept, every heap stays at its own
/// peak, and no more than `cores` are in use at once. Call it before any thread starts, since no heap is closed.
pub fn limit_heaps(cores: usize) {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    tune(libc::M_ARENA_MAX, cores.try_into().unwrap_or(i32::MAX));
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn tune(parameter: i32, value: i32) {
    #[allow(unsafe_code)]
    // SAFETY: `mallopt` takes two integers, and locks the allocator itself.
    unsafe {
        libc::mallopt(parameter, value)
    };
}
