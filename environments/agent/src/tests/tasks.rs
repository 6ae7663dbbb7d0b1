use std::collections::BTreeSet;

use serde_json::{Value, json};
use troupe_proto::{Split, Task};

use super::{Folder, task};

const ECHO: &str = "ask(json.dumps(row))";

async fn rows(folder: &Folder, sets: &[&str], split: Split) -> Vec<Value> {
    let (env, mut rows) = (folder.build(sets).unwrap(), Vec::new());
    let scenario = env.describe().scenarios.remove(0);
    for seed in 0..if split == Split::Eval { scenario.eval_tasks } else { scenario.train_tasks } {
        let opening = env.start(&Task { split: split.into(), ..task(seed) }).await.unwrap().1;
        rows.push(serde_json::from_str(&opening.messages[0].content).unwrap());
    }
    rows
}

#[tokio::test]
async fn a_row_arrives_whole_from_any_kind_of_file() {
    let folder = Folder::new(ECHO);
    let two = json!([{"q": "a, b", "system": "x y z"}, {"q": "c; d", "system": ""}]);
    for (name, text, expected) in [
        ("a.json", &*format!("{:#}", json!({"data": two})), &two),
        ("a.csv", "\u{feff}Tasks,\r\n\r\nq,system\r\n\"a, b\",x y z\r\nq,system\r\nc; d,\r\n", &two),
        ("b.csv", "My tasks\nq;system\na, b;x y z\n\"c; d\";\n", &two),
        ("c.csv", "q\na; b\nc\n", &json!([{"q": "a; b"}, {"q": "c"}])),
        ("a.jsonl", r#"{"messages": [{"role": "user"}]}"#, &json!([{"messages": [{"role": "user"}]}])),
    ] {
        folder.write(name, text);
        let sets = [&*format!("env.options.train=@/{name}"), "env.options.eval_fraction=0", "eval.every=0"];
        assert_eq!(json!(rows(&folder, &sets, Split::Train).await), *expected, "{name}");
    }
    let parquet =
        concat!("env.options.train=", env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/datasets/verl.parquet");
    let row = rows(&folder, &[parquet], Split::Eval).await.remove(0);
    assert!(row["prompt"][0]["role"].is_string() && !row["reward_model"]["ground_truth"].is_null(), "{row}");
}

#[tokio::test]
async fn a_held_out_row_is_never_trained_on_however_its_copies_are_written() {
    let folder = Folder::new(ECHO);
    let copies = |n| format!("{{\"a\": {n}, \"b\": \"é\"}}\n{{\"b\":\"e\u{301}\",\"a\":{n}}}\n");
    folder.write("rows.jsonl", &String::from_iter((0..5).map(copies)));
    let numbers =
        async |split| BTreeSet::from_iter(rows(&folder, &[], split).await.iter().map(|row| row["a"].as_u64()));
    let (train, eval) = (numbers(Split::Train).await, numbers(Split::Eval).await);
    assert!(train.len() == 4 && eval.len() == 1 && train.is_disjoint(&eval));
}

#[test]
fn the_fingerprint_follows_the_script_and_the_rows_but_not_the_interpreter_or_the_folder() {
    let (folder, moved) = (Folder::new("print(1)"), Folder::new("print(1)"));
    let of = |folder: &Folder, sets: &[&str]| folder.build(sets).unwrap().describe().fingerprint;
    let (first, pinned) = (of(&folder, &[]), of(&folder, &["env.options.version=v1"]));
    assert_eq!(first, of(&moved, &["env.options.command=['/bin/true', 'agent.py']"]));
    assert_ne!(first, of(&moved, &["env.options.command=['python3', 'agent.py', '--hard']"]));
    assert_ne!(first, of(&moved, &["env.options.crash_reward=0"]));
    folder.write("agent.py", "print(2)");
    assert!(first != of(&folder, &[]) && pinned == of(&folder, &["env.options.version=v1"]));
    moved.write("rows.jsonl", "{\"a\": 1}\n{\"a\": 2}");
    assert_ne!(first, of(&moved, &[]));
}

#[test]
fn a_wrong_setting_or_file_is_named() {
    let folder = Folder::new("");
    folder.write("twice.csv", "a,a\n1,2\n");
    folder.write("one.jsonl", "{}\n{}\n");
    for (set, words) in [
        ("env.options.command=python agent.py", "list the program and each argument"),
        ("env.options.rewards=[]", "nothing gives a reward"),
        ("env.reward_weights.right=2", "`right` has a weight"),
        ("env.options.folder=absent", "there is no folder"),
        ("env.options.train=@/twice.csv", "twice.csv:1: 2 fields are called `a`"),
        ("env.options.train=@/one.jsonl", "only one distinct row"),
        ("env.options.eval=@/rows.jsonl", "every training row"),
        ("env.system_prompt=Hello", "an agent decides for itself"),
        ("sampling.history=none", "an agent decides for itself"),
    ] {
        let error = folder.build(&[set]).err().unwrap().0;
        assert!(error.contains(words), "{error}");
    }
}

#[tokio::test]
async fn rows_that_open_alike_are_told_apart_unless_they_are_numbered() {
    let folder = Folder::new("ask('Hello.')");
    for (field, distinct) in [("secret", 4), ("Task_ID", 1)] {
        folder.write("rows.jsonl", &String::from_iter((0..5).map(|n| format!("{{\"{field}\": {n}}}\n"))));
        let (env, mut keys) = (folder.build(&[]).unwrap(), BTreeSet::new());
        for seed in 0..4 {
            keys.insert(env.start(&task(seed)).await.unwrap().1.task_key);
        }
        assert_eq!(keys.len(), distinct);
    }
}
