//! The versions of the adapter that this actor holds. Each lives while a lease uses it, and the newest also
//! as the base of the next delta.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::{Context, anyhow, ensure};
use tokio::task::spawn_blocking;
use tonic::Status;
use tracing::debug;
use troupe_engine::{Engine, Policy};
use troupe_proto::{FetchWeightsRequest, Version};
use troupe_service::net;
use troupe_weights::{Hash, Weights};

use crate::Learner;

/// A version, and the same loaded in the engine, if there is one.
pub(crate) struct Held {
    pub weights: Weights,
    pub policy: Option<Policy>,
}

pub(crate) struct Versions {
    learner: Learner,
    engine: Option<Engine>,
    parameters: usize,
    live: Mutex<Vec<Weak<Held>>>,
    /// Locked during a fetch, so that leases of one version fetch it once.
    newest: tokio::sync::Mutex<Option<Arc<Held>>>,
}

impl Versions {
    pub fn new(learner: Learner, engine: Option<Engine>, parameters: usize) -> Self {
        Self { learner, engine, parameters, live: Mutex::default(), newest: Default::default() }
    }

    /// Fetches and loads `version`, unless it is held. Episodes of other versions go on meanwhile.
    pub async fn get(&self, version: &Version) -> anyhow::Result<Arc<Held>> {
        let hash: Hash = version.hash[..].try_into().context("the version's hash has the wrong length")?;
        if let Some(held) = self.find(&hash) {
            return Ok(held);
        }
        let mut newest = self.newest.lock().await;
        if let Some(held) = self.find(&hash) {
            return Ok(held);
        }
        let weights = self.fetch(hash, newest.as_ref().map(|held| held.weights.clone())).await?;
        let policy = match &self.engine {
            Some(engine) => Some(engine.load(weights.clone()).await?),
            None => None,
        };
        let held = Arc::new(Held { weights, policy });
        let mut live = self.live.lock().unwrap_or_else(PoisonError::into_inner);
        live.retain(|held| held.strong_count() > 0);
        live.push(Arc::downgrade(&held));
        Ok(Arc::clone(newest.insert(held)))
    }

    fn find(&self, hash: &Hash) -> Option<Arc<Held>> {
        let live = self.live.lock().unwrap_or_else(PoisonError::into_inner);
        live.iter().filter_map(Weak::upgrade).find(|held| held.weights.hash() == hash)
    }

    async fn fetch(&self, hash: Hash, base: Option<Weights>) -> anyhow::Result<Weights> {
        let explain = |status: Status| anyhow!(net::explain(&status));
        let held = base.as_ref().map(|base| base.hash().to_vec()).unwrap_or_default();
        let request = FetchWeightsRequest { hash: hash.to_vec(), held };
        let mut chunks = self.learner.clone().fetch_weights(request).await.map_err(explain)?.into_inner();
        let (mut bytes, parameters) = (Vec::new(), self.parameters);
        while let Some(chunk) = chunks.message().await.map_err(explain)? {
            bytes.extend_from_slice(&chunk.data);
            ensure!(bytes.len() <= Weights::max_encoded_len(parameters), "the weights are larger than the adapter");
        }
        debug!(bytes = bytes.len(), "fetched weights");
        Ok(spawn_blocking(move || Weights::decode(&bytes, base.as_ref(), parameters, &hash)).await??)
    }
}
