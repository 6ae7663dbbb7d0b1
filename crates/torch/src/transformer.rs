//! The frozen base model.

use tch::{Device, Kind, Tensor};
use troupe_model::{Architecture, Checkpoint, EMBEDDING, FINAL_NORM, ModelError, Precision, Projection};

use crate::{
    Adapter, Distribution, PrefixTree, Scores, Target, attention::TreeAttention, head, indices, matmul::linear,
};

#[derive(Debug)]
struct Block {
    norms: [Tensor; 2],
    /// In the order of [`Projection::ALL`].
    weights: Vec<Tensor>,
}

/// A decoder in float32.
#[derive(Debug)]
pub struct Transformer {
    architecture: Architecture,
    device: Device,
    embedding: Tensor,
    blocks: Vec<Block>,
    final_norm: Tensor,
    head: Tensor,
}

impl Transformer {
    /// Loads `checkpoint` onto `device`, one tensor at a time.
    pub fn load(checkpoint: &Checkpoint, device: Device) -> Result<Self, ModelError> {
        let architecture = checkpoint.architecture().clone();
        let read = |name: &str, shape: &[usize]| {
            let data = checkpoint.read(name, shape)?;
            let kind = match data.precision {
                Precision::F32 => Kind::Float,
                Precision::F16 => Kind::Half,
                Precision::Bf16 => Kind::BFloat16,
            };
            let shape: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
            Ok::<_, ModelError>(Tensor::from_data_size(&data.bytes, &shape, kind).to(device).to_kind(Kind::Float))
        };
        let (table, vector) = ([architecture.vocab, architecture.hidden], [architecture.hidden]);
        let block = |layer| {
            let [first, second] = Architecture::block_norms(layer).map(|name| read(&name, &vector));
            let weights = Projection::ALL
                .iter()
                .map(|&projection| read(&projection.weight(layer), &architecture.shape(projection)));
            Ok(Block { norms: [first?, second?], weights: weights.collect::<Result<_, _>>()? })
        };
        let embedding = read(EMBEDDING, &table)?;
        Ok(Self {
            head: if architecture.tied { embedding.shallow_clone() } else { read(architecture.head(), &table)? },
            blocks: (0..architecture.layers).map(block).collect::<Result<_, ModelError>>()?,
            final_norm: read(FINAL_NORM, &vector)?,
            embedding,
            architecture,
            device,
        })
    }

    /// Where it computes.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The log-probabilities of `targets` in `tree`, differentiable with respect to `adapter`.
    /// Without an adapter they are the base model's.
    pub fn score(
        &self,
        tree: &PrefixTree,
        adapter: Option<&Adapter>,
        targets: &[Target],
        distribution: Distribution,
    ) -> Scores {
        head::score(&self.head, &self.hidden(tree, adapter), targets, distribution)
    }

    /// The logits after every node. They take `tokens × vocabulary` memory, which [`Self::score`] never does.
    pub fn logits(&self, tree: &PrefixTree, adapter: Option<&Adapter>) -> Tensor {
        linear(&self.hidden(tree, adapter), &self.head)
    }

    fn hidden(&self, tree: &PrefixTree, adapter: Option<&Adapter>) -> Tensor {
        use Projection::{Down, Gate, Key, Output, Query, Up, Value};
        let attention = TreeAttention::new(tree, &self.architecture, self.device);
        let ids = indices(tree.nodes.iter().map(|node| node.id as usize), self.device);
        let mut residual = self.embedding.index_select(0, &ids);
        for (layer, block) in self.blocks.iter().enumerate() {
            let project = |projection: Projection, input: &Tensor| {
                let base = linear(input, &block.weights[projection as usize]);
                adapter.map_or(base.shallow_clone(), |adapter| adapter.add_to(&base, input, layer, projection))
            };
            let x = self.norm(&residual, &block.norms[0]);
            let mixed = attention.attend(&project(Query, &x), &project(Key, &x), &project(Value, &x));
            let attended = &residual + project(Output, &mixed);

            let x = self.norm(&attended, &block.norms[1]);
            residual = attended + project(Down, &(project(Gate, &x).silu() * project(Up, &x)));
        }
        self.norm(&residual, &self.final_norm)
    }

    fn norm(&self, input: &Tensor, weight: &Tensor) -> Tensor {
        input.rms_norm([self.architecture.hidden as i64], Some(weight), f64::from(self.architecture.norm_epsilon))
    }
}
