//! What a table and its verdict may claim.

use serde_json::{Value, json};
use troupe_proto::{Observation, Reply};

use crate::{
    scripted::{Answer, Call, Scripted, Stage},
    support::{Folder, assert_says},
};

const SIDES: [&str; 2] = ["left", "right"];
const LEARNING: &str = "--out out --set model.kind=tabular --set train.group_size=16 --set train.learning_rate=0.5 --set eval.temperature=0";

fn sides() -> Stage {
    Stage { choices: &SIDES, random: Some(|rng| Reply::text(*rng.pick(&SIDES))), eval_tasks: 40, ..Stage::default() }
}

fn always_right(call: Call) -> Answer {
    Answer::Done(f64::from(call.reply.text == "right"))
}

/// What it said, its table and its diagnoses.
async fn train(stage: Stage, script: impl Fn(Call) -> Answer + Send + Sync + 'static) -> (String, Value, String) {
    let folder = Folder::with_environment(&Scripted::serve_on(stage, script).await.url);
    let said = folder.train(LEARNING).await;
    let table = folder.json("out/comparison.json");
    // A resume knows as much from the ledger.
    folder.train(LEARNING).await;
    assert_eq!(folder.json("out/comparison.json"), table);
    (said, table, folder.read("out/diagnoses.json"))
}

#[tokio::test]
async fn tasks_that_no_policy_can_play_are_counted_and_withhold_a_verdict_that_they_could_change() {
    let failing = |every: u64| {
        move |call: Call| match call.task.split() {
            troupe_proto::Split::Eval if call.task.seed.is_multiple_of(every) => Answer::Fail,
            _ => always_right(call),
        }
    };
    let (said, table, diagnoses) = train(sides(), failing(2)).await;
    assert_eq!([&table["left_out"], &table["scenarios"][0]["left_out"], &table["tasks"]], [20; 3]);
    assert_says(table["verdicts"]["base"].as_str().unwrap(), "withheld");
    assert_says(&said, "Tasks: 20 left out");
    assert_says(&diagnoses, "20 of 40 tasks were left out of the evaluation");
    assert_says(&diagnoses, "the script says so");

    let (_, table, _) = train(sides(), failing(40)).await;
    assert_eq!((&table["left_out"], &table["verdicts"]["base"]), (&json!(1), &json!("better")));
}

#[tokio::test]
async fn an_episode_with_no_reward_is_left_out_in_the_open() {
    let silent = |call: Call| if call.task.seed < 4 { Answer::Say(Observation::end()) } else { always_right(call) };
    let (_, table, diagnoses) = train(sides(), silent).await;
    assert_eq!(table["left_out"], 4);
    assert_says(&diagnoses, "they got no reward");
}

#[tokio::test]
async fn copies_count_once() {
    let repeating = Stage { prompt: |task, _| format!("{:?} {}", task.split(), task.seed % 4), ..sides() };
    let (said, table, _) = train(repeating, always_right).await;
    assert_eq!([&table["tasks"], &table["copies"], &table["overall"]["lift"]["base"]["tasks"]], [4, 36, 4]);
    assert_says(&said, "over base: +1.000 ± 0.000 (too few tasks to tell)");
    assert_says(&said, "held-out reward at step 6: 1.000 ± 0.000 on 4 tasks; 36 copies");
}

#[tokio::test]
async fn what_was_trained_on_is_not_held_out() {
    for prompt in [|_: &_, _| "The one task".to_owned(), |task: &troupe_proto::Task, _| format!("{}", task.seed % 2)] {
        let (said, table, diagnoses) = train(Stage { prompt, ..sides() }, always_right).await;
        assert_eq!(table["held_out"], false);
        assert!(!said.contains("Held-out") && said.contains("Reward on tasks that were trained on"), "{said}");
        assert_says(&diagnoses, "trained_on_tasks");
    }
    // The 12 tasks of six steps, of 50.
    let sharing = Stage { prompt: |task, _| format!("{}", task.seed), eval_tasks: 50, ..sides() };
    let (_, table, _) = train(sharing, always_right).await;
    assert_eq!([&table["trained_on"], &table["tasks"], &table["held_out"]], [&json!(12), &json!(38), &json!(true)]);
}

#[tokio::test]
async fn tasks_that_open_alike_and_hide_a_secret_are_no_copies() {
    let guessing = |call: Call| Answer::Done(f64::from(call.reply.text == SIDES[call.task.seed as usize % 2]));
    let (_, table, _) = train(Stage { prompt: |_, _| "Guess".into(), ..sides() }, guessing).await;
    assert_eq!([&table["tasks"], &table["copies"], &table["trained_on"]], [40, 0, 0]);
}

