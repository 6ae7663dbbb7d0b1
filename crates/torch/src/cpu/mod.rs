//! A pass over a prefix tree on Troupe's own float32 kernels, for a CPU.
//!
//! It computes what [`crate::pass`] does, with the gradient written out by hand. Autograd spends as long between a small
//! model's products as in them: it repacks the weights for each, keeps twice the activations, and wakes every thread
//! for every operation. Here a thread takes a strip of tokens through half a block while the strip is in its cache.

mod attention;
mod head;
mod layer;
mod memory;
mod partition;
mod projection;

use tch::{Kind, Tensor, no_grad};
use troupe_kernels::{Isa, Strip};
use troupe_model::Projection;

pub(crate) use self::head::{fills_threads, normalize};
use self::{
    attention::{Attention, Sight},
    layer::{Layer, Tape},
    memory::{floats, floats_mut},
    partition::Partition,
    projection::{Gradients, Linear},
};
use crate::{Adapter, PrefixTree, Transformer, attention::ByLayer, block::Block, indices};

/// The kernels that a CPU trains on, or `None` where libtorch's products have not been shown to be slower.
pub(crate) fn kernels() -> Option<Isa> {
    Some(Isa::best()).filter(|isa| isa.is_avx())
}

/// What a forward pass keeps of each block.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keep {
    Nothing,
    Inputs,
    Activations,
}

pub(crate) struct Pass<'a> {
    model: &'a Transformer,
    tree: &'a PrefixTree,
    adapter: Option<&'a Adapter>,
    partition: Partition,
    /// For each strip.
    sights: ByLayer<Vec<Sight>>,
    keep: Keep,
    /// By layer, then by strip.
    tapes: Vec<Vec<Tape>>,
}

impl<'a> Pass<'a> {
    pub fn new(
        model: &'a Transformer,
        tree: &'a PrefixTree,
        adapter: Option<&'a Adapter>,
        isa: Isa,
        keep: Keep,
    ) -> Self {
        let partition = Partition::new(tree.tokens(), isa);
        let sights = ByLayer::new(&model.architecture, |frequencies, window| {
            partition.map(&partition.strips, |_, nodes| Sight::new(tree, &partition.strips, nodes, frequencies, window))
        });
        Self { model, tree, adapter, partition, sights, keep, tapes: Vec::new() }
    }

    /// The residual stream after the last block.
    pub fn forward(&mut self) -> Tensor {
        let ids = indices(self.tree.nodes.iter().map(|node| node.id as usize), self.model.device());
        let (mut stream, keep) = (self.partition.split(&no_grad(|| self.model.embed(&ids))), self.keep);
        for index in 0..self.model.blocks.len() {
            let finished = self.with_layer(index, |layer, attention| {
                self.partition.map(self.attend(layer, attention, stream), |_, mut tape| {
                    let output = layer.finish(&mut tape, true);
                    (output, tape.keep(keep))
                })
            });
            let tapes;
            (stream, tapes) = finished.into_iter().unzip();
            self.tapes.push(tapes);
        }
        self.partition.join(&stream)
    }

    /// From the gradient at what [`Self::forward`] gave, the gradient of `adapter`, flat like it.
    pub fn backward(mut self, upstream: &Tensor, adapter: &Adapter) -> Tensor {
        let mut total = Tensor::zeros([adapter.layout().parameters as i64], (Kind::Float, self.model.device()));
        let (mut upstream, again) = (self.partition.split(upstream), self.keep == Keep::Inputs);
        while let Some(mut tapes) = self.tapes.pop() {
            let (index, partition) = (self.tapes.len(), &self.partition);
            upstream = self.with_layer(index, |layer, attention| {
                if again {
                    tapes = self.attend(layer, attention, tapes.into_iter().map(Tape::into_input).collect());
                }
                let mut shares = partition.states::<Gradients>();
                let strips = tapes.iter_mut().zip(upstream);
                let (at_middle, at_mixed): (Vec<_>, Vec<_>) = partition
                    .map_with(&mut shares, strips, |gradients, _, (tape, upstream)| {
                        if again {
                            layer.finish(tape, false);
                        }
                        layer.finish_backward(tape, upstream, gradients)
                    })
                    .into_iter()
                    .unzip();
                let at_heads = attention.backward(&tapes, &at_mixed);
                let strips = tapes.into_iter().zip(at_middle);
                let at_input = partition.map_with(&mut shares, strips, |gradients, strip, (tape, at_middle)| {
                    let at_heads = attention.gather(&at_heads, strip);
                    layer.begin_backward(tape, attention.rotation(strip), at_heads, at_middle, gradients)
                });
                let pairs = Projection::ALL.into_iter().filter_map(|projection| adapter.pair_on(index, projection));
                Gradients::add_up(&partition.pool, &shares, pairs, floats_mut(&mut total));
                at_input
            });
        }
        total
    }

    /// Runs a block as far as attention's mixing of values, which alone needs other strips.
    fn attend(&self, layer: &Layer, attention: &Attention, inputs: Vec<Strip>) -> Vec<Tape> {
        let mut tapes = self.partition.map(inputs, |strip, input| layer.begin(input, attention.rotation(strip)));
        attention.forward(&mut tapes);
        tapes
    }

    /// Opens a block for `run`, which dequantizes it if need be.
    fn with_layer<T>(&self, index: usize, run: impl FnOnce(&Layer, &Attention) -> T) -> T {
        let (Block { norms, biases, .. }, architecture) = (&self.model.blocks[index], &self.model.architecture);
        let (matrices, isa) = (self.model.blocks[index].dense(architecture), self.partition.isa);
        let linears = Projection::ALL.map(|projection| {
            let (weight, bias) = (floats(&matrices[projection as usize]), biases[projection as usize].as_ref());
            let linear =
                Linear::new(isa, &self.partition.pool, weight, architecture.shape(projection), bias.map(floats));
            match self.adapter.and_then(|adapter| Some((adapter, adapter.pair_on(index, projection)?))) {
                Some((adapter, pair)) => linear.adapted(pair, floats(adapter.flat()), adapter.layout().scale() as f32),
                None => linear,
            }
        });
        let norms = std::array::from_fn(|norm| norms[norm].as_ref().map(floats));
        let attention = Attention { architecture, partition: &self.partition, sights: self.sights.get(index) };
        run(&Layer { isa, architecture, linears, norms }, &attention)
    }
}
