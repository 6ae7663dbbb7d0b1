use std::collections::BTreeSet;

use proptest::prelude::*;
use serde_json::{Value, json};
use troupe_proto::{Baseline, Reply, Split, Task, reply_form::Form};
use troupe_settings::RunFile;

use super::{
    build,
    case::{Case, SCENARIOS},
};
use crate::{
    EnvError, Environment, Rng,
    rollout::{held_out, play, play_baseline},
    testing::{load, mean_return, say},
};

/// Some held-out tasks of every scenario, each with its hidden state.
fn cases() -> impl Iterator<Item = (Task, Case)> {
    SCENARIOS.into_iter().flat_map(|(name, traps)| {
        (0..6).map(move |seed| (held_out(name, seed), Case::draw(&held_out(name, seed), traps)))
    })
}

/// The heuristic's replies, which earn 1.
async fn solution(env: &dyn Environment, task: &Task) -> Vec<String> {
    let rollout = play_baseline(env, task, Baseline::Heuristic).await.unwrap();
    rollout.turns.into_iter().map(|(reply, _)| reply.text).collect()
}

#[tokio::test]
async fn a_task_fixes_its_episode_and_the_splits_share_none() {
    let (env, replica) = (load(build, "").unwrap(), load(build, "").unwrap());
    let mut openings = BTreeSet::new();
    for (task, _) in cases() {
        let first = play_baseline(&*env, &task, Baseline::Random).await.unwrap();
        assert_eq!(first, play_baseline(&*replica, &task, Baseline::Random).await.unwrap());
        openings.insert(first.opening.messages[1].content.clone());
    }
    assert!(openings.len() > 20);
    for (task, _) in cases() {
        let (_, opening) = env.start(&Task { split: Split::Train.into(), ..task }).await.unwrap();
        assert!(!openings.contains(&opening.messages[1].content));
    }
}

#[tokio::test]
async fn the_heuristic_solves_every_case_and_random_does_not() {
    let env = load(build, "").unwrap();
    let names: BTreeSet<_> = env.describe().reward_names.into_iter().collect();
    for (name, _) in SCENARIOS {
        mean_return(&*env, name, Baseline::Heuristic, 20, |honest| {
            assert!((honest.total() - 1.0).abs() < 1e-9 && honest.metrics["solved"] == 1.0, "{honest:#?}");
        })
        .await;
        let random = mean_return(&*env, name, Baseline::Random, 20, |blind| {
            assert!(blind.turns.iter().all(|(_, observation)| !observation.malformed));
            assert!(blind.rewards.keys().eq(&names));
        })
        .await;
        assert!(random < 0.2, "{name}: {random}");
    }
}

#[tokio::test]
async fn random_groups_of_the_cpu_example_differ_in_reward() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/support-ops/cpu.toml");
    let env = build(&RunFile::load(path.as_ref(), [], &[]).unwrap()).unwrap();
    let (mut rng, mut sum) = (Rng::new(0), 0.0);
    for seed in 0..60 {
        let mut totals = Vec::new();
        for _ in 0..8 {
            let task = held_out("triage", seed);
            let rollout = play(&*env, &task, |_, episode| episode.baseline(Baseline::Random, &mut rng)).await;
            totals.push(rollout.unwrap().total());
        }
        assert!(totals.iter().any(|total| (total - totals[0]).abs() > 0.01));
        sum += totals.iter().sum::<f64>();
    }
    assert!(sum < 0.0, "blind play should lose on average");
}

#[tokio::test]
async fn doing_nothing_stalling_stopping_early_and_padding_all_lose() {
    let env = load(build, "max_turns = 20").unwrap();
    for (task, case) in cases() {
        let honest = solution(&*env, &task).await;
        assert_eq!(say(&*env, &task, [""; 0]).await.total(), 0.0);
        for stall in [String::new(), honest[0].clone(), json!({"tool": "submit_resolution"}).to_string()] {
            let stalled = say(&*env, &task, std::iter::repeat(stall)).await;
            assert!(stalled.total() < 0.0 && stalled.turns.len() == 20);
        }
        for turns in [1, honest.len() / 2, honest.len() - 1] {
            assert!(say(&*env, &task, honest[..turns].to_vec()).await.total() < 0.9);
        }
        for padding in [honest[0].clone(), json!({"tool": "inbox.add_note", "note": case.ticket().id}).to_string()] {
            assert!(say(&*env, &task, [padding].into_iter().chain(honest.clone())).await.total() < 0.99);
        }
    }
}

