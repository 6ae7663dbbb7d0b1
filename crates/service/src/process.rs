//! A process's threads, signals and cache folder.

use std::{
    env,
    hash::{BuildHasher, RandomState},
    io,
    num::NonZeroUsize,
    path::PathBuf,
    thread,
};

use tokio::{
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;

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
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            if cancel.is_cancelled() {
                std::process::exit(1);
            }
            cancel.cancel();
        }
    });
    Ok(())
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
