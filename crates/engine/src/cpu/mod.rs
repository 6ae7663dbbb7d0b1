//! The CPU backend: the transformer over the int8 kernels.

mod adapter;
mod attention;
mod block;
mod kv_cache;
mod linear;

use std::collections::HashMap;

use half::bf16;
use troupe_kernels::{self as kernels, Isa, Pool};
use troupe_model::{EMBEDDING, FINAL_NORM, LoraLayout, Norm, Projection, int8};

use self::{
    adapter::Adapter,
    attention::Attention,
    block::{Block, read_norm},
    kv_cache::KvCache,
    linear::{Linear, Rows, Scratch},
};
use crate::{AdapterId, Backend, Batch, BlockId, Choice, Draw, EngineError, Logits, Reference};

/// What the CPU backend may use.
#[derive(Clone, Copy, Debug)]
pub struct CpuOptions {
    /// Threads, the engine's own included.
    pub threads: usize,
    /// The most memory for keys and values. It is taken from the system only as it fills.
    pub kv_cache_bytes: usize,
    /// The kernels to run.
    pub isa: Isa,
}

/// One token of a pass.
struct Token<'a> {
    id: u32,
    position: usize,
    blocks: &'a [BlockId],
    adapter: &'a Adapter,
}

/// Buffers that passes reuse, each with a row for every token.
#[derive(Default)]
struct Activations {
    residual: Rows,
    /// In layers that see every position, and in those that slide.
    rotations: [Rows; 2],
    query: Rows,
    key: Rows,
    value: Rows,
    gate: Rows,
    up: Rows,
    /// An output that is normalized before it joins the residual stream.
    branch: Rows,
    logits: Rows,
    /// By key-value head, then by token.
    attended: Vec<f32>,
    scratch: Scratch,
}

/// Runs an int8 model with float adapters beside it. An adapter is never merged, because rounding the sum
/// to int8 would erase a step's update.
pub struct CpuBackend {
    model: int8::Model,
    blocks: Vec<Block>,
    final_norm: Vec<f32>,
    layout: LoraLayout,
    adapters: HashMap<AdapterId, Adapter>,
    cache: KvCache,
    activations: Activations,
    pool: Pool,
    isa: Isa,
}

impl CpuBackend {
    /// Prepares to run `model` with adapters of `layout`.
    pub fn new(model: int8::Model, layout: LoraLayout, options: CpuOptions) -> Result<Self, EngineError> {
        let architecture = model.architecture();
        Ok(Self {
            blocks: (0..architecture.layers).map(|layer| Block::new(&model, layer)).collect(),
            final_norm: read_norm(&model, FINAL_NORM, architecture.hidden),
            cache: KvCache::new(architecture, options.kv_cache_bytes)?,
            pool: Pool::new(options.threads)
                .map_err(|error| EngineError::Backend(format!("cannot start threads: {error}")))?,
            adapters: HashMap::new(),
            activations: Activations::default(),
            isa: options.isa,
            layout,
            model,
        })
    }
}

impl Backend for CpuBackend {
    fn blocks(&self) -> usize {
        self.cache.blocks()
    }

    fn vocab(&self) -> usize {
        self.model.architecture().vocab
    }

    fn adapter_parameters(&self) -> usize {
        self.layout.parameters
    }

    fn load_adapter(&mut self, id: AdapterId, values: &[bf16]) -> Result<(), EngineError> {
        self.adapters.insert(id, Adapter::new(&self.pool, &self.layout, values)?);
        Ok(())
    }

    fn unload_adapter(&mut self, id: AdapterId) {
        self.adapters.remove(&id);
    }

