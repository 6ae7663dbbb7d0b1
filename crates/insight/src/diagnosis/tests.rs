//! The edges of the rules. `tests/binaries/diagnoses.rs` has each cause in a real run.

use troupe_episode::Timing;
use troupe_settings::{Devices, Settings};

use super::{
    Cause::*,
    symptoms::{Tally, excerpt, spent},
    *,
};

fn healthy() -> Symptoms {
    Symptoms {
        groups: 4,
        uniform: 1,
        episodes: 32,
        replies: 32,
        whole: Tally { count: 32, mean: 0.4 },
        reward: Some(0.4),
        range: Some((0.0, 1.0)),
        entropy: Some(1.0),
        sampler_kl: Some(0.002),
        wait_seconds: 2.0,
        train_seconds: 2.0,
        ..Symptoms::default()
    }
}

/// What a run on a CPU finds, and when. It is saved and resumed after every step.
fn run(steps: u64, has_remote_actors: bool, symptoms: impl Fn(u64) -> Symptoms) -> Vec<(Cause, u64)> {
    let mut settings = Settings { device: Devices::Cpu(vec![0]), ..Settings::default() };
    (settings.train.steps, settings.train.max_staleness) = (steps, Some(0));
    let mut diagnoses = Diagnoses::default();
    for step in 1..=steps {
        diagnoses.observe(
            step,
            symptoms(step),
            &Context { settings: &settings, has_remote_actors, name: "", has_heuristic: false },
        );
        let resumed = serde_json::from_str(&serde_json::to_string(&diagnoses).unwrap()).unwrap();
        assert_eq!(diagnoses, resumed);
    }
    diagnoses.found().iter().map(|found| (found.cause, found.step)).collect()
}

#[test]
fn one_odd_step_is_no_pattern() {
    let odd = Symptoms { uniform: 4, entropy: Some(0.0), sampler_kl: Some(9.0), wait_seconds: 600.0, ..healthy() };
    assert_eq!(run(30, true, |step| if step % 7 == 2 { odd.clone() } else { healthy() }), []);
}

#[test]
fn falling_entropy_is_a_collapse_only_if_the_task_is_not_solved() {
    let ending_at = |reward| {
        run(30, false, |step| match step {
            ..10 => healthy(),
            _ => Symptoms { entropy: Some(0.02), reward: Some(reward), ..healthy() },
        })
    };
    assert_eq!(ending_at(0.45), [(EntropyCollapse, 14)]);
    assert_eq!(ending_at(0.95), []);
}

#[test]
fn most_groups_may_be_uniform_while_the_reward_rises() {
    let rising_by =
        |rate: f64| run(12, false, |step| Symptoms { uniform: 3, reward: Some(0.4 + rate * step as f64), ..healthy() });
    assert_eq!(rising_by(0.0), [(UniformGroups, 10)]);
    assert_eq!(rising_by(0.04), []);
    assert_eq!(run(2, false, |_| Symptoms { uniform: 4, ..healthy() }), [(UniformGroups, 2)]);
}

#[test]
fn being_cut_off_counts_only_where_it_costs() {
    let earning = |count, mean| {
        let (cut, whole) = (Tally { count, mean }, Tally { count: 32 - count, mean: 0.6 });
        run(8, false, |_| Symptoms { cut, whole, cut_example: Some("so".into()), ..healthy() })
    };
    assert_eq!([earning(16, 0.1), earning(32, 0.0)], [[(CutOffReplies, 5)]; 2]);
    assert_eq!([earning(16, 0.5), earning(32, 0.4), earning(2, 0.0)], [[]; 3]);
}

#[test]
fn a_wait_is_blamed_on_whoever_took_the_time() {
    let waiting = |remote, timings: &[[f64; 3]]| {
        let timings = timings.iter().map(|&[model, start, steps]| Timing { model, start, steps, ..Timing::default() });
        let spent = spent(timings, 20.0);
        run(3, remote, |_| Symptoms { wait_seconds: 20.0, spent, ..healthy() })
    };
    let (sampling, queueing) = ([19.0, 0.1, 0.1], [1.0, 18.0, 0.1]);
    assert_eq!(waiting(false, &[sampling]), []);
    assert_eq!(waiting(true, &[sampling]), [(StarvedByActors, 3)]);
    assert_eq!(waiting(false, &[queueing]), [(StarvedByEnvironment, 3)]);
    assert_eq!(waiting(true, &[]), [(StarvedByActors, 3)]);
    let scoring =
        |seconds| run(3, true, |_| Symptoms { wait_seconds: 20.0, scoring_seconds: Some(seconds), ..healthy() });
    assert_eq!((scoring(15.0), scoring(1.0)), (vec![(StarvedByScorers, 3)], vec![(StarvedByActors, 3)]));
    let nonsense = [[f64::NAN, 1.0, 1.0], [-5.0, 9.0, 9.0], [0.0; 3], [0.0, f64::MAX, f64::MAX], [0.0, 1e300, 0.0]];
    assert_eq!(waiting(true, &[&nonsense[..], &[sampling; 2]].concat()), [(StarvedByActors, 3)]);
}

#[test]
fn further_training_can_overturn_the_verdict_on_random() {
    let mut diagnoses: Diagnoses = serde_json::from_str("{}").unwrap();
    let lift = |mean| Estimate { mean, interval: Some(0.1), tasks: 50 };
    let context = Context { settings: &Settings::default(), has_remote_actors: false, name: "", has_heuristic: false };
    let steps = |diagnoses: &Diagnoses| diagnoses.found().iter().map(|found| found.step).collect::<Vec<_>>();
    diagnoses.judge(5, (lift(0.05), Verdict::Unclear), &context);
    diagnoses.withdraw_verdict();
    diagnoses.judge(9, (lift(-0.2), Verdict::Worse), &context);
    assert_eq!(steps(&diagnoses), [9]);
    diagnoses.withdraw_verdict();
    diagnoses.judge(20, (lift(0.3), Verdict::Better), &context);
    diagnoses.judge(20, (lift(-0.3), Verdict::Withheld), &context);
    assert_eq!(diagnoses.found(), []);
}

#[test]
fn settling_for_less_than_random_is_a_collapse_even_if_no_episode_did_better() {
    let context = Context { settings: &Settings::default(), has_remote_actors: false, name: "", has_heuristic: false };
    let mut diagnoses = Diagnoses::default();
    for step in 1..=12 {
        let (entropy, reward) = if step < 4 { (0.5, -0.04) } else { (0.01, 0.0) };
        let (entropy, reward, range) = (Some(entropy), Some(reward), Some((-0.1, 0.0)));
        assert!(!diagnoses.observe(step, Symptoms { entropy, reward, range, ..healthy() }, &context));
    }
    diagnoses.judge(12, (Estimate { mean: -0.035, interval: Some(0.019), tasks: 60 }, Verdict::Worse), &context);
    let causes: Vec<_> = diagnoses.found().iter().map(|found| found.cause).collect();
    assert_eq!(causes, [EntropyCollapse, NoBetterThanRandom]);
}

#[test]
fn an_example_is_short_and_cannot_drive_a_terminal() {
    let quoted = excerpt(&format!("\u{1b}[2J\n{}end", "é".repeat(5000)));
    assert!(quoted.starts_with(r#""\u{1b}[2J\né"#) && quoted.ends_with("éend\"") && quoted.chars().count() < 120);
}
