//! When checkpoints are written, which are kept, and what they hold when something goes wrong.

use std::{collections::BTreeSet, fs};

use safetensors::SafeTensors;
use serde_json::Value;
use tokio::process::Command;

use super::{assert_same_run, kept};
use crate::{
    scripted::{Answer, Scripted, by_length},
    support::{Folder, Process, assert_says, binary},
};

/// Evaluations after steps 0 to 4 score 9, 1, 5, 2 and 5, if the run has 5 episodes in each and 8 in a step.
pub async fn peaks_at_step_2() -> Scripted {
    Scripted::serve(|call| match call.serial % 13 {
        0..5 => Answer::Done([9.0, 1.0, 5.0, 2.0, 5.0][call.serial / 13]),
        _ => by_length(&call),
    })
    .await
}

#[tokio::test]
async fn the_best_trained_version_outlives_the_limit_and_can_be_evaluated_and_exported() {
    let folder = Folder::with_environment(&peaks_at_step_2().await.url);
    let steady = format!("--set env.urls={}", Scripted::serve(|call| by_length(&call)).await.url);
    let flags = "--set train.lr_schedule=constant --set eval.every=1 --set checkpoint.every=1 --set checkpoint.keep=1";
    let said = folder.train(&format!("--out out {flags} --set train.steps=4")).await;
    assert_says(&said, "Best held-out reward: 5.000 at step 2, in out/best");
    assert_eq!(kept(&folder, "out"), BTreeSet::from([2, 4]));

    folder.train(&format!("--out short {flags} {steady} --set train.steps=2")).await;
    let best = || fs::read(folder.path("out/best/adapter_model.safetensors")).unwrap();
    assert!(best() == folder.adapter("short") && best() != folder.adapter("out"));
    folder.start("learner", &format!("eval --config run.toml --adapter out/best {steady}")).exits_with(0).await;
    folder.start("learner", "export out/best --merged merged").exits_with(0).await;

    // As a kill between the checkpoint and the folder leaves it.
    let last = folder.adapter("out");
    fs::remove_dir_all(folder.path("out/best")).unwrap();
    folder.train(&format!("--out out {flags} {steady} --set train.steps=4")).await;
    assert!(best() == folder.adapter("short") && last == folder.adapter("out"));

    // As a kill in the middle of the folder leaves it.
    let (weights, again) =
        ("out/best/adapter_model.safetensors", format!("--out out {flags} {steady} --set train.steps=4"));
    folder.write("out/best/evaluation.json", "null");
    folder.write(weights, "older");
    folder.train(&again).await;
    assert!(best() == folder.adapter("short"));

    fs::remove_file(folder.path("out/best/evaluation.json")).unwrap();
    folder.write(weights, "the user's");
    let said = folder.train(&again).await;
    assert_says(&said, "out/best is not this run's");
    assert_says(&said, "Best held-out reward: 5.000 at step 2\n");
    assert_eq!(folder.read(weights), "the user's");
}

#[tokio::test]
async fn the_clock_asks_for_checkpoints_too() {
    let folder = Folder::with_dataset();
    let flags = "--set train.steps=3 --set eval.every=0 --set checkpoint.every=0 --set checkpoint.keep=9";
    for (run, seconds, steps) in [("always", "1e-9", &[1, 2, 3][..]), ("daily", "86400", &[3]), ("never", "0", &[3])] {
        folder.train(&format!("--out {run} {flags} --set checkpoint.every_seconds={seconds}")).await;
        assert_eq!(Vec::from_iter(kept(&folder, run)), steps);
    }
}