    fn forward(&mut self, batch: &Batch) -> Result<(), EngineError> {
        use Projection::{Down, Gate, Key, Output, Query, Up, Value};
        let Self { model, pool, cache, isa, .. } = self;
        let Activations { residual, rotations, query, key, value, gate, up, branch, logits, attended, scratch } =
            &mut self.activations;
        let (architecture, isa) = (model.architecture(), *isa);
        let (tokens, wanted) = arrange(batch, &self.adapters)?;

        residual.zero(tokens.len(), architecture.hidden);
        for (index, token) in tokens.iter().enumerate() {
            model.read_row(EMBEDDING, token.id as usize, residual.row_mut(index));
            if let Some(scale) = architecture.variant.embedding_scale {
                residual.row_mut(index).iter_mut().for_each(|value| *value *= scale);
            }
        }
        write_rotations(&tokens, &architecture.rope_frequencies, &mut rotations[0]);
        if let Some(window) = &architecture.variant.window {
            write_rotations(&tokens, &window.rope_frequencies, &mut rotations[1]);
        }

        let mut linear = Linear { isa, pool, model, tokens: &tokens, scratch };
        let norm = |input: &[f32], weight: Option<&[f32]>, out: &mut [f32]| {
            kernels::rms_norm(isa, input, weight.unwrap_or_default(), architecture.norm_epsilon, out);
        };
        for block in &self.blocks {
            let mut join = |linear: &mut Linear, projection, residual: &mut Rows, weight, input: RowWriter| {
                let Some(weight) = block.norm(weight) else { return linear.add(block, projection, residual, input) };
                linear.write(block, [(projection, &mut *branch)], input);
                let mut normed = vec![0.0; architecture.hidden];
                for row in 0..tokens.len() {
                    norm(branch.row(row), Some(weight), &mut normed);
                    residual.row_mut(row).iter_mut().zip(&normed).for_each(|(sum, value)| *sum += value);
                }
            };
            let window = architecture.window(block.index).map(|window| window.size);
            let rotations = &rotations[usize::from(window.is_some())];
            let attention = Attention { isa, pool, architecture, block, window, tokens: &tokens, rotations };

            let (outputs, weight) =
                ([(Query, &mut *query), (Key, &mut *key), (Value, &mut *value)], block.norm(Norm::AttentionInput));
            linear.write(block, outputs, |row, out| norm(residual.row(row), weight, out));
            attention.store(cache, key, value, batch.copies);
            attention.attend(cache, query, attended);
            join(&mut linear, Output, residual, Norm::AttentionOutput, &|row, out| {
                attention.gather(attended, row, out)
            });

            let (outputs, weight) = ([(Gate, &mut *gate), (Up, &mut *up)], block.norm(Norm::FeedForwardInput));
            linear.write(block, outputs, |row, out| norm(residual.row(row), weight, out));
            join(&mut linear, Down, residual, Norm::FeedForwardOutput, &|row, out| {
                kernels::gate(isa, architecture.variant.activation, gate.row(row), up.row(row), out);
            });
        }
        linear.head(wanted.len(), logits, |row, out| norm(residual.row(wanted[row]), Some(&self.final_norm), out));
        Ok(())
    }

    fn draw(&mut self, vocab: usize, choices: &[Choice]) -> Result<Vec<Option<Draw>>, EngineError> {
        Ok(self.logits().draw(vocab, choices))
    }
}

impl Reference for CpuBackend {
    fn logits(&self) -> Logits<'_> {
        Logits { values: self.activations.logits.values(), stride: self.activations.logits.stride() }
    }
}

/// Writes the row of an input that has the given index.
type RowWriter<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// For each token, the cosines of its position's angles and then their sines.
fn write_rotations(tokens: &[Token], frequencies: &[f32], out: &mut Rows) {
    out.zero(tokens.len(), 2 * frequencies.len());
    for (index, token) in tokens.iter().enumerate() {
        let (cos, sin) = out.row_mut(index).split_at_mut(frequencies.len());
        for ((cos, sin), frequency) in cos.iter_mut().zip(sin).zip(frequencies) {
            (*sin, *cos) = (token.position as f32 * frequency).sin_cos();
        }
    }
}

/// The batch's tokens, with neighbours sharing an adapter and a prefix where they can, so that both are read
/// once for several rows. Also the rows whose logits are wanted, in the batch's order.
fn arrange<'a>(
    batch: &Batch<'a>,
    adapters: &'a HashMap<AdapterId, Adapter>,
) -> Result<(Vec<Token<'a>>, Vec<usize>), EngineError> {
    let mut spans: Vec<_> = batch.spans.iter().enumerate().collect();
    spans.sort_by_key(|(_, span)| (span.adapter, span.blocks));
    let (mut tokens, mut wanted) = (Vec::new(), vec![None; spans.len()]);
    for (index, span) in spans {
        let adapter =
            adapters.get(&span.adapter).ok_or_else(|| EngineError::Backend("the policy is another engine's".into()))?;
        let positioned = span.tokens.iter().zip(span.start..);
        tokens.extend(positioned.map(|(&id, position)| Token { id, position, blocks: span.blocks, adapter }));
        wanted[index] = span.logits.then(|| tokens.len() - 1);
    }
    Ok((tokens, wanted.into_iter().flatten().collect()))
}
