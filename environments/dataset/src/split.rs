//! Keeps the two splits apart: a prompt that is evaluated on is never trained on.

use std::{borrow::Cow, collections::HashSet};

use troupe_environment::Fingerprint;
use troupe_episode::seed;
use troupe_input::InputError;
use troupe_proto::Message;
use troupe_rows::text::normalized;

use crate::data::Data;

type PromptKey = [u8; 12];

/// Equal for prompts that differ at most in the space around their messages, and in how their accents are written.
pub(crate) fn key(prompt: &[Message]) -> blake3::Hash {
    hash(prompt, normalized)
}

fn hash(prompt: &[Message], form: fn(&str) -> Cow<str>) -> blake3::Hash {
    let mut fingerprint = Fingerprint::default();
    for message in prompt {
        fingerprint.add(&message.role).add(&form(message.content.trim()));
        if !message.fields.is_empty() {
            fingerprint.add(&message.fields);
        }
    }
    fingerprint.finish()
}

fn short(key: blake3::Hash) -> PromptKey {
    key.as_bytes().first_chunk().copied().unwrap_or_default()
}

/// Splits `data` into training and held-out rows, each in file order. Which prompts are held out depends on `seed`
/// and on the prompts, not on their order.
pub(crate) fn hold_out(data: &Data, fraction: f64, seed: u64) -> Result<(Vec<usize>, Vec<usize>), InputError> {
    if fraction == 0.0 {
        return Ok(((0..data.len()).collect(), Vec::new()));
    }
    let place = |row: usize| {
        let prompt = data.row(row).prompt()?;
        // From the prompt as it is written, since stored runs depend on that.
        let written = hash(&prompt, |text| text.into());
        let words = written.as_bytes().as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let key = if prompt.iter().all(|message| message.content.is_ascii()) { written } else { key(&prompt) };
        Ok((short(key), seed::derive("held-out prompts", &words.chain([seed]).collect::<Vec<_>>()), row))
    };
    let mut rows: Vec<_> = (0..data.len()).map(place).collect::<Result<_, InputError>>()?;
    rows.sort_unstable();
    let mut prompts: Vec<_> = rows.chunk_by(|(one, ..), (other, ..)| one == other).collect();
    if prompts.len() < 2 {
        let cause = "too few rows to hold any out, as there is only one distinct prompt; add rows or an `eval` file";
        return Err(data.error(cause));
    }
    prompts.sort_unstable_by_key(|copies| copies[0].1);

    // A prompt takes all of its copies along, so there must be room for at least the rarest one.
    let rarest = prompts.iter().map(|copies| copies.len()).min().unwrap_or(1);
    let mut room = ((rows.len() as f64 * fraction).round() as usize).min(rows.len() - 1).max(rarest);
    let mut is_held_out = vec![false; rows.len()];
    for copies in prompts {
        if copies.len() <= room {
            room -= copies.len();
            copies.iter().for_each(|&(.., row)| is_held_out[row] = true);
        }
    }
    Ok((0..rows.len()).partition(|&row| !is_held_out[row]))
}

/// The rows of `train` whose prompts are not in `eval`.
pub(crate) fn without_eval_prompts(train: &Data, eval: &Data) -> Result<Vec<usize>, InputError> {
    let key = |data: &Data, row| data.row(row).prompt().map(|prompt| short(key(&prompt)));
    let held_out: HashSet<_> = (0..eval.len()).map(|row| key(eval, row)).collect::<Result<_, _>>()?;
    (0..train.len())
        .filter_map(|row| key(train, row).map(|key| (!held_out.contains(&key)).then_some(row)).transpose())
        .collect()
}
