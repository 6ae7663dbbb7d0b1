//! From named rewards to one. A missing reward is never read as zero.

use std::collections::BTreeMap;

use crate::{Episode, Turn};

/// Well below where the sum of a step's squared rewards overflows.
const LARGEST: f64 = 1e100;

/// The reward that ranks an abandoned episode below those that played.
pub const GIVING_UP: &str = "giving_up";

/// What an abandoned episode that earned `own` comes to, where the worst that played earned `worst`.
pub fn after_giving_up(own: Option<f64>, worst: f64) -> f64 {
    own.filter(|&own| own < worst).unwrap_or(worst - 1.0)
}

/// Charges each abandoned episode of a group whatever puts it below all that played. No fixed penalty could, since
/// an environment does not say how much play can lose.
pub fn charge_giving_up(group: &mut [&mut Episode], weights: &BTreeMap<String, f64>) {
    let played = group.iter().filter(|episode| !episode.abandoned).filter_map(|episode| total(episode, weights));
    let Some(worst) = played.reduce(f64::min) else { return };
    for episode in group.iter_mut().filter(|episode| episode.abandoned) {
        let own = total(episode, weights);
        let due = after_giving_up(own, worst);
        if let Some(turn) = episode.turns.last_mut().filter(|_| Some(due) != own) {
            turn.rewards.insert(GIVING_UP.into(), due - own.unwrap_or(0.0));
        }
    }
}

/// A named reward that is too large to take a deviation of, alone or with its weight.
pub fn outsized<'a>(episode: &'a Episode, weights: &BTreeMap<String, f64>) -> Option<(&'a str, f64)> {
    let mut rewards = episode.turns.iter().flat_map(|turn| &turn.rewards).map(|(name, &reward)| (&**name, reward));
    rewards
        .find(|(name, reward)| reward.abs() * weights.get(*name).map_or(1.0, |weight| weight.abs().max(1.0)) > LARGEST)
}

/// Each named reward that the episode earned, summed over its turns.
pub fn named(episode: &Episode) -> BTreeMap<&str, f64> {
    let mut sums = BTreeMap::new();
    for (name, reward) in episode.turns.iter().flat_map(|turn| &turn.rewards) {
        *sums.entry(name.as_str()).or_default() += reward;
    }
    sums
}

/// The weighted sum of the episode's named rewards. `None` if it has none.
pub fn total(episode: &Episode, weights: &BTreeMap<String, f64>) -> Option<f64> {
    named(episode).into_iter().map(|(name, reward)| weights.get(name).unwrap_or(&1.0) * reward).reduce(|a, b| a + b)
}

/// The weighted sum of what one turn earned.
pub fn of_turn(turn: &Turn, weights: &BTreeMap<String, f64>) -> f64 {
    turn.rewards.iter().map(|(name, reward)| weights.get(name).unwrap_or(&1.0) * reward).sum()
}

/// Whether no episode of a group did better than another.
pub fn is_uniform(rewards: impl IntoIterator<Item = Option<f64>>) -> bool {
    let mut rewards = rewards.into_iter().flatten();
    rewards.next().is_none_or(|first| rewards.all(|reward| reward == first))
}
