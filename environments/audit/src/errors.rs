//! Whether well-formed replies keep raising errors. Such episodes are scored, so only their metrics show it.

use std::collections::BTreeSet;

use crate::{
    policy::{Played, Policy},
    report::{Report, Topic, quote, quote_answer},
    trials::{self, Trial},
};

/// The share of episodes with an error that is worth a warning.
const FREQUENT: f64 = 0.25;
const ADVICE: &str = "A run would score these errors as the model's doing. Mend the environment, or what it relies on. \
                      If it only refuses made-up arguments, give --reply a reply that works.";

pub fn judge(trials: &[Trial], report: &mut Report) {
    judge_samples(trials, report);
    let all: Vec<_> = trials::episodes(trials).filter(acts).collect();
    let tools: BTreeSet<_> = all.iter().flat_map(|played| called(played)).collect();
    let mut broken = BTreeSet::new();
    for tool in tools {
        let others = |played: &Played| called(played).filter(|name| *name != tool).count();
        let users = || all.iter().copied().filter(|played| called(played).any(|name| name == tool));
        // Metrics do not say which call failed. A success is this tool's if the other calls cannot account for it.
        let has_worked = users().any(|played| played.successes() > others(played));
        let alone: Vec<_> = users().filter(|played| others(played) == 0).collect();
        if !has_worked && !alone.is_empty() {
            report.fault(Topic::Errors, format!("every call of the tool `{tool}` failed{}", example(&alone)), ADVICE);
            broken.insert(tool);
        }
    }

    let unexplained = |played: &&Played| played.failures() > 0 && !called(played).any(|name| broken.contains(name));
    let is_dead = |trial: &&Trial| {
        let mut episodes = trial.episodes.iter().filter(acts);
        trial.is_complete && episodes.clone().all(|it| it.successes() == 0) && episodes.any(|it| unexplained(&it))
    };
    let dead: Vec<_> = trials.iter().filter(is_dead).collect();
    let failing: Vec<_> = all.iter().copied().filter(unexplained).collect();
    if let Some(trial) = dead.first() {
        let example = example(&trial.episodes.iter().filter(acts).collect::<Vec<_>>());
        let extent = format!("{} of {} tasks, such as {}", dead.len(), trials.len(), trial.name());
        report.fault(Topic::Errors, format!("every action failed on {extent}{example}"), ADVICE);
    } else if !failing.is_empty() && failing.len() as f64 >= FREQUENT * all.len() as f64 {
        let extent = format!("{} of {} episodes", failing.len(), all.len());
        let advice = "That is fine if the reply is to blame. If not, mend the environment, or what it relies on: a \
                      run would teach the model to avoid these actions.";
        report.warn(
            Topic::Errors,
            format!("well-formed play raised an error in {extent}{}", example(&failing)),
            advice,
        );
    }
}

/// A sample that is never parsed shows nothing, which whoever wrote it would not expect.
fn judge_samples(trials: &[Trial], report: &mut Report) {
    let openers = || {
        let samples = trials::episodes(trials).filter(|played| matches!(played.policy, Policy::Samples(_)));
        samples.filter_map(|played| Some((played.replies.as_ref()?.first()?, played.answers.first()?)))
    };
    let parsed: BTreeSet<_> = openers().filter(|(_, answer)| !answer.malformed).map(|(reply, _)| &reply.text).collect();
    if let Some((reply, answer)) = openers().find(|(reply, _)| !parsed.contains(&reply.text)) {
        let seen =
            format!("the sample {} was malformed as a first reply: {}", quote(&reply.text), quote_answer(answer));
        report.warn(
            Topic::Errors,
            seen,
            "Write --reply as the model would, and a tool call as NAME {\"argument\": 1}.",
        );
    }
}

/// Whether it tried to play, and got as far as an action.
fn acts(played: &&Played) -> bool {
    !played.policy.is_broken() && (played.failures() > 0 || played.successes() > 0)
}

/// The tool of each call.
fn called(played: &Played) -> impl Iterator<Item = &str> {
    played.replies.iter().flatten().flat_map(|reply| &reply.tool_calls).map(|call| call.name.as_str())
}

/// A reply that failed and its answer, to end a sentence with.
fn example(episodes: &[&Played]) -> String {
    let in_episode = |played: &&Played| {
        let turns = || {
            let turns = played.replies.iter().flatten().zip(&played.answers);
            turns.filter(|(_, answer)| !answer.malformed && !answer.messages.is_empty())
        };
        let (reply, answer) = turns()
            .find(|(_, answer)| played.count_in(answer, "errors") > Some(0))
            .or_else(|| turns().find(|(_, answer)| answer.messages.iter().any(|it| it.content.contains("error"))))
            .or_else(|| turns().next().filter(|_| played.successes() == 0))?;
        Some(format!(": {} was answered {}", quote(&reply.text), quote_answer(answer)))
    };
    episodes.iter().find_map(in_episode).unwrap_or_default()
}
