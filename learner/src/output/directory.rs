//! The run directory. One learner owns it at a time, and never overwrites another run's work.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use troupe_service::{InputError, Settings};

use super::{EvalRecord, Identity, Progress, Saved, StepRecord, checkpoint, json_lines, transcript, write_atomically};
use crate::{fleet::Round, grpo::StepReport, trainee::Trainee};

const FORMAT: u32 = 1;
pub(super) const MANIFEST: &str = "troupe.json";
const SETTINGS: &str = "run.toml";
const LOGS: [&str; 3] = ["metrics.jsonl", "eval.jsonl", "ledger.jsonl"];
const EPISODES: &str = "episodes";
const CHECKPOINTS: &str = "checkpoints";
const ADAPTER: &str = "adapter";

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    identity: Identity,
}

#[derive(Clone, Copy)]
enum Log {
    Metrics,
    Eval,
    Ledger,
}

pub(crate) struct RunDirectory {
    path: PathBuf,
    settings: Settings,
    logs: [File; 3],
    /// What the newest checkpoint holds.
    saved: Progress,
    /// A write failed, so the logs are behind the weights, and a checkpoint now would leave a gap in them.
    torn: bool,
    /// Locked for as long as this learner lives.
    _folder: File,
}

impl RunDirectory {
    /// Opens or makes the directory, and rolls it back to its newest checkpoint, if it has one.
    pub fn open(path: &Path, settings: &Settings, identity: Identity) -> anyhow::Result<(Self, Option<Saved>)> {
        let refuse = |problem: String| InputError(format!("{}: {problem}", path.display()));
        let folder = fs::create_dir_all(path).and_then(|()| File::open(path));
        let folder = folder.map_err(|error| refuse(format!("cannot be the run directory: {error}")))?;
        // Some network file systems have no locks; a run there goes without.
        if let Err(TryLockError::WouldBlock) = folder.try_lock() {
            bail!(refuse("another learner is using this directory".into()));
        }
        check_owner(path, &identity)
            .map_err(|problem| refuse(format!("{problem}; choose another directory with --out")))?;

        write_atomically(&path.join(MANIFEST), &serde_json::to_vec_pretty(&Manifest { format: FORMAT, identity })?)?;
        for name in [EPISODES, CHECKPOINTS] {
            fs::create_dir_all(path.join(name)).with_context(|| format!("cannot write to {}", path.display()))?;
        }
        let saved = checkpoint::read_newest(&path.join(CHECKPOINTS))?;
        let (progress, log_bytes) =
            saved.as_ref().map(|saved| (saved.progress.clone(), saved.log_bytes)).unwrap_or_default();
        if saved.is_none() && path.join(ADAPTER).exists() {
            bail!(refuse(
                "it holds a finished run with no checkpoint to go on from; choose another directory with --out".into()
            ));
        } else if progress.step > settings.train.steps {
            bail!(refuse(format!("its run has taken {} steps, which is more than train.steps", progress.step)));
        }
        write_atomically(&path.join(SETTINGS), toml::to_string(settings)?.as_bytes())?;

        let [metrics, eval, ledger] = [0, 1, 2].map(|log| open_log(&path.join(LOGS[log]), log_bytes[log]));
        transcript::remove_after(&path.join(EPISODES), progress.step)?;
        let logs = [metrics?, eval?, ledger?];
        Ok((
            Self { path: path.into(), settings: settings.clone(), logs, saved: progress, torn: false, _folder: folder },
            saved,
        ))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn log_step(&mut self, record: &StepRecord, round: &Round, report: &StepReport) -> anyhow::Result<()> {
        self.log_round(Log::Metrics, record, round, Some(report))
    }

    pub fn log_evaluation(&mut self, record: &EvalRecord, round: &Round) -> anyhow::Result<()> {
        self.log_round(Log::Eval, record, round, None)
    }

    /// Saves the run, unless it has not moved since it was last saved.
    pub fn checkpoint(&mut self, progress: &Progress, trainee: &dyn Trainee) -> anyhow::Result<()> {
        if progress.step == 0 || *progress == self.saved || self.torn {
            return Ok(());
        }
        let mut log_bytes = [0; 3];
        for (bytes, log) in log_bytes.iter_mut().zip(&self.logs) {
            *bytes = log.sync_data().and_then(|()| log.metadata()).context("cannot sync the logs")?.len();
        }
        let saved = Saved { progress: progress.clone(), state: trainee.state(), log_bytes };
        checkpoint::write(&self.path.join(CHECKPOINTS), &saved, self.settings.checkpoint.keep)?;
        self.saved = saved.progress;
        Ok(())
    }

    pub fn write_adapter(&self, files: &[(&str, Vec<u8>)]) -> anyhow::Result<()> {
        let folder = self.path.join(ADAPTER);
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        files.iter().try_for_each(|(name, bytes)| write_atomically(&folder.join(name), bytes))
    }

    fn log_round(
        &mut self,
        log: Log,
        record: impl Serialize,
        round: &Round,
        report: Option<&StepReport>,
    ) -> anyhow::Result<()> {
        self.torn = true;
        transcript::write(&self.path.join(EPISODES).join(transcript::file_name(round)), round, report, &self.settings)?;
        for (log, lines) in
            [(Log::Ledger, json_lines(transcript::ledger(round, report))?), (log, json_lines([record])?)]
        {
            let failure = || format!("cannot write {}", self.path.join(LOGS[log as usize]).display());
            (&self.logs[log as usize]).write_all(lines.as_bytes()).with_context(failure)?;
        }
        self.torn = false;
        Ok(())
    }
}

/// Says why this run may not write in `path`, if it may not.
fn check_owner(path: &Path, identity: &Identity) -> anyhow::Result<()> {
    let manifest = match fs::read(path.join(MANIFEST)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let mut ours = [SETTINGS, EPISODES, CHECKPOINTS, ADAPTER].into_iter().chain(LOGS);
            return ours
                .find(|name| path.join(name).exists())
                .map_or(Ok(()), |name| bail!("a run would overwrite its {name}"));
        }
        bytes => serde_json::from_slice::<serde_json::Value>(&bytes?)
            .with_context(|| format!("its {MANIFEST} is damaged"))?,
    };
    ensure!(manifest["format"] == FORMAT, "it has format {}, and this Troupe reads {FORMAT}", manifest["format"]);
    let manifest: Manifest = serde_json::from_value(manifest).with_context(|| format!("its {MANIFEST} is damaged"))?;
    // A run that failed before its first step has nothing to lose.
    let has_steps = fs::metadata(path.join(LOGS[Log::Metrics as usize])).is_ok_and(|log| log.len() > 0)
        || fs::read_dir(path.join(CHECKPOINTS)).is_ok_and(|mut files| files.next().is_some());
    match identity.difference(&manifest.identity) {
        Some(difference) if has_steps => bail!("it holds another run: {difference}"),
        _ => Ok(()),
    }
}

/// Opens a log for appending, without whatever it has beyond `bytes`.
fn open_log(path: &Path, bytes: u64) -> anyhow::Result<File> {
    let open = || -> io::Result<File> {
        let file = File::options().create(true).append(true).open(path)?;
        file.set_len(bytes.min(file.metadata()?.len()))?;
        Ok(file)
    };
    open().with_context(|| format!("cannot write {}", path.display()))
}