#[tokio::test]
async fn a_signal_in_the_middle_of_a_step_saves_the_step_before_and_none_of_this_ones_passes() {
    // The first step's groups are uniform, so its passes are quick. The second's are not.
    let script = || Scripted::serve(|call| if call.serial < 8 { Answer::Done(0.0) } else { by_length(&call) });
    let folder = Folder::with_environment(&script().await.url);
    let flags = "--set objective.passes=500 --set eval.every=0";
    folder.train(&format!("--out one {flags} --set train.steps=1")).await;

    let args = format!("--config run.toml --out out {flags} --set env.urls={}", script().await.url);
    let mut learner = Process::spawn(folder.command("learner", &args).env("RUST_LOG", "troupe_trainer=debug"));
    learner.says("update 502 was pass 2 ").await;
    learner.signal("TERM").await;
    let said = learner.exits_with(75).await;
    assert_says(&said, "interrupted while training");
    assert!(!said.contains("update 1000 "));

    assert_eq!(folder.column("out/metrics.jsonl", "step"), [1.0]);
    let [stopped, whole] = ["out", "one"].map(|run| {
        let bytes = fs::read(folder.path(run).join("checkpoints/step-000001.safetensors")).unwrap();
        let (start, header) = SafeTensors::read_metadata(&bytes).unwrap();
        let fields: Value = serde_json::from_str(&header.metadata().as_ref().unwrap()["run"]).unwrap();
        (fields["updates"].as_u64().unwrap(), bytes[8 + start..].to_vec())
    });
    assert!(stopped == whole);
}

#[tokio::test]
async fn a_full_disk_is_named_and_leaves_the_run_resumable() {
    let folder = Folder::with_dataset();
    // Large groups make a transcript longer than the tokenizer, which each start writes to the cache.
    let flags = "--set train.group_size=24 --set train.lr_schedule=constant \
                 --set eval.every=2 --set checkpoint.every=1";
    folder.train(&format!("--out steady {flags}")).await;
    folder.train(&format!("--out out {flags} --set train.steps=2")).await;
    let last = || fs::read(folder.path("out/checkpoints/step-000002.safetensors")).unwrap();
    let before = last();

    // The kernel refuses to write beyond a limit, in blocks of 512 bytes, having written what fits.
    let transcript = fs::metadata(folder.path("steady/episodes/train-000003.jsonl")).unwrap().len() / 512;
    for (blocks, file) in [(transcript - 1, "train-000003.jsonl"), (100, "step-000003.safetensors")] {
        let learner = folder.command("learner", &format!("--config run.toml --out out {flags}"));
        let learner = learner.as_std();
        let mut limited = Command::new("/bin/sh");
        limited.args(["-c", &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$@\""), "sh"]);
        limited.arg(binary("learner")).args(learner.get_args()).current_dir(folder.path(""));
        limited.env_clear().envs(learner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let said = Process::spawn(&mut limited).exits_with(1).await;
        assert_says(&said, "the disk is full; make room, and the same command resumes after step 2");
        assert_says(&said, file);
        assert!(last() == before && kept(&folder, "out") == BTreeSet::from([1, 2]));
    }
    // As a kill in the middle of a write leaves it.
    folder.write("out/checkpoints/step-000009.partial", "half");
    assert_says(&folder.train(&format!("--out out {flags}")).await, "resuming after step 2");
    assert_same_run(&folder, "out", "steady");
    assert_eq!(kept(&folder, "out"), kept(&folder, "steady"));
}

#[tokio::test]
async fn a_run_that_samples_ahead_resumes_with_each_task_trained_once_and_within_its_staleness() {
    let steady = Scripted::serve(|call| by_length(&call)).await;
    let pausing = Scripted::serve(|call| if call.serial >= 40 { Answer::Hang } else { by_length(&call) }).await;
    let folder = Folder::with_environment(&steady.url);
    let flags = "--set train.steps=8 --set train.max_staleness=2 --set eval.every=0 --set checkpoint.every=1";
    folder.train(&format!("--out steady {flags}")).await;

    let mut first = folder.learner(&format!("--out out {flags} --set env.urls={}", pausing.url));
    pausing.hangs().await;
    first.says("step 3/8").await;
    first.kill().await;
    assert_says(&folder.train(&format!("--out out {flags}")).await, "resuming after step");

    let [resumed, undisturbed] = ["out", "steady"].map(|run| {
        let lines = folder.lines(&format!("{run}/ledger.jsonl"));
        lines.iter().map(|line| (line["group"].clone(), line["task"].clone())).collect::<Vec<_>>()
    });
    assert_eq!(resumed, undisturbed);
    let [steps, versions] = ["step", "version"].map(|field| folder.column("out/ledger.jsonl", field));
    assert!(steps.iter().zip(versions).all(|(step, version)| (0.0..=2.0).contains(&(step - 1.0 - version))));
    assert_eq!(folder.column("out/metrics.jsonl", "step"), folder.column("steady/metrics.jsonl", "step"));
}
