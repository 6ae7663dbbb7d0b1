//! Scorers read a finished group, and add named rewards: the environment's own, that of `[scorer]`, and the judge.
//!
//! A scorer's failure is tried again, and is never a score. It must not know the ledger, the algorithm or any token.

mod judge;
mod served;

use std::{sync::Arc, time::Instant};

use futures_util::future::select_all;
use troupe_environment::Servers;
use troupe_episode::{Fingerprint, Scoring, reward};
use troupe_input::InputError;
use troupe_proto::{Description, Score, Task, Transcript};
use troupe_remote::Outage;
pub use troupe_remote::Patience;
use troupe_service::Credentials;
use troupe_settings::RunFile;

pub use self::judge::{Judge, REWARD as JUDGE, read_verdict};
use self::served::Served;

/// The episodes of one task.
#[derive(Clone, Debug)]
pub struct Group {
    /// What they played.
    pub task: Task,
    /// Fixes the order in which a judge sees them.
    pub seed: u64,
    /// Never empty.
    pub episodes: Vec<Transcript>,
}

/// Why a group has no scores.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Miss {
    /// This one cannot be scored, though others may be.
    Failed(String),
    /// The run's input is wrong, so that none can.
    Refused(String),
}

impl From<Outage> for Miss {
    fn from(Outage(problem): Outage) -> Self {
        Self::Failed(problem)
    }
}

impl From<Miss> for anyhow::Error {
    fn from(miss: Miss) -> Self {
        match miss {
            Miss::Failed(reason) => anyhow::anyhow!(reason),
            Miss::Refused(reason) => InputError(reason).into(),
        }
    }
}

/// A run's scorers. Each sees the rewards of those before it.
#[derive(Default)]
pub struct Scorers {
    served: Vec<Served>,
    /// It comes last.
    pub judge: Option<Judge>,
}

impl Scorers {
    /// Finds those of `run`, whose environment is `described`, and is at `env` unless this process has it.
    /// It adds their rewards to the description, and makes its fingerprint cover them.
    pub async fn find(
        run: &RunFile,
        env: Option<&Arc<Servers>>,
        described: &mut Description,
        credentials: &Credentials,
        patience: Patience,
    ) -> anyhow::Result<Self> {
        let judge = Judge::new(run)?;
        let mut served = Vec::from_iter(
            env.filter(|_| described.has_scorer).map(|servers| Served::new(Arc::clone(servers), described.clone())),
        );
        if let Some(servers) = Servers::of_scorer(run, credentials).await? {
            let key = servers.key;
            let scorer = Served::describe(servers, patience).await.map_err(|problem| run.error(key, problem))?;
            extend(described, &scorer.description).map_err(|problem| run.error(key, problem))?;
            served.push(scorer);
        }
        if let Some(judge) = &judge {
            extend(described, &judge.describe()).map_err(|problem| run.error("judge", problem))?;
        }
        Ok(Self { served, judge })
    }

    /// Whether episodes have all their rewards when they end.
    pub fn is_empty(&self) -> bool {
        self.served.is_empty() && self.judge.is_none()
    }

    /// Whether there is any but a judge.
    pub fn has_served(&self) -> bool {
        !self.served.is_empty()
    }

    /// What all of them give each episode, and what that took.
    pub async fn score(&self, mut group: Group, patience: Patience) -> (Result<Vec<Score>, Miss>, Scoring) {
        let (began, mut taken) = (Instant::now(), Scoring::default());
        let scoring = async {
            let mut scores = self.score_served(&mut group, patience).await?;
            if let Some(judge) = &self.judge {
                add(&mut scores, judge.score(&group, patience, &mut taken).await?);
            }
            Ok(scores)
        };
        (scoring.await, Scoring { seconds: began.elapsed().as_secs_f64(), ..taken })
    }

    /// What all but the judge give each episode. They are also credited to it.
    pub async fn score_served(&self, group: &mut Group, patience: Patience) -> Result<Vec<Score>, Miss> {
        let mut sums = vec![Score::default(); group.episodes.len()];
        for scorer in &self.served {
            let scores = scorer.score(group, patience).await?;
            for (episode, score) in group.episodes.iter_mut().zip(&scores) {
                episode.credit(score);
            }
            add(&mut sums, scores);
        }
        Ok(sums)
    }

    /// Returns if a server that was started for one of them has crashed for good.
    pub async fn failure(&self) -> InputError {
        match &self.served[..] {
            [] => std::future::pending().await,
            served => select_all(served.iter().map(|scorer| Box::pin(scorer.servers.failure()))).await.0,
        }
    }
}

fn extend(described: &mut Description, scorer: &Description) -> Result<(), String> {
    let is_taken = |name: &&String| described.reward_names.contains(name) || *name == reward::GIVING_UP;
    if let Some(name) = scorer.reward_names.iter().find(is_taken) {
        return Err(format!("its reward `{name}` has the name of one that the run has already; rename one of them"));
    }
    described.reward_names.extend_from_slice(&scorer.reward_names);
    described.opaque |= scorer.opaque;
    described.fingerprint += &format!("+{}", Fingerprint::default().add(&scorer.fingerprint).finish());
    Ok(())
}

/// No two scorers share a reward's name.
fn add(sums: &mut [Score], scores: Vec<Score>) {
    for (sum, Score { rewards, metrics, reasons }) in sums.iter_mut().zip(scores) {
        sum.rewards.extend(rewards);
        sum.metrics.extend(metrics);
        sum.reasons.extend(reasons);
    }
}
