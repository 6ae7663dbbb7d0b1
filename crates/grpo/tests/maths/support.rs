use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use half::bf16;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::json;
use tch::Device;
use tempfile::TempDir;
use troupe_episode::seed;
use troupe_episode::{Draw, Episode, Sequence, Support, Turn};
use troupe_grpo::Grpo;
use troupe_model::{Architecture, Checkpoint, EMBEDDING, LoraLayout};
use troupe_settings::Settings;
use troupe_torch::{Adapter, Hardware, Transformer, to_vec};
use troupe_trainer::Gradient;

pub fn fixtures() -> PathBuf {
    // The GPU kit runs the tests away from where they were built.
    let built_in = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    std::env::var_os("TEST_REPOSITORY").map_or_else(built_in, PathBuf::from).join("tests/fixtures")
}

/// The CPU, unless `TEST_DEVICE` is `cuda`, as `make test-gpu` sets it.
pub fn device() -> Device {
    match std::env::var("TEST_DEVICE").as_deref() {
        Ok("cuda") => Hardware::cuda(0).unwrap().device,
        Ok("cpu") | Err(_) => Device::Cpu,
        Ok(other) => panic!("TEST_DEVICE is `{other}`, and should be cpu or cuda"),
    }
}

/// The largest difference, over the largest expected value.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().all(|value| value.is_finite()) && expected.iter().any(|&value| value != 0.0));
    let largest = |values: &mut dyn Iterator<Item = f32>| values.fold(0f32, |a, b| a.max(b.abs()));
    largest(&mut found.iter().zip(expected).map(|(a, b)| a - b)) / largest(&mut expected.iter().copied())
}

#[track_caller]
pub fn assert_close(what: &str, found: &[f32], expected: &[f32], tolerance: f32) {
    let error = relative_error(found, expected);
    assert!(error <= tolerance, "{what}: off by {error:e} of the largest value, and {tolerance:e} is allowed");
}

pub fn noise(seed: u64, count: usize, bound: f32) -> Vec<f32> {
    seed::uniforms(seed).take(count).map(|u| (2.0 * u - 1.0) * bound).collect()
}

/// A random model, saved as transformers would save it. None of its sizes is a multiple of the kernels' own.
pub struct Model {
    pub folder: TempDir,
    pub checkpoint: Checkpoint,
    pub layout: LoraLayout,
}

/// Tokens of that model. Its embedding has more rows.
pub const VOCAB: usize = 90;

impl Model {
    pub fn new() -> Self {
        Self::saved(|_| ())
    }

    pub fn saved(change: impl FnOnce(&mut BTreeMap<String, (Vec<usize>, Vec<f32>)>)) -> Self {
        Self::configured(json!({}), change)
    }

    pub fn configured(
        settings: serde_json::Value,
        change: impl FnOnce(&mut BTreeMap<String, (Vec<usize>, Vec<f32>)>),
    ) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut config = json!({
            "model_type": "llama", "vocab_size": VOCAB + 11, "hidden_size": 72, "intermediate_size": 100, "head_dim": 12,
            "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": true,
        });
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let architecture = Architecture::read(folder.path()).unwrap();
        let shapes = architecture.matrices().map(|(name, shape)| (name, shape.to_vec())).chain(architecture.tables());
        let random = |((name, shape), seed): ((String, Vec<usize>), u64)| {
            let (centre, bound) =
                if shape.len() == 1 { (1.0, 0.5) } else { (0.0, if name == EMBEDDING { 0.3 } else { 0.2 }) };
            let values = noise(seed, shape.iter().product(), bound).iter().map(|value| centre + value).collect();
            (name, (shape, values))
        };
        let mut tensors = shapes.zip(0..).map(random).collect();
        change(&mut tensors);
        let view = |(name, (shape, values)): (_, &'_ (Vec<usize>, Vec<f32>))| {
            (String::clone(name), (shape.clone(), bytemuck::cast_slice::<f32, u8>(values).to_vec()))
        };
        let bytes: Vec<_> = tensors.iter().map(view).collect();
        let views = bytes
            .iter()
            .map(|(name, (shape, bytes))| (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap()));
        safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
        Self {
            checkpoint: Checkpoint::open(folder.path()).unwrap(),
            layout: LoraLayout::new(&architecture, 5, 10.0),
            folder,
        }
    }

    /// An adapter that changes the policy a good deal, and that bf16 holds exactly.
    pub fn adapter(&self, seed: u64) -> Vec<f32> {
        noise(seed, self.layout.parameters, 0.1).into_iter().map(|value| bf16::from_f32(value).to_f32()).collect()
    }

    pub fn trainer(&self, adapter: &[f32], change: impl FnOnce(&mut Settings)) -> Grpo {
        let mut settings = Settings::default();
        change(&mut settings);
        let model = Transformer::load(&self.checkpoint, device()).unwrap();
        Grpo::new(model, Adapter::new(self.layout.clone(), adapter, device()), &settings, VOCAB, None)
    }
}

pub fn tokens(seed: u64, count: usize) -> Vec<u32> {
    seed::uniforms(seed).take(count).map(|u| (u * VOCAB as f32) as u32).collect()
}

/// An episode of one turn, whose sampler's log-probabilities are all zero until [`on_policy`] sets them.
pub fn episode(prompt: &[u32], reply: &[u32], reward: f64) -> Episode {
    let rewards = [("r".into(), reward)].into();
    let turns = vec![Turn { tokens: reply.len(), rewards, ..Default::default() }];
    let draws = draws(prompt.len() as u32, &vec![0.0; reply.len()]).collect();
    Episode {
        sequences: vec![Sequence { ids: [prompt, reply].concat(), draws, formed: Vec::new() }],
        turns,
        ..Default::default()
    }
}

pub fn draws(start: u32, log_probs: &[f32]) -> impl Iterator<Item = Draw> {
    (start..).zip(log_probs).map(|(position, &log_prob)| Draw { position, log_prob, support: Support::All })
}

/// The sampler's log-probabilities.
pub fn drawn(episode: &Episode) -> Vec<f32> {
    episode.sequences.iter().flat_map(|sequence| &sequence.draws).map(|draw| draw.log_prob).collect()
}

/// The learner's.
pub fn score(grpo: &Grpo, episode: &Episode) -> Vec<f32> {
    to_vec(&grpo.trainer.score(&episode.sequences).unwrap().log_probs)
}

pub fn on_policy(trainer: &Grpo, mut episode: Episode) -> Episode {
    episode.sequences[0].draws = draws(episode.sequences[0].draws[0].position, &score(trainer, &episode)).collect();
    episode
}

pub fn slices(groups: &[Vec<Episode>]) -> Vec<&[Episode]> {
    groups.iter().map(Vec::as_slice).collect()
}

pub fn gradient(trainer: &Grpo, groups: &[Vec<Episode>]) -> Vec<f32> {
    to_vec(&try_gradient(trainer, groups).unwrap().values)
}

pub fn try_gradient(grpo: &Grpo, groups: &[Vec<Episode>]) -> anyhow::Result<Gradient> {
    grpo.trainer.gradient(&grpo.prepare(&slices(groups)).packed, &grpo.loss, None)
}
