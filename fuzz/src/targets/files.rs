//! The files that environments read: a dataset's rows, numbers and patterns, the tuner's rows, and Bril programs.

use anyhow::Result;
use serde_json::json;
use troupe_environment::{EnvError, Environment, rollout};
use troupe_proto::{Baseline, Reply, Split, Task};
use troupe_rows::layout::{Part, files_of};

use super::{
    replies::{assert_scored, block_on},
    settings::environment,
};
use crate::input::{joined, parts, texts};

/// The first `most` training tasks.
fn tasks(env: &dyn Environment, most: usize) -> Vec<Task> {
    let of_scenario = |scenario: troupe_proto::Scenario| {
        let task = move |seed| Task { scenario: scenario.name.clone(), split: Split::Train.into(), seed };
        (0..scenario.train_tasks).map(task)
    };
    env.describe().scenarios.into_iter().flat_map(of_scenario).take(most).collect()
}

/// Plays a few tasks, none of which may fail: all that a file can get wrong is refused before the run starts.
fn assert_playable(env: &dyn Environment, policy: Baseline) {
    let tasks = tasks(env, 3);
    assert!(!tasks.is_empty());
    for task in tasks {
        let rollout = block_on(rollout::play_baseline(env, &task, policy)).expect("an accepted file can be played");
        assert!(rollout.opening.messages.iter().any(|message| !message.content.trim().is_empty()));
        assert_scored(env, &rollout);
    }
}

fn utf_16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

