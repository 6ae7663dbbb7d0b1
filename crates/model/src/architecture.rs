//! The one description of a model that both the learner and the engine compute from.

use std::{f32::consts::TAU, fs, path::Path};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::ModelError;

/// The name of the token embedding.
pub const EMBEDDING: &str = "model.embed_tokens.weight";
/// The name of the norm before the vocabulary projection.
pub const FINAL_NORM: &str = "model.norm.weight";

/// A Llama decoder: RMS norms, rotary grouped-query attention and a gated SiLU feed-forward.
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

impl Architecture {
    /// Reads `config.json` in `folder`. Whatever it asks for that Troupe cannot compute is an error.
    pub fn read(folder: &Path) -> Result<Self, ModelError> {
        let path = folder.join("config.json");
        let text = fs::read_to_string(&path).map_err(|error| ModelError::new(&path, error))?;
        Self::parse(&text).map_err(|problem| ModelError::new(&path, problem))
    }

    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}');
        let fields: Map<String, Value> = serde_json::from_str(text).map_err(|error| error.to_string())?;
        refuse_unsupported(&fields, text)?;
        let config: LlamaConfig = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let head_dim = config.head_dim.or(config.hidden_size.checked_div(config.num_attention_heads)).unwrap_or(0);
        let architecture = Self {
            vocab: config.vocab_size,
            hidden: config.hidden_size,
            intermediate: config.intermediate_size,
            layers: config.num_hidden_layers,
            heads: config.num_attention_heads,
            kv_heads: config.num_key_value_heads.unwrap_or(config.num_attention_heads),
            head_dim,
            norm_epsilon: config.rms_norm_eps.unwrap_or(1e-6),
            rope_frequencies: config.rope_frequencies(head_dim.min(MAX_HEAD_DIM))?,
            max_positions: config.max_position_embeddings.unwrap_or(2048),
            tied: config.tie_word_embeddings.unwrap_or(false),
        };
        architecture.validate().map(|()| architecture)
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        let sizes = [self.vocab, self.hidden, self.intermediate, self.layers, self.heads, self.kv_heads, self.head_dim];
        if sizes.iter().any(|size| !(1..=1 << 22).contains(size)) || self.head_dim > MAX_HEAD_DIM {
            Err("a size of the model is zero or far too large".into())
        } else if !self.heads.is_multiple_of(self.kv_heads) {
            Err(format!("{} attention heads cannot share {} key-value heads", self.heads, self.kv_heads))
        } else if self.head_dim != 2 * self.rope_frequencies.len() {
            Err(format!("rotary embeddings need an even head size, not {}", self.head_dim))
        } else {
            Ok(())
        }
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

    /// The name of the vocabulary projection's weight.
    pub fn head(&self) -> &'static str {
        if self.tied { EMBEDDING } else { "lm_head.weight" }
    }

    /// The names of the norms before `layer`'s attention and before its feed-forward.
    pub fn block_norms(layer: usize) -> [String; 2] {
        ["input_layernorm", "post_attention_layernorm"].map(|norm| format!("model.layers.{layer}.{norm}.weight"))
    }

    /// The name and shape of every weight that multiplies activations, the vocabulary projection included.
    pub fn matrices(&self) -> impl Iterator<Item = (String, [usize; 2])> {
        (0..self.layers)
            .flat_map(|layer| Projection::ALL.map(|projection| (projection.weight(layer), self.shape(projection))))
            .chain([(self.head().to_owned(), [self.vocab, self.hidden])])
    }

    /// The name and shape of every weight that is looked up or scales: the norms and the embedding.
    pub fn tables(&self) -> impl Iterator<Item = (String, Vec<usize>)> {
        (0..self.layers)
            .flat_map(Self::block_norms)
            .chain([FINAL_NORM.to_owned()])
            .map(|name| (name, vec![self.hidden]))
            .chain([(EMBEDDING.to_owned(), vec![self.vocab, self.hidden])])
    }
}

const MAX_HEAD_DIM: usize = 4096;

