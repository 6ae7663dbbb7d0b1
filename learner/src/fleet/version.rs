//! A published version, and its encodings for the wire.

use std::io;

use bytes::Bytes;
use tokio::{sync::OnceCell, task::spawn_blocking};
use troupe_weights::Weights;

#[derive(Debug)]
pub(super) struct Version {
    pub number: u64,
    pub weights: Weights,
    previous: Option<Weights>,
    // Each is made when the first actor asks, and then serves all.
    delta: OnceCell<Bytes>,
    snapshot: OnceCell<Bytes>,
}

impl Version {
    pub fn new(number: u64, weights: Weights, previous: Option<Weights>) -> Self {
        Self { number, weights, previous, delta: OnceCell::new(), snapshot: OnceCell::new() }
    }

    /// The shortest encoding for an actor that holds the weights with the hash `held`.
    pub async fn encoded_for(&self, held: &[u8]) -> io::Result<Bytes> {
        let base = self.previous.clone().filter(|previous| previous.hash() == held);
        let (cell, weights) = (if base.is_some() { &self.delta } else { &self.snapshot }, self.weights.clone());
        let encode = || async { spawn_blocking(move || weights.encode(base.as_ref())).await?.map(Bytes::from) };
        cell.get_or_try_init(encode).await.cloned()
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[tokio::test]
    async fn an_actor_one_version_behind_gets_the_one_shared_delta() {
        let [old, new] = [1.0, 2.0].map(|value| Weights::new(vec![bf16::from_f32(value); 64]));
        let version = Version::new(1, new.clone(), Some(old.clone()));
        let (delta, snapshot) =
            (version.encoded_for(old.hash()).await.unwrap(), version.encoded_for(&[]).await.unwrap());
        assert_eq!(version.encoded_for(old.hash()).await.unwrap().as_ptr(), delta.as_ptr());
        assert!(Weights::decode(&delta, None, 64, new.hash()).is_err());
        assert_eq!(Weights::decode(&delta, Some(&old), 64, new.hash()).unwrap(), new);
        assert_eq!(Weights::decode(&snapshot, None, 64, new.hash()).unwrap(), new);
    }
}
