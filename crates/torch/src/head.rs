//! The vocabulary projection, in chunks, with no logits kept for the backward pass.
//!
//! For a hidden state `h`, `log p(y) = h·W[y] − log Z(h)`, and the gradient of `log Z` is the mean row of `W` under
//! `p`. One sweep over the vocabulary finds both `log Z` and that mean row. The result is then written as an
//! expression with the right value and the right gradient, so any objective can be built on it.
//!
//! Logits are float32, whatever the weights are held in: 16 bits would round one by more than a step moves it.

use std::collections::HashMap;

use tch::{Device, Kind, Tensor, no_grad};
use troupe_kernels::Isa;

use crate::{
    cpu, indices,
    matmul::{linear, linear_transposed},
    tuned::Tuned,
};

/// The logits that exist at once: this many positions by this many ids.
pub(crate) const CHUNK_ROWS: usize = 1024;
pub(crate) const CHUNK_IDS: i64 = 4096;
/// The most terms in one product on a CPU, where MKL may add them one by one and round the small ones away.
const SUMMED_IDS: i64 = 512;
/// For lists of ids, the rows of `W` that are gathered at once.
pub(crate) const CHUNK_KEPT: usize = 8192;
/// Lower exponents add nothing to a float32 sum, and would make slow subnormal numbers.
const MIN_EXPONENT: f64 = -60.0;

/// A token whose log-probability is wanted.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    /// The node just before it.
    pub node: usize,
    /// The token.
    pub id: u32,
    /// The ids that it was drawn from.
    pub support: Support<'a>,
}

/// The ids that a distribution is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Support<'a> {
    /// The whole vocabulary.
    All,
    /// Bit `id % 32` of word `id / 32`.
    Mask(&'a [u32]),
    /// A few.
    Ids(&'a [u32]),
}

impl<'a> Support<'a> {
    fn ids(self) -> Option<&'a [u32]> {
        if let Self::Ids(ids) = self { Some(ids) } else { None }
    }

    pub(crate) fn contains(self, id: usize) -> bool {
        match self {
            Self::All => true,
            Self::Mask(words) => troupe_engine::allows(words, id),
            Self::Ids(ids) => ids.contains(&(id as u32)),
        }
    }
}

/// What turns logits into probabilities. It must be what the sampler used.
#[derive(Clone, Copy, Debug)]
pub struct Distribution {
    /// Divides the logits.
    pub temperature: f64,
    /// Ids from this one on have no token, and no probability.
    pub vocab: usize,
}

/// A value for each target.
#[derive(Debug)]
pub struct Scores {
    /// Differentiable.
    pub log_probs: Tensor,
    /// Of the distribution that each was drawn from. Not differentiable.
    pub entropies: Tensor,
}

/// Whose the sweep is.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Sweep<'a> {
    Libtorch,
    Cpu(Isa),
    Gpu(&'a Tuned),
}

