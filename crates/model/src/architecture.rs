//! The one description of a model that both the learner and the engine compute from.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Config, ModelError};

/// The name of the token embedding.
pub const EMBEDDING: &str = "model.embed_tokens.weight";
/// The name of the norm before the vocabulary projection.
pub const FINAL_NORM: &str = "model.norm.weight";

/// A decoder with RMS norms, rotary grouped-query attention and a gated feed-forward.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Architecture {
    /// Rows of the embedding, which may outnumber the tokenizer's tokens.
    pub vocab: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Width inside the feed-forward.
    pub intermediate: usize,
    /// Number of blocks.
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads, each serving consecutive query heads.
    pub kv_heads: usize,
    /// Width of a head.
    pub head_dim: usize,
    /// Added to the mean square in every norm.
    pub norm_epsilon: f32,
    /// Radians per position by which elements `i` and `i + head_dim / 2` of a head rotate.
    pub rope_frequencies: Vec<f32>,
    /// The longest context that the model supports.
    pub max_positions: usize,
    /// Whether the embedding is also the vocabulary projection.
    pub tied: bool,
    /// Where it departs from Llama.
    pub variant: Variant,
}

/// What Qwen and Gemma do that Llama does not.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Variant {
    /// The query, key and value projections have biases.
    pub biases: bool,
    /// Each head's query and key are normalized before they rotate.
    pub head_norms: bool,
    /// The outputs of attention and of the feed-forward are normalized before they join the residual stream.
    pub output_norms: bool,
    /// Added to every norm's stored weight.
    pub norm_offset: f32,
    /// Of the feed-forward's gate.
    pub activation: Activation,
    /// Multiplies the embedding.
    pub embedding_scale: Option<f32>,
    /// Multiplies attention's scores, in place of `head_dim` to the power −½.
    pub attention_scale: Option<f32>,
    /// The layers that see only recent positions.
    pub window: Option<Window>,
    /// The decoder is the text tower of a multimodal model, which changes its modules' names.
    pub text_tower: bool,
}

/// The function on a feed-forward's gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activation {
    /// `x · σ(x)`.
    #[default]
    Silu,
    /// GELU, in its tanh form.
    GeluTanh,
}

/// Sliding-window attention.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    /// How many positions a token sees, its own included.
    pub size: usize,
    /// The layers that slide.
    pub layers: Vec<usize>,
    /// Theirs, in place of [`Architecture::rope_frequencies`].
    pub rope_frequencies: Vec<f32>,
}

/// A norm of a block, by what it is applied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Norm {
    AttentionInput,
    FeedForwardInput,
    AttentionOutput,
    FeedForwardOutput,
    Query,
    Key,
}

impl Norm {
    /// All of them, each at the index of its discriminant.
    pub const ALL: [Self; 6] = [
        Self::AttentionInput,
        Self::FeedForwardInput,
        Self::AttentionOutput,
        Self::FeedForwardOutput,
        Self::Query,
        Self::Key,
    ];
}

/// A linear layer of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Projection {
    Query,
    Key,
    Value,
    Output,
    Gate,
    Up,
    Down,
}

impl Projection {
    /// All of them, each at the index of its discriminant.
    pub const ALL: [Self; 7] = [Self::Query, Self::Key, Self::Value, Self::Output, Self::Gate, Self::Up, Self::Down];

    /// The module's own name in transformers.
    pub fn name(self) -> &'static str {
        ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"][self as usize]
    }

    /// The projection whose module is called `name`.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|projection| projection.name() == name)
    }

    /// The module's full path in `layer`.
    pub fn module(self, layer: usize) -> String {
        let parent = if matches!(self, Self::Gate | Self::Up | Self::Down) { "mlp" } else { "self_attn" };
        format!("model.layers.{layer}.{parent}.{}", self.name())
    }

    /// The name of its weight in `layer`.
    pub fn weight(self, layer: usize) -> String {
        format!("{}.weight", self.module(layer))
    }
}

/// Projections that read the same input, with their matrices one above the other, so that they are one product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Stack {
    QueryKeyValue,
    Output,
    GateUp,
    Down,
}

impl Stack {
    /// All of them, each at the index of its discriminant.
    pub const ALL: [Self; 4] = [Self::QueryKeyValue, Self::Output, Self::GateUp, Self::Down];

    /// Its projections, from the top.
    pub fn parts(self) -> &'static [Projection] {
        &Projection::ALL[[0..3, 3..4, 4..6, 6..7][self as usize].clone()]
    }
}

impl Architecture {
    /// Reads `config.json` in `folder`. Whatever it asks for that Troupe cannot compute is an error.
    pub fn read(folder: &Path) -> Result<Self, ModelError> {
        Config::read(folder).map(|config| config.architecture)
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        let sizes = [self.vocab, self.hidden, self.intermediate, self.layers, self.heads, self.kv_heads, self.head_dim];
        if sizes.iter().any(|size| !(1..=1 << 22).contains(size)) || self.head_dim > MAX_HEAD_DIM {
            Err("a size of the model is zero or far too large".into())
        } else if !self.heads.is_multiple_of(self.kv_heads) {
            Err(format!("{} attention heads cannot share {} key-value heads", self.heads, self.kv_heads))
        } else if self.head_dim != 2 * self.rope_frequencies.len() {
            Err(format!("rotary embeddings need an even head size, not {}", self.head_dim))
        } else if (self.variant.window.as_ref())
            .is_some_and(|window| window.size == 0 || window.rope_frequencies.len() != self.rope_frequencies.len())
        {
            Err("the sliding window is empty, or does not fit the heads".into())
        } else if self.max_positions == 0 {
            Err("max_position_embeddings must be at least 1".into())
        } else if !(0.0..f32::INFINITY).contains(&self.norm_epsilon) {
            Err(format!("rms_norm_eps must be finite and 0 or more, not {}", self.norm_epsilon))
        } else if !self.constants().all(f32::is_finite) {
            Err("a scale or a rotary frequency of the model is not finite".into())
        } else {
            Ok(())
        }
    }

