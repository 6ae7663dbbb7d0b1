//! Shares a step's data out among replicas, and packs each share into prefix trees that fit a token budget.

use std::collections::BTreeSet;

use troupe_episode::Support;
use troupe_torch::{PrefixTree, Target, common_prefix};

use crate::Datum;

/// A step's data: a share of micro-batches for each replica that has work.
/// Its tokens have one order, which [`Gradient`](crate::Gradient) keeps.
#[derive(Debug)]
pub struct Packed<'a>(pub(crate) Vec<Vec<MicroBatch<'a>>>);

/// A trained token.
#[derive(Clone, Copy, Debug)]
pub struct Token {
    /// Its datum's place among those that were packed.
    pub datum: usize,
    /// As that has it.
    pub advantage: f32,
    /// Under whatever drew it.
    pub sampler_log_prob: f32,
}

impl Packed<'_> {
    /// How many tokens each micro-batch runs through the model.
    pub fn sizes(&self) -> Vec<usize> {
        self.shares().concat()
    }

    /// The same, by replica.
    pub fn shares(&self) -> Vec<Vec<usize>> {
        self.0.iter().map(|share| share.iter().map(|batch| batch.tree.tokens()).collect()).collect()
    }

    /// The trained tokens, in their order.
    pub fn tokens(&self) -> impl Iterator<Item = Token> {
        self.0.iter().flatten().flat_map(|batch| {
            (0..batch.draws()).map(|at| Token {
                datum: batch.samples[batch.data[at]].0,
                advantage: batch.advantages[at],
                sampler_log_prob: batch.sampler_log_probs[at],
            })
        })
    }
}

/// A datum, after its place in the step.
pub(crate) type Sample<'a> = (usize, Datum<'a>);

fn inputs<'a>((_, datum): &Sample<'a>) -> impl Iterator<Item = &'a [u32]> {
    datum.contexts()
}

/// One forward and backward pass.
#[derive(Debug)]
pub(crate) struct MicroBatch<'a> {
    samples: Vec<Sample<'a>>,
    pub tree: PrefixTree,
    /// The draws. Then, for each formed position, its token within the form and within the whole vocabulary: the gap
    /// between those two log-probabilities is that of keeping to the form.
    pub targets: Vec<Target<'a>>,
    /// For each formed position.
    pub form_weights: Vec<f32>,
    /// This and the rest have an entry for each draw.
    pub sampler_log_probs: Vec<f32>,
    pub advantages: Vec<f32>,
    pub weights: Vec<f32>,
    /// The token's datum, counted within this micro-batch.
    pub data: Vec<usize>,
}

impl<'a> MicroBatch<'a> {
    pub fn new(samples: &[Sample<'a>]) -> Self {
        let tree = PrefixTree::new(&samples.iter().flat_map(inputs).collect::<Vec<_>>());
        let [mut sampler_log_probs, mut advantages, mut weights, mut form_weights] = [const { Vec::new() }; 4];
        let (mut targets, mut formed, mut data, mut branches) = (Vec::new(), Vec::new(), Vec::new(), 0..);
        for (index, (_, datum)) in samples.iter().enumerate() {
            for (sequence, branch) in datum.sequences.iter().zip(&mut branches) {
                let target = |position: u32, support: &'a Support| Target {
                    node: tree.node(branch, position as usize - 1),
                    id: sequence.ids[position as usize],
                    support: match support {
                        Support::All => troupe_torch::Support::All,
                        Support::Ids(ids) => troupe_torch::Support::Ids(ids),
                        Support::Mask(words) => troupe_torch::Support::Mask(words),
                    },
                };
                targets.extend(sequence.draws.iter().map(|draw| target(draw.position, &draw.support)));
                sampler_log_probs.extend(sequence.draws.iter().map(|draw| draw.log_prob));
                for (position, allowed) in datum.formed(sequence) {
                    formed.extend([allowed, &Support::All].map(|support| target(*position, support)));
                    form_weights.push(datum.form_weight);
                }
            }
            advantages.extend(&datum.advantages);
            weights.extend(&datum.weights);
            data.resize(targets.len(), index);
        }
        targets.append(&mut formed);
        Self { samples: samples.into(), tree, targets, form_weights, sampler_log_probs, advantages, weights, data }
    }

