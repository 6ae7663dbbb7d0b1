//! The base model as actors hold it: int8 weights in blocks, laid out so that kernels use the mapped file as it is.
//!
//! It is a safetensors file. A matrix is cut into panels of [`PANEL`] rows, and a panel into blocks of [`BLOCK`]
//! columns, padded with zeros. Each row of a block is [`spread`], divided by [`BLOCK`], and rounded under its own bf16
//! scale. The other weights keep the checkpoint's precision. Metadata holds the version and the architecture.

use std::{
    array::from_fn,
    collections::HashMap,
    io::{self, Write},
    path::Path,
};

use bytes::Bytes;
use half::bf16;
use memmap2::Mmap;
use safetensors::Dtype;
use serde_json::json;

use crate::{
    Architecture, Checkpoint, HostTable, LAYER_INPUTS, ModelError, Precision, TensorData, TensorFile, Weight,
    WeightSource,
    tensor::{ByteRange, Entry, write_header},
};

/// The version of the format. A [`crate::Store`] makes its files again when this changes.
pub(crate) const VERSION: &str = "4";
/// Columns that share a scale.
pub const BLOCK: usize = 32;
/// Rows that are stored together.
pub const PANEL: usize = 32;
/// Consecutive columns of one row that are adjacent in memory: what one lane of a dot-product instruction takes.
pub const QUAD: usize = 4;

/// Columns whose products a kernel may add in 16 bits: see [`group_of`].
pub const GROUP: usize = 8;
/// The most that a group's integers have as their Euclidean length. It binds about one block in three.
pub const GROUP_LENGTH: f32 = 200.0;
/// The scales that are tried for a block. The best has about a sixth less squared error than the first.
const SCALES: usize = 8;
/// Adding 1.5 × 2²³ rounds a number, and leaves it in the low bits. Unlike a cast, that vectorizes everywhere.
pub const ROUND: f32 = 12_582_912.0;

/// The weights of one block of one panel, each plus 128, since x86 multiplies an unsigned byte by a signed one.
pub type BlockValues = [[[u8; QUAD]; PANEL]; BLOCK / QUAD];
/// The scales of one block of one panel.
pub type BlockScales = [bf16; PANEL];

/// A quantized matrix. Both slices run by panel, then by block. The integers lie within ±127.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    /// Blocks in each panel.
    pub blocks: usize,
    /// The integers.
    pub values: &'a [BlockValues],
    /// What they are multiplied by.
    pub scales: &'a [BlockScales],
}

impl Matrix<'_> {
    /// The number of panels.
    pub fn panels(&self) -> usize {
        self.values.len() / self.blocks
    }

    /// The number that an integer stands for. It multiplies activations that have been [`spread`].
    pub fn get(&self, row: usize, column: usize) -> f32 {
        let block = row / PANEL * self.blocks + column / BLOCK;
        let value = self.values[block][column % BLOCK / QUAD][row % PANEL][column % QUAD];
        (f32::from(value) - 128.0) * self.scales[block][row % PANEL].to_f32()
    }
}

/// The group of a block's `column`. In each half, one has the first pair of every quad, and one the second.
#[inline(always)]
pub fn group_of(column: usize) -> usize {
    column / (2 * GROUP) * 2 + column / 2 % 2
}

/// The Walsh-Hadamard transform of a block. Applied to both sides, it multiplies a dot product by [`BLOCK`] and
/// changes nothing else. But an outlier, which would take the block's whole range, is now shared by every element.
/// On SmolLM2 that leaves a third of the KL divergence that plain blocks cost.
#[inline(always)]
pub fn spread(block: [f32; BLOCK]) -> [f32; BLOCK] {
    #[inline(always)]
    fn stage(x: [f32; BLOCK]) -> [f32; BLOCK] {
        let mut out = [0.0; BLOCK];
        for i in 0..BLOCK / 2 {
            (out[2 * i], out[2 * i + 1]) = (x[i] + x[i + BLOCK / 2], x[i] - x[i + BLOCK / 2]);
        }
        out
    }
    stage(stage(stage(stage(stage(block)))))
}

