//! What `learner eval --out` writes.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use troupe_episode::Round;
use troupe_input::InputError;
use troupe_settings::Settings;

use super::{
    EvalRecord, json_lines,
    layout::{COMPARISON, MANIFEST, RANKING},
    transcript,
};
use crate::files::remove;

/// One that is open for writing.
pub struct EvalDirectory {
    episodes: PathBuf,
    log: File,
}

impl EvalDirectory {
    /// Replaces an earlier evaluation in `path`, but never a run's logs.
    pub fn create(path: &Path) -> anyhow::Result<Self> {
        let refuse = |problem: &dyn std::fmt::Display| InputError(format!("--out {}: {problem}", path.display()));
        if path.join(MANIFEST).exists() {
            bail!(refuse(&"it holds a training run, whose logs would be overwritten; choose a folder inside it"));
        }
        [COMPARISON, RANKING].iter().try_for_each(|name| remove(&path.join(name))).map_err(|error| refuse(&error))?;
        let episodes = path.join("episodes");
        let log = fs::create_dir_all(&episodes).and_then(|()| File::create(path.join("eval.jsonl")));
        Ok(Self { episodes, log: log.map_err(|error| refuse(&error))? })
    }

    /// Writes one policy's transcript and its line.
    pub fn log(&mut self, record: &EvalRecord, round: &Round, settings: &Settings) -> anyhow::Result<()> {
        transcript::write(&self.episodes.join(format!("{}.jsonl", record.policy)), round, None, settings)?;
        self.log.write_all(json_lines([record])?.as_bytes()).context("cannot write eval.jsonl")
    }
}
