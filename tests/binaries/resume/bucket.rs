//! Runs whose checkpoints go to S3. `scripts/test-storage.sh` runs those that need a server.
//!
//! Every learner here is given an endpoint and a metadata address on loopback, so that nothing is sent elsewhere.

use std::{fs, path::Path};

use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpSocket},
    process::Command,
};

use super::{
    assert_same_run,
    checkpoints::peaks_at_step_2,
    server::{BUCKET, KEY_ID, READER_KEY_ID, SECRET, Server},
};
use crate::{
    scripted::{Answer, Scripted, by_length},
    support::{Folder, Process, assert_says, reserve_address},
};

fn command(folder: &Folder, endpoint: &str, args: &str) -> Command {
    let mut command = folder.command("learner", &format!("--config run.toml {args}"));
    command.env("TROUPE_CHECKPOINT__URL", format!("s3://{BUCKET}/team/run"));
    command.env("AWS_ENDPOINT_URL", endpoint).env("AWS_METADATA_ENDPOINT", endpoint);
    command.env("AWS_ACCESS_KEY_ID", KEY_ID).env("AWS_SECRET_ACCESS_KEY", SECRET);
    command
}

fn learner(folder: &Folder, server: &Server, args: &str) -> Process {
    Process::spawn(&mut command(folder, &server.endpoint, args))
}

/// An actor, and the flags of each learner that it is to serve in turn. The socket holds their address.
fn lasting_actor(folder: &Folder) -> (Process, String, TcpSocket) {
    let (address, socket) = reserve_address();
    let actor = folder.start("actor", &format!("--learner {address} --threads 1"));
    (actor, format!("--bind {address} --set train.max_staleness=0"), socket)
}

async fn index(server: &Server) -> Value {
    serde_json::from_slice(&server.get("team/run/index.json").await).unwrap()
}

async fn listed_steps(server: &Server) -> Vec<u64> {
    index(server).await["checkpoints"].as_array().unwrap().iter().map(|entry| entry["step"].as_u64().unwrap()).collect()
}

#[track_caller]
fn assert_no_secret(text: &str) {
    assert!(![KEY_ID, READER_KEY_ID, SECRET].iter().any(|secret| text.contains(secret)), "{text}");
}

fn assert_no_secret_in(path: &Path) {
    match path.read_dir() {
        Ok(entries) => entries.for_each(|entry| assert_no_secret_in(&entry.unwrap().path())),
        Err(_) => assert_no_secret(&String::from_utf8_lossy(&fs::read(path).unwrap())),
    }
}

/// An empty store that has no bulk delete, and answers a conditional write with `conditional`.
async fn modest_store(conditional: u16) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (mut stream, mut head) = (BufReader::new(stream), String::new());
            while stream.read_line(&mut head).await.unwrap() > 2 {}
            let (status, body) = match head.split(' ').next().unwrap() {
                "GET" => (200, "<ListBucketResult/>"),
                "POST" => (501, ""),
                _ if head.contains("if-match") => (conditional, ""),
                _ => (200, ""),
            };
            let headers = format!("etag: \"1\"\r\nconnection: close\r\ncontent-length: {}", body.len());
            stream.write_all(format!("HTTP/1.1 {status} X\r\n{headers}\r\n\r\n{body}").as_bytes()).await.unwrap();
            drop(stream.read_to_end(&mut Vec::new()).await);
        }
    });
    endpoint
}

#[tokio::test]
async fn a_store_needs_no_bulk_delete_but_must_fence_unless_that_is_turned_off() {
    // The model is looked for only once the store has passed.
    let (folder, passed) = (Folder::with_dataset(), "there is no folder");
    for (conditional, setting, words) in
        [(412, "etag", passed), (200, "etag", "ignores If-Match"), (200, "disabled", passed)]
    {
        let mut command = command(&folder, &modest_store(conditional).await, "--set model.name=./absent");
        assert_says(&Process::spawn(command.env("AWS_CONDITIONAL_PUT", setting)).exits_with(2).await, words);
    }
}

