//! How the host's allocator treats tensors.

/// Makes glibc keep freed tensors for the next ones. By default it returns each to the kernel and faults
/// it in again, page by page. This holds for the main thread, which is why training runs there.
pub fn retain_freed() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (parameter, value) in [(libc::M_MMAP_MAX, 0), (libc::M_TRIM_THRESHOLD, i32::MAX), (libc::M_TOP_PAD, 64 << 20)] {
        #[allow(unsafe_code)]
        // SAFETY: `mallopt` takes two integers, and locks the allocator itself.
        unsafe {
            libc::mallopt(parameter, value)
        };
    }
}
