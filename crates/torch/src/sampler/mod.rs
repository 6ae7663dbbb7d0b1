//! The engine's backend on libtorch: the plain way to sample on a GPU, and what the tuned one is checked against.
//!
//! libtorch chooses its kernels by shape, so unlike the CPU backend's, these logits vary in their last bits with
//! what shares a batch.

mod paged;

use std::collections::HashMap;

use half::bf16;
use tch::{Kind, Tensor};
use troupe_engine::{
    AdapterId, BLOCK_TOKENS, Backend, Batch, CacheCost, Choice, Draw, EngineError, Logits, Reference, Span,
    check_adapter,
};
use troupe_model::{Architecture, LoraLayout, Precision};

use self::paged::{Cache, Paged};
pub(crate) use self::paged::{GATHERED_POSITIONS, GATHERED_STATES};
use crate::{Adapter, Transformer, indices, memory, to_vec, weight};

/// A GPU needs many more tokens than a CPU before launching kernels stops being the larger cost.
pub(crate) const GPU_PASS_TOKENS: usize = 2048;
const CPU_PASS_TOKENS: usize = 256;
/// Rows of the vocabulary projection that are widened at once.
pub(crate) const HEAD_ROWS: i64 = 16_384;

/// Samples from a [`Transformer`], which may be the one that a learner trains on.
pub struct TorchBackend {
    model: Transformer,
    layout: LoraLayout,
    adapters: HashMap<AdapterId, Adapter>,
    blocks: usize,
    cache: Cache,
    logits: Vec<f32>,
}

impl TorchBackend {
    /// Prepares to run `model` with adapters of `layout`, and takes `kv_cache_bytes` of the device's memory.
    pub fn new(model: Transformer, layout: LoraLayout, kv_cache_bytes: usize) -> Result<Self, EngineError> {
        let (architecture, kind) = (model.architecture(), weight::kind(model.precision()));
        let cost = Self::cache_cost(architecture, model.precision());
        let reserve = |shape: &[usize], kind| {
            let refusal = |_| format!("cannot reserve {} MiB for the KV cache; give it less", kv_cache_bytes >> 20);
            let shape = Vec::from_iter(shape.iter().map(|&size| size as i64));
            Tensor::f_empty(shape, (kind, model.device())).map_err(refusal).map_err(EngineError::Backend)
        };
        let blocks = cost.blocks(kv_cache_bytes);
        let heads = |layer| {
            architecture.cached(layer).map(|it| reserve(&[blocks * BLOCK_TOKENS, 2, it.kv_heads, it.head_dim], kind))
        };
        let cache = Cache {
            heads: (0..architecture.layers.len()).map(|layer| heads(layer).transpose()).collect::<Result<_, _>>()?,
            states: reserve(&[cost.states(kv_cache_bytes), architecture.state()], Kind::Float)?,
        };
        Ok(Self { model, layout, adapters: HashMap::new(), blocks, cache, logits: Vec::new() })
    }

    /// What its cache takes for a model that computes in `precision`.
    pub fn cache_cost(architecture: &Architecture, precision: Precision) -> CacheCost {
        CacheCost::new(architecture, |width| 2 * width * precision.size())
    }

