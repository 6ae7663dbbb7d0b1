//! Rankings of run directories that hold only what a ranking reads.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use troupe_run::{Identity, json_lines};
use troupe_settings::Settings;

use super::{Entrant, Ranking};

/// A run of one step. Task `n` opens with the prompt `n`, and has the `n`th reward before and after.
struct Run {
    settings: Settings,
    fingerprint: &'static str,
    opaque: bool,
    ledger: Vec<Value>,
}

fn line(group: &str, step: u64, task: usize, reward: Option<f64>) -> Value {
    let episodes =
        json!({"reward": [reward], "rewards": {}, "advantage": [], "stop_reason": [], "turns": [], "tokens": []});
    json!({
        "step": step, "group": group, "task": {"scenario": "a", "seed": task}, "version": step, "fate": "evaluated",
        "attempts_failed": 0, "look": {"opening": task}, "episodes": episodes,
    })
}

fn run(after: impl IntoIterator<Item = f64>) -> Run {
    let lines = |(task, reward)| [line("eval", 0, task, Some(0.0)), line("eval", 1, task, Some(reward))];
    let ledger = after.into_iter().enumerate().flat_map(lines).collect();
    Run { settings: Settings::default(), fingerprint: "1", opaque: false, ledger }
}

/// Tasks that differ far more than any two runs do.
fn spread(tasks: usize, gain: impl Fn(usize) -> f64) -> Run {
    run((0..tasks).map(|task| 10.0 * task as f64 + gain(task)))
}

/// The runs are named `0`, `1` and so on.
fn rank(runs: &[Run]) -> Value {
    let read = |(name, run): (usize, &Run)| {
        let folder = TempDir::new().unwrap();
        let manifest = json!({"format": 1, "identity": Identity::new(&run.settings, run.fingerprint, run.opaque)});
        fs::write(folder.path().join("troupe.json"), manifest.to_string()).unwrap();
        fs::write(folder.path().join("ledger.jsonl"), json_lines(&run.ledger).unwrap()).unwrap();
        fs::write(folder.path().join("run.toml"), toml::to_string(&run.settings).unwrap()).unwrap();
        Entrant::read(&name.to_string(), folder.path(), Ok(1))
    };
    let entrants: Vec<_> = runs.iter().enumerate().map(read).collect();
    json!(Ranking::of_runs(&entrants.iter().collect::<Vec<_>>()))
}

#[track_caller]
fn assert_notes(ranking: &Value, words: &str) {
    assert!(ranking["notes"].to_string().contains(words), "{ranking:#}");
}

#[test]
fn a_small_steady_gain_is_clear_because_tasks_are_paired() {
    let mut better = spread(10, |_| 0.5);
    (better.settings.train.learning_rate, better.settings.seed) = (0.5, 7);
    better.settings.checkpoint.url = Some("s3://a/b".into());
    let ranking = rank(&[spread(10, |_| 0.0), better]);
    assert_eq!(ranking["headline"], "1 is clearly the best of 2 runs");
    assert_eq!(
        ranking["rows"][1]["lift_over_best"],
        json!({"mean": -0.5, "interval": 0.0, "tasks": 10, "verdict": "worse"})
    );
    assert_eq!(ranking["rows"][0]["settings"], json!({"seed": 7, "train.learning_rate": 0.5}));
}

#[test]
fn a_lift_that_is_clear_between_two_runs_need_not_be_for_the_best_of_five() {
    // The gaps have a mean of 0.9 and a standard error of 1/3. With 9 degrees, t is 2.262 at 5% and 3.690 at 0.5%.
    let among = |others: usize| {
        let best = spread(10, |task| if task % 2 == 0 { 1.9 } else { -0.1 });
        let ranking = rank(&[best].into_iter().chain((0..others).map(|_| spread(10, |_| 0.0))).collect::<Vec<_>>());
        let lift = &ranking["rows"][1]["lift_over_best"];
        (format!("{:.3}", 3.0 * lift["interval"].as_f64().unwrap()), lift["verdict"].clone(), ranking["clear"].clone())
    };
    assert_eq!(among(1), ("2.262".into(), json!("worse"), json!(true)));
    assert_eq!(among(4), ("3.690".into(), json!("no clear difference"), json!(false)));
    let unanimous = rank(&[run([1.0; 6]), run([0.0; 6]), run([0.0; 6])]);
    assert_eq!(unanimous["rows"][1]["lift_over_best"]["verdict"], "too few tasks to tell");
}

#[test]
fn no_lift_reaches_across_two_rewards() {
    let changed = |change: fn(&mut Run)| {
        let mut other = run([2.0; 20]);
        change(&mut other);
        rank(&[run([1.0; 20]), other, run([0.0; 20])])
    };
    let cases: [(fn(&mut Run), _); 4] = [
        (|run| run.fingerprint = "2", "the environment's data or options"),
        (|run| run.settings.env.reward_weights = [("r".into(), 2.0)].into(), "env.reward_weights"),
        (|run| run.ledger.iter_mut().for_each(|line| line["look"]["opening"] = json!(99)), "the prompts"),
        (
            |run| {
                run.opaque = true;
                run.ledger.iter_mut().for_each(|line| line["episodes"]["reward"] = json!([2.0]));
            },
            "the same untrained policy",
        ),
    ];
    for (change, words) in cases {
        let ranking = changed(change);
        assert_notes(&ranking, words);
        let rows = ranking["rows"].as_array().unwrap().iter();
        let rows: Value = rows.map(|row| json!([row["name"], row["set"], row["lift_over_best"]["mean"]])).collect();
        assert_eq!(rows, json!([["0", 1, null], ["2", 1, -1.0], ["1", 2, null]]), "{words}");
    }
    assert_eq!(changed(|run| run.settings.env.reward_weights = [("r".into(), 1.0)].into())["clear"], true);
    assert_notes(&changed(|run| run.opaque = true), "cannot see all");
}

#[test]
fn only_tasks_that_are_the_same_and_that_no_run_trained_on_are_paired() {
    let mut other = run([1.0; 10]);
    other.ledger[..2].iter_mut().for_each(|line| line["look"]["opening"] = json!(99));
    other.ledger.push(line("train", 1, 5, Some(1.0)));
    other.settings.eval.temperature = Some(0.5);
    let ranking = rank(&[run([0.0; 12]), other]);
    assert_eq!(ranking["rows"][1]["lift_over_best"]["tasks"], 8);
    for words in ["Only 9 of up to 12 tasks", "1 not counted, as they were trained on", "different eval.temperature"] {
        assert_notes(&ranking, words);
    }
}

#[test]
fn losing_tasks_or_giving_them_up_wins_nothing() {
    let mut lossy = run([1.0; 20]);
    lossy.ledger.iter_mut().skip(16).for_each(|line| line["episodes"]["reward"] = json!([null]));
    let ranking = rank(&[run([0.5; 20]), lossy]);
    assert!(ranking["rows"][1]["lift_over_best"]["verdict"].as_str().unwrap().starts_with("withheld"));
    assert_eq!((&ranking["clear"], &ranking["sets"][0]["left_out"]), (&json!(false), &json!(12)));

    let mut quitter = run([0.0; 10]);
    quitter.ledger.iter_mut().skip(1).step_by(2).for_each(|line| line["abandoned"] = json!(true));
    assert_eq!(rank(&[quitter, run([-5.0; 10])])["headline"], "1 is clearly the best of 2 runs");
}