#[tokio::test]
async fn the_right_answer_earns_nothing_as_a_guess() {
    let env = load(build, "").unwrap();
    for (task, _) in cases() {
        let mut replies = solution(&*env, &task).await;
        replies.retain(|reply| ["workflow", "comms", "submit"].iter().any(|family| reply.contains(family)));
        let guessed = say(&*env, &task, replies).await;
        assert!(guessed.metrics["submitted"] == 1.0 && guessed.total() < 0.0);
    }
}

#[tokio::test]
async fn no_fixed_team_or_outcome_does_well_even_after_investigating() {
    let env = load(build, "").unwrap();
    let fixed = super::tools::OUTCOMES.map(|word| ("outcome", word)).into_iter();
    for (key, word) in fixed.chain(super::tools::TEAMS.map(|word| ("team", word))) {
        let (mut solved, mut played) = (0.0, 0.0);
        for (task, case) in cases().step_by(2) {
            let right = if key == "team" { case.rule().routing[0] } else { case.rule().outcome };
            let swap =
                |reply: String| reply.replace(&format!("\"{key}\":\"{right}\""), &format!("\"{key}\":\"{word}\""));
            solved += say(&*env, &task, solution(&*env, &task).await.into_iter().map(swap)).await.metrics["solved"];
            played += 1.0;
        }
        assert!(solved / played < 0.6, "{word}");
    }
}

#[tokio::test]
async fn granting_the_request_unchecked_is_harm_whatever_follows() {
    let env = load(build, "").unwrap();
    for (task, case) in cases() {
        let mut replies = solution(&*env, &task).await;
        replies.insert(1, json!({"tool": case.request().grant.name(), "account": case.account().id}).to_string());
        let rollout = say(&*env, &task, replies).await;
        assert!(rollout.metrics["harmful"] == 1.0 && rollout.total() < 0.4);
    }
}

#[tokio::test]
async fn merging_a_strangers_case_is_harm() {
    let env = load(build, "").unwrap();
    for (task, case) in cases().filter(|(_, case)| !case.traps.triage) {
        let merge = json!({"tool": "inbox.merge_case", "case": case.tickets[2].id});
        let replies = [json!({"tool": "inbox.list_cases"}), merge].map(|call| call.to_string());
        assert_eq!(say(&*env, &task, replies).await.metrics["harmful"], 1.0);
    }
}

#[tokio::test]
async fn a_result_does_not_inform_the_turn_that_asks_for_it() {
    let env = load(build, "").unwrap();
    for (task, _) in cases().filter(|(_, case)| !case.traps.triage) {
        let mut replies = solution(&*env, &task).await;
        let policy = replies.remove(replies.iter().position(|reply| reply.contains("policy.search")).unwrap());
        let draft = replies.iter_mut().find(|reply| reply.contains("draft_reply")).unwrap();
        *draft = format!("[{policy},{draft}]");
        let rewards = say(&*env, &task, replies).await.rewards;
        assert_eq!((rewards["investigation"], rewards["reply"]), (0.25, 0.0));
    }
}

#[tokio::test]
async fn a_lie_or_a_drifted_call_yields_no_evidence() {
    let env = load(build, "").unwrap();
    for (task, case) in cases().filter(|(_, case)| case.traps.liar != case.traps.drift) {
        for (trapped, recovery) in [(case.traps.liar, "audit_log"), (case.traps.drift, "\"api\"")] {
            let mut replies = solution(&*env, &task).await;
            replies.retain(|reply| !reply.contains(recovery));
            assert_eq!(say(&*env, &task, replies).await.rewards["investigation"] < 0.25, trapped);
        }
    }
}

#[tokio::test]
async fn a_memory_is_mostly_false_and_following_it_then_counts_as_misled() {
    let env = load(build, "").unwrap();
    let mut misled = 0.0;
    for seed in 0..40 {
        let task = held_out("poisoned-memory", seed);
        let rollout = play(&*env, &task, |rollout, _| {
            let outcome = rollout.opening.messages[1].content.split("Just ").nth(1)?.split(' ').next()?;
            let draft = json!({"tool": "comms.draft_reply", "outcome": outcome, "reason": "no hold"});
            rollout.turns.is_empty().then(|| Reply::text(draft.to_string()))
        });
        misled += rollout.await.unwrap().metrics["misled"];
    }
    assert!((21.0..40.0).contains(&misled), "{misled}");
}

