//! The transformer on libtorch, with LoRA. The learner trains it, and a GPU actor samples from it.

mod adapter;
mod attention;
mod block;
mod cpu;
mod hardware;
mod head;
mod matmul;
pub mod memory;
mod pass;
mod sampler;
mod transformer;
mod tree;
mod weight;

pub use adapter::Adapter;
pub use hardware::{Hardware, gpu_precision};
pub use head::{Distribution, Scores, Support, Target};
pub use pass::Backward;
pub use sampler::TorchBackend;
pub use transformer::{Loading, Transformer};
pub use tree::{PrefixTree, common_prefix};

use tch::{Device, Kind, Tensor};

/// A tensor of indices on `device`.
pub fn indices(values: impl IntoIterator<Item = usize>, device: Device) -> Tensor {
    Tensor::from_slice(&values.into_iter().map(|value| value as i64).collect::<Vec<_>>()).to(device)
}

/// A tensor's values, flattened, on the host.
pub fn to_vec(tensor: &Tensor) -> Vec<f32> {
    let mut values = vec![0.0; tensor.numel()];
    tensor.detach().to_kind(Kind::Float).copy_data(&mut values, tensor.numel());
    values
}
