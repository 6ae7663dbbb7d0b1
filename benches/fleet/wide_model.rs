//! A random model whose rank-16 adapter has as many layers and parameters as Qwen2.5-1.5B's, on a base that is
//! a twentieth of the size: its blocks are narrow outside and very wide inside.

use std::{fs, path::Path};

use safetensors::{Dtype, serialize_to_file, tensor::TensorView};
use serde_json::Value;
use troupe_episode::seed;

const LAYERS: usize = 28;
const INNER: usize = 13_536;
// These are the tiny model's.
const HIDDEN: usize = 64;
const KEYS: usize = 32;
const VOCAB: usize = 300;

/// Replaces the weights of the tiny model in `folder`.
pub fn write(folder: &Path) {
    let mut config: Value = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    (config["num_hidden_layers"], config["intermediate_size"]) = (LAYERS.into(), INNER.into());
    fs::write(folder.join("config.json"), config.to_string()).unwrap();

    let block = [
        ("input_layernorm", vec![HIDDEN]),
        ("post_attention_layernorm", vec![HIDDEN]),
        ("self_attn.q_proj", vec![HIDDEN, HIDDEN]),
        ("self_attn.k_proj", vec![KEYS, HIDDEN]),
        ("self_attn.v_proj", vec![KEYS, HIDDEN]),
        ("self_attn.o_proj", vec![HIDDEN, HIDDEN]),
        ("mlp.gate_proj", vec![INNER, HIDDEN]),
        ("mlp.up_proj", vec![INNER, HIDDEN]),
        ("mlp.down_proj", vec![HIDDEN, INNER]),
    ];
    let blocks = (0..LAYERS)
        .flat_map(|layer| block.clone().map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
    let outside =
        [("model.embed_tokens", vec![VOCAB, HIDDEN]), ("model.norm", vec![HIDDEN]), ("lm_head", vec![VOCAB, HIDDEN])];
    let noise: Vec<u8> = seed::uniforms(0).take(INNER * HIDDEN).flat_map(|u| ((u - 0.5) / 8.0).to_le_bytes()).collect();
    let ones = 1f32.to_le_bytes().repeat(HIDDEN);
    let tensors = blocks.chain(outside.map(|(name, shape)| (name.to_owned(), shape))).map(|(name, shape)| {
        let bytes = if shape.len() == 1 { &ones[..] } else { &noise[..4 * shape.iter().product::<usize>()] };
        (format!("{name}.weight"), TensorView::new(Dtype::F32, shape, bytes).unwrap())
    });
    serialize_to_file(tensors, None, &folder.join("model.safetensors")).unwrap();
}
