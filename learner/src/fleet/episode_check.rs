//! What an episode must satisfy before anything indexes into it.

use std::ops::RangeInclusive;

use troupe_engine::MAX_KEPT;
use troupe_proto::{Episode, Kept, Sampling, StopReason, Timing};

/// From a rounding error below zero, since one time is the rest of the others, to where sums could overflow.
const SECONDS: RangeInclusive<f64> = -1e-3..=1e9;

fn require(holds: bool, problem: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(problem) }
}

/// Says what is wrong with an episode that was to be played under `sampling`, if anything is.
/// `vocab` is `None` if a baseline played it, which leaves no tokens.
pub(super) fn check(episode: &Episode, sampling: &Sampling, vocab: Option<usize>) -> Result<(), &'static str> {
    require(episode.stop_reason() != StopReason::Unspecified, "it has no stop reason")?;
    require((1..=sampling.max_turns as usize).contains(&episode.turns.len()), "it has no turns, or too many")?;
    let mut figures = episode.turns.iter().flat_map(|turn| turn.rewards.values()).chain(episode.metrics.values());
    require(figures.all(|figure| figure.is_finite()), "a reward or a metric is not finite")?;
    let Timing { model, start, steps, passes, tokens } = episode.timing.unwrap_or_default();
    require(
        [model, start, steps, passes, tokens].iter().all(|seconds| SECONDS.contains(seconds)),
        "its timing is impossible",
    )?;
    match vocab {
        Some(vocab) => check_tokens(episode, sampling, vocab),
        None => {
            let has_tokens = episode.completion_tokens() + episode.sequences.len() + episode.masks.len() > 0;
            require(!has_tokens, "it has tokens, though a baseline was to play")
        }
    }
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
    let (mut previous_end, mut ends) = ((0, 0), vec![None; episode.sequences.len()]);
    for turn in &episode.turns {
        let (start, length) = (turn.start as usize, turn.log_probs.len());
        let reply =
            episode.sequences.get(turn.sequence as usize).and_then(|sequence| sequence.ids.get(start..start + length));
        let reply =
            reply.filter(|_| start > 0 && (turn.sequence, start) >= previous_end).ok_or("a turn is out of place")?;
        previous_end = (turn.sequence, start + length);
        ends[turn.sequence as usize] = Some(start + length);
        require((1..=sampling.max_new_tokens as usize).contains(&length), "a reply is empty, or too long")?;
        require(turn.log_probs.iter().all(|p| p.is_finite() && *p <= 0.0), "a log-probability is impossible")?;
        require([0, length].contains(&turn.kept.len()), "only some of a reply's tokens have kept ids")?;
        require(reply.iter().zip(&turn.kept).all(drawn_from), "a token is not among its kept ids")?;
    }
    let lengths = episode.sequences.iter().map(|sequence| Some(sequence.ids.len()));
    require(lengths.eq(ends), "a sequence does not end with a reply")
}
