//! A pass over a prefix tree, forward and backward.
//!
//! tch has no activation checkpointing, so it is done by hand: run forward without a graph and keep each block's
//! input, then rebuild and differentiate one block at a time. An NF4 block is dense only while it runs.

use parking_lot::Mutex;
use tch::{Device, Kind, Tensor, no_grad};
use troupe_model::{ModelError, Precision, Projection, WeightSource};

use crate::{
    Adapter, Distribution, Loading, PrefixTree, Scores, Target, Transformer,
    attention::{ByLayer, View},
    block::{Block, OpenBlock},
    cpu::{self, Keep},
    head::{self, Sweep},
    indices,
    matmul::linear,
    tuned, weight,
};

/// The most tokens that a feed-forward takes at once. Its activations are the widest, and its rows are independent.
pub(crate) const FEED_FORWARD_ROWS: usize = 1024;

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
        let residual = Pass::new(self, tree, adapter, Backward::default()).forward(|_| ());
        head::score(&self.head, &self.finish(&residual), targets, distribution, Sweep::Libtorch)
    }

    /// The same values with no gradient, which is faster.
    pub fn evaluate(
        &self,
        tree: &PrefixTree,
        adapter: Option<&Adapter>,
        targets: &[Target],
        distribution: Distribution,
    ) -> Scores {
        no_grad(|| {
            let residual = match (&self.tuned, self.kernels) {
                (Some(tuned), _) => tuned::Pass::new(tuned, tree, adapter, None).forward(),
                (_, Some(isa)) => cpu::Pass::new(self, tree, adapter, isa, Keep::Nothing).forward(),
                _ => return self.score(tree, adapter, targets, distribution),
            };
            head::score(&self.head, &self.finish(&residual), targets, distribution, self.sweep())
        })
    }

    /// The logits after every node. They take `tokens × vocabulary` memory, which [`Self::score`] never does.
    pub fn logits(&self, tree: &PrefixTree, adapter: Option<&Adapter>) -> Tensor {
        let residual = Pass::new(self, tree, adapter, Backward::default()).forward(|_| ());
        linear(&self.finish(&residual), &self.head.to_kind(Kind::Float))
    }

    /// The logits after `nodes`, in float32 on the CPU, with one block of `source` in memory at a time.
    pub fn logits_by_block(
        source: &dyn WeightSource,
        (tree, nodes): (&PrefixTree, &[usize]),
        adapter: Option<&Adapter>,
    ) -> Result<Tensor, ModelError> {
        let loading = Loading { device: Device::Cpu, precision: Precision::F32, dequantize: true };
        let model = Self::load_first(source, loading, 0)?;
        let pass = Pass::new(&model, tree, adapter, Backward::default());
        no_grad(|| {
            let mut residual = pass.forward(|_| ());
            for layer in 0..model.architecture.layers {
                residual = pass.through(&Block::load(source, layer, loading)?, layer, &residual);
            }
            let rows = residual.index_select(0, &indices(nodes.iter().copied(), Device::Cpu));
            Ok(linear(&model.finish(&rows), &model.head))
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
        let score =
            |residual: &Tensor| head::score(&self.head, &self.finish(residual), targets, distribution, self.sweep());
        if let Some(tuned) = &self.tuned {
            let mut pass = tuned::Pass::new(tuned, tree, Some(adapter), Some(backward));
            let (scores, upstream) = gradient_at(&pass.forward(), score, loss);
            return (scores, pass.backward(upstream));
        }
        if let Some(isa) = self.kernels.filter(|_| self.trains_on_kernels(backward.dropout)) {
            let keep = if backward.checkpointing { Keep::Inputs } else { Keep::Activations };
            let mut pass = cpu::Pass::new(self, tree, Some(adapter), isa, keep);
            let (scores, upstream) = gradient_at(&pass.forward(), score, loss);
            return (scores, pass.backward(&upstream, adapter));
        }
        let pass = Pass::new(self, tree, Some(adapter), backward);
        if !backward.checkpointing {
            let scores = score(&pass.forward(|_| ()));
            let gradient = adapter.gradient(&loss(&scores.log_probs));
            return (scores, gradient);
        }
        // One allocation, since many that outlive their neighbours would fragment the heap.
        let shape = [self.blocks.len(), tree.tokens(), self.architecture.hidden].map(|size| size as i64);
        let inputs = Tensor::empty(shape, (Kind::Float, self.device()));
        let output = no_grad(|| pass.forward(|(layer, input)| inputs.get(layer as i64).copy_(input)));
        let (scores, mut upstream) = gradient_at(&output, score, loss);
        let gradient = adapter.flat().zeros_like();
        for layer in (0..self.blocks.len()).rev() {
            upstream = pass.backward(layer, &inputs.get(layer as i64), &upstream, adapter, &gradient);
        }
        (scores, gradient)
    }

    fn sweep(&self) -> Sweep<'_> {
        self.tuned.as_ref().map(Sweep::Gpu).or(self.kernels.map(Sweep::Cpu)).unwrap_or(Sweep::Libtorch)
    }
}

