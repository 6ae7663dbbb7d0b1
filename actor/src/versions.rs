//! The versions of the adapter that this actor holds. Each lives while a lease uses it, and the newest also
//! as the base of the next delta. They go by hash alone, since a restarted learner gives old numbers to new weights.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering},
};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tonic::{Code, Status};
use tracing::{debug, warn};
use troupe_engine::{Engine, Policy};
use troupe_proto::{FetchWeightsRequest, Version};
use troupe_service::{
    net::{self, Backoff},
    traces::Span,
};
use troupe_weights::{Hash, Weights};

use crate::{Learner, Local, metrics::METRICS};

/// A version, and the same loaded in the engine, if there is one.
#[derive(Debug)]
pub(crate) struct Held {
    pub weights: Weights,
    pub policy: Option<Policy>,
}

pub(crate) struct Versions {
    learner: Learner,
    engine: Option<Engine>,
    local: Option<Local>,
    parameters: usize,
    live: Mutex<Vec<Weak<Held>>>,
    fetched_bytes: AtomicU64,
    /// Locked during a fetch, so that leases of one version fetch it once.
    newest: tokio::sync::Mutex<Option<Arc<Held>>>,
}

impl Versions {
    pub fn new(learner: Learner, engine: Option<Engine>, local: Option<Local>, parameters: usize) -> Self {
        Self {
            learner,
            engine,
            local,
            parameters,
            live: Mutex::default(),
            fetched_bytes: AtomicU64::new(0),
            newest: Default::default(),
        }
    }

    /// How many bytes of weights have ever arrived.
    pub fn fetched_bytes(&self) -> u64 {
        self.fetched_bytes.load(Ordering::Relaxed)
    }

    /// Fetches and loads `version`, unless it is held. Episodes of other versions go on meanwhile.
    pub async fn get(&self, version: &Version, episode: &Span) -> anyhow::Result<Arc<Held>> {
        let hash: Hash = version.hash[..].try_into().context("the version's hash has the wrong length")?;
        if let Some(held) = self.find(&hash) {
            return Ok(held);
        }
        let span = episode.child("weights");
        span.conclude(self.load(hash).await)
    }

    async fn load(&self, hash: Hash) -> anyhow::Result<Arc<Held>> {
        let mut newest = self.newest.lock().await;
        if let Some(held) = self.find(&hash) {
            return Ok(held);
        }
        let held = match self.local.as_ref().and_then(|local| local.holds(&hash)) {
            Some(held) => held,
            None => {
                let weights = self.fetch(hash, newest.as_ref().map(|held| held.weights.clone())).await?;
                let policy = match &self.engine {
                    Some(engine) => Some(engine.load(weights.clone()).await?),
                    None => None,
                };
                Arc::new(Held { weights, policy })
            }
        };
        let mut live = self.live.lock();
        live.retain(|held| held.strong_count() > 0);
        live.push(Arc::downgrade(&held));
        Ok(Arc::clone(newest.insert(held)))
    }

    fn find(&self, hash: &Hash) -> Option<Arc<Held>> {
        let live = self.live.lock();
        live.iter().filter_map(Weak::upgrade).find(|held| held.weights.hash() == hash)
    }

    /// A failed call is no failure of the episode's, so it is made again for as long as the lease lasts.
    async fn fetch(&self, hash: Hash, base: Option<Weights>) -> anyhow::Result<Weights> {
        let held = base.as_ref().map(|base| base.hash().to_vec()).unwrap_or_default();
        let (request, mut backoff) = (FetchWeightsRequest { hash: hash.to_vec(), held }, Backoff::default());
        let bytes = loop {
            match self.download(request.clone()).await.map_err(anyhow::Error::downcast::<Status>) {
                Ok(bytes) => break bytes,
                Err(Err(error)) => return Err(error),
                Err(Ok(status)) if backoff.is_fresh() && status.code() != Code::NotFound => {
                    warn!("cannot fetch the weights, and will try again: {}", net::explain(&status));
                }
                Err(Ok(_)) => {}
            }
            backoff.wait().await;
        };
        debug!(bytes = bytes.len(), "fetched weights");
        let parameters = self.parameters;
        Ok(spawn_blocking(move || Weights::decode(&bytes, base.as_ref(), parameters, &hash)).await??)
    }

    async fn download(&self, request: FetchWeightsRequest) -> anyhow::Result<Vec<u8>> {
        let mut chunks = self.learner.clone().fetch_weights(request).await?.into_inner();
        let most = Weights::max_encoded_len(self.parameters);
        let mut bytes = Vec::with_capacity(most);
        while let Some(chunk) = chunks.message().await? {
            ensure!(bytes.len() + chunk.data.len() <= most, "the weights are larger than the adapter");
            bytes.extend_from_slice(&chunk.data);
            self.fetched_bytes.fetch_add(chunk.data.len() as u64, Ordering::Relaxed);
            METRICS.weight_bytes.inc_by(chunk.data.len() as u64);
        }
        Ok(bytes)
    }
}
