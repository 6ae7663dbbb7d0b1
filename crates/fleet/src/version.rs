//! A published version, and its encodings for the wire.

use std::io;

use parking_lot::Mutex;
use tokio::{sync::OnceCell, task::spawn_blocking};
use tracing::debug;
use troupe_proto::Encodings;
use troupe_weights::Weights;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    /// From the version before.
    Delta,
    Snapshot,
}

/// The weights that have been asked for.
#[derive(Default)]
pub(super) struct Traffic {
    forms: Mutex<[Encodings; 2]>,
    /// The fetches that no step has reported yet, and their bytes.
    syncs: Mutex<(u64, u64)>,
}

impl Traffic {
    pub fn of(&self, form: Form) -> Encodings {
        self.with(form, |counts| *counts)
    }

    pub fn take_syncs(&self) -> (u64, u64) {
        std::mem::take(&mut self.syncs.lock())
    }

    fn count_sync(&self, bytes: usize) {
        let mut syncs = self.syncs.lock();
        *syncs = (syncs.0 + 1, syncs.1 + bytes as u64);
    }

    fn with<T>(&self, form: Form, visit: impl FnOnce(&mut Encodings) -> T) -> T {
        visit(&mut self.forms.lock()[form as usize])
    }
}

#[derive(Debug)]
pub(super) struct Version {
    pub number: u64,
    pub weights: Weights,
    previous: Option<Weights>,
    /// By form. Each is made when the first actor asks, and then serves all.
    encodings: [OnceCell<Vec<u8>>; 2],
}

impl Version {
    pub fn new(number: u64, weights: Weights, previous: Option<Weights>) -> Self {
        Self { number, weights, previous, encodings: Default::default() }
    }

    /// The shortest form for an actor that holds the weights with the hash `held`.
    pub fn form_for(&self, held: &[u8]) -> Form {
        if self.previous.as_ref().is_some_and(|previous| previous.hash() == held) {
            Form::Delta
        } else {
            Form::Snapshot
        }
    }

    /// Readies `form` for one fetch, and gives its length.
    pub async fn encode(&self, form: Form, traffic: &Traffic) -> io::Result<usize> {
        traffic.with(form, |counts| counts.fetched += 1);
        let encode = || async {
            let (weights, base) = (self.weights.clone(), self.previous.clone().filter(|_| form == Form::Delta));
            let bytes = spawn_blocking(move || weights.encode(base.as_ref())).await??;
            let bf16_bytes = size_of_val(self.weights.values());
            debug!(version = self.number, ?form, bytes = bytes.len(), bf16_bytes, "encoded weights");
            traffic.with(form, |counts| (counts.encoded, counts.last_bytes) = (counts.encoded + 1, bytes.len() as u64));
            io::Result::Ok(bytes)
        };
        let length = self.encodings[form as usize].get_or_try_init(encode).await?.len();
        traffic.count_sync(length);
        Ok(length)
    }

    /// `form`, if it has been encoded.
    pub fn encoded(&self, form: Form) -> Option<&[u8]> {
        self.encodings[form as usize].get().map(Vec::as_slice)
    }
}
