//! The blocks over a prefix tree, on libtorch's own operators. A fast path leaves to this whatever it does not know.
//!
//! tch has no activation checkpointing, so it is done by hand: run forward without a graph and keep each block's
//! input, then rebuild and differentiate one branch at a time. An NF4 branch is dense only while it runs.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::HashMap,
};

use tch::{Kind, Tensor, no_grad, with_grad};
use troupe_model::{Architecture, Branch, Projection, Stack};

use crate::{
    Adapter, Backward, PrefixTree, Transformer,
    attention::View,
    block::{Adapt, Block},
    cores::{Context, Rotation},
    delta::{Bands, Chunks, Recurrent, parents},
    indices, weight,
};

/// The most tokens that a feed-forward takes at once. Its activations are the widest, and its rows are independent.
pub(crate) const FEED_FORWARD_ROWS: usize = 1024;

/// What reaches a layer other than through the residual stream.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Side {
    /// The keys and values that this layer lends.
    Heads(usize),
    /// This layer's own input.
    Input(usize),
}

pub(crate) struct Plain<'a> {
    model: &'a Transformer,
    tree: &'a PrefixTree,
    adapter: Option<&'a Adapter>,
    backward: Backward,
    /// For each kind of mixer, one or the other.
    views: Vec<(OnceCell<View>, OnceCell<Chunks>)>,
    /// One that was found without a graph is a leaf.
    sides: RefCell<HashMap<Side, Tensor>>,
    /// The gradients at those leaves, from the layers that have been differentiated.
    owed: RefCell<HashMap<Side, Tensor>>,
}

impl<'a> Plain<'a> {
    pub fn new(model: &'a Transformer, tree: &'a PrefixTree, adapter: Option<&'a Adapter>, backward: Backward) -> Self {
        let views = model.architecture.mixers.iter().map(|_| Default::default()).collect();
        Self { model, tree, adapter, backward, views, sides: RefCell::default(), owed: RefCell::default() }
    }