#[tokio::test]
async fn a_bucket_that_is_misnamed_or_out_of_reach_stops_the_run_before_it_begins() {
    let (folder, (address, _socket)) = (Folder::with_dataset(), reserve_address());
    let endpoint = format!("http://{address}");
    for (name, value, code, cause) in [
        ("TROUPE_CHECKPOINT__URL", "runs/first".into(), 2, "must be s3://BUCKET/PREFIX"),
        ("TROUPE_CHECKPOINT__URL", format!("s3://{KEY_ID}:{SECRET}@runs/first"), 2, "must be s3://BUCKET/PREFIX"),
        ("AWS_ENDPOINT_URL", address.clone(), 2, "AWS_ENDPOINT_URL must be"),
        ("AWS_ENDPOINT_URL", format!("http://{KEY_ID}:{SECRET}@{address}"), 2, "AWS_ENDPOINT_URL must be"),
        ("AWS_SESSION_TOKEN", format!("{SECRET}\n"), 2, "AWS_SESSION_TOKEN holds"),
        ("AWS_REGION", "eu-west-1".into(), 1, "it cannot be reached"),
    ] {
        let said = Process::spawn(command(&folder, &endpoint, "--out out").env(name, value)).exits_with(code).await;
        assert_says(&said, cause);
        assert_no_secret(&said);
        assert!(!folder.path("out").exists());
    }
}

#[tokio::test]
#[ignore = "needs an S3 server; see `make test-storage`"]
async fn a_run_goes_on_from_machine_to_machine_with_nothing_but_its_bucket() {
    let (server, steady) = (Server::start().await, Scripted::serve(|call| by_length(&call)).await);
    let folder = Folder::with_environment(&steady.url);
    folder.train("--out steady --set train.steps=8").await;
    // With 5 evaluation episodes first and 8 a step: in step 2, and then in step 6.
    let pausing =
        |serial| Scripted::serve(move |call| if call.serial == serial { Answer::Hang } else { by_length(&call) });
    let (early, late) = (pausing(20).await, pausing(44).await);
    let machine = |out: &str, env: &Scripted| {
        let flags = "--set train.steps=8 --set checkpoint.every=3";
        learner(&folder, &server, &format!("--out {out} {flags} --set env.urls={}", env.url))
    };

    let first = machine("first", &early);
    early.hangs().await;
    // It has no checkpoint yet.
    let stranger = learner(&folder, &server, "--out stranger --set seed=7");
    assert_says(&stranger.exits_with(2).await, "it holds another run");
    first.signal("TERM").await;
    assert_says(&first.exits_with(75).await, "uploaded step 1");

    let mut second = machine("second", &late);
    second.says("resuming after step 1").await;
    late.hangs().await;
    second.says("uploaded step 4").await;
    second.kill().await;

    // The first machine comes back, with a directory that is behind the bucket.
    let said = machine("first", &steady).exits_with(0).await;
    assert_says(&said, "resuming after step 4");
    assert_same_run(&folder, "first", "steady");
    assert_no_secret(&said);
    assert_no_secret_in(&folder.path("first"));

    assert!(server.get("team/run/adapter/adapter_model.safetensors").await == folder.adapter("steady"));
    for name in ["metrics.jsonl", "eval.jsonl", "ledger.jsonl", "comparison.json", "run.toml", "rewards.csv"] {
        assert_eq!(server.get(&format!("team/run/{name}")).await, folder.read(&format!("first/{name}")).as_bytes());
    }
    let transcripts = server.list("team/run/episodes/").await;
    assert_eq!(transcripts.len(), folder.path("steady/episodes").read_dir().unwrap().count());
    for name in transcripts {
        let stored = server.get(&format!("team/run/episodes/{name}")).await;
        assert_eq!(stored, folder.read(&format!("steady/episodes/{name}")).as_bytes());
    }

    // A machine with no step to train and no transcripts has a poorer report than the bucket's.
    machine("third", &steady).exits_with(0).await;
    assert!(folder.read("third/report.html") != folder.read("first/report.html"));
    assert!(server.get("team/run/report.html").await == folder.read("first/report.html").as_bytes());
}

