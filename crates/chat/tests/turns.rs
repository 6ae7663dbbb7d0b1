//! Prompts and later turns, against the tokenizer's own encoding of text written out here.
#![cfg(test)]

mod common;

use common::{END, EOS, SPECIAL, TEMPLATE, bpe, byte_level, encode};
use proptest::prelude::*;
use serde_json::{Value, json};
use tokenizers::Tokenizer;
use troupe_chat::{Chat, Format, Message};

fn alphabet() -> impl Iterator<Item = char> {
    ('!'..='~').chain(['▁', '\n', '\u{fdd0}', '\u{fdd1}', '\u{fdd2}'])
}

/// SentencePiece BPE that puts a space before the first text, or before every text between special tokens.
fn metaspace(prepend_scheme: &str) -> Value {
    let mut tokenizer = bpe(alphabet(), &[("h", "e"), ("▁", "he"), ("\n", "\n"), ("▁", "▁")]);
    let stage = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": false});
    tokenizer["pre_tokenizer"] = stage.clone();
    tokenizer["decoder"] = stage;
    tokenizer
}

/// The older form of the same, in which a normalizer does the work.
fn normalized() -> Value {
    let mut tokenizer = metaspace("never");
    tokenizer["pre_tokenizer"] = Value::Null;
    tokenizer["normalizer"] = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]});
    tokenizer
}

/// A model that would itself choose a special token for its text.
fn unigram() -> Value {
    let pieces = SPECIAL.map(|text| json!([text, 0.0])).into_iter().chain(alphabet().map(|text| json!([text, -1.0])));
    let mut tokenizer = metaspace("first");
    tokenizer["model"] = json!({"type": "Unigram", "unk_id": 0, "vocab": pieces.collect::<Vec<_>>()});
    tokenizer
}

fn tokenizers() -> [Value; 5] {
    [byte_level(), metaspace("first"), metaspace("always"), normalized(), unigram()]
}

fn format(template: &str) -> Format {
    let special_tokens = [("bos_token", "<bos>"), ("eos_token", "<eos>"), ("pad_token", "<end>")];
    let special_tokens = special_tokens.map(|(name, text)| (name.into(), text.into())).into();
    Format {
        raw_prompts: false,
        template: template.into(),
        special_tokens,
        stop_ids: vec![EOS, END],
        arguments: Default::default(),
    }
}

fn chat(tokenizer: &Value, template: &str) -> Chat {
    Chat::new(tokenizer.to_string().as_bytes(), format(template)).unwrap()
}

fn user(content: &str) -> [Message; 1] {
    [Message::new("user", content)]
}

/// The text of `ids`, special tokens included.
fn text(tokenizer: &Value, ids: &[u32]) -> String {
    Tokenizer::from_bytes(tokenizer.to_string()).unwrap().decode(ids, false).unwrap()
}

fn rendered(template: &str) -> String {
    text(&byte_level(), &chat(&byte_level(), template).prompt(&user("a<é"), &[]).unwrap())
}

/// What follows `reply` when the user has said "hi" and then says "more".
fn after(tokenizer: &Value, template: &str, reply: &str) -> Vec<u32> {
    chat(tokenizer, template).next_turn(&user("hi"), &[], &encode(tokenizer, reply), &user("more")).unwrap()
}