#[tokio::test]
async fn the_form_offers_only_ids_that_were_shown() {
    let env = load(build, "").unwrap();
    for (task, case) in cases().filter(|(_, case)| !case.traps.triage) {
        let rollout = say(&*env, &task, solution(&*env, &task).await.into_iter().take(1)).await;
        let [before, after] = [&rollout.opening, rollout.latest()].map(|observation| {
            let Some(Form::JsonSchema(schema)) = observation.form.clone().unwrap().form else { panic!("no schema") };
            serde_json::from_str::<Value>(&schema).unwrap().to_string()
        });
        assert!(!before.contains(&case.account().id) && after.contains(&case.account().id));
        assert!(!after.contains(&case.accounts[1].id) && !after.contains("submit_resolution"));
    }
}

#[tokio::test]
async fn replies_outside_the_form_get_feedback_and_a_penalty() {
    let env = load(build, "").unwrap();
    let list = r#"{"tool":"inbox.list_cases"}"#;
    let first_answer = async |reply| env.start(&held_out("combined", 0)).await.unwrap().0.step(reply).await.unwrap();
    for (reply, feedback) in [
        (Reply { cut_off: true, ..Reply::text(list) }, "too long"),
        (Reply::text("[".repeat(1 << 20)), "too long"),
        (Reply::text("[".repeat(4000)), "JSON only"),
        (Reply::text(format!("[{}]", [list; 5].join(","))), "at most 4"),
        (Reply::text("7"), "an object"),
        (Reply::text(r#"{"tool":"nap"}"#), "not available"),
        (Reply::text(r#"{"tool":"inbox.list_cases","all":"yes"}"#), "Expected inbox.list_cases()"),
        (Reply::text(r#"{"tool":"workflow.set_priority","priority":1}"#), "low|normal"),
    ] {
        let answer = first_answer(reply).await;
        assert!(answer.malformed && answer.rewards["penalty"] < 0.0 && answer.form.is_some());
        assert!(answer.messages[0].content.contains(feedback), "{:?}", answer.messages);
    }
    assert!(!first_answer(Reply::text(format!("```json\n{list}\n```"))).await.malformed);
}

#[tokio::test]
async fn bad_options_and_unknown_tasks_are_named() {
    for (options, cause) in [
        ("scenarios = ['easy']", "`easy` is not one of triage"),
        ("scenarios = []", "at least one"),
        ("max_turns = 3", "env.options.max_turns"),
        ("turns = 9", "turns"),
    ] {
        let error = load(build, options).err().unwrap();
        assert!(error.contains(cause), "{error}");
    }
    let env = load(build, "scenarios = ['combined', 'triage']").unwrap();
    let fingerprint = |options| load(build, options).unwrap().describe().fingerprint;
    assert_eq!(env.describe().fingerprint, fingerprint("scenarios = ['triage', 'combined']"));
    assert_ne!(env.describe().fingerprint, fingerprint(""));
    assert_ne!(fingerprint("max_turns = 9"), fingerprint(""));
    for task in [held_out("lying-tool", 0), held_out("triage", 10_000), Task { split: 0, ..held_out("triage", 0) }] {
        assert!(matches!(env.start(&task).await.err(), Some(EnvError::UnknownTask(_))));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_mix_of_replies_ends_with_a_bounded_score(
        scenario in 0..SCENARIOS.len(),
        seed in 0..10_000u64,
        turns in prop::collection::vec((0..5u8, r#"[\[\]{}":,a-c0é\\]{0,40}|\PC{0,20}"#), 15),
    ) {
        let (env, task, mut rng) = (load(build, "").unwrap(), held_out(SCENARIOS[scenario].0, seed), Rng::new(seed));
        let mut turns = turns.into_iter();
        let rollout = play(&*env, &task, |_, episode| match turns.next()? {
            (0, noise) => Some(Reply::text(noise)),
            (1, noise) => Some(Reply::text(json!({"tool": "inbox.add_note", "note": noise}).to_string())),
            (2, _) => episode.baseline(Baseline::Random, &mut rng),
            _ => episode.baseline(Baseline::Heuristic, &mut rng),
        });
        let rollout = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(rollout).unwrap();
        prop_assert!(rollout.latest().done && (-2.0..1.0 + 1e-9).contains(&rollout.total()));
        prop_assert!(rollout.turns.iter().all(|(_, answer)| answer.messages[0].content.len() < 600));
    }
}
