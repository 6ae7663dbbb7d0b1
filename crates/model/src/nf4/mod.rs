//! NF4 with double quantization, as bitsandbytes defines it.
//!
//! The weights, row-major, are cut into blocks. Each is stored as the nearest of 16 levels, times its block's largest
//! magnitude. Those scales are in turn stored in 8 bits each, around their mean.

mod stored;

pub(crate) use stored::Stored;

use crate::TensorData;

/// Quantiles of the normal distribution, scaled to ±1, with an exact zero.
pub const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];
/// Weights that share a scale.
pub const BLOCK: usize = 64;
/// Scales that share a scale of their own.
const SCALE_BLOCK: usize = 256;

/// A quantized matrix.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// How many weights there are.
    pub count: usize,
    /// Indices into [`LEVELS`], two to a byte, the first in the high half.
    pub codes: Vec<u8>,
    /// Weights that share a scale. It is even.
    pub block: usize,
    /// One for each block.
    pub scales: Scales,
}

/// The scale of each block of weights.
#[derive(Clone, Debug)]
pub enum Scales {
    /// As they are.
    Plain(Vec<f32>),
    /// Scale `i` is `levels[codes[i]] · scales[i / block] + offset`.
    #[allow(missing_docs)]
    Quantized { codes: Vec<u8>, levels: Box<[f32; 256]>, scales: Vec<f32>, block: usize, offset: f32 },
}

impl Scales {
    /// The numbers that they stand for.
    pub fn to_f32(&self) -> Vec<f32> {
        match self {
            Self::Plain(scales) => scales.clone(),
            Self::Quantized { codes, levels, scales, block, offset } => (codes.chunks(*block).zip(scales))
                .flat_map(|(codes, scale)| codes.iter().map(move |&code| levels[usize::from(code)] * scale + offset))
                .collect(),
        }
    }

    fn quantize(plain: &[f32]) -> Self {
        let offset = (plain.iter().copied().map(f64::from).sum::<f64>() / plain.len() as f64) as f32;
        let centred: Vec<f32> = plain.iter().map(|scale| scale - offset).collect();
        let levels = scale_levels();
        let (codes, scales) = nearest(&centred, SCALE_BLOCK, &levels[..]);
        Self::Quantized { codes, levels, scales, block: SCALE_BLOCK, offset }
    }
}

impl Matrix {
    /// Quantizes `weights`. `None` if one is not finite.
    pub fn quantize(weights: &TensorData) -> Option<Self> {
        let values = weights.to_f32();
        if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            return None;
        }
        let (levels, scales) = nearest(&values, BLOCK, &LEVELS);
        let codes = levels.chunks(2).map(|pair| pair[0] << 4 | pair.get(1).unwrap_or(&0)).collect();
        let scales = Scales::quantize(&scales);
        Some(Self { count: values.len(), codes, block: BLOCK, scales })
    }

    /// The numbers that it stands for.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = Vec::with_capacity(self.count + 1);
        for (codes, scale) in self.codes.chunks(self.block / 2).zip(self.scales.to_f32()) {
            let levels = LEVELS.map(|level| level * scale);
            values.extend(codes.iter().flat_map(|code| [code >> 4, code & 15].map(|code| levels[usize::from(code)])));
        }
        values.truncate(self.count);
        values
    }
}

/// Each value's nearest of the sorted `levels`, once its block is scaled to ±1, and each block's scale.
#[inline(always)]
fn nearest(values: &[f32], block: usize, levels: &[f32]) -> (Vec<u8>, Vec<f32>) {
    let bounds: Vec<f32> = levels.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0).collect();
    let (mut codes, mut scales, mut scaled) = (vec![0; values.len()], Vec::new(), vec![0.0; block]);
    for (values, codes) in values.chunks(block).zip(codes.chunks_mut(block)) {
        let scale = f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
        let inverse = scale.max(f32::MIN_POSITIVE).recip();
        scaled.iter_mut().zip(values).for_each(|(scaled, value)| *scaled = value * inverse);
        // Counting the bounds below a value vectorizes, which a search does not.
        for bound in &bounds {
            codes.iter_mut().zip(&scaled).for_each(|(code, value)| *code += u8::from(value > bound));
        }
        scales.push(scale);
    }
    (codes, scales)
}

/// The levels of a scale: 0, 1, and in each of seven decades twice as many evenly spaced ones as in the one below.
fn scale_levels() -> Box<[f32; 256]> {
    let magnitudes = (0..7).flat_map(|decade| {
        let steps = 1 << decade;
        (0..steps).map(move |step| (0.1 + 0.9 * (f64::from(step) + 0.5) / f64::from(steps)) * 10f64.powi(decade - 6))
    });
    let mut levels = Box::new([0.0; 256]);
    let values = magnitudes.flat_map(|magnitude| [magnitude, -magnitude]).chain([1.0]);
    levels.iter_mut().zip(values).for_each(|(level, value)| *level = value as f32);
    levels.sort_by(f32::total_cmp);
    levels
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Precision;

    proptest! {
        #[test]
        fn any_count_of_weights_comes_back_within_the_widest_gap(weights in prop::collection::vec(-1f32..1.0, 1..400)) {
            let restored = Matrix::quantize(&Precision::F32.narrow(&weights)).unwrap().to_f32();
            prop_assert_eq!(restored.len(), weights.len());
            // Half the gap between the two lowest levels, and a little for the rounded scale.
            prop_assert!(weights.iter().zip(restored).all(|(weight, restored)| (weight - restored).abs() < 0.165));
        }
    }

    #[test]
    fn zeros_stay_zeros_and_infinity_is_refused() {
        let quantize = |weights: &[f32]| Matrix::quantize(&Precision::F32.narrow(weights));
        assert_eq!(quantize(&[0.0; 70]).unwrap().to_f32(), [0.0; 70]);
        assert!(quantize(&[1.0, f32::INFINITY]).is_none());
    }
}
