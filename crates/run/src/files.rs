//! Writes that outlast a crash, and the other chores of a folder.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use anyhow::Context;

/// The extension of a file that is still being written.
pub const PARTIAL: &str = "partial";

/// Replaces `path` with `bytes`, so that a crash or a full disk leaves either the old file or the new one.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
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
pub(crate) fn write_folder(folder: &Path, files: &[(&str, Vec<u8>)]) -> anyhow::Result<()> {
    make_folder(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    files.iter().try_for_each(|(name, bytes)| write_atomically(&folder.join(name), bytes))
}

/// Makes `folder` and those above it, so that they outlast a power cut.
pub(crate) fn make_folder(folder: &Path) -> io::Result<()> {
    let folder = std::path::absolute(folder)?;
    let missing = folder.ancestors().take_while(|above| !above.exists()).count();
    fs::create_dir_all(&folder)?;
    folder.ancestors().skip(1).take(missing).try_for_each(sync)
}

/// Waits until a file's contents, or a folder's names, are on the disk.
pub(crate) fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// The name of everything in `folder`.
pub fn names_in(folder: &Path) -> anyhow::Result<Vec<String>> {
    let names = fs::read_dir(folder).and_then(|entries| {
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect::<io::Result<_>>()
    });
    names.with_context(|| format!("cannot list {}", folder.display()))
}

/// Deletes the file, if it is there.
pub fn remove(path: &Path) -> anyhow::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot delete {}", path.display())),
    }
}
