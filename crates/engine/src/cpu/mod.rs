//! The CPU backend: the transformer over the int8 kernels.

mod adapter;
mod attention;
mod kv_cache;
mod linear;

use std::collections::HashMap;

use half::bf16;
use troupe_model::{Architecture, EMBEDDING, FINAL_NORM, LoraLayout, Projection, int8};

use self::{
    adapter::Adapter,
    attention::Attention,
    kv_cache::KvCache,
    linear::{Linear, Rows, Scratch},
};
use crate::{
    AdapterId, Backend, Batch, BlockId, EngineError, Logits,
    kernels::{self, Isa, Pool},
};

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
    rotations: Rows,
    query: Rows,
    key: Rows,
    value: Rows,
    gate: Rows,
    up: Rows,
    logits: Rows,
    /// By key-value head, then by token.
    attended: Vec<f32>,
    scratch: Scratch,
}

/// Runs an int8 model with float adapters beside it. An adapter is never merged, because rounding the sum
/// to int8 would erase a step's update.
pub struct CpuBackend {
    model: int8::Model,
    block_norms: Vec<[Vec<f32>; 2]>,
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
        let norm = |name: &str| {
            let mut weight = vec![0.0; architecture.hidden];
            model.read_row(name, 0, &mut weight);
            weight
        };
        Ok(Self {
            block_norms: (0..architecture.layers)
                .map(|layer| Architecture::block_norms(layer).map(|name| norm(&name)))
                .collect(),
            final_norm: norm(FINAL_NORM),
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

    fn load_adapter(&mut self, id: AdapterId, values: &[bf16]) -> Result<(), EngineError> {
        self.adapters.insert(id, Adapter::new(&self.pool, &self.layout, values)?);
        Ok(())
    }

    fn unload_adapter(&mut self, id: AdapterId) {
        self.adapters.remove(&id);
    }

    fn forward(&mut self, batch: &Batch) -> Result<Logits<'_>, EngineError> {
        use Projection::{Down, Gate, Key, Output, Query, Up, Value};
        let Self { model, pool, cache, isa, .. } = self;
        let Activations { residual, rotations, query, key, value, gate, up, logits, attended, scratch } =
            &mut self.activations;
        let (architecture, isa) = (model.architecture(), *isa);
        let (tokens, wanted) = arrange(batch, &self.adapters)?;

        residual.zero(tokens.len(), architecture.hidden);
        rotations.zero(tokens.len(), architecture.head_dim);
        for (index, token) in tokens.iter().enumerate() {
            model.read_row(EMBEDDING, token.id as usize, residual.row_mut(index));
            let (cos, sin) = rotations.row_mut(index).split_at_mut(architecture.head_dim / 2);
            for ((cos, sin), frequency) in cos.iter_mut().zip(sin).zip(&architecture.rope_frequencies) {
                (*sin, *cos) = (token.position as f32 * frequency).sin_cos();
            }
        }

        let mut linear = Linear { isa, pool, model, tokens: &tokens, scratch };
        let attention = Attention { isa, pool, architecture, tokens: &tokens, rotations };
        let norm = |input: &[f32], weight: &[f32], out: &mut [f32]| {
            kernels::rms_norm(isa, input, weight, architecture.norm_epsilon, out);
        };
        for (layer, [attention_norm, feed_forward_norm]) in self.block_norms.iter().enumerate() {
            let outputs = [(Query, &mut *query), (Key, &mut *key), (Value, &mut *value)];
            linear.write(layer, outputs, |row, out| norm(residual.row(row), attention_norm, out));
            attention.store(cache, layer, key, value, batch.copies);
            attention.attend(cache, layer, query, attended);
            linear.add(layer, Output, residual, |row, out| attention.gather(attended, row, out));

            let outputs = [(Gate, &mut *gate), (Up, &mut *up)];
            linear.write(layer, outputs, |row, out| norm(residual.row(row), feed_forward_norm, out));
            linear.add(layer, Down, residual, |row, out| kernels::silu_gate(isa, gate.row(row), up.row(row), out));
        }
        linear.head(wanted.len(), logits, |row, out| norm(residual.row(wanted[row]), &self.final_norm, out));
        Ok(Logits { values: logits.values(), stride: logits.stride() })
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
