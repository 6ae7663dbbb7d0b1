//! How many actors the run can really use, from what its latest steps cost. It is what an autoscaler follows.
//!
//! An episode's time has a part that actors share out, its tokens, and a part that no number of them shortens: the
//! environment, and one pass for each token of a reply. Neither depends on how many actors there are now, so following
//! the answer does not move it.

use std::time::Duration;

use troupe_episode::Episode;

/// Where the learner must wait for episodes anyway, a step may take this many times as long as with endless actors.
const TOLERANCE: f64 = 1.25;
/// The weight of the latest step in the averages.
const FRESHNESS: f64 = 0.3;

/// What a step costs, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Cost {
    /// Of the learner, from having the episodes to publishing the version.
    learner: f64,
    /// Of engines, on tokens.
    shared: f64,
    /// The time that cannot be shared: of the longest episode, and of all of them.
    longest: f64,
    unshared: f64,
}

impl Cost {
    /// That of playing `episodes`, whose timings have been checked.
    pub fn of<'a>(episodes: impl Iterator<Item = &'a Episode>) -> Self {
        episodes.filter_map(|episode| episode.timing).fold(Self::default(), |cost, timing| {
            let alone = timing.start + timing.steps + timing.passes;
            let (shared, unshared) = (cost.shared + timing.tokens, cost.unshared + alone);
            Self { shared, longest: cost.longest.max(alone), unshared, ..cost }
        })
    }
}

#[derive(Default)]
pub(super) struct Demand(Option<Cost>);

impl Demand {
    /// Takes in a step, whose episodes cost `played` and took the learner `training`.
    pub fn observe(&mut self, played: Cost, training: Duration) {
        let new = Cost { learner: training.as_secs_f64(), ..played };
        let old = self.0.unwrap_or(new);
        let mix = |part: fn(&Cost) -> f64| part(&old) + FRESHNESS * (part(&new) - part(&old));
        self.0 = Some(Cost {
            learner: mix(|cost| cost.learner),
            shared: mix(|cost| cost.shared),
            longest: mix(|cost| cost.longest),
            unshared: mix(|cost| cost.unshared),
        });
    }

    /// The fewest actors that keep the run at its pace, if each plays `capacity` episodes and `steps` steps may be open.
    /// It is unknown until a step has been seen.
    pub fn actors(&self, steps: u64, capacity: f64) -> Option<u64> {
        let (Cost { learner, shared, longest, unshared }, steps) = (self.0?, steps as f64);
        // A step's slots open `steps` periods before it is published, and it is played and trained in that time.
        let period = learner.max(TOLERANCE * (longest + learner) / steps);
        let to_play = steps * period - learner;
        // Meanwhile the actors also play the other steps that are open.
        let to_be_prompt = shared * (to_play / period).max(1.0) / (to_play - longest);
        let to_keep_up = (shared + unshared / capacity) / period.min(to_play);
        Some((to_be_prompt.max(to_keep_up).ceil() as u64).max(1))
    }
}

#[cfg(test)]
mod tests {
    use troupe_episode::Timing;

    use super::*;

    /// For steps of 128 episodes, each with `tokens` seconds to share and `alone` not to.
    fn demand(learner: f64, tokens: f64, alone: f64) -> Demand {
        let timing = Timing { tokens, steps: alone / 2.0, passes: alone / 2.0, model: 1e4, start: 0.0 };
        let (episode, mut demand) = (Episode { timing: Some(timing), ..Episode::default() }, Demand::default());
        demand.observe(Cost::of([&episode; 128].into_iter()), Duration::from_secs_f64(learner));
        demand
    }

    /// The mean period of a run like that of [`demand`], on actors that share their time among the open episodes.
    fn simulate(learner: f64, tokens: f64, alone: f64, steps: usize, actors: u64) -> f64 {
        const TICK: f64 = 0.01;
        let (mut open, mut training, mut published) = (vec![0.0; steps], None, Vec::new());
        for tick in 0.. {
            let playing = open.iter().filter(|&&done| done < 1.0).count() as f64;
            open.iter_mut().for_each(|done| *done += TICK / (alone + tokens * 128.0 * playing / actors as f64));
            training = training.or((open[0] >= 1.0).then_some(learner)).map(|left: f64| left - TICK);
            if training.take_if(|left| *left <= 0.0).is_some() {
                open.remove(0);
                open.push(0.0);
                published.push(f64::from(tick) * TICK);
            }
            if published.len() > 60 {
                break;
            }
        }
        (published[60] - published[20]) / 40.0
    }

    #[test]
    fn that_many_actors_keep_the_pace_and_half_as_many_do_not() {
        for (learner, tokens, alone, steps) in
            [(4.0, 1.0, 1.0, 5), (4.0, 1.0, 1.0, 1), (4.0, 1.0, 3.0, 2), (1.0, 0.5, 30.0, 5), (2.0, 1.0, 7.0, 5)]
        {
            let wanted = demand(learner, tokens, alone).actors(steps as u64, 1e6).unwrap();
            let period = |actors| simulate(learner, tokens, alone, steps, actors);
            let best = period(1 << 40);
            assert!(period(wanted) <= 1.01 * TOLERANCE * best, "{wanted} are too few: {} > {best}", period(wanted));
            assert!(period(wanted / 2) >= 1.15 * best, "{wanted} are too many: {} ≈ {best}", period(wanted / 2));
        }
    }

    #[test]
    fn a_slow_learner_or_a_slow_environment_wants_few() {
        assert_eq!(Demand::default().actors(5, 64.0), None);
        assert_eq!(demand(4.0, 1.0, 0.0).actors(5, 64.0), Some(32));
        assert_eq!(demand(200.0, 1.0, 1.0).actors(5, 64.0), Some(1));
        // Only seats are needed: most of the 640 episodes that are open.
        assert_eq!(demand(0.1, 0.0, 100.0).actors(5, 64.0), Some(8));
        assert_eq!(demand(0.0, 0.0, 0.0).actors(1, 64.0), Some(1));
    }

    #[test]
    fn one_odd_step_moves_it_only_part_of_the_way() {
        let mut demand = demand(4.0, 1.0, 0.0);
        demand.observe(Cost::default(), Duration::from_secs(4));
        assert_eq!(demand.actors(5, 64.0), Some(23));
    }
}
