//! The learner's tuned pass, against autograd in float32.

use serde_json::json;
use tch::Tensor;
use troupe_learner::grpo::Trainer;
use troupe_model::{LoraLayout, Precision};
use troupe_settings::{ScaleRewards, Settings};
use troupe_torch::{Adapter, Backward, Distribution, Transformer, send, to_vec};

use super::{Rig, gemma, in_nf4, model};
use crate::{kernels::tree, support::*};

const DISTRIBUTION: Distribution = Distribution { temperature: 0.8, vocab: VOCAB };

/// The log-probabilities with and without a gradient, the entropies, and the gradient.
fn run(transformer: &Transformer, adapter: &Adapter, shape: (usize, usize), backward: Backward) -> [Vec<f32>; 4] {
    let (tree, targets) = tree(shape.0 as u64, shape.0, shape.1);
    let loss = |log_probs: &Tensor| log_probs.dot(&send(&noise(4, targets.len(), 1.0), device()));
    let (scores, gradient) = transformer.differentiate(&tree, adapter, (&targets, DISTRIBUTION), backward, loss);
    let evaluated = transformer.evaluate(&tree, Some(adapter), &targets, DISTRIBUTION);
    [scores.log_probs, evaluated.log_probs, scores.entropies, gradient].map(|values| to_vec(&values))
}

#[test]
fn every_shape_of_tree_model_and_adapter_gives_autograd_s_gradient() {
    let mut quantized = gemma();
    quantized.checkpoint = in_nf4(&quantized);
    let models = [json!({"model_type": "qwen2"}), json!({"model_type": "qwen3", "head_dim": 128})].map(model);
    let adapters: [(usize, &[&str]); 3] =
        [(5, &[]), (20, &["v_proj", "down_proj"]), (16, &["q_proj", "o_proj", "up_proj"])];
    for (index, model) in models.into_iter().chain([quantized]).enumerate() {
        let autograd = Transformer::load(&model.checkpoint, device()).unwrap().with_kernels(None);
        for (case, shape) in [(1, 2), (1, 200), (40, 3), (9, 64), (6, 150)].into_iter().enumerate() {
            let (rank, on) = adapters[(index + case) % 3];
            let on: Vec<_> = on.iter().map(|&name| name.to_owned()).collect();
            let layout = LoraLayout::on_named(model.checkpoint.architecture(), rank, 8.0, &on).unwrap();
            let adapter = Adapter::new(layout.clone(), &noise(3, layout.parameters, 0.1), device());
            let expected = run(&autograd, &adapter, shape, Backward::default());
            for rig in Rig::all() {
                let (tuned, what) =
                    (rig.tuned(&model.checkpoint), format!("{}, model {index}, tree {case}", rig.name()));
                let [found, checkpointed] = [false, true].map(|checkpointing| {
                    run(&tuned, &adapter, shape, Backward { checkpointing, ..Backward::default() })
                });
                for (found, expected) in found.iter().zip(&expected).chain(checkpointed.iter().zip(&expected)) {
                    assert_close(&what, found, expected, rig.tolerance());
                }
                // On a GPU, libtorch's attention adds its gradient's parts in any order.
                assert!(device().is_cuda() || checkpointed == found, "{what}: checkpointing changed a bit");
            }
        }
    }
}

/// libtorch would drop other inputs, so the gradient is held against the change in the loss itself.
#[test]
fn dropout_s_gradient_is_that_of_the_inputs_that_it_kept() {
    let (model, rig) = (model(json!({})), Rig::all().pop().unwrap());
    let (tuned, values) = (rig.tuned(&model.checkpoint), model.adapter(1));
    let at = |values: &[f32], dropout, seed, checkpointing| {
        let adapter = Adapter::new(model.layout.clone(), values, device());
        let [log_probs, _, _, gradient] = run(&tuned, &adapter, (5, 60), Backward { checkpointing, dropout, seed });
        (log_probs.iter().zip(noise(4, log_probs.len(), 1.0)).map(|(a, b)| a * b).sum::<f32>(), gradient)
    };
    let gradient = at(&values, 0.3, 1, false).1;
    assert_close("checkpointed", &at(&values, 0.3, 1, true).1, &gradient, rig.tolerance());
    assert!(relative_error(&at(&values, 0.3, 2, false).1, &gradient) > 0.1);
    let slope = gradient.iter().map(|value| value * value).sum::<f32>().sqrt();
    let moved = |step: f32| {
        let values: Vec<_> =
            values.iter().zip(&gradient).map(|(value, gradient)| value + step * gradient / slope).collect();
        at(&values, 0.3, 1, false).0
    };
    assert_close("slope", &[(moved(0.01) - moved(-0.01)) / 0.02], &[slope], 0.02);

    // What is kept is scaled up, so with a faint adapter the gradients of many seeds average to that without dropout.
    let faint: Vec<_> = values.iter().map(|value| value / 30.0).collect();
    let whole = at(&faint, 0.0, 0, false).1;
    let dot = |other: &[f32]| other.iter().zip(&whole).map(|(a, b)| a * b).sum::<f32>();
    let mean = (0..8).map(|seed| dot(&at(&faint, 0.3, seed, false).1)).sum::<f32>() / 8.0;
    assert_close("mean", &[mean], &[dot(&whole)], 0.05);
}

#[test]
fn the_loss_scale_saves_gradients_that_would_underflow_or_overflow() {
    let (model, rig) = (model(json!({})), Rig::all().pop().unwrap());
    assert_eq!(rig.precision, Precision::F16);
    let mut settings = Settings::default();
    (settings.objective.scale_rewards, settings.train.micro_batch_tokens) = (ScaleRewards::None, Some(1));
    let exact = model.trainer(&model.adapter(1), |own| own.clone_from(&settings));
    for (reward, is_lowered) in [(1e-6, false), (1e4, true)] {
        let adapter = Adapter::new(model.layout.clone(), &model.adapter(1), device());
        let tuned = Trainer::new(rig.tuned(&model.checkpoint), adapter, &settings, VOCAB);
        let episode =
            |index: u64| on_policy(&exact, episode(&tokens(1, 9), &tokens(2 + index, 5), reward * index as f64));
        let groups = [(0..2).map(episode).collect()];
        assert_close("float16", &gradient(&tuned, &groups), &gradient(&exact, &groups), rig.tolerance());
        assert_eq!(tuned.state().loss_scale.unwrap().factor < 65_536.0, is_lowered);
    }
}