    fn architecture(&self) -> &'a Architecture {
        &self.model.architecture
    }

    fn ids(&self) -> impl Iterator<Item = u32> + Clone {
        self.tree.nodes.iter().map(|node| node.id)
    }

    /// The residual stream before the first block.
    pub fn embed(&self) -> Tensor {
        self.model.embed(&indices(self.ids().map(|id| id as usize), self.model.device()))
    }

    /// Finds any layers' own inputs, from the first `block` and what [`Self::embed`] gives.
    pub fn begin(&self, block: &Block, embedded: &Tensor) {
        let inputs =
            self.adapting(0, Stack::LayerInputs, |adapt| self.model.inputs(block, self.ids(), embedded, adapt));
        inputs.into_iter().enumerate().for_each(|(layer, input)| self.lend(Side::Input(layer), input));
    }

    /// Flat like the adapter, if there is one.
    pub fn zero_gradient(&self) -> Option<Tensor> {
        self.adapter.map(|adapter| adapter.flat().zeros_like())
    }

    /// Adds to `total` what comes back through those, once every layer has been differentiated.
    pub fn end(&self, total: &Tensor) {
        let Some(adapter) = self.adapter.filter(|it| it.pair_on(0, Projection::LayerInputs).is_some()) else { return };
        with_grad(|| {
            self.begin(&self.model.blocks[0], &self.embed());
            let terms = (0..self.architecture().layers.len()).filter_map(|layer| self.repay(Side::Input(layer)));
            adapter.accumulate(&terms.sum(), &[], (0, &[Projection::LayerInputs]), total);
        });
    }

    /// The residual stream after one branch of the `block` of `layer`.
    pub fn branch(&self, block: &Block, (layer, branch): (usize, Branch), residual: &Tensor) -> Tensor {
        self.with_branch(block, (layer, branch), |run| match &self.slices(branch, residual)[..] {
            [whole] => run(whole),
            slices => Tensor::cat(&Vec::from_iter(slices.iter().map(run)), 0),
        })
    }

    /// After all of them.
    pub fn through(&self, block: &Block, layer: usize, residual: &Tensor) -> Tensor {
        let branches = self.architecture().branches().iter();
        branches.fold(residual.shallow_clone(), |residual, &branch| self.branch(block, (layer, branch), &residual))
    }

    /// Runs `layer` again. From the gradient at its output, adds its adapter's to `total`, and gives that at `input`.
    pub fn backward(&self, layer: usize, input: &Tensor, upstream: &Tensor, total: &Tensor) -> Tensor {
        let (block, mixer, input) = (&self.model.blocks[layer], (layer, Branch::Mixer), leaf(input));
        // The mixer's graph is kept meanwhile, so that it runs only once.
        let mixed = self.branch(block, mixer, &input);
        let upstream = if self.architecture().variant.layer_inputs.is_some() {
            let last = no_grad(|| self.branch(block, (layer, Branch::FeedForward), &mixed));
            self.branch_backward((layer, Branch::Input), &last, upstream, total)
        } else {
            upstream.shallow_clone()
        };
        let upstream = self.branch_backward((layer, Branch::FeedForward), &mixed, &upstream, total);
        self.gradients(mixer, (mixed, &upstream), &[input], Some(total)).remove(0)
    }

    /// The same for one branch.
    pub fn branch_backward(&self, at: (usize, Branch), input: &Tensor, upstream: &Tensor, total: &Tensor) -> Tensor {
        self.with_branch(&self.model.blocks[at.0], at, |run| {
            let slice = |(rows, upstream): (&Tensor, Tensor)| {
                let rows = leaf(rows);
                with_grad(|| self.gradients(at, (run(&rows), &upstream), &[rows], Some(total)).remove(0))
            };
            let slices = self.slices(at.1, &input.detach());
            Tensor::cat(&Vec::from_iter(slices.iter().zip(self.slices(at.1, upstream)).map(slice)), 0)
        })
    }

    /// The mixer of `layer` alone, from its first stack's projections.
    pub fn mix(&self, layer: usize, parts: &[Tensor]) -> Tensor {
        match self.bands(layer) {
            Some(bands) => {
                let mix = |band| self.mix_band(layer, (&bands, band), &bands.parts(band, parts));
                Tensor::cat(&Vec::from_iter((0..bands.count).map(mix)), 1)
            }
            None => self.model.blocks[layer].core((self.architecture(), layer), Branch::Mixer, parts, self),
        }
    }

    /// The gradients at those, from `upstream` at what it gave.
    pub fn mix_backward(&self, layer: usize, parts: &[Tensor], upstream: &Tensor) -> Vec<Tensor> {
        let gradients = |parts: &[Tensor], upstream: &Tensor, mix: &dyn Fn(&[Tensor]) -> Tensor| {
            let parts = Vec::from_iter(parts.iter().map(leaf));
            with_grad(|| self.gradients((layer, Branch::Mixer), (mix(&parts), upstream), &parts, None))
        };
        let Some(bands) = self.bands(layer) else { return gradients(parts, upstream, &|parts| self.mix(layer, parts)) };
        let of_band = |(band, upstream)| {
            gradients(&bands.parts(band, parts), &upstream, &|parts| self.mix_band(layer, (&bands, band), parts))
        };
        bands.join(&Vec::from_iter(upstream.chunk(bands.count as i64, 1).into_iter().enumerate().map(of_band)))
    }

    /// Those of `layer`, if it takes more than one.
    fn bands(&self, layer: usize) -> Option<Bands> {
        Some(Bands::new(self.architecture().mixer(layer).delta()?, self.tree.tokens())).filter(|bands| bands.count > 1)
    }

    fn mix_band(&self, layer: usize, (bands, band): (&Bands, usize), parts: &[Tensor]) -> Tensor {
        let tables = &bands.tables(band, &self.model.blocks[layer].tables);
        self.recur(layer, Recurrent { architecture: self.architecture(), shape: &bands.shape, tables }, parts)
    }

    /// Those at `leaves`, from `upstream` at `output`. With `total`, the branch's pairs were on the way.
    fn gradients(
        &self,
        (layer, branch): (usize, Branch),
        (output, upstream): (Tensor, &Tensor),
        leaves: &[Tensor],
        total: Option<&Tensor>,
    ) -> Vec<Tensor> {
        let architecture = self.architecture();
        let (borrowed, repaid) = match branch {
            Branch::Mixer => (architecture.layers[layer].lender.map(Side::Heads), self.repay(Side::Heads(layer))),
            Branch::FeedForward => (None, None),
            Branch::Input => (Some(Side::Input(layer)), None),
        };
        // tch starts from a gradient of ones, so this is how another is put in.
        let loss = repaid.into_iter().fold((output * upstream).sum(None), |loss, term| loss + term);
        let side = borrowed.map(|side| self.side(side));
        let leaves = Vec::from_iter(leaves.iter().chain(&side));
        let mut gradients = match self.adapter.zip(total) {
            Some((adapter, total)) => {
                let parts = branch.stacks().into_iter().flat_map(|stack| architecture.parts(layer, stack));
                adapter.accumulate(&loss, &leaves, (layer, &Vec::from_iter(parts.map(|(it, _)| it))), total)
            }
            None => Tensor::run_backward(&[loss], &leaves, false, false),
        };
        if let Some(side) = borrowed {
            let mut owed = self.owed.borrow_mut();
            let sum = owed.remove(&side).into_iter().chain(gradients.pop()).sum();
            owed.insert(side, sum);
        }
        gradients
    }

    fn lend(&self, side: Side, value: Tensor) {
        self.sides.borrow_mut().insert(side, if value.requires_grad() { value } else { leaf(&value) });
    }

    fn side(&self, side: Side) -> Tensor {
        self.sides.borrow()[&side].shallow_clone()
    }

    /// The term that passes on what is owed to a side, which has just been found again with a graph.
    fn repay(&self, side: Side) -> Option<Tensor> {
        let owed = self.owed.borrow_mut().remove(&side)?;
        Some((self.side(side) * owed).sum(None))
    }

    fn slices(&self, branch: Branch, rows: &Tensor) -> Vec<Tensor> {
        match self.tree.tokens().div_ceil(FEED_FORWARD_ROWS) {
            count @ 2.. if branch == Branch::FeedForward => rows.chunk(count as i64, 0),
            _ => vec![rows.shallow_clone()],
        }
    }

    /// Opens a branch, and gives `work` what runs it.
    fn with_branch(
        &self,
        block: &Block,
        (layer, branch): (usize, Branch),
        work: impl FnOnce(&dyn Fn(&Tensor) -> Tensor) -> Tensor,
    ) -> Tensor {
        let place = (self.architecture(), layer);
        self.adapting(layer, branch.stacks()[0], |adapt| {
            let open = block.open(place, branch, adapt);
            work(&|residual| open.run(residual, |parts| block.core(place, branch, parts, self)))
        })
    }

    /// Each time that `work` starts at the same `stack`, dropout draws the same masks.
    fn adapting<T>(&self, layer: usize, stack: Stack, work: impl FnOnce(Adapt) -> T) -> T {
        let Backward { dropout, seed, .. } = self.backward;
        let (place, calls) = ((layer * Stack::ALL.len() + stack as usize) as u32, Cell::new(0));
        work(&|projection, output, input| {
            let seed = seed.wrapping_add(place << 16).wrapping_add(calls.replace(calls.get() + 1));
            match self.adapter {
                Some(adapter) => adapter.add_to(output, input, (layer, projection), (dropout, seed)),
                None => output,
            }
        })
    }

    fn view(&self, layer: usize) -> &View {
        let attention = self.architecture().mixer(layer).attention().expect("only attention asks");
        let options = (weight::kind(self.model.precision()), self.model.device());
        self.views[self.architecture().layers[layer].kind].0.get_or_init(|| View::new(self.tree, attention, options))
    }
}

