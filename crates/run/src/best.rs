//! The version with the highest held-out reward, as an adapter that says which it is.

use std::{fs, path::Path};

use serde::{Deserialize, Serialize};
use tracing::warn;
use troupe_model::peft;

use super::EvalRecord;
use crate::files::{PARTIAL, names_in, write_atomically, write_folder};

/// Says which version the folder holds, or `null` while that is being replaced.
const LABEL: &str = "evaluation.json";

/// A version, and how it did.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Best {
    /// The version.
    pub step: u64,
    /// Of its evaluation.
    pub reward_mean: f64,
}

impl Best {
    /// The version that `record` evaluates, if it has a score.
    pub(super) fn candidate(record: &EvalRecord) -> Option<Self> {
        let reward_mean = record.outcomes.reward_mean.filter(|mean| mean.is_finite())?;
        Some(Self { step: record.step, reward_mean })
    }

    /// Whether `folder` holds this version.
    pub fn is_in(self, folder: &Path) -> bool {
        label(folder) == Some(Some(self))
    }

    /// Whether `folder` holds this version, with none of its `files` cut short and its weights unharmed.
    pub(super) fn is_whole_in(self, folder: &Path, files: &[(&str, Vec<u8>)]) -> bool {
        let is_whole = |(name, bytes): &(&str, Vec<u8>)| match fs::read(folder.join(name)) {
            Ok(found) if *name == peft::WEIGHTS => found == *bytes,
            // A user may have edited the others.
            Ok(found) => found == *bytes || !bytes.starts_with(&found),
            Err(_) => false,
        };
        self.is_in(folder) && files.iter().all(is_whole)
    }

    /// The label is blanked first and filled in last, so that a crash never leaves it on other weights.
    pub(super) fn write(self, folder: &Path, files: &[(&str, Vec<u8>)]) -> anyhow::Result<()> {
        if !is_ours(folder) {
            warn!(
                "{} is not this run's, so the best version, of step {}, is only in its checkpoint; \
                 move that folder away, and the same command writes it",
                folder.display(),
                self.step
            );
            return Ok(());
        }
        write_folder(folder, &[(LABEL, b"null".into())])?;
        write_folder(folder, files)?;
        write_atomically(&folder.join(LABEL), &serde_json::to_vec_pretty(&self)?)
    }
}

/// Whether a learner wrote `folder`, or there is nothing in it to lose.
pub(super) fn is_ours(folder: &Path) -> bool {
    let is_half_label = |name: &String| Path::new(name) == Path::new(LABEL).with_extension(PARTIAL);
    let is_cut_label = fs::read(folder.join(LABEL)).is_ok_and(|bytes| {
        bytes.iter().zip(b"{\n  \"step\"").all(|(found, ours)| found == ours)
            && serde_json::from_slice::<serde_json::Value>(&bytes).is_err_and(|error| error.is_eof())
    });
    !folder.exists()
        || label(folder).is_some()
        || is_cut_label
        || names_in(folder).is_ok_and(|names| names.iter().all(is_half_label))
}

/// What the label says, if `folder` has one.
fn label(folder: &Path) -> Option<Option<Best>> {
    serde_json::from_slice(&fs::read(folder.join(LABEL)).ok()?).ok()
}
