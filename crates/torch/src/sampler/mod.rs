//! The engine's backend on libtorch: the plain way to sample on a GPU, and what the tuned one is checked against.
//!
//! libtorch chooses its kernels by shape, so unlike the CPU backend's, these logits vary in their last bits with
//! what shares a batch.

mod paged;

use std::collections::HashMap;

use half::bf16;
use tch::{Kind, Tensor};
use troupe_engine::{
    AdapterId, BLOCK_TOKENS, Backend, Batch, Choice, Draw, EngineError, Logits, Reference, Span, check_adapter,
};
use troupe_model::LoraLayout;

pub(crate) use self::paged::GATHERED_POSITIONS;
use self::paged::PagedAttention;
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
    /// By layer, slot, key or value, and head. A slot is read only after it is written, so it starts uninitialized.
    cache: Tensor,
    logits: Vec<f32>,
}

impl TorchBackend {
    /// Prepares to run `model` with adapters of `layout`, and takes `kv_cache_bytes` of the device's memory.
    pub fn new(model: Transformer, layout: LoraLayout, kv_cache_bytes: usize) -> Result<Self, EngineError> {
        let architecture = model.architecture();
        let blocks = kv_cache_bytes / (BLOCK_TOKENS * memory::kv_bytes_per_token(architecture, model.precision()));
        let shape = [architecture.layers, blocks * BLOCK_TOKENS, 2, architecture.kv_heads, architecture.head_dim];
        let cache = Tensor::f_empty(shape.map(|size| size as i64), (weight::kind(model.precision()), model.device()));
        let cache = cache.map_err(|_| {
            EngineError::Backend(format!("cannot reserve {} MiB for the KV cache; give it less", kv_cache_bytes >> 20))
        })?;
        Ok(Self { model, layout, adapters: HashMap::new(), cache, logits: Vec::new() })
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

        let attention =
            PagedAttention::new(&spans, &batch.copied_slots(), model.architecture(), (self.cache.kind(), device));
        let mut residual =
            model.embed(&indices(spans.iter().flat_map(|span| span.tokens).map(|&id| id as usize), device));
        for (layer, block) in model.blocks.iter().enumerate() {
            let adapt = |projection, output: Tensor, input: &Tensor| match &adapters[..] {
                [adapter] => adapter.add_to(output, input, (layer, projection), 0.0),
                _ => {
                    let parts = output.split_with_sizes(&counts, 0).into_iter().zip(input.split_with_sizes(&counts, 0));
                    let adapted = adapters
                        .iter()
                        .zip(parts)
                        .map(|(adapter, (output, input))| adapter.add_to(output, &input, (layer, projection), 0.0));
                    Tensor::cat(&adapted.collect::<Vec<_>>(), 0)
                }
            };
            let (block, view) = (block.open(model.architecture(), &adapt), attention.views.get(layer));
            let mix = |heads| attention.attend(view, self.cache.get(layer as i64), heads);
            residual = block.feed_forward(&block.attention(&residual, &view.rotation, mix));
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
        Ok(to_vec(&Tensor::cat(&logits, 1)))
    }
}

impl Backend for TorchBackend {
    fn blocks(&self) -> usize {
        self.cache.size()[1] as usize / BLOCK_TOKENS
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
