//! Packs a step's episodes into prefix trees that fit a token budget.

use std::collections::BTreeSet;

use troupe_proto::{Episode, Kept};
use troupe_torch::{PrefixTree, Support, Target, common_prefix};

/// An episode to train on, or one of its sequences.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample<'a> {
    pub episode: &'a Episode,
    /// The episode's place among all of its step's.
    pub place: usize,
    pub only: Option<u32>,
    pub advantage: f64,
    /// What the loss of each of its tokens is multiplied by, so that micro-batches simply add up.
    pub share: f64,
}

impl<'a> Sample<'a> {
    /// What the model must read of each sequence: everything before its last trained token.
    fn inputs(&self) -> impl Iterator<Item = &'a [u32]> + use<'a> {
        let (Episode { sequences, turns, .. }, only) = (self.episode, self.only);
        sequences.iter().zip(0..).map(move |(sequence, index)| {
            let mut turns =
                turns.iter().rev().filter(|turn| turn.sequence == index && only.is_none_or(|only| only == index));
            &sequence.ids[..turns.find_map(|turn| Some(turn.start as usize + turn.sampled().next_back()?)).unwrap_or(0)]
        })
    }
}

/// One forward and backward pass. Each public vector has an entry for each trained token.
#[derive(Debug)]
pub(super) struct MicroBatch<'a> {
    samples: Vec<Sample<'a>>,
    pub tree: PrefixTree,
    pub targets: Vec<Target<'a>>,
    pub sampler_log_probs: Vec<f32>,
    pub advantages: Vec<f32>,
    pub shares: Vec<f32>,
    /// The token's episode, counted within this micro-batch.
    pub episodes: Vec<usize>,
    /// The same, counted within the step.
    pub places: Vec<usize>,
}

impl<'a> MicroBatch<'a> {
    /// For scoring alone.
    pub fn unweighted(episodes: impl IntoIterator<Item = &'a Episode>) -> Self {
        Self::new(
            &episodes
                .into_iter()
                .enumerate()
                .map(|(place, episode)| Sample { episode, place, only: None, advantage: 0.0, share: 0.0 })
                .collect::<Vec<_>>(),
        )
    }

    pub fn is_divisible(&self) -> bool {
        self.samples.len() > 1
    }

    /// Two micro-batches with the same targets, in the same order.
    pub fn halves(&self) -> [Self; 2] {
        <[_; 2]>::from(self.samples.split_at(self.samples.len() / 2)).map(Self::new)
    }

    fn new(samples: &[Sample<'a>]) -> Self {
        let tree = PrefixTree::new(&samples.iter().flat_map(Sample::inputs).collect::<Vec<_>>());
        let (targets, sampler_log_probs, advantages, shares, episodes, places) = Default::default();
        let mut batch =
            Self { samples: samples.into(), tree, targets, sampler_log_probs, advantages, shares, episodes, places };
        let mut first_sequence = 0;
        for (index, Sample { episode, place, only, advantage, share }) in samples.iter().enumerate() {
            for turn in episode.turns.iter().filter(|turn| only.is_none_or(|only| only == turn.sequence)) {
                let (sequence, start) = (turn.sequence as usize, turn.start as usize);
                batch.targets.extend(turn.sampled().map(|offset| Target {
                    node: batch.tree.node(first_sequence + sequence, start + offset - 1),
                    id: episode.sequences[sequence].ids[start + offset],
                    support: match turn.kept.get(offset) {
                        None | Some(Kept { all: true, .. }) => Support::All,
                        Some(Kept { mask: Some(mask), .. }) => Support::Mask(&episode.masks[*mask as usize].words),
                        Some(Kept { ids, .. }) => Support::Ids(ids),
                    },
                }));
                batch.sampler_log_probs.extend(turn.sampled().map(|offset| turn.log_probs[offset]));
            }
            batch.advantages.resize(batch.targets.len(), *advantage as f32);
            batch.shares.resize(batch.targets.len(), *share as f32);
            batch.episodes.resize(batch.targets.len(), index);
            batch.places.resize(batch.targets.len(), *place);
            first_sequence += episode.sequences.len();
        }
        batch
    }
}

/// Cuts `samples` into micro-batches of at most `budget` distinct tokens. A longer sample gets one to itself.
///
/// A prompt that fills the budget would then run again for every episode. So a micro-batch may go past what its samples
/// share by as much again, up to the budget, and to `most` tokens in all.
pub(super) fn pack<'a>(mut samples: Vec<Sample<'a>>, budget: usize, most: usize) -> Vec<MicroBatch<'a>> {
    samples.retain(|sample| sample.inputs().any(|ids| !ids.is_empty()));
    // Sorted, neighbours share the most.
    samples.sort_by(|a, b| a.inputs().flatten().cmp(b.inputs().flatten()));
    let (mut starts, mut tokens, mut packed) = (Vec::new(), 0, BTreeSet::new());
    for (index, sample) in samples.iter().enumerate() {
        let shared = sample.inputs().map(|ids| shared_prefix(&packed, ids)).max().unwrap_or(0);
        tokens += add(&mut packed, sample);
        if starts.is_empty() || tokens > budget.max(most.min(shared + shared.min(budget))) {
            starts.push(index);
            packed.clear();
            tokens = add(&mut packed, sample);
        }
    }
    let ends = starts.iter().skip(1).copied().chain([samples.len()]);
    starts.iter().zip(ends).map(|(&start, end)| MicroBatch::new(&samples[start..end])).collect()
}

/// Adds a sample's sequences to those `packed`, and counts the tokens that they add to the tree.
fn add<'a>(packed: &mut BTreeSet<&'a [u32]>, sample: &Sample<'a>) -> usize {
    let new_tokens = |ids: &'a [u32]| {
        let shared = shared_prefix(packed, ids);
        packed.insert(ids);
        ids.len() - shared
    };
    sample.inputs().map(new_tokens).sum()
}

fn shared_prefix<'a>(packed: &BTreeSet<&'a [u32]>, ids: &'a [u32]) -> usize {
    let neighbours = [packed.range::<&[u32], _>(..ids).next_back(), packed.range::<&[u32], _>(ids..).next()];
    neighbours.into_iter().flatten().map(|other| common_prefix(other, ids)).max().unwrap_or(0)
}
