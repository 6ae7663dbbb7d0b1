//! Whether a task's seed, and nothing else, decides what happens.

use std::collections::BTreeSet;

use tokio::time::timeout;
use tonic::Status;
use troupe_environment::client::Server;
use troupe_proto::{DEATH, Observation, Scenario, Split, Task};
use troupe_service::net;

use crate::{
    policy::{Played, Policy},
    report::{Report, Topic, contrast, quote},
    trials::{self, FEWEST_TASKS, Trial},
};

const USE_THE_SEED: &str = "Draw everything random from the task's seed, and keep clocks and ids out of observations. \
                            In Python, use `task.rng()`. An OpenEnv server gets the seed in `reset`; see env.options.reset.";

/// All that the model reads of an observation, or is trained on. Metrics may differ, as they may be timings.
fn content(observation: &Observation) -> String {
    let Observation { messages, tools, rewards, done, .. } = observation;
    let mut parts: Vec<_> = (messages.iter().filter(|message| message.role != DEATH))
        .map(|message| message.content.clone() + &message.fields)
        .collect();
    parts.extend(tools.iter().map(|tool| format!("{} {} {}", tool.name, tool.description, tool.parameters)));
    let mut rewards: Vec<_> = rewards.iter().map(|(name, reward)| format!("({name} {reward:+.9})")).collect();
    rewards.sort();
    parts.extend(rewards.into_iter().chain(done.then(|| "(done)".into())));
    parts.join(" ")
}

fn course(played: &Played) -> impl Iterator<Item = String> {
    let scored = Observation { rewards: played.scored.rewards.clone(), ..Observation::default() };
    played.answers.iter().map(content).chain([content(&scored)].into_iter().filter(|it| !it.is_empty()))
}

fn opening(trial: &Trial) -> Option<String> {
    Some(content(&trial.episodes.first()?.opening))
}

pub fn judge(trials: &[Trial], report: &mut Report) {
    if trials::episodes(trials).any(Played::has_branches) {
        return report
            .ok(Topic::Seeds, "the agent's calls branch, and may come in any order, so they were not compared");
    }
    let two_starts = |trial: &Trial| {
        let (first, again) = (opening(trial)?, trial.replays.iter().map(|(_, again)| again));
        let mut openings = trial.episodes.iter().chain(again).map(|played| content(&played.opening));
        let other = openings.find(|other| *other != first)?;
        Some(format!("one seed gives different starts: {} opened with {}", trial.name(), contrast(&first, &other)))
    };
    if let Some(seen) = trials.iter().find_map(two_starts) {
        return report.fault(Topic::Seeds, seen, format!("A group would compare different tasks. {USE_THE_SEED}"));
    }

    let two_courses = |trial: &Trial| {
        let (first, other) = trial
            .replays
            .iter()
            .find_map(|(index, again)| course(trial.episodes.get(*index)?).zip(course(again)).find(|(a, b)| a != b))?;
        Some(format!("the same replies to {} were answered {}", trial.name(), contrast(&first, &other)))
    };
    let luck = trials.iter().find_map(two_courses);

    let mut comparable = trials::by_scenario(trials);
    comparable.retain(|(_, trials)| trials.iter().any(|trial| trial.task != trials[0].task));
    let (same, unseen): (Vec<_>, Vec<_>) = comparable
        .iter()
        .filter(|(_, trials)| are_alike(trials))
        .partition(|(_, trials)| trials.iter().any(|it| is_probed(it)));
    // Where tasks open alike, luck alone may be what tells them apart.
    let may_be_luck = luck.is_some() && comparable.iter().any(|(_, trials)| open_alike(trials));

    if let Some(seen) = luck {
        let advice = "Either what it hides ignores the seed, or its steps draw from an unseeded generator. Luck will \
                      blur a group's advantages.";
        report.warn(Topic::Seeds, seen, format!("{advice} {USE_THE_SEED}"));
    } else if unseen.is_empty() {
        let is_replayed = trials.iter().any(|trial| !trial.replays.is_empty());
        let answers = if is_replayed { ", and the same answers to the same replies" } else { "" };
        report.ok(Topic::Seeds, format!("one seed gives one start{answers}"));
    }
    for (name, _) in &unseen {
        let seen = format!(
            "cannot tell whether `{name}` uses its seed: its tasks open alike, and no reply drew an answer that could \
             show what they hide"
        );
        report.warn(
            Topic::Seeds,
            seen,
            "Give --reply a valid reply whose answer depends on the task, such as a guess.",
        );
    }
    if let [(_, first), (_, second), ..] = same[..]
        && !are_alike(&[first[0], second[0]])
    {
        let names = Vec::from_iter(same.iter().map(|(name, _)| format!("`{name}`"))).join(", ");
        let advice = "Its copies count once, and no score on it is held out. Set train_tasks and eval_tasks to 1 to play \
                      it once, or give a scenario train_tasks = 0 to hold it out.";
        report.warn(Topic::Seeds, format!("each of {names} is one task, whatever its seed"), advice);
    } else if let Some((name, trials)) = same.first() {
        let advice = "The run would train and evaluate on one task. Draw the task from the seed, or list several \
                      scenarios of one task each.";
        report.fault(Topic::Seeds, format!("{} different seeds of `{name}` give the same task", trials.len()), advice);
    }
    if same.is_empty() && unseen.is_empty() && !may_be_luck && !comparable.is_empty() {
        report.ok(Topic::Seeds, "different seeds give different tasks");
    }
}

