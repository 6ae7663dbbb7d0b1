//! What single episodes and groups give away about their environment.

use troupe_episode::{Episode, Message, Played, Turn, reward};

use super::symptoms::{EXCERPT, excerpt, is_malformed};

/// Whether `name` is `wanted`, under any prefix that `mix` has also given to the scenario.
fn is_named(name: &str, wanted: &str, group: &Played) -> bool {
    let is_part = |part: &str| part.is_empty() || (part.ends_with('/') && group.task.scenario.starts_with(part));
    name.strip_suffix(wanted).is_some_and(is_part)
}

fn metric(group: &Played, episode: &Episode, wanted: &str) -> f64 {
    episode.metrics.iter().find(|(name, _)| is_named(name, wanted, group)).map_or(0.0, |(_, value)| *value)
}

/// Whether the task gave it no reward. The `format` penalty for a bad reply says nothing of the task.
pub(super) fn is_unscored(group: &Played, episode: &Episode) -> bool {
    let is_penalized = episode.turns.iter().any(is_malformed) || metric(group, episode, "errors") > 0.0;
    reward::named(episode).iter().all(|(name, value)| is_penalized && *value <= 0.0 && is_named(name, "format", group))
}

/// Whether the environment scored an exception in it, or at least half of its tool calls failed.
pub(super) fn is_failing(group: &Played, episode: &Episode) -> bool {
    let [errors, failures, calls] =
        ["errors", "tools/failures", "tools/calls"].map(|name| metric(group, episode, name));
    errors > 0.0 || (failures > 0.0 && 2.0 * failures >= calls)
}

/// The turn that went wrong in a failing episode. Its metrics do not say which, so this is the last that speaks of
/// an error, or else the last that was answered.
pub(super) fn failed_turn(episode: &Episode) -> Option<&Turn> {
    let mut answered = episode.turns.iter().rev().filter(|turn| !turn.malformed && !turn.observation.is_empty());
    let tells = |turn: &&Turn| turn.observation.iter().any(|message| message.content.to_lowercase().contains("error"));
    answered.clone().find(tells).or_else(|| answered.next())
}

pub(super) fn different_starts(group: &Played) -> Option<String> {
    let mut episodes = group.episodes.iter().filter(|episode| is_straight(episode));
    let first = episodes.next()?;
    let other = episodes.find(|episode| episode.prompt != first.prompt)?;
    Some(format!("in {}, {}", name(group), contrast(&first.prompt, &other.prompt)))
}

/// Two episodes that opened alike and made the same replies, and were then told different things.
pub(super) fn different_answers(group: &Played) -> Option<String> {
    let parting = |a: &Episode, b: &Episode| {
        let mut shared = a.turns.iter().zip(&b.turns).take_while(|(a, b)| a.reply == b.reply).enumerate();
        // A limit may end just one of them, and add closing messages to its last turn.
        let (index, (a, b)) =
            shared.find(|(_, (a, b))| a.observation.iter().zip(&b.observation).any(|(a, b)| a != b))?;
        let (reply, read) = (excerpt(&a.reply.written), contrast(&a.observation, &b.observation));
        Some(format!("in {}, after {reply} on turn {}, {read}", name(group), index + 1))
    };
    let episodes = Vec::from_iter(group.episodes.iter().filter(|episode| is_straight(episode)));
    let pairs = episodes.iter().enumerate().flat_map(|(index, a)| episodes.iter().skip(index + 1).map(move |b| (a, b)));
    pairs.filter(|(a, b)| a.prompt == b.prompt).find_map(|(a, b)| parting(a, b))
}

/// An agent's calls may come in any order if they branch, and its last words may hold a time or an address.
fn is_straight(episode: &Episode) -> bool {
    episode.turns.iter().flat_map(|turn| &turn.observation).all(|it| !matches!(&*it.role, "branch" | "error"))
}

fn name(group: &Played) -> String {
    format!("{} ({}, seed {})", group.id, group.task.scenario, group.task.seed)
}

/// Both texts, from a little before they part.
fn contrast(first: &[Message], other: &[Message]) -> String {
    let [first, other] = [first, other].map(|messages| -> Vec<char> {
        String::from_iter(messages.iter().map(|it| format!("{}{}\n", it.content, it.written_fields())))
            .chars()
            .collect()
    });
    let from = first.iter().zip(&other).take_while(|(a, b)| a == b).count().saturating_sub(EXCERPT / 4);
    let [first, other] = [first, other].map(|text| excerpt(text.iter().skip(from).collect::<String>().trim_end()));
    format!("one read {first} and another {other}")
}
