//! How long the engine's passes take. It is read without waiting for one to end.

use std::time::Duration;

use parking_lot::Mutex;

use crate::Counts;

/// What a pass costs, in seconds: a fixed part, and a part for each token in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    /// The shortest pass so far. More engines would not make a reply's tokens come faster than this.
    pub pass: f64,
    /// The rest of the time, by token. More engines would share it.
    pub token: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Meter(Mutex<Reading>);

#[derive(Debug, Default)]
struct Reading {
    counts: Counts,
    busy: Duration,
    shortest: Option<Duration>,
    /// `counts` and `busy` when they were last taken.
    taken: (Counts, Duration),
}

impl Meter {
    /// Books a step of the scheduler, after which it has `counts`.
    pub fn record(&self, counts: Counts, taken: Duration) {
        let mut reading = self.0.lock();
        if counts.passes > reading.counts.passes {
            reading.busy += taken;
            reading.shortest = Some(taken.min(reading.shortest.unwrap_or(taken)));
        }
        reading.counts = counts;
    }

    pub fn busy(&self) -> Duration {
        self.0.lock().busy
    }

    pub fn pace(&self) -> Option<Pace> {
        let Reading { counts, busy, shortest, .. } = *self.0.lock();
        let pass = shortest?.as_secs_f64();
        let rest = (busy.as_secs_f64() - pass * counts.passes as f64).max(0.0);
        Some(Pace { pass, token: rest / counts.computed_tokens as f64 })
    }

    pub fn take(&self) -> (Counts, Duration) {
        let mut reading = self.0.lock();
        let (now, busy) = (reading.counts, reading.busy);
        let (then, busy_then) = std::mem::replace(&mut reading.taken, (now, busy));
        let counts = Counts {
            passes: now.passes - then.passes,
            computed_tokens: now.computed_tokens - then.computed_tokens,
            reused_tokens: now.reused_tokens - then.reused_tokens,
            evictions: now.evictions - then.evictions,
        };
        (counts, busy - busy_then)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pace_accounts_for_all_of_the_time_and_work_is_taken_once() {
        let meter = Meter::default();
        assert_eq!(meter.pace(), None);
        // The last step ran no pass.
        for (passes, computed_tokens, seconds) in [(1, 15, 10), (2, 16, 2), (2, 16, 1)] {
            meter.record(Counts { passes, computed_tokens, ..Counts::default() }, Duration::from_secs(seconds));
        }
        assert_eq!(meter.pace(), Some(Pace { pass: 2.0, token: 0.5 }));
        assert_eq!((meter.take().1, meter.take()), (Duration::from_secs(12), Default::default()));
    }
}
