//! Keeps the two splits apart: a prompt that is evaluated on is never trained on.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
};

use troupe_proto::Message;
use troupe_service::seed;

use super::file::File;
use crate::{
    fingerprint::Fingerprint,
    rows::{Flaw, text::normalized},
};

type PromptKey = [u8; 32];

/// Equal for prompts that differ at most in the space around their messages, and in how their accents are written.
pub(super) fn key(prompt: &[Message]) -> blake3::Hash {
    hash(prompt, normalized)
}

fn hash(prompt: &[Message], form: fn(&str) -> Cow<str>) -> blake3::Hash {
    let mut fingerprint = Fingerprint::default();
    for message in prompt {
        fingerprint.add(&message.role).add(&form(message.content.trim()));
    }
    fingerprint.finish()
}

fn keys(file: &File) -> Result<Vec<PromptKey>, Flaw> {
    (0..file.len()).map(|row| Ok(key(&file.prompt(row)?).into())).collect()
}

/// Splits `file` into training and held-out rows, each in file order. Which prompts are held out depends on `seed`
/// and on the prompts, not on their order.
pub(super) fn hold_out(file: &File, fraction: f64, seed: u64) -> Result<(Vec<usize>, Vec<usize>), Flaw> {
    if fraction == 0.0 {
        return Ok(((0..file.len()).collect(), Vec::new()));
    }
    // The order comes from a prompt as it is written, since stored runs depend on it.
    let (rows, mut copies) = (keys(file)?, HashMap::<PromptKey, (PromptKey, usize)>::new());
    for (row, key) in rows.iter().enumerate() {
        let written = hash(&file.prompt(row)?, |text| text.into()).into();
        let (least, count) = copies.entry(*key).or_insert((written, 0));
        (*least, *count) = (written.min(*least), *count + 1);
    }
    if copies.len() < 2 {
        let cause = "too few rows to hold any out, as there is only one distinct prompt; add rows or an `eval` file";
        return Err(Flaw::new(1, cause));
    }
    let mut prompts: Vec<_> = copies.into_iter().collect();
    prompts.sort_by_cached_key(|(_, (key, _))| {
        let words = key.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        (seed::derive("held-out prompts", &words.chain([seed]).collect::<Vec<_>>()), *key)
    });

    // A prompt takes all of its copies along, so there must be room for at least the rarest one.
    let rarest = prompts.iter().map(|&(_, (_, copies))| copies).min().unwrap_or(1);
    let mut room = ((rows.len() as f64 * fraction).round() as usize).min(rows.len() - 1).max(rarest);
    let mut held_out = HashSet::new();
    for (key, (_, copies)) in prompts {
        if copies <= room {
            room -= copies;
            held_out.insert(key);
        }
    }
    Ok((0..rows.len()).partition(|&row| !held_out.contains(&rows[row])))
}

/// The rows of `train` whose prompts are not in `eval`.
pub(super) fn without_eval_prompts(train: &File, eval: &File) -> Result<Vec<usize>, Flaw> {
    let (rows, held_out) = (keys(train)?, HashSet::<_>::from_iter(keys(eval)?));
    Ok((0..rows.len()).filter(|&row| !held_out.contains(&rows[row])).collect())
}
