//! Generates a task: a day of weather and spare GPUs in some regions, and the jobs that arrive during it.
//!
//! Every task has a schedule that starts all its jobs in time.

use std::ops::{Range, RangeInclusive};

use troupe_environment::Rng;

/// A day, and enough of the next for the last forecast.
const HOURS: usize = 32;
/// What one GPU uses in an hour.
const KWH: f64 = 0.7;
/// The share of jobs that must start in the hour they arrive.
const URGENT: f64 = 0.25;

const JOB_NAMES: [&str; 14] = [
    "backup", "render", "index", "train", "encode", "build", "audit", "crawl", "export", "scan", "merge", "report",
    "tune", "search",
];

/// An invented grid. The figures overlap so that the weather, and not the name, decides which is cleanest.
struct Grid {
    name: &'static str,
    /// Grams of CO2 per kWh on a still night.
    fossil: f64,
    /// The share of that which the noon sun displaces.
    solar: f64,
    /// Hours ahead of UTC.
    zone: usize,
}

const GRIDS: [Grid; 6] = [
    Grid { name: "Oregon", fossil: 520.0, solar: 0.3, zone: 16 },
    Grid { name: "Texas", fossil: 620.0, solar: 0.6, zone: 18 },
    Grid { name: "Ireland", fossil: 510.0, solar: 0.2, zone: 0 },
    Grid { name: "Spain", fossil: 600.0, solar: 0.7, zone: 1 },
    Grid { name: "India", fossil: 660.0, solar: 0.7, zone: 5 },
    Grid { name: "Japan", fossil: 580.0, solar: 0.5, zone: 9 },
];

/// A scenario: the ranges that its tasks are drawn from.
#[derive(Debug)]
pub(crate) struct Stage {
    pub name: &'static str,
    /// How many hours, from the present one, can be booked.
    pub bookable: usize,
    /// Whether the forecast ranks slots in words and leaves out GPUs, which must then never run short.
    pub in_words: bool,
    regions: usize,
    jobs: RangeInclusive<usize>,
    /// The hours at which jobs arrive.
    waves: &'static [usize],
    gpus: RangeInclusive<usize>,
    hours: RangeInclusive<usize>,
    /// How long a job that is not urgent can wait.
    slack: RangeInclusive<usize>,
    free: RangeInclusive<usize>,
}

/// Easiest first.
pub(crate) static STAGES: [Stage; 3] = [
    Stage {
        name: "easy",
        bookable: 2,
        in_words: true,
        regions: 3,
        jobs: 3..=3,
        waves: &[0, 2, 4],
        gpus: 1..=1,
        hours: 1..=1,
        slack: 1..=1,
        free: 1..=1,
    },
    Stage {
        name: "medium",
        bookable: 4,
        in_words: false,
        regions: 4,
        jobs: 5..=7,
        waves: &[0, 6],
        gpus: 1..=4,
        hours: 1..=2,
        slack: 2..=9,
        free: 2..=6,
    },
    Stage {
        name: "hard",
        bookable: 6,
        in_words: false,
        regions: 6,
        jobs: 10..=14,
        waves: &[0, 4, 8, 12],
        gpus: 2..=6,
        hours: 1..=3,
        slack: 1..=11,
        free: 2..=8,
    },
];

/// A region, hour by hour.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    pub name: &'static str,
    /// Grams of CO2 per kWh.
    pub carbon: Vec<usize>,
    /// GPUs that nothing has booked.
    pub free: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Job {
    pub name: &'static str,
    pub gpus: usize,
    pub hours: usize,
    pub arrival: usize,
    /// The last hour at which it may start.
    pub deadline: usize,
}

pub(crate) struct World {
    pub stage: &'static Stage,
    pub regions: Vec<Region>,
    /// In order of arrival.
    pub jobs: Vec<Job>,
}

impl Job {
    fn run(&self, start: usize) -> Range<usize> {
        start..start + self.hours
    }
}

impl Region {
    /// Whether `job` would have its GPUs in every hour from `start`.
    pub fn fits(&self, job: &Job, start: usize) -> bool {
        self.free.get(job.run(start)).is_some_and(|hours| hours.iter().all(|&free| free >= job.gpus))
    }

    /// The kilograms of CO2 that `job` would emit from `start`.
    pub fn emissions(&self, job: &Job, start: usize) -> f64 {
        let grams: usize = self.carbon.iter().skip(start).take(job.hours).sum();
        (grams * job.gpus) as f64 * KWH / 1000.0
    }

    /// Takes the GPUs for a job that [fits](Self::fits).
    pub fn book(&mut self, job: &Job, start: usize) {
        self.free[job.run(start)].iter_mut().for_each(|free| *free -= job.gpus);
    }
}

fn draw(range: &RangeInclusive<usize>, rng: &mut Rng) -> usize {
    range.start() + rng.below(range.end() - range.start() + 1)
}

impl Grid {
    /// Uses no trigonometry, whose last digit may differ between machines.
    fn day(&self, stage: &Stage, utc: usize, rng: &mut Rng) -> Region {
        let breeze = rng.between(0.15, 0.65);
        let mut gust = rng.between(-0.3, 0.3);
        let carbon = (0..HOURS).map(|hour| {
            let from_noon = ((utc + self.zone + hour) % 24) as f64 - 12.0;
            let sun = (1.0 - from_noon * from_noon / 36.0).max(0.0);
            gust = 0.6 * gust + rng.between(-0.3, 0.3);
            let wind = (breeze + gust).clamp(0.0, 0.9);
            (self.fossil * (1.0 - self.solar * sun) * (1.0 - wind)) as usize
        });
        let carbon = carbon.collect();
        // Other tenants come and go every four hours.
        let free = (0..HOURS / 4).flat_map(|_| [draw(&stage.free, rng); 4]).collect();
        Region { name: self.name, carbon, free }
    }
}

impl World {
    pub fn generate(stage: &'static Stage, rng: &mut Rng) -> Self {
        let (mut grids, mut names) = (GRIDS.each_ref(), JOB_NAMES);
        rng.shuffle(&mut grids);
        rng.shuffle(&mut names);
        let utc = rng.below(24);
        let regions = grids.iter().take(stage.regions).map(|grid| grid.day(stage, utc, rng)).collect();
        let count = draw(&stage.jobs, rng);
        let job = |(index, name)| {
            let arrival = stage.waves[index * stage.waves.len() / count];
            let slack = if rng.chance(URGENT) { 0 } else { draw(&stage.slack, rng) };
            Job {
                name,
                gpus: draw(&stage.gpus, rng),
                hours: draw(&stage.hours, rng),
                arrival,
                deadline: arrival + slack,
            }
        };
        let jobs = names.into_iter().take(count).enumerate().map(job).collect();
        let mut world = Self { stage, regions, jobs };
        world.make_feasible(rng);
        world
    }

    /// Places every job at random, and adds the GPUs that this schedule lacks.
    fn make_feasible(&mut self, rng: &mut Rng) {
        let mut load = vec![[0; HOURS]; self.regions.len()];
        for job in &self.jobs {
            let region = rng.below(self.regions.len());
            for hour in job.run(draw(&(job.arrival..=job.deadline), rng)) {
                load[region][hour] += job.gpus;
                let free = &mut self.regions[region].free[hour];
                *free = load[region][hour].max(*free);
            }
        }
    }
}
