//! The user's own programs.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};
use troupe_environment::rollout::{held_out, play_baseline};
use troupe_proto::{Baseline, Split, Task};

use super::{bril, env_with};

/// Prints the factorial of `n + 1`, as bril2json would write it.
fn factorial(n: i64) -> Json {
    json!({ "functions": [
        { "name": "fact", "type": "int", "args": [{ "name": "n", "type": "int" }], "instrs": [
            { "op": "const", "dest": "one", "type": "int", "value": 1 },
            { "op": "le", "dest": "small", "type": "bool", "args": ["n", "one"] },
            { "op": "br", "args": ["small"], "labels": ["base", "step"] },
            { "label": "base" },
            { "op": "ret", "args": ["one"] },
            { "label": "step" },
            { "op": "sub", "dest": "m", "type": "int", "args": ["n", "one"] },
            { "op": "call", "dest": "r", "type": "int", "funcs": ["fact"], "args": ["m"] },
            { "op": "mul", "dest": "r", "type": "int", "args": ["r", "n"] },
            { "op": "ret", "args": ["r"] },
        ] },
        { "name": "main", "instrs": [
            { "op": "const", "dest": "n", "type": "int", "value": n, "pos": { "row": 1, "col": 1 } },
            { "op": "const", "dest": "one", "type": "int", "value": 1 },
            { "op": "add", "dest": "n", "type": "int", "args": ["n", "one"] },
            { "op": "call", "dest": "r", "type": "int", "funcs": ["fact"], "args": ["n"] },
            { "op": "print", "args": ["r"] },
        ] },
    ] })
}

fn fingerprint(files: &[(&str, &[u8])]) -> Result<String, String> {
    env_with("programs = 'p'", files).map(|env| env.describe().fingerprint)
}

#[tokio::test]
async fn programs_are_split_without_copies_and_can_be_solved() {
    let mut programs: Vec<_> = [1, 2, 3, 4, 4, 4].map(factorial).into();
    programs.push(bril("print x"));
    programs.push(json!([
        { "op": "const", "dest": "a", "args": ["1"], "type": "int" },
        { "op": "add", "dest": "b", "args": ["a", "a"], "type": "int" },
        { "op": "ret", "args": ["b"] },
    ]));
    let env = env_with("programs = 'p'", &[("p", json!(programs).to_string().as_bytes())]).unwrap();
    let [scenario] = &env.describe().scenarios[..] else { panic!("one scenario") };
    assert_eq!((scenario.train_tasks, scenario.eval_tasks), (4, 1));
    let train = (0..4).map(|seed| Task { split: Split::Train.into(), ..held_out("programs", seed) });
    let mut listings = BTreeSet::new();
    for task in train.chain([held_out("programs", 0)]) {
        let rollout = play_baseline(&*env, &task, Baseline::Heuristic).await.unwrap();
        assert_eq!(rollout.metrics["solved"], 1.0);
        assert!(listings.insert(rollout.opening.messages[1].content.clone()));
    }
}

#[test]
fn how_programs_are_saved_makes_no_difference() {
    let [a, b] = [1, 2].map(|n| format!("{:#}", factorial(n)));
    let list = format!("[{a},{b}]");
    let expected = fingerprint(&[("p", list.as_bytes())]).unwrap();
    let windows = format!("\u{feff}{b}\n{a}\n").replace('\n', "\r\n");
    let little: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big: Vec<_> = format!("\u{feff}{list}").encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [windows.as_bytes(), &little, &big] {
        assert_eq!(fingerprint(&[("p", bytes)]).unwrap(), expected);
    }
    let folder = [("p/z.JSON", a.as_bytes()), ("p/more/b.json", b.as_bytes()), ("p/._z.json", b"?"), ("p/notes", b"?")];
    assert_eq!(fingerprint(&folder).unwrap(), expected);
    assert_ne!(fingerprint(&[("p", format!("{a}{}", factorial(3)).as_bytes())]).unwrap(), expected);
}

#[test]
fn a_broken_file_is_named_with_its_cause() {
    let mut bad_inputs = bril("print x");
    bad_inputs["inputs"] = json!([[1, true]]);
    let programs = [
        (bril("print x; a = fadd x y"), "@main: instruction 2: unsupported operation `fadd`"),
        (json!([{ "op": "const", "dest": "a", "type": "float", "value": 0.5 }]), "unsupported type \"float\""),
        (json!([{ "op": "const", "dest": "a", "type": "bool", "value": 1 }]), "not of the declared type"),
        (json!([{ "op": "call", "funcs": ["f"] }]), "the function `f` is never defined"),
        (json!([{ "op": "call", "funcs": ["main"] }]), "does not finish"),
        (json!([{ "op": "call", "funcs": ["main"], "args": [1] }]), "`call` needs 0 in `args`, not 1"),
        (json!([factorial(1), { "functions": [] }]), "program 2: the function `main` is never defined"),
        (json!({ "function": [] }), "expected an object with `functions`"),
        (bril("a = add x"), "`add` needs 2 in `args`, not 1"),
        (bril("add x y"), "`add` needs a `dest`"),
        (bril("print z"), "the variable `z` is never defined"),
        (bril("jmp .l"), "the label `l` is never defined"),
        (bril(".l:; .l:"), "the label `l` is defined twice"),
        (bril("print a; a = 1"), "reads `a` before it is set"),
        (bril("a = add x true"), "cannot `add` 0 and true"),
        (bril(".l:; jmp .l"), "does not finish"),
        (bril(&["nop"; 1001].join("; ")), "it has 1001 instructions"),
        (bad_inputs, "`inputs` must be lists of arguments for @main, such as [[1, 1]]"),
    ];
    let texts = [("", "no program"), ("{\n\"functions\": [,", "line 2"), ("@main {\n}", "bril2json")];
    let texts = texts.map(|(text, cause)| (text.to_owned(), cause));
    for (text, cause) in programs.map(|(json, cause)| (json.to_string(), cause)).into_iter().chain(texts) {
        let error = fingerprint(&[("p/bad.json", text.as_bytes())]).unwrap_err();
        assert!(error.contains("bad.json: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn too_few_programs_are_refused() {
    for (name, json, cause) in [
        ("p/a.bril", factorial(1), "holds no .json"),
        ("p/a.json", factorial(1), "one program cannot be split"),
        ("p/a.json", bril("print x"), "no program whose cost a pass can lower"),
    ] {
        let error = fingerprint(&[(name, json.to_string().as_bytes())]).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
