//! Where each of an adapter's matrices lies in the one flat vector that is trained, hashed and sent.

use std::ops::Range;

use crate::{Architecture, Projection};

/// The two matrices on one projection, which add `scale · B·A·x` to its output.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraPair {
    /// The block that it is in.
    pub layer: usize,
    /// The projection that it adapts.
    pub projection: Projection,
    /// The projection's input width.
    pub inputs: usize,
    /// The projection's output width.
    pub outputs: usize,
    /// `A`, `rank × inputs`, row-major.
    pub a: Range<usize>,
    /// `B`, `outputs × rank`, row-major.
    pub b: Range<usize>,
}

/// The shape of an adapter on every projection of every block.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraLayout {
    /// The inner width of each pair.
    pub rank: usize,
    /// The numerator of [`Self::scale`].
    pub alpha: f64,
    /// By layer, then in the order of [`Projection::ALL`].
    pub pairs: Vec<LoraPair>,
    /// The length of the flat vector.
    pub parameters: usize,
}

impl LoraLayout {
    /// Lays out an adapter for `architecture`.
    pub fn new(architecture: &Architecture, rank: usize, alpha: f64) -> Self {
        let mut parameters = 0;
        let mut take = |count: usize| {
            parameters += count;
            parameters - count..parameters
        };
        let mut pairs = Vec::new();
        for layer in 0..architecture.layers {
            for projection in Projection::ALL {
                let [outputs, inputs] = architecture.shape(projection);
                pairs.push(LoraPair {
                    layer,
                    projection,
                    inputs,
                    outputs,
                    a: take(rank * inputs),
                    b: take(outputs * rank),
                });
            }
        }
        Self { rank, alpha, pairs, parameters }
    }

    /// What `B·A·x` is multiplied by.
    pub fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    /// The index in [`Self::pairs`] of the pair on `projection` in `layer`.
    pub fn index(layer: usize, projection: Projection) -> usize {
        layer * Projection::ALL.len() + projection as usize
    }

    /// Every matrix in the flat vector's order, with the name that PEFT gives it and its shape.
    pub fn matrices(&self) -> impl Iterator<Item = (String, [usize; 2], Range<usize>)> {
        self.pairs.iter().flat_map(|pair| {
            let name = |side| format!("base_model.model.{}.lora_{side}.weight", pair.projection.module(pair.layer));
            [
                (name('A'), [self.rank, pair.inputs], pair.a.clone()),
                (name('B'), [pair.outputs, self.rank], pair.b.clone()),
            ]
        })
    }
}
