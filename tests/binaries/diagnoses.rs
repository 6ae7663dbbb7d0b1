//! Runs that are broken on purpose, and what they say of themselves.

use std::time::Duration;

use troupe_proto::{Observation, Reply, Tool};

use crate::{
    scripted::{Answer, Call, Scripted, Stage, by_length},
    support::{Folder, assert_says},
};

const SIDES: [&str; 2] = ["left", "right"];
const TABULAR: &str = "--set model.kind=tabular --set train.group_size=16";

fn sides() -> Stage {
    Stage { choices: &SIDES, random: Some(|rng| Reply::text(*rng.pick(&SIDES))), eval_tasks: 40, ..Stage::default() }
}

/// A policy that sees nothing cannot learn this.
fn by_task(call: Call) -> Answer {
    Answer::Done(f64::from(call.reply.text == SIDES[call.task.seed as usize % 2]))
}

fn always_left(call: Call) -> Answer {
    Answer::Done(f64::from(call.reply.text == "left"))
}

struct Run {
    folder: Folder,
    said: String,
}

impl Run {
    async fn new(stage: Stage, script: impl Fn(Call) -> Answer + Send + Sync + 'static, args: &str) -> Self {
        let folder = Folder::with_environment(&Scripted::serve_on(stage, script).await.url);
        let said = folder.train(&format!("--out out --set eval.every=0 {args}")).await;
        Self { folder, said }
    }

    fn causes(&self) -> Vec<String> {
        let stored = self.folder.json("out/diagnoses.json");
        assert_eq!(stored["format"], 1);
        stored["diagnoses"].as_array().unwrap().iter().map(|found| found["cause"].as_str().unwrap().into()).collect()
    }

    /// Asserts that `cause` is stored, logged once and summarized, in a text that says all of `words`.
    #[track_caller]
    fn assert_names(&self, cause: &str, words: &[&str]) {
        let index = self.causes().iter().position(|own| own == cause);
        let index = index.unwrap_or_else(|| panic!("no {cause} in:\n{}", self.said));
        let found = &self.folder.json("out/diagnoses.json")["diagnoses"][index];
        let text = format!("{}. {}", found["problem"].as_str().unwrap(), found["advice"].as_str().unwrap());
        words.iter().for_each(|words| assert_says(&text, words));
        let (log, summary) = self.said.split_once("\nDiagnoses:").unwrap();
        assert_eq!((log.matches(&text).count(), summary.matches(&text).count()), (1, 1), "{}", self.said);
    }
}

#[tokio::test]
async fn healthy_runs_stay_quiet() {
    let learning = format!("{TABULAR} --set train.steps=12 --set train.learning_rate=0.5 --set eval.every=12");
    for run in [
        Run::new(sides(), always_left, &format!("{learning} --set eval.temperature=0")).await,
        Run::new(Stage::default(), |call| by_length(&call), "--set train.steps=12").await,
    ] {
        assert!(run.causes().is_empty() && !run.said.contains("Diagnoses"), "{}", run.said);
    }
}

#[tokio::test]
async fn most_groups_uniform() {
    let rarely = |call: Call| if call.task.seed.is_multiple_of(6) { by_task(call) } else { Answer::Done(0.0) };
    let run = Run::new(sides(), rarely, &format!("{TABULAR} --set train.steps=2 --set train.groups_per_step=25")).await;
    run.assert_names("uniform_groups", &["% of the groups", "train.group_size", "refill"]);
}

