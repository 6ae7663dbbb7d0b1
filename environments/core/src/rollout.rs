//! Plays episodes in this process, with no model: how an environment's tests show that it rewards the right thing.

use std::collections::BTreeMap;

use troupe_proto::{Baseline, Observation, Reply, Split, Task, Transcript};

use crate::{EnvError, Environment, Episode, Rng};

/// One episode, as the environment saw it.
#[derive(Clone, Debug, PartialEq)]
pub struct Rollout {
    /// The first observation.
    pub opening: Observation,
    /// Each reply and its answer.
    pub turns: Vec<(Reply, Observation)>,
    /// Each named reward, summed.
    pub rewards: BTreeMap<String, f64>,
    /// The last value of each metric.
    pub metrics: BTreeMap<String, f64>,
    /// The same, for a scorer.
    pub transcript: Transcript,
}

impl Rollout {
    /// The sum of all rewards, each at weight 1.
    pub fn total(&self) -> f64 {
        self.rewards.values().sum()
    }

    /// The observation that the next reply answers.
    pub fn latest(&self) -> &Observation {
        self.turns.last().map_or(&self.opening, |(_, observation)| observation)
    }

    /// The observation whose tools the next reply may call.
    pub fn offer(&self) -> &Observation {
        if self.opening.call.is_some() { self.latest() } else { &self.opening }
    }

    fn book(&mut self, reply: Option<&Reply>, observation: &Observation) {
        self.transcript.push(observation.baseline_reply.as_ref().or(reply).cloned(), observation);
        for (name, reward) in &observation.rewards {
            *self.rewards.entry(name.clone()).or_default() += reward;
        }
        self.metrics.extend(observation.metrics.clone());
    }
}

/// The held-out task `seed` of `scenario`.
pub fn held_out(scenario: &str, seed: u64) -> Task {
    Task { scenario: scenario.into(), split: Split::Eval.into(), seed }
}

/// Plays `task` until it is done, or until `policy` gives no reply, which ends it as a limit would.
pub async fn play(
    env: &dyn Environment,
    task: &Task,
    mut policy: impl FnMut(&Rollout, &mut dyn Episode) -> Option<Reply>,
) -> Result<Rollout, EnvError> {
    let (mut episode, opening) = env.start(task).await?;
    let (transcript, (turns, rewards, metrics)) = (Transcript::new(&opening), Default::default());
    let mut rollout = Rollout { opening, turns, rewards, metrics, transcript };
    while !rollout.latest().done {
        let Some(reply) = policy(&rollout, &mut *episode) else {
            rollout.book(None, &episode.finish().await?);
            break;
        };
        let observation = episode.step(reply.clone()).await?;
        rollout.book(Some(&reply), &observation);
        rollout.turns.push((reply, observation));
    }
    Ok(rollout)
}

/// Plays `task` to its end with one of the environment's own policies.
pub async fn play_baseline(env: &dyn Environment, task: &Task, policy: Baseline) -> Result<Rollout, EnvError> {
    let mut rng = Rng::new(troupe_episode::seed::derive("baseline", &[task.seed]));
    play(env, task, |_, episode| episode.baseline(policy, &mut rng)).await
}