#[tokio::test]
#[ignore = "needs an S3 server; see `make test-storage`"]
async fn the_bucket_keeps_the_newest_and_the_best_and_a_damaged_one_is_passed_over() {
    let (server, folder) = (Server::start().await, Folder::with_environment(&peaks_at_step_2().await.url));
    let flags = "--set train.lr_schedule=constant --set eval.every=1";
    // One run for each step, since a checkpoint that is overtaken before its turn is never uploaded.
    for steps in 1..=4 {
        learner(&folder, &server, &format!("--out out {flags} --set train.steps={steps}")).exits_with(0).await;
    }
    assert_eq!(listed_steps(&server).await, [4, 3]);
    assert_eq!(server.list("team/run/checkpoints/").await.len(), 2 * 4 + 1);
    let best = |run: &str| fs::read(folder.path(run).join("best/adapter_model.safetensors")).unwrap();
    assert!(server.get("team/run/best/adapter_model.safetensors").await == best("out"));

    let steady = Scripted::serve(|call| by_length(&call)).await;
    let again = |out| format!("--out {out} {flags} --set train.steps=4 --set env.urls={}", steady.url);
    let (listed, file) =
        (index(&server).await["best"].clone(), |step| format!("out/checkpoints/step-{step:06}.safetensors"));
    folder.write(&file(2), "torn");
    learner(&folder, &server, &again("out")).exits_with(0).await;
    fs::remove_file(folder.path(&file(2))).unwrap();
    learner(&folder, &server, &again("out")).exits_with(0).await;
    assert_eq!(index(&server).await["best"], listed);
    [3, 4].into_iter().for_each(|step| folder.write(&file(step), "torn"));
    assert_says(&learner(&folder, &server, &again("out")).exits_with(0).await, "fetched the checkpoint of step 4");

    let newest = format!(
        "team/run/checkpoints/{}",
        index(&server).await["checkpoints"][0]["checkpoint"]["name"].as_str().unwrap()
    );
    let mut bytes = server.get(&newest).await;
    *bytes.last_mut().unwrap() ^= 1;
    server.put(&newest, &bytes).await;
    let said = learner(&folder, &server, &again("fresh")).exits_with(0).await;
    assert_says(&said, "does not match its checksum");
    assert_says(&said, "resuming after step 3");
    assert!(folder.adapter("fresh") == folder.adapter("out") && best("fresh") == best("out"));
    assert_eq!(folder.column("fresh/eval.jsonl", "step"), [0.0, 1.0, 2.0, 3.0, 4.0]);

    for name in server.list("team/run/checkpoints/").await {
        server.put(&format!("team/run/checkpoints/{name}"), b"torn").await;
    }
    assert_says(&learner(&folder, &server, &again("last")).exits_with(2).await, "every checkpoint there is damaged");
}

#[tokio::test]
#[ignore = "needs an S3 server; see `make test-storage`"]
async fn an_outage_in_the_middle_of_a_large_upload_holds_up_nothing_and_loses_nothing() {
    let (server, folder) = (Server::start().await, Folder::with_dataset());
    // At this rank a checkpoint goes in three parts.
    let flags = "--set lora.rank=1024 --set eval.every=0 --set checkpoint.every=1 --set train.lr_schedule=constant";
    let machine =
        |out: &str, steps| learner(&folder, &server, &format!("--out {out} {flags} --set train.steps={steps}"));
    machine("first", 1).exits_with(0).await;
    assert!(fs::metadata(folder.path("first/checkpoints/step-000001.safetensors")).unwrap().len() > 16 << 20);

    server.allow(12 << 20);
    let (mut actor, remote, _socket) = lasting_actor(&folder);
    let mut cut_off = machine(&format!("first {remote}"), 3);
    cut_off.says("step 3/3").await;
    cut_off.says("cannot upload step 3").await;
    cut_off.signal("TERM").await;
    assert_says(&cut_off.exits_with(75).await, "is behind; the same command uploads the rest");
    assert_eq!(listed_steps(&server).await, [1]);
    actor.assert_running();

    server.allow(12 << 20);
    let mut patient = machine(&format!("second {remote}"), 3);
    patient.says("resuming after step 1").await;
    patient.says("cannot upload step 3").await;
    server.allow(usize::MAX);
    patient.exits_with(0).await;
    assert_says(&actor.exits_with(0).await, "the run is complete");

    assert_says(&machine("third", 3).exits_with(0).await, "resuming after step 3");
    assert!(folder.adapter("third") == folder.adapter("first"));
    assert_eq!(folder.column("third/metrics.jsonl", "step"), [1.0, 2.0, 3.0]);
}

