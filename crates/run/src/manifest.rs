//! Whose run a directory or a bucket holds.

use std::{fs, io, path::Path};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Identity, layout::MANIFEST, migration};
use crate::{
    files::write_atomically,
    layout::{ADAPTER, BEST, CHECKPOINTS, CONVERSATIONS, EPISODES, LOGS, SETTINGS, WARM_START},
};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    identity: Identity,
}

pub(super) fn write(path: &Path, identity: &Identity) -> anyhow::Result<()> {
    let manifest = Manifest { format: FORMAT, identity: identity.clone() };
    write_atomically(&path.join(MANIFEST), &serde_json::to_vec_pretty(&manifest)?)
}

/// Refuses a place with no run in it, if something `exists` there that a run would write.
/// `also` names more such files.
pub(super) fn check_vacant(also: &[&str], exists: impl Fn(&str) -> bool) -> anyhow::Result<()> {
    let mut ours = [SETTINGS, EPISODES, CHECKPOINTS, ADAPTER, BEST, WARM_START, CONVERSATIONS]
        .into_iter()
        .chain(LOGS)
        .chain(also.iter().copied());
    ours.find(|name| exists(name)).map_or(Ok(()), |name| bail!("a run would overwrite its {name}"))
}

/// Reads the file `name`, unless it states another format than `format`.
pub(super) fn parse<T: for<'a> Deserialize<'a>>(name: &str, bytes: &[u8], format: u32) -> anyhow::Result<T> {
    let damaged = || format!("its {name} is damaged");
    let fields: Value = serde_json::from_slice(bytes).with_context(damaged)?;
    ensure!(fields["format"] == format, "it has format {}, and this Troupe reads {format}", fields["format"]);
    serde_json::from_value(fields).with_context(damaged)
}

impl Identity {
    /// That of the run in `path`, to compare this with, if there is one that can be read.
    pub fn stored_in(&self, path: &Path) -> Option<Self> {
        let manifest: Manifest = parse(MANIFEST, &fs::read(path.join(MANIFEST)).ok()?, FORMAT).ok()?;
        Some(migration::identity(manifest.identity, self))
    }
}

/// A run that failed before its first step has nothing to lose.
pub fn has_steps(path: &Path) -> bool {
    let [metrics, ..] = LOGS;
    fs::metadata(path.join(metrics)).is_ok_and(|log| log.len() > 0)
        || fs::read_dir(path.join(CHECKPOINTS)).is_ok_and(|mut files| files.next().is_some())
}

/// Says why this run may not write in `path`, if it may not.
pub(super) fn check_owner(path: &Path, identity: &Identity) -> anyhow::Result<()> {
    let manifest: Manifest = match fs::read(path.join(MANIFEST)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return check_vacant(&[], |name| path.join(name).exists());
        }
        bytes => parse(MANIFEST, &bytes?, FORMAT)?,
    };
    match identity.difference(&migration::identity(manifest.identity, identity)) {
        Some(difference) if has_steps(path) => bail!("it holds another run: {difference}"),
        _ => Ok(()),
    }
}
