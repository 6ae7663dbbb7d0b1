//! From a run directory to its bucket.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, bail, ensure};
use object_store::UpdateVersion;

use super::{
    Fenced,
    index::{BestEntry, Entry, Index, Object},
    store::{self, Store},
};
use crate::{
    best::{self, Best},
    checkpoint,
    files::{PARTIAL, names_in},
    layout::{
        ADAPTER, BEST, CHECKPOINTS, COMPARISON, CONVERSATIONS, CURVE, DIAGNOSES, EPISODES, LOGS, REPORT, SETTINGS,
        TABLE, WARM_START,
    },
    transcript,
};

/// While the run goes on, transcripts give way to the next checkpoint after this long.
const TRANSCRIPTS_TURN: Duration = Duration::from_secs(60);
/// Copies trust a look at the index for this long, so that thousands of transcripts do not each cost a request more.
const TRUST_CHECK_FOR: Duration = Duration::from_secs(1);

/// Where the run is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Running,
    Stopped,
    /// The final adapter is written.
    Finished,
}

/// What the bucket should come to hold. The checkpoints are open, so the directory is free to delete them.
pub(crate) struct Snapshot {
    pub step: u64,
    pub warm_steps: u64,
    /// Whether the checkpoint includes an evaluation of its own step.
    pub evaluated: bool,
    pub checkpoint: File,
    /// With its checkpoint, if the directory still has that.
    pub best: Option<(Best, Option<File>)>,
    /// Logs only grow, so their first bytes stay as they were at the checkpoint.
    pub log_bytes: [u64; 3],
    pub stage: Stage,
}

impl Snapshot {
    /// Whether this transcript is in the checkpoint's logs, and so is whole and will not be played again.
    fn covers(&self, name: &str) -> bool {
        let is_logged = self.evaluated || !name.starts_with("eval");
        transcript::step_of(name).is_some_and(|step| step < self.step || step == self.step && is_logged)
    }
}

pub(super) struct Uploader {
    store: Store,
    folder: PathBuf,
    keep: usize,
    is_foreign: fn(&Path) -> bool,
    /// As this learner last wrote it, without what it has found damaged.
    index: Index,
    /// The bucket's step when this learner took it over.
    inherited: u64,
    /// The objects that it has named so far.
    serial: u64,
    /// Those that no index lists yet, so that a second attempt need not send them again.
    unlisted: Vec<Object>,
    /// The length and time of each file when it was copied.
    copied: HashMap<String, (u64, SystemTime)>,
    transcripts: HashSet<String>,
    /// When a copy last made sure that the prefix is still this learner's.
    checked: Instant,
}

impl Uploader {
    /// For the run directory `folder`, once `index` is this learner's.
    pub async fn new(
        store: Store,
        index: Index,
        folder: PathBuf,
        keep: usize,
        is_foreign: fn(&Path) -> bool,
    ) -> anyhow::Result<Self> {
        let listed = store.list(EPISODES).await?.into_iter();
        // Any of a later step is of a history that was lost, and is replaced when that step is played again.
        let transcripts = listed.filter(|name| transcript::step_of(name) <= Some(index.step())).collect();
        Ok(Self {
            store,
            folder,
            keep,
            is_foreign,
            inherited: index.step(),
            index,
            serial: 0,
            unlisted: Vec::new(),
            copied: HashMap::new(),
            transcripts,
            checked: Instant::now(),
        })
    }

    /// The version of the bucket's index, if it has one. Fails with [`Fenced`] if that is another learner's.
    pub async fn check(&self) -> anyhow::Result<Option<UpdateVersion>> {
        let (stored, version) = Index::read(&self.store).await?.unzip();
        if stored.is_some_and(|stored| stored.holder != self.index.holder) {
            bail!(Fenced);
        }
        Ok(version)
    }

