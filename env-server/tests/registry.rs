//! What holds of every environment in the registry.
#![cfg(test)]

use std::{fs, sync::Arc};

use troupe_env_server::{KINDS, build, built_in};
use troupe_env_testing::{eventually, load_beside};
use troupe_environment::{
    Environment, MAX_REQUEST_BYTES,
    rollout::{held_out, play},
};
use troupe_proto::{Reply, ToolCall};
use troupe_settings::RunFile;

fn with_defaults(name: &str) -> Arc<dyn Environment> {
    load_beside(build, &format!("[env]\nname = '{name}'"), "", &[]).unwrap()
}

#[test]
fn a_starter_runs_as_it_is_or_says_what_to_do_first() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for kind in KINDS {
        let (name, starter) = (kind.name, kind.starter);
        assert_eq!(starter.value("env.name"), Some(&*format!("{name:?}")));
        assert!(!starter.run_file.contains("\n["), "`learner init` would miss the settings under {name}'s headers");
        fs::write(&file, starter.run_file).unwrap();
        let built = build(&RunFile::load(file.path(), [], &[]).unwrap()).map(|env| env.describe().name);
        match starter.first {
            None => assert_eq!(built.unwrap(), name),
            Some(_) => assert!(built.unwrap_err().0.contains("this setting is required"), "{name}"),
        }
    }
}

#[test]
fn a_mix_refuses_weights_that_overflow() {
    let mix = |options| load_beside(build, "[env]\nname = 'mix'", options, &[]);
    assert!(mix("support-ops.weight = 1e9").is_ok());
    assert!(mix("support-ops.weight = 1e308").is_err_and(|error| error.contains("too large")));
}

#[tokio::test]
async fn being_cut_off_never_pays_better_than_malformed_play() {
    for name in built_in() {
        let env = with_defaults(name);
        for task in env.describe().scenarios.iter().map(|scenario| held_out(&scenario.name, 0)) {
            let malformed = play(&*env, &task, |_, _| Some(Reply::text("um"))).await.unwrap();
            let cut_off = play(&*env, &task, |_, _| Some(Reply { cut_off: true, ..Reply::text("um") })).await.unwrap();
            assert!(cut_off.turns.len() == 1 && cut_off.latest().malformed && malformed.turns.len() > 1, "{name}");
            assert!(cut_off.total() <= malformed.total() + 1e-9 && malformed.total() < 0.0, "{name}: {task:?}");
        }
    }
}

/// No reply that the service lets through can break a built-in environment.
#[tokio::test]
async fn huge_and_deeply_nested_replies_are_malformed() {
    let nested = |open: &str, close: &str| open.repeat(100_000) + &close.repeat(100_000);
    let texts = [
        "a".repeat(MAX_REQUEST_BYTES / 3),
        nested("[", "]"),
        nested("{\"a\":", "}"),
        format!("<bash>{}</bash>", nested("$(", ")")),
    ];
    for name in built_in() {
        let env = with_defaults(name);
        for text in &texts {
            let (mut episode, opening) = env.start(&held_out(&env.describe().scenarios[0].name, 0)).await.unwrap();
            let call = opening.tools.first().map(|tool| ToolCall { name: tool.name.clone(), arguments: text.clone() });
            let reply = Reply { tool_calls: call.into_iter().collect(), ..Reply::text(text) };
            let answer = eventually(episode.step(reply)).await.unwrap();
            let said: usize = answer.messages.iter().map(|message| message.content.len()).sum();
            assert!(answer.malformed && said < 10_000, "{name}, {text:.10}: {said} bytes");
        }
    }
}
