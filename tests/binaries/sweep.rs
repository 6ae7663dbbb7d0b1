//! `learner sweep`, and `learner eval` with several adapters.

use std::{
    fs::{self, File},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    scripted::{Answer, Call, Scripted, Stage},
    support::{Folder, Process, assert_says, eventually},
};

const TABULAR: &str = "--set model.kind=tabular --set checkpoint.every=2 --report-bind off";
/// The replies of a run: six steps of eight episodes, and three evaluations of twenty tasks.
const CALLS: usize = 6 * 8 + 3 * 20;
const RATES: [&str; 2] = ["train.learning_rate=0.0001", "train.learning_rate=2"];

/// One of two replies pays. A call hangs once as many have passed as the test stores.
async fn game() -> (Scripted, Folder, Arc<AtomicUsize>) {
    let hang_after = Arc::new(AtomicUsize::new(usize::MAX));
    let own = Arc::clone(&hang_after);
    let script = move |call: Call| match own.fetch_sub(1, Relaxed) == 0 {
        true => Answer::Hang,
        false => Answer::Done(call.task.seed as f64 + f64::from(call.reply.text == "left")),
    };
    let server =
        Scripted::serve_on(Stage { choices: &["left", "right"], eval_tasks: 20, ..Stage::default() }, script).await;
    let folder = Folder::with_environment(&server.url);
    (server, folder, hang_after)
}

fn sweep(folder: &Folder, args: &str) -> Process {
    folder.start("learner", &format!("sweep --config run.toml {TABULAR} {args}"))
}

/// One field of each row of a ranking.
fn cells(ranking: &Value, field: &str) -> Value {
    ranking["rows"].as_array().unwrap().iter().map(|row| row.pointer(field).cloned().unwrap_or_default()).collect()
}

#[tokio::test]
async fn a_sweep_ends_with_paired_lifts_and_an_added_value_runs_alone() {
    let (_server, folder, _) = game().await;
    let said = sweep(&folder, "--over train.learning_rate=1e-4,2").exits_with(0).await;
    assert_says(&said, "train.learning_rate=2 is clearly the best of 2 runs");
    let out = said.split_once("the sweep's directory is ").unwrap().1.lines().next().unwrap();
    let ranking = folder.json(&format!("{out}/ranking.json"));
    assert_eq!((&ranking["format"], &ranking["settings"]), (&json!(1), &json!(["train.learning_rate"])));
    let rewards = RATES.map(|run| folder.column(&format!("{out}/{run}/episodes/eval-000006.jsonl"), "reward"));
    let gain = rewards[1].iter().zip(&rewards[0]).map(|(fast, slow)| fast - slow).sum::<f64>() / 20.0;
    let lift = &ranking["rows"][1]["lift_over_best"];
    assert!(lift["mean"] == -gain && lift["interval"].as_f64() < Some(gain), "{lift}");
    assert!(ranking["rows"][0]["reward"]["interval"].as_f64() > Some(gain), "unpaired, this gain would not show");
    assert_says(&folder.read(&format!("{out}/report.html")), "id=\"index-1\"");

    let said = sweep(&folder, "--over train.learning_rate=0.5,2.0,0.0001").exits_with(0).await;
    assert_eq!([said.matches("has already finished").count(), said.matches("starting run").count()], [2, 1], "{said}");
    assert_eq!(folder.json(&format!("{out}/ranking.json"))["rows"].as_array().unwrap().len(), 3);
    folder.start("learner", &format!("report {out} --out again.html")).exits_with(0).await;
    assert_says(&folder.read("again.html"), "id=\"index-2\"");

    let said = sweep(&folder, &format!("--over train.learning_rate=7,2 --set seed=1 --out {out}")).exits_with(2).await;
    assert_says(&said, "holds another run: seed was 0 and is now 1");
    assert!(!folder.path(&format!("{out}/train.learning_rate=7")).exists());
}

