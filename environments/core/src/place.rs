//! How an environment with few sessions orders the episodes that wait for one, and says that they are waiting.

use tokio::sync::watch;

use crate::metrics::METRICS;

/// An episode's place in the queue. The default is at its front, for a client that cannot wait long.
#[derive(Clone, Debug, Default)]
pub struct Place {
    rank: u64,
    /// How many [`Waiting`]s there are.
    waits: watch::Sender<usize>,
}

/// While this lives, the client is told that its episode is waiting, and so does not time it out.
#[derive(Debug)]
#[must_use]
pub struct Waiting(watch::Sender<usize>);

impl Place {
    /// The place of an episode whose group has `rank`.
    pub fn new(rank: u64) -> Self {
        Self { rank, ..Self::default() }
    }

    /// Older groups have lower ranks, and go first.
    pub fn rank(&self) -> u64 {
        self.rank
    }

    /// Begins a wait. The environment must itself give up on whatever could last for ever.
    pub fn wait(&self) -> Waiting {
        self.waits.send_modify(|waits| {
            METRICS.waiting_episodes.inc_by(i64::from(*waits == 0));
            *waits += 1;
        });
        Waiting(self.waits.clone())
    }

    /// Returns as soon as the episode is waiting.
    pub async fn until_waiting(&self) {
        // The sender is here, so this cannot fail.
        drop(self.waits.subscribe().wait_for(|&waits| waits > 0).await);
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.send_modify(|waits| {
            *waits -= 1;
            METRICS.waiting_episodes.dec_by(i64::from(*waits == 0));
        });
    }
}
