//! The trained parameters.

use half::bf16;
use tch::{Device, Kind, Tensor};
use troupe_model::{LoraLayout, Projection};

/// A LoRA adapter in float32. It is one flat tensor, so an optimizer step is a handful of operations.
#[derive(Debug)]
pub struct Adapter {
    layout: LoraLayout,
    flat: Tensor,
    /// `A` then `B` of each pair: autograd's leaves, which share the flat tensor's memory.
    matrices: Vec<Tensor>,
}

impl Adapter {
    /// An adapter with `values`, in `layout`'s order.
    pub fn new(layout: LoraLayout, values: &[f32], device: Device) -> Self {
        assert_eq!(values.len(), layout.parameters);
        let flat = Tensor::from_slice(values).to(device);
        let leaf = |(_, shape, range): (String, [usize; 2], std::ops::Range<usize>)| {
            let values = flat.narrow(0, range.start as i64, range.len() as i64);
            values.view(shape.map(|size| size as i64)).detach().set_requires_grad(true)
        };
        Self { matrices: layout.matrices().map(leaf).collect(), layout, flat }
    }

    /// PEFT's start, from `uniforms` in [0, 1): `A` within ±1/√inputs and `B` zero, so the policy is the base model.
    pub fn untrained(layout: LoraLayout, mut uniforms: impl Iterator<Item = f32>, device: Device) -> Self {
        let mut values = vec![0.0; layout.parameters];
        for pair in &layout.pairs {
            let bound = (pair.inputs as f32).sqrt().recip();
            values[pair.a.clone()]
                .iter_mut()
                .zip(&mut uniforms)
                .for_each(|(value, u)| *value = (2.0 * u - 1.0) * bound);
        }
        Self::new(layout, &values, device)
    }

    /// Its shape.
    pub fn layout(&self) -> &LoraLayout {
        &self.layout
    }

    /// Every parameter.
    pub fn flat(&self) -> &Tensor {
        &self.flat
    }

    /// Every parameter, to be updated in place.
    pub fn flat_mut(&mut self) -> &mut Tensor {
        &mut self.flat
    }

    /// Every parameter, rounded as actors receive it.
    pub fn to_bf16(&self) -> Vec<bf16> {
        let mut values = vec![bf16::ZERO; self.layout.parameters];
        // As bytes, because tch takes `bf16` for float16.
        self.flat.to_kind(Kind::BFloat16).copy_data_u8(bytemuck::cast_slice_mut(&mut values), self.layout.parameters);
        values
    }

    /// The gradient of `loss`, flat like the parameters. The graph behind `loss` is freed.
    pub fn gradient(&self, loss: &Tensor) -> Tensor {
        let parts = Tensor::run_backward(&[loss], &self.matrices, false, false);
        Tensor::cat(&parts.iter().map(|part| part.reshape([-1])).collect::<Vec<_>>(), 0)
    }

    /// `base + scale · input · Aᵀ · Bᵀ`.
    pub(crate) fn add_to(&self, base: &Tensor, input: &Tensor, layer: usize, projection: Projection) -> Tensor {
        let index = 2 * LoraLayout::index(layer, projection);
        let (a, b) = (&self.matrices[index], &self.matrices[index + 1]);
        base.addmm(&(input.mm(&a.tr()) * self.layout.scale()), &b.tr())
    }
}
