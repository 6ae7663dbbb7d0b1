//! Warnings that every episode could give, and that the log needs only once.

use std::{collections::BTreeSet, fmt::Display};

use parking_lot::Mutex;
use tracing::warn;

const MOST_TOPICS: usize = 32;

/// The topics that have been warned of.
#[derive(Default)]
pub(crate) struct Notices(Mutex<BTreeSet<String>>);

impl Notices {
    /// Logs `text`, unless `topic` or too many others have come up before.
    pub fn warn(&self, topic: &str, text: impl Display) {
        let mut topics = self.0.lock();
        if topics.len() < MOST_TOPICS && topics.insert(topic.to_owned()) {
            warn!("{text}");
        }
    }

    #[cfg(test)]
    pub fn topics(&self) -> Vec<String> {
        self.0.lock().iter().cloned().collect()
    }
}
