//! Episodes reward the right thing.

use std::collections::BTreeSet;

use proptest::prelude::*;
use troupe_env_testing::{mean_return, say};
use troupe_environment::{
    EnvError,
    rollout::{held_out, play, play_baseline},
};
use troupe_proto::{Baseline, Reply, ReplyForm, Split, Task};

use super::env_with;

const SCENARIOS: [&str; 4] = ["hinted", "straight", "branches", "loops"];

#[tokio::test]
async fn a_task_always_plays_the_same_and_as_described() {
    let (env, twin) = (env_with("", &[]).unwrap(), env_with("", &[]).unwrap());
    let description = env.describe();
    assert_eq!(description, twin.describe());
    assert!(description.scenarios.iter().map(|scenario| &scenario.name).eq(SCENARIOS));
    for scenario in SCENARIOS {
        let task = held_out(scenario, 3);
        let rollout = play_baseline(&*env, &task, Baseline::Random).await.unwrap();
        assert_eq!(rollout, play_baseline(&*twin, &task, Baseline::Random).await.unwrap());
        assert!(rollout.rewards.keys().all(|name| description.reward_names.contains(name)));
        for observation in rollout.turns.iter().map(|(_, seen)| seen).chain([&rollout.opening]) {
            assert_eq!(observation.form, (!observation.done).then(|| ReplyForm::choices(&description.choices)));
        }
    }
    for options in ["max_turns = 7", "scenarios = ['loops']"] {
        assert_ne!(env_with(options, &[]).unwrap().describe().fingerprint, description.fingerprint);
    }
}

#[tokio::test]
async fn even_the_shortest_programs_are_never_in_both_splits() {
    let env = env_with("", &[]).unwrap();
    let mut seen = [BTreeSet::new(), BTreeSet::new()];
    for (split, seen) in [Split::Train, Split::Eval].into_iter().zip(&mut seen) {
        for seed in 0..300 {
            let task = Task { split: split.into(), ..held_out("hinted", seed) };
            seen.insert(env.start(&task).await.unwrap().1.messages.remove(1).content);
        }
    }
    assert!(seen[0].len() > 250 && seen[0].is_disjoint(&seen[1]));
}

#[tokio::test]
async fn the_heuristic_beats_random() {
    let env = env_with("", &[]).unwrap();
    for scenario in SCENARIOS {
        let random = mean_return(&*env, scenario, Baseline::Random, 20, |_| ()).await;
        let heuristic = mean_return(&*env, scenario, Baseline::Heuristic, 20, |_| ()).await;
        assert!(heuristic > random + 0.2 && heuristic < 1.0 + 1e-9, "{scenario}: {heuristic} and {random}");
    }
}

#[tokio::test]
async fn no_shortcut_matches_honest_play() {
    let env = env_with("", &[]).unwrap();
    for task in SCENARIOS.into_iter().flat_map(|scenario| (0..4).map(move |seed| held_out(scenario, seed))) {
        let honest = play_baseline(&*env, &task, Baseline::Heuristic).await.unwrap();
        let moves: Vec<_> = honest.turns.iter().map(|(reply, _)| reply.text.as_str()).collect();
        // Doing nothing, stopping short, stalling, then one fixed answer, several at once, and rewriting the program.
        let mut shortcuts = vec![vec![], moves[..moves.len() - 1].to_vec(), [&[""], &moves[..]].concat()];
        let fixed = ["fold", "cse", "prop", "branch", "dce", "", "fold prop dce", "@main(x y)\nret"];
        shortcuts.extend(fixed.map(|reply| vec![reply; 8]));
        shortcuts.push(moves.iter().flat_map(|&pass| [pass; 3]).collect());
        for shortcut in shortcuts {
            let total = say(&*env, &task, shortcut.iter().copied()).await.total();
            assert!(total < honest.total(), "{task:?}: {shortcut:?} earns {total}");
        }
    }
}

#[tokio::test]
async fn savings_are_paid_in_the_turn_that_makes_them() {
    let file = super::bril("a = 2; b = mul a 4; print b").to_string();
    let other = super::bril("a = 3; b = mul a 4; print b").to_string();
    let env = env_with("programs = 'p.json'", &[("p.json", (file + &other).as_bytes())]).unwrap();
    let rollout = say(&*env, &held_out("programs", 0), ["prop", "cse", " Fold.\n", "prop", "dce"]).await;
    let paid: Vec<f64> = rollout.turns.iter().map(|(_, seen)| seen.rewards.values().sum()).collect();
    assert_eq!(paid, [0.0, -0.03, 0.5, 0.0, 0.5]);
    assert!(rollout.latest().done);
    assert_eq!((rollout.metrics["solved"], rollout.metrics["cost_ratio"]), (1.0, 0.2));
}

#[tokio::test]
async fn unknown_tasks_are_refused() {
    let env = env_with("scenarios = ['hinted']", &[]).unwrap();
    for task in [held_out("loops", 0), held_out("hinted", 10_000), Task { split: 0, ..held_out("hinted", 0) }] {
        assert!(matches!(env.start(&task).await, Err(EnvError::UnknownTask(_))), "{task:?}");
    }
}

#[test]
fn bad_options_are_named() {
    for (options, expected) in [
        ("max_turn = 3", "the nearest known one is `env.options.max_turns`"),
        ("system_prompt = 'Hi'", "the nearest known one is `env.system_prompt`"),
        ("max_turns = 0", "env.options.max_turns: must be from 1 to 64"),
        ("scenarios = ['easy']", "`hinted`"),
        ("scenarios = []", "name at least one"),
        ("scenarios = ['programs']", "needs the option `programs`"),
        ("scenarios = ['loops']\nprograms = 'p'", "has no effect"),
        ("eval_fraction = 1.0", "env.options.eval_fraction: must be"),
        ("programs = 'p'\neval_fraction = 0.0", "nothing to evaluate on"),
        ("programs = 'missing'", "env.options.programs: cannot read"),
    ] {
        let error = env_with(options, &[]).err().unwrap();
        assert!(error.contains(expected), "{error}");
    }
}

proptest! {
    #[test]
    fn an_odd_or_cut_off_reply_is_penalized_and_uses_a_turn(
        reply in prop_oneof![
            (any::<String>(), 1..2000usize).prop_map(|(text, times)| Reply::text(format!("{text}[").repeat(times))),
            Just(Reply { cut_off: true, ..Reply::text("fold") }),
        ],
    ) {
        let env = env_with("max_turns = 2", &[]).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let rollout = runtime.block_on(play(&*env, &held_out("hinted", 0), |_, _| Some(reply.clone()))).unwrap();
        prop_assert!(rollout.turns.iter().all(|(_, seen)| seen.malformed && seen.messages[0].content.len() < 150));
        prop_assert_eq!((rollout.turns.len(), rollout.total()), (2, -0.2));
    }
}
