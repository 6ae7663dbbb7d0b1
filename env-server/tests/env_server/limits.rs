//! No reply that the service lets through can break a built-in environment.

use troupe_env_server::{MAX_REQUEST_BYTES, build, rollout::held_out};
use troupe_proto::{Reply, ToolCall};
use troupe_settings::RunFile;

#[tokio::test]
async fn huge_and_deeply_nested_replies_are_malformed() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let nested = |open: &str, close: &str| open.repeat(100_000) + &close.repeat(100_000);
    let texts = [
        "a".repeat(MAX_REQUEST_BYTES / 3),
        nested("[", "]"),
        nested("{\"a\":", "}"),
        format!("<bash>{}</bash>", nested("$(", ")")),
    ];
    for name in ["carbon-scheduler", "compiler-opt", "hpc-sre", "neural-tuner", "support-ops"] {
        let env = build(&RunFile::load(file.path(), [], &[format!("env.name={name}")]).unwrap()).unwrap();
        for text in &texts {
            let (mut episode, opening) = env.start(&held_out(&env.describe().scenarios[0].name, 0)).await.unwrap();
            let call = opening.tools.first().map(|tool| ToolCall { name: tool.name.clone(), arguments: text.clone() });
            let reply = Reply { tool_calls: call.into_iter().collect(), ..Reply::text(text) };
            let answer = crate::eventually(episode.step(reply)).await.unwrap();
            let said: usize = answer.messages.iter().map(|message| message.content.len()).sum();
            assert!(answer.malformed && said < 10_000, "{name}, {text:.10}: {said} bytes");
        }
    }
}
