//! What became of each group, in `ledger.jsonl`, and what was said in each episode, under `episodes/`.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use troupe_proto::{Message, Turn};
use troupe_settings::Settings;

use super::{json_lines, names_in, remove};
use crate::{
    fleet::{Fate, Played, Round},
    grpo::{StepReport, reward},
    held_out,
};

/// Each group with its index among those that filled the round's slots, if it is one of them.
fn indexed(round: &Round) -> impl Iterator<Item = (&Played, Option<usize>)> {
    let mut indices = 0..;
    round.groups.iter().map(move |group| (group, if group.fate == Fate::Complete { indices.next() } else { None }))
}

fn task(group: &Played) -> Value {
    json!({"scenario": group.task.scenario, "seed": group.task.seed})
}

/// How each of a group's episodes did. The ledger has this, since transcripts may be deleted or left in a bucket.
/// It is by column to keep the ledger short, which every checkpoint uploads.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Results {
    pub reward: Vec<Option<f64>>,
    pub rewards: BTreeMap<String, Vec<Option<f64>>>,
    pub advantage: Vec<Option<f64>>,
    pub stop_reason: Vec<String>,
    pub turns: Vec<usize>,
    pub tokens: Vec<usize>,
}

/// What [`Results`] keeps of a transcript's line.
#[derive(Deserialize)]
struct Brief {
    group: String,
    reward: Option<f64>,
    rewards: BTreeMap<String, Option<f64>>,
    advantage: Option<f64>,
    stop_reason: String,
    turns: Vec<BriefTurn>,
}

#[derive(Deserialize)]
struct BriefTurn {
    tokens: usize,
}

impl Results {
    fn new(group: &Played, advantages: Option<&[f64]>, settings: &Settings) -> Self {
        let mut results = Self::default();
        for (place, episode) in group.episodes.iter().enumerate() {
            results.push(Brief {
                group: String::new(),
                reward: reward::total(episode, &settings.env.reward_weights),
                rewards: reward::named(episode).into_iter().map(|(name, reward)| (name.into(), Some(reward))).collect(),
                advantage: advantages.map(|advantages| advantages[place]),
                stop_reason: episode.stop_reason().label().into(),
                turns: episode.turns.iter().map(|turn| BriefTurn { tokens: turn.log_probs.len() }).collect(),
            });
        }
        results
    }

    /// Those of each group in the transcript at `path`.
    pub fn in_transcript(path: &Path) -> anyhow::Result<BTreeMap<String, Self>> {
        let (mut groups, failure) = (BTreeMap::<_, Self>::new(), || format!("cannot read {}", path.display()));
        for line in fs::read_to_string(path).with_context(failure)?.lines() {
            let episode: Brief = serde_json::from_str(line).with_context(failure)?;
            groups.entry(episode.group.clone()).or_default().push(episode);
        }
        Ok(groups)
    }

    fn push(&mut self, episode: Brief) {
        let place = self.reward.len();
        self.rewards.values_mut().for_each(|column| column.push(None));
        for (name, reward) in episode.rewards {
            self.rewards.entry(name).or_insert_with(|| vec![None; place + 1])[place] = reward;
        }
        self.reward.push(episode.reward);
        self.advantage.push(episode.advantage);
        self.stop_reason.push(episode.stop_reason);
        self.turns.push(episode.turns.len());
        self.tokens.push(episode.turns.iter().map(|turn| turn.tokens).sum());
    }
}

/// A line for each group. `report` is the step's, or `None` for an evaluation.
pub(super) fn ledger(round: &Round, report: Option<&StepReport>, settings: &Settings) -> impl Iterator<Item = Value> {
    indexed(round).zip(held_out::looks(round)).map(move |((group, index), look)| {
        let (fate, reason) = match (&group.fate, report.zip(index)) {
            (Fate::Failed(reason), _) => ("failed", Some(reason.as_str())),
            (Fate::Refilled, _) => ("refilled", Some("its rewards were all equal")),
            (Fate::Complete, None) => ("evaluated", None),
            (Fate::Complete, Some((report, index))) if report.skips_uniform && report.uniform[index] => {
                ("skipped", Some("its rewards were all equal"))
            }
            (Fate::Complete, Some(_)) => ("trained", None),
        };
        let advantages = report.zip(index).map(|(report, index)| &report.advantages[index][..]);
        json!({
            "step": round.id.step, "group": group.id.to_string(), "task": task(group), "version": group.version,
            "fate": fate, "reason": reason, "attempts_failed": group.failures, "look": look,
            "episodes": Results::new(group, advantages, settings),
        })
    })
}