    /// How many of its targets were drawn.
    pub fn draws(&self) -> usize {
        self.data.len()
    }

    pub fn is_divisible(&self) -> bool {
        self.samples.len() > 1
    }

    /// Two micro-batches with the same targets, in the same order.
    pub fn halves(&self) -> [Self; 2] {
        <[_; 2]>::from(self.samples.split_at(self.samples.len() / 2)).map(Self::new)
    }
}

/// See [`share_out`] and [`fill`].
pub(crate) fn pack<'a>(mut samples: Vec<Sample<'a>>, replicas: usize, budget: usize, most: usize) -> Packed<'a> {
    samples.retain(|sample| inputs(sample).any(|ids| !ids.is_empty()));
    // Sorted, neighbours share the most.
    samples.sort_by(|a, b| inputs(a).flatten().cmp(inputs(b).flatten()));
    Packed(share_out(&samples, replicas).into_iter().map(|share| fill(share, budget, most)).collect())
}

/// Cuts sorted `samples` into at most so many runs, so that the one with the most distinct tokens has few.
///
/// What lies on both sides of a cut runs twice. So a group is parted from its prompt only where that shortens the step
/// by a good part of that prompt, as when there are more `replicas` than groups.
fn share_out<'s, 'a>(mut samples: &'s [Sample<'a>], replicas: usize) -> Vec<&'s [Sample<'a>]> {
    let mut shares = Vec::new();
    for others in (1..replicas).rev() {
        // For a cut before each sample: the tokens before it, and those of the sample's that are among them.
        let (mut packed, mut total, mut cuts) = (BTreeSet::new(), 0, Vec::new());
        for sample in samples {
            cuts.push((total, shared(&packed, sample)));
            total += add(&mut packed, sample);
        }
        let cost = |&(_, (before, again)): &(usize, (usize, usize))| {
            before.max(again + (total - before).div_ceil(others)) + again / 4
        };
        let cuts = cuts.into_iter().chain([(total, 0)]).enumerate().skip(1);
        shares.extend(cuts.min_by_key(cost).and_then(|(cut, _)| samples.split_off(..cut)));
    }
    shares.extend(Some(samples).filter(|rest| !rest.is_empty()));
    shares
}

/// Cuts sorted `samples` into micro-batches of at most `budget` distinct tokens. A longer sample gets one to itself.
///
/// A prompt that fills the budget would then run again for every episode. So a micro-batch may go past what its samples
/// share by as much again, up to the budget, and to `most` tokens in all.
fn fill<'a>(samples: &[Sample<'a>], budget: usize, most: usize) -> Vec<MicroBatch<'a>> {
    let (mut starts, mut tokens, mut packed) = (Vec::new(), 0, BTreeSet::new());
    for (index, sample) in samples.iter().enumerate() {
        let shared = shared(&packed, sample);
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

/// The longest prefix of a sample's that is `packed` already.
fn shared<'a>(packed: &BTreeSet<&'a [u32]>, sample: &Sample<'a>) -> usize {
    inputs(sample).map(|ids| shared_prefix(packed, ids)).max().unwrap_or(0)
}

/// Adds a sample's sequences to those `packed`, and counts the tokens that they add to the tree.
fn add<'a>(packed: &mut BTreeSet<&'a [u32]>, sample: &Sample<'a>) -> usize {
    let new_tokens = |ids: &'a [u32]| {
        let shared = shared_prefix(packed, ids);
        packed.insert(ids);
        ids.len() - shared
    };
    inputs(sample).map(new_tokens).sum()
}

fn shared_prefix<'a>(packed: &BTreeSet<&'a [u32]>, ids: &'a [u32]) -> usize {
    let neighbours = [packed.range::<&[u32], _>(..ids).next_back(), packed.range::<&[u32], _>(ids..).next()];
    neighbours.into_iter().flatten().map(|other| common_prefix(other, ids)).max().unwrap_or(0)
}
