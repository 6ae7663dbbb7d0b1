//! What a decode step and a training step ask of the GPU, as the emulator counts it.

use half::bf16;
use serde_json::json;
use troupe_emulator::{Counts, count};
use troupe_engine::{Backend, Batch, Choice, Span};
use troupe_grpo::Grpo;
use troupe_settings::Settings;
use troupe_torch::Adapter;

use super::{Rig, model};
use crate::{sampler::PLAIN, support::*};

#[test]
fn a_version_that_is_on_the_gpu_already_is_loaded_with_nothing_sent() {
    let (Some(rig), model) = (Rig::emulated(), model(json!({}))) else { return };
    let (mut backend, values) =
        (rig.backend(&model.checkpoint, &model.layout, 8), vec![bf16::ONE; model.layout.parameters]);
    assert_eq!(count(|| backend.load_adapter(0, &values).unwrap()).bytes_sent, 2 * values.len());
    let resident = count(|| backend.load_resident(1, &values, values.as_ptr() as u64).unwrap());
    assert_eq!((resident.bytes_sent, resident.waits), (0, 1));
}

#[test]
fn a_decode_step_is_one_graph_one_draw_and_one_wait() {
    let (Some(rig), model) = (Rig::emulated(), model(json!({"vocab_size": 5000}))) else { return };
    let mut backend = rig.backend(&model.checkpoint, &model.layout, 600);
    (0..3).for_each(|id| backend.load_adapter(id, &vec![bf16::ONE; model.layout.parameters]).unwrap());
    let mut step = |sequences: usize, versions: usize, start: usize| {
        let blocks: Vec<_> = (0..sequences).map(|block| [block]).collect();
        let span = |(index, blocks): (usize, &'_ [usize; 1])| (index % versions, *blocks);
        let placed: Vec<_> = blocks.iter().enumerate().map(span).collect();
        let spans = placed.iter().map(|(adapter, blocks)| Span {
            tokens: &[1],
            start,
            blocks,
            state: Default::default(),
            adapter: *adapter as u64,
            logits: true,
        });
        let choices: Vec<_> =
            (0..sequences).map(|row| Choice { row, sampling: PLAIN, uniform: 0.5, mask: None }).collect();
        count(|| {
            backend.forward(&Batch { spans: spans.collect(), copies: &[] }).unwrap();
            assert!(backend.draw(5000, &choices).unwrap().iter().all(Option::is_some));
        })
    };
    // A layer has two norms, four products with two more each for the adapter, three kernels to attend and a gate.
    let nodes = 2 * 18 + 4;
    for first in [64, 512] {
        assert_eq!(step(first, 1, 0).launches, nodes + 1);
        // A few episodes have ended, and others play newer versions.
        let (sequences, counts) = (first - 3, step(first - 3, 3, 1));
        let Counts { bytes_sent, .. } = counts;
        let expected = Counts {
            launches: 1,
            graphs: 1,
            graph_nodes: nodes,
            operators: 0,
            waits: 1,
            bytes_sent,
            bytes_received: 12 * sequences,
        };
        assert_eq!(counts, expected);
        assert!(bytes_sent < 90 * sequences, "{bytes_sent}");
    }
}

#[test]
fn a_training_step_waits_for_its_figures_and_its_state_and_launches_the_same_for_any_tree() {
    let Some(rig) = Rig::emulated() else { return };
    let step = |layers: usize, episodes: u64, micro_batch_tokens| {
        let (model, mut settings) = (model(json!({"num_hidden_layers": layers})), Settings::default());
        settings.train.micro_batch_tokens = Some(micro_batch_tokens);
        let adapter = Adapter::new(model.layout.clone(), &model.adapter(1), device());
        let mut trainer = Grpo::new(rig.tuned(&model.checkpoint), adapter, &settings, VOCAB, None);
        let group: Vec<_> =
            (0..episodes).map(|index| episode(&tokens(0, 30), &tokens(1 + index, 20), index as f64)).collect();
        let batches = trainer.prepare(&[&group]).packed.sizes().len();
        let counts = count(|| assert!(trainer.step(1, &[&group]).unwrap().grad_norm > 0.0));
        // The norm, each micro-batch's loss, and each token's log-probability and entropy.
        let figures = 1 + batches + 2 * 20 * episodes as usize;
        // Then the adapter and its two moments, to save if the GPU fails.
        assert_eq!((counts.waits, counts.bytes_received), (1 + 3, 4 * (figures + 3 * model.layout.parameters)));
        (batches, counts)
    };
    let [(_, small), (_, large), (_, deeper), (batches, _)] =
        [step(2, 2, 9999), step(2, 40, 9999), step(3, 40, 9999), step(2, 40, 200)];
    assert!(batches > 3);
    assert_eq!((small.launches, small.operators), (large.launches, large.operators));
    assert!(large.bytes_sent - small.bytes_sent < 100 * 38 * 20, "{large:?}");
    // Each of four stacks has three products forward and five backward, and eleven kernels lie between them.
    assert_eq!(deeper.launches - large.launches, 4 * 8 + 11);
    // Attention and its gradient, and what this model's heads need because they are padded.
    assert!(deeper.operators - large.operators <= 10, "{large:?} and {deeper:?}");
}
