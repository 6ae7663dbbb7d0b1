//! What is read from a run directory. `tests/report` tests the page itself, in a browser.

use std::{
    cell::Cell,
    fs,
    io::{Read, Write},
    path::Path,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    curves::Curves,
    file,
    live::{Known, Live},
    run::{Round, Run},
};

/// A copy of the oldest run that there is.
fn old_run() -> TempDir {
    let (from, to) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/run-format-1"), TempDir::new().unwrap());
    for folder in ["", "episodes"] {
        fs::create_dir_all(to.path().join(folder)).unwrap();
        for file in fs::read_dir(from.join(folder)).unwrap().map(Result::unwrap).filter(|file| file.path().is_file()) {
            fs::copy(file.path(), to.path().join(folder).join(file.file_name())).unwrap();
        }
    }
    to
}

fn append(folder: &TempDir, name: &str, text: &str) {
    let mut file = fs::File::options().append(true).create(true).open(folder.path().join(name)).unwrap();
    file.write_all(text.as_bytes()).unwrap();
}

fn summary(folder: &TempDir) -> Value {
    let mut run = Run::open(folder.path()).unwrap();
    run.follow(&|| false).unwrap();
    run.summary()
}

fn block(page: &str, id: &str) -> String {
    let packed = page.split_once(&format!(r#"id="{id}">"#)).unwrap().1.split_once('<').unwrap().0;
    let mut text = String::new();
    flate2::read::GzDecoder::new(&STANDARD.decode(packed).unwrap()[..]).read_to_string(&mut text).unwrap();
    text
}

fn rows(index: &str) -> Vec<Value> {
    index.lines().map(|row| serde_json::from_str(row).unwrap()).collect()
}

#[test]
fn a_long_log_is_thinned_to_means_and_keeps_its_peaks() {
    let mut curves = Curves::default();
    for step in 1..=4099 {
        let stops = if step % 4 == 0 { json!({"done": 8}) } else { json!({}) };
        let record = json!({
            "step": step, "loss": step, "staleness_max": step % 3, "stop_reasons": stops,
            "entropy": (step == 2).then_some(0.5), "rewards": {"late": (step > 4096).then_some(1)},
        });
        curves.push(record.as_object().unwrap());
    }
    let thinned = curves.to_json();
    let ends = |name: &str| {
        let points = thinned["curves"][name].as_array().unwrap();
        assert_eq!(points.len(), 513, "{name}");
        [points[0].as_f64(), points[512].as_f64()]
    };
    assert_eq!(thinned["span"], 8);
    assert_eq!(ends("step"), [Some(8.0), Some(4099.0)]);
    assert_eq!(ends("loss"), [Some(4.5), Some(4098.0)]);
    assert_eq!(ends("staleness_max"), [Some(2.0), Some(2.0)]);
    assert_eq!(ends("stop_reasons.done"), [Some(2.0), Some(0.0)]);
    assert_eq!(ends("entropy"), [Some(0.5), None]);
    assert_eq!(ends("rewards.late"), [None, Some(1.0)]);
}

#[test]
fn a_comparison_is_shown_only_while_it_is_of_the_last_version() {
    let folder = old_run();
    assert_eq!(summary(&folder)["comparison"]["overall"]["rewards"]["adapter"]["mean"], 0.25);
    assert_eq!(summary(&folder)["notes"], json!([]));
    append(&folder, "metrics.jsonl", "{\"step\": 3}\n");
    assert_eq!(summary(&folder)["comparison"], Value::Null);
    assert!(summary(&folder)["notes"].to_string().contains("Transcripts of step 3 are not in episodes/"));
    append(&folder, "eval.jsonl", "{\"step\": 3, \"episodes\": 1, \"reward_mean\": 0.75, \"reward_std\": 0}\n");
    let summary = summary(&folder);
    assert_eq!(summary["comparison"], Value::Null);
    assert_eq!(summary["evaluations"][1]["reward"], json!({"mean": 0.75, "interval": null, "tasks": 1}));
}

#[test]
fn an_evaluation_is_of_the_tasks_that_count_and_a_later_recount_keeps_the_comparison() {
    let folder = old_run();
    let record = json!({
        "step": 2, "episodes": 9, "reward_mean": 0.5, "reward_std": 1,
        "tasks": 2, "left_out": 0, "copies": 7, "trained_on": 0, "held_out": true,
    });
    append(&folder, "eval.jsonl", &format!("{record}\n"));
    let path = folder.path().join("comparison.json");
    let mut comparison: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(summary(&folder)["comparison"], Value::Null);
    comparison["verdicts"] = json!({"base": "better"});
    fs::write(&path, comparison.to_string()).unwrap();
    assert_eq!(summary(&folder)["comparison"], comparison);
    let last = summary(&folder)["evaluations"][1].take();
    assert_eq!([&last["reward"]["tasks"], &last["counts"]["copies"]], [&json!(2), &json!(7)]);
}

#[test]
fn the_end_waits_for_every_open_page() {
    let folder = old_run();
    let mut live = Live::new(Run::open(folder.path()).unwrap());
    let pages = [1, 2].map(|page| Known { page, ..Known::default() });
    for page in &pages {
        assert!(!live.news(page).unwrap().over);
    }
    live.end();
    for page in &pages {
        assert!(live.is_awaited());
        while live.news(page).unwrap().behind {}
    }
    assert!(!live.is_awaited());
}

#[test]
fn a_learner_that_is_out_of_time_keeps_the_newest_episodes_and_says_so() {
    let (folder, rounds) = (old_run(), Cell::new(0));
    let out = folder.path().join("report.html");
    file::write(&mut [Run::open(folder.path()).unwrap()], None, &out, &|| rounds.replace(rounds.get() + 1) == 2)
        .unwrap();
    let page = fs::read_to_string(out).unwrap();
    let steps: Vec<_> = rows(&block(&page, "index-0")).iter().map(|row| row[1].as_u64().unwrap()).collect();
    assert_eq!(steps, [2; 6]);
    assert!(block(&page, "runs").contains("left out the episodes up to step 1"));
}

#[test]
fn the_live_page_is_sent_each_group_once_and_only_when_it_is_whole() {
    let folder = old_run();
    let (mut live, mut known) = (Live::new(Run::open(folder.path()).unwrap()), Known::default());
    let mut ask = |live: &mut Live| {
        let (mut changed, mut gained) = (false, Vec::new());
        loop {
            // This ends its rest.
            live.end();
            let news = live.news(&known).unwrap();
            (known.incarnation, known.revision, known.rows) =
                (news.incarnation.into(), news.revision.into(), news.next);
            changed |= news.run.is_some();
            gained.extend(rows(news.rows));
            if !news.behind {
                return (changed, gained);
            }
        }
    };
    assert_eq!(ask(&mut live).1.len(), 12);
    assert_eq!(ask(&mut live), (false, vec![]));

    let line = "{\"step\": 3, \"group\": \"new\", \"task\": {\"seed\": 18446744073709551615}, \"reward\": 1}\n";
    append(&folder, "episodes/train-000003.jsonl", &["{\"step\": 3, \"group\": \"first\"}\n", line].concat());
    append(&folder, "metrics.jsonl", "{\"step\": 3, \"lo");
    assert_eq!(ask(&mut live).1.len(), 0);
    append(&folder, "metrics.jsonl", "ss\": 1}\n");
    let (changed, gained) = ask(&mut live);
    assert!(changed && gained.len() == 2 && gained[1][4] == "18446744073709551615", "{gained:?}");
    let place = gained[1][11].as_u64().unwrap()..gained[1][12].as_u64().unwrap();
    assert_eq!(live.episodes(&Round { step: 3, label: "train".into() }, place).unwrap(), line.as_bytes());

    let stale = Known { incarnation: "an earlier learner".into(), ..known };
    assert_eq!(rows(live.news(&stale).unwrap().rows).len(), 14);
}
