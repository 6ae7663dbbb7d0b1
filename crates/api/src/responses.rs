//! OpenAI's Responses.

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::{
    Answer, Ask, Ending, Error, MAX_BODY_BYTES, Part, Recent, Request,
    ask::{Called, Said},
    field::Field,
    stream::Event,
};

/// What earlier responses said, for requests that refer to it: a list of items in JSON, by the id of a response or of
/// one item.
pub type Items = Recent<String, u8>;

/// Makes the `input` of `body` a list that holds all the items which it refers to.
pub fn resolve(body: &mut Value, items: &Items) -> Result<(), Error> {
    let root = Field::root(body);
    let mut bytes = 0;
    let mut recall = |id: Field| {
        let stored = items.get(id.text()?);
        bytes += stored.as_ref().map_or(0, |json| json.len());
        if bytes > MAX_BODY_BYTES {
            let too_much = id.error(format!("the request refers to over {} MiB", MAX_BODY_BYTES >> 20));
            return Err(Error { status: StatusCode::PAYLOAD_TOO_LARGE, ..too_much });
        }
        let stored = stored.and_then(|json| serde_json::from_slice::<Vec<Value>>(&json).ok());
        let unknown = || id.error("it is unknown or forgotten; send the whole conversation in `input`");
        stored.ok_or_else(|| Error { status: StatusCode::NOT_FOUND, ..unknown() })
    };
    let (previous, given) = (root.get("previous_response_id"), root.get("input"));
    let mut input = if previous.is_set() { recall(previous)? } else { Vec::new() };
    if let Some(text) = given.value.as_str() {
        input.push(json!({"role": "user", "content": text}));
    } else {
        for item in given.items()? {
            match item.value["type"] == "item_reference" {
                true => input.extend(recall(item.get("id"))?),
                false => input.push(item.value.clone()),
            }
        }
    }
    body["input"] = input.into();
    Ok(())
}

/// Keeps `answer`, for later requests to refer to.
pub fn keep(request: &Request, answer: &Answer, items: &Items) {
    if request.body["store"] != false {
        let output = Vec::from_iter(output(request, answer));
        let keep = |id: &str, list: Vec<&Value>| items.put(id.into(), json!(list).to_string().into_bytes());
        output.iter().for_each(|item| keep(item["id"].as_str().unwrap_or_default(), vec![item]));
        keep(&id(request), request.body["input"].as_array().into_iter().flatten().chain(&output).collect());
    }
}

pub fn read(body: &Field) -> Result<Ask, Error> {
    body.refuse(&["background", "conversation", "prompt", "top_logprobs"])?;
    let mut ask = Ask::read(body)?;
    ask.read_openai(body, &body.get("text").get("format"))?;
    let instructions = body.get("instructions").text_or_empty()?;
    ask.history.extend((!instructions.is_empty()).then(|| Said::new("system", instructions)));
    for item in body.get("input").items()? {
        add(&mut ask.history, &item)?;
    }
    Ok(ask)
}

/// A reply's thought, text and calls are items in a row, and become one message.
fn add(history: &mut Vec<Said>, item: &Field) -> Result<(), Error> {
    let mut reply = |has_room: fn(&Said) -> bool| {
        history.pop_if(|last| last.role == "assistant" && has_room(last)).unwrap_or_else(|| Said::new("assistant", ""))
    };
    let said = match item.get("type").text_or_empty()? {
        "" | "message" => match (Said::role(&item.get("role"))?, item.get("content").content()?) {
            ("assistant", content) => Said { content, ..reply(|last| last.content.is_empty()) },
            (role, content) => Said::new(role, content),
        },
        "reasoning" => {
            let whole = item.get("content");
            let thought = if whole.is_set() { whole } else { item.get("summary") }.content()?;
            Said { thought, ..Said::new("assistant", "") }
        }
        "function_call" => {
            let (mut said, id) = (reply(|_| true), item.get("call_id").text()?);
            said.calls.push(Called::new(id, item.get("name").text()?, item.get("arguments").value));
            said
        }
        "function_call_output" => Said::result(item.get("call_id").text()?, item.get("output").content()?),
        kind => return Err(item.error(format!("Troupe does not support items of the type `{kind}`"))),
    };
    history.push(said);
    Ok(())
}

