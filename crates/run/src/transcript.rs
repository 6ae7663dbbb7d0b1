//! What was said in each episode, under `episodes/`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Context;
use serde_json::{Value, json};
use troupe_episode::{Fate, Message, Played, Round, Turn, reward};
use troupe_settings::Settings;
use troupe_trainee::StepReport;

use crate::{
    files::{names_in, remove},
    json_lines,
    layout::EPISODES,
};

/// Each group with its index among those that filled the round's slots, if it is one of them.
pub(crate) fn indexed(round: &Round) -> impl Iterator<Item = (&Played, Option<usize>)> {
    let mut indices = 0..;
    round.groups.iter().map(move |group| (group, if group.fate == Fate::Complete { indices.next() } else { None }))
}

/// That of the round with this label and step.
pub fn file_name(label: &str, step: u64) -> String {
    format!("{label}-{step:06}.jsonl")
}

/// The round's episodes, for a person to read.
pub fn readable(round: &Round, settings: &Settings) -> String {
    let said = |message: &Message| {
        let gap = if message.content.is_empty() || message.fields.is_empty() { "" } else { "\n" };
        format!("[{}]\n{}{gap}{}", message.role, message.content, message.written_fields())
    };
    let mut parts = Vec::new();
    for group in &round.groups {
        parts.push(format!("=== {}, task {} ===", group.task.scenario, group.task.seed));
        if let Fate::Failed(reason) = &group.fate {
            parts.push(format!("It could not be played: {reason}"));
        }
        for episode in &group.episodes {
            parts.extend(episode.prompt.iter().map(said));
            for turn in &episode.turns {
                parts.push(format!("[assistant]\n{}", turn.reply.written));
                parts.extend(turn.observation.iter().map(said));
            }
            let total = reward::total(episode, &settings.env.reward_weights)
                .map_or("missing".into(), |total| format!("{total:.3}"));
            parts.push(format!(
                "Reward {total} {:.3?}; stop reason: {}",
                reward::named(episode),
                episode.stop_reason.label()
            ));
            parts.extend(episode.reasons.iter().map(|(name, reason)| format!("[{name}]\n{reason}")));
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
    let turn = |turn: &Turn, has_tools: bool, advantage: Option<f64>| {
        let reply = &turn.reply;
        let mut line = json!({
            "reply": reply.written, "answer": reply.answer,
            "cut_off": reply.cut_off, "malformed": turn.malformed, "tokens": turn.tokens,
            "reward": (!turn.rewards.is_empty()).then(|| reward::of_turn(turn, &settings.env.reward_weights)),
            "rewards": turn.rewards, "advantage": advantage, "observation": turn.observation,
        });
        if has_tools {
            (line["tool_calls"], line["tool_call_error"]) = (json!(reply.tool_calls), json!(reply.tool_call_error));
        }
        if let Some(tokens) = turn.prompt_tokens {
            line["prompt_tokens"] = json!(tokens);
        }
        line
    };
    let lines = indexed(round).flat_map(|(group, index)| {
        group.episodes.iter().enumerate().map(move |(place, episode)| {
            let advantage = report.zip(index).map(|(report, index)| report.advantages[index][place]);
            let own = report.and_then(|report| Some(&report.turn_advantages.as_ref()?[index?][place]));
            let turns = episode
                .turns
                .iter()
                .enumerate()
                .map(|(at, it)| turn(it, episode.has_tools, own.map(|own| own[at]).or(advantage)));
            let mut line = json!({
                "step": round.id.step, "group": group.id.to_string(), "episode": place, "task": group.task,
                "version": group.version,
                "reward": reward::total(episode, &settings.env.reward_weights), "rewards": reward::named(episode),
                "advantage": advantage,
                "stop_reason": episode.stop_reason.label(), "metrics": episode.metrics,
                "prompt": episode.prompt, "expected": (!episode.expected.is_empty()).then_some(&episode.expected),
                "turns": turns.collect::<Value>(),
            });
            if !episode.reasons.is_empty() {
                line["reasons"] = json!(episode.reasons);
            }
            line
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

/// The text of the last few training transcripts that the run in `folder` still has, since a user may clear them away.
pub fn latest(folder: &Path) -> Vec<String> {
    let (folder, read) = (folder.join(EPISODES), |path| fs::read_to_string(path).ok());
    newest(names_in(&folder).unwrap_or_default()).iter().filter_map(|name| read(folder.join(name))).collect()
}

/// The training transcripts that the run in `folder` has, oldest first.
pub fn all(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut names = names_in(&folder.join(EPISODES))?;
    names.retain(|name| name.starts_with("train") && step_of(name).is_some());
    names.sort_by_key(|name| step_of(name));
    Ok(names.iter().map(|name| folder.join(EPISODES).join(name)).collect())
}

/// Deletes the transcripts of steps after `step`, which a resume plays again.
pub(super) fn remove_after(folder: &Path, step: u64) -> anyhow::Result<()> {
    names_in(folder)?.iter().filter(|name| step_of(name) > Some(step)).try_for_each(|name| remove(&folder.join(name)))
}
