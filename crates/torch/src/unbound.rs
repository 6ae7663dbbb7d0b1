//! The Rust side of `unbound.cpp`. Like tch's own calls, these panic with libtorch's message.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char},
    ptr::null_mut,
};

use tch::Tensor;
use torch_sys::C_tensor;

/// Sequences that lie end to end, each with its last query at its last key.
#[repr(C)]
pub(crate) struct Chains<'a> {
    /// Where each starts, and then their end, in 32 bits.
    pub query_starts: Handle<'a>,
    pub key_starts: Handle<'a>,
    pub most_queries: i64,
    pub most_keys: i64,
    /// 0 for none. Only flash attention takes one.
    pub window: i64,
    pub scale: f64,
    /// If not, it is the memory-efficient kernel, for which keys and values must have as many heads as queries.
    pub flash: bool,
}

/// A borrowed tensor, as C++ takes it.
#[repr(transparent)]
pub(crate) struct Handle<'a>(*const C_tensor, std::marker::PhantomData<&'a Tensor>);

impl<'a> From<&'a Tensor> for Handle<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self(tensor.as_ptr(), std::marker::PhantomData)
    }
}

type Outputs<const N: usize> = [*mut C_tensor; N];

// Each reads and writes as many tensors as these types say.
unsafe extern "C" {
    safe fn troupe_avoid_cudnn();
    safe fn troupe_empty_cache(out: &mut Outputs<0>) -> *mut c_char;
    safe fn troupe_pin(out: &mut Outputs<1>, inputs: &[Handle; 1]) -> *mut c_char;
    safe fn troupe_coin_flips(out: &mut Outputs<1>, inputs: &[Handle; 1], chance: f64, seed: u64) -> *mut c_char;
    safe fn troupe_attend(out: &mut Outputs<4>, inputs: &[Handle; 3], chains: &Chains) -> *mut c_char;
    safe fn troupe_attend_backward(out: &mut Outputs<3>, inputs: &[Handle; 8], chains: &Chains) -> *mut c_char;
}

/// Keeps libtorch's attention from cuDNN, which plans anew for every length.
pub(crate) fn avoid_cudnn() {
    troupe_avoid_cudnn();
}

/// Gives back to the driver what libtorch holds of a GPU and does not use.
pub(crate) fn empty_cache() {
    let [] = receive(|out| troupe_empty_cache(out));
}

/// A copy in page-locked memory.
pub(crate) fn pin(tensor: &Tensor) -> Tensor {
    let [pinned] = receive(|out| troupe_pin(out, &[tensor.into()]));
    pinned
}

/// A boolean for each element of `like`, true with this `chance`, and fixed by `seed`.
pub(crate) fn coin_flips(like: &Tensor, chance: f64, seed: u32) -> Tensor {
    let [flips] = receive(|out| troupe_coin_flips(out, &[like.into()], chance, seed.into()));
    flips
}

/// Takes the queries, keys and values by token and head. Gives the output, and three tensors for its gradient.
pub(crate) fn attend(heads: &[Tensor; 3], chains: &Chains) -> [Tensor; 4] {
    receive(|out| troupe_attend(out, &heads.each_ref().map(Handle::from), chains))
}

/// The gradients of `heads`, from all that [`attend`] gave and the gradient at its output.
pub(crate) fn attend_backward(
    heads: &[Tensor; 3],
    forward: &[Tensor; 4],
    upstream: &Tensor,
    chains: &Chains,
) -> [Tensor; 3] {
    let ([query, key, value], [mixed, log_totals, seed, offset]) = (heads, forward);
    let inputs = [query, key, value, mixed, log_totals, seed, offset, upstream].map(Handle::from);
    receive(|out| troupe_attend_backward(out, &inputs, chains))
}

fn receive<const N: usize>(call: impl FnOnce(&mut Outputs<N>) -> *mut c_char) -> [Tensor; N] {
    let mut outputs = [null_mut(); N];
    let error = call(&mut outputs);
    if !error.is_null() {
        // SAFETY: it is a string from `strdup`.
        let message = unsafe { CStr::from_ptr(error) }.to_string_lossy().into_owned();
        // SAFETY: and it is ours to free.
        unsafe { libc::free(error.cast()) };
        panic!("{message}");
    }
    // SAFETY: each is a new `at::Tensor`, as tch's own are.
    outputs.map(|tensor| unsafe { Tensor::from_ptr(tensor) })
}
