use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use troupe_proto::{Reply, ToolCall};

use crate::{Answer, Api, Ending, Items, Part, Recent, Request, responses, stream::Stream};

const APIS: [Api; 3] = [Api::Chat, Api::Responses, Api::Messages];

fn read(api: Api, body: &Value) -> Request {
    api.read(body.to_string().as_bytes(), &Items::new(0)).unwrap()
}

/// The same request in each API, and the name of its list of messages.
fn opening(api: Api) -> (Value, &'static str) {
    let (schema, user) = (json!({"type": "object"}), json!({"role": "user", "content": "Go."}));
    match api {
        Api::Chat => {
            let tools = json!([{"type": "function", "function": {"name": "f", "parameters": schema}}]);
            (json!({"messages": [{"role": "developer", "content": "Be brief."}, user], "tools": tools}), "messages")
        }
        Api::Responses => {
            let tools = json!([{"type": "function", "name": "f", "parameters": schema}]);
            (json!({"instructions": "Be brief.", "input": [user], "tools": tools}), "input")
        }
        Api::Messages => {
            let (system, tools) =
                (json!([{"type": "text", "text": "Be brief."}]), json!([{"name": "f", "input_schema": schema}]));
            (
                json!({"system": system, "messages": [user], "tools": tools, "thinking": {"type": "adaptive"}}),
                "messages",
            )
        }
    }
}

/// What a client adds to its history of a `whole` response, with its thanks.
fn echo(api: Api, whole: &Value) -> Vec<Value> {
    let said = match api {
        Api::Chat => vec![whole["choices"][0]["message"].clone()],
        Api::Responses => whole["output"].as_array().unwrap().clone(),
        Api::Messages => vec![json!({"role": "assistant", "content": whole["content"]})],
    };
    [said, vec![json!({"role": "user", "content": "Thanks."})]].concat()
}

fn calling(prose: &str, thought: &str, arguments: &[&str]) -> Reply {
    let tool_calls = arguments.iter().map(|&it| ToolCall { name: "f".into(), arguments: it.into() }).collect();
    Reply { tool_calls, prose: prose.into(), thought: thought.into(), ..Reply::text(prose) }
}

/// Whether a history goes on from `reply`, when it comes back as `sent`.
fn extends(api: Api, more: &Value, reply: &Reply, sent: &Reply) -> bool {
    let (mut body, list) = opening(api);
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    let first = read(api, &body);
    let after = first.ask.digest_after(first.ask.digests().last().unwrap(), reply);
    body[list].as_array_mut().unwrap().extend(echo(api, &first.whole(&[first.ask.answer(sent, None)])));
    read(api, &body).ask.digests()[3] == after
}

#[test]
fn the_three_apis_ask_the_same() {
    let [chat, others @ ..] = APIS.map(|api| read(api, &opening(api).0).ask);
    assert!(
        others
            .iter()
            .all(|ask| ask.observation(0, None) == chat.observation(0, None) && ask.digests() == chat.digests())
    );
}