/// Quantizes row-major `weights`. `None` if one is not finite.
pub fn quantize(weights: &[f32], columns: usize) -> Option<(Vec<BlockValues>, Vec<BlockScales>)> {
    let blocks = columns.div_ceil(BLOCK);
    let count = (weights.len() / columns).div_ceil(PANEL) * blocks;
    let (mut values, mut scales): (Vec<BlockValues>, Vec<BlockScales>) =
        (vec![[[[128; QUAD]; PANEL]; BLOCK / QUAD]; count], bytemuck::zeroed_vec(count));
    for (row, weights) in weights.chunks(columns).enumerate() {
        for (block, weights) in (row / PANEL * blocks..).zip(weights.chunks(BLOCK)) {
            let mut padded = [0.0; BLOCK];
            padded.iter_mut().zip(weights).for_each(|(padded, weight)| *padded = weight / BLOCK as f32);
            let weights = spread(padded);
            let scale = best_scale(&weights)?;
            scales[block][row % PANEL] = scale;
            let inverse = scale.to_f32().recip();
            for (quad, weights) in values[block].iter_mut().zip(weights.chunks(QUAD)) {
                for (value, weight) in quad[row % PANEL].iter_mut().zip(weights) {
                    *value = round_to_i8(weight * inverse) as u8 ^ 128;
                }
            }
        }
    }
    Some((values, scales))
}

/// Of the smallest scales that keep a block within its two bounds, the one that rounds it best.
fn best_scale(weights: &[f32; BLOCK]) -> Option<bf16> {
    let largest = f32::from_bits(weights.iter().map(|weight| weight.abs().to_bits()).max()?);
    let plain = largest.is_finite().then(|| (largest / 127.0).max(f32::MIN_POSITIVE))?;
    // In plain steps, no square overflows or vanishes.
    let (weights, mut squares) = (weights.map(|weight| weight * plain.recip()), [0.0; BLOCK / GROUP]);
    (0..BLOCK).for_each(|column| squares[group_of(column)] += weights[column] * weights[column]);
    // Rounding adds up to √8 / 2 to a length.
    let least = plain * (squares.into_iter().fold(0.0, f32::max).sqrt() / (GROUP_LENGTH - 1.5)).max(1.0);
    let scales: [_; SCALES] = from_fn(|next| bf16::from_bits((least.to_bits().div_ceil(1 << 16) + next as u32) as u16));
    let steps = scales.map(|scale| f32::from_bits(u32::from(scale.to_bits()) << 16) / plain);
    let (inverses, mut errors) = (steps.map(f32::recip), [0.0; SCALES]);
    for weight in weights {
        for (sum, inverse) in errors.iter_mut().zip(inverses) {
            let error = weight * inverse + ROUND - ROUND - weight * inverse;
            *sum += error * error;
        }
    }
    (0..SCALES).min_by_key(|&it| (errors[it] * steps[it] * steps[it]).to_bits()).map(|best| scales[best])
}

/// Rounds `x`, which is within ±127.5, to the nearest integer.
#[inline(always)]
pub fn round_to_i8(x: f32) -> i8 {
    (x + ROUND).to_bits() as i8
}

/// A matrix's two tensors: name, type and shape.
fn matrix_tensors(name: &str, [rows, columns]: [usize; 2]) -> [Entry; 2] {
    let (panels, blocks) = (rows.div_ceil(PANEL), columns.div_ceil(BLOCK));
    [
        (format!("{name}.values"), Dtype::U8, vec![panels, blocks, BLOCK / QUAD, PANEL, QUAD]),
        (format!("{name}.scales"), Dtype::BF16, vec![panels, blocks, PANEL]),
    ]
}

