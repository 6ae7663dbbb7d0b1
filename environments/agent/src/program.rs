//! What is run for each episode.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::OwnedSemaphorePermit,
};
use troupe_environment::EnvError;
use troupe_proto::{AgentAccess, Observation, Task};

/// The bytes that are kept of each stream.
const TAIL_BYTES: usize = 64 << 10;

pub type Rewards = BTreeMap<String, f64>;

#[tonic::async_trait]
pub trait Program: Send + Sync + 'static {
    /// Waits until there is room to, and starts it.
    async fn start(&self, task: &Task, access: AgentAccess) -> Result<Started, EnvError>;
}

/// A program that is running.
pub struct Started {
    /// Dropping it ends the program.
    pub ending: BoxFuture<'static, Result<Ending, EnvError>>,
    pub errors: Tail,
    /// What the first observation says of the task: its `task_key`, and what is `expected`.
    pub about: Observation,
    /// Held until its first call.
    pub starting: Option<OwnedSemaphorePermit>,
}

pub enum Ending {
    /// There may be none, if scorers give them.
    Earned(Rewards),
    /// How, in words that follow "the agent".
    Died(String),
}

/// The end of what a program has written to one stream.
#[derive(Clone, Default)]
pub struct Tail(Arc<Mutex<Vec<u8>>>);

impl Tail {
    /// Reads `stream` to its end.
    pub async fn fill(&self, stream: Option<impl AsyncRead + Unpin>) {
        let (Some(mut stream), mut chunk) = (stream, [0; 4096]) else { return };
        while let Ok(length @ 1..) = stream.read(&mut chunk).await {
            let mut bytes = self.0.lock();
            bytes.extend_from_slice(&chunk[..length]);
            if bytes.len() > 2 * TAIL_BYTES {
                bytes.drain(..TAIL_BYTES);
            }
        }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock()).into()
    }
}
