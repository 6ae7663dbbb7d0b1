//! Where a peer's message becomes an episode, if it is sound enough to index into.

use std::{ops::RangeInclusive, sync::Arc};

use troupe_episode as ours;
use troupe_proto::{Episode, Kept, MAX_KEPT, Message, Sampling, StopReason, Timing, Turn};

use crate::Player;

/// From a rounding error below zero, since one time is the rest of the others, to where sums could overflow.
const SECONDS: RangeInclusive<f64> = -1e-3..=1e9;

fn require(holds: bool, problem: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(problem) }
}

/// The episode that was to be played under `sampling`, or what is wrong with it. A baseline is no `player`.
pub(crate) fn accept(
    episode: Episode,
    sampling: &Sampling,
    player: Option<Player>,
) -> Result<ours::Episode, &'static str> {
    let stop_reason = match episode.stop_reason() {
        StopReason::Unspecified => return Err("it has no stop reason"),
        StopReason::Done => ours::StopReason::Done,
        StopReason::TokenLimit => ours::StopReason::TokenLimit,
        StopReason::TurnLimit => ours::StopReason::TurnLimit,
        StopReason::ContextLimit => ours::StopReason::ContextLimit,
        StopReason::ObservationLimit => ours::StopReason::ObservationLimit,
    };
    require((1..=sampling.max_turns as usize).contains(&episode.turns.len()), "it has no turns, or too many")?;
    let mut figures = episode.turns.iter().flat_map(|turn| turn.rewards.values()).chain(episode.metrics.values());
    require(figures.all(|figure| figure.is_finite()), "a reward or a metric is not finite")?;
    let Timing { model, start, steps, passes, tokens } = episode.timing.unwrap_or_default();
    require(
        [model, start, steps, passes, tokens].iter().all(|seconds| SECONDS.contains(seconds)),
        "its timing is impossible",
    )?;
    let is_chosen_rightly = |turn: &Turn| match (player, turn.choice) {
        (Some(Player::Tabular { choices }), choice) => {
            choice.is_some_and(|choice| (choice.index as usize) < choices && is_log_prob(&choice.log_prob))
        }
        (_, choice) => choice.is_none(),
    };
    require(episode.turns.iter().all(is_chosen_rightly), "a turn's choice is missing or impossible")?;
    if let Some(Player::Language { vocab }) = player {
        check_tokens(&episode, sampling, vocab)?;
    } else {
        let has_tokens = episode.completion_tokens() + episode.sequences.len() + episode.masks.len() > 0;
        require(!has_tokens, "it has tokens, though no language model was to play")?;
    }

    let masks: Vec<Arc<[u32]>> = episode.masks.into_iter().map(|mask| mask.words.into()).collect();
    let mut sequences: Vec<_> =
        episode.sequences.into_iter().map(|it| ours::Sequence { ids: it.ids, ..Default::default() }).collect();
    for turn in episode.turns.iter().filter(|turn| !turn.log_probs.is_empty()) {
        let ours::Sequence { ids, draws, formed } = &mut sequences[turn.sequence as usize];
        let support = |kept: Option<&Kept>, position: u32| support(kept, ids[position as usize], &masks);
        draws.extend(turn.sampled().map(|offset| {
            let position = turn.start + offset as u32;
            ours::Draw { position, log_prob: turn.log_probs[offset], support: support(turn.kept.get(offset), position) }
        }));
        let limits = (turn.start..).zip(&turn.allowed).filter(|(_, allowed)| !allowed.all);
        formed.extend(limits.map(|(position, allowed)| (position, support(Some(allowed), position))));
    }
    Ok(ours::Episode {
        prompt: messages(episode.prompt),
        prompt_tokens: episode.turns[0].start as usize,
        turns: episode.turns.into_iter().map(turn).collect(),
        sequences,
        stop_reason,
        metrics: episode.metrics,
        computed_tokens: episode.computed_tokens as usize,
        timing: episode.timing.map(|_| ours::Timing { model, start, steps, passes, tokens }),
        task_key: episode.task_key,
        expected: episode.expected,
        has_tools: episode.has_tools,
        abandoned: episode.abandoned,
        reasons: Default::default(),
    })
}