/// Writes `checkpoint` in this format, holding one tensor in memory at a time.
/// A fault of the checkpoint's is a [`ModelError`] inside the error.
pub fn write(checkpoint: &Checkpoint, out: &mut dyn Write) -> io::Result<()> {
    let architecture = checkpoint.architecture();
    let mut tensors: Vec<_> = architecture.matrices().flat_map(|(name, shape)| matrix_tensors(&name, shape)).collect();
    for (name, shape) in architecture.tables() {
        tensors.push((name.clone(), checkpoint.precision(&name, &shape).map_err(io::Error::other)?.dtype(), shape));
    }
    let metadata = json!({"troupe_int8": VERSION, "architecture": serde_json::to_string(architecture)?});
    write_header(&tensors, metadata, out)?;

    for (name, shape) in architecture.matrices() {
        let weights = checkpoint.weight(&name, shape).map_err(io::Error::other)?.to_f32();
        let not_finite = || checkpoint.not_finite(&name);
        let (values, scales) = quantize(&weights, shape[1]).ok_or_else(|| io::Error::other(not_finite()))?;
        out.write_all(bytemuck::cast_slice(&values))?;
        out.write_all(bytemuck::cast_slice(&scales))?;
    }
    for (name, _) in architecture.tables() {
        let stored = checkpoint.stored_name(&name);
        let shard = checkpoint.shard_of(&stored);
        for piece in shard.pieces(shard.describe(&stored).map_err(io::Error::other)?.2) {
            out.write_all(&piece.map_err(io::Error::other)?)?;
        }
    }
    Ok(())
}

/// A mapped file in this format. Actors on one machine share its pages.
pub struct Model {
    architecture: Architecture,
    map: Bytes,
    matrices: HashMap<String, (usize, [ByteRange; 2])>,
    tables: HashMap<String, (Precision, ByteRange)>,
}

impl Model {
    /// Maps `path`, which must not be written while it is open. Files of a [`crate::Store`] never are.
    pub fn open(path: &Path) -> Result<Self, ModelError> {
        let file = TensorFile::open(path)?;
        let metadata = |key: &str| file.header.metadata().as_ref().and_then(|metadata| metadata.get(key));
        if metadata("troupe_int8").is_none_or(|version| version != VERSION) {
            let problem = "not a version of the int8 format that this Troupe reads; install the learner's release";
            return Err(ModelError::new(path, problem));
        }
        let architecture: Architecture = serde_json::from_str(metadata("architecture").map_or("", String::as_str))
            .map_err(|error| ModelError::new(path, error))?;
        architecture.validate().map_err(|problem| ModelError::new(path, problem))?;

        let (mut matrices, mut tables) = (HashMap::new(), HashMap::new());
        for (name, shape) in architecture.matrices() {
            let [values, scales] =
                matrix_tensors(&name, shape).map(|(name, dtype, shape)| match file.locate(&name, &shape)? {
                    (found, range) if found == dtype && range.start.is_multiple_of(64) => Ok(range),
                    _ => Err(ModelError::new(path, format!("{name} is not aligned {dtype} numbers"))),
                });
            matrices.insert(name, (shape[1].div_ceil(BLOCK), [values?, scales?]));
        }
        for (name, shape) in architecture.tables() {
            tables.insert(name.clone(), file.locate_floats(&name, &shape)?);
        }
        #[allow(unsafe_code)]
        // SAFETY: the file is not written while it is mapped; a store replaces files by renaming.
        let map = unsafe { Mmap::map(&file.file) }.map_err(|error| ModelError::new(path, error))?;
        Ok(Self { architecture, map: Bytes::from_owner(map), matrices, tables })
    }

    /// What the weights compute.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The model of [`Architecture::abridged`], without biases. Qwen2.5's make keys so large that a GPU's bfloat16 and
    /// the CPU engine's float16 would attend differently, though both are right.
    #[must_use]
    pub fn abridged(self) -> Self {
        let mut architecture = self.architecture.abridged();
        architecture.attentions_mut().for_each(|attention| attention.biases = false);
        Self { architecture, ..self }
    }

    /// One of [`Architecture::matrices`].
    pub fn matrix(&self, name: &str) -> Matrix<'_> {
        let (blocks, [values, scales]) = self.matrices[name].clone();
        Matrix {
            blocks,
            values: bytemuck::cast_slice(&self.map[values]),
            scales: bytemuck::cast_slice(&self.map[scales]),
        }
    }

    /// Copies a row of one of [`Architecture::tables`] into `out`, which is as wide as the row.
    pub fn read_row(&self, name: &str, row: usize, out: &mut [f32]) {
        let (precision, range) = self.tables[name].clone();
        let width = out.len() * precision.size();
        precision.widen(&self.map[range][row * width..][..width], out);
    }
}

