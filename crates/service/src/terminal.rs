//! Logs and progress, which share standard error.

mod meter;
mod transfer;

use std::{
    io::{self, IsTerminal, Write},
    panic,
    sync::{LazyLock, OnceLock},
};

use indicatif::{MultiProgress, ProgressDrawTarget};
use tracing_subscriber::{EnvFilter, Layer, filter::LevelFilter, fmt, layer::SubscriberExt, util::SubscriberInitExt};

pub use self::{
    meter::{Meter, Reading, time_left},
    transfer::Transfer,
};

/// The target of the JSON lines that say how a process ended. `RUST_LOG` does not silence them, as it does not
/// silence their text.
pub const OUTCOME: &str = "outcome";

/// It must be set before any output.
pub(crate) static IS_JSON: OnceLock<bool> = OnceLock::new();
static BARS: LazyLock<MultiProgress> = LazyLock::new(|| {
    MultiProgress::with_draw_target(if is_json() { ProgressDrawTarget::hidden() } else { ProgressDrawTarget::stderr() })
});

/// Whether every line on standard error must be JSON.
pub fn is_json() -> bool {
    IS_JSON.get() == Some(&true)
}

/// Sends logs to standard error, at the level that `RUST_LOG` names or else `info`.
pub fn init_logging() {
    // Not the lossy way, which writes its complaints as text.
    let asked = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env();
    let problem = asked.as_ref().err().map(ToString::to_string);
    let mut filter = asked.unwrap_or_else(|_| EnvFilter::new("info"));
    if let Ok(outcomes) = format!("{OUTCOME}=info").parse() {
        filter = filter.add_directive(outcomes);
    }
    let logs = fmt::layer().with_writer(|| AboveBars);
    let logs = if is_json() {
        panic::set_hook(Box::new(|panic| tracing::error!(target: OUTCOME, "{panic}")));
        logs.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed()
    } else if io::stderr().is_terminal() {
        logs.with_target(false).without_time().boxed()
    } else {
        logs.with_target(false).with_ansi(false).boxed()
    };
    // A second call, as tests make, keeps the first subscriber.
    let _ = tracing_subscriber::registry().with(logs.with_filter(filter)).try_init();
    problem.inspect(|problem| tracing::warn!("RUST_LOG is ignored: {problem}"));
}

struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line);
        BARS.suspend(|| io::stderr().write_all(troupe_input::secrets::scrub(&text).as_bytes())).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

/// Prints a result on standard output. A closed pipe must not fail a run that is complete.
pub fn print(text: impl std::fmt::Display) {
    drop(std::io::Write::write_fmt(&mut std::io::stdout(), format_args!("{text}\n")));
}
