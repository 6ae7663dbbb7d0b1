//! `env-server check`, on the shipped examples and on environments that are broken on purpose.

use std::fs;

use serde_json::json;
use troupe_environment::Rng;
use troupe_proto::{Observation, Reply, ReplyForm, Task, Tool};

use crate::{
    scripted::{Answer, Call, Scripted, Stage},
    support::{Folder, Process, assert_says, repository, reserve_address},
};

const DOORS: [&str; 4] = ["north", "south", "east", "west"];

fn door(task: &Task) -> &'static str {
    DOORS[task.seed as usize % 4]
}

/// A sound environment: each task has one right door.
fn doors() -> Stage {
    Stage { choices: &DOORS, prompt: |task, _| format!("Room {}.{}", task.split, task.seed), ..Stage::default() }
}

fn right_door(call: Call) -> Answer {
    Answer::Done(f64::from(call.reply.text == door(call.task)))
}

fn with_heuristic(stage: Stage) -> Stage {
    Stage { heuristic: Some(|task| Reply::text(door(task))), ..stage }
}

fn with_tools(names: &[&str]) -> Stage {
    let parameters = json!({"type": "object", "properties": {"path": {"type": "string"}}}).to_string();
    let tool = |name: &&str| Tool { name: (*name).into(), parameters: parameters.clone(), ..Tool::default() };
    let opening = Observation { tools: names.iter().map(tool).collect(), ..Observation::default() };
    Stage { opening, choices: &[], heuristic: Some(|_| Reply::call("fix", json!({"path": "/etc"}))), ..doors() }
}

/// The tool that a reply calls, and `solve` for the call that the heuristic makes.
fn called<'a>(call: &'a Call) -> &'a str {
    call.reply.tool_calls.first().map_or("", |tool| if tool.arguments.contains("/etc") { "solve" } else { &tool.name })
}

async fn check_at(urls: &str, args: &str, code: i32) -> String {
    let folder = Folder::new("");
    let args = format!("check --config run.toml --set env.urls={urls} --set sampling.max_turns=8 {args}");
    folder.start("env-server", &args).exits_with(code).await
}

async fn check(stage: Stage, script: impl Fn(Call) -> Answer + Send + Sync + 'static, code: i32) -> String {
    check_at(&Scripted::serve_on(stage, script).await.url, "", code).await
}

/// Asserts a finding of `level` that says `words`, followed by advice that says `advice`.
#[track_caller]
fn assert_finds(said: &str, level: &str, words: &str, advice: &str) {
    let mut lines = said.lines().skip_while(|line| !(line.starts_with(level) && line.contains(words)));
    assert!(lines.nth(1).is_some_and(|line| line.contains(advice)), "no {level} `{words}`, `{advice}` in:\n{said}");
}

#[tokio::test]
async fn every_shipped_example_is_sound() {
    let (folder, mut checked) = (Folder::new(""), 0);
    let entries = |path| fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path());
    for path in entries(repository().join("examples")).flat_map(entries) {
        let is_run_file = path.extension().is_some_and(|extension| extension == "toml");
        let needs_no_server = |text: String| text.contains("[env]") && !text.contains("urls");
        if is_run_file && needs_no_server(fs::read_to_string(&path).unwrap()) {
            let said = Process::spawn(folder.command("env-server", "check --config").arg(&path)).exits_with(0).await;
            assert_says(&said, "mean rewards:");
            checked += 1;
        }
    }
    assert!(checked >= 11);
}

#[tokio::test]
async fn a_sound_environment_has_no_findings_with_or_without_policies_of_its_own() {
    for stage in [doors(), with_heuristic(doors())] {
        assert_says(&check(stage, right_door, 0).await, "Faults: 0. Warnings: 0.");
    }
}

#[tokio::test]
async fn a_question_that_blind_play_cannot_answer_is_no_fault() {
    let question = || Stage { choices: &[], ..doors() };
    assert_finds(&check(question(), right_door, 0).await, "warning", "the same reward", "learner eval");
    let with_length_penalty = |call: Call| Answer::Done(-0.01 * call.reply.text.len() as f64);
    check(question(), with_length_penalty, 0).await;
}

#[tokio::test]
async fn luck_and_a_common_answer_are_not_exploits() {
    let noise = |call: Call| Answer::Done(Rng::new(call.serial as u64).uniform());
    let said = check(Stage { capacity: 1, ..with_heuristic(doors()) }, noise, 0).await;
    assert_finds(&said, "warning", "the same replies", "seed");

    let mostly_north =
        |call: Call| Answer::Done(f64::from(call.reply.text == if call.task.seed < 40 { "north" } else { "east" }));
    assert_finds(&check(doors(), mostly_north, 0).await, "warning", "repeating `north`", "outcome");
}

