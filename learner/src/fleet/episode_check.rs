//! What an episode must satisfy before anything indexes into it.

use troupe_engine::MAX_KEPT;
use troupe_proto::{Episode, Sampling, StopReason};

/// Says what is wrong with an episode that was to be played under `sampling`, if anything is.
pub(super) fn check(episode: &Episode, sampling: &Sampling, vocab: usize) -> Result<(), &'static str> {
    let require = |holds: bool, problem| if holds { Ok(()) } else { Err(problem) };
    let known = |ids: &[u32]| ids.iter().all(|&id| (id as usize) < vocab);
    let truncated = sampling.temperature > 0.0 && (sampling.top_k > 0 || (sampling.top_p as f32) < 1.0);

    require(episode.stop_reason() != StopReason::Unspecified, "it has no stop reason")?;
    require((1..=sampling.max_turns as usize).contains(&episode.turns.len()), "it has no turns, or too many")?;
    for sequence in &episode.sequences {
        require(sequence.ids.len() <= sampling.max_context as usize, "it is longer than the context")?;
        require(known(&sequence.ids), "it has an id outside the vocabulary")?;
    }
    let mut previous_end = (0, 0);
    for turn in &episode.turns {
        let (start, length) = (turn.start as usize, turn.log_probs.len());
        let reply =
            episode.sequences.get(turn.sequence as usize).and_then(|sequence| sequence.ids.get(start..start + length));
        let reply =
            reply.filter(|_| start > 0 && (turn.sequence, start) >= previous_end).ok_or("a turn is out of place")?;
        previous_end = (turn.sequence, start + length);
        require((1..=sampling.max_new_tokens as usize).contains(&length), "a reply is empty, or too long")?;
        require(turn.log_probs.iter().all(|p| p.is_finite() && *p <= 0.0), "a log-probability is impossible")?;
        require(turn.rewards.values().all(|reward| reward.is_finite()), "a reward is not finite")?;
        require(
            turn.kept.len() == if truncated { length } else { 0 },
            "its kept ids do not fit the sampling settings",
        )?;
        let drawn_from = |(id, kept): (&u32, &troupe_proto::KeptIds)| {
            kept.ids.len() <= MAX_KEPT && known(&kept.ids) && kept.ids.contains(id)
        };
        require(reply.iter().zip(&turn.kept).all(drawn_from), "a token is not among its kept ids")?;
    }
    Ok(())
}
