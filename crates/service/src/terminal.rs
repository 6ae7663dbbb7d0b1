//! Logs and progress bars, which share standard error.

use std::{
    io::{self, IsTerminal, Write},
    sync::LazyLock,
};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Sends logs to standard error, at the level that `RUST_LOG` names or else `info`.
pub fn init_logging() {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(|| AboveBars);
    // A second call, as tests make, keeps the first subscriber.
    let _ = if io::stderr().is_terminal() { logs.without_time().try_init() } else { logs.with_ansi(false).try_init() };
}

/// A bar that logs scroll above. It is hidden when there is no terminal.
pub fn progress_bar(length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    BARS.add(ProgressBar::new(length).with_style(style.progress_chars("=> ")))
}

/// A bar for a transfer of `bytes`.
pub fn transfer_bar(name: &str, bytes: u64) -> ProgressBar {
    progress_bar(bytes, "{msg} [{bar:30}] {bytes}/{total_bytes}, {eta} left").with_message(name.to_owned())
}

struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| io::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