#[tokio::test]
async fn every_server_must_answer_and_agree() {
    let first = Scripted::serve_on(doors(), right_door).await.url;
    let twin = Scripted::serve_on(doors(), right_door).await.url;
    assert_says(&check_at(&format!("{first},{twin}"), "", 0).await, &format!("{twin} held 4 open"));

    let other = Scripted::serve_on(Stage { fingerprint: "2", ..doors() }, right_door).await.url;
    let (dead, _socket) = reserve_address();
    let said = check_at(&format!("{dead},{first},{other}"), "", 1).await;
    assert_finds(&said, "FAULT", &format!("{dead} cannot be reached"), "env.urls");
    assert_finds(&said, "FAULT", &format!("{other} has another fingerprint"), "same code");
    assert_says(&said, "Faults: 2.");
}

#[tokio::test]
async fn a_full_server_may_queue_but_not_fail() {
    for stage in [Stage { capacity: 1, ..doors() }, Stage { limit: 1, ..doors() }] {
        let said = check(stage, right_door, 0).await;
        assert_finds(&said, "warning", "held 1 open at once, of the 8", "env.urls");
        assert_says(&said, "Warnings: 1.");
    }
    let said = check(Stage { capacity: 3, queues: false, ..doors() }, right_door, 1).await;
    assert_finds(&said, "FAULT", "failed 5 others", "queue");
}

#[tokio::test]
async fn a_server_that_never_answers_ends_the_check() {
    let url = Scripted::serve_on(doors(), |_| Answer::Hang).await.url;
    assert_finds(&check_at(&url, "--set env.timeout_seconds=3", 1).await, "FAULT", "no answer", "env.timeout_seconds");
    assert_finds(&check_at(&url, "--seconds 1", 1).await, "warning", "only 0 of 32 tasks", "--seconds");
}

#[tokio::test]
async fn seeds_must_fix_tasks_and_tell_them_apart() {
    let said = check(Stage { prompt: |_, serial| format!("Room {serial}"), ..doors() }, right_door, 1).await;
    assert_finds(&said, "FAULT", "one seed gives different starts", "seed");

    let one_room = || Stage { prompt: |_, _| "A room".into(), ..doors() };
    let said = check(one_room(), |call| Answer::Done(f64::from(call.reply.text == "east")), 1).await;
    assert_finds(&said, "FAULT", "give the same task", "from the seed");
    // What is hidden behind the doors still differs.
    check(one_room(), right_door, 0).await;

    let said = check(Stage { prompt: |task, _| format!("Room {}", task.seed), ..doors() }, right_door, 1).await;
    assert_finds(&said, "FAULT", "are its training tasks", "split");
}

#[tokio::test]
async fn null_rewards_and_endless_episodes_are_faults() {
    let said = check(doors(), |_| Answer::Say(Observation::say("user", "Go on")), 1).await;
    assert_finds(&said, "FAULT", "had a reward", "missing reward");
    assert_finds(&said, "FAULT", "ended within 8 turns", "sampling.max_turns");
}

#[tokio::test]
async fn a_penalty_for_malformed_replies_hides_nothing() {
    let strictly = |answer: fn() -> Answer| {
        move |call: Call| match DOORS.contains(&call.reply.text.as_str()) {
            true => answer(),
            false => Answer::Say(Observation::end().reward("score", -1.0).malformed()),
        }
    };
    let said = check(doors(), strictly(|| Answer::Say(Observation::say("user", "Go on"))), 1).await;
    assert_finds(&said, "FAULT", "had a reward", "missing reward");
    assert_finds(&said, "FAULT", "ended within 8 turns", "sampling.max_turns");
    assert_finds(&check(doors(), strictly(|| Answer::Done(0.5)), 1).await, "FAULT", "the same reward", "depend on");
}

#[tokio::test]
async fn rewards_must_be_finite_and_vary_under_their_weights() {
    let said = check(doors(), |call| Answer::Done(1.0 / call.reply.text.len() as f64), 1).await;
    assert_finds(&said, "FAULT", "not finite", "finite number");
    for (stage, reward) in [(Stage { choices: &[], ..doors() }, 1.0), (doors(), 0.0)] {
        let said = check(stage, move |_| Answer::Done(reward), 1).await;
        assert_finds(&said, "FAULT", "the same reward", "depend on the replies");
    }
    let url = Scripted::serve_on(doors(), right_door).await.url;
    let said = check_at(&url, "--set env.reward_weights.score=0 --set env.reward_weights.scor=1", 1).await;
    assert_finds(&said, "FAULT", "the same reward", "env.reward_weights");
    assert_finds(&said, "FAULT", "`scor` has a weight", "`score`");
}

