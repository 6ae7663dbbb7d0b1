//! The sweep over the vocabulary that [`crate::head`] describes. It is attention, with `W` as both keys and values.

use std::ops::Range;

use tch::Tensor;
use troupe_kernels::{Isa, Softmax, Strip, Sum, View, strip_gemm};

use super::{memory::floats, partition::Partition};
use crate::Support;

/// Ids at a time: few enough that their rows of `W` are still in the cache for the second product.
const IDS: usize = 96;
/// The vocabulary is swept in this many bands, so that a few states keep many threads busy.
const BANDS: usize = 16;

/// `log Z` and the mean row for each state.
pub(crate) fn normalize(isa: Isa, weight: &Tensor, states: &Tensor, supports: &[Support]) -> (Tensor, Tensor) {
    let weight = View::new(floats(weight), weight.size()[1] as usize);
    let partition = Partition::new(supports.len(), isa);
    let band = weight.height().div_ceil(BANDS).next_multiple_of(IDS);
    let results = partition.map(partition.split(states), |strip, states| {
        let runs = runs(&supports[partition.strips[strip].clone()]);
        let bands = (0..weight.height()).step_by(band).map(|first| first..weight.height().min(first + band));
        merge(isa, &states, partition.pool.offer(bands, |band| sweep(isa, weight, band, &states, &runs)))
    });
    let (log_totals, means): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    (partition.join(&log_totals).squeeze_dim(1), partition.join(&means))
}

/// The same for one strip, within a `band` of ids.
fn sweep(isa: Isa, weight: View, band: Range<usize>, states: &Strip, runs: &[(Support, u64)]) -> (Strip, Strip) {
    let (mut softmax, mut mean) = (Softmax::new(states.width(), 1.0), states.blank(states.height()));
    let mut part = states.room(states.height());
    for first in band.clone().step_by(IDS) {
        let ids = first..band.end.min(first + IDS);
        let allowing = |id| runs.iter().filter(|(support, _)| support.contains(id)).map(|(_, bits)| bits).sum();
        let mask: Option<Vec<u64>> =
            (runs.len() > 1 || runs[0].0 != Support::All).then(|| ids.clone().map(allowing).collect());
        let (rows, mut logits) = (weight.rows(ids.clone()), states.room(ids.len()));
        strip_gemm(isa, rows, states, (&mut logits, Sum::Overwrite));
        softmax.absorb(isa, &mut logits, mask.as_deref(), &mut mean);
        // Added one by one to the whole mean, the small terms of a vocabulary's long tail would be rounded away.
        strip_gemm(isa, rows.t(), &logits, (&mut part, Sum::Overwrite));
        mean += &part;
    }
    let mut log_totals = states.blank(1);
    softmax.finish(&mut mean, &mut log_totals);
    (log_totals, mean)
}

/// One more softmax, in which each band's `log Z` is a score and its mean row a value.
fn merge(isa: Isa, states: &Strip, bands: Vec<(Strip, Strip)>) -> (Strip, Strip) {
    let (width, mut log_totals, mut mean) = (states.width(), states.blank(1), states.blank(states.height()));
    let mut softmax = Softmax::new(width, 1.0);
    for (mut weights, values) in bands {
        softmax.absorb(isa, &mut weights, None, &mut mean);
        for (sums, values) in mean.chunks_mut(width).zip(values.chunks(width)) {
            // A band in which a state allows nothing has no weight, and no mean.
            let terms = sums.iter_mut().zip(values).zip(weights.iter()).filter(|(_, weight)| **weight != 0.0);
            terms.for_each(|((sum, value), weight)| *sum += weight * value);
        }
    }
    softmax.finish(&mut mean, &mut log_totals);
    (log_totals, mean)
}

/// Equal supports are neighbours. This gives each once, with a bit for every column that has it.
fn runs<'a>(supports: &[Support<'a>]) -> Vec<(Support<'a>, u64)> {
    let mut columns = 0..;
    let bits = |run: &[Support<'a>]| (run[0], columns.by_ref().take(run.len()).map(|column| 1u64 << column).sum());
    supports.chunk_by(|a, b| a == b).map(bits).collect()
}
