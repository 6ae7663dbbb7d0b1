//! Reads `config.json`, as transformers 4 and 5 write it. Whatever it asks for that Troupe cannot compute is an error.

mod rope;
mod support;
#[cfg(test)]
mod tests;

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};
use troupe_input::text;

use self::{rope::Ropes, support::Family};
use crate::{Activation, Architecture, ModelError, Variant, Window, architecture::MAX_HEAD_DIM};

type Fields = Map<String, Value>;

/// What `config.json` says of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// What the model computes.
    pub architecture: Architecture,
    /// Whether its projections are stored in NF4.
    pub nf4: bool,
}

impl Config {
    /// The file's name.
    pub const FILE: &str = "config.json";

    /// Reads the file in `folder`.
    pub fn read(folder: &Path) -> Result<Self, ModelError> {
        let path = folder.join(Self::FILE);
        let text = text::read_verbatim(&path).map_err(|error| ModelError::new(&path, error))?;
        Self::parse(&text).map_err(|problem| ModelError::new(&path, problem))
    }

    /// Reads the file's contents.
    pub fn parse(text: &str) -> Result<Self, String> {
        let whole: Fields = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let (family, text_tower) = support::family(&whole, text)?;
        let mut fields = if text_tower { text_config(&whole)? } else { whole.clone() };
        support::check_settings(family, &fields, text)?;
        for (key, default) in family.defaults() {
            fields.entry(key).or_insert(default);
        }
        let decoder: Decoder =
            serde_path_to_error::deserialize(Value::Object(fields)).map_err(|error| error.to_string())?;
        let architecture = decoder.architecture(family, text_tower)?;
        architecture.validate()?;
        Ok(Self { architecture, nf4: support::is_nf4(&whole, text)? })
    }
}

fn text_config(whole: &Fields) -> Result<Fields, String> {
    let mut fields = whole.get("text_config").and_then(Value::as_object).ok_or("there is no text_config")?.clone();
    if let Some(tied) = whole.get("tie_word_embeddings").filter(|tied| tied.is_boolean()) {
        fields.insert("tie_word_embeddings".into(), tied.clone());
    }
    Ok(fields)
}

#[derive(Deserialize)]
struct Decoder {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: u16,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f32>,
    max_position_embeddings: Option<usize>,
    tie_word_embeddings: Option<bool>,
    query_pre_attn_scalar: Option<f32>,
    sliding_window: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
    // Without `layer_types`, Qwen says which layers slide with the first two, and Gemma with the third.
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    sliding_window_pattern: Option<usize>,
    #[serde(flatten)]
    ropes: Ropes,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl Decoder {
    fn architecture(&self, family: Family, text_tower: bool) -> Result<Architecture, String> {
        let head_dim = self.head_dim.or(self.hidden_size.checked_div(self.num_attention_heads)).unwrap_or(0);
        let [rope_frequencies, local_frequencies] = self.ropes.frequencies(family, head_dim.min(MAX_HEAD_DIM))?;
        let plain = Variant { window: self.window(family, local_frequencies)?, text_tower, ..Variant::default() };
        let variant = match family {
            Family::Llama => plain,
            Family::Qwen2 => Variant { biases: true, ..plain },
            Family::Qwen3 => Variant { head_norms: true, ..plain },
            Family::Gemma3 => {
                let scalar = self.query_pre_attn_scalar.filter(|scalar| *scalar > 0.0);
                Variant {
                    head_norms: true,
                    output_norms: true,
                    norm_offset: 1.0,
                    activation: Activation::GeluTanh,
                    embedding_scale: Some((self.hidden_size as f32).sqrt()),
                    attention_scale: Some(scalar.ok_or("query_pre_attn_scalar must be above 0")?.sqrt().recip()),
                    ..plain
                }
            }
        };
        Ok(Architecture {
            vocab: self.vocab_size,
            hidden: self.hidden_size,
            intermediate: self.intermediate_size,
            layers: self.num_hidden_layers.into(),
            heads: self.num_attention_heads,
            kv_heads: self.num_key_value_heads.unwrap_or(self.num_attention_heads),
            head_dim,
            norm_epsilon: self.rms_norm_eps.unwrap_or(1e-6),
            rope_frequencies,
            max_positions: self.max_position_embeddings.unwrap_or(2048),
            tied: self.tie_word_embeddings.unwrap_or(false),
            variant,
        })
    }

    fn window(&self, family: Family, rope_frequencies: Vec<f32>) -> Result<Option<Window>, String> {
        let count = usize::from(self.num_hidden_layers);
        if self.layer_types.as_ref().is_some_and(|types| types.len() != count) {
            return Err(format!("layer_types must have an entry for each of the {count} layers"));
        }
        let size = self.sliding_window.filter(|_| family == Family::Gemma3 || self.use_sliding_window == Some(true));
        let slides = |&layer: &usize| match &self.layer_types {
            Some(types) => types[layer] == LayerType::SlidingAttention,
            None if family == Family::Gemma3 => !(layer + 1).is_multiple_of(self.sliding_window_pattern.unwrap_or(6)),
            None => size.is_some() && layer >= self.max_window_layers.unwrap_or(28),
        };
        match ((0..count).filter(slides).collect::<Vec<_>>(), size) {
            (layers, _) if layers.is_empty() => Ok(None),
            (layers, Some(size)) => Ok(Some(Window { size, layers, rope_frequencies })),
            (_, None) => Err("layer_types has sliding_attention, but no sliding_window is in use".into()),
        }
    }
}
