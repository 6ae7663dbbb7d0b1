//! Brings what an earlier release stored up to date as it is read, so that nothing else need know of it.
//!
//! Files are never rewritten: they may be read-only, or in use. All of this is within format 1, to which fields may be
//! added. One that merely has a default gets it where it is declared.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use troupe_episode::Message;
use troupe_settings::Settings;

use crate::{
    Best, Follower, Identity, Look, Notes, Saved, checkpoint,
    identity::{CONTEXT, CONTEXT_GIVEN, ENVIRONMENT, FORM_WEIGHT, GIVEN, MODEL_LIMIT, NO_FORM_TERM, OPAQUE, parts_of},
    layout::{EPISODES, LOGS},
    ledger::{Line, Results},
    transcript,
};

/// A `stored` identity, as it is to be compared with `ours`.
pub(crate) fn identity(Identity(mut stored): Identity, Identity(ours): &Identity) -> Identity {
    stored.entry(FORM_WEIGHT.into()).or_insert(json!(NO_FORM_TERM));
    // With any other setting that it lacks, it did what the default does.
    for (name, default) in
        parts_of(&Settings::default()).into_iter().chain(GIVEN.map(|name| (name.into(), Value::Null)))
    {
        stored.entry(name).or_insert(default);
    }
    if stored.contains_key(CONTEXT_GIVEN) {
        return Identity(stored);
    }
    // It settled no context. It stored the run file's or the model's, could not always hold that, and may go on with less.
    let (then, now) = (stored[CONTEXT].as_u64(), ours[CONTEXT].as_u64());
    let is_given = then != ours[MODEL_LIMIT].as_u64();
    stored.insert(CONTEXT_GIVEN.into(), json!(is_given));
    stored.insert(CONTEXT.into(), json!(then.min(now.or(then)).filter(|_| is_given)));
    // Its fingerprint did not cover all of a reward's code. One of another kind, as its label says, tells nothing.
    stored.insert(OPAQUE.into(), json!(true));
    let label = |fingerprint: &Value| Some(fingerprint.as_str()?.split_once(':')?.0.to_owned());
    if stored.get(ENVIRONMENT).and_then(label) != label(&ours[ENVIRONMENT]) {
        stored.remove(ENVIRONMENT);
    }
    Identity(stored)
}

/// The newest whole checkpoint in `folder`. One listed every evaluation, and need not have kept the best.
pub(crate) fn newest_checkpoint<N: Notes>(folder: &Path) -> anyhow::Result<Option<Saved<N>>> {
    let mut saved = checkpoint::read_newest::<N>(folder)?;
    if let Some(Saved { progress, .. }) = &mut saved {
        let candidates = progress.evaluations.iter().filter_map(Best::candidate);
        let kept = candidates.filter(|best| folder.join(checkpoint::file_name(best.step)).exists());
        let higher = |best: Best, other: Best| if other.reward_mean > best.reward_mean { other } else { best };
        progress.best = progress.best.into_iter().chain(kept).reduce(higher);
        progress.evaluations.drain(..progress.evaluations.len().saturating_sub(1));
    }
    Ok(saved)
}

/// Follows a run's ledger. One left its groups' looks and results to the transcripts.
pub struct LedgerReader {
    lines: Follower,
    episodes: PathBuf,
    /// The transcript that was last needed, and what it says of each group.
    known: (String, HashMap<String, (Look, Results)>),
}

/// What is needed of a transcript's line.
#[derive(Deserialize)]
struct Episode {
    group: String,
    prompt: Vec<Message>,
    reward: Option<f64>,
    rewards: HashMap<String, Option<f64>>,
    advantage: Option<f64>,
    stop_reason: String,
    turns: Vec<Turn>,
}

#[derive(Deserialize)]
struct Turn {
    tokens: usize,
}

impl LedgerReader {
    /// For the run directory `folder`.
    pub fn new(folder: &Path) -> Self {
        let [.., ledger] = LOGS;
        Self { lines: Follower::new(folder.join(ledger)), episodes: folder.join(EPISODES), known: Default::default() }
    }

    /// The next line, if there is one yet.
    pub fn read(&mut self) -> std::io::Result<Option<Line>> {
        Ok(self.lines.read()?.map(|line| self.complete(line)))
    }

    fn complete(&mut self, line: Line) -> Line {
        if line.look.is_some() {
            return line;
        } else if line.fate == "failed" {
            return Line { episodes: Some(Results::default()), ..line };
        }
        let name = transcript::file_name(line.split().label(), line.step);
        if self.known.0 != name {
            let (mut follower, mut groups) = (Follower::new(self.episodes.join(&name)), HashMap::new());
            while let Ok(Some(Episode { group, prompt, reward, rewards, advantage, stop_reason, turns })) =
                follower.read()
            {
                let (_, results) = groups.entry(group).or_insert_with(|| (Look::new(&prompt, ""), Results::default()));
                let named = rewards.iter().map(|(name, reward)| (&**name, *reward));
                results.push([reward, advantage], named, &stop_reason, turns.iter().map(|turn| turn.tokens));
            }
            self.known = (name, groups);
        }
        let (look, results) = self.known.1.remove(&line.group).unzip();
        Line { look, episodes: line.episodes.or(results), ..line }
    }
}

/// `run.toml` could hold secrets.
pub fn settings(text: &str) -> Result<toml::Table, toml::de::Error> {
    let mut settings = text.parse()?;
    troupe_settings::remove_secrets(&mut settings);
    Ok(settings)
}

/// What a run's last evaluations were.
pub struct Evaluated<'a> {
    /// Each policy, and its mean reward.
    pub means: Vec<(&'a str, Option<f64>)>,
    /// The most tasks that any could not play.
    pub failed: u64,
    /// What version 0 is called.
    pub first: &'a str,
}

/// A comparison had no verdicts, called version 0 the base, and did not count the tasks that no policy could play.
/// It was also left behind by a run that trained on, which gives `None`. `judge` takes a lift and the tasks left out.
pub fn comparison(mut stored: Value, logged: &Evaluated, judge: impl Fn(&Value, u64) -> Value) -> Option<Value> {
    if stored["verdicts"].is_object() {
        return Some(stored);
    }
    let agrees = |&(policy, logged): &(&str, Option<f64>)| {
        let means = stored["overall"]["rewards"][policy]["mean"].as_f64().zip(logged);
        means.is_some_and(|(own, logged)| stored["left_out"] != 0 || (own - logged).abs() <= 1e-9 * own.abs().max(1.0))
    };
    if !logged.means.iter().all(agrees) {
        return None;
    }
    let name = |policy: &str| if policy == "base" { logged.first } else { policy }.to_owned();
    let rename = |row: &mut Value| {
        for column in ["rewards", "lift"] {
            if let Some(Value::Object(table)) = row.get_mut(column) {
                *table = std::mem::take(table).into_iter().map(|(policy, it)| (name(&policy), it)).collect();
            }
        }
    };
    rename(stored.get_mut("overall")?);
    stored["scenarios"].as_array_mut()?.iter_mut().for_each(rename);
    stored["policies"] = stored["policies"].as_array()?.iter().filter_map(Value::as_str).map(name).collect();
    let left_out = stored["left_out"].as_u64()?.max(logged.failed);
    let lifts = stored["overall"]["lift"].as_object()?.iter();
    let verdicts: Map<_, _> = lifts.map(|(policy, lift)| (policy.clone(), judge(lift, left_out))).collect();
    (stored["left_out"], stored["verdicts"]) = (left_out.into(), verdicts.into());
    Some(stored)
}

#[cfg(test)]
mod tests;
