//! Hands each group that has been played to the run's scorers, and their scores back to the fleet.

use std::sync::Arc;

use anyhow::Context;
use tokio::task::JoinSet;
use troupe_fleet::{Fleet, Scored, Unscored};
use troupe_scorer::{Group, Miss, Patience, Scorers};

/// It returns only if a scorer is gone for good. Groups are scored side by side, each as soon as it is whole.
pub(crate) async fn run(fleet: Arc<Fleet>, scorers: Arc<Scorers>) -> anyhow::Result<()> {
    let mut scoring = JoinSet::new();
    loop {
        tokio::select! {
            Unscored { id, task, seed, episodes } = fleet.take_unscored() => {
                let scorers = Arc::clone(&scorers);
                scoring.spawn(async move { (id, scorers.score(Group { task, seed, episodes }, Patience::Endless).await) });
            }
            Some(done) = scoring.join_next() => {
                let (id, (scores, taken)) = done.context("a scorer crashed")?;
                let scored = match scores {
                    Ok(scores) => Scored::Scores(scores),
                    Err(Miss::Failed(reason)) => Scored::Failed(reason),
                    Err(Miss::Refused(reason)) => Scored::Refused(reason),
                };
                fleet.scored(id, scored, taken);
            }
            error = scorers.failure() => return Err(error.into()),
        }
    }
}
