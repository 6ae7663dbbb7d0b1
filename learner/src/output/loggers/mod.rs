//! The run as other tools read it: a CSV, a plot, TensorBoard's events, and Weights & Biases.
//!
//! Each logger follows the logs from their first line, on a thread or in a process of its own. So it agrees with them
//! after any resume, a step never waits for it, and its failure is only a warning.

mod curve;
mod events;
mod table;
mod tail;
mod wandb;

use std::{
    fs::File,
    io::{self, ErrorKind, Read},
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;
use tracing::warn;
use troupe_settings::Settings;

use self::{curve::Curve, events::Events, table::Table, wandb::Wandb};
pub(super) use self::{curve::FILE as CURVE, table::FILE as TABLE};
use super::Progress;

/// How often a logger looks for new lines.
const POLL: Duration = Duration::from_secs(1);
/// How long the end of a run waits for a logger that makes no headway, or for any once a signal has come.
const PATIENCE: Duration = Duration::from_secs(10);
const NOT_OURS: &str =
    "the file that is there is not Troupe's; move it away, and the same command writes the run's own";

/// Writes one file from the logs.
trait Logger: Sized + 'static {
    /// In the run directory.
    const FILE: &str;

    /// Takes the place of what an earlier learner wrote in the run directory `folder`.
    fn open(folder: &Path) -> anyhow::Result<Self>;

    /// Takes in some of the lines that are new, and says whether there were any.
    fn advance(&mut self) -> anyhow::Result<bool>;

    /// Called whenever it has caught up. After the `last` time, the file must be complete.
    fn flush(&mut self, last: bool) -> anyhow::Result<()>;
}

/// A logger's thread.
struct Worker {
    file: &'static str,
    /// Dropping it tells the thread that the logs are complete.
    running: Option<mpsc::Sender<()>>,
    /// Closes when the thread ends.
    ended: mpsc::Receiver<()>,
    headway: Arc<AtomicBool>,
}

impl Worker {
    fn start<L: Logger>(folder: &Path) -> Self {
        let ((running, ending), (alive, ended)) = (mpsc::channel(), mpsc::channel());
        let worker = Self { file: L::FILE, running: Some(running), ended, headway: Arc::default() };
        let (folder, headway) = (folder.to_owned(), Arc::clone(&worker.headway));
        let follow = move || -> anyhow::Result<()> {
            let (mut logger, mut last) = (L::open(&folder)?, false);
            loop {
                while logger.advance()? {
                    headway.store(true, Ordering::Relaxed);
                }
                logger.flush(last)?;
                if last {
                    return Ok(());
                }
                last = ending.recv_timeout(POLL) != Err(RecvTimeoutError::Timeout);
            }
        };
        let give_up = |cause: &str| warn!("{} is not being written, and training goes on: {cause}", L::FILE);
        let spawned = thread::Builder::new().name(L::FILE.into()).spawn(move || {
            let _alive = alive;
            match catch_unwind(AssertUnwindSafe(follow)) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => give_up(&format!("{error:#}")),
                Err(_) => give_up("its logger crashed"),
            }
        });
        if let Err(error) = spawned {
            give_up(&error.to_string());
        }
        worker
    }

    /// Waits for the thread, for as long as it makes headway after `since`.
    fn wait(&self, mut since: Instant, stop: &CancellationToken) {
        while self.ended.recv_timeout(POLL / 10) == Err(RecvTimeoutError::Timeout) {
            if self.headway.swap(false, Ordering::Relaxed) && !stop.is_cancelled() {
                since = Instant::now();
            } else if since.elapsed() >= PATIENCE {
                let (file, seconds) = (self.file, PATIENCE.as_secs());
                return warn!(
                    "{file} is left unfinished after a wait of {seconds} s; the same command writes it again"
                );
            }
        }
    }
}

pub(crate) struct Loggers {
    workers: Vec<Worker>,
    wandb: Option<Wandb>,
    stop: CancellationToken,
}

impl Loggers {
    /// For the run directory `folder`, once it has been rolled back to `progress`.
    pub fn start(folder: &Path, settings: &Settings, progress: &mut Progress) -> Self {
        let workers = [
            settings.output.csv.then(|| Worker::start::<Table>(folder)),
            settings.output.plot.then(|| Worker::start::<Curve>(folder)),
            settings.output.tensorboard.then(|| Worker::start::<Events>(folder)),
        ];
        let wandb = Wandb::start(folder, &settings.wandb, progress);
        Self { workers: workers.into_iter().flatten().collect(), wandb, stop: CancellationToken::new() }
    }

    /// Waits for the files, now that the logs are complete. `stop` cuts this wait short, and that of [`Self::close`].
    pub fn finish_files(&mut self, stop: &CancellationToken) {
        let since = Instant::now();
        self.stop = stop.clone();
        self.workers.iter_mut().for_each(|worker| worker.running = None);
        self.workers.drain(..).for_each(|worker| worker.wait(since, stop));
    }

    /// Tells Weights & Biases how the run ended, and waits for it.
    pub fn close(self, outcome: &anyhow::Result<()>) {
        if let Some(wandb) = self.wandb {
            wandb.close(outcome, &self.stop);
        }
    }
}

/// The first `count` bytes of the file `path`, or fewer. Empty if there is no such file.
fn head(path: &Path, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(bytes),
        file => file?.take(count as u64).read_to_end(&mut bytes).map(|_| bytes),
    }
}
