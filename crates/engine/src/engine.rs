//! The handle that async code holds, and the one thread that owns the scheduler and the backend.

use std::{
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use half::bf16;
use tokio::sync::{mpsc, oneshot};

use crate::{
    AdapterId, BLOCK_TOKENS, Backend, Constraint, Counts, EngineError, Generation, Request, Vocabulary,
    meter::{Meter, Pace},
    scheduler::Scheduler,
    sequence::Sequence,
};

type Values = Box<dyn AsRef<[bf16]> + Send>;

enum Command {
    Load(Policy, Values, Option<u64>, oneshot::Sender<Result<Policy, EngineError>>),
    Unload(AdapterId),
    Generate(Box<Sequence>),
    Count(oneshot::Sender<Counts>),
}

/// The base model with one adapter. When the last clone is dropped, the adapter and its cached prefixes are freed.
#[derive(Clone, Debug)]
pub struct Policy {
    loaded: Arc<Loaded>,
    episode: Option<Arc<()>>,
}

#[derive(Debug)]
struct Loaded {
    id: AdapterId,
    engine: mpsc::WeakUnboundedSender<Command>,
}

impl Policy {
    /// A clone for all the turns of one episode. While it lives, the state after its latest reply is the last to be dropped.
    #[must_use]
    pub fn for_episode(&self) -> Self {
        Self { loaded: self.loaded.clone(), episode: Some(Arc::default()) }
    }

    pub(crate) fn id(&self) -> AdapterId {
        self.loaded.id
    }

    pub(crate) fn episode(&self) -> Weak<()> {
        self.episode.as_ref().map_or_else(Weak::new, Arc::downgrade)
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if let Some(engine) = self.engine.upgrade() {
            drop(engine.send(Command::Unload(self.id)));
        }
    }
}

/// Generates replies for any number of callers, batched together. Dropping the last clone waits for its thread to end.
#[derive(Clone, Debug)]
pub struct Engine {
    // Every caller awaits its answer, so callers bound this queue.
    commands: mpsc::UnboundedSender<Command>,
    adapter_parameters: usize,
    tokens: usize,
    states: usize,
    meter: Arc<Meter>,
    // After `commands`, so that the thread has been told to end by the time that the last clone waits for it.
    _thread: Arc<Joined>,
}

/// Otherwise a process could exit, and unload CUDA, while the backend is still being dropped.
#[derive(Debug)]
struct Joined(Option<thread::JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        drop(self.0.take().map(thread::JoinHandle::join));
    }
}

impl Engine {
    /// Starts the engine's thread.
    pub fn start(backend: impl Backend, mut vocabulary: Vocabulary) -> io::Result<Self> {
        let (commands, inbox) = mpsc::unbounded_channel();
        vocabulary.size = vocabulary.size.min(backend.vocab());
        let scheduler = Scheduler::new(vocabulary, &backend)?;
        let adapter_parameters = backend.adapter_parameters();
        let (tokens, states) = (backend.blocks() * BLOCK_TOKENS, backend.states());
        let meter = Arc::<Meter>::default();
        let metered = Arc::clone(&meter);
        let thread = thread::Builder::new().name("engine".into()).spawn(move || {
            if let Err(error) = run(scheduler, backend, inbox, &metered) {
                tracing::error!("the engine failed: {error}");
            }
        })?;
        Ok(Self { commands, adapter_parameters, tokens, states, meter, _thread: Arc::new(Joined(Some(thread))) })
    }

    /// See [`Backend::adapter_parameters`].
    pub fn adapter_parameters(&self) -> usize {
        self.adapter_parameters
    }

    /// How many tokens its KV cache holds.
    pub fn cached_tokens(&self) -> usize {
        self.tokens
    }

    /// How many recurrent states, or 0 if the model has none.
    pub fn cached_states(&self) -> usize {
        self.states
    }

    /// Loads an adapter between two passes. Replies in progress go on with the policies that they have.
    pub async fn load(&self, values: impl AsRef<[bf16]> + Send + 'static) -> Result<Policy, EngineError> {
        self.load_from(values, None).await
    }

    /// The same, from an `address` on the backend's device if the values are there too. They must be until it returns.
    pub async fn load_from(
        &self,
        values: impl AsRef<[bf16]> + Send + 'static,
        address: Option<u64>,
    ) -> Result<Policy, EngineError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let loaded = Loaded { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), engine: self.commands.downgrade() };
        let policy = Policy { loaded: Arc::new(loaded), episode: None };
        self.ask(|answer| Command::Load(policy, Box::new(values), address, answer)).await?
    }

    /// Generates one reply. Dropping the future cancels it.
    pub async fn generate(&self, request: Request) -> Result<Generation, EngineError> {
        self.generate_within(request, None).await
    }

    /// Generates one reply that `constraint`, if there is one, allows.
    pub async fn generate_within(
        &self,
        request: Request,
        constraint: Option<Box<dyn Constraint>>,
    ) -> Result<Generation, EngineError> {
        self.ask(|answer| Command::Generate(Box::new(Sequence::new(request, constraint, answer)))).await?
    }

    /// The work done so far.
    pub async fn counts(&self) -> Result<Counts, EngineError> {
        self.ask(Command::Count).await
    }

    /// The work done since this was last called on any clone, and how long it took.
    pub fn take_work(&self) -> (Counts, Duration) {
        self.meter.take()
    }

    /// How long all its passes so far have taken.
    pub fn busy(&self) -> Duration {
        self.meter.busy()
    }

    /// What its passes have cost, once there has been one.
    pub fn pace(&self) -> Option<Pace> {
        self.meter.pace()
    }

    /// Returns if the engine fails, after which it serves nothing.
    pub async fn stopped(&self) {
        self.commands.closed().await;
    }

    /// Whether it has.
    pub fn has_stopped(&self) -> bool {
        self.commands.is_closed()
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T, EngineError> {
        let (answer, answered) = oneshot::channel();
        self.commands.send(command(answer)).map_err(|_| EngineError::Stopped)?;
        answered.await.map_err(|_| EngineError::Stopped)
    }
}

fn run(
    mut scheduler: Scheduler,
    mut backend: impl Backend,
    mut inbox: mpsc::UnboundedReceiver<Command>,
    meter: &Meter,
) -> Result<(), EngineError> {
    loop {
        let command = if scheduler.is_idle() { inbox.blocking_recv() } else { inbox.try_recv().ok() };
        match command {
            Some(Command::Load(policy, values, address, answer)) => {
                let loaded = match address {
                    Some(address) => backend.load_resident(policy.id(), (*values).as_ref(), address),
                    None => backend.load_adapter(policy.id(), (*values).as_ref()),
                };
                drop(answer.send(loaded.map(|()| policy)));
            }
            Some(Command::Unload(id)) => {
                scheduler.forget(id);
                backend.unload_adapter(id);
            }
            Some(Command::Generate(sequence)) => scheduler.submit(*sequence),
            Some(Command::Count(answer)) => drop(answer.send(scheduler.counts)),
            None if scheduler.is_idle() => return Ok(()),
            None => {
                let began = Instant::now();
                scheduler.step(&mut backend)?;
                meter.record(scheduler.counts, began.elapsed());
            }
        }
    }
}
