//! Prompts and appended turns against Transformers' ids, as `tests/reference/make_templates.py` records them.
//!
//! `TEMPLATES_FILE` names a record to use in place of the committed one.
#![cfg(test)]

use std::{env, fs};

use serde_json::{Value, from_value, json};
use troupe_chat::{Chat, Form, Message, Tool};

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}

fn ids(value: &Value) -> Vec<u32> {
    from_value(value.clone()).unwrap()
}

fn messages(list: &Value) -> Vec<Message> {
    let read = |message: &Value| {
        let mut fields = message.as_object().unwrap().clone();
        let [role, content] = ["role", "content"].map(|name| text(&fields.shift_remove(name).unwrap()));
        Message { role, content, fields }
    };
    items(list).map(read).collect()
}

fn load(template: &Value, arguments: &Value) -> Chat {
    let mut tokenizer: Value =
        serde_json::from_str(include_str!("../../../tests/fixtures/tiny-llama/tokenizer.json")).unwrap();
    tokenizer["added_tokens"] = template["added_tokens"].clone();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.path().join("tokenizer_config.json"), template["tokenizer_config"].to_string()).unwrap();
    Chat::from_folders((folder.path(), folder.path()), None, from_value(arguments.clone()).unwrap()).unwrap()
}

fn compare(chat: &Chat, episode: &Value, name: &str) {
    let tool = |tool: &Value| Tool {
        name: text(&tool["name"]),
        description: text(&tool["description"]),
        parameters: tool["parameters"].clone(),
    };
    let tools: Vec<_> = items(&episode["tools"]).map(tool).collect();
    let same = |ours: Vec<u32>, theirs: &Value| {
        assert_eq!(chat.decode(&ours).unwrap(), chat.decode(&ids(theirs)).unwrap(), "{name}");
        assert_eq!(ours, ids(theirs), "{name}");
    };
    let mut history = messages(&episode["messages"]);
    same(chat.prompt(&history, &tools).unwrap(), &episode["ids"]);
    for turn in items(&episode["turns"]) {
        let (reply, observation) = (ids(&turn["reply_ids"]), messages(&turn["observation"]));
        same(chat.next_turn(&history, &tools, &reply, &observation).unwrap(), &turn["ids"]);

        let calls = chat.tool_calls(chat.decode(&reply).unwrap().rsplit("</think>").next().unwrap(), &tools).unwrap();
        let calls: Vec<_> = calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments})).collect();
        assert_eq!(json!(calls), turn["calls"], "{name}");
        if !calls.is_empty() {
            let mut grammar = chat.grammar(Form::ToolCall(&tools)).unwrap();
            reply.iter().for_each(|&id| grammar.consume(id).expect(name));
        }
        history.push(Message::new("assistant", chat.decode(&reply).unwrap()));
        history.extend(observation);
    }
    same(chat.prompt(&history, &tools).unwrap(), &episode["whole_ids"]);
}

#[test]
fn a_template_with_no_tools_gets_earlier_calls_as_text() {
    let record: Value = serde_json::from_str(include_str!("templates.json")).unwrap();
    let chat = load(items(&record).find(|template| template["name"] == "strict").unwrap(), &json!({}));
    let prompt = messages(&json!([
        {"role": "user", "content": "Go", "tools": [{"name": "f", "description": "Does."}]},
        {"role": "assistant", "content": "So", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]},
        {"role": "tool", "content": "Done", "name": "f"},
    ]));
    let shown = chat.decode(&chat.prompt(&prompt, &[]).unwrap()).unwrap();
    let call = "Go\nSo\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call>\nDone\n";
    assert!(shown.starts_with("Tools:\nf: Does. {}\n") && shown.ends_with(call), "{shown}");
}

#[test]
fn every_turn_has_the_ids_that_transformers_gives() {
    let record = match env::var_os("TEMPLATES_FILE") {
        Some(path) => fs::read_to_string(path).unwrap(),
        None => include_str!("templates.json").into(),
    };
    let mut compared = 0;
    for template in items(&serde_json::from_str(&record).unwrap()) {
        for (index, episode) in items(&template["episodes"]).enumerate() {
            compare(&load(template, &episode["arguments"]), episode, &format!("{} {index}", template["name"]));
            compared += 1;
        }
    }
    assert!(compared >= 12, "only {compared} episodes");
}