/// Without an `answer`, it is the response that a stream opens with.
pub fn whole(request: &Request, answer: Option<&Answer>) -> Value {
    let is_cut = answer.is_some_and(|answer| answer.ending == Ending::Length);
    let usage = |Answer { usage, cached_tokens, .. }: &Answer| {
        json!({
            "input_tokens": usage.prompt, "output_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": usage.thought},
        })
    };
    let mut whole = json!({
        "id": id(request), "object": "response", "created_at": request.created, "model": request.ask.model,
        "status": if is_cut { "incomplete" } else { answer.map_or("in_progress", |_| "completed") },
        "error": null, "incomplete_details": is_cut.then(|| json!({"reason": "max_output_tokens"})),
        "output": answer.iter().flat_map(|answer| output(request, answer)).collect::<Value>(),
        "usage": answer.map(usage),
        "parallel_tool_calls": true, "tool_choice": "auto", "tools": [],
    });
    let echoed =
        ["parallel_tool_calls", "tool_choice", "tools", "instructions", "previous_response_id", "text", "metadata"];
    for name in echoed.into_iter().filter(|name| !request.body[name].is_null()) {
        whole[name] = request.body[name].clone();
    }
    whole
}

pub fn events(request: &Request, event: Event) -> Vec<Value> {
    let of_response =
        |kind: &str, answer| json!({"type": format!("response.{kind}"), "response": whole(request, answer)});
    let (parts, more) = match event {
        Event::Open(_) => return vec![of_response("created", None), of_response("in_progress", None)],
        Event::Close(answer) if answer.ending == Ending::Length => {
            return vec![of_response("incomplete", Some(answer))];
        }
        Event::Close(answer) => return vec![of_response("completed", Some(answer))],
        Event::Finish(_) => return Vec::new(),
        Event::Start(parts) | Event::End(parts) => (parts, ""),
        Event::Delta(parts, more) => (parts, more),
    };
    let [before @ .., part] = parts else { return Vec::new() };
    let mut item = item(request, before.len(), part);
    let (stream, member) = match part {
        Part::Thought(_) => ("reasoning_text", "text"),
        Part::Text(_) => ("output_text", "text"),
        Part::Call { .. } => ("function_call_arguments", "arguments"),
    };
    let (id, content) = (item["id"].clone(), item["content"].get(0).cloned());
    let inside = |kind: &str, name: &str, value: Value| {
        json!({
            "type": format!("response.{kind}"), "item_id": id, "output_index": before.len(), "content_index": 0,
            "logprobs": [], name: value,
        })
    };
    let of_item =
        |kind: &str, item| json!({"type": format!("response.{kind}"), "output_index": before.len(), "item": item});
    match event {
        Event::Start(_) => {
            item["status"] = "in_progress".into();
            item.get_mut("content").into_iter().for_each(|content| *content = json!([]));
            let content = content.map(|content| inside("content_part.added", "part", content));
            [of_item("output_item.added", item)].into_iter().chain(content).collect()
        }
        Event::End(_) => {
            let done = inside(&format!("{stream}.done"), member, part.body().into());
            let content = content.map(|content| inside("content_part.done", "part", content));
            [done].into_iter().chain(content).chain([of_item("output_item.done", item)]).collect()
        }
        _ => vec![inside(&format!("{stream}.delta"), "delta", more.into())],
    }
}

fn id(request: &Request) -> String {
    format!("resp_{}", request.id)
}

fn output(request: &Request, answer: &Answer) -> impl Iterator<Item = Value> {
    answer.parts.iter().enumerate().map(|(place, part)| item(request, place, part))
}

fn item(request: &Request, place: usize, part: &Part) -> Value {
    let named = |kind: &str| format!("{kind}_{}_{place}", request.id);
    match part {
        Part::Thought(text) => json!({
            "type": "reasoning", "id": named("rs"), "status": "completed", "summary": [],
            "content": [{"type": "reasoning_text", "text": text}],
        }),
        Part::Text(text) => json!({
            "type": "message", "id": named("msg"), "status": "completed", "role": "assistant",
            "content": [{"type": "output_text", "text": text, "annotations": []}],
        }),
        Part::Call { id, name, arguments } => json!({
            "type": "function_call", "id": named("fc"), "status": "completed",
            "call_id": id, "name": name, "arguments": arguments,
        }),
    }
}
