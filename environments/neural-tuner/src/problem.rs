//! The scenarios, and how a seed becomes a network with hidden sensitivities and limits that can be met.

use strum::VariantArray;
use troupe_environment::Rng;

use crate::plan::{self, Cost, FP16, INT4, INT8, Layer, Level, PARTS, Setting};

/// A family of networks: each layer's name, and its usual milliseconds and megabytes.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub name: &'static str,
    layers: &'static [(&'static str, i64, i64)],
}

#[rustfmt::skip]
pub(crate) const SHAPES: [Shape; 5] = [
    Shape { name: "keyword", layers: &[("stem", 28, 20), ("body", 32, 30), ("head", 22, 28)] },
    Shape { name: "mobile", layers: &[
        ("stem", 18, 8), ("expand", 36, 26), ("depthwise", 42, 12), ("project", 28, 34), ("head", 10, 40),
    ] },
    Shape { name: "residual", layers: &[
        ("stem", 20, 6), ("stage1", 48, 16), ("stage2", 52, 34), ("stage3", 64, 70), ("stage4", 38, 92),
        ("head", 8, 24),
    ] },
    Shape { name: "speech", layers: &[
        ("frontend", 26, 10), ("attention1", 62, 44), ("mlp1", 46, 80), ("attention2", 62, 44), ("mlp2", 46, 80),
        ("embedding", 6, 66), ("decoder", 74, 58), ("head", 22, 48),
    ] },
    Shape { name: "driving", layers: &[
        ("camera", 84, 52), ("lidar", 70, 38), ("radar", 16, 12), ("fusion", 58, 96), ("grid", 66, 110),
        ("tracker", 30, 42), ("lanes", 24, 28), ("objects", 40, 54), ("forecast", 34, 62), ("planner", 14, 20),
    ] },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Difficulty {
    /// A profile names a safe precision, and taking that advice meets the limits.
    Easy,
    /// A profile gives the sensitivity, and the limits are near the optimum.
    Medium,
    /// A profile is an estimate, and the limits are nearer still.
    Hard,
}

/// A shape at a difficulty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind {
    pub shape: &'static Shape,
    pub difficulty: Difficulty,
}

impl Kind {
    /// Easiest first.
    pub fn all() -> impl Iterator<Item = Self> {
        Difficulty::VARIANTS.iter().flat_map(|&difficulty| SHAPES.iter().map(move |shape| Self { shape, difficulty }))
    }

    pub fn name(self) -> String {
        format!("{}-{}", self.difficulty, self.shape.name)
    }
}

/// A range of sensitivities, and the precision that such a layer bears. That precision costs about the same accuracy
/// in every band, and the next one down costs five times as much.
#[derive(Debug)]
pub(crate) struct Band {
    pub name: &'static str,
    least: i64,
    pub most: i64,
    pub advice: Level,
}

const BANDS: [Band; 3] = [
    Band { name: "robust", least: 10, most: 20, advice: INT4 },
    Band { name: "average", least: 50, most: 100, advice: INT8 },
    Band { name: "fragile", least: 250, most: 500, advice: FP16 },
];

impl Band {
    /// The band of a sensitivity, or of an estimate of one.
    pub fn of(sensitivity: i64) -> &'static Self {
        BANDS.iter().find(|band| sensitivity < 2 * band.most).unwrap_or(&BANDS[2])
    }
}

/// How far off a hard task's profile can be, in percent.
pub(crate) const PROFILE_ERROR: i64 = 20;

/// What the task tells the agent.
#[derive(Clone, Debug)]
pub(crate) struct Brief {
    pub difficulty: Difficulty,
    pub layers: Vec<Layer>,
    pub limits: Cost,
}

/// What it does not.
#[derive(Debug)]
pub(crate) struct Hidden {
    pub sensitivities: Vec<i64>,
    /// Fixed for the task, so that profiling again cannot average the error away.
    pub estimates: Vec<i64>,
    pub optimum: Cost,
}

/// Draws one task.
pub(crate) fn draw(Kind { shape, difficulty }: Kind, rng: &mut Rng) -> (Brief, Hidden) {
    let mut vary = |usual: i64| (usual as f64 * rng.between(0.8, 1.2)).round() as i64;
    let layers: Vec<_> =
        shape.layers.iter().map(|&(name, ms, mb)| Layer { name, ms: vary(ms), mb: vary(mb) }).collect();

    // Bands are dealt like cards: every network has all three, and a layer's name says nothing about its own.
    let mut bands: Vec<_> = BANDS.iter().cycle().skip(rng.below(BANDS.len())).take(layers.len()).collect();
    rng.shuffle(&mut bands);
    let mut from = |least: i64, most: i64| least + rng.below((most - least + 1) as usize) as i64;
    let sensitivities: Vec<_> = bands.iter().map(|band| from(band.least, band.most)).collect();
    let estimate = |&truth: &i64| truth + truth * from(-PROFILE_ERROR, PROFILE_ERROR) / 100;
    let estimates = sensitivities.iter().map(estimate).collect();

    let advised: Vec<_> = bands.iter().map(|band| Setting { precision: band.advice, ..Setting::UNTOUCHED }).collect();
    let advised = Cost::of(&layers, &sensitivities, &advised);
    let loss = round_up(advised.loss * from(105, 125) / 100, 100);
    let optimum = plan::optimum(&layers, &sensitivities, loss);

    // Both limits are above the optimum's own figures, so it is also the best plan that meets all three.
    let mut limit = |advised: i64, best: i64| {
        let percent = match difficulty {
            Difficulty::Easy => advised.max(best) * from(102, 110),
            Difficulty::Medium => best * from(110, 118),
            Difficulty::Hard => best * from(102, 106),
        };
        round_up(percent / 100, PARTS)
    };
    let limits =
        Cost { latency: limit(advised.latency, optimum.latency), memory: limit(advised.memory, optimum.memory), loss };
    (Brief { difficulty, layers, limits }, Hidden { sensitivities, estimates, optimum })
}

/// Limits are round numbers, so that the task states them exactly.
fn round_up(value: i64, step: i64) -> i64 {
    (value + step - 1) / step * step
}