    fn run(&self, batch: &Batch) -> Result<Vec<f32>, EngineError> {
        let (model, device) = (&self.model, self.model.device());
        // Spans of one adapter share its products, and those of one length share a call of attention.
        let mut order: Vec<usize> = (0..batch.spans.len()).collect();
        order.sort_by_key(|&index| {
            (batch.spans[index].adapter, batch.spans[index].tokens.len(), batch.spans[index].start)
        });
        let spans: Vec<&Span> = order.iter().map(|&index| &batch.spans[index]).collect();
        let (mut adapters, mut counts) = (Vec::new(), Vec::new());
        for run in spans.chunk_by(|a, b| a.adapter == b.adapter) {
            let foreign = || EngineError::Backend("the policy is another engine's".into());
            adapters.push(self.adapters.get(&run[0].adapter).ok_or_else(foreign)?);
            counts.push(run.iter().map(|span| span.tokens.len() as i64).sum::<i64>());
        }

        let (architecture, ids) = (model.architecture(), || spans.iter().flat_map(|span| span.tokens).copied());
        let options = (weight::kind(model.precision()), device);
        let mut paged = Paged::new(&spans, &batch.copied_slots(), (architecture, &self.cache), options);
        let mut residual = model.embed(&indices(ids().map(|id| id as usize), device));
        for (layer, block) in model.blocks.iter().enumerate() {
            let adapt = |projection, output: Tensor, input: &Tensor| match &adapters[..] {
                [adapter] => adapter.add_to(output, input, (layer, projection), (0.0, 0)),
                _ => {
                    let parts = output.split_with_sizes(&counts, 0).into_iter().zip(input.split_with_sizes(&counts, 0));
                    let adapted = adapters.iter().zip(parts).map(|(adapter, (output, input))| {
                        adapter.add_to(output, &input, (layer, projection), (0.0, 0))
                    });
                    Tensor::cat(&adapted.collect::<Vec<_>>(), 0)
                }
            };
            if layer == 0 {
                paged.inputs = model.inputs(block, ids(), &residual, &adapt);
            }
            for &branch in architecture.branches() {
                let core = |parts: &[Tensor]| block.core((architecture, layer), branch, parts, &paged);
                residual = block.open((architecture, layer), branch, &adapt).run(&residual, core);
            }
        }

        let (mut last_rows, mut rows) = (vec![None; spans.len()], 0);
        for (span, &index) in spans.iter().zip(&order) {
            rows += span.tokens.len();
            last_rows[index] = span.logits.then_some(rows - 1);
        }
        let hidden = model.finish(&residual.index_select(0, &indices(last_rows.into_iter().flatten(), device)));
        // In float32, as the learner scores them: bfloat16 would round logits to eighths, and tie the best tokens.
        let logits: Vec<_> =
            model.head.split(HEAD_ROWS, 0).iter().map(|rows| hidden.mm(&rows.to_kind(Kind::Float).tr())).collect();
        Ok(to_vec(&model.capped(Tensor::cat(&logits, 1))))
    }
}

impl Backend for TorchBackend {
    fn blocks(&self) -> usize {
        self.blocks
    }

    fn states(&self) -> usize {
        self.cache.states.size()[0] as usize
    }

    fn vocab(&self) -> usize {
        self.model.architecture().vocab
    }

    fn pass_tokens(&self) -> usize {
        if self.model.device().is_cuda() { GPU_PASS_TOKENS } else { CPU_PASS_TOKENS }
    }

    fn adapter_parameters(&self) -> usize {
        self.layout.parameters
    }

    fn load_adapter(&mut self, id: AdapterId, values: &[bf16]) -> Result<(), EngineError> {
        check_adapter(&self.layout, values)?;
        let flat = Tensor::from_data_size(bytemuck::cast_slice(values), &[values.len() as i64], Kind::BFloat16);
        let flat = memory::within(|| flat.to(self.model.device()).to_kind(Kind::Float)).map_err(exhausted)?;
        self.adapters.insert(id, Adapter::from_flat(self.layout.clone(), flat));
        Ok(())
    }

    fn unload_adapter(&mut self, id: AdapterId) {
        self.adapters.remove(&id);
    }

    fn forward(&mut self, batch: &Batch) -> Result<(), EngineError> {
        self.logits = memory::within(|| tch::no_grad(|| self.run(batch))).map_err(exhausted)??;
        Ok(())
    }

    fn draw(&mut self, vocab: usize, choices: &[Choice]) -> Result<Vec<Option<Draw>>, EngineError> {
        Ok(self.logits().draw(vocab, choices))
    }
}

impl Reference for TorchBackend {
    fn logits(&self) -> Logits<'_> {
        Logits { values: &self.logits, stride: self.vocab() }
    }
}

fn exhausted(error: memory::OutOfMemory) -> EngineError {
    EngineError::Backend(format!("{error} while sampling; give the KV cache less"))
}
