//! Whether rewards are there, and tell one way of playing from another.

use troupe_environment::Offer;
use troupe_proto::Description;
use troupe_settings::Settings;

use crate::{
    policy::{Played, Policy},
    report::{Level, Report, Topic},
    trials::{self, Trial},
};

pub fn judge(trials: &[Trial], description: &Description, settings: &Settings, report: &mut Report) {
    // A penalty for malformed replies, such as the OpenEnv bridge adds, must not stand in for the task's reward.
    let any_valid = trials::episodes(trials).any(Played::is_valid);
    let episodes = trials::episodes(trials).filter(|played| played.is_valid() || !any_valid);
    let (count, unscored) = (episodes.clone().count(), episodes.clone().filter(|it| it.total.is_none()).count());
    let advice = "A missing reward is not 0, and teaches nothing. Score every episode, also one that \
                  sampling.max_turns ends. For an OpenEnv server, name the field that holds the reward in env.options.";
    if unscored == count {
        return report.fault(Topic::Rewards, format!("none of {count} episodes had a reward"), advice);
    } else if episodes.clone().all(Played::is_only_penalized) {
        let seen = "cannot tell whether there are any: no play was valid, and all it earned was the `format` penalty";
        return report.warn(Topic::Rewards, seen, "Give --reply a valid reply.");
    } else if let Some(Played { policy, .. }) = episodes.clone().find(|played| played.total.is_none()) {
        report.warn(Topic::Rewards, format!("{unscored} of {count} episodes had no reward, as after {policy}"), advice);
    }

    let scenarios = trials::by_scenario(trials);
    let varies = |trial: &&Trial| differ(comparable(trial).filter_map(|played| played.total));
    let flat: Vec<_> = scenarios.iter().filter(|(_, trials)| !trials.iter().any(varies)).collect();
    for (name, trials) in &flat {
        let (level, advice) = explain_flat(trials, description, settings);
        let reward = trials.iter().flat_map(|trial| comparable(trial)).find_map(|played| played.total);
        let reward = reward.map_or("missing".into(), |reward| format!("{:.3}", reward + 0.0));
        let seen = format!("on each task of `{name}`, every valid policy got the same reward, such as {reward}");
        report.add(level, Topic::Rewards, seen, advice);
    }
    if flat.len() < scenarios.len() {
        let totals = episodes.filter_map(|played| played.total);
        let (low, high) = (totals.clone().fold(f64::MAX, f64::min), totals.fold(f64::MIN, f64::max));
        let varied = trials.iter().filter(varies).count();
        let seen =
            format!("from {low:.3} to {high:.3}; they vary with the replies on {varied} of {} tasks", trials.len());
        report.ok(Topic::Rewards, seen);
    }
}

/// The valid episodes, if they were played in more than one way, and otherwise all.
fn comparable(trial: &Trial) -> impl Iterator<Item = &Played> {
    let has_choice = differ(trial.episodes.iter().filter(|played| played.is_valid()).map(|played| &played.replies));
    trial.episodes.iter().filter(move |played| played.is_valid() || !has_choice)
}

fn differ<T: PartialEq>(mut values: impl Iterator<Item = T>) -> bool {
    values.next().is_some_and(|first| values.any(|value| value != first))
}

/// Blind policies all fail a hard question, which is no fault. It is one only if some reply should have done better.
fn explain_flat(trials: &[&Trial], description: &Description, settings: &Settings) -> (Level, &'static str) {
    let mut episodes = trials.iter().flat_map(|trial| comparable(trial));
    let scored = |trial: &&Trial| differ(comparable(trial).map(|it| &it.rewards).filter(|it| !it.is_empty()));
    let names = &description.reward_names;
    let weightless = !names.is_empty() && names.iter().all(|name| settings.env.reward_weights.get(name) == Some(&0.0));
    if weightless || (!settings.env.reward_weights.is_empty() && trials.iter().any(scored)) {
        return (
            Level::Fault,
            "The weights cancel the rewards, so every group would be uniform. Change env.reward_weights.",
        );
    }
    let tried_everything = |trial: &&Trial| {
        let Some(Played { opening, .. }) = trial.episodes.first() else { return false };
        let choices = Offer { tools: &[], choices: &description.choices, observation: opening }.choices().len();
        let is_choice = |played: &&Played| matches!(played.policy, Policy::Repeat(_)) && played.answers.len() == 1;
        choices > 0 && trial.episodes.iter().filter(is_choice).count() == choices
    };
    let should_differ = |played: &Played| {
        played.policy == Policy::HEURISTIC || (played.policy == Policy::Malformed && played.total > Some(0.0))
    };
    if trials.iter().any(|trial| trial.is_complete)
        && (episodes.any(should_differ) || trials.iter().all(tried_everything))
    {
        (Level::Fault, "Every group would be uniform. Make the reward depend on the replies.")
    } else {
        let advice = "That is expected where blind play cannot succeed. Confirm with `learner eval` that the model \
                      sometimes does; if not, ease the tasks or give partial credit.";
        (Level::Warning, advice)
    }
}
