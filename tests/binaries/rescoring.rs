//! A score belongs to one reward, also where no fingerprint shows that it changed.

use std::sync::{
    Arc,
    atomic::{AtomicI32, Ordering::Relaxed},
};

use serde_json::json;

use crate::{
    scripted::{Answer, Call, Scripted, Stage},
    support::{Folder, assert_says},
};

/// A reward for each byte of the reply, which the test can change behind the fingerprint.
async fn priced(stage: Stage) -> (Scripted, Arc<AtomicI32>) {
    let price = Arc::new(AtomicI32::new(1));
    let own = Arc::clone(&price);
    let script = move |call: Call| Answer::Done(f64::from(own.load(Relaxed)) * call.reply.text.len() as f64);
    (Scripted::serve_on(stage, script).await, price)
}

fn opaque() -> Stage {
    Stage { opaque: true, ..Stage::default() }
}

#[tokio::test]
async fn a_reward_that_changed_unseen_is_a_new_run_or_is_refused_by_name() {
    let (server, price) = priced(opaque()).await;
    let folder = Folder::with_environment(&server.url);
    let runs = || folder.path("runs").read_dir().unwrap().count();
    for out in ["", "--out out"] {
        assert_says(&folder.train(out).await, "Trained 6 steps");
        assert_says(&folder.train(out).await, "trained nothing");
    }
    price.store(-1, Relaxed);
    let before = folder.read("out/troupe.json") + &folder.read("out/metrics.jsonl");
    assert_says(&folder.learner("--out out").exits_with(2).await, "the reward `score` changed");
    assert_eq!(folder.read("out/troupe.json") + &folder.read("out/metrics.jsonl"), before);
    assert_says(&folder.train("").await, "Trained 6 steps");
    for own in [-1, 1] {
        price.store(own, Relaxed);
        assert!(folder.train("").await.contains("trained nothing") && runs() == 2);
    }
    assert_says(&folder.train("--set train.steps=7").await, "the same one of 6 steps instead, add --out runs/");
}

#[tokio::test]
async fn a_noisy_reward_is_not_taken_for_a_changed_one() {
    let noisy = |call: Call| {
        Answer::Done(f64::from(troupe_episode::seed::derive("noise", &[call.serial as u64]).is_multiple_of(5)))
    };
    let folder = Folder::with_environment(&Scripted::serve_on(opaque(), noisy).await.url);
    for steps in 2..6 {
        folder.train(&format!("--out out --set train.steps={steps}")).await;
    }
}

#[tokio::test]
async fn a_run_with_a_fingerprint_of_an_earlier_kind_resumes_unless_its_rewards_differ() {
    let (server, price) = priced(Stage { fingerprint: "new:1", ..Stage::default() }).await;
    let folder = Folder::with_environment(&server.url);
    folder.train("").await;
    let run = "runs/".to_owned()
        + folder.path("runs").read_dir().unwrap().next().unwrap().unwrap().file_name().to_str().unwrap();
    let old = format!("{}-00000000", run.rsplit_once('-').unwrap().0);
    std::fs::rename(folder.path(&run), folder.path(&old)).unwrap();
    let mut manifest = folder.json(&format!("{old}/troupe.json"));
    manifest["identity"]["the environment's data or options"] = json!("0123");
    manifest["identity"].as_object_mut().unwrap().remove("context given").unwrap();
    folder.write(&format!("{old}/troupe.json"), manifest.to_string());

    price.store(2, Relaxed);
    assert_says(&folder.learner(&format!("--out {old}")).exits_with(2).await, "the reward `score` changed");
    price.store(1, Relaxed);
    assert_says(&folder.train("").await, &format!("the run directory is {old}"));
}
