//! An expression in variables, known by its values at a few fixed points.

use crate::number::Number;

const POINTS: usize = 7;

/// A value for each point, or just one for a constant.
#[derive(Clone, Debug)]
pub struct Samples(Vec<Number>);

impl From<Number> for Samples {
    fn from(number: Number) -> Self {
        Self(vec![number])
    }
}

impl Samples {
    /// The same on every machine. Fractions of both signs tell `|x|` from `x`, and whole numbers give `n!` a value.
    pub fn variable(name: &str) -> Self {
        let mix = |state: u64, byte: u8| (state ^ u64::from(byte)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        let at = |point: usize| {
            let hash = name.bytes().chain([0; 2]).fold(point as u64 + 1, mix);
            let fraction = Number::from(300 + (hash % 3001) as i32).div(&1009.into());
            match point {
                0 => fraction,
                1 => fraction.neg(),
                // Letters that are near in the alphabet differ in sign at one of these.
                2..5 if name.bytes().fold(0, u8::wrapping_add) >> (point - 2) & 1 == 1 => fraction.neg(),
                2..5 => fraction,
                _ => Number::from(5 + (hash % 59) as i32),
            }
        };
        Self((0..POINTS).map(at).collect())
    }

    pub fn constant(&self) -> Option<&Number> {
        self.0.first().filter(|_| self.0.len() == 1)
    }

    pub fn map(&self, function: impl Fn(&Number) -> Number) -> Self {
        Self(self.0.iter().map(function).collect())
    }

    pub fn with(&self, other: &Self, function: impl Fn(&Number, &Number) -> Number) -> Self {
        Self(self.pairs(other).map(|(a, b)| function(a, b)).collect())
    }

    fn pairs<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a Number, &'a Number)> {
        self.0.iter().cycle().zip(other.0.iter().cycle()).take(self.0.len().max(other.0.len()))
    }

    /// Equal wherever both have a value, which must be at two points unless both are constants.
    pub fn equals(&self, other: &Self) -> bool {
        let known = || self.pairs(other).filter(|(a, b)| a.is_known() && b.is_known());
        known().all(|(a, b)| a.equals(b)) && known().count() >= self.pairs(other).count().min(2)
    }

    /// Scaled so that all its positive multiples give the same.
    pub fn normalized(&self) -> Self {
        let size = self.0.iter().find(|it| it.float().norm() > 0.0).map_or(Number::Unknown, Number::abs);
        self.map(|number| number.div(&size))
    }
}
