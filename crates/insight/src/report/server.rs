//! Serves the live page. It has one thread of its own, so no number of readers can hold up the fleet's calls.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::{Query, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::runtime::{Builder, Runtime};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use troupe_episode::Split;
use troupe_service::{Credentials, net::LOOPBACK, web::Site};

use super::{
    live::{Known, Live, SILENCE},
    page::{self, Source},
    run::{Round, Run},
};

/// Where the live report is served.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct LiveArgs {
    /// Serve the live report at this address, or `off` [default: a free port on loopback]
    #[arg(long, value_name = "ADDR")]
    pub report_bind: Option<String>,
    /// Finished runs that the page compares this one with.
    #[arg(skip)]
    pub beside: Vec<PathBuf>,
}

impl LiveArgs {
    /// Binds the page's port. Only an address that was asked for can fail the run.
    pub fn listen(&self, credentials: &Credentials, insecure: bool) -> anyhow::Result<Option<Port>> {
        let open = |address: &str, insecure: bool| -> anyhow::Result<Port> {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let site = runtime.block_on(Site::open("--report-bind", address, credentials, insecure))?;
            Ok(Port { site, runtime, beside: self.beside.clone() })
        };
        match self.report_bind.as_deref() {
            Some("off") => Ok(None),
            Some(address) => open(address, insecure).map(Some),
            None => Ok(open(LOOPBACK, false).inspect_err(|error| info!("there is no live report: {error:#}")).ok()),
        }
    }
}

/// Bound, and waiting for the run directory.
pub struct Port {
    site: Site,
    runtime: Runtime,
    beside: Vec<PathBuf>,
}

impl Port {
    /// Serves the run in `directory`, which from now on may only grow.
    pub fn serve(self, directory: &Path) -> Option<Server> {
        let (Self { site, runtime, beside }, shutdown) = (self, CancellationToken::new());
        let start = || -> anyhow::Result<Server> {
            let (live, url) =
                (Arc::new(Mutex::new(Live::new(Run::open(directory)?).beside(beside))), site.url().to_owned());
            let serving = site.serve(router(Arc::clone(&live)), shutdown.clone());
            let thread = thread::Builder::new().name("report".into()).spawn(move || {
                runtime.block_on(serving).unwrap_or_else(|error| warn!("the live report has stopped: {error:#}"));
            })?;
            info!("the live report is at {url}/");
            Ok(Server { live, shutdown, thread: Some(thread) })
        };
        start().inspect_err(|error| warn!("there is no live report: {error:#}")).ok()
    }
}

/// Serves until it is dropped.
pub struct Server {
    live: Shared,
    shutdown: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.live.lock().end();
        // Each open page gets the verdict when it next asks.
        let ended = Instant::now();
        while ended.elapsed() < SILENCE && self.live.lock().is_awaited() {
            thread::sleep(Duration::from_millis(20));
        }
        self.shutdown.cancel();
        drop(self.thread.take().map(JoinHandle::join));
    }
}

type Shared = Arc<Mutex<Live>>;

fn router(live: Shared) -> Router {
    Router::new()
        .route("/", get(async || answer("text/html; charset=utf-8", Ok(page::start(Source::Live).into_bytes()))))
        .route("/news", get(news))
        .route("/episodes", get(episodes))
        .with_state(live)
}

async fn news(State(live): State<Shared>, Query(known): Query<Known>) -> Response {
    answer("application/json", live.lock().news(&known).and_then(|news| Ok(serde_json::to_vec(&news)?)))
}

/// No part of a path comes from the reader.
#[derive(Deserialize)]
struct Place {
    round: Split,
    step: u64,
    start: u64,
    end: u64,
}

async fn episodes(State(live): State<Shared>, Query(place): Query<Place>) -> Response {
    let round = Round { step: place.step, label: place.round.label().into() };
    let bytes = live.lock().episodes(&round, place.start..place.end);
    answer("application/jsonl", bytes.map_err(Into::into))
}

fn answer(kind: &'static str, body: anyhow::Result<Vec<u8>>) -> Response {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::X_FRAME_OPTIONS, "DENY"),
    ];
    match body {
        Ok(body) => (headers, body).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")).into_response(),
    }
}
