//! Rows as other trainers keep them. `tests/reference/make_datasets.py` wrote the files.

use serde_json::{Value, json};

use super::*;

/// A dataset of one of those files.
fn saved(name: &str, options: &str) -> Result<Env, String> {
    let options = format!("train = '{}'\neval_fraction = 0\n{options}", fixture(name).display());
    open(&folder(&options, &[]), &["eval.every=0"])
}

async fn pays(env: &Env, reply: &str) -> bool {
    score(env, reply, false).await.unwrap() == 1.0
}

#[tokio::test]
async fn every_format_and_codec_gives_the_same_tasks() {
    let parquets = ["", "-none", "-gzip", "-zstd", "-lz4", "-brotli"].map(|codec| format!("verl{codec}.parquet"));
    for (field, takes_all) in [
        ("answer", true),
        ("extra_info.accepted", true),
        ("reward_model.ground_truth", false),
        ("Extra Info.accepted.0", false),
    ] {
        let options = format!("answer_field = '{field}'");
        let plain = saved("verl.jsonl", &options).unwrap();
        assert_eq!([pays(&plain, "Grey").await, pays(&plain, "gray").await], [true, takes_all], "{field}");
        for name in parquets.iter().map(String::as_str).chain(["verl-pandas.csv", "verl-numpy.csv"]) {
            assert_eq!(saved(name, &options).unwrap().describe(), plain.describe(), "{field} of {name}");
        }
    }
}

#[tokio::test]
async fn earlier_calls_and_their_tools_reach_the_prompt_without_parquets_padding() {
    for name in ["calls.jsonl", "calls.parquet", "calls-json.parquet", "calls-pandas.csv"] {
        let prompt = opening(&saved(name, "").unwrap(), Split::Train, 1).await;
        let fields: Vec<Value> = prompt.iter().map(|message| message.fields.parse().unwrap()).collect();
        let parameters = json!({"properties": {"zone": {"type": "integer"}}});
        let clock = json!({"name": "clock", "description": "Tells the time.", "parameters": parameters});
        let call = json!({"type": "function", "function": {"name": "clock", "arguments": {"zone": 2}}, "id": "a"});
        let tools = json!({"tools": [{"type": "function", "function": clock}]});
        assert_eq!(fields, [tools, json!({"tool_calls": [call]}), json!({"tool_call_id": "a"})], "{name}");
    }
}

#[tokio::test]
async fn calls_may_be_spelt_as_openai_does_and_tell_prompts_apart() {
    let row = |call: Value| {
        let said = [json!({"role": "assistant", "tool_calls": [call]}), json!({"role": "tool", "content": "1"})];
        json!({"prompt": [{"role": "user", "content": "a"}, said[0], said[1]], "answer": 1}).to_string()
    };
    let print = |call| load("a.jsonl", &row(call), "").map(|env| env.describe().fingerprint);
    let wrapped = |arguments| json!({"type": "function", "function": {"name": "f", "arguments": arguments}});
    let plain = print(wrapped(json!({"x": null}))).unwrap();
    assert_eq!(print(wrapped(json!("{\"x\": null}"))).unwrap(), plain);
    assert_eq!(print(json!({"name": "f", "arguments": {"x": null}})).unwrap(), plain);
    assert_ne!(print(wrapped(json!({}))).unwrap(), plain);
    assert!(print(wrapped(json!("{\"x\""))).unwrap_err().contains("an object of `arguments`"));

    let rows = row(wrapped(json!({"x": 1}))) + &row(wrapped(json!({"x": 2})));
    let [train, eval] = splits(&open(&folder("train = 'a.jsonl'", &[("a.jsonl", &rows)]), &[]).unwrap()).await;
    assert_eq!((train.len(), eval.len()), (1, 1));
}

