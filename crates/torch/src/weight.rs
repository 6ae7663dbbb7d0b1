//! Frozen weights on the device.

use std::iter::repeat_n;

use tch::{Device, Kind, Tensor};
use troupe_model::{Precision, TensorData, Weight, nf4};

/// libtorch's name for `precision`.
pub(crate) fn kind(precision: Precision) -> Kind {
    match precision {
        Precision::F32 => Kind::Float,
        Precision::F16 => Kind::Half,
        Precision::Bf16 => Kind::BFloat16,
    }
}

/// `data` on `device`, as it is stored.
pub(crate) fn upload(data: &TensorData, shape: &[usize], device: Device) -> Tensor {
    let shape: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
    Tensor::from_data_size(&data.bytes, &shape, kind(data.precision)).to(device)
}

/// A matrix, or several one above the other.
#[derive(Debug)]
pub(crate) enum Frozen {
    Dense(Tensor),
    /// Both have a row for each of the matrix's: two codes to a byte, and a float32 scale for each [`nf4::BLOCK`].
    Nf4 {
        codes: Tensor,
        scales: Tensor,
        computed: Kind,
    },
}

impl Frozen {
    /// Products with it will be in `computed`.
    pub fn new(weight: Weight, shape @ [rows, columns]: [usize; 2], computed: Kind, device: Device) -> Self {
        let dense = |data: &TensorData| Self::Dense(upload(data, &shape, device).to_kind(computed));
        match weight {
            Weight::Dense(data) => dense(&data),
            Weight::Nf4(matrix) if matrix.block.is_multiple_of(nf4::BLOCK) && columns.is_multiple_of(nf4::BLOCK) => {
                let by_row = |values: Tensor| values.view([rows as i64, -1]).to(device);
                let repeated =
                    matrix.scales.to_f32().into_iter().flat_map(|scale| repeat_n(scale, matrix.block / nf4::BLOCK));
                let scales: Vec<_> = repeated.take(matrix.count / nf4::BLOCK).collect();
                let (codes, scales) = (Tensor::from_slice(&matrix.codes), Tensor::from_slice(&scales));
                Self::Nf4 { codes: by_row(codes), scales: by_row(scales), computed }
            }
            // The kernels need rows of whole blocks, which every published model has.
            Weight::Nf4(matrix) => dense(&Precision::F32.narrow(&matrix.to_f32())),
        }
    }

    /// `parts`, one above the other. They stay in NF4 only if all of them are.
    pub fn stack(parts: &[Self]) -> Self {
        let in_nf4 = |part: &Self| match part.share() {
            Self::Nf4 { codes, scales, .. } => Some((codes, scales)),
            Self::Dense(_) => None,
        };
        match (parts, parts.iter().map(in_nf4).collect::<Option<(Vec<_>, Vec<_>)>>()) {
            ([only], _) => only.share(),
            (&[Self::Nf4 { computed, .. }, ..], Some((codes, scales))) => {
                Self::Nf4 { codes: Tensor::cat(&codes, 0), scales: Tensor::cat(&scales, 0), computed }
            }
            _ => Self::Dense(Tensor::cat(&parts.iter().map(Self::dense).collect::<Vec<_>>(), 0)),
        }
    }

    /// The matrix to multiply with. For NF4 it is made anew, so keep it no longer than it is needed.
    pub fn dense(&self) -> Tensor {
        let (codes, scales, computed) = match self {
            Self::Dense(matrix) => return matrix.shallow_clone(),
            Self::Nf4 { codes, scales, computed } => (codes, scales, *computed),
        };
        // For each byte, the two float32 levels that it stands for, as one 64-bit element.
        let pairs: Vec<f32> = (0..256).flat_map(|byte| [nf4::LEVELS[byte >> 4], nf4::LEVELS[byte & 15]]).collect();
        let pairs = crate::send(&pairs, codes.device()).view_dtype(Kind::Int64);
        let levels = pairs.index_select(0, &codes.flatten(0, -1).to_kind(Kind::Int)).view_dtype(Kind::Float);
        let mut values = levels.view([-1, nf4::BLOCK as i64]);
        values *= scales.view([-1, 1]);
        values.view([codes.size()[0], -1]).to_kind(computed)
    }

    /// `count` of its rows from `first` on, in the same memory.
    pub fn rows(&self, first: usize, count: usize) -> Self {
        self.map(|values| values.narrow(0, first as i64, count as i64))
    }

    /// Another handle on the same memory.
    pub fn share(&self) -> Self {
        self.map(Tensor::shallow_clone)
    }

    /// The same values, for products in float32.
    pub fn widened(&self) -> Self {
        match self.share() {
            Self::Dense(matrix) => Self::Dense(matrix.to_kind(Kind::Float)),
            Self::Nf4 { codes, scales, .. } => Self::Nf4 { codes, scales, computed: Kind::Float },
        }
    }

    fn map(&self, each: impl Fn(&Tensor) -> Tensor) -> Self {
        match self {
            Self::Dense(matrix) => Self::Dense(each(matrix)),
            &Self::Nf4 { ref codes, ref scales, computed } => {
                Self::Nf4 { codes: each(codes), scales: each(scales), computed }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nf4_keeps_its_values_in_blocks_of_any_size_and_stays_packed_in_whole_ones() {
        for (block, packed) in [(32, false), (64, true), (256, true)] {
            let (count, scales) = (3 * 128, (1..=384usize.div_ceil(block)).map(|scale| scale as f32).collect());
            let matrix = nf4::Matrix { count, codes: (0..192).collect(), block, scales: nf4::Scales::Plain(scales) };
            let frozen = Frozen::new(Weight::Nf4(Box::new(matrix.clone())), [3, 128], Kind::Float, Device::Cpu);
            assert_eq!(
                (matches!(frozen, Frozen::Nf4 { .. }), crate::to_vec(&frozen.dense())),
                (packed, matrix.to_f32())
            );
        }
    }
}
