//! Dynamic loss scaling, which keeps float16 gradients between underflow and overflow.
//!
//! Episodes cost far more than a backward pass, so a step's pass that overflows is run again at half the scale, not skipped.

use serde::{Deserialize, Serialize};

const FIRST: f64 = 65_536.0;
const LARGEST: f64 = 16_777_216.0;
/// Passes without overflow before the scale doubles.
const GROW_AFTER: u32 = 200;

/// What the loss is multiplied by before it is differentiated. It is a power of two, so dividing it out is exact.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    /// The factor.
    pub factor: f64,
    clean_passes: u32,
}

impl Default for LossScale {
    fn default() -> Self {
        Self { factor: FIRST, clean_passes: 0 }
    }
}

impl LossScale {
    /// The scale after a pass that did not overflow.
    #[must_use]
    pub fn after_success(self) -> Self {
        match self.clean_passes + 1 {
            GROW_AFTER => Self { factor: LARGEST.min(2.0 * self.factor), clean_passes: 0 },
            clean_passes => Self { clean_passes, ..self },
        }
    }

    /// The scale to try after an overflow, if there is a lower one.
    pub fn lowered(self) -> Option<Self> {
        (self.factor > 1.0).then_some(Self { factor: self.factor / 2.0, clean_passes: 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_halves_down_to_one_and_doubles_after_a_clean_stretch() {
        let lowest = std::iter::successors(Some(LossScale::default()), |scale| scale.lowered()).last().unwrap();
        let after = |passes| (0..passes).fold(lowest, |scale, _| scale.after_success()).factor;
        assert_eq!([0, GROW_AFTER - 1, GROW_AFTER, 100 * GROW_AFTER].map(after), [1.0, 1.0, 2.0, LARGEST]);
    }
}
