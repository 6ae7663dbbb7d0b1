//! Reading the chat format from the files that Transformers saves.
#![cfg(test)]

mod common;

use std::fs;

use common::{END, EOS, TEMPLATE, byte_level, encode};
use serde_json::{Value, json};
use troupe_chat::{Chat, ChatError, Message, Tool, checkpoint_template};

/// Loads a folder with a tokenizer and `files`. A string is written as it is, and null removes the file.
fn load(files: Value) -> Result<Chat, ChatError> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), byte_level().to_string()).unwrap();
    for (name, contents) in files.as_object().unwrap() {
        let path = folder.path().join(name);
        match contents {
            Value::Null => fs::remove_file(path).unwrap(),
            Value::String(text) => fs::write(path, text).unwrap(),
            json => fs::write(path, json.to_string()).unwrap(),
        }
    }
    Chat::from_folders((folder.path(), folder.path()), None, Default::default())
}

#[test]
fn the_template_is_found_wherever_transformers_puts_it() {
    let named = json!([{"name": "rag", "template": "x"}, {"name": "default", "template": TEMPLATE}]);
    for files in [
        json!({"tokenizer_config.json": {"chat_template": TEMPLATE}}),
        json!({"tokenizer_config.json": {"chat_template": named}}),
        json!({"tokenizer_config.json": {"chat_template": "outdated"}, "chat_template.jinja": TEMPLATE}),
        json!({"chat_template.json": {"chat_template": TEMPLATE}}),
        json!({"chat_template.jinja": format!("\u{feff}{TEMPLATE}")}),
    ] {
        assert_eq!(load(files).unwrap().format().template, TEMPLATE);
    }
}

#[test]
fn files_from_windows_lose_their_mark_and_keep_their_line_ends() {
    let template = format!("{TEMPLATE}\r\n");
    let marked = |text: &str| format!("\u{feff}{text}");
    let files = json!({"chat_template.jinja": marked(&template), "tokenizer.json": marked(&byte_level().to_string())});
    assert_eq!(load(files).unwrap().format().template, template);
}

#[test]
fn a_prompt_with_tools_gets_the_template_for_those() {
    let for_tools = "\n{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls %}\
                     <tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}\n";
    let named = json!([{"name": "tool_use", "template": for_tools}, {"name": "default", "template": TEMPLATE}]);
    let chat = load(json!({"tokenizer_config.json": {"chat_template": named}})).unwrap();
    let prompt = |tools: &[Tool]| chat.decode(&chat.prompt(&[Message::new("user", "hi")], tools).unwrap()).unwrap();
    assert_eq!(prompt(&[]), "user\nhi\nassistant\n");
    assert!(prompt(&[Tool { name: "a".into(), description: "b".into(), parameters: json!({}) }]).starts_with("\n[{"));
    assert_eq!(troupe_chat::template_without_tools(&chat.format().template), TEMPLATE);
}

#[test]
fn tokens_that_only_the_other_files_list_are_added() {
    let size = load(json!({"chat_template.jinja": TEMPLATE})).unwrap().vocab_size() as u32;
    let (first, second) = (size.to_string(), (size + 1).to_string());
    let decoder = json!({second: {"content": "<cue>", "special": true}, first: {"content": "<work>"}});
    for mut files in [
        json!({"tokenizer_config.json": {"added_tokens_decoder": decoder}}),
        json!({"added_tokens.json": {"<work>": size}, "special_tokens_map.json": {"additional_special_tokens": ["<cue>"]}}),
    ] {
        files["chat_template.jinja"] = json!("{{ messages[0].content }}<cue>");
        files["config.json"] = json!({"eos_token_id": EOS});
        let chat = load(files).unwrap();
        assert_eq!(chat.prompt(&[Message::new("user", "<work>")], &[]).unwrap(), [size, size + 1]);
        assert!(chat.is_special(size + 1) && !chat.is_special(size));
    }
}

#[test]
fn a_prompt_that_has_been_templated_is_refused_unless_it_is_taken_raw() {
    let chat = load(json!({"chat_template.jinja": TEMPLATE})).unwrap();
    let check = |chat: &Chat, text: &str| chat.check_untemplated(&[Message::new("user", text)]).is_ok();
    let ours = "<turn>user\nhi<end>\n<turn>assistant\nSo";
    for text in [
        ours,
        "<|im_start|>user\nhi<|im_end|>",
        "<s>[INST] hi [/INST]",
        "hi<|im_end|>\n<|im_start|>assistant\n",
        "User: hi\nAssistant: Well.\n<think>",
    ] {
        assert!(!check(&chat, text), "{text}");
    }
    assert!(check(&chat, "What do <turn> and <end> mean?") && check(&chat, "<|> is an operator"));
    let raw = chat.with_raw_prompts(true);
    assert!(check(&raw, ours));
    assert_eq!(raw.prompt(&[Message::new("user", ours)], &[]).unwrap(), encode(&byte_level(), ours));
}

