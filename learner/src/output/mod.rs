//! What a run leaves behind, and what it shows meanwhile. `docs/reference/run-directory.md` describes the files.

mod best;
mod bucket;
mod checkpoint;
mod comparison;
mod directory;
mod display;
mod eval_directory;
mod identity;
mod loggers;
mod manifest;
mod pace;
mod records;
mod transcript;

use std::{
    fmt,
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use anyhow::Context;

pub(crate) use self::{
    bucket::Bucket,
    checkpoint::{Progress, Saved},
    comparison::{Comparison, Counts, Estimate, Scores, Verdict},
    directory::{EPISODES, LOGS, RunDirectory, SETTINGS},
    display::{Display, print, watch_evaluation},
    eval_directory::EvalDirectory,
    identity::Identity,
    loggers::Loggers,
    manifest::{MANIFEST, has_steps},
    records::{EvalRecord, StepRecord, Supply, Timing},
    transcript::{file_name as transcript_name, newest as newest_transcripts, readable},
};

/// The extension of a file that is still being written.
pub(crate) const PARTIAL: &str = "partial";

/// The context of a failure that ends this learner but not the run, which another is to take up.
/// It has no say in the exit code.
#[derive(Debug)]
pub(crate) struct Setback(String);

impl fmt::Display for Setback {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Replaces `path` with `bytes`, so that a crash or a full disk leaves either the old file or the new one.
pub(crate) fn write_atomically(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    let partial = path.with_extension(PARTIAL);
    let write = || -> io::Result<()> {
        let mut file = File::create(&partial)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&partial, path)?;
        path.parent().map_or(Ok(()), sync)
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial))).with_context(|| format!("cannot write {}", path.display()))
}

/// Makes `folder` if it is not there, and replaces each of `files` in it.
fn write_folder(folder: &Path, files: &[(&str, Vec<u8>)]) -> anyhow::Result<()> {
    make_folder(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    files.iter().try_for_each(|(name, bytes)| write_atomically(&folder.join(name), bytes))
}

/// Makes `folder` and those above it, so that they outlast a power cut.
fn make_folder(folder: &Path) -> io::Result<()> {
    let folder = std::path::absolute(folder)?;
    let missing = folder.ancestors().take_while(|above| !above.exists()).count();
    fs::create_dir_all(&folder)?;
    folder.ancestors().skip(1).take(missing).try_for_each(sync)
}

/// Waits until a file's contents, or a folder's names, are on the disk.
fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// The name of everything in `folder`.
fn names_in(folder: &Path) -> anyhow::Result<Vec<String>> {
    let names = fs::read_dir(folder).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect::<io::Result<_>>()
    });
    names.with_context(|| format!("cannot list {}", folder.display()))
}

fn remove(path: &Path) -> anyhow::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot delete {}", path.display())),
    }
}

/// `records` as JSON Lines.
fn json_lines(records: impl IntoIterator<Item = impl serde::Serialize>) -> serde_json::Result<String> {
    records.into_iter().map(|record| Ok(serde_json::to_string(&record)? + "\n")).collect()
}
