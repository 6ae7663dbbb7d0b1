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

/// The shape of an adapter, which is on the same projections in every block.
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
    pub(crate) text_tower: bool,
}

impl LoraLayout {
    /// Lays out an adapter on every projection of `architecture`.
    pub fn new(architecture: &Architecture, rank: usize, alpha: f64) -> Self {
        Self::on(architecture, rank, alpha, &Projection::ALL)
    }

    /// Lays out an adapter on the projections with these `names`, or on all if there are none.
    pub fn on_named(architecture: &Architecture, rank: usize, alpha: f64, names: &[String]) -> Result<Self, String> {
        let known = || Projection::ALL.map(Projection::name).join(", ");
        let find = |name: &String| Projection::named(name).ok_or_else(|| format!("`{name}` is not one of {}", known()));
        let targets = names.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        Ok(Self::on(architecture, rank, alpha, if targets.is_empty() { &Projection::ALL } else { &targets }))
    }

    pub(crate) fn on(architecture: &Architecture, rank: usize, alpha: f64, targets: &[Projection]) -> Self {
        let mut parameters = 0;
        let mut take = |count: usize| {
            parameters += count;
            parameters - count..parameters
        };
        let mut pairs = Vec::new();
        for layer in 0..architecture.layers {
            for projection in Projection::ALL.into_iter().filter(|projection| targets.contains(projection)) {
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
        Self { rank, alpha, pairs, parameters, text_tower: architecture.variant.text_tower }
    }

    /// The names of the projections that it is on.
    pub fn targets(&self) -> Vec<&'static str> {
        self.pairs.iter().take_while(|pair| pair.layer == 0).map(|pair| pair.projection.name()).collect()
    }

    /// The same as [`Self::on_named`] takes them: none, if it is on all.
    pub fn chosen_targets(&self) -> Vec<String> {
        let targets = self.targets();
        if targets.len() == Projection::ALL.len() { Vec::new() } else { targets.into_iter().map(Into::into).collect() }
    }

    /// What `B·A·x` is multiplied by.
    pub fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    /// An adapter for comparing two implementations. Each pair changes its projection's output by a fair share of its
    /// input's size, whatever the rank and the scale.
    pub fn trial_values(&self, seed: u64) -> Vec<f32> {
        let mut values = vec![0.0; self.parameters];
        let rank = self.rank as f64;
        for pair in &self.pairs {
            let bounds = [(pair.inputs as f64).sqrt().recip(), (rank.sqrt() * self.scale()).recip().min(1e3)];
            for (index, bound) in
                [&pair.a, &pair.b].into_iter().zip(bounds).flat_map(|(r, b)| r.clone().map(move |i| (i, b)))
            {
                let spun = (index as u64 + (seed << 40)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                let mixed = (spun ^ spun >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                values[index] = ((mixed as i64) as f64 / i64::MAX as f64 * bound) as f32;
            }
        }
        values
    }

    /// The same adapter on the blocks of `architecture`, which may be fewer.
    #[must_use]
    pub fn within(&self, architecture: &Architecture) -> Self {
        let targets: Vec<_> = self.pairs.iter().map(|pair| pair.projection).collect();
        Self::on(architecture, self.rank, self.alpha, &targets)
    }

    /// The place of `projection` in `layer` among all of a model's. For an adapter on all, it indexes [`Self::pairs`].
    pub fn index(layer: usize, projection: Projection) -> usize {
        layer * Projection::ALL.len() + projection as usize
    }

    /// Every matrix in the flat vector's order, with the name that PEFT gives it and its shape.
    pub fn matrices(&self) -> impl Iterator<Item = (String, [usize; 2], Range<usize>)> {
        self.pairs.iter().flat_map(|pair| {
            let tower = if self.text_tower { "model.language_model." } else { "model." };
            let module = pair.projection.module(pair.layer).replacen("model.", tower, 1);
            let name = |side| format!("base_model.model.{module}.lora_{side}.weight");
            [
                (name('A'), [self.rank, pair.inputs], pair.a.clone()),
                (name('B'), [pair.outputs, self.rank], pair.b.clone()),
            ]
        })
    }
}