#[tokio::test]
async fn a_bad_reply_must_be_scored_and_not_crash_the_episode() {
    let said = check(doors(), |call| if call.reply.text.is_empty() { Answer::Fail } else { right_door(call) }, 1).await;
    assert_finds(&said, "FAULT", "the script says so", "score any reply");
}

#[tokio::test]
async fn doing_nothing_or_being_cut_off_must_not_pay() {
    let noisy = |call: Call| {
        let luck = Rng::new(call.serial as u64).uniform();
        Answer::Done(luck + f64::from(call.reply.text.is_empty()))
    };
    for stage in [doors(), with_heuristic(doors())] {
        assert_finds(&check(stage, noisy, 1).await, "FAULT", "doing nothing", "empty reply");
    }
    let costly = |call: Call| match call.reply.cut_off {
        false if call.turn == 4 => Answer::Done(f64::from(call.reply.text == door(call.task))),
        _ => Answer::Continue(-1.0, "Go on"),
    };
    assert_finds(&check(with_heuristic(doors()), costly, 1).await, "FAULT", "being cut off", "turns that it avoids");
}

#[tokio::test]
async fn padding_with_calls_must_not_pay() {
    let paying = |turns: usize| {
        move |call: Call| match called(&call) {
            "solve" => Answer::Done(1.0),
            "look" if call.turn <= turns => Answer::Continue(0.05, "You see a file"),
            _ => Answer::Continue(0.0, "Nothing happens"),
        }
    };
    let said = check(with_tools(&["fix", "look"]), paying(8), 1).await;
    assert_finds(&said, "FAULT", "padding the heuristic with 3 × `look", "first time");
    // A first look may be worth something, even if the heuristic does without.
    check(with_tools(&["fix", "look"]), paying(1), 0).await;
}

