//! The run directory. One learner owns it at a time, and never overwrites another run's work.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, bail};
use serde::Serialize;
use tokio_util::sync::CancellationToken;
use tracing::warn;
use troupe_episode::Round;
use troupe_input::InputError;
use troupe_settings::Settings;
use troupe_trainee::{StepReport, Trainee};

use crate::{
    Bucket, EvalRecord, Identity, Notes, Progress, Saved, Setback, StepRecord,
    bucket::{Mirror, Snapshot, Stage},
    checkpoint,
    files::{make_folder, remove, sync, write_atomically, write_folder},
    json_lines,
    layout::{ADAPTER, BEST, CHECKPOINTS, COMPARISON, EPISODES, LOGS, SETTINGS},
    ledger, manifest, transcript,
};

#[derive(Clone, Copy)]
enum Log {
    Metrics,
    Eval,
    Ledger,
}

/// One that is open for writing, whose checkpoints hold notes of type `N`.
pub struct RunDirectory<N> {
    path: PathBuf,
    settings: Settings,
    logs: [File; 3],
    /// What the newest checkpoint holds, and how long each log was.
    saved: (Progress<N>, [u64; 3]),
    saved_at: Instant,
    /// The transcripts since then, which are synced with the next checkpoint rather than at every step.
    unsynced: Vec<PathBuf>,
    /// A write failed, so the logs are behind the weights, and a checkpoint now would leave a gap in them.
    torn: bool,
    /// Whether this learner has written the final adapter.
    finished: bool,
    mirror: Option<Mirror>,
    /// Locked for as long as this learner lives.
    _folder: File,
}

impl<N: Notes> RunDirectory<N> {
    /// Opens or makes the directory, and rolls it back to the newest checkpoint that it or `bucket` has, if any.
    pub fn open(
        path: &Path,
        settings: &Settings,
        identity: Identity,
        bucket: Option<Bucket>,
    ) -> anyhow::Result<(Self, Option<Saved<N>>)> {
        let refuse = |problem: String| InputError(format!("{}: {problem}", path.display()));
        let folder = make_folder(path).and_then(|()| File::open(path));
        let folder = folder.map_err(|error| refuse(format!("cannot be the run directory: {error}")))?;
        // Some network file systems have no locks; a run there goes without.
        if let Err(TryLockError::WouldBlock) = folder.try_lock() {
            bail!(refuse("another learner is using this directory".into()));
        }
        manifest::check_owner(path, &identity)
            .map_err(|problem| refuse(format!("{problem}; choose another directory with --out")))?;

        manifest::write(path, &identity)?;
        let (episodes, checkpoints) = (path.join(EPISODES), path.join(CHECKPOINTS));
        for folder in [&episodes, &checkpoints] {
            make_folder(folder).with_context(|| format!("cannot write to {}", path.display()))?;
        }
        let mut saved = crate::migration::newest_checkpoint::<N>(&checkpoints)?;
        let reached = saved.as_ref().map(|saved| [saved.progress.step, saved.progress.warm_steps()]);
        if let Some([step, _]) = reached.filter(|&[step, _]| step > settings.train.steps) {
            bail!(refuse(format!("its run has taken {step} steps, which is more than train.steps")));
        }
        let taken = bucket.map(|bucket| bucket.take_over(path, settings, identity, reached)).transpose()?;
        let (mirror, restored) = taken.unzip();
        if restored == Some(true) {
            saved = crate::migration::newest_checkpoint(&checkpoints)?;
        }
        if saved.is_none() && !checkpoint::list(&checkpoints)?.is_empty() {
            bail!(InputError(format!(
                "every checkpoint in {} is damaged; delete them to start again",
                checkpoints.display()
            )));
        } else if saved.is_none() && path.join(ADAPTER).exists() {
            bail!(refuse(
                "it holds a finished run with no checkpoint to go on from; choose another directory with --out".into()
            ));
        }

        let (progress, mut log_bytes) =
            saved.as_ref().map(|saved| (saved.progress.clone(), saved.log_bytes)).unwrap_or_default();
        checkpoint::discard_after(&checkpoints, progress.step)?;
        transcript::remove_after(&episodes, progress.step)?;
        let [metrics, eval, ledger] = [0, 1, 2].map(|log| open_log(&path.join(LOGS[log]), &mut log_bytes[log]));
        // This also syncs the logs' names.
        write_atomically(&path.join(SETTINGS), toml::to_string(settings)?.as_bytes())?;
        let directory = Self {
            path: path.into(),
            settings: settings.clone(),
            logs: [metrics?, eval?, ledger?],
            saved: (progress, log_bytes),
            saved_at: Instant::now(),
            unsynced: Vec::new(),
            torn: false,
            finished: false,
            mirror,
            _folder: folder,
        };
        Ok((directory, saved))
    }

