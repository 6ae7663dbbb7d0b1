//! A reward over the steps, in bounded room however long the run is.

/// About one for each pixel.
const MAX_BINS: u64 = 1000;
/// Further out, an axis's arithmetic would overflow.
const LIMIT: f64 = 1e30;

/// The rewards of some neighbouring steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Bin {
    count: f64,
    steps: f64,
    sum: f64,
    pub low: f64,
    pub high: f64,
}

impl Bin {
    /// The mean step and the mean reward.
    pub fn centre(self) -> (f64, f64) {
        (self.steps / self.count, self.sum / self.count)
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            steps: self.steps + other.steps,
            sum: self.sum + other.sum,
            low: self.low.min(other.low),
            high: self.high.max(other.high),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Series {
    /// A bin spans 2 to this power of steps.
    shift: u32,
    /// `None` where no step had a reward.
    pub bins: Vec<Option<Bin>>,
    pub last_step: u64,
}

impl Series {
    pub fn push(&mut self, step: u64, reward: Option<f64>) {
        while step >> self.shift >= MAX_BINS {
            self.bins = self.bins.chunks(2).map(|pair| pair.iter().flatten().copied().reduce(Bin::merge)).collect();
            self.shift += 1;
        }
        self.last_step = self.last_step.max(step);
        let Some(reward) = reward.map(|reward| reward.clamp(-LIMIT, LIMIT)) else { return };
        let index = (step >> self.shift) as usize;
        self.bins.resize(self.bins.len().max(index + 1), None);
        let new = Bin { count: 1.0, steps: step as f64, sum: reward, low: reward, high: reward };
        self.bins[index] = Some(self.bins[index].map_or(new, |bin| bin.merge(new)));
    }

    pub fn steps_a_bin(&self) -> u64 {
        1 << self.shift
    }

    /// The stretches between gaps.
    pub fn stretches(&self) -> impl Iterator<Item = Vec<Bin>> {
        self.bins
            .split(Option::is_none)
            .filter(|bins| !bins.is_empty())
            .map(|bins| bins.iter().flatten().copied().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_its_extremes_its_mean_and_its_gaps_in_bounded_room() {
        let mut series = Series::default();
        for step in 1..=100_000 {
            let reward = if step == 777 { -50.0 } else { 1.0 };
            series.push(step, (!(40_001..=50_000).contains(&step)).then_some(reward));
        }
        assert!(series.bins.len() as u64 <= MAX_BINS);
        assert_eq!(series.stretches().count(), 2);
        let all = series.stretches().flatten().reduce(Bin::merge).unwrap();
        assert_eq!((all.low, all.high, all.count, all.sum), (-50.0, 1.0, 90_000.0, 89_949.0));
    }
}
