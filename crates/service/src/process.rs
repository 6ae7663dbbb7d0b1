//! A process's threads, signals and cache folder.

use std::{
    env,
    hash::{BuildHasher, RandomState},
    io,
    num::NonZeroUsize,
    path::PathBuf,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use tokio::{
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;

use crate::exit::Resumable;

/// Cancelled by [`ask_to_stop`].
static ASKED: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);
/// Whether anything waits for a signal. Until then one ends the process.
static HEEDED: AtomicBool = AtomicBool::new(false);

/// The process's thread budget: the cores that its affinity and its cgroup's limit allow.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

/// A runtime for a process whose cores belong to its kernels: it only moves messages.
pub fn light_runtime() -> io::Result<Runtime> {
    Builder::new_multi_thread().worker_threads(cores().div_ceil(8)).enable_all().build()
}

/// A token that the first SIGINT or SIGTERM cancels. A second one ends the process at once.
pub fn shutdown_on_signal() -> io::Result<CancellationToken> {
    let token = CancellationToken::new();
    cancel_on_signal(token.clone()).map(|()| token)
}

/// Makes `cancel` such a token.
pub fn cancel_on_signal(cancel: CancellationToken) -> io::Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    HEEDED.store(true, Ordering::Relaxed);
    let asked = cancel.clone();
    tokio::spawn(async move {
        ASKED.cancelled().await;
        asked.cancel();
    });
    tokio::spawn(async move {
        for is_second in [false, true] {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if is_second {
                std::process::exit(1);
            }
            cancel.cancel();
        }
    });
    Ok(())
}

/// Stops the process as a first signal does. It counts as none, since the same Ctrl-C may also reach it directly.
pub fn ask_to_stop() {
    ASKED.cancel();
    if !HEEDED.load(Ordering::Relaxed) {
        std::process::exit(Resumable::CODE.into());
    }
}

/// Where files that can be made again are kept: `$XDG_CACHE_HOME/troupe` or `~/.cache/troupe`.
pub fn cache_dir() -> PathBuf {
    let configured = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    configured.or_else(|| Some(env::home_dir()?.join(".cache"))).unwrap_or_else(env::temp_dir).join("troupe")
}

/// A number that differs between calls and between processes. A process id would not: it is 1 in every container.
pub fn random() -> u64 {
    RandomState::new().hash_one(0)
}