    /// Takes `trainee` to `saved`, and makes up for whatever the last learner had no time to write or upload.
    pub fn resume(&mut self, saved: &Saved<N>, trainee: &mut dyn Trainee) -> anyhow::Result<()> {
        let folder = self.path.join(BEST);
        if let Some(best) = saved.progress.best {
            match checkpoint::read::<N>(&self.checkpoint_path(best.step)) {
                Ok(Saved { state, .. }) => {
                    trainee.restore(&state)?;
                    let files = trainee.files()?;
                    if !best.is_whole_in(&folder, &files) {
                        best.write(&folder, &files)?;
                    }
                }
                Err(_) if best.is_in(&folder) => {}
                Err(error) => warn!("the best version, of step {}, cannot be read: {error:#}", best.step),
            }
        }
        trainee.restore(&saved.state)?;
        self.upload(Stage::Running)
    }

    /// Takes the closing table away from a run that is to be trained further. `notes` are those that it goes on with,
    /// which alone are worth no checkpoint.
    pub fn reopen(&mut self, notes: &N) -> anyhow::Result<()> {
        self.saved.0.notes = notes.clone();
        remove(&self.path.join(COMPARISON))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a step's transcript and its lines of the logs.
    pub fn log_step(&mut self, record: &StepRecord, round: &Round, report: &StepReport) -> anyhow::Result<()> {
        self.log_round(Log::Metrics, record, round, Some(report))
    }

    /// Likewise for an evaluation.
    pub fn log_evaluation(&mut self, record: &EvalRecord, round: &Round) -> anyhow::Result<()> {
        self.log_round(Log::Eval, record, round, None)
    }

    /// Whether the count of steps or the clock asks for a checkpoint of `step`.
    pub fn is_due(&self, step: u64) -> bool {
        let (every, seconds) = (self.settings.checkpoint.every, self.settings.checkpoint.every_seconds);
        every > 0 && step.is_multiple_of(every) || seconds > 0.0 && self.saved_at.elapsed().as_secs_f64() >= seconds
    }

    /// Saves the run, unless it has not moved since it was last saved.
    pub fn checkpoint(&mut self, progress: &Progress<N>, trainee: &dyn Trainee) -> anyhow::Result<()> {
        if !progress.has_begun() || *progress == self.saved.0 || self.torn {
            return Ok(());
        }
        // A sync that has failed may succeed when it is tried again, with the data lost all the same.
        self.torn = true;
        let mut log_bytes = [0; 3];
        for (bytes, log) in log_bytes.iter_mut().zip(&self.logs) {
            *bytes = log.sync_data().and_then(|()| log.metadata()).context("cannot sync the logs")?.len();
        }
        for path in self.unsynced.drain(..).chain([self.path.join(EPISODES)]) {
            // A user may have cleared transcripts away to make room.
            if let Some(error) = sync(&path).err().filter(|error| error.kind() != ErrorKind::NotFound) {
                return Err(error).with_context(|| format!("cannot sync {}", path.display()));
            }
        }
        self.torn = false;

        let saved = Saved { progress: progress.clone(), state: trainee.state(), log_bytes };
        checkpoint::write(&self.path.join(CHECKPOINTS), &saved, self.settings.checkpoint.keep)?;
        (self.saved, self.saved_at) = ((saved.progress, log_bytes), Instant::now());
        let folder = self.path.join(BEST);
        if let Some(best) = progress.best.filter(|best| best.step == progress.step && !best.is_in(&folder)) {
            best.write(&folder, &trainee.files()?)?;
        }
        self.upload(Stage::Running)
    }

    /// Writes the last version.
    pub fn write_adapter(&mut self, files: &[(&str, Vec<u8>)]) -> anyhow::Result<()> {
        write_folder(&self.path.join(ADAPTER), files)?;
        self.finished = true;
        Ok(())
    }

    /// Adds what is safe and what to do, if `error` comes of a full disk.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let full = [ErrorKind::StorageFull, ErrorKind::QuotaExceeded, ErrorKind::FileTooLarge];
        if !error.root_cause().downcast_ref::<io::Error>().is_some_and(|cause| full.contains(&cause.kind())) {
            return error;
        }
        error.context(Setback(match self.saved.0.step {
            0 => "the disk is full; make room, and run the same command again".into(),
            step => format!("the disk is full; make room, and the same command resumes after step {step}"),
        }))
    }