pub(crate) fn score(
    weight: &Tensor,
    hidden: &Tensor,
    targets: &[Target],
    distribution: Distribution,
    sweep: Sweep,
) -> Scores {
    let device = hidden.device();
    let weight = weight.narrow(0, 0, distribution.vocab as i64);
    // A chosen id's logit must come from the same rounded state as the total that it is a share of.
    let hidden = match sweep {
        Sweep::Gpu(_) => hidden + no_grad(|| hidden.to_kind(weight.kind()) - hidden),
        _ => hidden.shallow_clone(),
    };
    let rows = |nodes: &mut dyn Iterator<Item = usize>| hidden.index_select(0, &indices(nodes, device));
    let states = |nodes: &mut dyn Iterator<Item = usize>| rows(nodes) / distribution.temperature;

    // Episodes that share a prefix share its distribution too. Lists of ids sort last.
    let mut distinct: Vec<_> = targets.iter().map(|target| (target.support, target.node)).collect();
    distinct.sort_unstable();
    distinct.dedup();
    let (wide, listed) = distinct.split_at(distinct.partition_point(|(support, _)| support.ids().is_none()));
    let widest = listed.iter().filter_map(|(support, _)| Some(support.ids()?.len())).max().unwrap_or(1);
    let chunks: Vec<_> = match sweep {
        Sweep::Gpu(_) => distinct.chunks(crate::tuned::head_rows(distribution.vocab)).collect(),
        _ => wide.chunks(CHUNK_ROWS).chain(listed.chunks(CHUNK_KEPT.div_ceil(widest))).collect(),
    };
    let normalize = |chunk: &[(Support, usize)]| {
        let nodes = &mut chunk.iter().map(|&(_, node)| node);
        let supports: Vec<_> = chunk.iter().map(|&(support, _)| support).collect();
        match (sweep, supports.iter().map(|support| support.ids()).collect::<Option<Vec<_>>>()) {
            (Sweep::Gpu(tuned), _) => tuned.normalize(&rows(nodes).to_kind(weight.kind()), &supports, distribution),
            (_, Some(kept)) => normalize_kept(&weight, &states(nodes), &kept),
            (Sweep::Cpu(isa), None) if weight.kind() == Kind::Float && cpu::fills_threads(chunk.len()) => {
                cpu::normalize(isa, &weight, &states(nodes), &supports)
            }
            (_, None) => normalize_wide(&weight, &states(nodes), &supports),
        }
    };
    let (log_totals, means): (Vec<_>, Vec<_>) = no_grad(|| chunks.into_iter().map(normalize).unzip());

    let row_of: HashMap<_, _> = distinct.iter().zip(0..).collect();
    let rows = indices(targets.iter().map(|target| row_of[&(target.support, target.node)]), device);
    let [log_total, mean] = [log_totals, means].map(|parts| Tensor::cat(&parts, 0).index_select(0, &rows));
    let state = states(&mut targets.iter().map(|target| target.node));
    let chosen =
        weight.index_select(0, &indices(targets.iter().map(|target| target.id as usize), device)).to_kind(Kind::Float);
    let dot = |other: &Tensor| (&state * other).sum_dim_intlist(-1, false, Kind::Float);
    let mean_logit = dot(&mean);
    Scores {
        log_probs: dot(&chosen) - &log_total - (&mean_logit - mean_logit.detach()),
        entropies: log_total - mean_logit.detach(),
    }
}

/// `log Z` and the mean row for each state, by a running softmax over slices of the vocabulary.
fn normalize_wide(weight: &Tensor, states: &Tensor, supports: &[Support]) -> (Tensor, Tensor) {
    // Equal supports are neighbours, so each is unpacked once.
    let runs: Vec<_> = supports.chunk_by(|a, b| a == b).collect();
    let run_of_row =
        indices(runs.iter().enumerate().flat_map(|(index, run)| run.iter().map(move |_| index)), states.device());
    let summed = if states.device() == Device::Cpu { SUMMED_IDS } else { CHUNK_IDS };
    let mut mean = states.zeros_like();
    let mut total = states.narrow(1, 0, 1).zeros_like();
    let mut max = total.full_like(f64::NEG_INFINITY);
    for (slice, first) in weight.split(CHUNK_IDS, 0).into_iter().zip((0..).step_by(CHUNK_IDS as usize)) {
        let slice = slice.to_kind(Kind::Float);
        let mut logits = linear(states, &slice);
        if supports.last() != Some(&Support::All) {
            let ids = first..first + slice.size()[0] as usize;
            let excluded: Vec<bool> = runs.iter().flat_map(|run| ids.clone().map(|id| !run[0].contains(id))).collect();
            let excluded = Tensor::from_slice(&excluded).view([runs.len() as i64, -1]).to(states.device());
            // Finite, so that a slice with no allowed id at all gives no NaN, and decays to nothing.
            logits = logits.masked_fill_(&excluded.index_select(0, &run_of_row), -1e30);
        }
        let raised = max.maximum(&logits.amax(-1, true));
        let decay = (&max - &raised).exp();
        logits -= &raised;
        let weights = logits.clamp_min_(MIN_EXPONENT).exp_();
        total = total * &decay + weights.sum_dim_intlist(-1, true, Kind::Float);
        let parts = weights.split(summed, 1).into_iter().zip(slice.split(summed, 0));
        mean = parts.fold(mean * &decay, |mean, (weights, rows)| mean + linear_transposed(&weights, &rows));
        max = raised;
    }
    ((total.log() + max).squeeze_dim(1), mean / total)
}

