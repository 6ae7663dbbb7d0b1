//! One block of the decoder, which training and sampling both run.
//!
//! Only the products with frozen weights, and attention, are in the model's precision. The residual stream, the
//! norms and the adapter are in float32.

use tch::{Device, Kind, Tensor};
use troupe_model::{Activation, Architecture, ModelError, Norm, Projection, Stack, WeightSource};

use crate::{
    Loading,
    matmul::linear,
    send,
    weight::{self, Frozen, upload},
};

/// Adds an adapter's term to a projection's output, given the projection's input.
pub(crate) type Adapt<'a> = &'a dyn Fn(Projection, Tensor, &Tensor) -> Tensor;

/// A block's frozen weights.
#[derive(Debug)]
pub(crate) struct Block {
    /// In the order of [`Norm::ALL`].
    pub norms: Vec<Option<Tensor>>,
    /// In the order of [`Stack::ALL`].
    pub stacks: Vec<Frozen>,
    /// In the order of [`Projection::ALL`].
    pub biases: Vec<Option<Tensor>>,
    /// Those of the queries, keys and values, end to end.
    pub stacked_bias: Option<Tensor>,
}

impl Block {
    pub fn load(source: &dyn WeightSource, layer: usize, loading: Loading) -> Result<Self, ModelError> {
        let (architecture, device) = (source.architecture(), loading.device);
        let norm = |&norm: &Norm| {
            architecture.norm(layer, norm).map(|(name, width)| load_norm(source, &name, width, device)).transpose()
        };
        let bias = |&projection: &Projection| {
            architecture
                .bias(layer, projection)
                .map(|(name, width)| load_vector(source, &name, width, device))
                .transpose()
        };
        let matrix = |&projection: &Projection| {
            let shape = architecture.shape(projection);
            let weight = source.weight(&projection.weight(layer), shape)?;
            let frozen = Frozen::new(weight, shape, weight::kind(loading.precision), device);
            Ok(if loading.dequantize { Frozen::Dense(frozen.dense()) } else { frozen })
        };
        let stack =
            |stack: &Stack| Ok(Frozen::stack(&stack.parts().iter().map(matrix).collect::<Result<Vec<_>, _>>()?));
        let biases: Vec<_> = Projection::ALL.iter().map(bias).collect::<Result<_, _>>()?;
        let present: Vec<_> = biases.iter().flatten().collect();
        Ok(Self {
            norms: Norm::ALL.iter().map(norm).collect::<Result<_, _>>()?,
            stacks: Stack::ALL.iter().map(stack).collect::<Result<_, ModelError>>()?,
            stacked_bias: (!present.is_empty()).then(|| Tensor::cat(&present, 0)),
            biases,
        })
    }

    /// Another handle on its vectors, with what `each` makes of its stacks.
    pub fn map(&self, each: impl Fn(&Frozen) -> Frozen) -> Self {
        let share = |vector: &Option<Tensor>| vector.as_ref().map(Tensor::shallow_clone);
        Self {
            norms: self.norms.iter().map(share).collect(),
            stacks: self.stacks.iter().map(each).collect(),
            biases: self.biases.iter().map(share).collect(),
            stacked_bias: share(&self.stacked_bias),
        }
    }

    pub fn is_quantized(&self) -> bool {
        self.stacks.iter().any(|stack| matches!(stack, Frozen::Nf4 { .. }))
    }

    /// Its matrices in the order of [`Projection::ALL`], dequantized if need be.
    pub fn dense(&self, architecture: &Architecture) -> Vec<Tensor> {
        let mut matrices = Vec::new();
        for (stack, frozen) in Stack::ALL.iter().zip(&self.stacks) {
            let mut first = 0;
            for [rows, _] in stack.parts().iter().map(|&part| architecture.shape(part)) {
                matrices.push(frozen.rows(first, rows).dense());
                first += rows;
            }
        }
        matrices
    }

    /// Readies the block to run, which dequantizes it if need be.
    pub fn open<'a>(&'a self, architecture: &'a Architecture, adapt: Adapt<'a>) -> OpenBlock<'a> {
        OpenBlock { block: self, matrices: self.dense(architecture), architecture, adapt }
    }
}

