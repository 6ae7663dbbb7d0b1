//! From named rewards to advantages. A missing reward is never read as zero.

use std::collections::BTreeMap;

use troupe_proto::{Episode, Turn};
use troupe_settings::ScaleRewards;

/// Keeps a nearly uniform group's advantages bounded.
const DEVIATION_FLOOR: f64 = 1e-4;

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

/// The KL divergence from the sampler to the learner, from each sampled token's log-ratio of the second to the first.
/// It is unbiased like the plain mean, but never negative and far less noisy. NaN if there are none.
pub fn divergence(log_ratios: impl IntoIterator<Item = f64>) -> f64 {
    mean(log_ratios.into_iter().map(|gap| gap.exp_m1() - gap)).unwrap_or(f64::NAN)
}

/// Whether no episode of a group did better than another.
pub fn is_uniform(rewards: impl IntoIterator<Item = Option<f64>>) -> bool {
    let mut rewards = rewards.into_iter().flatten();
    rewards.next().is_none_or(|first| rewards.all(|reward| reward == first))
}

/// The mean of `values`, if there are any.
pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// The sample standard deviation of `values`, if there are two.
pub fn deviation(values: impl Iterator<Item = f64> + Clone) -> Option<f64> {
    let (centre, count) = (mean(values.clone())?, values.clone().count());
    (count > 1).then(|| (values.map(|value| (value - centre).powi(2)).sum::<f64>() / (count - 1) as f64).sqrt())
}

/// Each episode's advantage over its group.
pub(super) fn advantages(groups: &[Vec<Option<f64>>], scaling: ScaleRewards) -> Vec<Vec<f64>> {
    let batch_deviation = deviation(groups.iter().flatten().flatten().copied());
    let of_group = |rewards: &Vec<Option<f64>>| {
        let present = rewards.iter().flatten().copied();
        // Equal rewards can differ from their rounded mean, and the floor would magnify that.
        let centre = mean(present.clone()).filter(|_| !is_uniform(rewards.iter().copied()));
        let scale = match scaling {
            ScaleRewards::Group => deviation(present).unwrap_or(0.0) + DEVIATION_FLOOR,
            ScaleRewards::Batch => batch_deviation.unwrap_or(0.0) + DEVIATION_FLOOR,
            ScaleRewards::None => 1.0,
        };
        rewards
            .iter()
            .map(|reward| reward.zip(centre).map_or(0.0, |(reward, centre)| (reward - centre) / scale))
            .collect()
    };
    groups.iter().map(of_group).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(rewards: &[Option<f64>]) -> Vec<f64> {
        advantages(&[rewards.to_vec()], ScaleRewards::Group).remove(0)
    }

    #[test]
    fn a_missing_reward_neither_gains_nor_moves_the_baseline() {
        assert_eq!(of(&[Some(1.0), None, Some(1.0), Some(1.0)]), [0.0; 4]);
        assert_eq!(of(&[None, None]), [0.0; 2]);
        assert_eq!(of(&[None, Some(3.0)]), [0.0; 2]);
        assert_eq!(of(&[Some(1.0), Some(0.0), None]), [&of(&[Some(1.0), Some(0.0)])[..], &[0.0]].concat());
    }

    #[test]
    fn equal_rewards_give_exactly_zero_and_one_outlier_stays_bounded() {
        assert_eq!(of(&[Some(0.35); 8]), [0.0; 8]);
        assert_eq!(of(&[Some(0.1); 3]), [0.0; 3]);
        let advantages = of(&[&[Some(0.35); 7][..], &[Some(0.0)]].concat());
        assert!((advantages[7] + 7.0 / 8f64.sqrt()).abs() < 0.003, "{advantages:?}");
    }
}
