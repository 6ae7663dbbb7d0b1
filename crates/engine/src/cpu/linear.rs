//! Projections in two phases: threads first split the rows, to prepare the input and apply the adapters' `A`, and then
//! split the outputs, so that each of the base model's weights, and of `B`, is read once for the whole pass.

use std::ops::Range;

use troupe_kernels::{Isa, Pool, QuantizedBlock, Strided, Sum, int8_gemm, quantize};
use troupe_model::{
    Architecture, LoraLayout, Stack, Table,
    int8::{BLOCK, PANEL},
};

use super::{Token, Weights, adapter::Adapter, rows::Rows};

/// The most rows that one task of the first phase takes.
const ROWS_PER_TASK: usize = 24;

const _: () = assert!(PANEL == BLOCK, "one padding serves a projection's input and its output");

/// A projection's input, in both forms, and what the adapters' `A` make of it for each target.
#[derive(Default)]
pub(super) struct Scratch {
    floats: Rows,
    quantized: Vec<QuantizedBlock>,
    inner: Rows,
}

/// One projection of a stack. Looking it up in every pass would keep the other threads waiting.
pub(super) struct Part {
    weight: String,
    pair: usize,
    shape: [usize; 2],
}

impl Part {
    /// Those of `layer`, by stack.
    pub fn stacks(architecture: &Architecture, layer: usize) -> Vec<Vec<Self>> {
        let part = |(projection, shape)| Self {
            weight: architecture.weight(layer, projection),
            pair: LoraLayout::index(layer, projection),
            shape,
        };
        Stack::ALL.iter().map(|&stack| architecture.parts(layer, stack).map(part).collect()).collect()
    }
}

/// One weight to apply, the index of the adapter's pair on it if there is one, and where the result goes.
struct Target<'a> {
    weight: &'a str,
    pair: Option<usize>,
    bias: &'a [f32],
    out: &'a mut Rows,
}

/// The projections of one pass. Each takes a function that writes one row of its input.
pub(super) struct Linear<'a> {
    pub isa: Isa,
    pub pool: &'a Pool,
    pub weights: &'a Weights,
    pub tokens: &'a [Token<'a>],
    pub scratch: &'a mut Scratch,
}

impl Linear<'_> {
    /// Overwrites an output for each of the stack's projections.
    pub fn write(
        &mut self,
        layer: usize,
        stack: Stack,
        outputs: &mut [Rows],
        input: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let (parts, tables) = (&self.weights.stacks[layer][stack as usize], &self.weights.tables[layer]);
        let mut biases = Table::BIASES.into_iter().filter(|_| stack == Stack::Mixer).map(|bias| tables.get(bias));
        let targets = parts.iter().zip(outputs).map(|(Part { weight, pair, shape }, out)| {
            out.reshape(self.tokens.len(), shape[0]);
            Target { weight, pair: Some(*pair), bias: biases.next().flatten().map_or(&[], Vec::as_slice), out }
        });
        self.project(parts[0].shape[1], targets.collect(), Sum::Overwrite, input);
    }

    /// Adds a stack of one projection to the residual stream.
    pub fn add(&mut self, layer: usize, stack: Stack, residual: &mut Rows, input: impl Fn(usize, &mut [f32]) + Sync) {
        let Part { weight, pair, shape } = &self.weights.stacks[layer][stack as usize][0];
        self.project(shape[1], vec![Target { weight, pair: Some(*pair), bias: &[], out: residual }], Sum::Add, input);
    }

    /// Projects `rows` rows to the vocabulary.
    pub fn head(&mut self, rows: usize, out: &mut Rows, input: impl Fn(usize, &mut [f32]) + Sync) {
        let architecture = self.weights.model.architecture();
        out.reshape(rows, architecture.vocab);
        if rows > 0 {
            self.project(
                architecture.hidden,
                vec![Target { weight: architecture.head(), pair: None, bias: &[], out }],
                Sum::Overwrite,
                input,
            );
        }
    }

    fn project(&mut self, width: usize, targets: Vec<Target>, sum: Sum, input: impl Fn(usize, &mut [f32]) + Sync) {
        let (isa, tokens, rows) = (self.isa, self.tokens, targets[0].out.count());
        let Scratch { floats, quantized, inner } = &mut *self.scratch;
        let rank = tokens[0].adapter.width();
        floats.reshape(rows, width);
        inner.reshape(rows, targets.len() * rank);
        let (stride, inner_stride, blocks) = (floats.stride(), inner.stride(), QuantizedBlock::in_row(width));
        quantized.resize(quantized.len().max(rows * blocks), bytemuck::Zeroable::zeroed());
        let quantized = &mut quantized[..rows * blocks];

        let size = rows.div_ceil(self.pool.threads() * rows.div_ceil(self.pool.threads() * ROWS_PER_TASK));
        let inputs = floats.values_mut().chunks_mut(size * stride).zip(quantized.chunks_mut(size * blocks));
        let tasks = inputs.zip(inner.values_mut().chunks_mut(size * inner_stride)).zip((0..).step_by(size));
        self.pool.for_each(tasks, |(((floats, quantized), inner), first)| {
            for (row, floats) in (first..).zip(floats.chunks_mut(stride)) {
                input(row, &mut floats[..width]);
                floats[width..].fill(0.0);
            }
            for (index, pair) in targets.iter().enumerate().filter_map(|(index, target)| Some((index, target.pair?))) {
                for (adapter, run) in by_adapter(&tokens[first..][..floats.len() / stride]) {
                    let inner = Strided(&mut inner[run.start * inner_stride + index * rank..], inner_stride);
                    adapter.reduce(isa, pair, run.len(), Strided(&floats[run.start * stride..], stride), inner);
                }
            }
            floats.chunks_mut(stride).zip(quantized.chunks_mut(blocks)).for_each(|(row, out)| quantize(isa, row, out));
        });

        let (terms, products): (Vec<_>, Vec<_>) = targets
            .into_iter()
            .map(|Target { weight, pair, bias, out }| {
                ((pair, bias), (self.weights.model.matrix(weight), out.values_mut()))
            })
            .unzip();
        let start = |index: usize, rows: Range<usize>, panel: usize, out: &mut [f32]| {
            let (pair, bias) = terms[index];
            if let Some(bias) = bias.chunks(PANEL).nth(panel) {
                out.chunks_mut(PANEL).for_each(|out| out[..bias.len()].copy_from_slice(bias));
            }
            let Some(pair) = pair else { return };
            for (adapter, run) in by_adapter(&tokens[rows.clone()]) {
                let inner = &inner.values()[(rows.start + run.start) * inner_stride + index * rank..];
                adapter.expand(
                    isa,
                    (pair, panel),
                    Strided(inner, inner_stride),
                    &mut out[run.start * PANEL..run.end * PANEL],
                );
            }
        };
        int8_gemm(isa, self.pool, quantized, products, (&start, sum));
    }
}

/// Each run of `tokens` that has one adapter.
fn by_adapter<'a>(tokens: &'a [Token]) -> impl Iterator<Item = (&'a Adapter, Range<usize>)> {
    tokens.chunk_by(|a, b| std::ptr::eq(a.adapter, b.adapter)).scan(0, |end, run| {
        *end += run.len();
        Some((run[0].adapter, *end - run.len()..*end))
    })
}
