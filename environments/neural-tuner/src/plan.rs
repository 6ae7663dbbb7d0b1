//! What compressing a layer saves and costs. All sums are of whole numbers, so ties and limits are exact.

use std::{iter::Sum, ops::Add};

/// The parts into which a [`Cost`] divides a millisecond or a megabyte.
pub(crate) const PARTS: i64 = 1000 * 1000;

/// A precision or a level of pruning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Level {
    pub name: &'static str,
    /// Thousandths of the latency that remain.
    pub latency: i64,
    /// Thousandths of the memory that remain.
    pub memory: i64,
    /// The accuracy lost, as a multiple of the layer's sensitivity.
    pub harm: i64,
}

pub(crate) const FP32: Level = Level { name: "fp32", latency: 1000, memory: 1000, harm: 0 };
pub(crate) const FP16: Level = Level { name: "fp16", latency: 600, memory: 500, harm: 1 };
pub(crate) const INT8: Level = Level { name: "int8", latency: 380, memory: 250, harm: 5 };
pub(crate) const INT4: Level = Level { name: "int4", latency: 250, memory: 125, harm: 25 };
pub(crate) const PRECISIONS: [Level; 4] = [FP32, FP16, INT8, INT4];
pub(crate) const PRUNINGS: [Level; 4] = [
    Level { name: "none", latency: 1000, memory: 1000, harm: 0 },
    Level { name: "low", latency: 850, memory: 800, harm: 3 },
    Level { name: "medium", latency: 700, memory: 600, harm: 12 },
    Level { name: "high", latency: 550, memory: 400, harm: 35 },
];

/// How one layer is compressed. A plan has one for each layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Setting {
    pub precision: Level,
    pub pruning: Level,
}

impl Setting {
    pub const UNTOUCHED: Self = Self { precision: FP32, pruning: PRUNINGS[0] };

    pub fn all() -> impl Iterator<Item = Self> {
        PRECISIONS.into_iter().flat_map(|precision| PRUNINGS.map(|pruning| Self { precision, pruning }))
    }

    pub fn harm(self) -> i64 {
        self.precision.harm + self.pruning.harm
    }
}

/// What the task shows of a layer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    pub name: &'static str,
    pub ms: i64,
    pub mb: i64,
}

impl Layer {
    pub fn cost(&self, setting: Setting, sensitivity: i64) -> Cost {
        Cost {
            latency: self.ms * setting.precision.latency * setting.pruning.latency,
            memory: self.mb * setting.precision.memory * setting.pruning.memory,
            loss: sensitivity * setting.harm(),
        }
    }
}

/// The three figures of a layer or a network, or the limits on them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cost {
    /// In [`PARTS`] of a millisecond.
    pub latency: i64,
    /// In [`PARTS`] of a megabyte.
    pub memory: i64,
    /// In thousandths of a point of accuracy, as sensitivities are.
    pub loss: i64,
}

impl Cost {
    pub fn of(layers: &[Layer], sensitivities: &[i64], plan: &[Setting]) -> Self {
        let layers = layers.iter().zip(sensitivities).zip(plan);
        layers.map(|((layer, &sensitivity), &setting)| layer.cost(setting, sensitivity)).sum()
    }

    pub fn untouched(layers: &[Layer]) -> Self {
        layers.iter().map(|layer| layer.cost(Setting::UNTOUCHED, 0)).sum()
    }

    pub fn within(self, limits: Self) -> bool {
        self.latency <= limits.latency && self.memory <= limits.memory && self.loss <= limits.loss
    }

    /// What is to be made small: the shares of `base`'s latency and memory that remain, over a common denominator.
    pub fn footprint(self, base: Self) -> i64 {
        self.latency * (base.memory / PARTS) + self.memory * (base.latency / PARTS)
    }

    pub fn ms(self) -> f64 {
        self.latency as f64 / PARTS as f64
    }

    pub fn mb(self) -> f64 {
        self.memory as f64 / PARTS as f64
    }

    pub fn points(self) -> f64 {
        self.loss as f64 / 1000.0
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { latency: self.latency + other.latency, memory: self.memory + other.memory, loss: self.loss + other.loss }
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Add::add)
    }
}

/// The cost of the plan with the least footprint that loses at most `max_loss`.
///
/// This is a multiple-choice knapsack. Layer by layer, it keeps only the partial plans that no other beats on both
/// loss and footprint, of which there is at most one for each loss.
pub(crate) fn optimum(layers: &[Layer], sensitivities: &[i64], max_loss: i64) -> Cost {
    let base = Cost::untouched(layers);
    let unbeaten = |mut costs: Vec<Cost>| {
        costs.retain(|cost| cost.loss <= max_loss);
        costs.sort_by_key(|cost| (cost.loss, cost.footprint(base)));
        costs.dedup_by(|next, kept| next.footprint(base) >= kept.footprint(base));
        costs
    };
    let mut front = vec![Cost::default()];
    for (layer, &sensitivity) in layers.iter().zip(sensitivities) {
        let choices = unbeaten(Setting::all().map(|setting| layer.cost(setting, sensitivity)).collect());
        front = unbeaten(choices.iter().flat_map(|&choice| front.iter().map(move |&cost| cost + choice)).collect());
    }
    front.pop().unwrap_or(base)
}
