//! Whether episodes can be played, how fast, and whether they end.

use std::time::Duration;

use tonic::Code;
use troupe_environment::client::Server;
use troupe_service::net;
use troupe_settings::Settings;

use crate::{
    policy::{self, Played, Policy},
    report::{Report, Topic},
    trials::{self, Failure, Trial},
};

/// A usual step that takes longer than this will hold up a run.
const SLOW: Duration = Duration::from_secs(1);

pub fn judge(trials: &[Trial], servers: &[Server], settings: &Settings, report: &mut Report) {
    for (place, server) in servers.iter().enumerate() {
        latency(server, trials::episodes(trials).filter(|played| played.server == place), report);
    }
    failures(trials, report);
    endings(trials, policy::max_turns(settings), report);
    let complete = trials.iter().filter(|trial| trial.is_complete).count();
    if complete < trials.len() {
        let seen = format!("only {complete} of {} tasks were played in full, so faults may be missed", trials.len());
        report.warn(Topic::Episodes, seen, "Mend any time-out, or raise --seconds.");
    }
}

fn latency<'a>(server: &Server, episodes: impl Iterator<Item = &'a Played> + Clone, report: &mut Report) {
    let median_and_most = |mut times: Vec<Duration>| {
        times.sort();
        Some((*times.get(times.len() / 2)?, *times.last()?))
    };
    let starts = median_and_most(episodes.clone().map(|played| played.start_time).collect());
    let steps = median_and_most(episodes.flat_map(|played| played.step_times.iter().copied()).collect());
    let Some(((start, slowest_start), (step, slowest_step))) = starts.zip(steps) else { return };
    let slowest = slowest_start.max(slowest_step);
    let seen = format!(
        "{} takes {start:.1?} to start and {step:.1?} a step at the median, and {slowest:.1?} at most",
        server.name
    );
    if slowest > server.patience / 2 {
        report.warn(Topic::Latency, seen, "Raise env.timeout_seconds, which a busy server would exceed.");
    } else if step > SLOW {
        let advice = "The model will wait on it. Raise train.max_staleness and actor.episodes to play more at once.";
        report.warn(Topic::Latency, seen, advice);
    } else {
        report.ok(Topic::Latency, seen);
    }
}

/// Each kind of failure once, with an example.
fn failures(trials: &[Trial], report: &mut Report) {
    let mut kinds = std::collections::BTreeMap::<_, Vec<_>>::new();
    for trial in trials {
        for failure in &trial.failures {
            kinds.entry((failure.recovered, remedy(failure))).or_default().push((trial, failure));
        }
    }
    for ((recovered, (topic, advice)), failed) in kinds {
        let Some((trial, Failure { policy, status, .. })) = failed.first() else { continue };
        let example = format!("such as {policy} on {}: {}", trial.name(), net::explain(status));
        if recovered && topic != Topic::Rewards {
            let seen = format!("{} episodes failed and then went well, {example}", failed.len());
            report.warn(topic, seen, "A run plays them again, which costs time. The server's log may say why.");
        } else {
            report.fault(topic, format!("{} episodes failed, {example}", failed.len()), advice);
        }
    }
}

fn remedy(Failure { policy, status, .. }: &Failure) -> (Topic, &'static str) {
    if status.code() == Code::DeadlineExceeded {
        (Topic::Latency, "Make the environment answer every reply, or raise env.timeout_seconds.")
    } else if status.message().contains("not finite") {
        (Topic::Rewards, "Give a finite number, or leave the reward out. Check env.reward_weights too.")
    } else if matches!(policy, Policy::Own(_)) {
        (Topic::Episodes, "A run drops every group in which this happens. Mend the environment; its log may say more.")
    } else {
        (
            Topic::Episodes,
            "A model may reply so too, and its group would be dropped. Mend the error, and score any reply.",
        )
    }
}

fn endings(trials: &[Trial], limit: u32, report: &mut Report) {
    let mut all: Vec<_> = trials::episodes(trials).filter(|played| played.policy != Policy::CutOff).collect();
    // Throwing out a player for malformed replies or an exception does not show that valid play ever ends.
    let ends_validly =
        |played: &&Played| !played.has_raised() && played.answers.iter().rev().take(2).all(|answer| !answer.malformed);
    if all.iter().any(ends_validly) {
        all.retain(ends_validly);
    }
    let mut sensible: Vec<_> = all.iter().filter(|played| played.policy == Policy::HEURISTIC).collect();
    if sensible.is_empty() {
        sensible.extend(all.iter().filter(|played| played.policy.is_random()));
    }
    let advice = "Raise sampling.max_turns if the task needs more, or make the environment say when it is done.";
    let ended = all.iter().filter(|played| played.ended).count();
    let unended = sensible.iter().filter(|played| !played.ended).count();
    match sensible.first() {
        _ if all.is_empty() => {}
        _ if ended == 0 => {
            report.fault(Topic::Episodes, format!("none of {} episodes ended within {limit} turns", all.len()), advice);
        }
        Some(Played { policy, .. }) if 2 * unended > sensible.len() => {
            let seen = format!("{policy} did not end {unended} of its {} episodes in {limit} turns", sensible.len());
            report.warn(Topic::Episodes, seen, advice);
        }
        _ => report.ok(Topic::Episodes, format!("{ended} of {} ended within {limit} turns", all.len())),
    }
}
