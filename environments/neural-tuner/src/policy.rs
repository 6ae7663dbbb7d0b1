//! The two baselines.

use troupe_environment::Rng;

use crate::{
    episode::Seen,
    plan::{Cost, PRECISIONS, PRUNINGS, Setting},
    problem::{Band, Difficulty},
    tools::Call,
};

/// Any tool, with any valid arguments.
pub(crate) fn random(layers: usize, rng: &mut Rng) -> Call {
    let at = rng.below(layers);
    let (quantize, prune) = (Call::Quantize(at, *rng.pick(&PRECISIONS)), Call::Prune(at, *rng.pick(&PRUNINGS)));
    *rng.pick(&[Call::Profile(at), quantize, prune, Call::Benchmark, Call::Submit])
}

/// Profiles each layer, largest first, and gives it its band's precision. Then it spends the accuracy that is surely
/// left, and benchmarks to find more.
pub(crate) fn heuristic(seen: &Seen) -> Call {
    let Seen { brief, plan, ceilings, measured, .. } = seen;
    let base = Cost::untouched(&brief.layers);
    let next = (0..plan.len())
        .filter(|&at| ceilings[at].is_none() || plan[at] == Setting::UNTOUCHED)
        .max_by_key(|&at| brief.layers[at].cost(Setting::UNTOUCHED, 0).footprint(base));
    if let Some(at) = next {
        return ceilings[at].map_or(Call::Profile(at), |ceiling| Call::Quantize(at, Band::of(ceiling).advice));
    }
    let unsure = brief.difficulty != Difficulty::Medium && measured.0 != *plan;
    let can_benchmark = unsure && seen.benchmarks_left > 0 && seen.turns_left > 1;
    best_squeeze(seen, base).unwrap_or(if can_benchmark { Call::Benchmark } else { Call::Submit })
}

/// The change that saves the most for its loss, of those that cannot break the accuracy limit.
fn best_squeeze(Seen { brief, plan, ceilings, measured: (then, loss), .. }: &Seen, base: Cost) -> Option<Call> {
    let ceilings: Vec<i64> = ceilings.iter().copied().collect::<Option<_>>()?;
    let added: i64 = (0..plan.len()).map(|at| ceilings[at] * (plan[at].harm() - then[at].harm()).max(0)).sum();
    let room = brief.limits.loss - loss - added;
    let changes = plan.iter().enumerate().flat_map(|(at, &now)| {
        let quantize = PRECISIONS.map(|precision| (at, Setting { precision, ..now }, Call::Quantize(at, precision)));
        let prune = PRUNINGS.map(|pruning| (at, Setting { pruning, ..now }, Call::Prune(at, pruning)));
        quantize.into_iter().chain(prune)
    });
    let safe = changes.filter_map(|(at, setting, call)| {
        let [before, after] = [plan[at], setting].map(|setting| brief.layers[at].cost(setting, ceilings[at]));
        let lost = after.loss - before.loss;
        (1..=room).contains(&lost).then(|| ((before.footprint(base) - after.footprint(base)) / lost, call))
    });
    safe.max_by_key(|&(worth, _)| worth).map(|(_, call)| call)
}
