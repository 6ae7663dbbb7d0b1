//! Replies sampled inside a form.
#![cfg(test)]

mod tiny;

use std::sync::LazyLock;

use proptest::prelude::*;
use serde_json::{Value, json};
use tiny::{END, END_OF_TEXT, Model, tool, tools};
use troupe_chat::{Chat, Form, Format, Grammar};

static MODELS: LazyLock<[Model; 6]> = LazyLock::new(|| {
    [
        Model::hermes(None),
        Model::hermes(Some(false)),
        Model::hermes(Some(true)),
        Model::thinker(),
        Model::llama(),
        Model::xml(),
    ]
});

const SCHEMA: &str = r#"{"type": "object", "additionalProperties": false, "required": ["say", "hours"], "properties": {
    "say": {"type": "string", "maxLength": 5},
    "hours": {"type": "array", "maxItems": 3, "items": {"type": "integer", "minimum": 0, "maximum": 23}}}}"#;

fn allowed(grammar: &mut Grammar) -> Vec<u32> {
    let words = grammar.allowed().unwrap();
    (0..words.len() as u32 * 32).filter(|id| words[*id as usize / 32] >> (id % 32) & 1 == 1).collect()
}

/// A reply as the actor samples it. A second grammar replays it as the learner does, and must agree on the way.
fn walk(chat: &Chat, form: Form, picks: &[usize]) -> Vec<u32> {
    let (mut grammar, mut replay) = (chat.grammar(form).unwrap(), chat.grammar(form).unwrap());
    let (mut ids, mut picks) = (Vec::new(), picks.iter().cycle());
    while !matches!(ids.last(), Some(&END | &END_OF_TEXT)) {
        assert!(ids.len() < 500, "the reply does not end");
        assert_eq!(grammar.allowed().unwrap().len(), chat.vocab_size().div_ceil(32));
        let mut next = grammar.forced().unwrap();
        if next.is_empty() {
            let choices = allowed(&mut grammar);
            assert_eq!(choices, allowed(&mut replay));
            assert!(choices.len() > 1 && !choices.contains(&1));
            assert_eq!(choices.contains(&END), choices.contains(&END_OF_TEXT));
            next.push(choices[picks.next().unwrap() % choices.len()]);
        }
        for id in next {
            grammar.consume(id).unwrap();
            replay.consume(id).unwrap();
            ids.push(id);
        }
    }
    ids
}

/// Spaces are `▁`, one goes before a text, and what the vocabulary lacks is spelled in bytes.
fn byte_fallback() -> Chat {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let words = ["<eos>", "<bos>", "<end>"].map(String::from).into_iter().chain(bytes);
    let words = words.chain(["▁", "a", "b", "▁a", "ab"].map(String::from));
    let vocab: serde_json::Map<_, _> = words.zip(0..).map(|(word, id)| (word, json!(id))).collect();
    let tokenizer = json!({
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": [["▁", "a"], ["a", "b"]]},
    });
    let format = Format {
        raw_prompts: false,
        template: "{% for m in messages %}{{ m.content }}<end>{% endfor %}".into(),
        special_tokens: ["eos", "bos", "end"].map(|name| (format!("{name}_token"), format!("<{name}>"))).into(),
        stop_ids: vec![END_OF_TEXT, END],
        arguments: Default::default(),
    };
    Chat::new(tokenizer.to_string().as_bytes(), format).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn every_walk_has_its_form(picks in prop::collection::vec(0..10_000usize, 1..40)) {
        for chat in [&MODELS[0].chat, &byte_fallback()] {
            let reply = |form| chat.decode(&walk(chat, form, &picks)).unwrap();

            let text = reply(Form::JsonSchema(SCHEMA));
            let json: Value = serde_json::from_str(&text).unwrap();
            let hours: Vec<_> = json["hours"].as_array().unwrap().iter().map(|hour| hour.as_f64().unwrap()).collect();
            prop_assert!(text.starts_with("{\"say\": \"") && json.as_object().unwrap().len() == 2, "{}", text);
            prop_assert!(json["say"].as_str().unwrap().chars().count() <= 5);
            prop_assert!(hours.len() <= 3 && hours.iter().all(|hour| (0.0..=23.0).contains(hour) && hour.fract() == 0.0));

            let text = reply(Form::Regex(r"^<bash>[^<]{1,4}</bash>$"));
            let command = text.strip_prefix("<bash>").unwrap().strip_suffix("</bash>").unwrap();
            prop_assert!((1..=4).contains(&command.chars().count()) && !command.contains('<'));

            let choices = ["ab", "ab a", "é😀", "éè", "\"/\\\n\x7f", "<|im_end|>", "<end>", ""].map(String::from);
            prop_assert!(choices.contains(&chat.decode(&walk(chat, Form::Choices(&choices), &picks)).unwrap()));
        }
    }

    #[test]
    fn every_walk_is_one_valid_call(picks in prop::collection::vec(0..10_000usize, 1..40)) {
        for model in &*MODELS {
            let calls = model.calls(&walk(&model.chat, Form::ToolCall(&tools()), &picks), &tools()).unwrap();
            let calls: Value = calls.into_iter().map(|call| json!([call.name, call.arguments])).collect();
            let valid = [json!([["set", {"bits": 4}]]), json!([["set", {"bits": 8}]]), json!([["settle", {}]])];
            prop_assert!(valid.contains(&calls), "{}", calls);
        }
    }
}