#[tokio::test]
async fn the_base_is_the_base_when_a_run_starts_from_an_adapter() {
    let folder = Folder::with_environment(&Scripted::serve(|call| crate::scripted::by_length(&call)).await.url);
    folder.train("--out first --set train.learning_rate=0.3").await;
    folder.train("--out second --set lora.init=first --set train.steps=1").await;
    let eval = "eval --config run.toml --set lora.init=first --adapter second/adapter --out scores";
    folder.start("learner", eval).exits_with(0).await;
    let [first, second, scores] =
        ["first", "second", "scores"].map(|run| folder.json(&format!("{run}/comparison.json")));
    assert_eq!((&second["policies"], &second), (&json!(["base", "start", "adapter"]), &scores));
    let [first, second] = [&first, &second].map(|table| &table["overall"]["rewards"]);
    assert_ne!(first["base"], first["adapter"]);
    assert_eq!((&second["base"], &second["start"]), (&first["base"], &first["adapter"]));
}

#[tokio::test]
async fn a_run_that_is_trained_further_loses_its_old_verdict() {
    let folder = Folder::with_environment(&Scripted::serve_on(sides(), |_| Answer::Done(0.0)).await.url);
    assert_says(&folder.train(LEARNING).await, "at step 6, the trained policy is no better than random");

    let stuck = Scripted::serve_on(sides(), |_| Answer::Hang).await;
    let learner = folder.learner(&format!("{LEARNING} --set train.steps=8 --set env.urls={}", stuck.url));
    stuck.hangs().await;
    assert!(!folder.path("out/comparison.json").exists() && !folder.read("out/diagnoses.json").contains("random"));
    learner.kill().await;
    let said = folder.train(&format!("{LEARNING} --set train.steps=8")).await;
    assert!(said.contains("at step 8, the trained policy") && !said.contains("at step 6, the trained"), "{said}");
}

#[tokio::test]
async fn a_reward_too_large_to_compute_with_is_refused_by_name() {
    for reward in [1e200, f64::MIN] {
        let huge = move |call: Call| Answer::Done(if call.reply.text == "left" { reward } else { 1.0 });
        let folder = Folder::with_environment(&Scripted::serve_on(sides(), huge).await.url);
        assert_says(&folder.learner(LEARNING).exits_with(2).await, &format!("the reward `score` was {reward:e}"));
    }
}

#[tokio::test]
async fn giving_up_never_ranks_above_playing_however_much_play_loses() {
    let script = |call: crate::scripted::Call| {
        let abandoned = call.reply.text.len().is_multiple_of(2);
        let end = troupe_proto::Observation { abandoned, ..troupe_proto::Observation::end() };
        Answer::Say(end.reward("score", if abandoned { -3.0 } else { -20.0 }))
    };
    let folder = Folder::with_environment(&Scripted::serve(script).await.url);
    folder.train("--out out --set train.steps=1 --set train.group_size=16 --set eval.every=0").await;
    for episode in folder.lines("out/episodes/train-000001.jsonl") {
        let played = episode["rewards"]["score"] == -20.0;
        assert_eq!(episode["reward"], if played { -20.0 } else { -21.0 });
        assert_eq!(episode["advantage"].as_f64().unwrap() > 0.0, played);
    }
}

#[tokio::test]
async fn neither_noise_nor_a_clock_makes_copies_of_training_tasks_held_out() {
    let wrapping = || Stage { prompt: |task, _| format!("Task {}", task.seed % 4), ..sides() };
    let noisy = |call: Call| Answer::Done(f64::from(call.reply.text == "right") + call.serial as f64 * 1e-6);
    let timed = |call: Call| match call.turn {
        1 => Answer::Say(Observation::say("user", format!("elapsed: 0.{:03}", call.serial))),
        _ => always_right(call),
    };
    for (_, table, _) in [train(Stage { random: None, ..wrapping() }, noisy).await, train(wrapping(), timed).await] {
        assert_eq!((&table["tasks"], &table["held_out"]), (&json!(4), &json!(false)));
    }
}

#[tokio::test]
async fn a_copied_adapter_remembers_its_tasks_and_those_of_its_start() {
    let folder = Folder::with_dataset();
    folder.train("--out first --set train.steps=8 --set eval.every=0").await;
    folder.train("--out second --set train.steps=1 --set eval.every=0 --set lora.init=first").await;
    std::fs::create_dir(folder.path("away")).unwrap();
    std::fs::rename(folder.path("second/adapter"), folder.path("away/moved")).unwrap();
    folder.write("all.jsonl", folder.read("rows.jsonl"));
    folder.write("rows.jsonl", r#"{"prompt": "Other", "answer": "e"}"#);
    let args = "eval --config run.toml --adapter away/moved --set env.options.eval=all.jsonl --out scores";
    folder.start("learner", args).exits_with(0).await;
    let table = folder.json("scores/comparison.json");
    assert_eq!([&table["tasks"], &table["trained_on"]], [4, 16]);

    // As the first release left a run.
    std::fs::remove_file(folder.path("first/adapter/troupe_tasks.json")).unwrap();
    folder.write("first/ledger.jsonl", folder.read("first/ledger.jsonl").replace("\"look\"", "\"other\""));
    folder.start("learner", &args.replace("away/moved", "first/adapter")).exits_with(0).await;
    assert_eq!(folder.json("scores/comparison.json")["trained_on"], 16);
}