/// The same, where each state has its own few ids.
fn normalize_kept(weight: &Tensor, states: &Tensor, kept: &[&[u32]]) -> (Tensor, Tensor) {
    let (device, width) = (states.device(), kept.iter().map(|ids| ids.len()).max().unwrap_or(0));
    let slots = || kept.iter().flat_map(|ids| (0..width).map(|slot| ids.get(slot)));
    let rows = weight.index_select(0, &indices(slots().map(|id| id.map_or(0, |&id| id as usize)), device));
    let rows = rows.to_kind(Kind::Float).unflatten(0, [-1, width as i64]);
    let padding = Tensor::from_slice(&slots().map(|id| id.is_none()).collect::<Vec<_>>()).view([-1, width as i64]);
    let logits = rows.bmm(&states.unsqueeze(2)).squeeze_dim(2).masked_fill(&padding.to(device), f64::NEG_INFINITY);
    (logits.logsumexp(-1, false), logits.softmax(-1, Kind::Float).unsqueeze(1).bmm(&rows).squeeze_dim(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_give_the_values_and_gradients_of_a_plain_softmax() {
        let (nodes, vocab) = (CHUNK_ROWS + 200, CHUNK_IDS as usize + 300);
        tch::manual_seed(0);
        let options = (Kind::Float, Device::Cpu);
        let weight = Tensor::randn([vocab as i64 + 50, 8], options);
        let hidden = Tensor::randn([nodes as i64, 8], options).set_requires_grad(true);
        let kept: Vec<Vec<u32>> = (0..200).map(|row| (0..=row).map(|i| 7 + 19 * i).collect()).collect();
        let whole =
            (0..nodes + 40).map(|i| Target { node: i % nodes, id: (i * 13 % vocab) as u32, support: Support::All });
        let truncated = kept.iter().enumerate().map(|(node, kept)| Target {
            node,
            id: kept[node / 2],
            support: Support::Ids(kept),
        });
        // The second allows nothing in the first slice.
        let masks = [vec![0x0101_0101; 137], [vec![0; 130], vec![u32::MAX; 7]].concat()];
        let masked = (0..100).map(|node| Target { node, id: 4200, support: Support::Mask(&masks[node % 2]) });
        let targets: Vec<_> = truncated.chain(masked).chain(whole).collect();

        let logits = hidden.to_kind(Kind::Double).mm(&weight.to_kind(Kind::Double).tr()) / 0.6;
        let excluded: Vec<bool> = (targets.iter())
            .flat_map(|target| {
                (0..vocab as u32 + 50).map(|id| id >= vocab as u32 || !target.support.contains(id as usize))
            })
            .collect();
        let plain = logits
            .index_select(0, &indices(targets.iter().map(|target| target.node), Device::Cpu))
            .masked_fill(&Tensor::from_slice(&excluded).view([targets.len() as i64, -1]), -1e9)
            .log_softmax(-1, Kind::Double);
        let expected =
            plain.gather(1, &indices(targets.iter().map(|t| t.id as usize), Device::Cpu).unsqueeze(1), false).squeeze();
        let entropies = -(plain.exp() * &plain).sum_dim_intlist(-1, false, Kind::Double);

        let mix = Tensor::randn([targets.len() as i64], options);
        let gradient = |log_probs: &Tensor| {
            Tensor::run_backward(&[(log_probs * &mix).sum(None)], &[&hidden], false, false).remove(0)
        };
        let expected_gradient = gradient(&expected);
        for sweep in Isa::available().into_iter().map(Sweep::Cpu).chain([Sweep::Libtorch]) {
            let ours = score(&weight, &hidden, &targets, Distribution { temperature: 0.6, vocab }, sweep);
            for (ours, expected) in [
                (&ours.log_probs, &expected),
                (&ours.entropies, &entropies),
                (&gradient(&ours.log_probs), &expected_gradient),
            ] {
                let error = (ours - expected).abs().max().double_value(&[]);
                assert!(error < 1e-4, "{sweep:?}: {error}");
            }
        }
    }
}
