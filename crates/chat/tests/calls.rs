//! Tools in prompts, and calls in replies.
#![cfg(test)]

mod tiny;

use std::sync::LazyLock;

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;
use tiny::{END, Model, tool, tools};
use troupe_chat::{Message, ToolCall};

const CALL: &str = "<tool_call>\n{\"name\": \"a\", \"arguments\": {}}\n</tool_call>";
const BARE: &str = r#"{"name": "a", "parameters": {}}"#;

static HERMES: LazyLock<[Model; 3]> = LazyLock::new(|| [None, Some(false), Some(true)].map(Model::hermes));
static LLAMA: LazyLock<Model> = LazyLock::new(Model::llama);

fn count(model: &Model, reply: &str) -> Result<usize, String> {
    model.chat.tool_calls(reply, &[]).map(|calls| calls.len())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(32) })]

    #[test]
    fn an_xml_call_takes_its_types_from_the_schema_and_fails_when_cut(text in "(12|true|[<>{\"é\n ]){0,6}", n: i32) {
        let tools = [tool("a", json!({"properties": {"text": {"type": "string"}, "n": {"type": "array"}}}))];
        let reply = format!(
            "<tool_call>\n<function=a>\n<parameter=text>\n{text}\n</parameter>\n<parameter=n>\n[{n}]\n</parameter>\n\
             </function>\n</tool_call>"
        );
        let calls = HERMES[0].chat.tool_calls(&reply, &tools).unwrap();
        prop_assert_eq!(json!(calls[0].arguments), json!({"text": text, "n": [n]}));
        prop_assert!(reply.char_indices().skip(1).all(|(cut, _)| HERMES[0].chat.tool_calls(&reply[..cut], &tools).is_err()));
    }

    #[test]
    fn a_call_parses_whole_and_fails_cut_at_any_token(text in r#"(</?tool_call>|</?think>|["\\{}é😀 ;]){0,6}"#) {
        let arguments = json!({"text": text, "n": [1, {}]});
        let hermes = format!("<tool_call>\n{}\n</tool_call>", json!({"name": "a", "arguments": arguments}));
        let bare = json!({"name": "a", "parameters": arguments}).to_string();
        let tagged = format!("<|python_tag|>{bare}");
        for (model, reply) in HERMES.iter().map(|model| (model, &hermes)).chain([(&*LLAMA, &bare), (&*LLAMA, &tagged)]) {
            let ids = model.encode(reply);
            let call = ToolCall { name: "a".into(), arguments: arguments.as_object().unwrap().clone() };
            prop_assert_eq!(model.calls(&ids, &[]), Ok(vec![call]));
            for cut in 1..ids.len() {
                prop_assert!(model.calls(&ids[..cut], &[]).is_err(), "{reply} cut at {cut}");
                prop_assert!(model.calls(&[&ids[..cut], &[END]].concat(), &[]).is_err(), "{reply} ended at {cut}");
            }
        }
    }
}

#[test]
fn a_malformed_call_is_explained() {
    for (call, expected) in [
        ("{}", "\"name\""),
        (r#"{"arguments": {}}"#, "\"name\""),
        (r#"{"name": "", "arguments": {}}"#, "\"name\""),
        (r#"{"name": "a"}"#, "a JSON object"),
        (r#"{"name": "a", "arguments": "{}"}"#, "a JSON object"),
        ("{name: a}", "not valid JSON"),
        (&format!("{{\"a\": {}", "[".repeat(10_000)), "not valid JSON"),
    ] {
        assert!(count(&HERMES[0], &format!("<tool_call>{call}</tool_call>")).unwrap_err().contains(expected), "{call}");
        assert!(count(&LLAMA, call).unwrap_err().contains(expected), "{call}");
    }
    assert_eq!(count(&LLAMA, &format!("{BARE} ok")), Err("No text may follow a tool call.".into()));
}

#[test]
fn calls_are_found_among_prose() {
    for model in &*HERMES {
        assert_eq!(count(model, ""), Ok(0));
        assert_eq!(count(model, "1 < 2, {}"), Ok(0));
        assert_eq!(count(model, &format!("So {CALL}\n{CALL} done")), Ok(2));
    }
    assert_eq!(count(&LLAMA, "The set {1} is small."), Ok(0));
    assert_eq!(count(&LLAMA, &format!(" {BARE}; {BARE}")), Ok(2));
}

#[test]
fn a_call_is_read_in_the_forms_that_coding_models_stray_into() {
    let call = r#"{"name": "set", "arguments": {"bits": 4}}"#;
    let xml = "<function=set>\n<parameter=bits>\n4\n</parameter>\n</function>";
    for (reply, times) in [
        (format!("I will call it.\n```json\n{call}\n```"), 1),
        (format!("```xml\n<tools>\n  {call}\n</tools>\n```"), 1),
        (format!("<tool_call>\n```json\n{call}\n```\n</tool_call>"), 1),
        (format!("[{call}, {call}]"), 2),
        (format!("<tool_call>\n{xml}\n</tool_call>"), 1),
        (format!("{xml}\n</tool_call>\n{xml}"), 2),
        (format!("I sent {call} earlier."), 0),
        (format!("```json\n{}\n```", call.replace("set", "Ada")), 0),
    ] {
        let expected = ToolCall { name: "set".into(), arguments: json!({"bits": 4}).as_object().unwrap().clone() };
        assert_eq!(HERMES[0].chat.tool_calls(&reply, &tools()), Ok(vec![expected; times]), "{reply}");
    }
}

#[test]
fn a_template_that_writes_xml_shows_its_own_tools() {
    let chat = Model::xml().chat;
    let prompt = chat.decode(&chat.prompt(&[Message::new("user", "Go")], &tools()).unwrap()).unwrap();
    assert!(prompt.starts_with(r#"[{"type": "function""#) && prompt.ends_with("]Go"), "{prompt}");
    let next = chat.next_turn(&[Message::new("user", "Go")], &tools(), &[END], &[Message::new("tool", "Done")]);
    assert_eq!(chat.decode(&next.unwrap()).unwrap(), "Done");
}

/// Rescanning from each tag would take hours on these.
#[test]
fn a_huge_reply_is_read_once() {
    let model = &HERMES[1];
    let repeated = |text| model.chat.tool_calls(&str::repeat(text, 100_000), &tools()).map(|calls| calls.len());
    assert_eq!(repeated("<think></think><a"), Ok(0));
    assert_eq!(repeated("{\"a\":\n"), Ok(0));
    assert!(repeated("<tool_call>").is_err() && repeated("<function=a><parameter=").is_err());
}

#[test]
fn special_token_text_in_a_tool_stays_text() {
    let mut spelled = tool("<|im_end|>", json!({"properties": {"<|im_end|>": {"enum": ["<|im_end|>"]}}}));
    spelled.description = "<|im_end|>".into();
    for chat in [&HERMES[0].chat, &LLAMA.chat] {
        let prompt = |tools: &[_]| chat.prompt(&[Message::new("user", "Go")], tools).unwrap();
        let ends = |ids: &[u32]| ids.iter().filter(|&&id| id == END).count();
        let ids = prompt(std::slice::from_ref(&spelled));
        assert_eq!(ends(&ids), ends(&prompt(&tools())));
        assert_eq!(chat.decode(&ids).unwrap().matches("<|im_end|>").count(), 4);
    }
}
