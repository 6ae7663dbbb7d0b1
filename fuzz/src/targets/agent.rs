//! What an agent sends: a request of a chat API, and its reward.

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, value::RawValue};
use troupe_api::{Api, Items};
use troupe_env_server::read_reward;
use troupe_proto::Reply;

use crate::input::text;

pub fn request_seeds() -> Vec<Vec<u8>> {
    [
        r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "Go."}]},
            {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{\"n\": 1}"}}]},
            {"role": "tool", "tool_call_id": "a", "content": "2"}], "stop": "é", "n": 2, "max_tokens": 9,
            "tools": [{"type": "function", "function": {"name": "f"}}], "response_format": {"type": "json_object"}}"#,
        r#"{"instructions": "Be brief.", "input": [{"role": "user", "content": "Go."}, {"type": "reasoning", "summary": []},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "2"}],
            "tools": [{"type": "function", "name": "f", "parameters": {}}], "tool_choice": {"type": "function", "name": "f"}}"#,
        r#"{"system": "Be brief.", "messages": [{"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."},
            {"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "2"}]},
            {"role": "assistant", "content": "So"}], "tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "any"}}"#,
    ]
    .map(Into::into)
    .into()
}

/// The input is a body, which each API tries to read.
pub fn request(input: &[u8]) -> Result<()> {
    let read = [Api::Chat, Api::Responses, Api::Messages].map(|api| api.read(input, &Items::new(0)));
    for request in read.iter().flatten() {
        let (call, digests) = (request.ask.observation(0, None), request.ask.digests());
        let is_begun = call.call.is_some_and(|call| call.begun);
        assert!(!call.messages.is_empty() && digests.len() == call.messages.len() + usize::from(!is_begun));
        let objects = call.messages.iter().map(|it| &it.fields).chain(call.tools.iter().map(|it| &it.parameters));
        assert!(objects.filter(|it| !it.is_empty()).all(|it| serde_json::from_str::<&RawValue>(it).is_ok()));
        let reply = Reply::written(&text(input), false);
        request.ask.settled(&reply);
        assert!(request.whole(&[request.ask.answer(&reply, None)])["id"].is_string());
    }
    read.into_iter().reduce(Result::or).context("there are three")?.map(drop).map_err(|error| anyhow!(error.message))
}

pub fn reward_seeds() -> Vec<Vec<u8>> {
    ["-1.5e-3", "True", r#"{"right": true, "brief": 0.25, "kind": null}"#, "{'right': np.float64(1.0)}"]
        .map(Into::into)
        .into()
}

/// The input is a program's last line.
pub fn reward(input: &[u8]) -> Result<()> {
    let rewards = read_reward(&text(input)).context("it is no reward")?;
    assert!(rewards.values().all(|reward| reward.is_finite()));
    assert_eq!(read_reward(&Value::from_iter(rewards.clone()).to_string()), Some(rewards));
    Ok(())
}
