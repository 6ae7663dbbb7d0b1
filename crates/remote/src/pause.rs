//! Waiting for a server that is down or busy.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use parking_lot::Mutex;
use tracing::warn;

const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(5))
    .with_jitter();
/// About three seconds of pauses.
const BRIEF: usize = 5;
/// The most that a server may ask for, in case it is wrong.
const LONGEST_ASKED: Duration = Duration::from_secs(600);
const REMIND_EVERY: Duration = Duration::from_secs(30);

/// How long an outage is waited out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// As a run does: it pauses.
    Endless,
    /// For a command that a person is waiting on.
    Brief,
}

/// The problem with which patience ran out.
pub struct Outage(pub String);

/// When a server's trouble was last logged. Every call that waits has the same.
#[derive(Default)]
pub struct Reminder(Mutex<Option<Instant>>);

/// The pauses between the attempts at one call.
pub struct Pauses<'a>(ExponentialBackoff, &'a Reminder);

impl<'a> Pauses<'a> {
    /// The first is the shortest.
    pub fn new(patience: Patience, reminder: &'a Reminder) -> Self {
        let pauses =
            if patience == Patience::Brief { PAUSES.with_max_times(BRIEF) } else { PAUSES.without_max_times() };
        Self(pauses.build(), reminder)
    }

    /// Sleeps after `problem`, for at least as long as the server `asked`, unless patience has run out.
    pub async fn after(&mut self, problem: String, asked: Duration) -> Result<(), Outage> {
        let Some(pause) = self.0.next() else { return Err(Outage(problem)) };
        {
            let mut told = self.1.0.lock();
            if told.is_none_or(|told| told.elapsed() >= REMIND_EVERY) {
                *told = Some(Instant::now());
                warn!("{problem}; waiting, and trying again");
            }
        }
        tokio::time::sleep(pause.max(asked.min(LONGEST_ASKED))).await;
        Ok(())
    }
}
