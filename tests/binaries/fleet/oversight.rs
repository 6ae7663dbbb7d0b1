//! What the learner demands of its actors, and says of them.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use tonic::Code;
use troupe_proto::{EpisodeResult, MAX_MESSAGE_BYTES, episode_result::Outcome, learner_message::Message};

use super::puppet::{Puppet, status_when};
use crate::{
    scripted::{Answer, Scripted, by_length},
    support::{Folder, Process, assert_says, eventually, reserve_address},
};

/// A learner of a tabular policy that never changes, and its address.
async fn tabular(folder: &Folder, flags: &str) -> (Process, String) {
    let fixed = "--set model.kind=tabular --set train.learning_rate=0 --set train.max_staleness=0 --set eval.every=0";
    let mut learner = folder.learner(&format!("--out out --bind 127.0.0.1:0 {fixed} {flags}"));
    let url = learner.says("listening on ").await;
    (learner, url)
}

fn with_choices() -> Folder {
    Folder::new("[env]\nname = 'compiler-opt'\n")
}

#[tokio::test]
async fn status_shows_the_step_the_ledger_the_actors_and_the_room_for_more() {
    let folder = with_choices();
    let (learner, url) = tabular(&folder, "").await;
    let mut puppet = Puppet::join(&url, "one\nof a kind", 4).await.unwrap();
    for _ in 0..2 {
        let Ok(Message::Lease(lease)) = puppet.receive().await else { panic!("it is no lease") };
        puppet.answer(&lease, 0.0).await;
    }
    assert!(matches!(puppet.receive().await, Ok(Message::Lease(_))));

    let ask = |flags: &str| folder.start("learner", &format!("status --learner {url} {flags}"));
    let text = ask("").exits_with(0).await;
    for words in
        ["1 of 6", "4 opened: 1 waiting, 1 leased, 0 queued, 2 trained", "8 actors; raise train.groups_per_step"]
    {
        assert_says(&text, words);
    }
    let status: Value = serde_json::from_str(&ask("--json").exits_with(0).await).unwrap();
    let actor = &status["actors"][0];
    let shown = json!([actor["name"], actor["state"], actor["version"], actor["load"], actor["episodes"]]);
    assert_eq!(shown, json!(["one of a kind", "working", 1, 4, 8]));
    assert!(actor["episodes_per_second"].as_f64().unwrap() > 0.0);

    learner.kill().await;
    let (nobody, _reserved) = reserve_address();
    assert_says(
        &folder.start("learner", &format!("status --learner {nobody}")).exits_with(1).await,
        "cannot ask the learner",
    );
    let other = Scripted::serve(|_| Answer::Fail).await;
    assert_says(
        &folder.start("learner", &format!("status --learner {}", other.url)).exits_with(2).await,
        "not a learner",
    );
}

#[tokio::test]
async fn what_is_past_a_limit_is_refused_with_the_reason() {
    let folder = with_choices();
    let (_learner, url) = tabular(&folder, "--set fleet.max_actors=1").await;
    let greedy = folder.start("actor", &format!("--learner {url} --episodes 65537"));
    assert_says(&greedy.exits_with(2).await, "lower --episodes");

    let mut only = Puppet::join(&url, "only", 1).await.unwrap();
    folder.start("actor", &format!("--learner {url}")).says("its limit of 1 actors (fleet.max_actors)").await;
    assert_eq!(status_when(&url, |_| true).await.room.unwrap().setting, "fleet.max_actors");

    only.receive().await.unwrap();
    only.send(EpisodeResult { outcome: Some(Outcome::Failure("x".repeat(MAX_MESSAGE_BYTES))), ..Default::default() })
        .await;
    assert_eq!(eventually(only.receive()).await.unwrap_err().code(), Code::OutOfRange);
}

#[tokio::test]
async fn an_actor_whose_log_probabilities_are_wrong_is_quarantined_and_told_why() {
    let folder = with_choices();
    let (mut learner, url) = tabular(&folder, "--set train.steps=100000 --set sampling.max_turns=2").await;
    let mut wrong = Puppet::join(&url, "wrong", 4).await.unwrap();
    let _right = folder.start("actor", &format!("--learner {url} --episodes 4"));
    eventually(status_when(&url, |status| status.actors.len() == 2)).await;
    let reason = loop {
        match eventually(wrong.receive()).await.unwrap() {
            Message::Lease(lease) => wrong.answer(&lease, 1.0).await,
            Message::Revoke(_) => {}
            Message::Quarantine(reason) => break reason,
        }
    };
    assert_says(&reason, "log-probabilities");
    learner.says("quarantined actor wrong").await;

    drop(wrong);
    let again = async { Puppet::join(&url, "wrong", 4).await?.receive().await };
    assert_eq!(again.await.unwrap(), Message::Quarantine(reason));
    let step = status_when(&url, |_| true).await.step;
    eventually(status_when(&url, |status| status.step > step + 2)).await;
}

#[tokio::test]
async fn an_actor_keeps_its_leases_while_it_waits_for_the_environment_and_not_once_it_is_frozen() {
    let hanging = Scripted::serve(|_| Answer::Hang).await;
    let folder = Folder::with_environment(&hanging.url);
    let settings =
        "--set fleet.lease_seconds=4 --set env.timeout_seconds=600 --set train.max_staleness=0 --set eval.every=0";
    let mut learner = folder.learner(&format!("--out out --bind 127.0.0.1:0 {settings}"));
    let url = learner.says("listening on ").await;
    let actor = folder.start("actor", &format!("--learner {url} --threads 1"));
    hanging.hangs().await;

    tokio::spawn(Puppet::join(&url, "spare", 8).await.unwrap().stall());
    // A lease straggles no sooner than it would have expired.
    let ledger = eventually(status_when(&url, |status| status.actors[1].load > 0)).await.ledger.unwrap();
    assert_eq!((ledger.leases_doubled, ledger.leases_expired), (1, 0));
    actor.signal("STOP").await;
    learner.says("made no progress in fleet.lease_seconds").await;
    eventually(status_when(&url, |status| status.actors[1].load == 8)).await;
}

#[tokio::test]
async fn an_actor_never_takes_a_lost_version_for_the_new_one_of_that_number() {
    static RESTARTED: AtomicBool = AtomicBool::new(false);
    // Before the restart, step 1 learns the opposite, and step 2 holds its version 1 on the actor.
    let fickle = Scripted::serve(|call| match call.serial {
        _ if RESTARTED.load(Ordering::Relaxed) => by_length(&call),
        0..8 => Answer::Done(call.reply.text.len() as f64),
        _ => Answer::Hang,
    })
    .await;
    let folder = Folder::with_environment(&fickle.url);
    let (address, _reserved) = reserve_address();
    let settings = "--set train.max_staleness=0 --set eval.every=0 --set train.learning_rate=0.05";
    let start = || folder.learner(&format!("--out out --bind {address} {settings}"));
    let (first, actor) = (start(), folder.start("actor", &format!("--learner {address} --threads 1")));
    fickle.hangs().await;
    first.kill().await;
    let lost = folder.column("out/metrics.jsonl", "reward_mean");

    RESTARTED.store(true, Ordering::Relaxed);
    start().exits_with(0).await;
    actor.exits_with(0).await;
    folder.train(&format!("--out steady {settings}")).await;
    assert_eq!(lost, [-folder.column("out/metrics.jsonl", "reward_mean")[0]]);
    assert!(folder.adapter("out") == folder.adapter("steady"));
}