pub fn row_seeds() -> Vec<Vec<u8>> {
    let messages = r#"[{"role": "system", "content": "Add."}, {"role": "user", "content": "1 + 1"}]"#;
    [
        (
            "json",
            format!("{{\"prompt\": \"é?\", \"answer\": 18.0}}\n{{\"Prompt\": {messages}, \"answer\": true}}\n").into(),
        ),
        ("json", br#"{"data": [{"prompt": "a", "answer": "b"}], "version": 1}"#.into()),
        ("numeric", br#"[{"prompt": "a", "answer": "$1,000.50"}, {"prompt": "b", "answer": 1e3}]"#.into()),
        ("csv", format!("Title\r\nid,prompt,answer\r\n1,\"{}\",2\r\n", messages.replace('"', "\"\"")).into()),
        ("numeric", "sep=;\nprompt;answer\n\"café\nau lait\";2.5\n".into()),
        ("csv", "prompt,answer,notes\na,1,b\nnotes,answer,prompt\n,\"1,000\",c\n".into()),
        ("csv", "prompt,answer\n\"[{'role': 'user', 'content': 'a'}]\",['b' 'c']\n".into()),
        ("json", include_bytes!("../../../tests/fixtures/datasets/calls.jsonl").into()),
        ("", utf_16("prompt\tanswer\n\"Hi\" there\t😀\n")),
    ]
    .map(|(kind, file): (&str, Vec<u8>)| joined([kind.as_bytes(), &file]))
    .into()
}

/// The input is a kind of dataset and its file. Accepted rows can be played, and are the same if Windows saves them.
pub fn rows(input: &[u8]) -> Result<()> {
    let [kind, file] = parts(input);
    let (name, matching) = match kind {
        b"json" => ("rows.json", "text"),
        b"csv" => ("rows.csv", "text"),
        b"numeric" => ("rows", "numeric"),
        _ => ("rows", "text"),
    };
    let options = format!("train = '{name}'\neval_fraction = 0\nmatch = '{matching}'");
    let env = environment("dataset", &options, &[(name, file)])?;
    assert_playable(&*env, Baseline::Random);
    if let Some(text) = str::from_utf8(file).ok().filter(|text| !text.contains(['\0', '\r'])) {
        let saved = utf_16(&text.replace('\n', "\r\n"));
        let again = environment("dataset", &options, &[(name, &saved)]).expect("UTF-16 is read too");
        assert_eq!(again.describe(), env.describe());
    }
    Ok(())
}

pub fn literal_seeds() -> Vec<Vec<u8>> {
    [r#"['a', "b\x27\n"]"#, "[1. 2.e-3\n nan]", "{'a': array([True], dtype=object), 'b': np.str_('é')}"]
        .map(Into::into)
        .into()
}

/// The input is a cell as pandas may write it. What is read of it is JSON, which is then read as itself.
pub fn literal(input: &[u8]) -> Result<()> {
    let spelt = troupe_rows::literal::to_json(str::from_utf8(input)?).ok_or_else(|| anyhow::anyhow!("it is text"))?;
    serde_json::from_str::<&serde_json::value::RawValue>(&spelt).expect("it is JSON");
    assert_eq!(troupe_rows::literal::to_json(&spelt), Some(spelt));
    Ok(())
}

pub fn layout_seeds() -> Vec<Vec<u8>> {
    let card =
        "---\nconfigs:\n- config_name: a\n  data_dir: x\n  data_files:\n  - {split: train, path: ['**/*.csv']}\n---";
    [[card, "x/a.csv\nx/y/b.csv"], ["", "data/train-00000-of-00001.parquet"], ["# A", "dev.jsonl\nmy_train.jsonl"]]
        .map(|parts| joined(parts.map(str::as_bytes)))
        .into()
}

/// The input is a dataset's README and its files, one a line. A split is some of those, each once, in any listing.
pub fn layout(input: &[u8]) -> Result<()> {
    let [card, listing] = parts(input).map(str::from_utf8);
    let (cards, mut files) = ([("README.md", card?.into())], Vec::from_iter(listing?.lines()));
    let split = files_of(&files, &cards, Part::default()).map_err(anyhow::Error::msg)?;
    assert!(!split.is_empty() && split.iter().all(|file| files.contains(file)));
    assert_eq!(std::collections::BTreeSet::from_iter(&split).len(), split.len());
    files.reverse();
    assert_eq!(files_of(&files, &cards, Part::default()), Ok(split));
    Ok(())
}

/// What each of `replies` earns, in a dataset whose one row has `answer`.
fn earned<const N: usize>(options: &str, answer: &str, replies: [&str; N]) -> Result<[Result<f64, EnvError>; N]> {
    let row = json!({ "prompt": "?", "answer": answer }).to_string();
    let options = format!("train = 'rows.json'\neval_fraction = 0\n{options}");
    let env = environment("dataset", &options, &[("rows.json", row.as_bytes())])?;
    let task = &tasks(&*env, 1)[0];
    Ok(replies.map(|reply| block_on(rollout::play(&*env, task, |_, _| Some(Reply::text(reply)))).map(|it| it.total())))
}

pub fn number_seeds() -> Vec<Vec<u8>> {
    [["-$1,000.50", "\u{2212}1000.5."], ["1e3", "1000"], ["1,00,000 ₹", "+.1E6"], ["0.25", "25"]].map(joined).into()
}

/// The input is an answer and a reply. A number equals itself, and never one that Rust reads as another.
pub fn number(input: &[u8]) -> Result<()> {
    let [answer, reply] = texts(input);
    let [itself, other] = earned("match = 'numeric'", &answer, [&answer, &reply])?;
    assert_eq!(itself, Ok(1.0));
    let is_correct = other.expect("any reply can be scored") == 1.0;
    if let (true, Ok(answer), Ok(reply)) = (is_correct, answer.parse::<f64>(), reply.parse::<f64>()) {
        assert_eq!(answer, reply);
    }
    Ok(())
}

pub fn pattern_seeds() -> Vec<Vec<u8>> {
    [
        [r"####\s*(-?[\d,]+)$", "So #### 42\n"],
        [r"(?i)(?P<tag>\<a\>)(.*?)</a>\Z", "<A>42</a>"],
        [r"(?<=is )([^]&~[]{1,3})(?!\d)|(x)\2", "It is 42."],
        [r"((\b){2}(?=\d)){3}\d+", "a 42"],
    ]
    .map(joined)
    .into()
}

/// The input is a `reply_pattern` and a reply. Only a reply that holds the answer earns anything.
pub fn pattern(input: &[u8]) -> Result<()> {
    let [pattern, reply] = texts(input);
    let [earned] = earned(&format!("reply_pattern = {}", toml::Value::from(pattern)), "42", [&reply])?;
    let earned = earned.expect("any reply can be scored");
    assert!(earned == 0.0 || (earned == 1.0 && reply.contains("42")));
    Ok(())
}

pub fn tuner_row_seeds() -> Vec<Vec<u8>> {
    let rows = "{\"id\": \"a\", \"model_id\": \"keyword\", \"difficulty\": \"easy\", \"scenario_hint\": \"Prune.\"}\n\
        {\"ID\": 2, \"Model ID\": \"mobile\", \"difficulty\": \"Hard\", \"notes\": null}\n";
    vec![rows.into(), utf_16(rows)]
}

/// Accepted rows can be played.
pub fn tuner_rows(input: &[u8]) -> Result<()> {
    assert_playable(&*environment("neural-tuner", "rows = 'rows'", &[("rows", input)])?, Baseline::Heuristic);
    Ok(())
}

pub fn bril_seeds() -> Vec<Vec<u8>> {
    let straight = json!([
        { "op": "const", "dest": "a", "type": "int", "value": 6 },
        { "op": "div", "dest": "b", "args": ["a", 2] },
        { "op": "mul", "dest": "c", "args": ["b", 1] },
        { "op": "add", "dest": "d", "args": ["c", 0] },
        { "op": "print", "args": ["d"] },
    ]);
    let looping = json!({ "inputs": [[3, true], [0, false]], "functions": [
        { "name": "main", "args": [{ "name": "n", "type": "int" }, { "name": "p", "type": "bool" }], "instrs": [
            { "op": "not", "dest": "q", "args": ["p"] },
            { "label": "top" },
            { "op": "gt", "dest": "more", "args": ["n", 0] },
            { "op": "and", "dest": "go", "args": ["more", true] },
            { "op": "br", "args": ["go"], "labels": ["body", "end"] },
            { "label": "body" },
            { "op": "call", "dest": "n", "funcs": ["less"], "args": ["n"] },
            { "op": "jmp", "labels": ["top"] },
            { "label": "end" },
            { "op": "print", "args": ["n", "q"] },
        ] },
        { "name": "less", "args": [{ "name": "x", "type": "int" }], "instrs": [
            { "op": "id", "dest": "y", "args": ["x"] },
            { "op": "sub", "dest": "z", "args": ["y", 1] },
            { "op": "nop" },
            { "op": "ret", "args": ["z"] },
        ] },
    ] });
    [straight, looping].map(|program| program.to_string().into()).into()
}

/// An accepted program can be played, which fails if any pass changes what it does.
pub fn bril(input: &[u8]) -> Result<()> {
    let env = environment("compiler-opt", "programs = 'p'\neval_fraction = 0", &[("p", input)])?;
    [Baseline::Heuristic, Baseline::Random].into_iter().for_each(|policy| assert_playable(&*env, policy));
    Ok(())
}