/// The set that `id` was one of.
fn support(kept: Option<&Kept>, id: u32, masks: &[Arc<[u32]>]) -> ours::Support {
    match kept {
        None | Some(Kept { all: true, .. }) => ours::Support::All,
        Some(Kept { forced: true, .. }) => ours::Support::Ids([id].into()),
        Some(Kept { mask: Some(mask), .. }) => ours::Support::Mask(Arc::clone(&masks[*mask as usize])),
        Some(Kept { ids, .. }) => ours::Support::Ids(ids[..].into()),
    }
}

fn turn(turn: Turn) -> ours::Turn {
    let reply = turn.reply.unwrap_or_default();
    let (written, answer) = if reply.whole.is_empty() { (reply.text, None) } else { (reply.whole, Some(reply.text)) };
    let calls = reply.tool_calls.into_iter().map(|call| ours::ToolCall { name: call.name, arguments: call.arguments });
    let (cut_off, tool_call_error) = (reply.cut_off, reply.tool_call_error);
    ours::Turn {
        reply: ours::Reply { written, answer, cut_off, tool_calls: calls.collect(), tool_call_error },
        tokens: turn.log_probs.len(),
        prompt_tokens: reply.usage.map(|_| turn.start as usize),
        choice: turn.choice.map(|choice| (choice.index as usize, choice.log_prob)),
        observation: messages(turn.observation),
        rewards: turn.rewards,
        malformed: turn.malformed,
    }
}

fn messages(messages: Vec<Message>) -> Vec<ours::Message> {
    messages.into_iter().map(|Message { role, content, fields }| ours::Message::new(role, content, &fields)).collect()
}

fn is_log_prob(value: &f32) -> bool {
    value.is_finite() && *value <= 0.0
}

fn check_tokens(episode: &Episode, sampling: &Sampling, vocab: usize) -> Result<(), &'static str> {
    let known = |ids: &[u32]| ids.iter().all(|&id| (id as usize) < vocab);
    for sequence in &episode.sequences {
        require(sequence.ids.len() <= sampling.max_context as usize, "it is longer than the context")?;
        require(known(&sequence.ids), "it has an id outside the vocabulary")?;
    }
    require(episode.masks.len() <= episode.completion_tokens(), "it has more masks than tokens")?;
    require(
        episode.masks.iter().all(|mask| mask.words.len() <= vocab / 32 + 1),
        "a mask is wider than the vocabulary",
    )?;
    let drawn_from = |(id, kept): (&u32, &Kept)| match kept.mask {
        _ if kept.forced || kept.all => true,
        Some(index) => episode.masks.get(index as usize).is_some_and(|mask| mask.contains(*id)),
        None => kept.ids.len() <= MAX_KEPT && known(&kept.ids) && kept.ids.contains(id),
    };
    let mut ends = vec![None; episode.sequences.len()];
    for turn in &episode.turns {
        let (start, length) = (turn.start as usize, turn.log_probs.len());
        let reply =
            episode.sequences.get(turn.sequence as usize).and_then(|sequence| sequence.ids.get(start..start + length));
        let is_next = |_: &&[u32]| start > 0 && Some(start) >= ends[turn.sequence as usize];
        let reply = reply.filter(is_next).ok_or("a turn is out of place")?;
        ends[turn.sequence as usize] = Some(start + length);
        require((1..=sampling.max_new_tokens as usize).contains(&length), "a reply is empty, or too long")?;
        require(turn.log_probs.iter().all(is_log_prob), "a log-probability is impossible")?;
        for sets in [&turn.kept, &turn.allowed] {
            require([0, length].contains(&sets.len()), "only some of a reply's tokens have kept ids")?;
            require(reply.iter().zip(sets).all(drawn_from), "a token is not among its kept ids")?;
        }
    }
    let lengths = episode.sequences.iter().map(|sequence| Some(sequence.ids.len()));
    require(lengths.eq(ends), "a sequence does not end with a reply")
}
