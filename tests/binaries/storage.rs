//! What a resume makes of damaged files, and the sizes that are refused.

use std::fs;

use crate::support::{Folder, assert_says};

#[tokio::test]
async fn a_resume_mends_the_best_a_torn_log_and_a_damaged_format() {
    let folder = Folder::with_dataset();
    folder.train("--out out --set train.steps=4").await;
    let cut = |name: &str, by: usize| {
        let bytes = fs::read(folder.path(name)).unwrap();
        folder.write(name, &bytes[..bytes.len() - by]);
        bytes
    };
    for name in ["out/best/adapter_model.safetensors", "out/best/evaluation.json"] {
        let whole = cut(name, 9);
        folder.train("--out out --set train.steps=4").await;
        assert!(fs::read(folder.path(name)).unwrap() == whole, "{name}");
    }

    cut("out/metrics.jsonl", 9);
    let name = "out/checkpoints/step-000004.safetensors";
    let mut bytes = fs::read(folder.path(name)).unwrap();
    let key = b"troupe_checkpoint\":\"";
    let digit = bytes.windows(key.len()).position(|window| window == key).unwrap() + key.len();
    bytes[digit] = b'7';
    folder.write(name, bytes);
    assert_says(&folder.train("--out out").await, "resuming after step 4");
    assert_eq!(folder.column("out/metrics.jsonl", "step"), [1.0, 2.0, 3.0, 5.0, 6.0]);
}

#[tokio::test]
async fn more_episodes_than_memory_could_hold_are_refused_by_name() {
    let folder = Folder::with_dataset();
    for (sets, name) in [
        ("train.group_size=4096 --set train.groups_per_step=65536", "train.groups_per_step: times train.group_size"),
        ("train.group_size=4096 --set train.max_staleness=1024", "train.max_staleness: it lets"),
    ] {
        assert_says(&folder.learner(&format!("--set {sets}")).exits_with(2).await, name);
    }
}
