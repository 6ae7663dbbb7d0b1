//! The clock and the scoring. Every reply takes an hour, and any booking in time pays more than a missed job.

use troupe_environment::{EnvError, Episode, Rng};
use troupe_proto::{Baseline, Observation, Reply};

use crate::{
    board::Board,
    plan::{self, Order},
    policy,
    world::{Job, Region, World},
};

pub(crate) const REWARDS: [&str; 6] = ["carbon", "completion", "deadline", "refused", "waiting", "format"];

/// For an efficiency of 1.
const CARBON: f64 = 0.8;
// These four are divided by the number of jobs, so that every stage has one scale.
const COMPLETED: f64 = 0.2;
const MISSED: f64 = -0.2;
const REFUSED: f64 = -0.1;
const DEFERRED: f64 = -0.005;
const MALFORMED: f64 = -0.1;

/// A job that is neither booked nor missed, with the kilograms of CO2 that its booking is measured against.
struct Ticket {
    job: Job,
    /// In its cleanest slot, if no other job took the room.
    best: f64,
    /// In its dirtiest slot.
    worst: f64,
    /// On average, if it started on arrival in any region.
    blind: f64,
}

impl Ticket {
    fn new(job: Job, regions: &[Region]) -> Self {
        let (mut best, mut worst) = (f64::INFINITY, 0.0_f64);
        for region in regions {
            for start in (job.arrival..=job.deadline).filter(|&start| region.fits(&job, start)) {
                let emissions = region.emissions(&job, start);
                (best, worst) = (best.min(emissions), worst.max(emissions));
            }
        }
        let blind =
            regions.iter().map(|region| region.emissions(&job, job.arrival)).sum::<f64>() / regions.len() as f64;
        Self { job, best, worst, blind }
    }
}

/// One episode at the scheduling desk.
pub(crate) struct Shift {
    world: World,
    /// In order of arrival, so the waiting jobs come first.
    open: Vec<Ticket>,
    now: usize,
    turns_left: u32,
    /// The kilograms between every job's dirtiest slot and its cleanest.
    avoidable: f64,
    avoided: f64,
    saved: f64,
    completed: usize,
}

impl Shift {
    pub fn new(world: World, max_turns: u32) -> Self {
        let open: Vec<_> = world.jobs.iter().map(|&job| Ticket::new(job, &world.regions)).collect();
        let avoidable = open.iter().map(|ticket| ticket.worst - ticket.best).sum::<f64>().max(f64::EPSILON);
        Self { world, open, now: 0, turns_left: max_turns, avoidable, avoided: 0.0, saved: 0.0, completed: 0 }
    }

    pub fn board(&self) -> Board {
        let waiting = self.open.iter().map(|ticket| ticket.job).take_while(|job| job.arrival <= self.now);
        Board::new(&self.world, self.now, waiting.collect())
    }

    /// Adds `notes` and the board to `observation`.
    pub fn ask(&self, observation: Observation, notes: &str) -> Observation {
        let board = self.board();
        observation.then("user", format!("{notes}{}", board.text())).with_form(board.form())
    }

    fn per_job(&self, reward: f64) -> f64 {
        reward / self.world.jobs.len() as f64
    }

    /// Books the job and gives its gain in efficiency, or says why it cannot.
    fn book(&mut self, ticket: &Ticket, region: usize, start: usize) -> Result<f64, &'static str> {
        let (job, region) = (&ticket.job, &mut self.world.regions[region]);
        if start > job.deadline {
            return Err("too late");
        }
        if !region.fits(job, start) {
            return Err("too few free GPUs");
        }
        region.book(job, start);
        let emissions = region.emissions(job, start);
        self.avoided += ticket.worst - emissions;
        self.saved += ticket.blind - emissions;
        self.completed += 1;
        Ok((ticket.worst - emissions) / self.avoidable)
    }

    /// Carries out an order for each waiting job, in the board's order.
    fn obey(&mut self, orders: Vec<Order>, mut observation: Observation, notes: &mut String) -> Observation {
        let mut orders = orders.into_iter();
        for ticket in std::mem::take(&mut self.open) {
            match orders.next() {
                Some(Order::Book { region, start }) => match self.book(&ticket, region, start) {
                    Ok(gain) => {
                        observation =
                            observation.reward("carbon", CARBON * gain).reward("completion", self.per_job(COMPLETED));
                        continue;
                    }
                    Err(cause) => {
                        notes.push_str(&format!("Refused {}: {cause}.\n", ticket.job.name));
                        observation = observation.reward("refused", self.per_job(REFUSED));
                    }
                },
                Some(Order::Defer) => observation = observation.reward("waiting", self.per_job(DEFERRED)),
                None => {}
            }
            self.open.push(ticket);
        }
        observation
    }

    /// Moves to the next hour in which a job waits, and gives the number of jobs that are now too late.
    fn tick(&mut self, notes: &mut String) -> usize {
        let now = self.now;
        let missed = self.open.extract_if(.., |ticket| ticket.job.deadline <= now);
        let missed: Vec<_> = missed.map(|ticket| ticket.job.name).collect();
        if !missed.is_empty() {
            notes.push_str(&format!("Missed {}.\n", missed.join(", ")));
        }
        self.now = self.open.first().map_or(0, |ticket| ticket.job.arrival).max(now + 1);
        missed.len()
    }

    /// Ends the episode. Jobs still open count as missed, even those yet to arrive, so ending early never pays.
    fn close(&mut self, observation: Observation) -> Observation {
        let missed = std::mem::take(&mut self.open).len();
        Observation { done: true, ..observation }
            .reward("deadline", self.per_job(MISSED) * missed as f64)
            .metric("carbon_saved_kg", self.saved)
            .metric("completion_rate", self.per_job(self.completed as f64))
            .metric("carbon_efficiency", self.avoided / self.avoidable)
    }
}

/// Every reward at zero, since one that is absent would be logged as missing.
fn unpaid() -> Observation {
    REWARDS.iter().fold(Observation::default(), |observation, name| observation.reward(name, 0.0))
}

#[tonic::async_trait]
impl Episode for Shift {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        let mut notes = String::new();
        let observation = match plan::read(&self.board(), &reply) {
            Ok(orders) => self.obey(orders, unpaid(), &mut notes),
            Err(problem) => {
                notes = problem + "\n";
                unpaid().reward("format", MALFORMED).malformed()
            }
        };
        let missed = self.tick(&mut notes);
        let observation = observation.reward("deadline", self.per_job(MISSED) * missed as f64);
        self.turns_left = self.turns_left.saturating_sub(1);
        Ok(if self.turns_left > 0 && !self.open.is_empty() {
            self.ask(observation, &notes)
        } else if notes.is_empty() {
            self.close(observation)
        } else {
            self.close(observation.then("user", notes.trim_end()))
        })
    }

    async fn finish(&mut self) -> Result<Observation, EnvError> {
        Ok(self.close(unpaid()))
    }

    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        let board = self.board();
        let orders = match policy {
            Baseline::Random => policy::random(&board, rng),
            Baseline::Heuristic => policy::heuristic(&board),
            Baseline::Unspecified => return None,
        };
        Some(plan::write(&board, &orders))
    }
}
