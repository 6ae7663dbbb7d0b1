//! How much better than its group each episode did.

use troupe_episode::{
    reward::is_uniform,
    stats::{deviation, mean},
};
use troupe_settings::ScaleRewards;

/// Keeps a nearly uniform group's advantages bounded.
const DEVIATION_FLOOR: f64 = 1e-4;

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