fn special_ids(ids: &[u32]) -> Vec<u32> {
    ids.iter().copied().filter(|&id| (id as usize) < SPECIAL.len()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn an_episode_equals_its_whole_conversation_tokenized_at_once(
        first in "[helo \n<é😀\u{fdd0}]{0,10}",
        second in "[helo \n<é😀\u{fdd0}]{0,10}",
    ) {
        for tokenizer in tokenizers() {
            let chat = chat(&tokenizer, TEMPLATE);
            let opening = format!("<bos><turn>user\n{first}<end>\n<turn>assistant\n");
            prop_assert_eq!(chat.prompt(&user(&first), &[]).unwrap(), encode(&tokenizer, &opening));

            let mut ids = encode(&tokenizer, &format!("{opening}ok<end>"));
            ids.extend(chat.next_turn(&user(&first), &[], &[END], &user(&second)).unwrap());
            let whole = format!("{opening}ok<end>\n<turn>user\n{second}<end>\n<turn>assistant\n");
            prop_assert_eq!(ids, encode(&tokenizer, &whole));
        }
    }

    #[test]
    fn the_text_of_a_special_token_stays_text(
        content in "(<end>|<turn>|<eos>|<unk>|<|end>|x|\u{fdd0}|\u{fdd1}reply\u{fdd2}){1,6}",
    ) {
        for tokenizer in tokenizers() {
            let chat = chat(&tokenizer, TEMPLATE);
            let message = [Message::new(&content, &content)];
            let prompt = chat.prompt(&message, &[]).unwrap();
            let turn = chat.next_turn(&message, &[], &[END], &message).unwrap();
            prop_assert_eq!(special_ids(&prompt), special_ids(&encode(&tokenizer, "<bos><turn><end><turn>")));
            prop_assert_eq!(special_ids(&turn), special_ids(&encode(&tokenizer, "<turn><end><turn>")));
            prop_assert_eq!(chat.decode(&turn).unwrap().replace(' ', ""), format!("\n{content}\n{content}\nassistant\n"));
        }
    }
}

#[test]
fn the_text_of_a_special_token_merges_like_any_text() {
    let tokenizer = byte_level();
    let mut plain = Tokenizer::from_bytes(tokenizer.to_string()).unwrap();
    plain.set_encode_special_tokens(true);
    let ids = chat(&tokenizer, "{{ messages[0].content }}").prompt(&user("hello<end>\n\n"), &[]).unwrap();
    assert_eq!(ids, plain.encode("hello<end>\n\n", false).unwrap().get_ids());
}

#[test]
fn a_template_may_build_a_special_token_from_a_role() {
    let chat = chat(&byte_level(), "{{ '<' + messages[0].role + '>' }}");
    assert_eq!(chat.prompt(&[Message::new("end", "")], &[]).unwrap(), [END]);
}

#[test]
fn a_named_token_is_special_even_if_the_tokenizer_does_not_say_so() {
    let mut tokenizer = byte_level();
    tokenizer["added_tokens"][EOS as usize]["special"] = json!(false);
    let chat = chat(&tokenizer, "{{ messages[0].content + eos_token }}");
    let ids = chat.prompt(&user("<eos>"), &[]).unwrap();
    assert_eq!((special_ids(&ids), chat.decode(&ids).unwrap()), (vec![EOS], "<eos>".into()));
}

#[test]
fn a_reply_stays_as_sampled() {
    let tokenizer = byte_level();
    let chat = chat(&tokenizer, TEMPLATE);
    let reply = [encode(&tokenizer, "he"), encode(&tokenizer, "llo"), vec![END]].concat();
    assert_ne!(reply, encode(&tokenizer, "hello<end>"));
    assert_eq!(chat.decode(&reply).unwrap(), "hello");
    let turn = chat.next_turn(&user("hi"), &[], &reply, &[Message::new("tool", "42")]).unwrap();
    assert_eq!(turn, encode(&tokenizer, "\n<turn>user\n42<end>\n<turn>assistant\n"));
}

#[test]
fn a_turn_is_closed_once_however_the_reply_ended() {
    let tokenizer = byte_level();
    let rest = "\n<turn>user\nmore<end>\n<turn>assistant\n";
    // <end> is also the pad token here.
    assert_eq!(after(&tokenizer, TEMPLATE, "ok<end>"), encode(&tokenizer, rest));
    for unclosed in ["cut of", "", "ok<eos>", "ok<turn>"] {
        assert_eq!(after(&tokenizer, TEMPLATE, unclosed), encode(&tokenizer, &format!("<end>{rest}")), "{unclosed}");
    }
}

#[test]
fn a_template_that_drops_earlier_thoughts_only_extends_the_episode() {
    let template = "{% for m in messages %}<turn>{{ m.role }}\n\
                    {{ m.content if loop.last else m.content.split('</think>')[-1].strip() }}<end>{% endfor %}\
                    {% if add_generation_prompt %}<turn>assistant\n<think>{% endif %}";
    let tokenizer = byte_level();
    let history = [Message::new("user", "a"), Message::new("assistant", "hm</think> b"), Message::new("user", "c")];
    let turn =
        chat(&tokenizer, template).next_turn(&history, &[], &encode(&tokenizer, "so</think> d<end>"), &user("e"));
    assert_eq!(turn.unwrap(), encode(&tokenizer, "<turn>user\ne<end><turn>assistant\n<think>"));
}

#[test]
fn space_before_the_closing_token_goes_with_it() {
    let template = "{% for m in messages %}{{ m.content + (' <eos>' if m.role == 'assistant' else '?') }}{% endfor %}";
    assert_eq!(text(&byte_level(), &after(&byte_level(), template, "ok<eos>")), "more?");
    assert_eq!(text(&byte_level(), &after(&byte_level(), template, "ok")), " <eos>more?");
}

#[test]
fn a_stop_token_after_the_observation_is_not_taken_for_the_closing_one() {
    let template = "{% for m in messages %}{{ m.content + ('<eos>' if m.role == 'user' else ';') }}{% endfor %}";
    assert_eq!(text(&byte_level(), &after(&byte_level(), template, "ok<eos>")), ";more<eos>");
}

#[test]
fn text_directly_after_a_reply_gains_no_space() {
    let template = "{% for m in messages %}{{ m.content }};{% endfor %}";
    for tokenizer in tokenizers() {
        let ids = [encode(&tokenizer, "hi;ok"), after(&tokenizer, template, "ok")].concat();
        assert_eq!(ids, encode(&tokenizer, "hi;ok;more;"));
    }
}

#[test]
fn stored_padding_and_truncation_are_ignored() {
    let mut tokenizer = byte_level();
    tokenizer["truncation"] = json!({"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0});
    tokenizer["padding"] = json!({"strategy": {"Fixed": 99}, "direction": "Left", "pad_to_multiple_of": null,
                                  "pad_id": END, "pad_type_id": 0, "pad_token": "<end>"});
    let expected = encode(&byte_level(), "<bos><turn>user\nhi<end>\n<turn>assistant\n");
    assert_eq!(chat(&tokenizer, TEMPLATE).prompt(&user("hi"), &[]).unwrap(), expected);
}

#[test]
fn the_vocabulary_size_covers_gaps() {
    let mut tokenizer = byte_level();
    tokenizer["model"]["vocab"]["far"] = json!(999);
    assert_eq!(chat(&tokenizer, TEMPLATE).vocab_size(), 1000);
}

#[test]
fn templates_have_the_dialect_of_transformers() {
    assert_eq!(rendered("  {% if tools is none %}\r\nx\r\n  {% endif %}\ny\n"), "x\ny");
    assert_eq!(rendered("a {%- generation %}generation{% endgeneration -%} b"), "agenerationb");
    assert_eq!(rendered("{{ tools is iterable }} {{ messages is iterable }} {{ none }}"), "False True None");
    assert_eq!(rendered("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}"), "1");
    assert_eq!(rendered("{{ strftime_now('%d %b %Y') }}"), "26 Jul 2024");
    let exported = troupe_chat::standalone_template("{{ strftime_now('%A %-d %B %Y, %F') }}", &Default::default());
    assert_eq!(rendered(&exported), "Friday 26 July 2024, 2024-07-26");
}

#[test]
fn tojson_writes_what_python_does() {
    assert_eq!(rendered("{{ [0.00001, 0.0001, 2.0, 1.5e16] | tojson }}"), "[1e-05, 0.0001, 2.0, 1.5e+16]");
    assert_eq!(rendered("{{ messages | tojson }}"), r#"[{"role": "user", "content": "a<é"}]"#);
    assert_eq!(
        rendered("{{ {'b': '😀', 'a': none} | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}"),
        r#"{"a":null,"b":"\ud83d\ude00"}"#
    );
    assert_eq!(
        rendered("{{ {'b': [1, true], 'a': []} | tojson(indent=1) }}"),
        "{\n \"b\": [\n  1,\n  true\n ],\n \"a\": []\n}"
    );
}

#[test]
fn errors_name_their_cause() {
    let tokenizer = byte_level();
    let refusing = chat(&tokenizer, "\n{{ raise_exception('roles must alternate') }}");
    assert_eq!(refusing.prompt(&user(""), &[]).unwrap_err().to_string(), "chat template: line 2: roles must alternate");
    assert!(refusing.prompt(&[], &[]).unwrap_err().to_string().contains("at least one message"));
    let forgetful = chat(&tokenizer, "{{ messages[-1].content }}");
    assert!(
        forgetful.next_turn(&user("a"), &[], &[END], &user("b")).unwrap_err().to_string().contains("only one turn")
    );

    let error = |json: &str, format| Chat::new(json.as_bytes(), format).err().unwrap().to_string();
    assert!(error("{", format(TEMPLATE)).starts_with("tokenizer.json: "));
    assert!(error(&tokenizer.to_string(), format("{% if %}")).starts_with("chat template: line 1: "));
    assert!(
        error(&tokenizer.to_string(), Format { stop_ids: vec![9999], ..format(TEMPLATE) }).contains("no end token")
    );
}

#[test]
fn threads_can_share_a_chat() {
    let chat = std::sync::Arc::new(chat(&byte_level(), TEMPLATE));
    let expected = chat.prompt(&user("hi"), &[]).unwrap();
    assert_eq!(std::thread::spawn(move || chat.prompt(&user("hi"), &[]).unwrap()).join().unwrap(), expected);
}
