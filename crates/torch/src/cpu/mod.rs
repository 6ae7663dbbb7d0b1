//! A pass over a prefix tree on Troupe's own float32 kernels, for a CPU.
//!
//! It computes what [`crate::plain`] does, with the gradient written out by hand. Autograd spends as long between a small
//! model's products as in them: it repacks the weights for each, keeps twice the activations, and wakes every thread
//! for every operation. Here a thread takes a strip of tokens through half a block while the strip is in its cache.
//! Of the mixers it knows [simple attention](simple_attention) and Gated DeltaNet, and leaves any other's core to autograd.

mod attention;
mod ending;
mod head;
mod layer;
mod memory;
mod partition;
mod projection;

use std::{collections::BTreeSet, ops::Range};

use tch::{Kind, Tensor};
use troupe_kernels::{DeltaNet, Forest, Isa, Strip};
use troupe_model::{Branch, Stack};

pub(crate) use self::head::normalize;
use self::{
    attention::{Attention, Sight},
    ending::Ending,
    layer::{Layer, Tape},
    memory::{floats, floats_mut},
    partition::Partition,
    projection::{Gradients, Linear},
};
use crate::{
    Adapter, Backward, PrefixTree, Target, Transformer, block::Dense, cores::simple_attention, delta, plain::Plain,
};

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

/// What is kept of one.
#[derive(Default)]
struct Kept {
    /// By strip, of its first part and of its second.
    tapes: Vec<Tape>,
    endings: Vec<Option<Tape>>,
    /// In place of those.
    inputs: Vec<Strip>,
    /// What its mixer's core took, unless that is simple attention.
    parts: Vec<Tensor>,
    /// The residual stream before its [`Branch::Input`], which autograd has too.
    before_input: Option<Tensor>,
}

pub(crate) struct Pass<'a> {
    model: &'a Transformer,
    adapter: Option<&'a Adapter>,
    plain: Plain<'a>,
    partition: Partition,
    /// The nodes whose output is read, with their own partition.
    read: (Vec<usize>, Partition),
    /// For each kind of mixer that is simple attention, and each strip.
    sights: Vec<Vec<Sight>>,
    /// Of a [`Forest`].
    parents: Vec<Option<usize>>,
    chunks: Vec<Range<usize>>,
    keep: Keep,
    kept: Vec<Kept>,
}

