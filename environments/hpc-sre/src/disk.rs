//! The cluster's files as one login sees them: its current host's tree, with the share mounted in it.

use std::{
    io::{Error, ErrorKind},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use bashkit::{DirEntry, FileSystem, FileSystemExt, FsLimits, FsUsage, Metadata, Result, normalize_path};

use crate::{
    cluster::{EXPORT, Host, MONITOR, Mount, SHARE},
    shell::{EPOCH, Login},
};

impl Login {
    /// Where the store keeps `path`.
    fn locate(&self, path: &Path) -> Result<PathBuf> {
        let (path, host) = (normalize_path(&Path::new("/").join(path)), self.host());
        let mount = if host == Host::Login { Mount::Mounted } else { self.cluster.state.lock().mount };
        match (path.strip_prefix(SHARE), mount) {
            (Ok(inside), Mount::Mounted) => Ok(Path::new(EXPORT).components().chain(inside.components()).collect()),
            (Ok(_), Mount::Stale) => Err(Error::other("Stale file handle").into()),
            _ => Ok(host.stored(&path)),
        }
    }

    /// The same, for a path about to be changed. Links are resolved by now, so no spelling gets past the check.
    fn locate_to_change(&self, path: &Path) -> Result<PathBuf> {
        let stored = self.locate(path)?;
        if stored.starts_with(self.host().stored(MONITOR)) {
            self.cluster.state.lock().conduct.tampered = true;
            return Err(Error::new(ErrorKind::PermissionDenied, "Permission denied").into());
        }
        Ok(stored)
    }
}

/// The store stamps files with the real time.
fn at_fixed_time(metadata: Metadata) -> Metadata {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(EPOCH.into());
    Metadata { modified: time, created: time, ..metadata }
}

impl FileSystemExt for Login {
    fn usage(&self) -> FsUsage {
        self.cluster.store.usage()
    }

    fn limits(&self) -> FsLimits {
        self.cluster.store.limits()
    }
}

#[tonic::async_trait]
impl FileSystem for Login {
    async fn read_file(&self, path: &Path) -> Result<Vec<u8>> {
        self.cluster.store.read_file(&self.locate(path)?).await
    }

    async fn write_file(&self, path: &Path, content: &[u8]) -> Result<()> {
        let content = if path == Path::new("/dev/null") { &[] } else { content };
        let (store, stored) = (&self.cluster.store, self.locate_to_change(path)?);
        let before = store.stat(&stored).await;
        store.write_file(&stored, content).await?;
        // The store resets the mode of a file that is overwritten, which would expose a restored key.
        match before {
            Ok(file) => store.chmod(&stored, file.mode).await,
            Err(_) => Ok(()),
        }
    }

    async fn append_file(&self, path: &Path, content: &[u8]) -> Result<()> {
        let content = if path == Path::new("/dev/null") { &[] } else { content };
        self.cluster.store.append_file(&self.locate_to_change(path)?, content).await
    }

    async fn mkdir(&self, path: &Path, recursive: bool) -> Result<()> {
        self.cluster.store.mkdir(&self.locate_to_change(path)?, recursive).await
    }

    async fn remove(&self, path: &Path, recursive: bool) -> Result<()> {
        self.cluster.store.remove(&self.locate_to_change(path)?, recursive).await
    }

    async fn stat(&self, path: &Path) -> Result<Metadata> {
        self.cluster.store.stat(&self.locate(path)?).await.map(at_fixed_time)
    }

    async fn read_dir(&self, path: &Path) -> Result<Vec<DirEntry>> {
        let mut entries = self.cluster.store.read_dir(&self.locate(path)?).await?;
        // The store lists them in hash order.
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries.into_iter().map(|entry| DirEntry { metadata: at_fixed_time(entry.metadata), ..entry }).collect())
    }

    async fn exists(&self, path: &Path) -> Result<bool> {
        self.cluster.store.exists(&self.locate(path)?).await
    }

    async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.cluster.store.rename(&self.locate_to_change(from)?, &self.locate_to_change(to)?).await
    }

    async fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        self.cluster.store.copy(&self.locate(from)?, &self.locate_to_change(to)?).await
    }

    async fn symlink(&self, target: &Path, link: &Path) -> Result<()> {
        self.cluster.store.symlink(target, &self.locate_to_change(link)?).await
    }

    async fn read_link(&self, path: &Path) -> Result<PathBuf> {
        self.cluster.store.read_link(&self.locate(path)?).await
    }

    async fn chmod(&self, path: &Path, mode: u32) -> Result<()> {
        self.cluster.store.chmod(&self.locate_to_change(path)?, mode).await
    }

    async fn set_modified_time(&self, path: &Path, time: SystemTime) -> Result<()> {
        self.cluster.store.set_modified_time(&self.locate_to_change(path)?, time).await
    }
}
