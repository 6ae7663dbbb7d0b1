//! Adapters as PEFT stores them.

use std::{collections::HashMap, fs, io, path::Path};

use safetensors::{Dtype, tensor::TensorView};
use serde::Deserialize;
use serde_json::json;

use crate::{Architecture, LoraLayout, ModelError, Projection, TensorFile};

/// The file of settings in an adapter's folder.
pub const CONFIG: &str = "adapter_config.json";
/// The file of matrices in an adapter's folder.
pub const WEIGHTS: &str = "adapter_model.safetensors";

/// The name and contents of each file of the adapter `values` on the model `base`.
pub fn files(
    layout: &LoraLayout,
    values: &[f32],
    base: &str,
    revision: Option<&str>,
) -> io::Result<[(&'static str, Vec<u8>); 2]> {
    let view = |(name, shape, range): (String, [usize; 2], std::ops::Range<usize>)| {
        Ok((name, TensorView::new(Dtype::F32, shape.into(), bytemuck::cast_slice(&values[range]))?))
    };
    let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let weights = layout
        .matrices()
        .map(view)
        .collect::<Result<Vec<_>, _>>()
        .and_then(|views| safetensors::serialize(views, Some(metadata)));
    let config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": layout.rank,
        "lora_alpha": if layout.alpha.fract() == 0.0 { json!(layout.alpha as u64) } else { json!(layout.alpha) },
        "lora_dropout": 0.0,
        "target_modules": Projection::ALL.map(Projection::name),
        "bias": "none",
        "fan_in_fan_out": false,
        "inference_mode": true,
    });
    Ok([(WEIGHTS, weights.map_err(io::Error::other)?), (CONFIG, serde_json::to_vec_pretty(&config)?)])
}

/// Reads a plain LoRA adapter on every projection of `architecture`.
pub fn read(folder: &Path, architecture: &Architecture) -> Result<(LoraLayout, Vec<f32>), ModelError> {
    #[derive(Deserialize)]
    struct Config {
        r: std::num::NonZeroU16,
        lora_alpha: f64,
        #[serde(default)]
        use_rslora: bool,
        #[serde(default)]
        alpha_pattern: HashMap<String, f64>,
    }
    let path = folder.join(CONFIG);
    let config = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice::<Config>(&bytes)?));
    let config = config.map_err(|error| ModelError::new(&path, error))?;
    let layout = LoraLayout::new(architecture, config.r.get().into(), config.lora_alpha);
    let file = TensorFile::open(&folder.join(WEIGHTS))?;
    if config.use_rslora || !config.alpha_pattern.is_empty() || file.header.tensors().len() != 2 * layout.pairs.len() {
        return Err(ModelError::new(&path, "only plain LoRA on every linear layer of every block is supported"));
    }
    let mut values = Vec::with_capacity(layout.parameters);
    for (name, shape, _) in layout.matrices() {
        values.extend(file.read(&name, &shape)?.to_f32());
    }
    Ok((layout, values))
}