impl<'a> Pass<'a> {
    pub fn new(
        model: &'a Transformer,
        (tree, targets): (&'a PrefixTree, &[Target]),
        adapter: Option<&'a Adapter>,
        isa: Isa,
        keep: Keep,
    ) -> Self {
        let (partition, architecture) = (Partition::new(tree.tokens(), isa), &model.architecture);
        let mut sights = Vec::from_iter(architecture.mixers.iter().map(|_| Vec::new()));
        for (index, layer) in architecture.layers.iter().enumerate() {
            if let Some(shape) = simple_attention(architecture, index).filter(|_| sights[layer.kind].is_empty()) {
                sights[layer.kind] =
                    partition.map(&partition.strips, |_, nodes| Sight::new(tree, &partition.strips, nodes, shape));
            }
        }
        let plain = Plain::new(model, tree, adapter, Backward::default());
        let (parents, chunks) = (tree.nodes.iter().map(|node| node.parent).collect(), delta::spans(tree));
        let read = BTreeSet::from_iter(targets.iter().map(|target| target.node));
        let read = (Vec::from_iter(read.iter().copied()), Partition::new(read.len(), isa));
        Self { model, adapter, plain, partition, read, sights, parents, chunks, keep, kept: Vec::new() }
    }

    /// The residual stream after the last block, at the targets' nodes. Like the next, it must be called with no graph being made.
    pub fn forward(&mut self) -> Tensor {
        let (embedded, keep, partition) = (self.plain.embed(), self.keep, &self.partition);
        self.plain.begin(&self.model.blocks[0], &embedded);
        let mut stream = partition.split(&embedded);
        for (index, block) in self.model.blocks.iter().enumerate() {
            let mut kept = Kept::default();
            stream = self.with_layer(index, |layer, attention| {
                let ((tapes, parts), ending) = (self.mix(index, layer, attention, stream), self.ending(index));
                let finished = ending.with_inputs(&tapes, |inputs| {
                    ending.partition.map(inputs, |_, inputs| {
                        let (output, tape) = layer.finish(inputs, true);
                        (output, (keep == Keep::Activations).then_some(tape))
                    })
                });
                let (outputs, endings): (Vec<_>, Vec<_>) = finished.into_iter().unzip();
                match keep {
                    Keep::Nothing => {}
                    Keep::Inputs => kept.inputs = tapes.into_iter().map(Tape::into_input).collect(),
                    Keep::Activations => (kept.tapes, kept.parts) = (tapes, parts),
                }
                kept.endings = endings;
                ending.widen(outputs)
            });
            if self.model.architecture.variant.layer_inputs.is_some() {
                let before = partition.join(&stream);
                stream = partition.split(&self.plain.branch(block, (index, Branch::Input), &before));
                kept.before_input = (keep != Keep::Nothing).then_some(before);
            }
            self.kept.push(kept);
        }
        partition.join(&stream)
    }

    /// From the gradient at what [`Self::forward`] gave, the gradient of `adapter`, flat like it.
    pub fn backward(mut self, upstream: &Tensor, adapter: &Adapter) -> Tensor {
        let mut total = Tensor::zeros([adapter.layout().parameters as i64], (Kind::Float, self.model.device()));
        let (mut upstream, again) = (self.partition.split(upstream), self.keep == Keep::Inputs);
        while let Some(Kept { mut tapes, endings, inputs, mut parts, before_input }) = self.kept.pop() {
            let (index, partition) = (self.kept.len(), &self.partition);
            if let Some(before) = before_input {
                let at = (index, Branch::Input);
                upstream =
                    partition.split(&self.plain.branch_backward(at, &before, &partition.join(&upstream), &total));
            }
            upstream = self.with_layer(index, |layer, attention| {
                if again {
                    (tapes, parts) = self.mix(index, layer, attention, inputs);
                }
                let ending = self.ending(index);
                let (mut shares, upstream) = (ending.partition.states::<Gradients>(), ending.narrow(upstream));
                let finished = ending.with_inputs(&tapes, |inputs| {
                    let strips = inputs.into_iter().zip(endings).zip(upstream);
                    ending.partition.map_with(&mut shares, strips, |gradients, _, ((inputs, tape), upstream)| {
                        let tape = tape.unwrap_or_else(|| layer.finish(inputs, false).1);
                        layer.finish_backward((inputs[1], tape), &upstream, gradients)
                    })
                });
                let [at_middle, at_mixed] = <[_; 2]>::from(finished.into_iter().unzip()).map(|it| ending.widen(it));
                let at_heads = attention.map(|attention| (attention, attention.backward(&tapes, &at_mixed)));
                if attention.is_none() {
                    for part in self.core_backward((index, layer), &parts, &partition.join(&at_mixed)) {
                        tapes.iter_mut().zip(partition.split(&part)).for_each(|(tape, strip)| tape.heads.push(strip));
                    }
                }
                let strips = tapes.into_iter().zip(at_middle);
                let mut first_shares = partition.states();
                let at_input =
                    partition.map_with(&mut first_shares, strips, |gradients, strip, (mut tape, at_middle)| {
                        if let Some((attention, at_heads)) = &at_heads {
                            tape.heads = layer.rotate_backward(
                                &tape,
                                attention.rotation(strip),
                                attention.gather(at_heads, strip),
                            );
                        }
                        layer.begin_backward(tape, at_middle, gradients)
                    });
                shares.append(&mut first_shares);
                let pairs = adapter.layout().pairs.iter().filter(|pair| pair.layer == index);
                Gradients::add_up(&partition.pool, &shares, pairs, floats_mut(&mut total));
                at_input
            });
        }
        self.plain.end(&total);
        total
    }

    fn ending(&self, index: usize) -> Ending<'_> {
        // A branch that autograd adds after it takes every token.
        let is_last = index + 1 == self.model.blocks.len() && self.model.architecture.variant.layer_inputs.is_none();
        let (nodes, partition) = &self.read;
        Ending::new(&self.partition, is_last.then_some((nodes, partition)))
    }