#[test]
fn a_long_text_is_measured_without_a_false_alarm() {
    let chat = load(json!({"chat_template.jinja": TEMPLATE})).unwrap();
    let text = "hello ".repeat(30_000);
    let tokens = encode(&byte_level(), &text).len();
    let exceeds = |limit| chat.surely_exceeds([&*text].into_iter(), limit);
    assert!(exceeds(100) && exceeds(tokens / 2) && !exceeds(tokens));
    assert!(chat.surely_exceeds(std::iter::repeat_n("hello", 100_000), 100));
}

#[test]
fn special_tokens_are_strings_or_objects_in_either_file() {
    let tokens = |config: Value| {
        let map = json!({"bos_token": {"content": "<bos>", "lstrip": false}, "eos_token": "<end>"});
        let files =
            json!({"chat_template.jinja": TEMPLATE, "tokenizer_config.json": config, "special_tokens_map.json": map});
        json!(load(files).unwrap().format().special_tokens)
    };
    let mut config = json!({"eos_token": {"content": "<eos>"}, "pad_token": null, "add_bos_token": true});
    assert_eq!(tokens(config.clone()), json!({"bos_token": "<bos>", "eos_token": "<end>"}));
    config["added_tokens_decoder"] = json!({});
    assert_eq!(tokens(config), json!({"bos_token": "<bos>", "eos_token": "<eos>"}));
}

#[test]
fn every_end_token_stops_a_reply() {
    let chat = load(json!({
        "chat_template.jinja": TEMPLATE,
        "generation_config.json": {"eos_token_id": [10, 11]},
        "config.json": {"eos_token_id": 12},
        "tokenizer_config.json": {"eos_token": "<eos>"},
    }));
    assert_eq!(chat.unwrap().format().stop_ids, [EOS, END, 10, 11, 12]);
}

#[test]
fn an_end_token_that_also_pads_stops_a_reply() {
    let chat = load(json!({
        "config.json": {"eos_token_id": EOS, "pad_token_id": EOS},
        "tokenizer_config.json": {"chat_template": TEMPLATE, "eos_token": "<eos>", "pad_token": "<eos>"},
    }));
    assert_eq!(chat.unwrap().format().stop_ids, [EOS, END]);
}

#[test]
fn a_special_token_that_follows_other_text_closes_no_turn() {
    let template = "{% for m in messages %}{{ m.content }} Next: <turn>{% endfor %}";
    let chat = load(json!({"chat_template.jinja": template, "config.json": {"eos_token_id": EOS}}));
    assert_eq!(chat.unwrap().format().stop_ids, [EOS]);
}

#[test]
fn the_format_and_the_tokenizer_rebuild_the_chat() {
    let loaded = load(json!({"tokenizer_config.json": {"chat_template": TEMPLATE, "bos_token": "<bos>"}})).unwrap();
    let rebuilt = Chat::new(byte_level().to_string().as_bytes(), loaded.format().clone()).unwrap();
    assert_eq!(rebuilt.format(), loaded.format());
    let expected = encode(&byte_level(), "<bos><turn>user\nhi<end>\n<turn>assistant\n");
    assert_eq!(rebuilt.prompt(&[Message::new("user", "hi")], &[]).unwrap(), expected);
}

#[test]
fn a_broken_checkpoint_names_the_file_and_the_cause() {
    for (files, expected) in [
        (json!({}), "has no chat template"),
        (json!({"tokenizer.json": null}), "tokenizer.json: no such file"),
        (json!({"tokenizer_config.json": "{\n,"}), "tokenizer_config.json: key must be a string at line 2"),
        (json!({"tokenizer_config.json": []}), "tokenizer_config.json: invalid type"),
        (json!({"tokenizer_config.json": {"chat_template": [{"name": "rag", "template": "x"}]}}), "named \"default\""),
        (json!({"chat_template.jinja": "x", "config.json": {"eos_token_id": "2"}}), "config.json: eos_token_id must"),
        (json!({"chat_template.jinja": "x", "config.json": {"eos_token_id": -1}}), "no end token"),
    ] {
        let error = load(files).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_template_from_another_folder_overrides_and_takes_arguments() {
    let (model, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    fs::write(model.path().join("tokenizer.json"), byte_level().to_string()).unwrap();
    fs::write(other.path().join("chat_template.jinja"), format!("{{{{ mood }}}}{TEMPLATE}")).unwrap();
    let load = |name: &str| {
        let arguments = [(name.into(), json!("calm"))].into_iter().collect();
        Chat::from_folders((model.path(), model.path()), Some(checkpoint_template(other.path()).unwrap()), arguments)
    };
    let expected = encode(&byte_level(), "calm<turn>user\nhi<end>\n<turn>assistant\n");
    assert_eq!(load("mood").unwrap().prompt(&[Message::new("user", "hi")], &[]).unwrap(), expected);
    assert!(load("tools").err().unwrap().to_string().contains("tools comes from the episode"));
}