    /// Fails if another learner has taken the run's bucket over.
    pub fn check_bucket(&self) -> anyhow::Result<()> {
        self.mirror.as_ref().map_or(Ok(()), Mirror::check)
    }

    /// Waits until the bucket has everything, if there is one. `stop` cuts short the wait for one that is down.
    /// Nothing is written after this.
    pub fn close(&mut self, stop: &CancellationToken) -> anyhow::Result<()> {
        self.upload(if self.finished { Stage::Finished } else { Stage::Stopped })?;
        self.mirror.take().map_or(Ok(()), |mirror| mirror.wait(stop))
    }

    fn upload(&self, stage: Stage) -> anyhow::Result<()> {
        let (Progress { step, best, .. }, log_bytes) = self.saved;
        let Some(mirror) = self.mirror.as_ref().filter(|_| self.saved.0.has_begun()) else { return Ok(()) };
        let path = self.checkpoint_path(step);
        let checkpoint = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let best = best.map(|best| (best, File::open(self.checkpoint_path(best.step)).ok()));
        let (evaluated, warm_steps) = (self.saved.0.is_evaluated(), self.saved.0.warm_steps());
        mirror.offer(Snapshot { step, warm_steps, evaluated, checkpoint, best, log_bytes, stage });
        Ok(())
    }

    fn checkpoint_path(&self, step: u64) -> PathBuf {
        self.path.join(CHECKPOINTS).join(checkpoint::file_name(step))
    }

    fn log_round(
        &mut self,
        log: Log,
        record: impl Serialize,
        round: &Round,
        report: Option<&StepReport>,
    ) -> anyhow::Result<()> {
        self.torn = true;
        let episodes = self.path.join(EPISODES).join(transcript::file_name(round.id.purpose.label(), round.id.step));
        transcript::write(&episodes, round, report, &self.settings)?;
        self.unsynced.push(episodes);
        for (log, lines) in
            [(Log::Ledger, json_lines(ledger::lines(round, report, &self.settings))?), (log, json_lines([record])?)]
        {
            let failure = || format!("cannot write {}", self.path.join(LOGS[log as usize]).display());
            (&self.logs[log as usize]).write_all(lines.as_bytes()).with_context(failure)?;
        }
        self.torn = false;
        Ok(())
    }
}

/// Opens a log for appending, without whatever it has beyond `bytes`. If it has less, it keeps its whole lines, and
/// `bytes` becomes their length.
fn open_log(path: &Path, bytes: &mut u64) -> anyhow::Result<File> {
    let mut open = || -> io::Result<File> {
        let file = File::options().create(true).append(true).open(path)?;
        let length = file.metadata()?.len();
        if length < *bytes {
            warn!("{} is shorter than it was at the checkpoint, so it will have a gap", path.display());
            *bytes = fs::read(path)?.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end as u64 + 1);
        }
        file.set_len(*bytes)?;
        Ok(file)
    };
    open().with_context(|| format!("cannot write {}", path.display()))
}
