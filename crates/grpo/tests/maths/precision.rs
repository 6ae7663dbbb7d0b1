//! Training in 16 bits, and the KL term's reference.

use troupe_grpo::Grpo;
use troupe_model::Precision;
use troupe_settings::Settings;
use troupe_torch::{Adapter, Distribution, Loading, PrefixTree, Support, Target, Transformer, to_vec};

use crate::support::*;

fn in_float16(model: &Model, adapter: &[f32], settings: &Settings) -> Grpo {
    let loading = Loading { device: device(), precision: Precision::F16, dequantize: false };
    let adapter = Adapter::new(model.layout.clone(), adapter, device());
    Grpo::new(Transformer::load_as(&model.checkpoint, loading).unwrap(), adapter, settings, VOCAB, None)
}

fn group(trainer: &Grpo, reward: f64) -> Vec<Vec<troupe_episode::Episode>> {
    vec![
        (0..2)
            .map(|index| on_policy(trainer, episode(&tokens(1, 9), &tokens(2 + index, 5), reward * index as f64)))
            .collect(),
    ]
}

#[test]
fn the_loss_scale_saves_gradients_that_would_underflow_or_overflow() {
    let model = Model::new();
    let mut settings = Settings::default();
    settings.objective.scale_rewards = troupe_settings::ScaleRewards::None;
    let exact = model.trainer(&model.adapter(1), |own| own.clone_from(&settings));
    for (reward, is_lowered) in [(1e-6, false), (1e4, true)] {
        let (mut half, groups) = (in_float16(&model, &model.adapter(1), &settings), group(&exact, reward));
        assert_close("float16", &gradient(&half, &groups), &gradient(&exact, &groups), 20.0 / 2048.0);
        let state = half.trainer.state();
        assert_eq!(state.loss_scale.unwrap().factor < 65_536.0, is_lowered);

        half = in_float16(&model, &model.adapter(1), &settings);
        half.trainer.restore(&state).unwrap();
        assert_eq!(half.trainer.state(), state);
    }
    assert_eq!(exact.trainer.state().loss_scale, None);
}

/// Heads of a real model's size reach CUDA's fused kernels, whose tiles end at multiples of 32 queries.
#[test]
fn every_precision_scores_the_ends_of_branches_as_float32_does_on_the_cpu() {
    let model = Model::configured(serde_json::json!({"head_dim": 128}), |_| ());
    let score = |loading: Loading, sequences: &[&[u32]]| {
        let (tree, adapter) =
            (PrefixTree::new(sequences), Adapter::new(model.layout.clone(), &model.adapter(1), loading.device));
        let ends = sequences.iter().enumerate().map(|(index, ids)| tree.node(index, ids.len() - 1));
        let targets: Vec<_> = ends.map(|node| Target { node, id: 1, support: Support::All }).collect();
        let transformer = Transformer::load_as(&model.checkpoint, loading).unwrap();
        let distribution = Distribution { temperature: 1.0, vocab: VOCAB };
        to_vec(&tch::no_grad(|| transformer.score(&tree, Some(&adapter), &targets, distribution)).log_probs)
    };
    let branch =
        |(first, length): (u32, usize)| [tokens(0, 20), vec![first], tokens(first.into(), length - 1)].concat();
    let branches: Vec<_> = (1..).zip([45, 65, 97, 129, 33]).map(branch).collect();
    let branches: Vec<_> = branches.iter().map(Vec::as_slice).collect();
    let exact = Loading { device: tch::Device::Cpu, precision: Precision::F32, dequantize: false };
    let expected: Vec<_> = branches.iter().flat_map(|ids| score(exact, &[ids])).collect();
    for (precision, tolerance) in
        [(Precision::F32, 2e-5), (Precision::F16, 20.0 / 2048.0), (Precision::Bf16, 20.0 / 256.0)]
    {
        assert_close(
            precision.name(),
            &score(Loading { device: device(), precision, ..exact }, &branches),
            &expected,
            tolerance,
        );
    }
}

#[test]
fn activations_beyond_float16_skip_the_step() {
    let model = Model::saved(|tensors| tensors.get_mut("model.layers.1.mlp.up_proj.weight").unwrap().1.fill(3e4));
    let mut exact = model.trainer(&model.adapter(1), |_| ());
    let (mut half, groups) = (in_float16(&model, &model.adapter(1), &Settings::default()), group(&exact, 1.0));
    let before = half.trainer.state();
    assert!(!half.step(1, &slices(&groups)).unwrap().grad_norm.is_finite());
    assert_eq!(half.trainer.state(), before);
    assert!(exact.step(1, &slices(&groups)).unwrap().grad_norm.is_finite());
}

#[test]
fn the_kl_term_is_zero_at_the_adapter_that_training_started_from() {
    let model = Model::new();
    let trainer = || model.trainer(&model.adapter(1), |settings| settings.objective.beta = 0.1);
    let mut anchored = trainer();
    anchored.begin();
    let groups = group(&anchored, 0.0);
    let largest = |trainer: &Grpo| {
        let values = try_gradient(trainer, &groups).unwrap().values;
        to_vec(&values.abs().max())[0]
    };
    assert!(largest(&anchored) < 1e-6 && largest(&trainer()) > 1e-3);
}
