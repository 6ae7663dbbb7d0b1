//! The CPU backend: the transformer over the int8 kernels.

mod adapter;
mod attention;
mod delta;
mod kv_cache;
mod linear;
mod pass;
mod rows;

use std::{collections::HashMap, io, sync::Arc};

use half::bf16;
use troupe_kernels::{Isa, Pool};
use troupe_model::{Architecture, HostTable, LoraLayout, ModelError, Table, Tables, WeightSource, int8};

use self::{
    adapter::Adapter,
    attention::Writes,
    delta::{Run, StateCache},
    kv_cache::KvCache,
    linear::Part,
    pass::{Activations, Pass},
};
use crate::{
    AdapterId, BLOCK_TOKENS, Backend, Batch, BlockId, CacheCost, Choice, Draw, EngineError, Logits, Reference,
};

/// What the CPU backend may use.
#[derive(Clone, Copy, Debug)]
pub struct CpuOptions {
    /// Threads, the engine's own included.
    pub threads: usize,
    /// The most memory for keys, values and recurrent states. It is taken from the system only as it fills.
    pub kv_cache_bytes: usize,
    /// The kernels to run.
    pub isa: Isa,
}

/// One token of a pass.
#[derive(Clone, Copy)]
struct Token<'a> {
    id: u32,
    position: usize,
    blocks: &'a [BlockId],
    adapter: &'a Adapter,
}

/// The model, with its small weights in float32.
struct Weights {
    model: int8::Model,
    tables: Vec<Tables<Vec<f32>>>,
    /// By layer, then by stack.
    stacks: Vec<Vec<Vec<Part>>>,
    final_norm: Vec<f32>,
    layer_inputs: Option<HostTable>,
}

impl Weights {
    fn new(model: int8::Model) -> Result<Self, ModelError> {
        let tables_of = |layer| {
            let delta = model.architecture().mixer(layer).delta();
            Ok(model.tables_of(layer)?.map(|table, values| match delta {
                Some(shape) if table == Table::Taps => delta::taps_by_cell(shape, values),
                _ => values.clone(),
            }))
        };
        let layers = 0..model.architecture().layers.len();
        let tables = layers.clone().map(tables_of).collect::<Result<_, _>>()?;
        let stacks = layers.map(|layer| Part::stacks(model.architecture(), layer)).collect();
        Ok(Self { tables, stacks, final_norm: model.final_norm()?, layer_inputs: model.layer_inputs()?, model })
    }
}

/// Runs an int8 model with float adapters beside it. An adapter is never merged, because rounding the sum
/// to int8 would erase a step's update.
pub struct CpuBackend {
    weights: Weights,
    layout: LoraLayout,
    adapters: HashMap<AdapterId, Adapter>,
    cache: KvCache,
    states: StateCache,
    activations: Activations,
    pool: Arc<Pool>,
    isa: Isa,
}

impl CpuBackend {
    /// Prepares to run `model` with adapters of `layout`.
    pub fn new(model: int8::Model, layout: LoraLayout, options: CpuOptions) -> Result<Self, EngineError> {
        let (architecture, bytes) = (model.architecture(), options.kv_cache_bytes);
        let cost = Self::cache_cost(architecture);
        Ok(Self {
            cache: KvCache::new(architecture, cost.blocks(bytes))?,
            states: StateCache::new(architecture, cost.states(bytes))?,
            pool: Pool::new(options.threads)
                .map(Arc::new)
                .map_err(|error| EngineError::Backend(format!("cannot start threads: {error}")))?,
            adapters: HashMap::new(),
            activations: Activations::default(),
            isa: options.isa,
            layout,
            weights: Weights::new(model).map_err(|error| EngineError::Backend(error.to_string()))?,
        })
    }

    /// What its cache takes for a model.
    pub fn cache_cost(architecture: &Architecture) -> CacheCost {
        let state = size_of::<f32>() * delta::state_before(architecture, architecture.layers.len());
        CacheCost { state, ..CacheCost::new(architecture, |width| 2 * kv_cache::block_len(width) / BLOCK_TOKENS) }
    }
}

impl Backend for CpuBackend {
    fn blocks(&self) -> usize {
        self.cache.blocks()
    }

    fn states(&self) -> usize {
        self.states.count
    }

    fn vocab(&self) -> usize {
        self.weights.model.architecture().vocab
    }

    fn adapter_parameters(&self) -> usize {
        self.layout.parameters
    }

    fn grammar_pool(&self) -> io::Result<Arc<Pool>> {
        Ok(Arc::clone(&self.pool))
    }

    fn load_adapter(&mut self, id: AdapterId, values: &[bf16]) -> Result<(), EngineError> {
        self.adapters.insert(id, Adapter::new(&self.pool, &self.layout, values)?);
        Ok(())
    }

    fn unload_adapter(&mut self, id: AdapterId) {
        self.adapters.remove(&id);
    }

    fn forward(&mut self, batch: &Batch) -> Result<(), EngineError> {
        let Self { weights, pool, cache, states, activations, adapters, isa, .. } = self;
        let (tokens, runs, wanted) = arrange(batch, adapters)?;
        let writes = Writes::new(&tokens, batch.copies);
        let pass = Pass { isa: *isa, pool, weights, tokens: &tokens, runs: &runs, writes: &writes };
        pass.run((cache, states), &wanted, activations);
        Ok(())
    }

    fn draw(&mut self, vocab: usize, choices: &[Choice]) -> Result<Vec<Option<Draw>>, EngineError> {
        Ok(self.logits().draw_on(&self.pool, vocab, choices))
    }
}

impl Reference for CpuBackend {
    fn logits(&self) -> Logits<'_> {
        Logits { values: self.activations.logits.values(), stride: self.activations.logits.stride() }
    }
}

/// A batch's tokens, each span's rows, and in the batch's order the rows whose logits are wanted.
type Arranged<'a> = (Vec<Token<'a>>, Vec<Run>, Vec<usize>);

/// Neighbours share an adapter and a prefix where they can, so that both are read once for several rows.
fn arrange<'a>(batch: &Batch<'a>, adapters: &'a HashMap<AdapterId, Adapter>) -> Result<Arranged<'a>, EngineError> {
    let mut spans: Vec<_> = batch.spans.iter().enumerate().collect();
    spans.sort_by_key(|(_, span)| (span.adapter, span.blocks));
    let (mut tokens, mut runs, mut wanted) = (Vec::new(), Vec::new(), vec![None; spans.len()]);
    for (index, span) in spans {
        let adapter =
            adapters.get(&span.adapter).ok_or_else(|| EngineError::Backend("the policy is another engine's".into()))?;
        runs.push((tokens.len()..tokens.len() + span.tokens.len(), span.state));
        let positioned = span.tokens.iter().zip(span.start..);
        tokens.extend(positioned.map(|(&id, position)| Token { id, position, blocks: span.blocks, adapter }));
        wanted[index] = span.logits.then(|| tokens.len() - 1);
    }
    Ok((tokens, runs, wanted.into_iter().flatten().collect()))
}
