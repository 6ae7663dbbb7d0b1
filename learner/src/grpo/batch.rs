//! Packs a step's episodes into prefix trees that fit a token budget.

use troupe_proto::Episode;
use troupe_torch::{PrefixTree, Target, common_prefix};

/// An episode to train on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample<'a> {
    pub episode: &'a Episode,
    pub advantage: f64,
    /// What the loss of each of its tokens is multiplied by, so that micro-batches simply add up.
    pub share: f64,
}

impl<'a> Sample<'a> {
    /// What the model must read of each sequence: everything before its last trained token.
    fn inputs(&self) -> impl Iterator<Item = &'a [u32]> + use<'a> {
        let Episode { sequences, turns, .. } = self.episode;
        sequences.iter().zip(0..).map(|(sequence, index)| {
            let last = turns.iter().rfind(|turn| turn.sequence == index);
            &sequence.ids[..last.map_or(0, |turn| turn.start as usize + turn.log_probs.len() - 1)]
        })
    }
}

/// One forward and backward pass. Each vector has an entry for each trained token.
#[derive(Debug)]
pub(super) struct MicroBatch<'a> {
    pub tree: PrefixTree,
    pub targets: Vec<Target<'a>>,
    pub sampler_log_probs: Vec<f32>,
    pub advantages: Vec<f32>,
    pub shares: Vec<f32>,
    /// The token's episode, counted within this micro-batch.
    pub episodes: Vec<usize>,
}

impl<'a> MicroBatch<'a> {
    /// For scoring alone.
    pub fn unweighted(episodes: impl IntoIterator<Item = &'a Episode>) -> Self {
        Self::new(
            &episodes.into_iter().map(|episode| Sample { episode, advantage: 0.0, share: 0.0 }).collect::<Vec<_>>(),
        )
    }

    fn new(samples: &[Sample<'a>]) -> Self {
        let tree = PrefixTree::new(&samples.iter().flat_map(Sample::inputs).collect::<Vec<_>>());
        let (targets, sampler_log_probs, advantages, shares, episodes) = Default::default();
        let mut batch = Self { tree, targets, sampler_log_probs, advantages, shares, episodes };
        let mut first_sequence = 0;
        for (index, Sample { episode, advantage, share }) in samples.iter().enumerate() {
            for turn in &episode.turns {
                let (sequence, start) = (turn.sequence as usize, turn.start as usize);
                batch.targets.extend((0..turn.log_probs.len()).map(|offset| Target {
                    node: batch.tree.node(first_sequence + sequence, start + offset - 1),
                    id: episode.sequences[sequence].ids[start + offset],
                    kept: turn.kept.get(offset).map(|kept| &kept.ids[..]),
                }));
                batch.sampler_log_probs.extend(&turn.log_probs);
            }
            batch.advantages.resize(batch.targets.len(), *advantage as f32);
            batch.shares.resize(batch.targets.len(), *share as f32);
            batch.episodes.resize(batch.targets.len(), index);
            first_sequence += episode.sequences.len();
        }
        batch
    }
}

/// Cuts `samples` into micro-batches of at most `budget` distinct tokens. A longer episode gets one to itself.
pub(super) fn pack<'a>(mut samples: Vec<Sample<'a>>, budget: usize) -> Vec<MicroBatch<'a>> {
    // Sorted, neighbours share the most.
    samples.sort_by(|a, b| a.inputs().cmp(b.inputs()));
    let (mut starts, mut tokens, mut previous) = (Vec::new(), 0, &[][..]);
    for (index, sample) in samples.iter().enumerate() {
        let alone: usize = sample.inputs().map(<[u32]>::len).sum();
        let first = sample.inputs().next().unwrap_or_default();
        tokens += alone - common_prefix(previous, first);
        if starts.is_empty() || tokens > budget {
            starts.push(index);
            tokens = alone;
        }
        previous = first;
    }
    let ends = starts.iter().skip(1).copied().chain([samples.len()]);
    starts.iter().zip(ends).map(|(&start, end)| MicroBatch::new(&samples[start..end])).collect()
}