#[tokio::test]
async fn parquets_types_are_read_as_they_were_meant() {
    for (field, reply) in [
        ("float", "0.1"),
        ("whole", "18"),
        ("long", "4611686018427387905"),
        ("decimal", "-0.05"),
        ("boolean", "True"),
        ("date", "2020-05-01"),
        ("bytes", "raw"),
        ("map.key", "value"),
    ] {
        assert!(pays(&saved("types.parquet", &format!("answer_field = '{field}'")).unwrap(), reply).await, "{field}");
    }
    for (name, field, words) in [
        ("types.parquet", "nothing", "types.parquet: row 1: the answer (field `nothing`) is null"),
        ("verl.parquet", "answers", "verl.parquet: no field `answers`; the fields are `data_source`, `prompt`"),
        ("verl.parquet", "reward_model", "is an object; name one of its fields"),
        ("verl.parquet", "reward_model.truth", "no field `reward_model.truth` in `reward_model`: it has no field"),
        ("verl-numpy.csv", "answer.1", "csv:6: no field `answer.1` in `answer`: `1` is no place in a list of 1"),
        ("empty.parquet", "answer", "no rows"),
    ] {
        let error = saved(name, &format!("answer_field = '{field}'")).err().unwrap();
        assert!(error.contains(words), "wanted {words}, got {error}");
    }
}

#[test]
fn damaged_parquet_gives_rows_or_an_error() {
    let (whole, folder) = (fs::read(fixture("verl-none.parquet")).unwrap(), folder("train = 'a.parquet'", &[]));
    let attempt =
        |bytes: &[u8]| fs::write(folder.path().join("a.parquet"), bytes).map(|()| open(&folder, &[])).unwrap();
    for bytes in [&whole[..whole.len() / 2], b"", b"version https://git-lfs.github.com/spec/v1\n"] {
        assert!(attempt(bytes).err().unwrap().contains("a.parquet: this cannot be read as Parquet"));
    }
    for at in (0..whole.len()).step_by(7) {
        let mut damaged = whole.clone();
        damaged[at] ^= 1 << (at % 8);
        assert!(attempt(&damaged).err().is_none_or(|error| error.contains("a.parquet")));
    }
}