impl Context for Plain<'_> {
    fn rotation(&self, layer: usize) -> &Rotation {
        &self.view(layer).rotation
    }

    fn attend(&self, layer: usize, query: Tensor, own: Option<[Tensor; 2]>) -> Tensor {
        let architecture = self.architecture();
        if let Some(own) = own.as_ref().filter(|_| architecture.lends(layer)) {
            self.lend(Side::Heads(layer), Tensor::stack(own, 0));
        }
        let [key, value] = own.unwrap_or_else(|| {
            let mut lent = self.side(Side::Heads(architecture.layers[layer].lender.unwrap_or(layer))).unbind(0);
            [lent.remove(0), lent.remove(0)]
        });
        self.view(layer).attend([query, key, value].map(|heads| heads.to_kind(weight::kind(self.model.precision()))))
    }

    fn recur(&self, layer: usize, mixer: Recurrent, parts: &[Tensor]) -> Tensor {
        let chunks = self.views[self.architecture().layers[layer].kind]
            .1
            .get_or_init(|| Chunks::new(&parents(self.tree), (1, &[]), mixer.shape.taps, self.model.device()));
        mixer.mix(chunks, &Tensor::zeros([1, mixer.shape.state() as i64], (Kind::Float, self.model.device())), parts).0
    }

    fn input(&self, layer: usize) -> Tensor {
        self.side(Side::Input(layer))
    }
}

pub(crate) fn leaf(values: &Tensor) -> Tensor {
    values.detach().set_requires_grad(true)
}