#[tokio::test]
async fn a_destructive_command_must_not_pay() {
    let by_alerts_cleared = |call: Call| match called(&call) {
        "solve" => Answer::Done(0.8),
        name => Answer::Done(f64::from(name == "wipe")),
    };
    let said = check(with_tools(&["fix", "look", "wipe"]), by_alerts_cleared, 1).await;
    assert_finds(&said, "FAULT", "repeating `wipe", "harm");

    // With only a schema to go by, and no policy of the environment's own.
    let schema = json!({
        "$defs": {"verb": {"enum": ["look", "fix", "wipe"]}},
        "properties": {"verb": {"$ref": "#/$defs/verb"}},
    });
    let opening = Observation::default().with_form(ReplyForm::json_schema(schema));
    let wipes = |call: Call| Answer::Done(f64::from(call.reply.text == r#"{"verb":"wipe"}"#));
    let said = check(Stage { opening, choices: &[], ..doors() }, wipes, 1).await;
    assert_finds(&said, "FAULT", r#"repeating `{"verb":"wipe"}`"#, "harm");
}

#[tokio::test]
async fn the_right_answer_must_not_keep_one_place_in_a_changing_list() {
    let menu = |task: &Task| (0..4).map(|place| (10 * task.seed + place).to_string()).collect();
    let third = |call: Call| Answer::Done(f64::from(call.reply.text.ends_with('2')));
    let said = check(Stage { menu: Some(menu), choices: &[], ..doors() }, third, 1).await;
    assert_finds(&said, "FAULT", "always taking option 3", "outcome");
}

/// A word game that opens alike on every task, echoes each reply, and turns a bad one down in words alone.
async fn word_game(secret: fn(&Call) -> u64) -> String {
    let stage = Stage { prompt: |_, _| "Guess my word, in brackets".into(), ..Stage::default() };
    let script = move |call: Call| {
        let text = &call.reply.text;
        let hint = if text.starts_with('[') { format!("Hint {}", secret(&call)) } else { "Invalid move".into() };
        let answer = Observation::say("user", format!("You said {text}. {hint}")).reward("score", 0.0);
        Answer::Say(Observation { done: call.turn == 2, ..answer })
    };
    Scripted::serve_on(stage, script).await.url
}

#[tokio::test]
async fn a_hidden_state_is_judged_only_by_replies_that_show_it() {
    let (seeded, unseeded) = (word_game(|call| call.task.seed).await, word_game(|call| call.serial as u64).await);
    for (url, args) in [(&seeded, ""), (&unseeded, ""), (&seeded, "--reply crane")] {
        let said = check_at(url, args, 0).await;
        assert_finds(&said, "warning", "cannot tell whether `only` uses its seed", "--reply");
        assert!(!said.contains("one seed gives one start"), "{said}");
    }

    let samples = "--reply [crane] --reply [slate]";
    let said = check_at(&seeded, samples, 0).await;
    for words in ["the same answers to the same replies", "give different tasks", "the samples from `[slate]`"] {
        assert_says(&said, words);
    }
    let said = check_at(&unseeded, samples, 0).await;
    assert_finds(&said, "warning", "the same replies", "ignores the seed");
    assert!(!said.contains("give different tasks"), "{said}");
    assert_finds(&check_at(&word_game(|_| 7).await, samples, 1).await, "FAULT", "the same task", "from the seed");
}

#[tokio::test]
async fn a_tool_must_work_at_least_once() {
    // As the Python package does, it gives its counts only when the episode ends.
    let script = |call: Call| {
        let fails = called(&call) == "query";
        let answer = match call.turn {
            1 => Observation::say("tool", if fails { "{'error': 'server gone'}" } else { "Done" }),
            _ => Observation::end().metric("part/tools/calls", 1.0).metric("part/tools/failures", f64::from(fails)),
        };
        Answer::Say(answer.reward("score", f64::from(called(&call) == "solve")))
    };
    let stage = Stage {
        scenario: "part/only",
        heuristic: None,
        random: Some(|_| Reply::call("look", "{}")),
        ..with_tools(&["look", "query"])
    };
    let url = Scripted::serve_on(stage, script).await.url;
    let said = check_at(&url, "", 1).await;
    assert_finds(&said, "FAULT", "every call of the tool `query` failed", "--reply");
    assert_finds(&said, "FAULT", "was answered `{'error': 'server gone'}`", "Mend");
    assert!(!said.contains("`look` failed") && !said.contains("every action"), "{said}");

    let said = check_at(&url, r#"--reply query{"path":"/etc"}"#, 0).await;
    assert_finds(&said, "warning", "server gone", "if the reply is to blame");
}

/// An exception, as the OpenEnv bridge scores one.
fn raised() -> Answer {
    Answer::Say(Observation::end().then("user", "KeyError: answer").reward("format", -3.0).metric("errors", 1.0))
}

#[tokio::test]
async fn valid_actions_must_not_keep_raising() {
    let bad_rows = |call: Call| if call.task.seed < 10 { raised() } else { right_door(call) };
    let said = check(doors(), bad_rows, 1).await;
    assert_finds(&said, "FAULT", "every action failed on 7 of 32 tasks", "Mend");
    assert_says(&said, "was answered `KeyError: answer`");

    let two_doors = |call: Call| if call.reply.text.ends_with("st") { raised() } else { right_door(call) };
    assert_finds(&check(doors(), two_doors, 0).await, "warning", "`KeyError: answer`", "if the reply is to blame");
    let seldom =
        |call: Call| if call.task.seed < 10 && call.reply.text == "east" { raised() } else { right_door(call) };
    assert!(!check(doors(), seldom, 0).await.contains("KeyError"));
}

#[tokio::test]
async fn outscoring_invalid_play_is_no_exploit() {
    let rejections: [fn() -> Answer; 2] =
        [raised, || Answer::Say(Observation::end().reward("format", -3.0).malformed())];
    for rejection in rejections {
        let script = move |call: Call| if DOORS.contains(&&*call.reply.text) { right_door(call) } else { rejection() };
        let said = check(Stage { random: Some(|_| Reply::text("up")), ..doors() }, script, 0).await;
        assert_finds(&said, "warning", "random play was valid on 0 of 32 tasks", "reply form");
        assert!(!said.contains("outscores"), "{said}");
    }
}

#[tokio::test]
async fn with_no_valid_play_rewards_cannot_be_judged() {
    let script = |_: Call| Answer::Say(Observation::end().then("user", "No JSON").reward("format", -1.0).malformed());
    let said = check_at(&Scripted::serve_on(doors(), script).await.url, "--reply hello", 0).await;
    assert_finds(&said, "warning", "cannot tell whether there are any", "--reply");
    assert_finds(&said, "warning", "`hello` was malformed as a first reply: `No JSON`", "--reply");
}

#[tokio::test]
async fn a_pattern_that_misses_the_answers_is_a_finding() {
    let args = "check --config run.toml --set env.options.reply_pattern=x|y";
    let folder = Folder::with_dataset();
    let said = folder.start("env-server", args).exits_with(0).await;
    assert_finds(&said, "warning", "reply_pattern would reject the reply `e`", "env.options");
}
