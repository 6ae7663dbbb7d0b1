//! Finds actors whose log-probabilities keep disagreeing with the learner's more than their peers' do.
//!
//! Honest actors disagree too, through int8 and staleness, by an amount that depends on the run. So an actor is only
//! ever compared with others at the same staleness, and one that has no peers is never accused.

use std::{collections::BTreeMap, sync::Arc};

/// An actor gets a strike for a step in which it diverges this many times as much as its peers,
const RATIO: f64 = 10.0;
/// and by at least this many nats a token, below which it does no harm.
const FLOOR: f64 = 0.01;
/// A step without a strike takes one away.
const STRIKES: u32 = 6;
/// For how many steps a peer's divergence is compared with.
const PEER_STEPS: u64 = 8;
/// For how many steps the strikes of an actor that plays nothing are kept.
const STRIKE_STEPS: u64 = 1000;

type Name = Arc<str>;

/// One trained episode.
pub(super) struct Reading {
    pub actor: Name,
    pub staleness: u64,
    pub divergence: f64,
}

/// It goes by name, so an actor that dials again keeps its record.
#[derive(Default)]
pub(super) struct Auditor {
    /// By staleness, each actor's latest step and its median divergence in it.
    latest: BTreeMap<u64, BTreeMap<Name, (u64, f64)>>,
    /// With the step at which they last changed.
    strikes: BTreeMap<Name, (u64, u32)>,
}

impl Auditor {
    /// Takes in a step's episodes, and names each actor that should be quarantined, with the reason.
    pub fn observe(&mut self, step: u64, readings: impl IntoIterator<Item = Reading>) -> Vec<(Name, String)> {
        self.strikes.retain(|_, (changed, strikes)| *strikes > 0 && *changed + STRIKE_STEPS > step);
        let mut accused = Vec::new();
        for (actor, excess) in self.compare(step, readings) {
            let (changed, strikes) = self.strikes.entry(Arc::clone(&actor)).or_default();
            (*changed, *strikes) = (step, if excess.is_some() { *strikes + 1 } else { strikes.saturating_sub(1) });
            if let Some((own, peers)) = excess.filter(|_| *strikes >= STRIKES) {
                let reason = format!(
                    "in {strikes} steps its log-probabilities were over {RATIO} times as far from the learner's as its \
                     peers' were, in the last by {own:.2e} nats a token against {peers:.2e}"
                );
                accused.push((actor, reason));
            }
        }
        accused
    }

    /// Each actor that has peers in this step, with its divergence and theirs if its own is excessive.
    fn compare(
        &mut self,
        step: u64,
        readings: impl IntoIterator<Item = Reading>,
    ) -> BTreeMap<Name, Option<(f64, f64)>> {
        let mut divergences = BTreeMap::<_, Vec<f64>>::new();
        for Reading { actor, staleness, divergence } in readings {
            let divergence = if divergence.is_nan() { f64::INFINITY } else { divergence };
            divergences.entry((staleness, actor)).or_default().push(divergence);
        }
        for ((staleness, actor), mut own) in divergences {
            own.sort_by(f64::total_cmp);
            self.latest.entry(staleness).or_default().insert(actor, (step, own[own.len() / 2]));
        }

        let mut verdicts = BTreeMap::<_, Option<_>>::new();
        for actors in self.latest.values_mut() {
            actors.retain(|_, (seen, _)| *seen + PEER_STEPS > step);
            let mut ranked: Vec<_> = actors.iter().map(|(actor, &(seen, own))| (own, seen, actor)).collect();
            ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
            let middle = ranked.len().saturating_sub(1) / 2;
            for (place, &(own, seen, actor)) in ranked.iter().enumerate() {
                // The median of the others.
                let Some(&(peers, ..)) = ranked.get(middle + usize::from(place <= middle)) else { continue };
                if seen == step {
                    let verdict = verdicts.entry(Arc::clone(actor)).or_default();
                    *verdict = verdict.or((own > FLOOR.max(RATIO * peers)).then_some((own, peers)));
                }
            }
        }
        verdicts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first accusation in 40 steps of readings, each an actor, a staleness and a divergence.
    fn first_accused(readings: impl Fn(u64) -> Vec<(&'static str, u64, f64)>) -> Option<(u64, String)> {
        let mut auditor = Auditor::default();
        (1..=40).find_map(|step| {
            let reading =
                |(actor, staleness, divergence): (&str, _, _)| Reading { actor: actor.into(), staleness, divergence };
            let accused = auditor.observe(step, readings(step).into_iter().map(reading));
            accused.first().map(|(actor, _)| (step, actor.to_string()))
        })
    }

    #[test]
    fn an_actor_that_keeps_disagreeing_is_named() {
        for wrong in [0.05, f64::INFINITY, f64::NAN] {
            assert_eq!(first_accused(|_| vec![("a", 0, 0.002), ("b", 0, wrong)]), Some((6, "b".into())));
        }
        let in_turns = |step| vec![if step % 2 == 0 { ("a", 4, 0.5) } else { ("b", 4, 0.002) }];
        assert_eq!(first_accused(in_turns), Some((12, "a".into())));
    }

    #[test]
    fn a_peer_that_agrees_too_well_gets_nobody_accused() {
        assert_eq!(first_accused(|_| vec![("a", 0, 0.05), ("b", 0, 0.06), ("c", 0, 0.0)]), None);
    }

    #[test]
    fn solitude_staleness_small_errors_and_bad_moments_are_no_offence() {
        assert_eq!(first_accused(|_| vec![("a", 0, 9.0)]), None);
        assert_eq!(first_accused(|_| vec![("a", 0, 9.0), ("b", 0, 8.0)]), None);
        assert_eq!(first_accused(|_| vec![("a", 0, 0.001), ("b", 4, 0.5)]), None);
        assert_eq!(first_accused(|_| vec![("a", 0, 1e-7), ("b", 0, 0.005)]), None);
        assert_eq!(
            first_accused(|step| vec![("a", 0, 0.002), ("b", 0, if step % 2 == 0 { 1.0 } else { 0.002 })]),
            None
        );
        assert_eq!(first_accused(|_| vec![("a", 0, 0.002), ("b", 0, 0.002), ("b", 0, 0.002), ("b", 0, 7.0)]), None);
    }
}
