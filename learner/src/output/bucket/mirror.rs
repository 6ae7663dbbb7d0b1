//! Keeps a bucket up with the run, on a thread of its own, so that training never waits for it.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail};
use tokio::{
    runtime::Runtime,
    sync::watch,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use troupe_input::InputError;
use troupe_service::exit::Resumable;

use super::{
    Fenced,
    upload::{Snapshot, Stage, Uploader},
};
use crate::output::Setback;

/// How often a learner with nothing to upload looks whether it still holds the prefix.
const CHECK_EVERY: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a run that has ended waits for a bucket that is down.
const PATIENCE: Duration = Duration::from_secs(600);
/// The same after a signal. An upload that is going well is never given up.
const PATIENCE_WHEN_STOPPED: Duration = Duration::from_secs(10);

type Offer = Option<Arc<Snapshot>>;

pub(in crate::output) struct Mirror {
    url: String,
    /// Only the newest matters: one that comes while another is being uploaded replaces any that waits.
    offers: watch::Sender<Offer>,
    /// Why the run's last upload is not done, from when an attempt at it fails until the next begins.
    trouble: watch::Receiver<Option<String>>,
    /// It ends when the last upload is done, or the prefix is another learner's.
    task: JoinHandle<Result<(), Fenced>>,
    runtime: Runtime,
}

impl Mirror {
    pub(super) fn start(runtime: Runtime, uploader: Uploader, url: String) -> Self {
        let ((offers, offered), (report, trouble)) = (watch::channel(None), watch::channel(None));
        let task = runtime.spawn(keep_up(uploader, offered, report, url.clone()));
        Self { url, offers, trouble, task, runtime }
    }

    pub fn offer(&self, snapshot: Snapshot) {
        self.offers.send_replace(Some(Arc::new(snapshot)));
    }

    /// Fails if the run must not go on.
    pub fn check(&self) -> anyhow::Result<()> {
        if self.task.is_finished() {
            return Err(fenced(&self.url));
        }
        Ok(())
    }

    /// Waits for the last upload, if there is one.
    pub fn wait(self, stop: &CancellationToken) -> anyhow::Result<()> {
        let Self { url, offers, mut trouble, task, runtime } = self;
        if !is_last(&offers.borrow()) {
            return Ok(());
        }
        if !task.is_finished() {
            info!("waiting for the upload to {url}");
        }
        let given_up = async {
            if timeout(PATIENCE, stop.cancelled()).await.is_ok() {
                sleep(PATIENCE_WHEN_STOPPED).await;
            }
            trouble.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone())
        };
        runtime.block_on(async {
            tokio::select! {
                biased;
                ended = task => ended.context("the upload crashed")?.map_err(|Fenced| fenced(&url)),
                Some(cause) = given_up => bail!(Resumable(format!(
                    "the run is saved in its directory, but {url} is behind; the same command uploads the rest: {cause}"
                ))),
            }
        })
    }
}

/// Exit code 2, so that whatever restarts learners does not set the two taking the prefix from each other.
fn fenced(url: &str) -> anyhow::Error {
    anyhow::Error::new(InputError(format!("{Fenced}, so this one stops")))
        .context(Setback(format!("checkpoint.url {url}")))
}

fn is_last(offer: &Offer) -> bool {
    offer.as_ref().is_some_and(|snapshot| snapshot.stage != Stage::Running)
}

async fn keep_up(
    mut uploader: Uploader,
    mut offered: watch::Receiver<Offer>,
    trouble: watch::Sender<Option<String>>,
    url: String,
) -> Result<(), Fenced> {
    let (mut ending, mut pause, mut owed) = (offered.clone(), FIRST_PAUSE, false);
    loop {
        if !owed && timeout(CHECK_EVERY, offered.changed()).await.is_err() {
            match uploader.check().await {
                Err(error) if error.is::<Fenced>() => return Err(Fenced),
                _ => continue,
            }
        }
        let offer = offered.borrow_and_update().clone();
        let Some(snapshot) = &offer else { return Ok(()) };
        let attempt = async {
            let Err(error) = uploader.upload(snapshot).await else { return Ok(true) };
            if error.is::<Fenced>() {
                return Err(Fenced);
            }
            warn!("cannot upload step {} to {url}, and will try again: {error:#}", snapshot.step);
            trouble.send_replace(is_last(&offer).then(|| format!("{error:#}")));
            sleep(if is_last(&offer) { FIRST_PAUSE } else { pause }).await;
            trouble.send_replace(None);
            Ok(false)
        };
        // The last checkpoint has only a grace period, so it does not wait for an earlier one.
        let done = tokio::select! {
            done = attempt => done?,
            () = async { drop(ending.wait_for(is_last).await) }, if !is_last(&offer) => false,
        };
        (owed, pause) = (!done, if done { FIRST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) });
        if done {
            info!("uploaded step {} to {url}", snapshot.step);
            if is_last(&offer) {
                return Ok(());
            }
        }
    }
}
