//! Keeps the two splits apart: a prompt that is evaluated on is never trained on.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use tracing::warn;
use troupe_service::seed;

use super::Row;
use crate::{fingerprint::Fingerprint, rows::Flaw};

/// Equal for prompts that differ at most in the space around their messages.
type PromptKey = [u8; 32];

fn key(row: &Row) -> PromptKey {
    let mut fingerprint = Fingerprint::default();
    for message in &row.prompt {
        fingerprint.add(&message.role).add(message.content.trim());
    }
    fingerprint.finish().into()
}

/// Splits `rows` into training and held-out ones, each in file order. Which prompts are held out depends on `seed`
/// and on the prompts, not on their order.
pub(super) fn hold_out(rows: Vec<Row>, fraction: f64, seed: u64) -> Result<(Vec<Row>, Vec<Row>), Flaw> {
    if fraction == 0.0 {
        return Ok((rows, Vec::new()));
    }
    let mut copies: HashMap<PromptKey, usize> = HashMap::new();
    for row in &rows {
        *copies.entry(key(row)).or_default() += 1;
    }
    if copies.len() < 2 {
        let cause = "too few rows to hold any out, as there is only one distinct prompt; add rows or an `eval` file";
        return Err(Flaw::new(1, cause));
    }
    let mut prompts: Vec<(PromptKey, usize)> = copies.into_iter().collect();
    prompts.sort_by_cached_key(|(key, _)| {
        let words = key.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        (seed::derive("held-out prompts", &words.chain([seed]).collect::<Vec<_>>()), *key)
    });

    // A prompt takes all of its copies along, so there must be room for at least the rarest one.
    let rarest = prompts.iter().map(|&(_, copies)| copies).min().unwrap_or(1);
    let mut room = ((rows.len() as f64 * fraction).round() as usize).min(rows.len() - 1).max(rarest);
    let mut held_out = HashSet::new();
    for (key, copies) in prompts {
        if copies <= room {
            room -= copies;
            held_out.insert(key);
        }
    }
    Ok(rows.into_iter().partition(|row| !held_out.contains(&key(row))))
}

/// The rows of `train`, read from `path`, whose prompts are not in `eval`; or all of them, if that would leave none.
pub(super) fn without_eval_prompts(train: Vec<Row>, eval: &[Row], path: &Path) -> Vec<Row> {
    let held_out: HashSet<PromptKey> = eval.iter().map(key).collect();
    let (kept, shared): (Vec<Row>, Vec<Row>) = train.into_iter().partition(|row| !held_out.contains(&key(row)));
    if kept.is_empty() {
        warn!("every prompt in {} is also in the eval file, so the evaluation score is not held out", path.display());
        return shared;
    }
    if !shared.is_empty() {
        let (path, count, total) = (path.display(), shared.len(), shared.len() + kept.len());
        warn!("left out {count} of the {total} rows in {path}, whose prompts are also in the eval file");
    }
    kept
}