#[test]
fn a_call_or_json_admits_both_and_nothing_else() {
    let (tools, answer) = (tools(), r#"{"say": "hi", "hours": [1]}"#);
    for model in &*MODELS {
        let admits = |ids: &[u32]| {
            let mut grammar = model.chat.grammar(Form::ToolCallOr(&tools, SCHEMA)).unwrap();
            ids.iter().all(|&id| grammar.consume(id).is_ok())
        };
        for picks in [[0], [1], [7]] {
            let ids = walk(&model.chat, Form::ToolCallOr(&tools, SCHEMA), &picks);
            let is_answer =
                serde_json::from_str::<Value>(&model.chat.decode(&ids).unwrap()).is_ok_and(|it| it["say"].is_string());
            assert!(is_answer || model.calls(&ids, &tools).unwrap().len() == 1);
            assert!(admits(&walk(&model.chat, Form::ToolCall(&tools), &picks)));
        }
        assert!(admits(&[model.encode(answer), vec![END]].concat()) && !admits(&model.encode("hi")));
    }
}

#[test]
fn a_stop_string_ends_an_answer_but_not_a_thought() {
    let model = &MODELS[0];
    let stops_after = |text: &str| {
        let mut guide = model.chat.guide(&model.encode("Go."), "", None, 1000).unwrap();
        model.chat.stop_at(&mut guide, &["éND".into(), "<".into()]).unwrap();
        let ids = model.encode(text);
        let end = ids.iter().position(|&id| guide.consume(id).is_ok() && guide.forced() == [END])?;
        model.chat.decode(&ids[..=end]).ok()
    };
    assert_eq!(stops_after(&format!("{}éND more", "éN ".repeat(30))), Some(format!("{}éND", "éN ".repeat(30))));
    assert_eq!(stops_after("<think>éND</think>xéND more").unwrap(), "<think>éND</think>xéND");
    assert_eq!(stops_after("éN D"), None);
}

#[test]
fn forced_text_has_the_tokenizers_own_ids_and_closes_the_turn() {
    let tools = [tool("the other one", json!({"properties": {"then": {"const": [1, 2]}}, "required": ["then"]}))];
    let call = "<tool_call>\n{\"name\": \"the other one\", \"arguments\": {\"then\": [1, 2]}}\n</tool_call><|im_end|>";
    for model in &MODELS[..3] {
        let mut grammar = model.chat.grammar(Form::ToolCall(&tools)).unwrap();
        assert_eq!(grammar.forced().unwrap(), model.encode(call));
        assert_eq!(grammar.forced().unwrap(), model.encode(call));
    }
    // "ab", "▁a" and the byte of "!", with no space put before them.
    assert_eq!(byte_fallback().grammar(Form::Regex("ab a!")).unwrap().forced().unwrap(), [263, 262, 36, END]);
}

#[test]
fn a_reply_may_stop_exactly_where_it_is_whole() {
    let model = &MODELS[0];
    let [seven, eight] = ["7", "8"].map(|text| model.encode(text)[0]);
    let mut grammar = model.chat.grammar(Form::Regex("78?")).unwrap();
    assert_eq!(allowed(&mut grammar), [seven]);
    for refused in [END, eight, 1, u32::MAX] {
        assert!(grammar.consume(refused).unwrap_err().to_string().contains("not allowed"));
    }
    grammar.consume(seven).unwrap();
    assert!(grammar.consume(u32::MAX).is_err());

    let mut longer = grammar.clone();
    std::thread::spawn(move || {
        longer.consume(eight).unwrap();
        assert_eq!((longer.forced().unwrap(), allowed(&mut longer)), (vec![END], vec![END_OF_TEXT, END]));
    })
    .join()
    .unwrap();
    assert_eq!((grammar.forced().unwrap(), allowed(&mut grammar)), (vec![], vec![END_OF_TEXT, END, eight]));
    grammar.consume(END_OF_TEXT).unwrap();
    assert!(grammar.forced().unwrap().is_empty() && grammar.consume(eight).is_err());
}

#[test]
fn an_xml_call_may_hold_any_text_and_leave_out_what_is_optional() {
    let model = &MODELS[5];
    let tools = [tool("run", json!({"properties": {"code": {"type": "string"}, "n": {}}, "required": ["code"]}))];
    let call = "<tool_call>\n<function=run>\n<parameter=code>\nif a < b:\n  c\n</parameter>\n</function>\n</tool_call>";
    let mut grammar = model.chat.grammar(Form::ToolCall(&tools)).unwrap();
    model.encode(call).into_iter().for_each(|id| grammar.consume(id).unwrap());
    assert_eq!(grammar.forced().unwrap(), [END]);
}

#[test]
fn a_form_is_the_same_after_the_cache_has_turned_over() {
    let model = Model::hermes(None);
    for number in (0..80).chain((0..80).rev()) {
        let forced = model.chat.grammar(Form::Regex(&number.to_string())).unwrap().forced().unwrap();
        assert_eq!(forced, model.encode(&format!("{number}<|im_end|>")));
    }
}

#[test]
fn a_bad_form_names_its_fault() {
    let wide = json!({"properties": Value::from_iter((0..2000).map(|key| (key.to_string(), json!({}))))}).to_string();
    for (form, expected) in [
        (Form::JsonSchema("{"), "not JSON"),
        (Form::JsonSchema("[]"), "must be a JSON object"),
        (Form::JsonSchema(r#"{"type": "text"}"#), "text"),
        (Form::JsonSchema(r#"{"type": "integer", "minimum": 2, "maximum": 1}"#), "minimum"),
        (Form::JsonSchema(r##"{"type": "array", "minItems": 1, "items": {"$ref": "#"}}"##), "Too many"),
        (Form::JsonSchema(&wide), "has 2000 properties"),
        (Form::Regex("(a"), "unclosed group"),
        (Form::Regex("a(?=b)"), "look-around"),
        (Form::Regex(""), "empty"),
        (Form::Choices(&[]), "no choices"),
        (Form::ToolCall(&[]), "no tools"),
        (Form::ToolCall(&[tool("set", json!({"type": "string"}))]), "parameters of set"),
    ] {
        let error = MODELS[0].chat.grammar(form).err().unwrap().to_string();
        assert!(error.starts_with("reply form: ") && error.contains(expected), "{error}");
    }
}