#[tokio::test]
async fn replies_that_are_cut_off_or_cannot_be_parsed() {
    let strict = |call: Call| match call.reply.text.trim() {
        "{}" => Answer::Done(1.0),
        _ => Answer::Say(
            Observation { done: true, ..Observation::say("user", "No\nJSON") }.reward("score", -1.0).malformed(),
        ),
    };
    let run = Run::new(Stage::default(), strict, "--set train.steps=1 --set sampling.max_new_tokens=2").await;
    run.assert_names("cut_off_replies", &["such as \"", "sampling.max_new_tokens from 2"]);
    assert!(!run.causes().contains(&"malformed_replies".into()));

    let run = Run::new(sides(), strict, &format!("{TABULAR} --set sampling.constrained=false")).await;
    run.assert_names("malformed_replies", &[r#"t", which was answered "No\nJSON""#, "sampling.constrained"]);
}

#[tokio::test]
async fn an_ignored_seed_is_named_once_even_across_a_resume() {
    let stage = Stage { prompt: |_, serial| format!("Room {serial}"), ..sides() };
    let run = Run::new(stage, always_left, &format!("{TABULAR} --set train.steps=3")).await;
    run.assert_names("different_starts", &["train-1.0.0", "\"Room ", "seed"]);

    let said = run.folder.train(&format!("--out out --set eval.every=0 {TABULAR}")).await;
    let (log, summary) = said.split_once("\nDiagnoses:").unwrap();
    assert!(log.contains("resuming after step 3") && !log.contains("different observations"), "{said}");
    assert_says(summary, "at step 1, a group's episodes started from different observations");
    assert_eq!(run.causes(), ["different_starts"]);
}

#[tokio::test]
async fn a_hidden_state_that_ignores_the_seed() {
    let hinting = |hidden: fn(&Call) -> u64| {
        move |call: Call| match call.turn {
            1 => Answer::Say(Observation::say("user", format!("Hint {} for {}", hidden(&call), call.reply.text))),
            _ => always_left(call),
        }
    };
    let short = format!("{TABULAR} --set train.steps=1");
    let run = Run::new(sides(), hinting(|call| call.serial as u64), &short).await;
    run.assert_names("different_answers", &["on turn 1", "\"Hint ", "ignores the task's seed", "unseeded"]);
    let run = Run::new(sides(), hinting(|call| call.task.seed), &short).await;
    assert!(run.causes().is_empty(), "{}", run.said);
}

#[tokio::test]
async fn actions_that_keep_raising() {
    let reporting = |metrics: &'static [(&str, f64)]| {
        move |call: Call| {
            let answer = Observation::end().then("user", "grader: refused").reward("score", call.serial as f64);
            Answer::Say(metrics.iter().fold(answer, |answer, (name, value)| answer.metric(name, *value)))
        }
    };
    let (part, short) = (|| Stage { scenario: "part/only", ..sides() }, format!("{TABULAR} --set train.steps=1"));
    for metrics in [&[("errors", 1.0)][..], &[("part/tools/calls", 2.0), ("part/tools/failures", 2.0)]] {
        let run = Run::new(part(), reporting(metrics), &short).await;
        run.assert_names("failing_actions", &["100% of episodes", "answered \"grader: refused\""]);
    }
    let harmless = &[("tools/calls", 9.0), ("tools/failures", 1.0), ("compiler/errors", 3.0)];
    let run = Run::new(part(), reporting(harmless), &short).await;
    assert!(run.causes().is_empty(), "{}", run.said);
}

#[tokio::test]
async fn a_format_penalty_does_not_hide_missing_rewards() {
    let (part, short) = (|| Stage { scenario: "part/only", ..sides() }, format!("{TABULAR} --set train.steps=1"));
    for name in ["format", "part/format"] {
        let penalty = move |_: Call| Answer::Say(Observation::end().reward(name, -1.0).malformed());
        Run::new(part(), penalty, &short).await.assert_names("missing_rewards", &["100% of episodes"]);
    }
    // A task may be about format, and name its reward so.
    let earned = |call: Call| Answer::Say(Observation::end().reward("format", -(call.serial as f64)));
    assert!(Run::new(part(), earned, &short).await.causes().is_empty());
}

#[tokio::test]
async fn null_rewards_and_no_end_meet_a_turn_limit_and_a_warning() {
    let endless = |_: Call| Answer::Say(Observation::say("user", "Go on"));
    let run = Run::new(Stage::default(), endless, "--set train.steps=2 --set sampling.max_turns=3").await;
    run.assert_names("missing_rewards", &["100% of episodes", "score every episode"]);

    let run = Run::new(sides(), endless, &format!("{TABULAR} --set sampling.max_turns=3")).await;
    run.assert_names("missing_rewards", &["100% of episodes"]);
    run.assert_names("endless_episodes", &["after 3 turns", "sampling.max_turns"]);
}

#[tokio::test]
async fn entropy_that_collapses_is_told_from_a_task_that_is_solved() {
    let reckless = format!("{TABULAR} --set train.learning_rate=100 --set train.groups_per_step=25");
    let safe_or_risky = |call: Call| {
        Answer::Done(if call.reply.text == "left" { 0.5 } else { f64::from(call.task.seed.is_multiple_of(5)) })
    };
    let run = Run::new(sides(), safe_or_risky, &reckless).await;
    run.assert_names("entropy_collapse", &["train.learning_rate"]);

    let run = Run::new(sides(), always_left, &reckless).await;
    assert!(run.folder.column("out/metrics.jsonl", "entropy")[5] < 1e-3);
    assert!(run.causes().is_empty() && !run.said.contains("WARN"), "{}", run.said);
    assert_eq!(run.said.matches("The reward has risen").count(), 1);
}

#[tokio::test]
async fn dropped_groups_are_named_with_their_cause_and_not_as_something_else() {
    let failing = |call: Call| if call.task.seed.is_multiple_of(3) { Answer::Fail } else { Answer::Done(1.0) };
    let run = Run::new(sides(), failing, TABULAR).await;
    run.assert_names("dropped_groups", &["groups could not be played", "the script says so"]);
    assert_eq!(run.causes(), ["dropped_groups"]);
}

#[tokio::test]
async fn a_model_that_never_calls_a_tool() {
    let tool = Tool { name: "ring".into(), description: "Rings.".into(), parameters: r#"{"type": "object"}"#.into() };
    let stage = Stage { opening: Observation { tools: vec![tool], ..Observation::default() }, ..Stage::default() };
    let run = Run::new(stage, |_| Answer::Done(0.0), "--set train.steps=1").await;
    run.assert_names("no_tool_calls", &["never called a tool, in 8 episodes"]);
    run.assert_names("cut_off_replies", &["every episode scored 0"]);
    // Neither setting reaches a server of the user's own.
    assert!(!run.said.contains("env.system_prompt") && !run.said.contains("env.options"), "{}", run.said);
}

#[tokio::test]
async fn a_sampler_that_is_far_behind() {
    // The actor has room for every step's episodes at once, so all are sampled by the untrained policy.
    let stale = "--set train.max_staleness=8 --set actor.episodes=256 --set train.learning_rate=2";
    let run = Run::new(sides(), always_left, &format!("{TABULAR} {stale}")).await;
    assert_eq!(run.folder.column("out/metrics.jsonl", "staleness_max")[5], 5.0);
    run.assert_names("sampler_drift", &["train.max_staleness from 8"]);
}

#[tokio::test]
async fn a_learner_starved_by_its_environment() {
    let slow = |millis| move |call: Call| Answer::Slow(Duration::from_millis(millis), call.serial as f64);
    let short = format!("{TABULAR} --set train.steps=1");
    let run = Run::new(sides(), slow(3000), &short).await;
    run.assert_names("starved_by_environment", &["to answer", "train.max_staleness"]);
    let run = Run::new(Stage { capacity: 1, ..sides() }, slow(100), &short).await;
    run.assert_names("starved_by_environment", &["to start", "env.urls"]);
    assert_eq!(run.causes(), ["starved_by_environment"]);
}

#[tokio::test]
async fn a_learner_starved_by_its_actors() {
    let folder = Folder::with_environment(&Scripted::serve_on(sides(), always_left).await.url);
    let one_episode = "--set train.steps=1 --set train.group_size=1 --set train.groups_per_step=1 --set eval.every=0";
    let mut learner = folder.learner(&format!("--out out --bind 127.0.0.1:0 --set model.kind=tabular {one_episode}"));
    let url = learner.says("listening on ").await;
    tokio::time::sleep(Duration::from_secs(4)).await;
    let _actor = folder.start("actor", &format!("--learner {url} --threads 1"));
    let run = Run { said: learner.exits_with(0).await, folder };
    run.assert_names("starved_by_actors", &["Start more actors"]);
}

#[tokio::test]
async fn a_policy_that_is_no_better_than_random() {
    let args = format!("{TABULAR} --set eval.every=6");
    let run = Run::new(sides(), by_task, &args).await;
    run.assert_names("no_better_than_random", &["on 40 tasks", "train.learning_rate"]);
    let again = run.folder.train(&format!("--out out {args}")).await;
    assert_eq!(again.matches("no better than random").count(), 1, "{again}");
}

#[tokio::test]
async fn a_few_replies_that_get_no_reward_are_named() {
    let script =
        |call: Call| if call.serial.is_multiple_of(8) { Answer::Say(Observation::end()) } else { by_length(&call) };
    Run::new(Stage::default(), script, "").await.assert_names("missing_rewards", &["score every episode"]);
}
