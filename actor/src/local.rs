//! An engine in the learner's own process, which is handed each version and need not fetch it.

use std::sync::Arc;

use parking_lot::Mutex;
use tracing::debug;
use troupe_engine::{Engine, EngineError};
use troupe_weights::{Hash, Weights};

use crate::versions::Held;

/// The engine, and the newest version in it. Clones share both.
#[derive(Clone, Debug)]
pub struct Local {
    /// It is running the model already.
    pub engine: Engine,
    newest: Arc<Mutex<Option<Arc<Held>>>>,
}

impl Local {
    /// With no version yet.
    pub fn new(engine: Engine) -> Self {
        Self { engine, newest: Arc::default() }
    }

    /// Loads `weights`, which are also at `address` on the engine's device until this returns.
    pub async fn hand_over(&self, weights: Weights, address: Option<u64>) -> Result<(), EngineError> {
        if self.holds(weights.hash()).is_none() {
            let policy = Some(self.engine.load_from(weights.clone(), address).await?);
            debug!("loaded a version from the {}", if address.is_some() { "device" } else { "host" });
            *self.newest.lock() = Some(Arc::new(Held { weights, policy }));
        }
        Ok(())
    }

    pub(crate) fn holds(&self, hash: &Hash) -> Option<Arc<Held>> {
        self.newest.lock().clone().filter(|held| held.weights.hash() == hash)
    }
}
