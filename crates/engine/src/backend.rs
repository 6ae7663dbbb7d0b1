//! What the scheduler asks of the hardware: token spans, blocks and adapters in, draws out.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc};

use half::bf16;
use troupe_kernels::Pool;
use troupe_model::LoraLayout;

use crate::{Draw, EngineError, Sampling};

/// Positions in one block of the KV cache.
pub const BLOCK_TOKENS: usize = 32;

/// A block of the backend's KV storage, from 0 to [`Backend::blocks`].
pub type BlockId = usize;

/// A place for one sequence's recurrent state, from 0 to [`Backend::states`].
pub type StateId = usize;

/// Names a loaded adapter. Never reused.
pub type AdapterId = u64;

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Span<'a> {
    /// The tokens to run.
    pub tokens: &'a [u32],
    /// The position of the first.
    pub start: usize,
    /// The blocks that hold the sequence from position 0 to the span's end.
    pub blocks: &'a [BlockId],
    /// Of a model that has one.
    pub state: Recurrence,
    /// The adapter to apply.
    pub adapter: AdapterId,
    /// Whether the logits after the last token are wanted.
    pub logits: bool,
}

impl Span<'_> {
    /// Where `position` lies in the KV storage, counted in positions.
    pub fn slot(&self, position: usize) -> usize {
        self.blocks[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS
    }
}

/// Where a span's recurrent state comes from and goes. No span of a batch reads what another writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Recurrence {
    /// That before its first token, or `None` for zeros.
    pub from: Option<StateId>,
    /// That after its last, which may be the same place.
    pub to: StateId,
}

/// Gives a sequence its own copy of a prefix that ends inside a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockCopy {
    /// The block to read.
    pub from: BlockId,
    /// The block to write.
    pub to: BlockId,
    /// How many positions, from the block's start.
    pub tokens: usize,
}

/// One forward pass.
///
/// A span may attend to positions that another span of the same batch computes. So each layer must first store
/// every span's keys and values, then make the copies in order, and only then attend.
#[derive(Clone, Debug, Default)]
pub struct Batch<'a> {
    /// What to run.
    pub spans: Vec<Span<'a>>,
    /// What to copy.
    pub copies: &'a [BlockCopy],
}

impl Batch<'_> {
    /// The slot that each copied one gets its values from. A copy may read what an earlier one wrote, so each is traced
    /// back to where its values first were, and all can be made at once.
    pub fn copied_slots(&self) -> BTreeMap<usize, usize> {
        let mut sources = BTreeMap::new();
        for (copy, offset) in self.copies.iter().flat_map(|copy| (0..copy.tokens).map(move |offset| (copy, offset))) {
            let from = copy.from * BLOCK_TOKENS + offset;
            sources.insert(copy.to * BLOCK_TOKENS + offset, *sources.get(&from).unwrap_or(&from));
        }
        sources
    }
}

/// How one token is to be drawn after a pass.
#[derive(Clone, Copy, Debug)]
pub struct Choice<'a> {
    /// Which of the spans that wanted logits it follows, counted in the batch's order.
    pub row: usize,
    /// The temperature and the truncation.
    pub sampling: Sampling,
    /// Where the cumulative distribution is inverted, in [0, 1).
    pub uniform: f64,
    /// The ids that it may be: bit `id % 32` of word `id / 32`.
    pub mask: Option<&'a [u32]>,
}

/// A row for each span that wanted logits, in the batch's order.
#[derive(Clone, Copy, Debug)]
pub struct Logits<'a> {
    /// The rows, one after another.
    pub values: &'a [f32],
    /// The distance between rows. Only the first [`Backend::vocab`] values of a row mean anything.
    pub stride: usize,
}

impl<'a> Logits<'a> {
    /// The first `vocab` values of a row.
    pub fn row(&self, row: usize, vocab: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..vocab]
    }
}

/// Runs the model, and owns its KV storage.
pub trait Backend: Send + 'static {
    /// How many blocks the KV storage has.
    fn blocks(&self) -> usize;

    /// How many recurrent states it holds, or 0 if the model has none.
    fn states(&self) -> usize {
        0
    }

    /// Rows of the model's embedding.
    fn vocab(&self) -> usize;

    /// How many values an adapter has, if that is fixed.
    fn adapter_parameters(&self) -> usize {
        0
    }

    /// The most tokens in a pass: enough to reach full speed, and few enough that a long prompt does not stall decoding.
    fn pass_tokens(&self) -> usize {
        256
    }

    /// The most spans in a pass that may want logits.
    fn pass_rows(&self) -> usize {
        usize::MAX
    }

    /// Threads for grammars, asked for once. They work while a device runs the pass, or between two passes on the host.
    fn grammar_pool(&self) -> io::Result<Arc<Pool>> {
        Ok(Arc::default())
    }

    /// Makes an adapter, flat in its layout's order, available as `id`.
    fn load_adapter(&mut self, id: AdapterId, values: &[bf16]) -> Result<(), EngineError>;

    /// The same for `values` that are also at an `address` on its own device, until it returns.
    fn load_resident(&mut self, id: AdapterId, values: &[bf16], _address: u64) -> Result<(), EngineError> {
        self.load_adapter(id, values)
    }

    /// Frees an adapter.
    fn unload_adapter(&mut self, id: AdapterId);

    /// Runs `batch`, or on a device only starts it. An error stops the engine, because the cache may be half written.
    fn forward(&mut self, batch: &Batch) -> Result<(), EngineError>;

    /// Ends the pass, and draws for each choice from the first `vocab` ids. `None` is for logits that are not finite.
    fn draw(&mut self, vocab: usize, choices: &[Choice]) -> Result<Vec<Option<Draw>>, EngineError>;
}

/// A backend whose logits reach the host, so that another's draws can be [held against them](crate::compare).
pub trait Reference: Backend {
    /// Those of the last pass.
    fn logits(&self) -> Logits<'_>;
}

/// Refuses `values` that are not an adapter of `layout`.
pub fn check_adapter(layout: &LoraLayout, values: &[bf16]) -> Result<(), EngineError> {
    if values.len() == layout.parameters {
        return Ok(());
    }
    Err(EngineError::Invalid(format!("the adapter has {} values, but should have {}", values.len(), layout.parameters)))
}

/// The positions that the token at `position` attends to, in a layer with this sliding `window`.
pub fn visible(position: usize, window: Option<usize>) -> Range<usize> {
    window.map_or(0, |size| (position + 1).saturating_sub(size))..position + 1
}
