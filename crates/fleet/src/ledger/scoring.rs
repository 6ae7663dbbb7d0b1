//! A group between its last episode and its scores. It holds its slot meanwhile, so a scorer that is down pauses the run.

use troupe_episode::{GroupId, Scoring};
use troupe_proto::{Score, Task, Transcript};

use super::{Fatal, Ledger};
use crate::trails::Event;

/// A group that has been played.
#[derive(Debug)]
pub struct Unscored {
    /// Its name.
    pub id: GroupId,
    /// What it played.
    pub task: Task,
    /// For whatever a scorer draws. It depends only on the group's place in the run.
    pub seed: u64,
    /// In order.
    pub episodes: Vec<Transcript>,
}

/// What the scorers made of a group.
#[derive(Debug)]
pub enum Scored {
    /// One for each episode.
    Scores(Vec<Score>),
    /// They cannot score this one, for this reason.
    Failed(String),
    /// The run's input is wrong.
    Refused(String),
}

impl Ledger {
    pub(super) fn offer_to_scorers(&mut self, id: GroupId) {
        self.note(|| Event::Played(id));
        self.requeue(id);
        self.unscored.insert(id);
    }

    pub(crate) fn has_unscored(&self) -> bool {
        !self.unscored.is_empty()
    }

    /// The most urgent group that no scorer has been given yet.
    pub(crate) fn take_unscored(&mut self) -> Option<Unscored> {
        let id = self.unscored.pop_first()?;
        let group = self.groups.get_mut(&id)?;
        let episodes = group.seats.iter_mut().filter_map(|seat| seat.transcript.take()).collect();
        Some(Unscored { id, task: group.task.clone(), seed: self.rules.episode_seed(id, 0), episodes })
    }

    /// Books the outcome of a group from [`Self::take_unscored`]. A reward goes to an episode's last turn.
    pub(crate) fn record_scores(&mut self, id: GroupId, scored: Scored, taken: Scoring) {
        let Some(group) = self.groups.get_mut(&id).filter(|group| group.is_played()) else { return };
        group.scoring = Some(taken);
        match scored {
            Scored::Scores(scores) => {
                for ((episode, _), score) in group.seats.iter_mut().filter_map(|seat| seat.result.as_mut()).zip(scores)
                {
                    if let Some(turn) = episode.turns.last_mut() {
                        score
                            .rewards
                            .into_iter()
                            .for_each(|(name, reward)| *turn.rewards.entry(name).or_default() += reward);
                    }
                    episode.metrics.extend(score.metrics);
                    episode.reasons.extend(score.reasons);
                }
                self.complete(id);
            }
            Scored::Failed(reason) => {
                // Episodes that lack some of their rewards must count in no mean.
                group.seats.iter_mut().for_each(|seat| seat.result = None);
                self.drop_group(id, "unscored", &reason);
            }
            Scored::Refused(reason) => self.fatal = Some(Fatal::Refused(reason)),
        }
    }
}
