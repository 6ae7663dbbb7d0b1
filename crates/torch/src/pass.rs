//! A pass over a prefix tree, forward and backward, on the fastest path that the model has.

use tch::{Device, Kind, Tensor, no_grad};
use troupe_model::{ModelError, Precision, WeightSource};

use crate::{
    Adapter, Distribution, Loading, PrefixTree, Scores, Target, Transformer,
    block::Block,
    cpu::{self, Keep},
    head::{Head, Sweep},
    indices,
    matmul::linear,
    plain::{Plain, leaf},
    tuned,
};

/// How a gradient is found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backward {
    /// Keep only each block's input, and run the block again for its gradient.
    pub checkpointing: bool,
    /// The share of the adapter's inputs that are dropped.
    pub dropout: f64,
    /// Fixes which those are.
    pub seed: u32,
}

impl Transformer {
    /// The log-probabilities of `targets` in `tree`, differentiable with respect to `adapter`.
    /// Without an adapter they are the base model's.
    pub fn score(
        &self,
        tree: &PrefixTree,
        adapter: Option<&Adapter>,
        targets: &[Target],
        distribution: Distribution,
    ) -> Scores {
        let residual = self.forward(&Plain::new(self, tree, adapter, Backward::default()), |_| ());
        Head { sweep: Sweep::Libtorch, ..self.head(distribution) }.score(&self.finish(&residual), targets)
    }

    /// The same values with no gradient, which is faster.
    pub fn evaluate(
        &self,
        tree: &PrefixTree,
        adapter: Option<&Adapter>,
        targets: &[Target],
        distribution: Distribution,
    ) -> Scores {
        no_grad(|| self.head(distribution).score(&self.states(tree, adapter, targets), targets))
    }

    /// Each target with the likeliest token in place of its own, and the scores of `targets` and then of those.
    /// A GPU is waited for.
    pub fn favour<'a>(
        &self,
        tree: &PrefixTree,
        adapter: Option<&Adapter>,
        targets: &[Target<'a>],
        distribution: Distribution,
    ) -> (Vec<Target<'a>>, Scores) {
        no_grad(|| {
            let (head, states) = (self.head(distribution), self.states(tree, adapter, targets));
            let favourites = head.favourites(&states, targets);
            let scores = head.score(&states, &[targets, &favourites].concat());
            (favourites, scores)
        })
    }

    /// The logits after every node. They take `tokens × vocabulary` memory, which [`Self::score`] never does.
    pub fn logits(&self, tree: &PrefixTree, adapter: Option<&Adapter>) -> Tensor {
        let residual = self.forward(&Plain::new(self, tree, adapter, Backward::default()), |_| ());
        self.capped(linear(&self.finish(&residual), &self.head.to_kind(Kind::Float)))
    }

    /// The logits after `nodes`, in float32 on the CPU, with one block of `source` in memory at a time.
    pub fn logits_by_block(
        source: &dyn WeightSource,
        (tree, nodes): (&PrefixTree, &[usize]),
        adapter: Option<&Adapter>,
    ) -> Result<Tensor, ModelError> {
        let loading = Loading { device: Device::Cpu, precision: Precision::F32, dequantize: true };
        let model = Self::load_first(source, loading, 0)?;
        let pass = Plain::new(&model, tree, adapter, Backward::default());
        no_grad(|| {
            let mut residual = pass.embed();
            for layer in 0..model.architecture.layers.len() {
                let block = Block::load(source, layer, loading)?;
                if layer == 0 {
                    pass.begin(&block, &residual);
                }
                residual = pass.through(&block, layer, &residual);
            }
            let rows = residual.index_select(0, &indices(nodes.iter().copied(), Device::Cpu));
            Ok(model.capped(linear(&model.finish(&rows), &model.head)))
        })
    }

