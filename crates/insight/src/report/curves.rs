//! Every number of a log as a curve, in memory that does not grow with the run.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

/// At this many points, neighbours are merged.
const MAX_POINTS: usize = 1024;
/// An environment may invent names for ever.
const MAX_CURVES: usize = 512;

/// The values that a curve has had within one point.
#[derive(Clone, Copy, Default)]
struct Tally {
    sum: f64,
    largest: Option<f64>,
    count: u32,
}

impl Tally {
    fn merge(self, other: Self) -> Self {
        let largest = self.largest.into_iter().chain(other.largest).reduce(f64::max);
        Self { sum: self.sum + other.sum, largest, count: self.count + other.count }
    }
}

/// Nested fields are named as `rewards.correct`.
#[derive(Default)]
pub(super) struct Curves {
    tallies: BTreeMap<String, Vec<Tally>>,
    records: usize,
    /// A point stands for two to the power of this many records.
    halvings: u32,
    /// Whether a curve was left out.
    pub overflowed: bool,
}

impl Curves {
    pub fn push(&mut self, record: &Map<String, Value>) {
        if self.records >> self.halvings == MAX_POINTS {
            self.halvings += 1;
            for tallies in self.tallies.values_mut() {
                *tallies =
                    tallies.chunks(2).map(|two| two.iter().copied().fold(Tally::default(), Tally::merge)).collect();
            }
        }
        // The run's own figures first, so that the environment's cannot crowd them out.
        record.iter().for_each(|(name, value)| self.add(name, value));
        for (name, table) in record.iter().filter_map(|(name, value)| Some((name, value.as_object()?))) {
            table.iter().for_each(|(part, value)| self.add(&format!("{name}.{part}"), value));
        }
        self.records += 1;
    }

    fn add(&mut self, name: &str, value: &Value) {
        let Some(value) = value.as_f64() else { return };
        if !self.tallies.contains_key(name) && self.tallies.len() < MAX_CURVES {
            self.tallies.insert(name.into(), Vec::new());
        }
        let Some(tallies) = self.tallies.get_mut(name) else {
            self.overflowed = true;
            return;
        };
        let point = self.records >> self.halvings;
        tallies.resize(point + 1, Tally::default());
        tallies[point] = tallies[point].merge(Tally { sum: value, largest: Some(value), count: 1 });
    }

    pub fn to_json(&self) -> Value {
        let span = 1 << self.halvings;
        let curve = |name: &str, tallies: &[Tally]| -> Value {
            let value = |point: usize| {
                let Tally { sum, largest, count } = tallies.get(point).copied().unwrap_or_default();
                if matches!(name, "step" | "wall_seconds") || name.ends_with("_max") && !name.contains('.') {
                    largest
                } else if name.starts_with("stop_reasons.") {
                    // A count that is absent is zero, where any other figure is unknown.
                    Some(rounded(sum / (self.records - point * span).min(span) as f64))
                } else {
                    (count > 0).then(|| rounded(sum / f64::from(count)))
                }
            };
            (0..self.records.div_ceil(span)).map(value).collect()
        };
        let curves: Map<_, _> =
            self.tallies.iter().map(|(name, tallies)| (name.clone(), curve(name, tallies))).collect();
        json!({"span": span, "curves": curves})
    }
}

/// To six significant digits, which is a third of the text.
pub(super) fn rounded(value: f64) -> f64 {
    format!("{value:.5e}").parse().unwrap_or(value)
}
