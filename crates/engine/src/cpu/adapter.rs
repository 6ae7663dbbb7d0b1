//! An adapter, transposed for the float kernel.

use std::collections::HashMap;

use half::bf16;
use troupe_kernels::{Isa, LANES, Pool, Strided, float_gemm};
use troupe_model::{LoraLayout, LoraPair};

use crate::{EngineError, check_adapter};

#[derive(Clone, Default)]
struct Pair {
    inputs: usize,
    /// Padded to whole vectors.
    outputs: usize,
    /// `Aᵀ`, with its rows padded to whole vectors.
    a: Vec<bf16>,
    /// `Bᵀ`. Empty if `B` is all zeros, as it is before the first step.
    b: Vec<bf16>,
}

pub(super) struct Adapter {
    rank: usize,
    scale: f32,
    /// By [`LoraLayout::index`].
    pairs: HashMap<usize, Pair>,
}

impl Adapter {
    pub fn new(pool: &Pool, layout: &LoraLayout, values: &[bf16]) -> Result<Self, EngineError> {
        check_adapter(layout, values)?;
        let mut pairs = vec![Pair::default(); layout.pairs.len()];
        pool.for_each(pairs.iter_mut().zip(&layout.pairs), |(pair, LoraPair { inputs, outputs, a, b, .. })| {
            let (a, b) = (&values[a.clone()], &values[b.clone()]);
            if b.iter().any(|value| value.to_bits() != 0) {
                let outputs = outputs.next_multiple_of(LANES);
                *pair = Pair { inputs: *inputs, outputs, a: transpose(a, *inputs), b: transpose(b, layout.rank) };
            }
        });
        let indices = layout.pairs.iter().map(|pair| LoraLayout::index(pair.layer, pair.projection));
        let pairs = indices.zip(pairs).filter(|(_, pair)| !pair.b.is_empty()).collect();
        Ok(Self { rank: layout.rank, scale: layout.scale() as f32, pairs })
    }

    /// Adds the term of the pair at `index`, if there is one, to `rows` rows of `out`.
    pub fn apply(&self, isa: Isa, index: usize, rows: usize, input: Strided<&[f32]>, out: Strided<&mut [f32]>) {
        let Some(Pair { inputs, outputs, a, b }) = self.pairs.get(&index) else { return };
        let width = self.rank.next_multiple_of(LANES);
        let mut inner = vec![0.0; rows * width];
        float_gemm(isa, [rows, *inputs, width], input, Strided(a, width), Strided(&mut inner, width));
        inner.iter_mut().for_each(|value| *value *= self.scale);
        float_gemm(isa, [rows, self.rank, *outputs], Strided(&inner, width), Strided(b, *outputs), out);
    }
}

/// Transposes a row-major matrix, padding the new rows with zeros to whole vectors.
fn transpose(values: &[bf16], columns: usize) -> Vec<bf16> {
    let stride = (values.len() / columns).next_multiple_of(LANES);
    let mut transposed = vec![bf16::ZERO; columns * stride];
    for (row, values) in values.chunks(columns).enumerate() {
        for (column, &value) in values.iter().enumerate() {
            transposed[column * stride + row] = value;
        }
    }
    transposed
}
