//! A dataset's repository: which files it has, and those of them that are asked for.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Cache, Hub, HubError, Kind, Progress, Remote, names};

/// What the Hub says of a revision.
#[derive(Deserialize, Serialize)]
pub(crate) struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize, Serialize)]
struct Sibling {
    rfilename: String,
}

/// One commit of a dataset.
pub struct Dataset<'a> {
    cache: Cache,
    remote: Remote<'a>,
    offline: bool,
    revision: &'a str,
    listing: Listing,
}

impl Hub {
    /// Gives what `read` makes of the dataset `name` at `revision`. If the Hub cannot be reached, that is the commit
    /// that was last read. This blocks, so keep it off an async runtime's threads.
    pub fn dataset<T>(
        &self,
        name: &str,
        revision: &str,
        read: impl Fn(&Dataset) -> Result<T, HubError>,
    ) -> Result<T, HubError> {
        names::check(Kind::Dataset, name, revision)?;
        let cache = || self.cache(Kind::Dataset, name);
        let open = |listing, offline| {
            let remote = Remote::new(self, Kind::Dataset, name, revision)?;
            Ok(Dataset { cache: cache(), remote, offline, revision, listing })
        };
        let cached = || {
            let listing = serde_json::from_slice(&cache().listing(&cache().commit(revision)?)?).ok()?;
            Some(open(listing, true).and_then(|dataset| read(&dataset)))
        };
        if self.offline || names::is_commit(revision) {
            match cached() {
                Some(Ok(found)) => return Ok(found),
                other if self.offline => return other.unwrap_or_else(|| Err(self.not_cached(name))),
                _ => {}
            }
        }
        let fresh = || {
            let is_cached = cache().commit(revision).is_some_and(|commit| cache().listing(&commit).is_some());
            let remote = Remote::new(self, Kind::Dataset, name, revision)?;
            match remote.listing(is_cached) {
                Err(HubError::Transfer { .. }) if is_cached && !matches!(cached(), Some(Ok(_))) => {
                    remote.listing(false)
                }
                listing => listing,
            }
            .and_then(|listing| open(listing, false))
            .and_then(|dataset| read(&dataset).and_then(|found| dataset.remember().map(|()| found)))
        };
        match fresh() {
            Err(error @ (HubError::Transfer { .. } | HubError::Denied { .. })) => match cached() {
                Some(Ok(found)) => {
                    tracing::warn!("using the cached copy of {name}: {error}");
                    Ok(found)
                }
                _ => Err(error),
            },
            result => result,
        }
    }
}

impl Listing {
    /// Whether all that will become part of a path in the cache is fit for that.
    pub(crate) fn is_sound(&self) -> bool {
        names::is_commit(&self.sha) && self.siblings.iter().all(|file| names::is_inside(&file.rfilename))
    }
}

impl Dataset<'_> {
    /// The commit.
    pub fn commit(&self) -> &str {
        &self.listing.sha
    }

    /// The path of every file, from the top of the repository.
    pub fn files(&self) -> Vec<&str> {
        self.listing.siblings.iter().map(|file| &*file.rfilename).collect()
    }

    /// Where one of [`Self::files`] is in the cache. It is downloaded first if it is not there.
    pub fn fetch(&self, file: &str, progress: &mut Progress) -> Result<PathBuf, HubError> {
        let path = self.cache.snapshot(self.commit()).join(file);
        if self.offline && !path.is_file() {
            return Err(self.remote.unusable(format!("HF_HUB_OFFLINE is set, and the cache lacks its {file}")));
        }
        match self.cache.fetch(&self.remote, self.commit(), file, progress)? {
            true => Ok(path),
            false => Err(self.remote.failure(file, "the Hub lists it but does not send it")),
        }
    }

    /// Only once all is fetched, so that a broken download does not hide an earlier commit from runs with no network.
    fn remember(&self) -> Result<(), HubError> {
        self.cache.set_listing(self.commit(), &serde_json::json!(self.listing).to_string())?;
        self.cache.set_commit(self.revision, self.commit())
    }
}
