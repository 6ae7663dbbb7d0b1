//! OpenAI's Chat Completions.

use serde_json::{Value, json};

use crate::{
    Answer, Ask, Ending, Error, Part, Request,
    ask::{Called, Said},
    field::Field,
    stream::Event,
};

pub fn read(body: &Field) -> Result<Ask, Error> {
    body.refuse(&["functions", "logprobs", "audio", "web_search_options"])?;
    let mut ask = Ask::read(body)?;
    ask.read_openai(body, &body.get("response_format"))?;
    for message in body.get("messages").items()? {
        let content = message.get("content").content()?;
        if message.value["role"] == "tool" {
            ask.history.push(Said::result(message.get("tool_call_id").text_or_empty()?, content));
            continue;
        }
        let mut said = Said::new(Said::role(&message.get("role"))?, content);
        if said.role == "assistant" {
            said.thought = message.get("reasoning_content").or(message.get("reasoning")).text_or_empty()?.into();
            for call in message.get("tool_calls").items()? {
                let (id, function) = (call.get("id").text_or_empty()?, call.get("function"));
                said.calls.push(Called::new(id, function.get("name").text()?, function.get("arguments").value));
            }
        }
        ask.history.push(said);
    }
    Ok(ask)
}

pub fn whole(request: &Request, answers: &[Answer]) -> Value {
    let choice = |(index, answer): (usize, &Answer)| {
        let (mut message, mut calls) = (json!({"role": "assistant", "content": null, "refusal": null}), Vec::new());
        for part in &answer.parts {
            match part {
                Part::Call { .. } => calls.push(call(part)),
                _ => message[member(part)] = part.body().into(),
            }
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        json!({"index": index, "message": message, "logprobs": null, "finish_reason": reason(answer)})
    };
    let mut whole = envelope(request, "chat.completion", answers.iter().enumerate().map(choice).collect());
    whole["usage"] = usage(answers);
    whole
}

pub fn events(request: &Request, choice: usize, event: Event) -> Vec<Value> {
    let chunk = |choices| envelope(request, "chat.completion.chunk", choices);
    let (delta, reason) = match event {
        Event::Open(_) => (json!({"role": "assistant"}), None),
        Event::Start([before @ .., part @ Part::Call { .. }]) => {
            let mut call = call(part);
            call["index"] = before.iter().filter(|part| matches!(part, Part::Call { .. })).count().into();
            (json!({"tool_calls": [call]}), None)
        }
        Event::Start([.., part @ Part::Text(_)]) => (json!({member(part): ""}), None),
        Event::Delta([before @ .., Part::Call { .. }], more) => {
            let index = before.iter().filter(|part| matches!(part, Part::Call { .. })).count();
            (json!({"tool_calls": [{"index": index, "function": {"arguments": more}}]}), None)
        }
        Event::Delta([.., part], more) => (json!({member(part): more}), None),
        Event::Close(answer) => (json!({}), Some(reason(answer))),
        Event::Finish(answers) if request.body["stream_options"]["include_usage"] == true => {
            let mut last = chunk(json!([]));
            last["usage"] = usage(answers);
            return vec![last];
        }
        _ => return Vec::new(),
    };
    vec![chunk(json!([{"index": choice, "delta": delta, "logprobs": null, "finish_reason": reason}]))]
}

fn envelope(Request { id, created, ask, .. }: &Request, object: &str, choices: Value) -> Value {
    json!({"id": format!("chatcmpl-{id}"), "object": object, "created": created, "model": ask.model, "choices": choices})
}

fn member(part: &Part) -> &'static str {
    if let Part::Thought(_) = part { "reasoning_content" } else { "content" }
}

fn call(part: &Part) -> Value {
    let Part::Call { id, name, arguments } = part else { return Value::Null };
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn reason(answer: &Answer) -> &'static str {
    match answer.ending {
        Ending::Done | Ending::Stop(_) => "stop",
        Ending::Calls => "tool_calls",
        Ending::Length => "length",
    }
}

/// Several replies share their prompt.
fn usage(answers: &[Answer]) -> Value {
    let (prompt, cached) = answers.first().map_or((0, 0), |first| (first.usage.prompt, first.cached_tokens));
    let completion: u32 = answers.iter().map(|answer| answer.usage.completion).sum();
    json!({
        "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": answers.iter().map(|it| it.usage.thought).sum::<u32>()},
    })
}