    /// What a resume needs comes first, then what people want. It may be dropped at any point, and called again.
    pub async fn upload(&mut self, snapshot: &Snapshot) -> anyhow::Result<()> {
        self.copy_if_changed(CONVERSATIONS.into()).await?;
        self.commit(snapshot).await?;
        self.delete_unlisted().await?;
        self.copy_results(snapshot).await?;
        let (names, began) = (names_in(&self.folder.join(EPISODES))?, Instant::now());
        for name in names.into_iter().filter(|name| snapshot.covers(name)) {
            let has_time = snapshot.stage != Stage::Running || began.elapsed() < TRANSCRIPTS_TURN;
            if has_time && !self.transcripts.contains(&name) {
                self.copy(&format!("{EPISODES}/{name}"), None).await?;
                self.transcripts.insert(name);
            }
        }
        Ok(())
    }

    /// Uploads the checkpoint and the logs, and only then lists them in the index.
    async fn commit(&mut self, snapshot: &Snapshot) -> anyhow::Result<()> {
        if self.check().await?.is_none() {
            // Somebody has emptied the prefix, so nothing that was sent can be counted on.
            (self.index.checkpoints, self.index.best, self.unlisted) = Default::default();
            (self.copied, self.transcripts) = Default::default();
        }
        let step = snapshot.step;
        let checkpoint = self.put_checkpoint(step, &snapshot.checkpoint).await?;
        let entry = match self.index.checkpoints.iter().find(|entry| entry.checkpoint == checkpoint) {
            Some(entry) => entry.clone(),
            None => {
                let [metrics, eval, ledger] = [0, 1, 2].map(|log| (LOGS[log], snapshot.log_bytes[log]));
                let logs = [self.put_log(metrics).await?, self.put_log(eval).await?, self.put_log(ledger).await?];
                Entry { step, warm_steps: snapshot.warm_steps, checkpoint, logs }
            }
        };
        let best = self.put_best(snapshot).await?;

        let mut index = self.index.clone();
        index.checkpoints.retain(|older| older.step < step);
        index.checkpoints.insert(0, entry);
        index.checkpoints.truncate(self.keep);
        index.best = best;
        // The version is read anew, since a write whose answer was lost may have moved it.
        if !index.write(&self.store, self.check().await?).await? {
            self.check().await?;
            bail!("its index changed while it was being written");
        }
        (self.index, self.unlisted) = (index, Vec::new());
        Ok(())
    }

    /// The bucket's copy stays for as long as it is the best, whatever has become of the directory's.
    async fn put_best(&mut self, snapshot: &Snapshot) -> anyhow::Result<Option<BestEntry>> {
        let Some((Best { step, reward_mean }, ref file)) = snapshot.best else { return Ok(None) };
        let listed = self.index.best.clone().filter(|best| (best.step, best.reward_mean) == (step, reward_mean));
        let (None, Some(file)) = (&listed, file) else { return Ok(listed) };
        Ok(Some(BestEntry { step, reward_mean, checkpoint: self.put_checkpoint(step, file).await? }))
    }

    async fn put_checkpoint(&mut self, step: u64, file: &File) -> anyhow::Result<Object> {
        let bytes = file.metadata()?.len();
        let blake3 = store::hash(file, bytes)?;
        if let Some(known) = self.index.objects().chain(&self.unlisted).find(|known| known.blake3 == blake3) {
            return Ok(known.clone());
        }
        let object = self.put(&checkpoint::file_name(step), file, bytes, blake3).await?;
        self.unlisted.push(object.clone());
        Ok(object)
    }

    async fn put_log(&mut self, (name, bytes): (&str, u64)) -> anyhow::Result<Object> {
        let file = File::open(self.folder.join(name)).with_context(|| format!("cannot read {name}"))?;
        self.put(name, &file, bytes, store::hash(&file, bytes)?).await
    }

    async fn put(&mut self, name: &str, file: &File, bytes: u64, blake3: String) -> anyhow::Result<Object> {
        self.serial += 1;
        let name = format!("{}.{}.{name}", self.index.holder.epoch, self.serial);
        self.store.upload(&Object::key(&name), file, bytes).await?;
        Ok(Object { name, bytes, blake3 })
    }

