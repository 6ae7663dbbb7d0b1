//! The baselines. Each sees only the board.

use troupe_environment::Rng;

use crate::{board::Board, plan::Order};

/// Picks evenly among each job's slots and deferring it.
pub(crate) fn random(board: &Board, rng: &mut Rng) -> Vec<Order> {
    let starts = board.now..board.now + board.bookable;
    let slots =
        (0..board.regions.len()).flat_map(|region| starts.clone().map(move |start| Order::Book { region, start }));
    let orders: Vec<_> = slots.chain([Order::Defer]).collect();
    board.jobs.iter().map(|_| *rng.pick(&orders)).collect()
}

/// Gives each job, earliest deadline first, the cleanest slot that is in time and has room.
///
/// Waiting for a longer forecast would earn about 0.02 more, but in three times the turns, and a model that imitates
/// that learns to defer before it learns to choose.
pub(crate) fn heuristic(board: &Board) -> Vec<Order> {
    let mut regions = board.regions.clone();
    let mut orders = vec![Order::Defer; board.jobs.len()];
    let mut queue: Vec<_> = board.jobs.iter().zip(&mut orders).collect();
    queue.sort_by_key(|(job, _)| job.deadline);
    for (job, order) in queue {
        let in_time = job.deadline - board.now + 1;
        let emissions = |&(region, ahead): &(usize, usize)| regions[region].emissions(job, ahead);
        let cleanest = (0..in_time.min(board.bookable))
            .flat_map(|ahead| (0..regions.len()).map(move |region| (region, ahead)))
            .filter(|&(region, ahead)| regions[region].fits(job, ahead))
            .min_by(|a, b| emissions(a).total_cmp(&emissions(b)));
        let Some((region, ahead)) = cleanest else { continue };
        regions[region].book(job, ahead);
        *order = Order::Book { region, start: board.now + ahead };
    }
    orders
}
