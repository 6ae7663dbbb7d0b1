//! The one object that says what a prefix holds, and which learner may add to it.

use object_store::UpdateVersion;
use serde::{Deserialize, Serialize};
use troupe_input::InputError;

use super::store::Store;
use crate::{Identity, layout::CHECKPOINTS, manifest};

const FORMAT: u32 = 1;
const NAME: &str = "index.json";

/// One learner's tenure of a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Holder {
    /// How many learners have held it, this one included.
    pub epoch: u64,
    /// Tells apart two that took it at once, on a server without conditional writes.
    pub nonce: u32,
}

/// A file as it was uploaded. It is never written again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Object {
    /// In `checkpoints/`, as `EPOCH.SERIAL.FILE`.
    pub name: String,
    pub bytes: u64,
    pub blake3: String,
}

impl Object {
    pub fn key(name: &str) -> String {
        format!("{CHECKPOINTS}/{name}")
    }

    /// The epoch in which the object of this name was uploaded.
    pub fn epoch_of(name: &str) -> Option<u64> {
        name.split_once('.')?.0.parse().ok()
    }
}

/// A checkpoint, and the logs as they were then.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub step: u64,
    /// Those of a warm start, whose checkpoints are all of step 0.
    #[serde(default)]
    pub warm_steps: u64,
    pub checkpoint: Object,
    pub logs: [Object; 3],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct BestEntry {
    pub step: u64,
    /// Tells it from the same step of a history that the run has parted from.
    #[serde(default)]
    pub reward_mean: f64,
    pub checkpoint: Object,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Index {
    format: u32,
    pub holder: Holder,
    /// Newest first.
    pub checkpoints: Vec<Entry>,
    pub best: Option<BestEntry>,
    pub identity: Identity,
}

impl Index {
    pub fn new(holder: Holder, identity: Identity) -> Self {
        Self { format: FORMAT, holder, checkpoints: Vec::new(), best: None, identity }
    }

    pub async fn read(store: &Store) -> anyhow::Result<Option<(Self, UpdateVersion)>> {
        let Some((bytes, version)) = store.read(NAME).await? else { return Ok(None) };
        Ok(Some((manifest::parse(NAME, &bytes, FORMAT).map_err(InputError::new)?, version)))
    }

    /// Writes it, unless another has been written since the version `seen`. Says whether it did.
    pub async fn write(&self, store: &Store, seen: Option<UpdateVersion>) -> anyhow::Result<bool> {
        store.replace(NAME, seen, serde_json::to_vec_pretty(self)?.into()).await
    }

    pub fn step(&self) -> u64 {
        self.checkpoints.first().map_or(0, |entry| entry.step)
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        let kept = self.checkpoints.iter().flat_map(|entry| entry.logs.iter().chain([&entry.checkpoint]));
        kept.chain(self.best.iter().map(|best| &best.checkpoint))
    }
}