    /// Scores `targets`, and gives the gradient of `loss` of their log-probabilities, flat like `adapter`.
    pub fn differentiate(
        &self,
        tree: &PrefixTree,
        adapter: &Adapter,
        (targets, distribution): (&[Target], Distribution),
        backward: Backward,
        loss: impl FnOnce(&Tensor) -> Tensor,
    ) -> (Scores, Tensor) {
        let score = |residual: &Tensor| self.head(distribution).score(&self.finish(residual), targets);
        if let Some(tuned) = &self.tuned {
            let mut pass = tuned::Pass::new((self, tuned), tree, Some(adapter), Some(backward));
            let (scores, upstream) = gradient_at(&no_grad(|| pass.forward()), score, loss);
            return (scores, pass.backward(upstream));
        }
        if let Some(isa) = self.kernels.filter(|_| self.trains_on_kernels(backward.dropout)) {
            let keep = if backward.checkpointing { Keep::Inputs } else { Keep::Activations };
            let mut pass = cpu::Pass::new(self, (tree, targets), Some(adapter), isa, keep);
            let (scores, upstream) = gradient_at(&no_grad(|| pass.forward()), score, loss);
            return (scores, no_grad(|| pass.backward(&upstream, adapter)));
        }
        let pass = Plain::new(self, tree, Some(adapter), backward);
        if !backward.checkpointing {
            let scores = score(&self.forward(&pass, |_| ()));
            let gradient = adapter.gradient(&loss(&scores.log_probs));
            return (scores, gradient);
        }
        // One allocation, since many that outlive their neighbours would fragment the heap.
        let shape = [self.blocks.len(), tree.tokens(), self.architecture.hidden].map(|size| size as i64);
        let inputs = Tensor::empty(shape, (Kind::Float, self.device()));
        let output = no_grad(|| self.forward(&pass, |(layer, input)| inputs.get(layer as i64).copy_(input)));
        let (scores, mut upstream) = gradient_at(&output, score, loss);
        let gradient = adapter.flat().zeros_like();
        for layer in (0..self.blocks.len()).rev() {
            upstream = pass.backward(layer, &inputs.get(layer as i64), &upstream, &gradient);
        }
        pass.end(&gradient);
        (scores, gradient)
    }

    /// The residual stream after the last block. `keep` is shown each block's index and input.
    fn forward(&self, pass: &Plain, mut keep: impl FnMut((usize, &Tensor))) -> Tensor {
        let mut residual = pass.embed();
        pass.begin(&self.blocks[0], &residual);
        for (layer, block) in self.blocks.iter().enumerate() {
            keep((layer, &residual));
            residual = pass.through(block, layer, &residual);
        }
        residual
    }

    /// What the vocabulary projection takes, where no gradient is wanted. Only the rows of `targets` are meant.
    fn states(&self, tree: &PrefixTree, adapter: Option<&Adapter>, targets: &[Target]) -> Tensor {
        self.finish(&match (&self.tuned, self.kernels) {
            (Some(tuned), _) => tuned::Pass::new((self, tuned), tree, adapter, None).forward(),
            (_, Some(isa)) => cpu::Pass::new(self, (tree, targets), adapter, isa, Keep::Nothing).forward(),
            _ => self.forward(&Plain::new(self, tree, adapter, Backward::default()), |_| ()),
        })
    }

    fn head(&self, distribution: Distribution) -> Head<'_> {
        let sweep = self.tuned.as_ref().map(Sweep::Gpu).or(self.kernels.map(Sweep::Cpu)).unwrap_or(Sweep::Libtorch);
        Head::new(&self.head, self.architecture.variant.logit_cap, distribution, sweep)
    }
}

/// Scores the last block's `output`, and gives the gradient of `loss` there.
fn gradient_at(
    output: &Tensor,
    score: impl FnOnce(&Tensor) -> Scores,
    loss: impl FnOnce(&Tensor) -> Tensor,
) -> (Scores, Tensor) {
    let output = leaf(output);
    let scores = score(&output);
    let gradient = Tensor::run_backward(&[loss(&scores.log_probs)], &[output], false, false).remove(0);
    (scores, gradient)
}
