//! Alone in its process, since it reads the process's peak memory.
#![cfg(all(test, target_os = "linux"))]

use std::fs;

use tch::{Device, Kind, Tensor};
use troupe_model::{Architecture, Checkpoint, LoraLayout};
use troupe_torch::{Adapter, Backward, Distribution, PrefixTree, Support, Target, Transformer};

const VOCAB: usize = 152_000;

#[test]
fn memory_does_not_grow_with_tokens_times_vocabulary() {
    let folder = tempfile::tempdir().unwrap();
    let config = format!(
        r#"{{"model_type": "llama", "vocab_size": {VOCAB}, "hidden_size": 8, "intermediate_size": 8,
        "num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": true}}"#
    );
    fs::write(folder.path().join("config.json"), config).unwrap();
    let architecture = Architecture::read(folder.path()).unwrap();
    let shapes = architecture.matrices().map(|(name, shape)| (name, shape.to_vec())).chain(architecture.tables());
    let random = |(name, shape): (String, Vec<usize>)| {
        (name, Tensor::randn(shape.iter().map(|&size| size as i64).collect::<Vec<_>>(), (Kind::Float, Device::Cpu)))
    };
    let tensors: std::collections::BTreeMap<_, _> = shapes.map(random).collect();
    Tensor::write_safetensors(&Vec::from_iter(tensors), folder.path().join("model.safetensors")).unwrap();
    let model = Transformer::load(&Checkpoint::open(folder.path()).unwrap(), Device::Cpu).unwrap();
    let adapter = Adapter::untrained(LoraLayout::new(&architecture, 2, 2.0), std::iter::repeat(0.9), Device::Cpu);

    let episodes: Vec<Vec<u32>> = (0..8).map(|episode| (0..2048).map(|i| episode * 2048 + i).collect()).collect();
    let tree = PrefixTree::new(&episodes.iter().map(Vec::as_slice).collect::<Vec<_>>());
    let targets: Vec<_> =
        (0..tree.tokens()).map(|node| Target { node, id: node as u32, support: Support::All }).collect();
    let distribution = Distribution { temperature: 1.0, vocab: VOCAB };
    for model in [model.share().with_kernels(None), model] {
        let loss = |log_probs: &Tensor| log_probs.mean(None);
        let (_, gradient) = model.differentiate(&tree, &adapter, (&targets, distribution), Backward::default(), loss);
        assert!(gradient.norm().double_value(&[]).is_normal());
    }

    let status = fs::read_to_string("/proc/self/status").unwrap();
    let peak_kib: usize = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
    let logits_kib = tree.tokens() * VOCAB * 4 / 1024;
    assert!(peak_kib < logits_kib / 5, "{peak_kib} KiB at peak, and the logits alone would take {logits_kib}");
}