#[tokio::test]
#[ignore = "needs an S3 server; see `make test-storage`"]
async fn a_second_learner_fences_the_first_and_one_that_does_not_belong_is_refused() {
    let (server, folder) = (Server::start().await, Folder::with_dataset());
    let endless =
        "--set train.steps=1000000 --set train.lr_schedule=constant --set eval.every=0 --set checkpoint.every=2";
    let (actor, remote, _socket) = lasting_actor(&folder);
    let mut first = learner(&folder, &server, &format!("--out first {endless} {remote}"));
    first.says("uploaded step").await;
    first.signal("STOP").await;

    server.put("theirs/adapter/adapter_config.json", b"{}").await;
    server.put("site/report.html", b"mine").await;
    for (name, value, cause) in [
        ("TROUPE_CHECKPOINT__URL", "s3://runs/site", "a run would overwrite its report.html"),
        ("TROUPE_CHECKPOINT__URL", "s3://absent/run", "there is no such bucket"),
        ("TROUPE_CHECKPOINT__URL", "s3://runs/theirs", "a run would overwrite its adapter"),
        ("AWS_SECRET_ACCESS_KEY", "wrong", "these credentials may not"),
        ("AWS_ACCESS_KEY_ID", READER_KEY_ID, "these credentials may not"),
        ("TROUPE_SEED", "7", "it holds another run: seed was 0 and is now 7"),
    ] {
        let mut command = command(&folder, &server.endpoint, &format!("--out refused {endless}"));
        let said = Process::spawn(command.env(name, value)).exits_with(2).await;
        assert_says(&said, cause);
        assert_no_secret(&said);
    }
    assert_eq!(index(&server).await["holder"]["epoch"], 1);

    // Beyond whatever the first has uploaded.
    let steps = folder.read("first/metrics.jsonl").lines().count() + 1;
    learner(&folder, &server, &format!("--out second {endless} --set train.steps={steps}")).exits_with(0).await;
    let before = index(&server).await;
    first.signal("CONT").await;
    assert_says(&first.exits_with(2).await, "another learner has taken the run over");
    assert_eq!(index(&server).await, before);
    let third = learner(&folder, &server, &format!("--out third {endless} {remote} --set train.steps={steps}"));
    assert_says(&third.exits_with(0).await, &format!("resuming after step {steps}"));
    assert!(folder.adapter("third") == folder.adapter("second"));
    assert_says(&actor.exits_with(0).await, "the run is complete");
}

#[tokio::test]
#[ignore = "needs an S3 server; see `make test-storage`"]
async fn each_run_of_a_sweep_has_a_prefix_of_its_own_and_comes_back_from_it() {
    let (server, folder) = (Server::start().await, Folder::with_dataset());
    for (out, untrained) in [("first", 0), ("second", 2)] {
        let mut sweep = folder.command("learner", &format!("sweep --config run.toml --over seed=1,2 --out {out}"));
        let alone = command(&folder, &server.endpoint, "");
        sweep.envs(alone.as_std().get_envs().filter_map(|(name, value)| Some((name, value?))));
        assert_eq!(Process::spawn(&mut sweep).exits_with(0).await.matches("trained nothing").count(), untrained);
    }
    for seed in [1, 2] {
        let index: Value =
            serde_json::from_slice(&server.get(&format!("team/run/seed={seed}/index.json")).await).unwrap();
        assert_eq!(index["identity"]["seed"], seed);
    }
    assert_eq!(folder.json("first/ranking.json"), folder.json("second/ranking.json"));
}

#[tokio::test]
#[ignore = "needs an S3 server; see `make test-storage`"]
async fn a_warm_start_goes_on_from_its_bucket_and_plays_nothing_again() {
    let (server, folder) =
        (Server::start().await, Folder::new("[env]\nname = 'support-ops'\noptions.scenarios = ['triage']\n"));
    let flags = "--set warm_start.policy=heuristic --set warm_start.episodes=4 --set warm_start.epochs=40 \
                 --set train.steps=0 --set eval.every=0";
    folder.train(&format!("--out steady {flags}")).await;
    let machine = |out: &str| learner(&folder, &server, &format!("--out {out} {flags}"));

    let mut first = machine("first");
    first.says("steps to go").await;
    first.signal("TERM").await;
    first.exits_with(75).await;
    let said = machine("second").exits_with(0).await;
    assert!(said.contains("fetched the checkpoint of step 0") && !said.contains("episodes earned"), "{said}");
    // The first machine comes back, with a checkpoint of the same step that is behind the bucket's.
    assert_says(&machine("first").exits_with(0).await, "already finished");
    assert!(["first", "second"].iter().all(|run| folder.adapter(run) == folder.adapter("steady")));
}