#[tokio::test]
async fn a_name_with_a_dot_wins_over_a_path() {
    let env = load("a.jsonl", r#"{"prompt": "?", "a": {"b": "path"}, "a.b": "name"}"#, "answer_field = 'a.b'").unwrap();
    assert!(pays(&env, "name").await && !pays(&env, "path").await);
    let spelt =
        load("a.jsonl", r#"{"q": {"text": "?"}, "a": "{\"b\": 3}"}"#, "prompt_field = 'q.text'\nanswer_field = 'a.b'");
    assert!(pays(&spelt.unwrap(), "3").await);
}

#[tokio::test]
async fn what_only_looks_like_a_list_is_one_answer() {
    let [math, numeric] = ["match = 'math'", "match = 'numeric'"];
    for (cell, options, right, wrong, warns) in [
        ("['a', 'b']", "", "b", "['a', 'b']", false),
        (r#"[""a, b"", ""c""]"#, "", "a, b", "a", false),
        ("[np.str_('a'), np.str_('b')]", "", "b", "ab", false),
        ("['a', 'b']", "answer_lists = false", "['a', 'b']", "a", false),
        ("[1, 2]", "", "[1, 2]", "1", true),
        ("[1, 2]", "answer_lists = true", "2", "[1, 2]", false),
        ("[1.  2.5]", numeric, "2.50", "2", false),
        ("[1, 2]", math, r"\boxed{\left[1,2\right]}", r"\boxed{2}", true),
        (r"['\\frac{1}{2}', '3']", math, r"\boxed{0.5}", r"\boxed{2}", false),
        ("[urgent]", "", "[urgent]", "urgent", false),
        ("[['a'], ['b']]", "", "[['a'], ['b']]", "a", false),
    ] {
        let env = load("a.csv", &format!("prompt,answer\n?,\"{cell}\"\n"), options).unwrap();
        assert!(pays(&env, right).await && !pays(&env, wrong).await, "{cell} with {options}");
        assert_eq!(env.describe().warnings.iter().any(|it| it.contains("answer_lists")), warns, "{cell}");
    }
    let quoted = with_answer(r#""['a', 'b']""#, "");
    assert!(pays(&quoted, "['a', 'b']").await && quoted.describe().warnings[0].contains("answer_lists = true"));
    let mixed = load("a.csv", "prompt,answer\na,7\nb,['x']\n", "").unwrap();
    assert!(mixed.describe().warnings[0].contains("a.csv:3: the answer is taken as a list"));
}

#[tokio::test]
async fn mathematical_answers_are_compared_by_value_after_any_patterns() {
    let patterns = "match = 'math'\nanswer_pattern = '= (.*)'\nreply_pattern = '<a>(.*)</a>'";
    for (answer, options, right, wrong) in [
        ("2", "match = 'math'", r"No \boxed{3}, but \boxed{\frac{4}{2}}", r"\boxed{\frac{1}{2}}"),
        ("1e-5", "match = 'math'", "So it is 0.00001.", "So it is 5."),
        (r#""6 / 2 is 3.\n#### 3""#, "match = 'math'", "She has 3 left.", "She has .3 left."),
        (r#"["x = 1/2", "x = 4"]"#, patterns, r"<a>\sqrt{16}</a> or 7", r"\boxed{4}"),
    ] {
        let env = with_answer(answer, options);
        assert!(pays(&env, right).await && !pays(&env, wrong).await, "{answer}");
    }
    let begun = |start: &str| {
        let prompt = json!([{"role": "user", "content": "?"}, {"role": "assistant", "content": start}]);
        load("a.jsonl", &json!({"prompt": prompt, "answer": 0.5}).to_string(), "match = 'math'").unwrap()
    };
    assert!(pays(&begun(r"It is $\boxed{"), r"\frac{1}{2}}$, as 1 + 1 is 2.").await);
    assert!(!pays(&begun(r"Is it \boxed{0.5}? "), "No.").await);
    let unearned = load("a.jsonl", r#"{"prompt": "?", "answer": "\\boxed{}"}"#, "match = 'math'").err().unwrap();
    assert!(unearned.contains("a.jsonl:1: the answer (field `answer`) cannot be earned"), "{unearned}");
}

#[tokio::test]
async fn a_template_makes_a_prompt_of_several_fields() {
    let row =
        r#"{"q": "1 + 1 {x}", "m": {"n": 2.50}, "c": ["é", 3], "z": null, "system": "Be very brief.", "answer": 2}"#;
    let template = r#"prompt_template = [
        { role = "system", content = "{system}" },
        { role = "user", content = '{q} {m.n} {c} {c.0}{z} {{q}} \boxed{} {"a": {q}}}' },
        { role = "assistant", content = "It is" },
    ]"#;
    let env = load("a.jsonl", row, template).unwrap();
    let user = r#"1 + 1 {x} 2.50 ["é",3] é {q} \boxed{} {"a": 1 + 1 {x}}"#;
    let expected = [("system", "Be very brief."), ("user", user), ("assistant", "It is")];
    assert_eq!(opening(&env, Split::Train, 0).await, expected.map(|(role, content)| Message::new(role, content)));

    let table = "topic,question,answer\nMaps,Where?,Paris\n";
    let env = load("a.csv", table, "prompt_template = '{topic}: {Question}'").unwrap();
    assert_eq!(opening(&env, Split::Train, 0).await, [Message::new("user", "Maps: Where?")]);
    for (template, words) in [
        (r"'{question} \boxed{answer}'", "would give the answer away"),
        ("'Where?'", "names no field"),
        ("'{questoin}'", "the nearest is `question`"),
        ("'{question}'\nprompt_field = 'topic'", "set only one"),
        ("[{ role = 'human', content = '{question}' }]", "role `human`"),
        ("3", "text, or a list of tables"),
    ] {
        let error = load("a.csv", table, &format!("prompt_template = {template}")).err().unwrap();
        assert!(error.contains(words), "wanted {words}, got {error}");
    }
}

#[test]
fn text_parts_are_joined() {
    let print = |content: Value| {
        let row = json!({"prompt": [{"role": "user", "content": content}], "answer": 1});
        load("a.jsonl", &row.to_string(), "").map(|env| env.describe().fingerprint)
    };
    let parts = json!([{"type": "text", "text": "a ", "image": null}, {"type": "text", "text": "b"}]);
    assert_eq!(print(parts), print(json!("a b")));
    assert!(print(json!([{"type": "image", "url": "cat.png"}])).unwrap_err().contains("of the type \"image\""));
}

#[tokio::test]
async fn a_printed_tuple_or_set_of_texts_lists_answers_and_a_point_or_a_dict_does_not() {
    for (cell, reply) in
        [("('a', 'b')", "b"), ("('a',)", "a"), ("{'a', 'b'}", "a"), ("(1, 2)", "(1, 2)"), ("{'a': 'b'}", "{'a': 'b'}")]
    {
        assert!(pays(&load("a.csv", &format!("prompt,answer\n?,\"{cell}\"\n"), "").unwrap(), reply).await, "{cell}");
    }
}
