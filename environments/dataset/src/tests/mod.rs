//! The `dataset` environment, from a run file to a reward.

mod shapes;
mod sources;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use tempfile::TempDir;
use troupe_environment::{EnvError, Environment, with_system_prompt};
use troupe_proto::{Message, Reply, Split, Task};
use troupe_settings::RunFile;

use super::build;

type Env = Arc<dyn Environment>;

/// A folder with `files`, and a `run.toml` whose `[env.options]` are `options`, from line 4.
fn folder(options: &str, files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    let run = format!("[env]\nname = \"dataset\"\n[env.options]\n{options}\n");
    for (name, text) in files.iter().chain(&[("run.toml", run.as_str())]) {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/datasets").join(name)
}

fn open(folder: &TempDir, sets: &[&str]) -> Result<Env, String> {
    let sets: Vec<String> = sets.iter().map(|set| set.to_string()).collect();
    let run = RunFile::load(&folder.path().join("run.toml"), [], &sets).unwrap();
    build(&run).map(|env| with_system_prompt(&run, env)).map_err(|error| error.0)
}

/// A dataset that trains and evaluates on the one file.
fn load(name: &str, text: &str, options: &str) -> Result<Env, String> {
    open(&folder(&format!("train = '{name}'\neval = '{name}'\n{options}"), &[(name, text)]), &["eval.every=0"])
}

fn with_answer(json: &str, options: &str) -> Env {
    load("a.jsonl", &format!(r#"{{"prompt": "?", "answer": {json}}}"#), options).unwrap()
}

fn task(split: Split, seed: u64) -> Task {
    Task { scenario: "default".into(), split: split.into(), seed }
}

async fn score(env: &Env, text: &str, cut_off: bool) -> Result<f64, EnvError> {
    let (mut episode, _) = env.start(&task(Split::Train, 0)).await?;
    let last = episode.step(Reply { cut_off, ..Reply::written(text, false) }).await?;
    assert!(last.done && last.rewards.keys().eq(&env.describe().reward_names));
    Ok(last.rewards["correct"])
}

async fn opening(env: &Env, split: Split, seed: u64) -> Vec<Message> {
    env.start(&task(split, seed)).await.unwrap().1.messages
}

/// The prompts of the training split, then those of the held-out one.
async fn splits(env: &Env) -> [Vec<String>; 2] {
    let scenario = env.describe().scenarios.remove(0);
    let mut prompts = [vec![], vec![]];
    let sizes = [(Split::Train, scenario.train_tasks), (Split::Eval, scenario.eval_tasks)];
    for (prompts, (split, count)) in prompts.iter_mut().zip(sizes) {
        for seed in 0..count {
            prompts.push(opening(env, split, seed).await.remove(0).content);
        }
    }
    prompts
}

#[test]
fn a_pattern_that_misses_answers_is_named_unless_it_wants_text_around_them() {
    let warnings = |pattern: &str| {
        let options = format!("reply_pattern = '{pattern}'");
        load("a.csv", "prompt,answer\nOne?,yes\nTwo?,no\n", &options).unwrap().describe().warnings
    };
    for (pattern, words) in [
        ("yes|on", "a.csv:3: reply_pattern would reject the reply `no`, so that answer may never be earned (1 of 2"),
        ("(?i)cat|dog", "`yes`, so that answer may never be earned (2 of 2"),
        (r"(?i)\b(cat|dog)\b", "(2 of 2"),
    ] {
        let found = warnings(pattern);
        assert!(!found.is_empty() && found.iter().all(|it| it.contains(words) && !it.contains("numeric")), "{found:?}");
    }
    for pattern in ["", "yes|no", r"Answer: (\w+)", r"(?<=Answer: )\w+"] {
        assert_eq!(warnings(pattern), [""; 0], "{pattern}");
    }
}

#[tokio::test]
async fn replies_are_scored_by_the_rule() {
    let numeric = "match = 'numeric'";
    let last_number = "answer_pattern = '#### (-?[\\d,]+)'\nreply_pattern = '(-?\\d[\\d,]*)\\D*$'";
    let cases: &[(&str, &str, &[&str], &[&str])] = &[
        (r#"" Écu ""#, "", &["écu", "\nÉCU "], &["écu.", "ecu", ""]),
        (r#""pin""#, r"reply_pattern = '(?i)\b(pin|refund)\b'", &["It is PIN, not refund"], &["refund or pin", "spin"]),
        (r#""1+1=2\n#### 1,200""#, last_number, &["3 make 1,200 eggs."], &["1200", "1,200 or 3", "none"]),
        (r#""cafe\u0301""#, "", &["caf\u{e9}", "CAFE\u{301}"], &["cafe"]),
        (r#""caf\u00e9""#, r"reply_pattern = '\b(café|tea)\b'", &["A cafe\u{301}."], &["A cafe."]),
        (
            r#""pin""#,
            r"reply_pattern = 'pin|cap'",
            &["<think>cap</think>pin", "cap</think>pin"],
            &["<think>pin", "So. <think>pin", "<think></think><think>pin"],
        ),
        (
            "7",
            r"reply_pattern = '^<think>.*</think>\s*(\d)'",
            &["<think>8</think> 7", "8</think>7"],
            &["7", "<think>7"],
        ),
        (r#""18""#, "", &["18"], &["18.0"]),
        ("18", "", &["18"], &["180"]),
        ("18.0", "", &["18", "18.0"], &["1"]),
        ("1.5e3", "", &["1500"], &["1.5"]),
        ("true", "", &["True"], &["1"]),
        (
            "123456789012345678901234567890",
            "",
            &["123456789012345678901234567890"],
            &["123456789012345678901234567891"],
        ),
        (r#""1,000""#, numeric, &["1000", "$1,000.00", "1e3"], &["1", "-1000", "1.000", "1000.0001", "about 1000"]),
        ("9007199254740993", numeric, &["9,007,199,254,740,993"], &["9007199254740992"]),
        ("0.3", "match = 'numeric'\ntolerance = 0.1", &["0.2", "0.4"], &["0.41", "0.19", "9e4000"]),
        ("1e30", "match = 'numeric'\ntolerance = 0.5", &["10e29"], &["1000000000000000000000000000001"]),
    ];
    for (answer, options, right, wrong) in cases {
        let env = with_answer(answer, options);
        for (replies, reward) in [(right, 1.0), (wrong, 0.0)] {
            for reply in *replies {
                assert_eq!(score(&env, reply, false).await, Ok(reward), "{reply:?} for {answer}");
                assert_eq!(score(&env, reply, true).await, Ok(reward), "{reply:?}, cut off, for {answer}");
            }
        }
    }
}

#[tokio::test]
async fn a_reply_that_a_pattern_gives_up_on_is_scored_and_marked() {
    let env = with_answer("1", r"reply_pattern = '((?:a|aa)+)\1b'");
    let (mut episode, opening) = env.start(&task(Split::Train, 0)).await.unwrap();
    let last = episode.step(Reply::text("a".repeat(80))).await.unwrap();
    assert_eq!((last.rewards["correct"], last.metrics["pattern_gave_up"], &*opening.expected), (0.0, 1.0, "1"));
}

#[tokio::test]
async fn a_code_page_is_read_only_when_it_is_named_and_is_no_part_of_the_fingerprint() {
    let folder = folder("train = 'a.csv'\neval_fraction = 0", &[("b.csv", "prompt,answer\nA city?,Łódź\n")]);
    fs::write(folder.path().join("a.csv"), b"prompt,answer\nA city?,\xa3\xf3d\x9f\n").unwrap();
    let with = |set| open(&folder, &["eval.every=0", set]);
    assert!(with("seed=0").err().unwrap().contains("a.csv:2: this is not UTF-8 text"));
    assert!(with("env.options.encoding=polish").err().unwrap().contains("`polish` is not an encoding"));
    let env = with("env.options.encoding=cp1250").unwrap();
    assert_eq!(score(&env, "Łódź", false).await, Ok(1.0));
    let clean = format!("env.options.train={}", folder.path().join("b.csv").display());
    assert!(
        open(&folder, &["eval.every=0", &clean, "env.options.encoding=cp1250"]).err().unwrap().contains("is in UTF-8")
    );
    assert_eq!(env.describe(), open(&folder, &["eval.every=0", &clean]).unwrap().describe());
}

#[tokio::test]
async fn another_answer_can_show_what_a_comma_means() {
    let env = load("a.csv", "prompt;answer\na;1,500\nb;2.5\n", "match = 'numeric'").unwrap();
    assert_eq!(score(&env, "1500", false).await, Ok(1.0));
}

#[tokio::test]
async fn prompts_are_text_or_messages_and_keep_their_own_system_message() {
    let rows = r#"prompt,answer
[urgent] help,a
"[{""id"": 1}]",a
"[{""role"": ""User"", ""content"": ""hi""}]",a
"[{""content"": ""own"", ""role"": ""system""}, {""role"": ""user"", ""content"": ""hi""}]",a
"#;
    let folder = folder("train = 'a.csv'\neval = 'a.csv'", &[("a.csv", rows)]);
    let env = open(&folder, &["env.system_prompt=shared", "eval.every=0"]).unwrap();
    let expected =
        [("shared", "[urgent] help"), ("shared", r#"[{"id": 1}]"#), ("shared", "hi"), ("shared\n\nown", "hi")];
    for (seed, (system, user)) in (0..).zip(expected) {
        assert_eq!(
            opening(&env, Split::Train, seed).await,
            [Message::new("system", system), Message::new("user", user)]
        );
    }
}

#[test]
fn a_bad_row_names_its_line_and_cause() {
    let numeric = "match = 'numeric'";
    for (prompt, answer, options, cause) in [
        (r#"" ""#, "1", "", "prompt (field `prompt`) is empty"),
        ("[]", "1", "", "is empty"),
        ("null", "1", "", "is null"),
        ("7", "1", "", "is a number"),
        (r#"["hi"]"#, "1", "", "(number 1) that is not an object"),
        (r#"[{"role": "human", "content": "hi"}]"#, "1", "", "role `human`"),
        (r#"[{"role": "user", "content": "a", "name": "b"}]"#, "1", "", "whose `name` would be left out"),
        (&format!("{:?}", "a".repeat(5 << 20)), "1", "", "the limit is 4 MiB"),
        (r#"[{"role": "user"}]"#, "1", "", "no `content`"),
        (r#"[{"role": "system", "content": "hi"}]"#, "1", "", "no user message"),
        (
            r#"[{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [{"name": "b"}]}]"#,
            "1",
            "",
            "no result",
        ),
        (r#""a""#, r#""""#, "", "answer (field `answer`) is empty"),
        (r#""a""#, "null", "", "is null"),
        (r#""a""#, "[[1]]", "", "has an item that is a list"),
        (r#""a""#, "[]", "", "is an empty list"),
        (r#""a""#, r#""x""#, r"answer_pattern = '\d'", "does not match answer_pattern: `x`"),
        (r#""a""#, r#""x""#, r"answer_pattern = '\d*'", "is empty after answer_pattern"),
        (r#""a""#, r#""ten""#, numeric, "`ten` is not a number"),
        (r#""a""#, r#""1,5""#, numeric, "decimal comma"),
    ] {
        let rows =
            format!("[\n{{\"prompt\": \"a\", \"answer\": 1}},\n{{\n\"prompt\": {prompt}, \"answer\": {answer}}}]");
        let error = load("a.json", &rows, options).err().unwrap();
        assert!(error.contains("a.json:4: ") && error.contains(cause), "wanted {cause}, got {error}");
    }
    for (row, cause) in
        [("a;1,500", "ambiguous"), ("a;1.500", "ambiguous"), ("[{'role': 'user'];1", "list of messages")]
    {
        let error = load("a.csv", &format!("prompt;answer\nb;2\n{row}\n"), numeric).err().unwrap();
        assert!(error.contains("a.csv:3: ") && error.contains(cause), "wanted {cause}, got {error}");
    }
    assert!(load("a.tsv", "prompt\tanswer\na\t1,500\n", numeric).err().unwrap().contains("ambiguous"));
}

#[test]
fn a_bad_option_names_its_line_and_cause() {
    for (option, cause) in [
        ("promt_field = 'q'", "`env.options.prompt_field`"),
        ("match = 'fuzzy'", "`numeric`"),
        ("reply_pattern = '(a'", "`(a` is not a regular expression"),
        (r#"reply_pattern = "\bpin\b""#, "single quotes"),
        ("tolerance = 0.1", "match = \"numeric\""),
        ("tolerance = -1", "0 or more"),
        ("tolerance = nan", "0 or more"),
        ("eval_fraction = 1", "just under 1"),
        ("eval_fraction = 0", "eval.every"),
        ("eval = 'absent.csv'", "cannot read"),
        ("eval = 'a.csv'", "none would be held out"),
    ] {
        let folder = folder(&format!("train = 'a.csv'\n{option}"), &[("a.csv", "prompt,answer\na,1\nb,2\n")]);
        let error = open(&folder, &[]).err().unwrap();
        assert!(error.contains("run.toml:5: ") && error.contains(cause), "wanted {cause}, got {error}");
    }
    assert!(
        load("a.jsonl", r#"{"prompt": "a", "answer": 1, "tools": [{"a": 1}]}"#, "")
            .err()
            .unwrap()
            .contains("`tools` is not")
    );
    assert!(load("a.csv", "\u{feff} \n", "").err().unwrap().contains("a.csv:1: it is empty"));
    assert!(open(&folder("", &[]), &[]).err().unwrap().contains("env.options.train: this setting is required"));
}

#[tokio::test]
async fn a_seeded_fifth_is_held_out_and_equal_prompts_stay_together() {
    let rows: String = (0..100).map(|row| format!("p{},{row}\n", row % 70)).collect();
    let folder = folder("train = 'a.csv'", &[("a.csv", &format!("prompt,answer\n{rows}"))]);
    let mut seen = BTreeSet::new();
    for seed in (0..8).map(|seed| format!("seed={seed}")) {
        let [train, eval] = splits(&open(&folder, &[&seed]).unwrap()).await;
        assert_eq!((train.len(), eval.len()), (80, 20));
        assert!(eval.iter().all(|prompt| !train.contains(prompt)));
        assert_eq!(splits(&open(&folder, &[&seed]).unwrap()).await[1], eval);
        assert!(seen.insert(eval));
    }
    let [train, _] = splits(&open(&folder, &["env.options.eval_fraction=0.999"]).unwrap()).await;
    assert_eq!(BTreeSet::from_iter(train).len(), 1, "one prompt is always left to train on");
}

#[tokio::test]
async fn two_distinct_prompts_are_the_fewest_that_split() {
    let small = |rows: &str| folder("train = 'a.csv'", &[("a.csv", &format!("prompt,answer\n{rows}"))]);
    assert_eq!(splits(&open(&small("a,1\nb,1\na,2\n"), &[]).unwrap()).await, [vec!["a", "a"], vec!["b"]]);
    assert!(open(&small("a,1\na,2\n"), &[]).err().unwrap().contains("a.csv:1: too few rows"));
    let unsplit = open(&small("a,1\n"), &["env.options.eval_fraction=0", "eval.every=0"]).unwrap();
    assert_eq!(splits(&unsplit).await, [vec!["a"], vec![]]);
}

#[tokio::test]
async fn prompts_of_the_eval_file_are_not_trained_on() {
    let files = [("a.csv", "prompt,answer\na,1\nb,1\nc,1\n"), ("b.jsonl", r#"{"prompt": "b ", "answer": 2}"#)];
    let env = open(&folder("train = 'a.csv'\neval = 'b.jsonl'", &files), &[]).unwrap();
    assert_eq!(splits(&env).await, [vec!["a", "c"], vec!["b "]]);
    let elsewhere = Task { scenario: "other".into(), ..task(Split::Train, 0) };
    for unknown in [task(Split::Train, 2), task(Split::Eval, u64::MAX), task(Split::Unspecified, 0), elsewhere] {
        assert!(matches!(env.start(&unknown).await, Err(EnvError::UnknownTask(_))));
    }
}

#[test]
fn the_fingerprint_follows_content_and_scoring_alone() {
    let print = |name, text, options| load(name, text, options).unwrap().describe().fingerprint;
    let clean = "prompt,answer\nab,1\n";
    let same = print("a.csv", clean, "");
    assert_eq!(print("b.csv", "\u{feff}Title\r\nA;Q\r\n1;ab\r\n", "prompt_field = 'q'\nanswer_field = 'a'"), same);
    assert_eq!(print("c.jsonl", r#"{"prompt": [{"role": "user", "content": "ab"}], "answer": 1}"#, ""), same);

    let folder = folder("train = 'a.csv'\neval = 'a.csv'", &[("a.csv", clean)]);
    let different = [
        same,
        print("a.csv", "prompt,answer\na,b1\n", ""),
        print("a.csv", "prompt,answer\nab,2\n", ""),
        print("a.csv", clean, "reply_pattern = '.'"),
        print("a.csv", clean, "match = 'numeric'"),
        print("a.csv", clean, "match = 'numeric'\ntolerance = 1"),
        open(&folder, &["env.system_prompt=one", "eval.every=0"]).unwrap().describe().fingerprint,
        open(&folder, &["env.system_prompt=two", "eval.every=0"]).unwrap().describe().fingerprint,
    ];
    assert_eq!(BTreeSet::from_iter(&different).len(), different.len());
}

#[test]
fn resolved_options_rebuild_the_same_dataset_from_another_folder() {
    let first = folder("train = 'a.csv'\nmatch = 'numeric'", &[("a.csv", "prompt,answer\na,1\nb,2\n")]);
    let env = open(&first, &["env.system_prompt=s"]).unwrap();
    assert_eq!(env.options()["eval_fraction"].as_float(), Some(0.2));
    let again = open(&folder(&env.options().to_string(), &[]), &["env.system_prompt=s"]).unwrap();
    assert_eq!((again.describe(), again.options()), (env.describe(), env.options()));
}
