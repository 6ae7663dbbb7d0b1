//! The port on loopback that programs call, each with a key of its own.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::Arc,
};

use axum::{http::StatusCode, serve::ListenerExt};
use parking_lot::Mutex;
use tokio::{
    net::TcpSocket,
    sync::{OnceCell, mpsc, oneshot},
    task::JoinSet,
};
use tracing::warn;
use troupe_api::{Answer, Ask, Error, Host, Items, Progress};
use troupe_environment::EnvError;
use troupe_input::secrets;
use troupe_proto::AgentAccess;
use troupe_service::process;

/// The most that is kept of one program's responses, for it to refer to.
const ITEM_BYTES: usize = 32 << 20;
/// Connections that wait to be accepted. The usual 128 would keep the rest of a step's programs waiting for seconds.
const BACKLOG: u32 = 4096;
/// The most kinds of refused request that are logged.
const MAX_WARNINGS: usize = 16;

/// A request that waits for its answer.
pub struct Call {
    pub ask: Ask,
    pub caller: oneshot::Sender<Result<Answer, Error>>,
}

pub struct Endpoint {
    id: u64,
    callers: Arc<Mutex<HashMap<String, Arc<Caller>>>>,
    warnings: Arc<Warnings>,
    /// Its URL and its task, once it has been needed.
    server: OnceCell<(String, JoinSet<io::Result<()>>)>,
}

/// One program's way in. Its key dies with it.
pub struct Line {
    pub access: AgentAccess,
    /// Each has a connection that waits for it, which bounds them.
    pub calls: mpsc::UnboundedReceiver<Call>,
    /// Why its latest request that had no answer had none.
    pub refusal: Arc<Mutex<Option<String>>>,
    callers: Arc<Mutex<HashMap<String, Arc<Caller>>>>,
}

struct Caller {
    calls: mpsc::UnboundedSender<Call>,
    items: Items,
    refusal: Arc<Mutex<Option<String>>>,
    warnings: Arc<Warnings>,
}

/// A program may swallow its errors and print a low reward, and then only this shows why nothing is learned.
#[derive(Default)]
struct Warnings(Mutex<HashSet<String>>);

impl Warnings {
    fn once(&self, error: &Error) {
        let mut said = self.0.lock();
        if said.len() < MAX_WARNINGS && said.insert(error.code.map_or_else(|| error.message.clone(), Into::into)) {
            warn!("an agent's request got {}: {}", error.status, error.message);
        }
    }
}

/// How `key` starts, like every other of its endpoint and no others.
pub fn key_prefix(key: &str) -> &str {
    key.trim_end_matches(|it: char| it.is_ascii_hexdigit())
}

/// The answer to a call that comes when the episode is over. No client tries again after it.
pub fn too_late() -> Error {
    Error { code: Some("episode_ended"), ..Error::invalid("the episode has ended, as it does at sampling.max_turns") }
}

impl Endpoint {
    pub fn new() -> Self {
        Self { id: process::random(), callers: Arc::default(), warnings: Arc::default(), server: OnceCell::new() }
    }

    pub async fn open(&self) -> Result<Line, EnvError> {
        let server = self.server.get_or_try_init(async || self.listen()).await;
        let (url, _) = server.map_err(|error| EnvError::Failed(format!("cannot listen on loopback: {error}")))?;
        let api_key = format!("sk-troupe-{:016x}-{:016x}{:016x}", self.id, process::random(), process::random());
        let (sender, calls) = mpsc::unbounded_channel();
        let (refusal, warnings) = (Arc::default(), Arc::clone(&self.warnings));
        let caller = Caller { calls: sender, items: Items::new(ITEM_BYTES), refusal: Arc::clone(&refusal), warnings };
        self.callers.lock().insert(api_key.clone(), Arc::new(caller));
        let access = AgentAccess { openai_base_url: format!("{url}/v1"), anthropic_base_url: url.clone(), api_key };
        Ok(Line { access, calls, refusal, callers: Arc::clone(&self.callers) })
    }

    fn listen(&self) -> io::Result<(String, JoinSet<io::Result<()>>)> {
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let (url, callers) = (format!("http://{}", socket.local_addr()?), Arc::clone(&self.callers));
        let warnings = Arc::clone(&self.warnings);
        let router = troupe_api::router(move |key: &str| {
            let problem = "the key is not that of an episode in progress; use the one that the agent was given";
            let caller = callers.lock().get(key).cloned();
            caller.ok_or_else(|| Error::new(StatusCode::UNAUTHORIZED, problem)).inspect_err(|it| warnings.once(it))
        });
        let listener = socket.listen(BACKLOG)?.tap_io(|stream| _ = stream.set_nodelay(true));
        Ok((url, JoinSet::from_iter([axum::serve(listener, router).into_future()])))
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.callers.lock().remove(&self.access.api_key);
    }
}

impl Host for Caller {
    /// Any name will do in a request.
    fn models(&self) -> Vec<String> {
        vec!["trained".into()]
    }

    fn items(&self) -> &Items {
        &self.items
    }

    fn refused(&self, error: &Error) {
        *self.refusal.lock() = Some(error.message.clone());
        self.warnings.once(error);
    }

    async fn answer(&self, ask: Arc<Ask>, _: usize, _: Option<Progress>) -> Result<Answer, Error> {
        let (mut ask, (caller, answer)) = (Arc::unwrap_or_clone(ask), oneshot::channel());
        // A tool may have printed this process's variables, and transcripts are stored.
        ask.rewrite(|text| *text = secrets::scrub(text).into());
        self.calls.send(Call { ask, caller }).map_err(|_| too_late())?;
        answer.await.map_err(|_| too_late())?
    }
}
