//! What a submitted plan earns.

use crate::{plan::Cost, problem::Brief};

pub(crate) const WASTE: &str = "waste";
pub(crate) const FORMAT: &str = "format";
pub(crate) const REWARDS: [&str; 7] = ["progress", "informed", "limits", "quality", "effort", WASTE, FORMAT];

pub(crate) const WASTE_PENALTY: f64 = -0.02;
pub(crate) const FORMAT_PENALTY: f64 = -0.1;

/// How good a plan is. Each figure is from 0 to 1.
pub(crate) struct Grade {
    /// How much of the way to the latency and memory limits it went, discounted steeply for losing too much accuracy.
    pub progress: f64,
    pub meets_limits: bool,
    /// The optimum's footprint over its own, or 0 if it misses a limit.
    pub optimality: f64,
}

impl Grade {
    pub fn new(Brief { layers, limits, .. }: &Brief, optimum: Cost, cost: Cost) -> Self {
        let base = Cost::untouched(layers);
        let share = |part: i64, whole: i64| if part >= whole { 1.0 } else { part as f64 / whole as f64 };
        let latency = share(base.latency - cost.latency, base.latency - limits.latency);
        let memory = share(base.memory - cost.memory, base.memory - limits.memory);
        let meets_limits = cost.within(*limits);
        Self {
            progress: (latency + memory) / 2.0 * share(limits.loss, cost.loss).powi(2),
            meets_limits,
            optimality: if meets_limits { optimum.footprint(base) as f64 / cost.footprint(base) as f64 } else { 0.0 },
        }
    }

    /// Each of [`REWARDS`], given the share of changed layers that were profiled first and the share of turns used.
    pub fn rewards(&self, informed: f64, turns_used: f64) -> [f64; REWARDS.len()] {
        let progress = 0.35 * self.progress;
        let informed = 0.15 * self.progress * informed;
        let limits = 0.25 * f64::from(self.meets_limits);
        let quality = 0.25 * self.optimality;
        // A share of the earnings rather than a fee, so that giving up at once never beats a poor attempt.
        let effort = -0.05 * turns_used * (progress + informed + limits + quality);
        [progress, informed, limits, quality, effort, 0.0, 0.0]
    }
}