    /// Runs a block as far as its mixer's core, which alone needs other strips. Also gives [`Kept::parts`].
    fn mix(
        &self,
        index: usize,
        layer: &Layer,
        attention: Option<&Attention>,
        inputs: Vec<Strip>,
    ) -> (Vec<Tape>, Vec<Tensor>) {
        let partition = &self.partition;
        let mut tapes =
            partition.map(inputs, |strip, input| layer.begin(input, attention.map(|it| it.rotation(strip))));
        if let Some(attention) = attention {
            attention.forward(&mut tapes);
            return (tapes, Vec::new());
        }
        let mut part = |_| partition.join(&Vec::from_iter(tapes.iter_mut().map(|tape| tape.heads.remove(0))));
        let parts = Vec::from_iter((0..layer.inlet.len()).map(&mut part));
        tapes
            .iter_mut()
            .zip(partition.split(&self.core((index, layer), &parts)))
            .for_each(|(tape, mixed)| tape.mixed = mixed);
        (tapes, parts)
    }

    /// A mixer's core that takes whole rows.
    fn core(&self, (index, layer): (usize, &Layer), parts: &[Tensor]) -> Tensor {
        let Some(net) = self.delta((index, layer), parts) else { return self.plain.mix(index, parts) };
        let shape = [self.parents.len(), layer.architecture.stacked_shape(index, Stack::Mixed)[1]];
        let mut mixed = Tensor::empty(shape.map(|size| size as i64), (Kind::Float, self.model.device()));
        net.forward(floats_mut(&mut mixed));
        mixed
    }

    fn core_backward(&self, at: (usize, &Layer), parts: &[Tensor], upstream: &Tensor) -> Vec<Tensor> {
        let Some(net) = self.delta(at, parts) else { return self.plain.mix_backward(at.0, parts, upstream) };
        let mut gradients = [0, 1, 2, 3].map(|part| parts[part].empty_like());
        net.backward(floats(upstream), gradients.each_mut().map(floats_mut));
        gradients.into()
    }

    fn delta<'b>(&'b self, (index, layer): (usize, &'b Layer), parts: &'b [Tensor]) -> Option<DeltaNet<'b>> {
        Some(DeltaNet {
            shape: layer.architecture.mixer(index).delta()?,
            isa: layer.isa,
            pool: &self.partition.pool,
            tables: &layer.norms,
            epsilon: layer.architecture.norm_epsilon,
            forest: Forest { parents: &self.parents, chunks: &self.chunks },
            parts: [0, 1, 2, 3].map(|part| floats(&parts[part])),
        })
    }

    /// Opens a block for `run`, which dequantizes it if need be.
    fn with_layer<T>(&self, index: usize, run: impl FnOnce(&Layer, Option<&Attention>) -> T) -> T {
        let (block, architecture, partition) = (&self.model.blocks[index], &self.model.architecture, &self.partition);
        let stacks =
            [Branch::Mixer, Branch::FeedForward].map(|it| it.stacks().map(|it| block.dense((architecture, index), it)));
        let [[inlet, outlet], [gate_up, down]] = stacks.each_ref().map(|stacks| {
            stacks.each_ref().map(|stack| {
                Vec::from_iter(stack.iter().map(|Dense { projection, matrix, bias }| {
                    let linear = Linear::new(
                        partition,
                        *projection,
                        (floats(matrix), matrix.size()[1] as usize),
                        bias.as_ref().map(floats),
                    );
                    match self.adapter.and_then(|adapter| Some((adapter, adapter.pair_on(index, *projection)?))) {
                        Some((adapter, pair)) => {
                            linear.adapted(pair, floats(adapter.flat()), adapter.layout().scale() as f32)
                        }
                        None => linear,
                    }
                }))
            })
        });
        let sights = &self.sights[architecture.layers[index].kind];
        let attention = simple_attention(architecture, index).map(|shape| Attention { shape, partition, sights });
        let norms = block.tables.map(|_, table| floats(table));
        run(&Layer { isa: partition.isa, architecture, inlet, outlet, gate_up, down, norms }, attention.as_ref())
    }
}
