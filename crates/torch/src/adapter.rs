//! The trained parameters.

use std::collections::HashMap;

use tch::{Device, Tensor};
use troupe_model::{LoraLayout, LoraPair, Projection};

use crate::unbound;

/// A LoRA adapter in float32. It is one flat tensor, so an optimizer step is a handful of operations.
#[derive(Debug)]
pub struct Adapter {
    layout: LoraLayout,
    flat: Tensor,
    /// `A` then `B` of each pair: autograd's leaves, which share the flat tensor's memory.
    matrices: Vec<Tensor>,
    /// The index of each pair, by [`LoraLayout::index`].
    pairs: HashMap<usize, usize>,
}

impl Adapter {
    /// An adapter with `values`, in `layout`'s order.
    pub fn new(layout: LoraLayout, values: &[f32], device: Device) -> Self {
        assert_eq!(values.len(), layout.parameters);
        Self::from_flat(layout, Tensor::from_slice(values).to(device))
    }

    pub(crate) fn from_flat(layout: LoraLayout, flat: Tensor) -> Self {
        let leaf = |(_, shape, range): (String, [usize; 2], std::ops::Range<usize>)| {
            let values = flat.narrow(0, range.start as i64, range.len() as i64);
            values.view(shape.map(|size| size as i64)).detach().set_requires_grad(true)
        };
        let pairs = layout.pairs.iter().map(|pair| LoraLayout::index(pair.layer, pair.projection)).zip(0..).collect();
        Self { matrices: layout.matrices().map(leaf).collect(), pairs, layout, flat }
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

    /// The same parameters on `device`, for any thread. They are a copy unless they are there already.
    #[must_use]
    pub fn on(&self, device: Device) -> Self {
        let flat = if device == self.flat.device() { self.flat.shallow_clone() } else { self.flat.to(device) };
        Self::from_flat(self.layout.clone(), flat)
    }

    /// The gradient of `loss`, flat like the parameters. The graph behind `loss` is freed.
    pub fn gradient(&self, loss: &Tensor) -> Tensor {
        let parts = Tensor::run_backward(&[loss], &self.matrices, false, false);
        Tensor::cat(&parts.iter().map(|part| part.reshape([-1])).collect::<Vec<_>>(), 0)
    }

    /// Differentiates `loss`, which runs `projections` of one layer. Adds their pairs' gradients to
    /// `total`, which is flat like the parameters, and gives those of `inputs`.
    pub(crate) fn accumulate(
        &self,
        loss: &Tensor,
        inputs: &[&Tensor],
        (layer, projections): (usize, &[Projection]),
        total: &Tensor,
    ) -> Vec<Tensor> {
        let pairs: Vec<_> = projections.iter().filter_map(|&projection| self.pair(layer, projection)).collect();
        let leaves: Vec<_> =
            pairs.iter().flat_map(|pair| &self.matrices[2 * pair..][..2]).chain(inputs.iter().copied()).collect();
        let mut gradients = Tensor::run_backward(&[loss], &leaves, false, false);
        let ranges = pairs.iter().flat_map(|&pair| [&self.layout.pairs[pair].a, &self.layout.pairs[pair].b]);
        for (range, gradient) in ranges.zip(&gradients) {
            let mut part = total.narrow(0, range.start as i64, range.len() as i64).view_as(gradient);
            part += gradient;
        }
        gradients.split_off(2 * pairs.len())
    }

    /// `output + scale · input · Aᵀ · Bᵀ`, if there is a pair on the projection, with a share `dropout` of `input` dropped.
    /// Episodes that share a prefix share its dropout masks, since the prefix runs once.
    pub(crate) fn add_to(
        &self,
        output: Tensor,
        input: &Tensor,
        (layer, projection): (usize, Projection),
        (dropout, seed): (f64, u32),
    ) -> Tensor {
        let Some(pair) = self.pair(layer, projection) else { return output };
        let (a, b) = (&self.matrices[2 * pair], &self.matrices[2 * pair + 1]);
        let kept = (dropout > 0.0).then(|| input * unbound::coin_flips(input, 1.0 - dropout, seed));
        let ranks = kept.as_ref().unwrap_or(input).mm(&a.tr());
        output.addmm(&(ranks * (self.layout.scale() / (1.0 - dropout))), &b.tr())
    }

    pub(crate) fn pair_on(&self, layer: usize, projection: Projection) -> Option<&LoraPair> {
        self.pair(layer, projection).map(|pair| &self.layout.pairs[pair])
    }

    fn pair(&self, layer: usize, projection: Projection) -> Option<usize> {
        self.pairs.get(&LoraLayout::index(layer, projection)).copied()
    }
}
