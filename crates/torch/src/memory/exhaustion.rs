//! tch reports a failed allocation by panicking. This turns that panic, and no other, into an error.

use std::{
    any::Any,
    cell::Cell,
    panic::{self, AssertUnwindSafe},
    sync::{
        Once,
        atomic::{AtomicBool, Ordering},
    },
};

/// How the CUDA allocator, cuBLAS, the CPU allocator, oneDNN and C++ itself say it.
const PHRASES: [&str; 7] = [
    "out of memory",
    // On MIG the allocator asks NVML who holds the memory, for that very message, and is refused.
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "can't allocate memory",
    "could not allocate",
    "std::bad_alloc",
    // oneDNN found no room for a kernel's code. The message goes on if it is the kernel that is unsupported.
    "could not create a primitive\"",
];

/// The device could not hold a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the device ran out of memory")]
pub struct OutOfMemory;

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
}

static RAN_OUT: AtomicBool = AtomicBool::new(false);

/// Whether memory has ever run out in this process.
pub(crate) fn ran_out() -> bool {
    RAN_OUT.load(Ordering::Relaxed)
}

/// Runs `work`. If that runs out of memory, its tensors are freed. It must leave nothing half changed when it does.
pub fn within<T>(work: impl FnOnce() -> T) -> Result<T, OutOfMemory> {
    static QUIET: Once = Once::new();
    QUIET.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !(CATCHING.get() && is_exhaustion(panic.payload())) {
                report(panic);
            }
        }));
    });
    let outer = CATCHING.replace(true);
    // A panic inside `no_grad` would leave gradients off; this puts the mode back.
    let outcome = tch::with_grad(|| panic::catch_unwind(AssertUnwindSafe(work)));
    CATCHING.set(outer);
    outcome.map_err(|payload| {
        if !is_exhaustion(&*payload) {
            panic::resume_unwind(payload);
        }
        RAN_OUT.store(true, Ordering::Relaxed);
        OutOfMemory
    })
}

fn is_exhaustion(payload: &(dyn Any + Send)) -> bool {
    // The message has been through `Debug`, which may escape an apostrophe.
    payload
        .downcast_ref::<String>()
        .is_some_and(|text| PHRASES.iter().any(|phrase| text.replace('\\', "").contains(phrase)))
}

#[cfg(test)]
mod tests {
    use tch::{Device, Kind, Tensor};

    use super::*;

    #[test]
    fn only_a_failed_allocation_is_caught_and_gradients_stay_on() {
        let options = (Kind::Float, Device::Cpu);
        assert_eq!(within(|| tch::no_grad(|| Tensor::empty([1 << 50], options))).unwrap_err(), OutOfMemory);
        assert!((Tensor::ones([1], options).set_requires_grad(true) * 2.0).requires_grad());
        let on_mig = r#"NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":1"#;
        assert!(within(|| panic!("{:?}", Err::<(), _>(on_mig))).is_err());
        assert!(panic::catch_unwind(|| within(|| Tensor::ones([2], options) + Tensor::ones([3], options))).is_err());
    }
}
