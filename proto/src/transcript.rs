//! What a scorer reads of an episode, and what it adds.

use std::collections::BTreeMap;

use crate::{Episode, Exchange, Observation, Reply, Score, Transcript};

impl Transcript {
    /// An episode that has had only its `opening`.
    pub fn new(opening: &Observation) -> Self {
        let Observation { messages: prompt, metrics, expected, .. } = opening.clone();
        Self { prompt, metrics, expected, ..Self::default() }
    }

    /// Adds the `answer` to a `reply` or, with none, what was still due when a limit ended the episode.
    pub fn push(&mut self, reply: Option<Reply>, answer: &Observation) {
        self.turns.extend(reply.map(|reply| Exchange { reply: Some(reply.parted()), observation: Vec::new() }));
        self.turns.last_mut().into_iter().for_each(|turn| turn.observation.extend(answer.shown()));
        add(&mut self.rewards, &answer.rewards);
        self.metrics.extend(answer.metrics.clone());
        self.memo.clone_from(&answer.memo);
    }

    /// Adds what a scorer gave.
    pub fn credit(&mut self, score: &Score) {
        add(&mut self.rewards, &score.rewards);
        self.metrics.extend(score.metrics.clone());
    }
}

impl From<&Episode> for Transcript {
    fn from(episode: &Episode) -> Self {
        let mut rewards = BTreeMap::new();
        episode.turns.iter().for_each(|turn| add(&mut rewards, &turn.rewards));
        let turns = episode.turns.iter();
        Self {
            prompt: episode.prompt.clone(),
            turns: turns
                .map(|turn| Exchange { reply: turn.reply.clone(), observation: turn.observation.clone() })
                .collect(),
            rewards,
            metrics: episode.metrics.clone(),
            expected: episode.expected.clone(),
            memo: episode.memo.clone(),
        }
    }
}

fn add(sums: &mut BTreeMap<String, f64>, rewards: &BTreeMap<String, f64>) {
    rewards.iter().for_each(|(name, reward)| *sums.entry(name.clone()).or_default() += reward);
}