fn refuse_unsupported(fields: &Map<String, Value>, text: &str) -> Result<(), String> {
    let refuse = |key: &str, supported: &str| {
        let line = text.lines().position(|line| line.contains(&format!("\"{key}\"")));
        let place = line.map(|index| format!("line {}: ", index + 1)).unwrap_or_default();
        let found = fields.get(key).unwrap_or(&Value::Null);
        Err(format!("{place}{key} {found} is not supported; Troupe trains {supported}"))
    };
    if fields.get("model_type").is_none_or(|kind| kind != "llama") {
        return refuse("model_type", "\"llama\" models, such as SmolLM2 and Llama 3");
    }
    let only: [(&str, Value, &str); 8] = [
        ("architectures", ["LlamaForCausalLM"].into(), "LlamaForCausalLM"),
        ("hidden_act", "silu".into(), "models that use \"silu\""),
        ("attention_bias", false.into(), "models without biases"),
        ("mlp_bias", false.into(), "models without biases"),
        ("rope_interleaved", false.into(), "models that rotate the two halves of a head"),
        ("partial_rotary_factor", 1.0.into(), "models that rotate the whole head"),
        ("sliding_window", Value::Null, "models with full attention"),
        ("quantization_config", Value::Null, "float32, float16 and bfloat16 checkpoints"),
    ];
    match only.iter().find(|(key, usual, _)| fields.get(*key).is_some_and(|value| !value.is_null() && value != usual)) {
        Some((key, _, supported)) => refuse(key, supported),
        None => Ok(()),
    }
}

#[derive(Deserialize)]
struct LlamaConfig {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f32>,
    max_position_embeddings: Option<usize>,
    tie_word_embeddings: Option<bool>,
    // transformers 4 writes the first two, and transformers 5 the third.
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    rope_parameters: Option<Rope>,
}

#[derive(Clone, Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    partial_rotary_factor: Option<f32>,
}

impl LlamaConfig {
    fn rope_frequencies(&self, head_dim: usize) -> Result<Vec<f32>, String> {
        let rope = self.rope_scaling.clone().or_else(|| self.rope_parameters.clone()).unwrap_or_default();
        if rope.partial_rotary_factor.is_some_and(|share| share != 1.0) {
            return Err(
                "partial_rotary_factor is not supported; Troupe trains models that rotate the whole head".into()
            );
        }
        let theta = rope.rope_theta.or(self.rope_theta).unwrap_or(10_000.0);
        let plain = (0..head_dim / 2).map(|i| theta.powf((2 * i) as f32 / head_dim as f32).recip());
        match rope.rope_type.or(rope.r#type).as_deref() {
            None | Some("default") => Ok(plain.collect()),
            Some("llama3") => {
                let (Some(factor), Some(low), Some(high), Some(original)) =
                    (rope.factor, rope.low_freq_factor, rope.high_freq_factor, rope.original_max_position_embeddings)
                else {
                    return Err("the \"llama3\" RoPE scaling lacks one of its four parameters".into());
                };
                // Slow rotations are stretched by `factor`, fast ones are kept, and those between are blended.
                let kept = |frequency: f32| ((original * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                Ok(plain.map(|frequency| frequency * (kept(frequency) + (1.0 - kept(frequency)) / factor)).collect())
            }
            Some(other) => Err(format!("RoPE type \"{other}\" is not supported; \"default\" and \"llama3\" are")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(extra: &str) -> Result<Architecture, String> {
        Architecture::parse(&format!(
            r#"{{"model_type": "llama", "vocab_size": 9, "hidden_size": 32, "intermediate_size": 8,
            "num_hidden_layers": 1, "num_attention_heads": 2 {extra}}}"#
        ))
    }

    #[test]
    fn both_generations_of_config_agree() {
        let new = parse(r#", "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}"#).unwrap();
        assert_eq!(parse(r#", "rope_theta": 500, "rope_scaling": null"#).unwrap(), new);
        assert_ne!(parse("").unwrap(), new);
    }

    #[test]
    fn llama3_frequencies_match_transformers() {
        let scaled = parse(
            r#", "rope_theta": 500000, "rope_scaling": {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1,
            "high_freq_factor": 4, "original_max_position_embeddings": 8192}"#,
        );
        let expected =
            [1.0, 1.9392276e-1, 3.760603e-2, 7.292665e-3, 4.295567e-4, 8.570256e-6, 1.6619674e-6, 3.222933e-7];
        for (ours, theirs) in scaled.unwrap().rope_frequencies.iter().zip::<[f32; 8]>(expected) {
            assert!((ours / theirs - 1.0).abs() < 1e-6, "{ours} against {theirs}");
        }
    }

    #[test]
    fn what_cannot_be_computed_is_refused_by_name() {
        for (extra, expected) in [
            (r#", "model_type": "gpt2""#, r#"line 1: model_type "gpt2" is not supported"#),
            (r#", "attention_bias": true"#, "line 2: attention_bias true"),
            (r#", "hidden_act": "gelu""#, "gelu"),
            (r#", "rope_scaling": {"type": "yarn"}"#, "yarn"),
            (r#", "quantization_config": {}"#, "quantization_config"),
            (r#", "num_key_value_heads": 3"#, "cannot share"),
            (r#", "head_dim": 0"#, "zero"),
        ] {
            let error = parse(extra).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