impl WeightSource for Model {
    fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    fn weight(&self, name: &str, [rows, columns]: [usize; 2]) -> Result<Weight, ModelError> {
        let (matrix, mut values) = (self.matrix(name), vec![0.0; rows * columns]);
        for (row, values) in values.chunks_mut(columns).enumerate() {
            for (block, values) in values.chunks_mut(BLOCK).enumerate() {
                // Spreading twice multiplies by the block's size, which the stored weights were divided by.
                let restored = spread(from_fn(|column| matrix.get(row, block * BLOCK + column)));
                values.copy_from_slice(&restored[..values.len()]);
            }
        }
        Ok(Weight::Dense(Precision::F32.narrow(&values)))
    }

    fn table(&self, name: &str, _: &[usize]) -> Result<TensorData, ModelError> {
        let (precision, range) = self.tables[name].clone();
        Ok(TensorData { precision, bytes: self.map[range].to_vec() })
    }

    fn layer_inputs(&self) -> Result<Option<HostTable>, ModelError> {
        Ok(self.architecture.layer_inputs_shape().map(|[_, width]| {
            let (precision, range) = self.tables[LAYER_INPUTS].clone();
            HostTable { precision, width, bytes: self.map.slice(range) }
        }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_weight_is_within_half_a_step_and_no_group_is_too_long(
            (columns, weights) in (1..70usize, 1..40usize).prop_flat_map(|(columns, rows)| {
                (Just(columns), prop::collection::vec(prop_oneof![-1f32..1.0, -1e4f32..1e4, Just(0.0)], rows * columns))
            })
        ) {
            let (values, scales) = quantize(&weights, columns).unwrap();
            let matrix = Matrix { blocks: columns.div_ceil(BLOCK), values: &values, scales: &scales };
            for (row, weights) in weights.chunks(columns).enumerate() {
                for (block, weights) in weights.chunks(BLOCK).enumerate() {
                    let sign = |i: usize, j: usize| if (i & j).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
                    let exact = |i| weights.iter().enumerate().map(|(j, weight)| sign(i, j) * weight).sum::<f32>() / 32.0;
                    let step = scales[row / PANEL * matrix.blocks + block][row % PANEL].to_f32();
                    let (mut squares, mut largest) = ([0.0; BLOCK / GROUP], 0f32);
                    for i in 0..BLOCK {
                        let rounded = matrix.get(row, block * BLOCK + i);
                        prop_assert!((rounded - exact(i)).abs() <= 0.501 * step);
                        squares[group_of(i)] += (rounded / step).powi(2);
                        largest = largest.max((rounded / step).abs());
                    }
                    let length = squares.into_iter().fold(0.0, f32::max).sqrt();
                    prop_assert!(length <= GROUP_LENGTH && largest <= 127.0);
                    prop_assert!(largest == 0.0 || length > 0.92 * GROUP_LENGTH || largest > 0.92 * 127.0, "the step is too long");
                }
            }
        }
    }

    #[test]
    fn rounding_costs_less_than_under_each_block_s_largest_weight() {
        let weights = Vec::from_iter((0..4096 * BLOCK as u32).map(|i| (f64::from(i).powi(2)).sin() as f32));
        let (values, scales) = quantize(&weights, BLOCK).unwrap();
        let (matrix, mut ours, mut plain) = (Matrix { blocks: 1, values: &values, scales: &scales }, 0.0, 0.0);
        for (row, block) in weights.as_chunks::<BLOCK>().0.iter().enumerate() {
            let exact = spread(block.map(|weight| weight / BLOCK as f32));
            let step = exact.iter().fold(0f32, |a, b| a.max(b.abs())) / 127.0;
            for (column, exact) in exact.into_iter().enumerate() {
                ours += f64::from(matrix.get(row, column) - exact).powi(2);
                plain += f64::from((exact / step).round() * step - exact).powi(2);
            }
        }
        assert!(ours < plain, "{ours} against {plain}");
    }

    #[test]
    fn weights_that_are_not_finite_are_refused() {
        assert!(quantize(&[1.0, f32::NAN], 2).is_none() && quantize(&[f32::NEG_INFINITY, 1.0], 2).is_none());
    }
}