#[test]
fn a_reply_is_the_same_however_its_arguments_are_spelt_and_only_if_all_of_it_comes_back() {
    let reply = calling("Well.\n", "Hm.", &[r#"{"a":1.0,"b":[{"x":0,"y":"é"}]}"#, "{}"]);
    let respelt = calling("Well.", " Hm.\n", &[r#"{ "b": [{"y": "\u00e9", "x": -0.0}], "a": 1 }"#, "{}"]);
    for api in APIS {
        assert!(extends(api, &json!({}), &reply, &respelt));
        assert!(!extends(api, &json!({}), &reply, &Reply { thought: String::new(), ..reply.clone() }));
        assert!(!extends(api, &json!({}), &calling("", "", &[r#"{"a":1}"#]), &calling("", "", &[r#"{"a":"1"}"#])));
        assert!(!extends(api, &json!({"stop": ["ll"]}), &Reply::text("Well"), &Reply::text("Well")));
    }
    assert!(!extends(Api::Chat, &json!({"parallel_tool_calls": false}), &reply, &reply));
}

#[test]
fn results_are_put_in_the_order_of_their_calls() {
    let call = |id| json!({"id": id, "function": {"name": "f", "arguments": ""}});
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": id});
    let asking = json!({"role": "assistant", "tool_calls": [call("z"), call("a")]});
    let messages =
        read(Api::Chat, &json!({"messages": [asking, result("a"), result("z")]})).ask.observation(1, None).messages;
    assert_eq!(Vec::from_iter(messages.iter().map(|it| &*it.content)), ["z", "a"]);
}

#[test]
fn what_cannot_be_honoured_is_refused_by_its_name() {
    let user = json!([{"role": "user", "content": "Go."}]);
    let image = json!([{"role": "user", "content": [{"type": "image_url"}]}]);
    for (api, body, words) in [
        (Api::Chat, json!({"messages": image}), "`messages[0].content[0]`: the model reads only text"),
        (Api::Chat, json!({"messages": [{"role": "robot"}]}), "`messages[0].role`"),
        (Api::Chat, json!({"messages": user, "logprobs": true}), "`logprobs`"),
        (Api::Chat, json!({"messages": user, "max_tokens": 0}), "`max_tokens`"),
        (Api::Chat, json!({"messages": user, "tool_choice": "required"}), "not in `tools`"),
        (Api::Chat, json!({"messages": user, "response_format": {"type": "json_schema"}}), "JSON Schema"),
        (Api::Chat, json!({"prompt": "Go."}), "no messages"),
        (Api::Responses, json!({"input": "Go.", "tools": [{"type": "web_search"}]}), "`web_search`"),
        (Api::Responses, json!({"input": "Go.", "previous_response_id": "resp_0"}), "unknown or forgotten"),
        (Api::Messages, json!({"messages": user, "tool_choice": "auto"}), "`tool_choice`"),
    ] {
        let error = api.read(body.to_string().as_bytes(), &Items::new(0)).unwrap_err();
        assert!(error.message.contains(words) && error.status.is_client_error(), "{error:?}");
    }
}

#[test]
fn a_response_or_its_items_can_be_referred_to_until_they_are_forgotten() {
    let (first, items) = (read(Api::Responses, &json!({"input": "Go."})), Items::new(1 << 20));
    let answer = first.ask.answer(&Reply::text("Gone."), None);
    responses::keep(&first, &answer, &items);
    let whole = first.whole(&[answer]);
    let referring =
        json!([{"role": "user", "content": "Go."}, {"type": "item_reference", "id": whole["output"][0]["id"]}]);
    for body in [json!({"previous_response_id": whole["id"]}), json!({"input": referring})] {
        let digests = Api::Responses.read(body.to_string().as_bytes(), &items).unwrap().ask.digests();
        assert_eq!(digests[2], first.ask.digest_after(&digests[1], &Reply::text("Gone.")));
    }

    items.put("large".into(), json!([{"role": "user", "content": "x".repeat(100_000)}]).to_string().into_bytes());
    let many = json!({"input": vec![json!({"type": "item_reference", "id": "large"}); 100]});
    assert_eq!(Api::Responses.read(many.to_string().as_bytes(), &items).unwrap_err().status, 413);

    let recent = Recent::<u8, u8>::new(2500);
    [0, 1, 0].into_iter().for_each(|key| recent.put(key, [key; 1000]));
    assert!(recent.get(&0).is_some() && recent.get(&1).is_some());
    recent.put(2, [2; 1000]);
    assert!(recent.get(&0).is_some() && recent.get(&1).is_none());
}

/// The thought and the text that a stream's events add up to.
fn heard(events: &str) -> [String; 2] {
    let mut heard = [String::new(), String::new()];
    for event in events.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok()) {
        let (chat, delta) = (&event["choices"][0]["delta"], &event["delta"]);
        let of = |kind: &str| if event["type"] == format!("response.{kind}_text.delta") { delta } else { &Value::Null };
        let pieces = [
            [&chat["reasoning_content"], &delta["thinking"], of("reasoning")],
            [&chat["content"], &delta["text"], of("output")],
        ];
        heard.iter_mut().zip(pieces).for_each(|(all, pieces)| all.extend(pieces.iter().filter_map(|it| it.as_str())));
    }
    heard
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn any_reply_that_comes_back_whole_is_known(prose in ".{0,12}", thought in "[a-z ]{0,4}", calls in 0..3_usize) {
        let reply = calling(&prose, &thought, &vec![r#"{"n":[1,"2"]}"#; calls]);
        assert!(APIS.into_iter().all(|api| extends(api, &json!({}), &reply, &reply)));
    }

    #[test]
    fn a_stream_adds_up_to_the_whole_answer(written in "(<think>[a \n<]{0,6}</think>)?(a|é| |\n|<|\\{|EN|D|END){0,12}", tools: bool) {
        for api in APIS {
            let mut body = opening(api).0;
            body["stop"] = "END".into();
            body.as_object_mut().unwrap().retain(|name, _| tools || name != "tools");
            let request = std::sync::Arc::new(read(api, &body));
            let (ask, mut stream, mut events) = (request.ask.clone(), Stream::new(request), String::new());
            for (end, _) in written.char_indices() {
                let parts = ask.settled(&Reply::written(&written[..end], false));
                events += &stream.advance(&Answer { parts, ..Answer::default() });
            }
            let reply = Reply::written(&written, false);
            let answer = ask.answer(&reply, None);
            let text = reply.text.split("END").next().unwrap();
            prop_assert_eq!(answer.parts.last(), Some(&Part::Text(text.into())));
            prop_assert_eq!(answer.ending == Ending::Stop("END".into()), text != reply.text);
            prop_assert_eq!(heard(&(events + &stream.finish(&[answer]))), [&*reply.thought, text]);
        }
    }
}
