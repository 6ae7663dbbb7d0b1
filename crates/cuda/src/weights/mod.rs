//! Where a model's frozen weights lie on the GPU. A layer is a mixer, which looks across tokens, and a feed-forward.

mod upload;

use troupe_model::{Architecture, Norm, Stack};

pub(crate) use self::upload::upload;
use crate::Address;

/// A stack's weights, row-major.
#[derive(Clone, Copy, Debug)]
pub enum Matrix {
    /// In 16 bits.
    Dense(Address),
    /// The codes, and a float32 scale for each 64 weights of a row.
    Nf4([Address; 2]),
}

/// A stack of one layer.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Linear {
    pub layer: usize,
    pub stack: Stack,
    pub matrix: Matrix,
    pub outputs: usize,
    pub inputs: usize,
}

/// What lies around a mixer, and around a feed-forward's gate. Norms are float32.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    /// On the residual stream.
    pub input_norm: Address,
    /// From that.
    pub inlet: Linear,
    /// Back to its width.
    pub outlet: Linear,
    /// Before it joins the stream, or 0.
    pub output_norm: Address,
}

/// What looks across tokens.
#[derive(Clone, Copy, Debug)]
pub enum Mixer {
    /// Rotary grouped-query attention.
    Attention(Attention),
}

/// Attention's own weights, in float32. Each is 0 if the model has none.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Attention {
    /// Of the whole stack.
    pub bias: Address,
    pub query_norm: Address,
    pub key_norm: Address,
    pub window: Option<usize>,
}

/// One block of the decoder.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Layer {
    pub mixer: (Frame, Mixer),
    pub feed_forward: Frame,
}

impl Layer {
    /// From its weights, in the orders of [`Stack::ALL`] and [`Norm::ALL`].
    pub fn new(
        architecture: &Architecture,
        layer: usize,
        stacks: [Matrix; 4],
        norms: [Address; 6],
        bias: Address,
    ) -> Self {
        let norm = |norm: Norm| norms[norm as usize];
        let linear = |stack: Stack| {
            let [outputs, inputs] = architecture.stacked_shape(stack);
            Linear { layer, stack, matrix: stacks[stack as usize], outputs, inputs }
        };
        let frame = |input, inlet, outlet, output| Frame {
            input_norm: norm(input),
            inlet: linear(inlet),
            outlet: linear(outlet),
            output_norm: norm(output),
        };
        let window = architecture.window(layer).map(|window| window.size);
        let attention = Attention { bias, query_norm: norm(Norm::Query), key_norm: norm(Norm::Key), window };
        Self {
            mixer: (
                frame(Norm::AttentionInput, Stack::QueryKeyValue, Stack::Output, Norm::AttentionOutput),
                Mixer::Attention(attention),
            ),
            feed_forward: frame(Norm::FeedForwardInput, Stack::GateUp, Stack::Down, Norm::FeedForwardOutput),
        }
    }
}

/// A whole model. It owns none of the memory.
#[derive(Clone, Debug)]
pub struct Weights {
    /// What it computes.
    pub architecture: Architecture,
    /// In 16 bits, like the head.
    pub embedding: Address,
    /// The blocks.
    pub layers: Vec<Layer>,
    /// In float32.
    pub final_norm: Address,
    /// The vocabulary projection.
    pub head: Address,
}

impl Weights {
    /// As a model of `architecture`, which may have fewer layers, other windows and no biases.
    pub(crate) fn abridged(&self, architecture: Architecture) -> Self {
        let mut layers = self.layers[..architecture.layers].to_vec();
        for (index, Layer { mixer: (_, Mixer::Attention(attention)), .. }) in layers.iter_mut().enumerate() {
            attention.window = architecture.window(index).map(|window| window.size);
            attention.bias *= Address::from(architecture.variant.biases);
        }
        Self { architecture, layers, ..*self }
    }
}
