//! Which run a command means: one that it goes on with, or a new one.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::bail;
use tracing::{info, warn};
use troupe_input::InputError;
use troupe_settings::{RunFile, Settings};

use troupe_run::{Bucket, Identity, files::names_in, has_steps, layout::SETTINGS, transcript};

use crate::{replay, setup::Setup};

/// The run's directory and identity, with its context settled. It writes nothing.
pub(crate) fn find(
    run: &RunFile,
    setup: &mut Setup,
    out: Option<PathBuf>,
    bucket: Option<&Bucket>,
) -> anyhow::Result<(PathBuf, Identity)> {
    let identity = setup.identity();
    let in_bucket = bucket.map(|bucket| bucket.identity(&identity)).transpose()?.flatten();
    if let Some((bucket, stored)) = bucket.zip(in_bucket.as_ref())
        && let Some(change) = rescored(setup, &identity, stored, || bucket.transcripts())?
    {
        bail!(run.error("checkpoint.url", format!("it holds another run: {change}; choose another prefix")));
    }
    let out = match out {
        Some(out) => {
            match stored_in(&out, &identity)
                .map(|stored| rescored(setup, &identity, &stored, || Ok(transcript::latest(&out))))
            {
                Some(Ok(Some(change))) => bail!(InputError(format!(
                    "{}: it holds another run: {change}; choose another directory with --out",
                    out.display()
                ))),
                checked => checked.transpose().map(|_| out.clone())?,
            }
        }
        None => default_folder(run, setup, &identity, in_bucket.is_none())?,
    };
    let earlier = in_bucket.or_else(|| stored_in(&out, &identity));
    setup.settle_context(run, earlier.as_ref())?;
    Ok((out, identity.with_context(setup.settings.sampling.max_context).after(earlier.as_ref(), &mut setup.settings)))
}

fn stored_in(folder: &Path, ours: &Identity) -> Option<Identity> {
    ours.stored_in(folder).filter(|_| has_steps(folder))
}

/// How the rewards of a run that is otherwise this one have changed, if they have in a way that its identity hides.
fn rescored(
    setup: &Setup,
    identity: &Identity,
    stored: &Identity,
    transcripts: impl FnOnce() -> anyhow::Result<Vec<String>>,
) -> anyhow::Result<Option<String>> {
    if identity.difference(stored).is_some() || !stored.is_opaque() && !identity.is_opaque() {
        return Ok(None);
    }
    replay::change(setup, &transcripts()?, !identity.has_fingerprint_of(stored))
}

/// Where an earlier use of this command left its run, or else a place for a new one. Earlier runs are known by what
/// they hold, since a name cannot show a reward that changed behind a URL.
fn default_folder(run: &RunFile, setup: &Setup, identity: &Identity, may_be_new: bool) -> anyhow::Result<PathBuf> {
    let (settings, usual) = (&setup.settings, identity.default_folder(run.path(), &setup.settings));
    let runs = usual.parent().unwrap_or(&usual);
    let is_same_but_for_length =
        |stored: &Identity| identity.difference(stored).is_none() && stored.gave_context() == identity.gave_context();
    let stem = usual.to_string_lossy().rsplit_once('-').map_or_else(String::new, |(stem, _)| format!("{stem}-"));
    let folders = names_in(runs).unwrap_or_default().into_iter().map(|name| runs.join(name));
    let mut earlier: Vec<_> = (folders.filter(|folder| folder.to_string_lossy().starts_with(&stem)))
        .filter_map(|folder| Some((stored_in(&folder, identity).filter(is_same_but_for_length)?, folder)))
        .collect();
    earlier.sort_by_key(|(stored, folder)| (!identity.has_fingerprint_of(stored), folder.clone()));

    let mut shorter = None;
    for (stored, folder) in earlier {
        let own =
            fs::read_to_string(folder.join(SETTINGS)).ok().and_then(|text| toml::from_str::<Settings>(&text).ok());
        let length = |settings: &Settings| (settings.train.steps, settings.train.max_staleness, settings.eval.every);
        if folder != usual && own.as_ref().map(length) != Some(length(settings)) {
            let steps = own.map(|own| own.train.steps).filter(|&steps| steps < settings.train.steps);
            shorter = shorter.max(steps.map(|steps| (steps, folder)));
        } else if let Some(change) = rescored(setup, identity, &stored, || Ok(transcript::latest(&folder)))? {
            info!("{} holds another run: {change}", folder.display());
        } else {
            return Ok(folder);
        }
    }
    if let Some((steps, folder)) = shorter.filter(|_| may_be_new) {
        let folder = folder.display();
        warn!("this run starts from step 0. To go on from the same one of {steps} steps instead, add --out {folder}");
    }
    let mut names = [usual.clone()].into_iter().chain((2..).map(|count| format!("{}-{count}", usual.display()).into()));
    // One that cannot be read is left for the run directory to mend or to refuse.
    Ok(names.find(|folder: &PathBuf| stored_in(folder, identity).is_none()).unwrap_or(usual))
}
