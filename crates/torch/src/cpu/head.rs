//! The sweep over the vocabulary that [`crate::head`] describes. It is attention, with `W` as both keys and values.

use tch::Tensor;
use troupe_kernels::{Isa, STRIP_TOKENS, Softmax, View, strip_gemm};

use super::{memory::floats, partition::Partition};
use crate::Support;

/// Ids at a time: few enough that their rows of `W` are still in the cache for the second product.
const IDS: usize = 96;

/// Whether so many states give half the threads a strip. If not, libtorch divides the vocabulary among them instead.
pub(crate) fn fills_threads(states: usize) -> bool {
    2 * states.div_ceil(STRIP_TOKENS) >= tch::get_num_threads() as usize
}

/// `log Z` and the mean row for each state.
pub(crate) fn normalize(isa: Isa, weight: &Tensor, states: &Tensor, supports: &[Support]) -> (Tensor, Tensor) {
    let weight = View::new(floats(weight), weight.size()[1] as usize);
    let partition = Partition::new(supports.len(), isa);
    let results = partition.map(partition.split(states), |strip, states| {
        let supports = &supports[partition.strips[strip].clone()];
        let runs = runs(supports);
        let (mut softmax, mut mean) = (Softmax::new(states.width(), 1.0), states.blank(states.height()));
        let mut part = states.blank(states.height());
        for first in (0..weight.height()).step_by(IDS) {
            let ids = first..weight.height().min(first + IDS);
            let allowing = |id| runs.iter().filter(|(support, _)| support.contains(id)).map(|(_, bits)| bits).sum();
            let mask: Option<Vec<u64>> =
                (runs.len() > 1 || runs[0].0 != Support::All).then(|| ids.clone().map(allowing).collect());
            let (rows, mut logits) = (weight.rows(ids.clone()), states.blank(ids.len()));
            strip_gemm(isa, rows, &states, &mut logits);
            softmax.absorb(isa, &mut logits, mask.as_deref(), &mut mean);
            // Added one by one to the whole mean, the small terms of a vocabulary's long tail would be rounded away.
            part.fill(0.0);
            strip_gemm(isa, rows.t(), &logits, &mut part);
            mean += &part;
        }
        let mut log_totals = states.blank(1);
        softmax.finish(&mut mean, &mut log_totals);
        (log_totals, mean)
    });
    let (log_totals, means): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    (partition.join(&log_totals).squeeze_dim(1), partition.join(&means))
}

/// Equal supports are neighbours. This gives each once, with a bit for every column that has it.
fn runs<'a>(supports: &[Support<'a>]) -> Vec<(Support<'a>, u64)> {
    let mut columns = 0..;
    let bits = |run: &[Support<'a>]| (run[0], columns.by_ref().take(run.len()).map(|column| 1u64 << column).sum());
    supports.chunk_by(|a, b| a == b).map(bits).collect()
}