#[tokio::test]
async fn a_sweep_that_is_killed_or_interrupted_goes_on_to_the_same_adapters() {
    let (server, folder, hang_after) = game().await;
    let args = "--over train.learning_rate=1e-4,2,3 --out out";
    // The second run hangs in step 4, then in step 4 again, and then in step 6.
    for (signal, calls, resumed) in [("KILL ", CALLS + 20 + 3 * 8, 0), ("TERM ", 8, 2), ("INT -- -", 8 + 20 + 8, 3)] {
        hang_after.store(calls, Relaxed);
        let mut command = folder.command("learner", &format!("sweep --config run.toml {TABULAR} {args}"));
        let running = Process::spawn(command.process_group(0));
        server.hangs().await;
        // Ctrl-C reaches the whole group, and the others only the sweep's own process.
        let kill = format!("kill -s {signal}{}", running.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
        if resumed == 0 {
            running.ends().await;
            // The run's process goes too, and so lets go of its directory.
            let lock = File::open(folder.path("out").join(RATES[1])).unwrap();
            eventually(tokio::task::spawn_blocking(move || lock.lock())).await.unwrap().unwrap();
        } else {
            let said = running.exits_with(75).await;
            assert_says(&said, &format!("resuming after step {resumed}"));
            assert_says(&said, "2 of 3 runs have not finished");
            assert_eq!(cells(&folder.json("out/ranking.json"), "/problem"), json!([null, "stopped", "waiting"]));
        }
    }
    let said = sweep(&folder, args).exits_with(0).await;
    assert_says(&said, "run 1 of 3 has already finished");
    assert_says(&said, "resuming after step 5");
    folder.train(&format!("{TABULAR} --set {} --out alone", RATES[1])).await;
    assert_eq!(folder.read(&format!("out/{}/adapter/policy.json", RATES[1])), folder.read("alone/adapter/policy.json"));
}

#[tokio::test]
async fn a_run_that_fails_loses_no_other_and_other_rewards_share_no_lift() {
    let (_server, folder, _) = game().await;
    let flags = "--over env.reward_weights.score=1e101,1,2 --set wandb.project=p --set wandb.launch=false --out out";
    let said = sweep(&folder, &format!("{flags} --log-format json")).exits_with(1).await;
    assert_says(&said, "1 of 3 runs failed");
    let (log, table) = said.split_once("\nHeld-out reward, with").unwrap();
    assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
    assert_says(table, "failed: the reward `score` was");
    assert_says(table, "The sets differ in env.reward_weights");
    let ranking = folder.json("out/ranking.json");
    assert_eq!(
        [cells(&ranking, "/set"), cells(&ranking, "/lift_over_best")],
        [json!([1, 2, null]), json!([null, null, null])]
    );
    let id = |weight| folder.json(&format!("out/env.reward_weights.score={weight}/wandb.json"))["id"].clone();
    assert_ne!(id(1), id(2));
}

#[tokio::test]
async fn every_setting_is_checked_before_anything_is_written() {
    let folder = Folder::new("[env]\nname = 'compiler-opt'\n");
    for (over, words) in [
        ("train.learning_rate=1e-4,0.0001", "1e-4 and 0.0001 are the same setting"),
        ("seed=1,1", "a value twice"),
        ("seed=1 --over seed=2", "--over seed is given twice"),
        ("seed=1,", "value 2 is missing"),
        ("train.learning_rat=1,2", "--over: train.learning_rat: unknown setting"),
        ("train.steps=1,0", "--over: train.steps: "),
        ("env.options.max_turns=3,many", "max_turns=many cannot run: --over: env.options.max_turns: "),
        ("model.name=model,./absent --set model.kind=language", "there is no folder"),
        ("env.options.max_turns=3,4 --set env.urls=127.0.0.1:1", "would change nothing"),
    ] {
        assert_says(&sweep(&folder, &format!("--over {over}")).exits_with(2).await, words);
        assert!(!folder.path("runs").exists(), "{over}");
    }
}

#[tokio::test]
async fn several_adapters_of_any_shape_score_as_each_did_in_its_own_run() {
    let folder = Folder::with_dataset();
    let settings = "--config run.toml --set train.steps=2 --set train.learning_rate=0.05 --set eval.temperature=1";
    folder.start("learner", &format!("sweep {settings} --over lora.rank=2,3 --out out")).exits_with(0).await;
    folder.start("learner", &format!("{settings} --set lora.rank=3 --out alone")).exits_with(0).await;
    assert_eq!(folder.adapter("out/lora.rank=3"), folder.adapter("alone"));

    let eval =
        |flags: &str| folder.start("learner", &format!("eval {settings} --adapter out/lora.rank=2/adapter {flags}"));
    eval("--out scores").exits_with(0).await;
    let said = eval("out/lora.rank=3/adapter --out scores").exits_with(0).await;
    assert_eq!(said.matches("evaluating base").count(), 1);
    assert_says(&said, "lora.rank   tasks");
    let replies =
        |file: &str| folder.lines(file).iter().map(|line| line["turns"][0]["reply"].clone()).collect::<Vec<_>>();
    let played = ["adapter-1", "adapter-2"].map(|name| replies(&format!("scores/episodes/{name}.jsonl")));
    assert_eq!(played, [2, 3].map(|rank| replies(&format!("out/lora.rank={rank}/episodes/eval-000002.jsonl"))));
    assert_ne!(played[0], played[1]);
    let (scored, swept) = (folder.json("scores/ranking.json"), folder.json("out/ranking.json"));
    for field in ["/reward", "/lift", "/lift_over_best"] {
        assert_eq!(
            cells(&scored, field).as_array().unwrap()[..2],
            cells(&swept, field).as_array().unwrap()[..],
            "{field}"
        );
    }
    assert!(!folder.path("scores/comparison.json").exists() && folder.path("scores/report.html").exists());

    assert_says(&eval("--adapter ./out/lora.rank=2/adapter").exits_with(2).await, "it is given twice");
    assert_says(&eval("alone/adapter --bind 127.0.0.1:0").exits_with(2).await, "leave out --bind");
    fs::write(folder.path("alone/adapter/chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    assert_says(&eval("alone/adapter").exits_with(2).await, "evaluate them apart");
}

#[tokio::test]
async fn runs_of_different_seeds_hold_out_the_same_rows_and_are_paired() {
    let folder = Folder::with_dataset();
    folder
        .start("learner", "sweep --config run.toml --over seed=1,2 --set train.steps=1 --out seeds")
        .exits_with(0)
        .await;
    assert_eq!(folder.json("seeds/ranking.json")["sets"].as_array().unwrap().len(), 1);
}
