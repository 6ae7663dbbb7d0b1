//! The context limit decides rewards, so it is the run's and not the hardware's.

use serde_json::json;

use crate::{
    dictated::{END, dictate},
    scripted::{Answer, Call, Scripted, by_length},
    support::{Folder, assert_says},
};

const SMALL: &str = "--set actor.kv_cache_mib=1";

/// A model whose own limit is far beyond a small cache, and a first reply that may earn an observation between the two.
async fn folder() -> Folder {
    let flood: &'static str = "zq ".repeat(30_000).leak();
    let script = move |call: Call| match call.turn {
        1 => Answer::Continue(0.0, if call.reply.text == "BAD" { flood } else { "ok" }),
        _ => by_length(&call),
    };
    let folder = Folder::with_environment(&Scripted::serve(script).await.url);
    dictate(&folder, &[("", &["BAD", "GOOD"]), ("BAD", &[END]), ("GOOD", &[END])], "");
    let mut config = folder.json("model/config.json");
    config["max_position_embeddings"] = json!(200_000);
    folder.write("model/config.json", config.to_string());
    folder.write("run.toml", folder.read("run.toml").replace("every = 4", "every = 0"));
    folder
}

fn context_in(said: &str) -> u64 {
    said.split_once("the context limit is ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn an_episode_that_outgrows_the_cache_is_scored_and_the_limit_stays_with_the_run() {
    let folder = folder().await;
    let context = context_in(&folder.train(&format!("--out out {SMALL} --set train.steps=2")).await);
    assert_says(&folder.read("out/run.toml"), &format!("max_context = {context}\n"));
    assert_eq!(context_in(&folder.train("--out out --set train.steps=4").await), context);
    let steps = folder.lines("out/metrics.jsonl");
    assert!(steps.iter().all(|step| step["groups_failed"] == 0 && step["episodes"] == 8));
    assert!(steps[2..].iter().any(|step| step["stop_reasons"]["context_limit"].is_number()));

    // The same command finds its run, whatever the cache is now.
    folder.train(&format!("{SMALL} --set train.steps=1")).await;
    assert_says(&folder.train("--set train.steps=1").await, "trained nothing");
    let said = folder.learner(&format!("{SMALL} --set sampling.max_context={}", 2 * context)).exits_with(2).await;
    assert_says(&said, "actor.kv_cache_mib");
}

#[tokio::test]
async fn an_actor_that_cannot_hold_the_context_is_turned_away() {
    let folder = folder().await;
    let mut learner =
        folder.learner("--out out --bind 127.0.0.1:0 --set train.steps=1 --set sampling.max_context=20000");
    let url = learner.says("listening on ").await;
    let small = folder.start("actor", &format!("--learner {url} --threads 1 --kv-cache-mib 1"));
    assert_says(&small.exits_with(2).await, "the run's context is 20000; raise its --kv-cache-mib");
    let _large = folder.start("actor", &format!("--learner {url} --threads 1"));
    assert_says(&learner.exits_with(0).await, "away: its KV cache holds");
    assert_eq!(folder.column("out/metrics.jsonl", "attempts_failed"), [0.0]);
}
