//! Anthropic's Messages.

use serde_json::{Value, json};

use crate::{
    Answer, Ask, Ending, Error, Part, Request,
    ask::{Called, Choice, Said},
    field::Field,
    stream::Event,
};

pub fn read(body: &Field) -> Result<Ask, Error> {
    body.refuse(&["mcp_servers", "container"])?;
    let mut ask = Ask::read(body)?;
    for tool in body.get("tools").items()? {
        match tool.get("type").text_or_empty()? {
            "" | "custom" => ask.add_tool(&tool, "input_schema")?,
            kind => return Err(tool.error(format!("only custom tools work here, and this is `{kind}`"))),
        }
    }
    let choice = body.get("tool_choice");
    ask.is_one_call = choice.get("disable_parallel_tool_use").parse()?.unwrap_or(false);
    ask.choice = match choice.get("type").text_or_empty()? {
        "" if choice.value.is_null() => Choice::Auto,
        "auto" => Choice::Auto,
        "none" => Choice::None,
        "any" => Choice::Required(None),
        "tool" => Choice::Required(Some(choice.get("name").text()?.into())),
        _ => return Err(choice.error("its type must be `auto`, `none`, `any` or `tool`")),
    };
    let format = body.get("output_config").get("format").or(body.get("output_format"));
    ask.schema = format.is_set().then(|| format.get("schema").schema()).transpose()?;
    // A client that did not ask for a thought takes the first block for the text.
    ask.hides_thought = matches!(body.get("thinking").get("type").text_or_empty()?, "" | "disabled");

    let system = body.get("system").content()?;
    ask.history.extend((!system.is_empty()).then(|| Said::new("system", system)));
    for message in body.get("messages").items()? {
        add(&mut ask.history, &message)?;
    }
    ask.is_begun = ask.history.last().is_some_and(|last| last.role == "assistant" && last.calls.is_empty());
    Ok(ask)
}

/// Each result of a tool is a message of its own. The assistant's messages in a row are one.
fn add(history: &mut Vec<Said>, message: &Field) -> Result<(), Error> {
    let (role, content) = (Said::role(&message.get("role"))?, message.get("content"));
    let earlier = history.pop_if(|last| last.role == "assistant" && role == "assistant");
    let (mut said, mut texts) =
        (earlier.unwrap_or_else(|| Said::new(role, "")), Vec::from_iter(content.value.as_str()));
    let mut has_results = false;
    for block in if texts.is_empty() { content.items()? } else { Vec::new() } {
        match (block.get("type").text()?, role) {
            ("thinking", "assistant") => said.thought += block.get("thinking").text()?,
            ("redacted_thinking", "assistant") => {}
            ("tool_use", "assistant") => {
                said.calls.push(Called::new(
                    block.get("id").text()?,
                    block.get("name").text()?,
                    block.get("input").value,
                ));
            }
            ("tool_result", "user") => {
                history.push(Said::result(block.get("tool_use_id").text()?, block.get("content").content()?));
                has_results = true;
            }
            _ => texts.push(block.part()?),
        }
    }
    said.content += &texts.join("\n");
    history.extend((!has_results || !texts.is_empty()).then_some(said));
    Ok(())
}

/// Without an `answer`, it is the message that a stream opens with.
pub fn whole(request: &Request, answer: Option<&Answer>) -> Value {
    let (reason, stop) = answer.map(ending).unzip();
    json!({
        "id": format!("msg_{}", request.id), "type": "message", "role": "assistant", "model": request.ask.model,
        "content": answer.iter().flat_map(|answer| &answer.parts).map(block).collect::<Value>(),
        "stop_reason": reason, "stop_sequence": stop, "usage": answer.map(usage),
    })
}

pub fn events(request: &Request, event: Event) -> Vec<Value> {
    vec![match event {
        Event::Open(so_far) => {
            let mut message = whole(request, None);
            message["usage"] = usage(so_far);
            message["usage"]["output_tokens"] = 0.into();
            json!({"type": "message_start", "message": message})
        }
        Event::Start([before @ .., part]) => {
            json!({"type": "content_block_start", "index": before.len(), "content_block": block(part)})
        }
        Event::Delta([before @ .., part], more) => {
            let delta = match part {
                Part::Thought(_) => json!({"type": "thinking_delta", "thinking": more}),
                Part::Text(_) => json!({"type": "text_delta", "text": more}),
                Part::Call { .. } => json!({"type": "input_json_delta", "partial_json": more}),
            };
            json!({"type": "content_block_delta", "index": before.len(), "delta": delta})
        }
        Event::End([before @ .., _]) => json!({"type": "content_block_stop", "index": before.len()}),
        Event::Close(answer) => {
            let (reason, stop) = ending(answer);
            json!({"type": "message_delta", "delta": {"stop_reason": reason, "stop_sequence": stop}, "usage": usage(answer)})
        }
        Event::Finish(_) => json!({"type": "message_stop"}),
        _ => return Vec::new(),
    }]
}

fn block(part: &Part) -> Value {
    match part {
        // Nothing checks the signature, but clients drop a block that has none.
        Part::Thought(thought) => json!({"type": "thinking", "thinking": thought, "signature": "troupe"}),
        Part::Text(text) => json!({"type": "text", "text": text}),
        Part::Call { id, name, arguments } => {
            let input = serde_json::from_str(arguments).unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

fn ending(answer: &Answer) -> (&'static str, Option<&str>) {
    match &answer.ending {
        Ending::Done => ("end_turn", None),
        Ending::Calls => ("tool_use", None),
        Ending::Length => ("max_tokens", None),
        Ending::Stop(text) => ("stop_sequence", Some(text)),
    }
}

/// Here the input leaves out what was cached.
fn usage(Answer { usage, cached_tokens, .. }: &Answer) -> Value {
    json!({
        "input_tokens": usage.prompt.saturating_sub(*cached_tokens), "output_tokens": usage.completion,
        "cache_read_input_tokens": cached_tokens, "cache_creation_input_tokens": 0,
    })
}
