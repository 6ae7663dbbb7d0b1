//! The transformer on libtorch, with LoRA. The learner trains it, and a GPU actor samples from it.
//! It must not know the objective.

mod adapter;
mod attention;
mod block;
mod cores;
mod cpu;
mod delta;
mod hardware;
mod head;
mod matmul;
pub mod memory;
mod pass;
mod plain;
mod sampler;
mod transformer;
mod tree;
mod tuned;
mod unbound;
mod weight;

pub use adapter::Adapter;
pub use hardware::Hardware;
pub use head::{Distribution, Scores, Support, Target};
pub use pass::Backward;
pub use sampler::TorchBackend;
pub use transformer::{Loading, Transformer};
pub use tree::PrefixTree;
pub use troupe_engine::common_prefix;

use half::bf16;
use tch::{Device, Kind, Tensor, kind::Element};

/// `values` on `device`. Unlike tch's own copy, it does not wait for the work that a GPU has queued.
pub fn send<T: Element>(values: &[T], device: Device) -> Tensor {
    let host = Tensor::from_slice(values);
    if device.is_cuda() { unbound::pin(&host) } else { host }.to_device_(device, T::KIND, true, false)
}

/// A tensor of indices on `device`.
pub fn indices(values: impl IntoIterator<Item = usize>, device: Device) -> Tensor {
    send(&values.into_iter().map(|value| value as i64).collect::<Vec<_>>(), device)
}

/// A tensor's values, flattened, on the host. It waits for them.
pub fn to_vec(tensor: &Tensor) -> Vec<f32> {
    let mut values = vec![0.0; tensor.numel()];
    tensor.detach().to_kind(Kind::Float).to(Device::Cpu).copy_data(&mut values, tensor.numel());
    values
}

/// The same, rounded as actors receive an adapter.
pub fn to_bf16(tensor: &Tensor) -> Vec<bf16> {
    let mut values = vec![bf16::ZERO; tensor.numel()];
    // As bytes, because tch takes `bf16` for float16.
    tensor.to_kind(Kind::BFloat16).copy_data_u8(bytemuck::cast_slice_mut(&mut values), tensor.numel());
    values
}

/// Blocks until libtorch's work on the device of `tensor` is done. Unlike a wait for the whole GPU, it leaves a sampler
/// free to record its graphs.
pub fn wait_for(tensor: &Tensor) {
    to_vec(&tensor.view([-1]).narrow(0, 0, 1));
}