    fn constants(&self) -> impl Iterator<Item = f32> {
        let Variant { norm_offset, embedding_scale, attention_scale, window, .. } = &self.variant;
        let frequencies = window.iter().flat_map(|window| &window.rope_frequencies).chain(&self.rope_frequencies);
        frequencies.chain([norm_offset]).chain(embedding_scale).chain(attention_scale).copied()
    }

    /// A projection's outputs and inputs.
    pub fn shape(&self, projection: Projection) -> [usize; 2] {
        match projection {
            Projection::Query => [self.heads * self.head_dim, self.hidden],
            Projection::Key | Projection::Value => [self.kv_heads * self.head_dim, self.hidden],
            Projection::Output => [self.hidden, self.heads * self.head_dim],
            Projection::Gate | Projection::Up => [self.intermediate, self.hidden],
            Projection::Down => [self.hidden, self.intermediate],
        }
    }

    /// A stack's outputs and inputs.
    pub fn stacked_shape(&self, stack: Stack) -> [usize; 2] {
        [stack.parts().iter().map(|&part| self.shape(part)[0]).sum(), self.shape(stack.parts()[0])[1]]
    }

    /// The first two blocks, of which one has a short window if any block slides. A few tokens through those meet
    /// every kind and shape of operation that the whole model has, and gather too little rounding to hide a fault.
    #[must_use]
    pub fn abridged(&self) -> Self {
        let window = self.variant.window.clone().map(|window| Window { size: 7, layers: vec![0], ..window });
        Self { layers: self.layers.min(2), variant: Variant { window, ..self.variant.clone() }, ..self.clone() }
    }

    /// The name of the vocabulary projection's weight.
    pub fn head(&self) -> &'static str {
        if self.tied { EMBEDDING } else { "lm_head.weight" }
    }

    /// The name and width of one of `layer`'s norms, if the model has it.
    pub fn norm(&self, layer: usize, norm: Norm) -> Option<(String, usize)> {
        let Variant { head_norms, output_norms, .. } = self.variant;
        let named = |module: &str| format!("model.layers.{layer}.{module}.weight");
        let post_attention = named("post_attention_layernorm");
        match norm {
            Norm::AttentionInput => Some((named("input_layernorm"), self.hidden)),
            Norm::FeedForwardInput if output_norms => Some((named("pre_feedforward_layernorm"), self.hidden)),
            Norm::FeedForwardInput => Some((post_attention, self.hidden)),
            Norm::AttentionOutput => output_norms.then_some((post_attention, self.hidden)),
            Norm::FeedForwardOutput => output_norms.then(|| (named("post_feedforward_layernorm"), self.hidden)),
            Norm::Query => head_norms.then(|| (named("self_attn.q_norm"), self.head_dim)),
            Norm::Key => head_norms.then(|| (named("self_attn.k_norm"), self.head_dim)),
        }
    }

    /// The name and width of a projection's bias in `layer`, if it has one.
    pub fn bias(&self, layer: usize, projection: Projection) -> Option<(String, usize)> {
        let biased =
            self.variant.biases && matches!(projection, Projection::Query | Projection::Key | Projection::Value);
        biased.then(|| (format!("{}.bias", projection.module(layer)), self.shape(projection)[0]))
    }

    /// The window of `layer`, if it slides.
    pub fn window(&self, layer: usize) -> Option<&Window> {
        self.variant.window.as_ref().filter(|window| window.layers.contains(&layer))
    }

    /// What attention's scores are multiplied by.
    pub fn attention_scale(&self) -> f32 {
        self.variant.attention_scale.unwrap_or((self.head_dim as f32).sqrt().recip())
    }

    /// The number of weights in the projections of one block.
    pub fn block_weights(&self) -> usize {
        Projection::ALL.iter().map(|&projection| self.shape(projection).iter().product::<usize>()).sum()
    }

    /// The name and shape of every weight that multiplies activations, the vocabulary projection included.
    pub fn matrices(&self) -> impl Iterator<Item = (String, [usize; 2])> {
        (0..self.layers)
            .flat_map(|layer| Projection::ALL.map(|projection| (projection.weight(layer), self.shape(projection))))
            .chain([(self.head().to_owned(), [self.vocab, self.hidden])])
    }

    /// The name and shape of every other weight: the norms, the biases and the embedding.
    pub fn tables(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        let of_block = |layer| {
            let biases = Projection::ALL.map(|projection| self.bias(layer, projection));
            Norm::ALL.map(|norm| self.norm(layer, norm)).into_iter().chain(biases).flatten()
        };
        (0..self.layers)
            .flat_map(of_block)
            .chain([(FINAL_NORM.to_owned(), self.hidden)])
            .map(|(name, width)| (name, vec![width]))
            .chain([(EMBEDDING.to_owned(), vec![self.vocab, self.hidden])])
    }
}

pub(crate) const MAX_HEAD_DIM: usize = 4096;