pub(crate) fn file_name(label: &str, step: u64) -> String {
    format!("{label}-{step:06}.jsonl")
}

/// The round's episodes, for a person to read.
pub(crate) fn readable(round: &Round, settings: &Settings) -> String {
    let said = |message: &Message| format!("[{}]\n{}", message.role, message.content);
    let mut parts = Vec::new();
    for group in &round.groups {
        parts.push(format!("=== {}, task {} ===", group.task.scenario, group.task.seed));
        if let Fate::Failed(reason) = &group.fate {
            parts.push(format!("It could not be played: {reason}"));
        }
        for episode in &group.episodes {
            parts.extend(episode.prompt.iter().map(said));
            for turn in &episode.turns {
                parts.push(said(&Message::new("assistant", turn.reply.clone().unwrap_or_default().as_written())));
                parts.extend(turn.observation.iter().map(said));
            }
            let total = reward::total(episode, &settings.env.reward_weights)
                .map_or("missing".into(), |total| format!("{total:.3}"));
            parts.push(format!(
                "Reward {total} {:.3?}; stop reason: {}",
                reward::named(episode),
                episode.stop_reason().label()
            ));
        }
    }
    parts.join("\n\n")
}

/// Writes a line for each episode.
pub(super) fn write(
    path: &Path,
    round: &Round,
    report: Option<&StepReport>,
    settings: &Settings,
) -> anyhow::Result<()> {
    let messages = |messages: &[Message]| -> Value {
        messages.iter().map(|m| json!({"role": m.role, "content": m.content})).collect()
    };
    let turn = |turn: &Turn, has_tools: bool, advantage: Option<f64>| {
        let reply = turn.reply.clone().unwrap_or_default();
        let mut line = json!({
            "reply": reply.as_written(), "answer": (!reply.whole.is_empty()).then_some(&reply.text),
             "cut_off": reply.cut_off, "malformed": turn.malformed, "tokens": turn.log_probs.len(),
            "reward": (!turn.rewards.is_empty()).then(|| reward::of_turn(turn, &settings.env.reward_weights)),
            "rewards": turn.rewards, "advantage": advantage, "observation": messages(&turn.observation),
        });
        if has_tools {
            let calls = reply.tool_calls.iter().map(|call| json!({"name": call.name, "arguments": call.arguments}));
            (line["tool_calls"], line["tool_call_error"]) = (calls.collect(), json!(reply.tool_call_error));
        }
        line
    };
    let lines = indexed(round).flat_map(|(group, index)| {
        group.episodes.iter().enumerate().map(move |(place, episode)| {
            let advantage = report.zip(index).map(|(report, index)| report.advantages[index][place]);
            let own = report.and_then(|report| Some(&report.turn_advantages.as_ref()?[index?][place]));
            let turns = episode.turns.iter().enumerate().map(|(at, it)| turn(it, episode.has_tools, own.map(|own| own[at]).or(advantage)));
            json!({
                "step": round.id.step, "group": group.id.to_string(), "episode": place, "task": task(group),
                "version": group.version,
                "reward": reward::total(episode, &settings.env.reward_weights), "rewards": reward::named(episode),
                "advantage": advantage,
                "stop_reason": episode.stop_reason().label(), "metrics": episode.metrics,
                "prompt": messages(&episode.prompt), "expected": (!episode.expected.is_empty()).then_some(&episode.expected),
                "turns": turns.collect::<Value>(),
            })
        })
    });
    fs::write(path, json_lines(lines)?).with_context(|| format!("cannot write {}", path.display()))
}

/// The step of the transcript that has this file name.
pub(super) fn step_of(name: &str) -> Option<u64> {
    match name.strip_suffix(".jsonl")?.split_once('-')? {
        ("train" | "eval", number) => number.parse().ok(),
        _ => None,
    }
}

/// The last few of the training transcripts among `names`.
pub(crate) fn newest(mut names: Vec<String>) -> Vec<String> {
    names.retain(|name| name.starts_with("train") && step_of(name).is_some());
    names.sort_by_key(|name| std::cmp::Reverse(step_of(name)));
    names.into_iter().take(4).collect()
}

/// Deletes the transcripts of steps after `step`, which a resume plays again.
pub(super) fn remove_after(folder: &Path, step: u64) -> anyhow::Result<()> {
    names_in(folder)?.iter().filter(|name| step_of(name) > Some(step)).try_for_each(|name| remove(&folder.join(name)))
}