fn open_alike(trials: &[&Trial]) -> bool {
    trials.iter().map(|trial| opening(trial)).collect::<BTreeSet<_>>().len() == 1
}

/// Whether its policy owes nothing to chance, so that its episodes can be compared across tasks.
fn is_fixed(played: &&Played) -> bool {
    !played.policy.is_random() && !matches!(played.policy, Policy::RepeatFirst(_))
}

/// Tasks that open alike may still hide different things, so how the same policies fare on them counts too.
pub fn are_alike(trials: &[&Trial]) -> bool {
    let Some((first, others)) = trials.split_first() else { return false };
    let fares_alike = |other: &&Trial| {
        first.episodes.iter().filter(is_fixed).all(|own| {
            other.find(|it| *it == own.policy).is_none_or(|it| own.replies == it.replies && course(own).eq(course(it)))
        })
    };
    open_alike(trials) && others.iter().all(fares_alike)
}

/// Whether some play got far enough for anything hidden to show. An environment may turn a reply down in words alone,
/// so being parsed is not enough: the play must be the heuristic's, or be paid unlike other play, or be a sample that
/// is answered unlike a blind reply.
fn is_probed(trial: &Trial) -> bool {
    let valid = || trial.episodes.iter().filter(|played| played.is_valid() && !played.policy.is_broken());
    valid().filter(is_fixed).any(|played| match played.policy {
        Policy::Own(_) => true,
        _ if valid().any(|other| other.rewards != played.rewards) => true,
        Policy::Samples(_) => trial.find(Policy::is_random).is_some_and(|blind| says_more(played, blind)),
        _ => false,
    })
}

/// Whether `played` was told a word that `blind` was not, other than an echo of its own replies.
fn says_more(played: &Played, blind: &Played) -> bool {
    fn words<'a>(texts: impl Iterator<Item = &'a String>) -> BTreeSet<&'a str> {
        texts.flat_map(|text| text.split(|c: char| c.is_whitespace() || c.is_ascii_punctuation())).collect()
    }
    fn told(played: &Played) -> BTreeSet<&str> {
        words(played.answers.iter().flat_map(|answer| &answer.messages).map(|message| &message.content))
    }
    let said = words(played.replies.iter().flatten().map(|reply| &reply.text));
    told(played).difference(&told(blind)).any(|word| !word.is_empty() && !said.contains(word))
}

/// Opens held-out tasks, and looks for them among the training ones.
pub async fn judge_held_out(server: &Server, scenarios: &[Scenario], trials: &[Trial], report: &mut Report) {
    if timeout(server.patience, compare_splits(server, scenarios, trials, report)).await.is_err() {
        let seen = "held-out tasks were too slow to start for all to be compared";
        report.warn(Topic::Seeds, seen, "Raise env.timeout_seconds.");
    }
}

async fn compare_splits(server: &Server, scenarios: &[Scenario], trials: &[Trial], report: &mut Report) {
    let (mut compared, mut leaks) = (0, false);
    for (name, trials) in trials::by_scenario(trials) {
        let Some(scenario) = scenarios.iter().find(|scenario| scenario.name == name) else { continue };
        let seeds = trials::spread(scenario.eval_tasks, FEWEST_TASKS as u64);
        let twin_seeds: Vec<_> = seeds.iter().copied().filter(|&seed| seed < scenario.train_tasks).collect();
        let both = async {
            Ok((open(server, name, Split::Eval, &seeds).await?, open(server, name, Split::Train, &twin_seeds).await?))
        };
        let (held_out, twins) = match both.await {
            Ok(both) => both,
            Err(status) => {
                let seen = format!("a task of `{name}` cannot start: {}", net::explain(&status));
                return report.fault(Topic::Seeds, seen, "Serve every seed below the counts that both splits declare.");
            }
        };
        let trained: Vec<_> = trials.iter().filter_map(|trial| opening(trial)).chain(twins.clone()).collect();
        // Openings that are all alike say nothing of the tasks behind them.
        if trained.iter().all(|other| Some(other) == trained.first()) {
            continue;
        }
        compared += held_out.len();
        let Some(shared) = held_out.iter().find(|opening| trained.contains(opening)) else { continue };
        leaks = true;
        if twins.len() > 2 && twins.iter().zip(&held_out).all(|(twin, own)| twin == own) {
            let advice = "Evaluation would measure memory. Draw a task from its split as well as its seed.";
            report.fault(Topic::Seeds, format!("the held-out tasks of `{name}` are its training tasks"), advice);
        } else {
            let seen = format!("a held-out task of `{name}` opens like a training one: {}", quote(shared));
            report.warn(Topic::Seeds, seen, "If they are the same task, take it out of one split.");
        }
    }
    if compared > 0 && !leaks {
        report.ok(Topic::Seeds, format!("{compared} held-out tasks differ from the training tasks that were tried"));
    }
}

async fn open(server: &Server, scenario: &str, split: Split, seeds: &[u64]) -> Result<Vec<String>, Status> {
    let mut openings = Vec::new();
    for &seed in seeds {
        let task = Task { scenario: scenario.into(), split: split.into(), seed };
        let (stream, opening) = server.start(&task).await?;
        stream.close().await;
        openings.push(content(&opening));
    }
    Ok(openings)
}
