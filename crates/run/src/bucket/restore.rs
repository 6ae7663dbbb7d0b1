//! From a bucket to a run directory that is empty, or behind it.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use tracing::{info, warn};
use troupe_input::InputError;

use super::{
    index::{Entry, Index, Object},
    store::{self, Store},
};
use crate::{
    checkpoint,
    files::{PARTIAL, remove, sync, write_atomically},
    layout::{CHECKPOINTS, CONVERSATIONS, EPISODES, LOGS},
    transcript,
};

/// Brings the newest whole checkpoint after the step and warm steps that the run directory `path` has `reached`, and says
/// whether there was one. Those that are found damaged leave `index`.
pub(super) async fn restore(
    store: &Store,
    index: &mut Index,
    path: &Path,
    reached: Option<[u64; 2]>,
) -> anyhow::Result<bool> {
    let (download, had_any) = (Download { store, folder: path.join(CHECKPOINTS) }, !index.checkpoints.is_empty());
    while let Some(entry) = index.checkpoints.first().filter(|entry| Some([entry.step, entry.warm_steps]) > reached) {
        let Some(mut moves) = download.entry(entry, path).await? else {
            index.checkpoints.remove(0);
            continue;
        };
        if let Some(best) = index.best.clone().filter(|best| best.step < entry.step) {
            match download.object(&best.checkpoint, &download.checkpoint(best.step)).await? {
                Some(fetched) => moves.push(fetched),
                None => index.best = None,
            }
        }
        if entry.step == 0
            && let Some((conversations, _)) = store.read(CONVERSATIONS).await?
        {
            write_atomically(&path.join(CONVERSATIONS), &conversations)?;
        }
        // What is here may be of a history that the bucket's parted from, so it goes before the logs are replaced.
        // A crash from here on leaves the directory behind the bucket, and the next start restores it again.
        transcript::remove_after(&path.join(EPISODES), reached.map_or(0, |[step, _]| step))?;
        checkpoint::list(&download.folder)?.iter().try_for_each(|(_, old)| remove(old))?;
        sync(&download.folder)?;
        for (from, to) in moves {
            let moved = fs::rename(from, &to).and_then(|()| to.parent().map_or(Ok(()), sync));
            moved.with_context(|| format!("cannot write {}", to.display()))?;
        }
        info!("fetched the checkpoint of step {} from {}", entry.step, store.url);
        return Ok(true);
    }
    if had_any && index.checkpoints.is_empty() && reached.is_none() {
        bail!(InputError::new("every checkpoint there is damaged; choose another prefix to start again"));
    }
    Ok(false)
}

/// A file that has been fetched and checked, and where it belongs.
type Move = (PathBuf, PathBuf);

struct Download<'a> {
    store: &'a Store,
    /// The run's `checkpoints/`, in which files wait until all are here.
    folder: PathBuf,
}

impl Download<'_> {
    fn checkpoint(&self, step: u64) -> PathBuf {
        self.folder.join(checkpoint::file_name(step))
    }

    /// The logs and then the checkpoint, or `None` if one is damaged.
    async fn entry(&self, entry: &Entry, run: &Path) -> anyhow::Result<Option<Vec<Move>>> {
        let logs = entry.logs.iter().zip(LOGS.map(|name| run.join(name)));
        let mut moves = Vec::new();
        for (object, place) in logs.chain([(&entry.checkpoint, self.checkpoint(entry.step))]) {
            let Some(fetched) = self.object(object, &place).await? else { return Ok(None) };
            moves.push(fetched);
        }
        Ok(Some(moves))
    }

    /// `None` if it is damaged. An outage is an error, never a reason to go back to an older checkpoint.
    async fn object(&self, object: &Object, place: &Path) -> anyhow::Result<Option<Move>> {
        let (key, partial) = (Object::key(&object.name), self.folder.join(place.file_name().unwrap_or_default()));
        let partial = partial.with_extension(PARTIAL);
        let failure = || format!("cannot write {}", partial.display());
        let file = File::options().read(true).write(true).create(true).truncate(true).open(&partial);
        let file = file.with_context(failure)?;
        if !self.store.download(&key, &file, object.bytes).await? || store::hash(&file, object.bytes)? != object.blake3
        {
            warn!("passing over {}/{key}: it is missing, or does not match its checksum", self.store.url);
            return remove(&partial).map(|()| None);
        }
        file.sync_all().with_context(failure)?;
        Ok(Some((partial, place.into())))
    }
}
