//! Whole runs on several devices, all of which are the CPU.

use crate::support::{Folder, assert_says};

const RUN: &str = "--set eval.every=0 --set train.lr_schedule=constant --set train.group_size=8 \
    --set train.uniform_groups=train --set train.learning_rate=1e-4 --set sampling.max_new_tokens=4";

fn devices(folder: &Folder, run: &str) -> Vec<Vec<String>> {
    let keys = |line: &serde_json::Value| line["idle_ratio"].as_object().map(|it| it.keys().cloned().collect());
    folder.lines(&format!("{run}/metrics.jsonl")).iter().map(|line| keys(line).unwrap_or_default()).collect()
}

#[tokio::test]
async fn a_run_resumes_on_another_number_of_replicas_as_if_it_had_one() {
    let folder = Folder::with_dataset();
    folder.train(&format!("{RUN} --out one --set device=cpu --set train.steps=3")).await;
    for (steps, device) in [(1, "cpu:0,1"), (2, "cpu:0,1,2"), (3, "cpu")] {
        folder.train(&format!("{RUN} --out many --set device={device} --set train.steps={steps}")).await;
    }
    let [one, many] = ["one", "many"].map(|run| folder.column(&format!("{run}/metrics.jsonl"), "grad_norm"));
    assert!(one.iter().zip(&many).all(|(one, many)| (one - many).abs() < 1e-3 * one), "{one:?}, {many:?}");
    assert_eq!(devices(&folder, "many"), [&["cpu:0", "cpu:1"][..], &["cpu:0", "cpu:1", "cpu:2"], &[]]);
}

#[tokio::test]
async fn some_devices_sample_while_others_train_within_the_staleness() {
    let folder = Folder::with_dataset();
    let places = "--set device=cpu:0,1 --set actor.device=cpu:2,3 --set actor.backend=torch --set actor.episodes=8";
    let said = folder.train(&format!("{RUN} {places} --out run --set train.steps=8")).await;
    for words in ["libtorch on cpu:2", "libtorch on cpu:3", "actor local-1 joined"] {
        assert_says(&said, words);
    }
    let column = |field| folder.column("run/metrics.jsonl", field);
    let staleness = column("staleness_max").into_iter().fold(0.0, f64::max);
    assert!((1.0..=4.0).contains(&staleness), "{staleness}");
    assert_eq!(devices(&folder, "run")[0], ["cpu:0", "cpu:1", "cpu:2", "cpu:3"]);
}
