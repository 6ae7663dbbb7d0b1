//! The baselines. Each sees only the board.

use troupe_environment::Rng;

use crate::{board::Board, plan::Order, world::Region};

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

/// A plainer rule, and its working: each job in turn takes the lowest figure that is not taken, late or small. It
/// overlooks a job's later hours, so some bookings are refused, and whoever imitates it sees what to do then.
///
/// A small model does not learn to name the row of a table's lowest figure, nor to pass over one that will not do. It
/// does learn to write the lowest figure, to copy what followed it, and to judge one line.
pub(crate) fn worked(board: &Board) -> (String, Vec<Order>) {
    let line = |&(region, ahead): &(usize, usize)| {
        let Region { name, carbon, free } = &board.regions[region];
        format!("{}/{} {name} {}", carbon[ahead], free[ahead], board.now + ahead)
    };
    let slots = (0..board.regions.len()).flat_map(|region| (0..board.bookable).map(move |ahead| (region, ahead)));
    let (mut slots, mut orders) = (Vec::from_iter(slots), Vec::new());
    let mut lines = Vec::from_iter(slots.iter().map(line));
    slots.sort_by_key(|&(region, ahead)| board.regions[region].carbon[ahead]);
    for job in &board.jobs {
        lines.push(format!("{} needs {} by {}", job.name, job.gpus, job.deadline));
        let judge = |slot @ &(region, ahead): &(usize, usize)| {
            let order = Order::Book { region, start: board.now + ahead };
            let faults = [
                (orders.contains(&order), "taken"),
                (board.now + ahead > job.deadline, "late"),
                (board.regions[region].free[ahead] < job.gpus, "small"),
            ];
            let fault = faults.into_iter().find_map(|(has, word)| has.then_some(word));
            lines.push(format!("{} {}", line(slot), fault.unwrap_or("yes")));
            fault.is_none().then_some(order)
        };
        let order = slots.iter().find_map(judge);
        orders.push(order.unwrap_or(Order::Defer));
    }
    (lines.join("\n"), orders)
}