/// What a norm multiplies by.
pub(crate) fn load_norm(
    source: &dyn WeightSource,
    name: &str,
    width: usize,
    device: Device,
) -> Result<Tensor, ModelError> {
    Ok(load_vector(source, name, width, device)? + f64::from(source.architecture().variant.norm_offset))
}

fn load_vector(source: &dyn WeightSource, name: &str, width: usize, device: Device) -> Result<Tensor, ModelError> {
    Ok(upload(&source.table(name, &[width])?, &[width], device).to_kind(Kind::Float))
}

pub(crate) fn rms_norm(architecture: &Architecture, input: &Tensor, weight: &Tensor) -> Tensor {
    input.rms_norm(weight.size(), Some(weight), f64::from(architecture.norm_epsilon))
}

/// The angles by which each token's heads rotate.
pub(crate) struct Rotation {
    cos: Tensor,
    /// Negated in the first half, to rotate without a second product.
    sin: Tensor,
}

impl Rotation {
    pub fn new(positions: &Tensor, frequencies: &[f32]) -> Self {
        let frequencies = send(frequencies, positions.device());
        let angles = positions.to_kind(Kind::Float).outer(&frequencies).unsqueeze(1);
        let (cos, sin) = (angles.cos(), angles.sin());
        Self { cos: Tensor::cat(&[&cos, &cos], -1), sin: Tensor::cat(&[&-&sin, &sin], -1) }
    }

    fn apply(&self, heads: &Tensor) -> Tensor {
        (heads * &self.cos).addcmul(&heads.roll([self.cos.size()[2] / 2], [-1]), &self.sin)
    }
}

/// A block that is ready to run. Both halves take and give the residual stream, a row for each token.
pub(crate) struct OpenBlock<'a> {
    block: &'a Block,
    matrices: Vec<Tensor>,
    architecture: &'a Architecture,
    adapt: Adapt<'a>,
}

impl OpenBlock<'_> {
    /// `mix` takes the queries, keys and values, each by token and head, and gives a row for each token.
    pub fn attention(&self, residual: &Tensor, rotation: &Rotation, mix: impl FnOnce([Tensor; 3]) -> Tensor) -> Tensor {
        let input = self.norm(Norm::AttentionInput, residual);
        let heads = |projection| self.project(projection, &input).unflatten(1, [-1, self.architecture.head_dim as i64]);
        let query = rotation.apply(&self.norm(Norm::Query, &heads(Projection::Query)));
        let key = rotation.apply(&self.norm(Norm::Key, &heads(Projection::Key)));
        let mixed = mix([query, key, heads(Projection::Value)].map(|heads| heads.to_kind(self.matrices[0].kind())));
        residual + self.norm(Norm::AttentionOutput, &self.project(Projection::Output, &mixed.to_kind(Kind::Float)))
    }

    pub fn feed_forward(&self, residual: &Tensor) -> Tensor {
        let input = self.norm(Norm::FeedForwardInput, residual);
        let gate = match self.architecture.variant.activation {
            Activation::Silu => self.project(Projection::Gate, &input).silu(),
            Activation::GeluTanh => self.project(Projection::Gate, &input).gelu("tanh"),
        };
        let inner = gate * self.project(Projection::Up, &input);
        residual + self.norm(Norm::FeedForwardOutput, &self.project(Projection::Down, &inner))
    }

    fn project(&self, projection: Projection, input: &Tensor) -> Tensor {
        let matrix = &self.matrices[projection as usize];
        let mut output = linear(&input.to_kind(matrix.kind()), matrix).to_kind(Kind::Float);
        if let Some(bias) = &self.block.biases[projection as usize] {
            output = bias + output;
        }
        (self.adapt)(projection, output, input)
    }

    /// Does nothing if the model has no such norm.
    fn norm(&self, norm: Norm, input: &Tensor) -> Tensor {
        match &self.block.norms[norm as usize] {
            Some(weight) => rms_norm(self.architecture, input, weight),
            None => input.shallow_clone(),
        }
    }
}
