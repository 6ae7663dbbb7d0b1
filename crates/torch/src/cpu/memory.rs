//! Lends a tensor's memory to the kernels.
#![allow(unsafe_code)]

use std::slice;

use tch::{Device, Kind, Tensor};

fn address(tensor: &Tensor) -> *mut f32 {
    assert!((tensor.device(), tensor.kind()) == (Device::Cpu, Kind::Float));
    assert!(tensor.is_contiguous() && tensor.numel() > 0);
    tensor.data_ptr().cast()
}

/// For a frozen weight, an adapter that the pass has borrowed, or a tensor of the pass's own.
pub(super) fn floats(tensor: &Tensor) -> &[f32] {
    // SAFETY: the tensor holds that many floats while it is borrowed, and no other handle writes one of those three.
    unsafe { slice::from_raw_parts(address(tensor), tensor.numel()) }
}

/// For a tensor that the pass has just made.
pub(super) fn floats_mut(tensor: &mut Tensor) -> &mut [f32] {
    // SAFETY: as above, and there is no other handle on it.
    unsafe { slice::from_raw_parts_mut(address(tensor), tensor.numel()) }
}