    /// A successor begins from the index that was just written and adds only objects of its own epoch,
    /// so this deletes nothing of its, even if it has taken over since.
    async fn delete_unlisted(&self) -> anyhow::Result<()> {
        for name in self.store.list(CHECKPOINTS).await? {
            let is_ours = Object::epoch_of(&name).is_some_and(|epoch| epoch <= self.index.holder.epoch);
            if is_ours && self.index.objects().all(|object| object.name != name) {
                self.store.delete(&Object::key(&name)).await?;
            }
        }
        Ok(())
    }

    /// Copies what people read under the names that it has in the directory. No resume depends on these.
    async fn copy_results(&mut self, snapshot: &Snapshot) -> anyhow::Result<()> {
        let mut folders = Vec::from_iter(best::is_ours(&self.folder.join(BEST)).then_some(BEST));
        let mut names = vec![SETTINGS.to_owned(), DIAGNOSES.into(), WARM_START.into()];
        // A verdict on a run that has since been trained further.
        if snapshot.step > self.inherited
            && !self.copied.contains_key(COMPARISON)
            && self.store.written_at(COMPARISON).await?.is_some()
        {
            self.store.delete(COMPARISON).await?;
        }
        // Until then, those in the directory are of a shorter run.
        if snapshot.stage == Stage::Finished {
            folders.insert(0, ADAPTER);
            names.push(COMPARISON.into());
            names.extend([TABLE, CURVE].map(String::from));
            if !(self.is_foreign)(&self.folder.join(REPORT)) && !self.has_fuller_report().await? {
                names.push(REPORT.into());
            }
        }
        for folder in folders.into_iter().filter(|folder| self.folder.join(folder).is_dir()) {
            let inside = names_in(&self.folder.join(folder))?.into_iter().filter(|name| !name.ends_with(PARTIAL));
            names.extend(inside.map(|name| format!("{folder}/{name}")));
        }
        for name in names {
            self.copy_if_changed(name).await?;
        }
        for (name, bytes) in LOGS.into_iter().zip(snapshot.log_bytes) {
            self.copy(name, Some(bytes)).await?;
        }
        Ok(())
    }

    async fn copy_if_changed(&mut self, name: String) -> anyhow::Result<()> {
        let Ok(found) = self.folder.join(&name).metadata() else { return Ok(()) };
        let stamp = (found.len(), found.modified()?);
        if found.is_file() && self.copied.get(&name) != Some(&stamp) {
            self.copy(&name, None).await?;
            self.copied.insert(name, stamp);
        }
        Ok(())
    }

    /// Whether the bucket's report is of the same last step, and the directory's lacks transcripts that the bucket has.
    async fn has_fuller_report(&self) -> anyhow::Result<bool> {
        let Some(last) = self.index.checkpoints.first().filter(|last| last.step == self.inherited) else {
            return Ok(false);
        };
        if self.transcripts.iter().all(|name| self.folder.join(EPISODES).join(name).exists()) {
            return Ok(false);
        }
        // One from before the checkpoint is of a shorter run.
        let written = self.store.written_at(REPORT).await?;
        Ok(written.is_some() && written >= self.store.written_at(&Object::key(&last.checkpoint.name)).await?)
    }

    /// Copies the first `bytes` of a file, or all, if it is still there.
    async fn copy(&mut self, name: &str, bytes: Option<u64>) -> anyhow::Result<()> {
        // A successor's copies have the same names.
        if self.checked.elapsed() >= TRUST_CHECK_FOR {
            self.check().await?;
            self.checked = Instant::now();
        }
        let file = match File::open(self.folder.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            file => file.with_context(|| format!("cannot read {name}"))?,
        };
        let length = file.metadata()?.len();
        ensure!(bytes <= Some(length), "{name} has been cut short");
        self.store.upload(name, &file, bytes.unwrap_or(length)).await
    }
}