struct Pass<'a> {
    model: &'a Transformer,
    tree: &'a PrefixTree,
    adapter: Option<&'a Adapter>,
    views: ByLayer<View>,
    backward: Backward,
}

impl<'a> Pass<'a> {
    fn new(model: &'a Transformer, tree: &'a PrefixTree, adapter: Option<&'a Adapter>, backward: Backward) -> Self {
        let views = View::all(tree, &model.architecture, (weight::kind(model.precision()), model.device()));
        Self { model, tree, adapter, views, backward }
    }

    /// The residual stream after the last block. `keep` is shown each block's index and input.
    fn forward(&self, mut keep: impl FnMut((usize, &Tensor))) -> Tensor {
        let mut residual =
            self.model.embed(&indices(self.tree.nodes.iter().map(|node| node.id as usize), self.model.device()));
        for layer in 0..self.model.blocks.len() {
            keep((layer, &residual));
            residual = self.through(&self.model.blocks[layer], layer, &residual);
        }
        residual
    }

    fn through(&self, block: &Block, layer: usize, residual: &Tensor) -> Tensor {
        self.with_block(block, layer, |block| {
            let attended = self.attend(block, layer, residual);
            match &self.slices(&attended)[..] {
                [whole] => block.feed_forward(whole),
                slices => Tensor::cat(&slices.iter().map(|rows| block.feed_forward(rows)).collect::<Vec<_>>(), 0),
            }
        })
    }

    /// Runs `layer` again. From the gradient at its output, adds its adapter's to `total`, and gives that at `input`.
    fn backward(&self, layer: usize, input: &Tensor, upstream: &Tensor, adapter: &Adapter, total: &Tensor) -> Tensor {
        let through = |output: Tensor, upstream: &Tensor, input: &Tensor, projections: &[Projection]| {
            // tch starts from a gradient of ones, so this is how another is put in.
            adapter.accumulate(&(output * upstream).sum(None), input, (layer, projections), total)
        };
        let (of_attention, of_feed_forward) = Projection::ALL.split_at(Projection::Gate as usize);
        self.with_block(&self.model.blocks[layer], layer, |block| {
            let input = leaf(input);
            let attended = self.attend(block, layer, &input);
            let slice = |(rows, upstream): (&Tensor, Tensor)| {
                let rows = leaf(rows);
                through(block.feed_forward(&rows), &upstream, &rows, of_feed_forward)
            };
            let slices: Vec<_> = self.slices(&attended.detach()).iter().zip(self.slices(upstream)).map(slice).collect();
            through(attended, &Tensor::cat(&slices, 0), &input, of_attention)
        })
    }

    fn attend(&self, block: &OpenBlock, layer: usize, residual: &Tensor) -> Tensor {
        let view = self.views.get(layer);
        block.attention(residual, &view.rotation, |heads| view.attend(heads))
    }

    fn slices(&self, rows: &Tensor) -> Vec<Tensor> {
        match self.tree.tokens().div_ceil(FEED_FORWARD_ROWS) {
            1 => vec![rows.shallow_clone()],
            count => rows.chunk(count as i64, 0),
        }
    }

    /// Opens the `block` of `layer` for `run`. Each time that it does, dropout draws the same masks.
    fn with_block(&self, block: &Block, layer: usize, run: impl FnOnce(&OpenBlock) -> Tensor) -> Tensor {
        // libtorch has one generator for the whole process.
        static GENERATOR: Mutex<()> = Mutex::new(());
        let Backward { dropout, seed, .. } = self.backward;
        let _seeded = (dropout > 0.0).then(|| {
            let guard = GENERATOR.lock();
            tch::manual_seed(seed.wrapping_add(layer as u32).into());
            guard
        });
        let adapt = |projection, output: Tensor, input: &Tensor| match self.adapter {
            Some(adapter) => adapter.add_to(output, input, (layer, projection), dropout),
            None => output,
        };
        run(&block.open(&self.model.architecture, &adapt))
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

fn leaf(values: &Tensor) -> Tensor {
    values.detach().set_requires_grad(true)
}
