//! A run's copy in S3-compatible storage, from which a machine with an empty disk resumes it.
//!
//! - A checkpoint counts once the index lists it, and the index lists only objects that are whole, with their hashes.
//! - Each learner that starts writes itself into the index, and every write of the index is conditional. So an
//!   earlier learner that is still alive can neither add to the run nor delete from it, and a successor never has
//!   to wait for a dead one's lock to lapse.

mod index;
mod mirror;
mod restore;
mod store;
mod upload;

use std::{fmt, path::Path};

use anyhow::{Context, bail};
use object_store::aws::AmazonS3Builder;
use tokio::runtime::{Builder, Runtime};
use troupe_input::InputError;
use troupe_settings::{RunFile, Settings};

use self::{
    index::{Holder, Index},
    store::Store,
    upload::Uploader,
};
pub(super) use self::{
    mirror::Mirror,
    upload::{Snapshot, Stage},
};
use crate::{
    Identity,
    layout::{CURVE, EPISODES, REPORT, TABLE},
    manifest, migration, transcript,
};

/// Tries at taking a prefix whose index keeps changing.
const CLAIMS: usize = 5;
/// In a directory, a stranger's file of such a name is left alone. An upload would replace it.
const DERIVED: [&str; 3] = [TABLE, CURVE, REPORT];

#[derive(Debug, thiserror::Error)]
#[error("another learner has taken the run over")]
struct Fenced;

/// A prefix that is known to be reachable and writable, and is not yet this learner's.
pub struct Bucket {
    store: Store,
    nonce: u32,
    is_foreign: fn(&Path) -> bool,
    /// Its own, since reading and hashing a checkpoint would hold up the actors' streams.
    runtime: Runtime,
}

impl Bucket {
    /// The run's `checkpoint.url`, if it has one. A page that `is_foreign` is not uploaded.
    pub fn connect(run: &RunFile, is_foreign: fn(&Path) -> bool) -> anyhow::Result<Option<Self>> {
        let Some(url) = run.settings.checkpoint.url.as_deref().filter(|url| !url.is_empty()) else { return Ok(None) };
        let store =
            Store::new(url, AmazonS3Builder::from_env()).map_err(|problem| run.error("checkpoint.url", problem))?;
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let nonce = troupe_service::process::random() as u32;
        runtime.block_on(store.probe(&format!("probe-{nonce}"))).with_context(|| format!("checkpoint.url {url}"))?;
        Ok(Some(Self { store, nonce, is_foreign, runtime }))
    }

    /// That of the run which it holds, if any, to compare with `ours`.
    pub fn identity(&self, ours: &Identity) -> anyhow::Result<Option<Identity>> {
        let index = self.runtime.block_on(Index::read(&self.store));
        Ok(index
            .with_context(|| format!("checkpoint.url {}", self.store.url))?
            .map(|(index, _)| migration::identity(index.identity, ours)))
    }

    /// The text of its last few transcripts.
    pub fn transcripts(&self) -> anyhow::Result<Vec<String>> {
        self.runtime.block_on(async {
            let mut texts = Vec::new();
            for name in transcript::newest(self.store.list(EPISODES).await?) {
                let found = self.store.read(&format!("{EPISODES}/{name}")).await?;
                texts.extend(found.map(|(bytes, _)| String::from_utf8_lossy(&bytes).into_owned()));
            }
            Ok(texts)
        })
    }

    /// Makes the prefix this learner's. If it is further than the run directory `path` has `reached`, this brings
    /// the directory up to it, and says so.
    pub(super) fn take_over(
        self,
        path: &Path,
        settings: &Settings,
        identity: Identity,
        reached: Option<[u64; 2]>,
    ) -> anyhow::Result<(Mirror, bool)> {
        let Self { store, nonce, is_foreign, runtime } = self;
        let url = store.url.clone();
        let taken = runtime.block_on(async {
            // Before anything is fetched, or a learner that is still alive might delete it meanwhile.
            let mut index = claim(&store, nonce, identity, settings.train.steps).await?;
            let restored = restore::restore(&store, &mut index, path, reached).await?;
            anyhow::Ok((
                Uploader::new(store, index, path.into(), settings.checkpoint.keep, is_foreign).await?,
                restored,
            ))
        });
        let (uploader, restored) = taken.with_context(|| format!("checkpoint.url {url}"))?;
        Ok((Mirror::start(runtime, uploader, url), restored))
    }
}

/// Writes this learner into the index. One that is refused leaves the holder undisturbed.
async fn claim(store: &Store, nonce: u32, identity: Identity, steps: u64) -> anyhow::Result<Index> {
    let refuse = |problem: &dyn fmt::Display| InputError(format!("{problem}; choose another prefix"));
    for _ in 0..CLAIMS {
        let (stored, seen) = Index::read(store).await?.unzip();
        let epoch = stored.as_ref().map_or(0, |stored| stored.holder.epoch).saturating_add(1);
        let mut index = Index::new(Holder { epoch, nonce }, identity.clone());
        match stored {
            None => {
                let names = store.list("").await?;
                manifest::check_vacant(&DERIVED, |ours| names.iter().any(|name| name == ours))
                    .map_err(|error| refuse(&error))?;
            }
            Some(stored) => {
                // Even one with no checkpoint, since its learner may be on the way to the first.
                if let Some(difference) = identity.difference(&migration::identity(stored.identity.clone(), &identity))
                {
                    bail!(refuse(&format!("it holds another run: {difference}")));
                } else if stored.step() > steps {
                    bail!(InputError(format!(
                        "its run has taken {} steps, which is more than train.steps",
                        stored.step()
                    )));
                }
                (index.checkpoints, index.best) = (stored.checkpoints, stored.best);
            }
        }
        if index.write(store, seen).await? {
            return Ok(index);
        }
    }
    bail!("another learner keeps writing there")
}
