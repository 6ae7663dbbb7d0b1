//! An adapter, transposed for the float kernel.

use half::bf16;
use troupe_kernels::{Isa, LANES, Pool, Strided, Sum, block_gemm};
use troupe_model::{LoraLayout, LoraPair, int8::PANEL};

use crate::{EngineError, check_adapter};

/// How far into `A` is fetched ahead, in values.
const AHEAD: usize = 1024;

#[derive(Clone, Default)]
struct Pair {
    inputs: usize,
    /// `Aᵀ`, with its rows padded to whole vectors.
    a: Vec<bf16>,
    /// The transpose of each panel of `B`. Empty if `B` is all zeros, as it is before the first step.
    b: Vec<bf16>,
}

pub(super) struct Adapter {
    rank: usize,
    scale: f32,
    /// By [`LoraLayout::index`].
    pairs: Vec<Pair>,
}

impl Adapter {
    pub fn new(pool: &Pool, layout: &LoraLayout, values: &[bf16]) -> Result<Self, EngineError> {
        check_adapter(layout, values)?;
        let transposed = pool.map(&layout.pairs, |LoraPair { inputs, a, b, .. }| {
            let (a, b) = (&values[a.clone()], &values[b.clone()]);
            if b.iter().all(|value| value.to_bits() == 0) {
                return Pair::default();
            }
            let panels = Vec::from_iter(b.chunks(PANEL * layout.rank).map(|rows| transpose(rows, layout.rank, PANEL)));
            Pair { inputs: *inputs, a: transpose(a, *inputs, LANES), b: panels.concat() }
        });
        let mut pairs = Vec::new();
        for (place, pair) in layout.pairs.iter().zip(transposed) {
            let index = LoraLayout::index(place.layer, place.projection);
            pairs.resize(pairs.len().max(index + 1), Pair::default());
            pairs[index] = pair;
        }
        Ok(Self { rank: layout.rank, scale: layout.scale() as f32, pairs })
    }

    /// How many values [`Self::reduce`] writes in a row.
    pub fn width(&self) -> usize {
        self.rank.next_multiple_of(LANES)
    }

    /// Writes `scale · A · input` for the pair at `index`, if there is one, to `rows` rows of `inner`.
    pub fn reduce(&self, isa: Isa, index: usize, rows: usize, input: Strided<&[f32]>, inner: Strided<&mut [f32]>) {
        let Some(Pair { inputs, a, .. }) = self.pair(index) else { return };
        let (Strided(inner, stride), width) = (inner, self.width());
        let a = (Strided(&a[..], width), &a[AHEAD.min(a.len())..]);
        block_gemm(isa, [rows, *inputs, width], input, a, (Strided(inner, stride), Sum::Overwrite));
        inner.chunks_mut(stride).take(rows).flat_map(|row| &mut row[..width]).for_each(|value| *value *= self.scale);
    }

    /// Adds one `panel` of `B · inner` to the rows of `out`.
    pub fn expand(&self, isa: Isa, (index, panel): (usize, usize), inner: Strided<&[f32]>, out: &mut [f32]) {
        let Some(Pair { b, .. }) = self.pair(index) else { return };
        let (b, next) = b[panel * self.rank * PANEL..].split_at(self.rank * PANEL);
        let shape = [out.len() / PANEL, self.rank, PANEL];
        block_gemm(isa, shape, inner, (Strided(b, PANEL), next), (Strided(out, PANEL), Sum::Add));
    }

    fn pair(&self, index: usize) -> Option<&Pair> {
        self.pairs.get(index).filter(|pair| !pair.b.is_empty())
    }
}

/// Transposes a row-major matrix, padding the new rows with zeros to a `multiple`.
fn transpose(values: &[bf16], columns: usize, multiple: usize) -> Vec<bf16> {
    let stride = (values.len() / columns).next_multiple_of(multiple);
    let mut transposed = vec![bf16::ZERO; columns * stride];
    for (row, values) in values.chunks(columns).enumerate() {
        for (column, &value) in values.iter().enumerate() {
            transposed[column * stride + row] = value;
        }
    }
    transposed
}
