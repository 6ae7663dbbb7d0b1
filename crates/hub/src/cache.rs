//! One repository's part of the cache, laid out and locked as `huggingface_hub` does it.
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock
//! models--OWNER--NAME/
//!   blobs/ETAG                a file's contents
//!   snapshots/COMMIT/FILE     a link to its blob
//!   .no_exist/COMMIT/FILE     empty: the commit has no such file
//!   refs/REVISION             the commit that a branch or tag last named
//!   listings/COMMIT           Troupe's own: the files of a dataset
//! ```

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use crate::{HubError, Kind, Progress, Remote, download::download, names};

/// One repository's part of the cache.
pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(crate) fn new(root: &Path, kind: Kind, name: &str) -> Self {
        let own = format!("{}s--{}", kind.noun(), name.replace('/', "--"));
        Self { folder: root.join(&own), locks: root.join(".locks").join(own) }
    }

    /// The commit that `revision` named when it was last fetched.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if names::is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| names::is_commit(commit))
    }

    /// Records that `revision` names `commit`.
    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<(), HubError> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        self.write(&self.folder.join("refs").join(revision), commit)
    }

    pub(crate) fn listing(&self, commit: &str) -> Option<Vec<u8>> {
        fs::read(self.folder.join("listings").join(commit)).ok()
    }

    pub(crate) fn set_listing(&self, commit: &str, listing: &str) -> Result<(), HubError> {
        if self.listing(commit).as_deref() == Some(listing.as_bytes()) {
            return Ok(());
        }
        self.write(&self.folder.join("listings").join(commit), listing)
    }

    fn write(&self, path: &Path, text: &str) -> Result<(), HubError> {
        create(path, |path| {
            // A temporary file is private by default, and caches are shared.
            let mut file =
                tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(&self.folder)?;
            file.write_all(text.as_bytes())?;
            file.persist(path)?;
            Ok(())
        })
    }

    /// The folder of the cached files of `commit`.
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Brings `file` into the snapshot of `commit`, and says whether it exists.
    pub fn fetch(&self, remote: &Remote, commit: &str, file: &str, progress: &mut Progress) -> Result<bool, HubError> {
        if self.snapshot(commit).join(file).is_file() {
            return Ok(true);
        }
        let Some(entry) = remote.entry(commit, file)? else { return Ok(false) };
        self.insert(commit, file, &entry.etag, |path| download(remote, &entry, path, progress))?;
        Ok(true)
    }

    /// Whether `commit` is known to have no `file`.
    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    /// Remembers that `commit` has no `file`. That only saves a request, so a read-only cache is no error.
    pub fn set_absent(&self, commit: &str, file: &str) {
        if let Err(error) = create(&self.absence(commit, file), |path| fs::write(path, "")) {
            tracing::debug!("{error}");
        }
    }

    /// Links `file` of `commit` to the blob `etag`. If that is missing, `download` first completes the file at the
    /// path it is given, which may hold the start of an earlier attempt. One process at a time does this.
    fn insert(
        &self,
        commit: &str,
        file: &str,
        etag: &str,
        download: impl FnOnce(&Path) -> Result<(), HubError>,
    ) -> Result<(), HubError> {
        let _lock = create(&self.locks.join(format!("{etag}.lock")), |path| {
            let lock = File::options().create(true).append(true).open(path)?;
            lock.lock().map(|()| lock)
        })?;
        let blobs = self.folder.join("blobs");
        let blob = blobs.join(etag);
        if !blob.is_file() {
            let partial = blobs.join(format!("{etag}.incomplete"));
            fs::create_dir_all(&blobs).map_err(HubError::at(&blobs))?;
            download(&partial)?;
            fs::rename(&partial, &blob).map_err(HubError::at(&blob))?;
        }
        create(&self.snapshot(commit).join(file), |link| {
            if link.is_file() {
                return Ok(());
            }
            if link.is_symlink() {
                fs::remove_file(link)?;
            }
            symlink(format!("{}../../blobs/{etag}", "../".repeat(file.matches('/').count())), link)
        })
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }
}

/// Makes the folders above `path`, then calls `make` on it.
fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, HubError> {
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path)).map_err(HubError::at(path))
}
