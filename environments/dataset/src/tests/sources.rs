//! Globs, folders and the Hub. `python/tests/test_sources.py` holds more layouts to what `datasets` makes of them.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use serde_json::json;
use troupe_rows::Hub;

use super::*;
use crate::build_with;

fn row(prompt: &str) -> String {
    json!({"prompt": prompt, "answer": 1}).to_string()
}

#[tokio::test]
async fn a_glob_reads_its_files_in_order_and_a_name_with_brackets_is_a_file() {
    let folder = folder("eval_fraction = 0", &[]);
    let data = folder.path().join("data [v2]");
    fs::create_dir_all(data.join("deep")).unwrap();
    for name in ["b.jsonl", "a.jsonl", ".hidden.jsonl", "[ab].jsonl", "deep/c.jsonl"] {
        fs::write(data.join(name), row(name)).unwrap();
    }
    fs::write(data.join("ab.jsonl"), "").unwrap();
    fs::copy(fixture("empty.parquet"), data.join("part-0.parquet")).unwrap();
    fs::copy(fixture("verl.parquet"), data.join("part-1.parquet")).unwrap();
    let with =
        |name: &str| open(&folder, &["eval.every=0", &format!("env.options.train={}", data.join(name).display())]);
    for (name, prompts) in [
        ("*.jsonl", &["[ab].jsonl", "a.jsonl", "b.jsonl"][..]),
        ("[ab].jsonl", &["[ab].jsonl"]),
        ("[ba].jsonl", &["a.jsonl", "b.jsonl"]),
        ("**/[bc].jsonl", &["b.jsonl", "deep/c.jsonl"]),
        ("part-?.parquet", &["One word."; 3]),
        ("deep", &["deep/c.jsonl"]),
    ] {
        assert_eq!(splits(&with(name).unwrap()).await[0], prompts, "{name}");
    }
    assert!(with("*.csv").err().unwrap().contains("no file matches"));
    fs::write(data.join("b.jsonl"), format!("\n{}", row(" "))).unwrap();
    assert!(with("*.jsonl").err().unwrap().contains("b.jsonl:2: the prompt"));
}

const COMMIT: &str = "1111111111111111111111111111111111111111";
const CARD: &str = "---
license: mit
configs:
- config_name: easy
  data_files:
  - {split: train, path: easy/train *}
  - split: test
    path: [easy/held.jsonl]
- config_name: 2024
  data_dir: hard
---
# Sums
";

/// Serves `owner/sums` while it is up. Each data file has one row, whose prompt is its path.
fn hub(is_up: Arc<AtomicBool>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let files = ["README.md", "easy/train 1.jsonl", "easy/train 0.jsonl", "easy/held.jsonl", "hard/sums_dev.jsonl"];
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap().replace("%20", " ");
            let file = path.strip_prefix(&format!("/datasets/owner/sums/resolve/{COMMIT}/"));
            let (status, header, body) = match (path.strip_prefix("/api/datasets/owner/sums/revision/"), file) {
                _ if !is_up.load(Ordering::Relaxed) => (503, "x: x".into(), String::new()),
                (Some("main" | COMMIT), _) => {
                    let siblings = files.map(|name| json!({"rfilename": name}));
                    (200, "x: x".into(), json!({"sha": COMMIT, "siblings": siblings}).to_string())
                }
                (Some(_), _) => (404, "x-error-code: RevisionNotFound".into(), String::new()),
                (_, Some(file)) => {
                    let etag = format!("etag: \"{}\"", &blake3::hash(file.as_bytes()).to_hex()[..40]);
                    (200, etag, if file == "README.md" { CARD.into() } else { row(file) })
                }
                _ => (404, "x-error-code: RepoNotFound".into(), String::new()),
            };
            let (length, body) = (body.len(), if head[0].starts_with("HEAD") { "" } else { &body });
            write!(
                stream,
                "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n{header}\r\n\r\n{body}"
            )
            .ok();
        }
    });
    url
}

#[tokio::test]
async fn a_dataset_comes_from_the_hub_and_then_from_its_cache() {
    let (is_up, home) = (Arc::new(AtomicBool::new(true)), TempDir::new().unwrap());
    let url = hub(is_up.clone());
    let with = |options: &str, offline: &str| {
        let variables =
            [("HF_ENDPOINT", &*url), ("HF_HOME", home.path().to_str().unwrap()), ("HF_HUB_OFFLINE", offline)];
        let hub = Hub::from_variables(|name| variables.iter().find(|it| it.0 == name).map(|it| it.1.into()));
        let run = RunFile::load(&folder(options, &[]).path().join("run.toml"), [], &[]).unwrap();
        build_with(&run, &hub.with_retry_pause(std::time::Duration::ZERO)).map_err(|error| error.0)
    };
    let easy = "train = 'owner/sums'\nsubset = 'easy'\neval_split = 'test'";
    assert!(with(easy, "1").err().unwrap().contains("HF_HUB_OFFLINE is set"));
    let env = with(easy, "").unwrap();
    assert_eq!(splits(&env).await, [vec!["easy/train 0.jsonl", "easy/train 1.jsonl"], vec!["easy/held.jsonl"]]);
    assert_eq!(with(&env.options().to_string(), "").unwrap().describe(), env.describe());
    for (options, words) in [
        ("train = 'owner/sums'", "owner/sums has several subsets, so set `subset` to one of `easy`, `2024`"),
        ("train = 'owner/sums'\nsubset = 'eazy'", "no subset `eazy`; its subsets are `easy`, `2024`"),
        ("train = 'owner/sums'\nsubset = '2024'", "no split `train`; its splits are `validation`"),
        ("train = 'owner/sums'\nrevision = 'v2'", "has no revision v2"),
        ("train = 'owner/summs'", "is no file here, so it was sought on the Hub: the Hub has no dataset owner/summs"),
        ("train = 'owner/sums.csv'", "cannot read"),
        ("train = 'a.csv'\nsplit = 'test'", "it is for a dataset on the Hub"),
    ] {
        let error = with(options, "").err().unwrap();
        assert!(error.contains(words), "wanted {words}, got {error}");
    }

    is_up.store(false, Ordering::Relaxed);
    for (revision, offline) in [("main", ""), ("main", "1"), (COMMIT, "")] {
        assert_eq!(with(&format!("{easy}\nrevision = '{revision}'"), offline).unwrap().describe(), env.describe());
    }
    let other = "train = 'owner/sums'\nsubset = 'easy'\neval_subset = '2024'";
    assert!(with(other, "").err().unwrap().contains("503"));
    is_up.store(true, Ordering::Relaxed);
    assert_eq!(splits(&with(other, "").unwrap()).await[1], ["hard/sums_dev.jsonl"]);
}
