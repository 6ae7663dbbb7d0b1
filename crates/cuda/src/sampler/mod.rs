//! The engine's backend on a GPU. A decode step is one graph, one kernel that draws, and one wait.
//!
//! cuBLAS chooses its kernels by shape, and attention is cut up by what else is in the batch. So unlike the CPU
//! backend's, these logits vary in their last bits with what shares a pass.

mod draws;
mod pass;
mod plan;
mod scratch;
mod tasks;

use std::{collections::HashMap, io, sync::Arc};

use half::bf16;
use tracing::{debug, warn};
use troupe_engine::{
    AdapterId, Backend, Batch, CacheCost, Choice, CpuBackend, CpuOptions, Draw, EngineError, Pool, Reference,
    check_adapter, compare, compared_bytes,
};
use troupe_model::{Architecture, LoraLayout, Precision, int8};

use self::{
    pass::Pass,
    plan::{Plan, Sizes},
    scratch::Scratch,
};
use crate::{
    Address, CudaError, Kernels, Packing, Program, Result, Weights,
    device::{Buffer, Graph, Staging, WORKSPACE_BYTES},
    padded_head,
    weights::upload,
};

/// The most sequences that decode in one pass.
pub const MAX_SEQUENCES: usize = 512;
/// Enough that a pass is bound by arithmetic on any GPU.
const PASS_TOKENS: usize = 2048;
/// For the graphs, of which a run makes a few dozen, and for what a pass sends.
const GRAPH_BYTES: usize = 128 << 20;
/// Recording fails if another thread waits for the whole GPU meanwhile. After this many in a row, it is given up.
const RECORDING_ATTEMPTS: usize = 5;

/// How many episodes to play at once on a GPU whose KV cache holds `tokens`. Those of a group share their prompt, and
/// if they outgrow the cache the youngest waits, so a short episode's worth for each is enough.
pub fn usual_episodes(tokens: usize) -> usize {
    (tokens / 512).clamp(8, MAX_SEQUENCES)
}

/// What the CUDA backend may use.
#[derive(Clone, Copy, Debug)]
pub struct CudaOptions {
    /// For keys, values and recurrent states. It is all taken at the start.
    pub kv_cache_bytes: usize,
    /// The most that decode at once, up to [`MAX_SEQUENCES`].
    pub sequences: usize,
    /// Adapters to keep room for, since a learner's allocator may later take what is free.
    pub versions: usize,
    /// For grammars.
    pub threads: usize,
}

/// Samples from weights in 16 bits or NF4, with any number of adapters beside them.
/// NF4 is multiplied as it is, and no adapter is merged. The host builds masks while a pass runs.
pub struct CudaBackend {
    // First, so that their work has ended before any memory is freed.
    main: Kernels,
    /// The adapter's products run here, beside the frozen ones.
    side: Kernels,
    graphs: HashMap<Sizes, Graph>,
    failed_recordings: usize,
    staging: Staging,
    scratch: Scratch,
    adapters: HashMap<AdapterId, Buffer>,
    spare: Vec<Buffer>,
    weights: Weights,
    precision: Precision,
    layout: LoraLayout,
    packing: Packing,
    options: CudaOptions,
    /// Keeps the weights' memory.
    _owner: Box<dyn Send>,
}

impl CudaBackend {
    /// Prepares to run `weights`, whose memory `owner` keeps, with adapters of `layout`.
    pub fn new(
        program: &Program,
        (weights, owner): (Weights, Box<dyn Send>),
        layout: LoraLayout,
        options: CudaOptions,
    ) -> Result<Self> {
        let (architecture, gpu) = (&weights.architecture, program.gpu());
        let options = CudaOptions { sequences: plan::bucket(options.sequences.clamp(1, MAX_SEQUENCES)), ..options };
        let packing = Packing::new(architecture, &layout);
        let mut backend = Self {
            main: program.on_own_stream(architecture)?,
            side: program.on_own_stream(architecture)?,
            graphs: HashMap::new(),
            failed_recordings: 0,
            staging: Staging::new(gpu)?,
            scratch: Scratch::new(gpu, architecture, (&layout, &packing), options)?,
            adapters: HashMap::new(),
            spare: (0..options.versions).map(|_| gpu.allocate(2 * packing.numbers)).collect::<Result<_>>()?,
            weights,
            precision: program.precision(),
            layout,
            packing,
            options,
            _owner: owner,
        };
        let Self { main: Kernels { stream, architecture }, staging, scratch, packing, .. } = &mut backend;
        staging.write(stream, scratch.pieces, &packing.pieces)?;
        for (mixer, &[frequencies, _]) in architecture.mixers.iter().zip(&scratch.rotations) {
            mixer
                .attention()
                .map_or(Ok(()), |attention| staging.write(stream, frequencies, &attention.rope.frequencies))?;
        }
        Ok(backend)
    }

    /// For an actor with a GPU of its own: expands the `model` that the learner sent, and holds the kernels against the
    /// CPU engine. `options` is then asked what to use, given the GPU's free bytes.
    pub fn from_int8(
        program: &Program,
        (model, layout): (int8::Model, LoraLayout),
        cpu: CpuOptions,
        options: impl FnOnce(usize) -> CudaOptions,
    ) -> Result<Self> {
        let (weights, owner) = upload(program, &model)?;
        let model = model.abridged();
        let (checked, kv_cache_bytes) =
            (weights.abridged(model.architecture().clone()), Self::checked_bytes(model.architecture()));
        let abridged = layout.within(model.architecture());
        let mut reference = CpuBackend::new(model, abridged.clone(), CpuOptions { kv_cache_bytes, ..cpu })
            .map_err(|error| CudaError(error.to_string()))?;
        let gap = Self::check(program, checked, &abridged, &mut reference)
            .map_err(|error| CudaError(format!("they failed their check against the CPU engine: {error}")))?;
        debug!("the kernels passed their check with {gap:.4}");
        let options = options(program.gpu().memory()?.0);
        Self::new(program, (weights, Box::new(owner)), layout, options)
    }

    /// Holds the kernels against `reference`, which runs the same `weights` with a cache of [`Self::checked_bytes`].
    /// Gives how far apart they are.
    pub fn check(
        program: &Program,
        weights: Weights,
        layout: &LoraLayout,
        reference: &mut impl Reference,
    ) -> Result<f64> {
        let kv_cache_bytes = Self::checked_bytes(&weights.architecture);
        let options = CudaOptions { kv_cache_bytes, sequences: 24, versions: 0, threads: 1 };
        let mut tested = Self::new(program, (weights, Box::new(())), layout.clone(), options)?;
        compare((&mut tested, reference), layout).map_err(CudaError)
    }

    /// A cache with which any backend can take part in [`Self::check`].
    pub fn checked_bytes(abridged: &Architecture) -> usize {
        compared_bytes(CacheCost::new(abridged, |width| 2 * padded_head(width) * Precision::F32.size()))
            .max(compared_bytes(CpuBackend::cache_cost(abridged)))
    }

    /// What its cache takes for a model.
    pub fn cache_cost(architecture: &Architecture) -> CacheCost {
        CacheCost::new(architecture, |width| 2 * 2 * padded_head(width))
    }

    /// What it takes of a GPU beside the weights and the KV cache.
    pub fn working_bytes(architecture: &Architecture, layout: &LoraLayout, sequences: usize, versions: usize) -> usize {
        let packing = Packing::new(architecture, layout);
        let scratch = Scratch::bytes(architecture, (layout, &packing), plan::bucket(sequences.min(MAX_SEQUENCES)));
        scratch + versions * 2 * packing.numbers + 2 * WORKSPACE_BYTES + GRAPH_BYTES
    }

    /// Makes the adapter at `flat`, in bf16, available as `id`.
    fn pack(&mut self, id: AdapterId, flat: Address) -> Result<()> {
        let stream = &self.main.stream;
        let packed = self.spare.pop().map_or_else(|| stream.gpu().allocate(2 * self.packing.numbers), Ok)?;
        self.spare.extend(self.adapters.insert(id, packed));
        let packed = &self.adapters[&id];
        stream.zero(packed)?;
        self.packing.pack(&self.main, [packed.address, 0, flat, self.scratch.pieces])
    }

    /// Sends a pass's or a draw's inputs, to the start of the buffer that `inputs` picks.
    fn send(&mut self, inputs: fn(&mut Scratch) -> &mut Buffer, words: &[i32]) -> Result<Address> {
        let (buffer, stream) = (inputs(&mut self.scratch), &self.main.stream);
        if size_of_val(words) > buffer.bytes {
            self.staging.wait(stream)?;
            // They have the old address.
            self.graphs.clear();
            *buffer = stream.gpu().allocate(2 * size_of_val(words))?;
        }
        self.staging.write(stream, buffer.address, words).map(|()| buffer.address)
    }
}

impl Backend for CudaBackend {
    fn blocks(&self) -> usize {
        self.scratch.blocks
    }

    fn states(&self) -> usize {
        self.scratch.states.0
    }

    fn vocab(&self) -> usize {
        self.weights.architecture.vocab
    }

    fn adapter_parameters(&self) -> usize {
        self.layout.parameters
    }

    fn pass_tokens(&self) -> usize {
        PASS_TOKENS
    }

    fn pass_rows(&self) -> usize {
        self.options.sequences
    }

    fn grammar_pool(&self) -> io::Result<Arc<Pool>> {
        Pool::new(self.options.threads).map(Arc::new)
    }

    fn load_adapter(&mut self, id: AdapterId, values: &[bf16]) -> std::result::Result<(), EngineError> {
        check_adapter(&self.layout, values)?;
        self.staging.write(&self.main.stream, self.scratch.flat_adapter, values)?;
        Ok(self.pack(id, self.scratch.flat_adapter)?)
    }

    fn load_resident(&mut self, id: AdapterId, values: &[bf16], flat: Address) -> std::result::Result<(), EngineError> {
        check_adapter(&self.layout, values)?;
        self.pack(id, flat)?;
        Ok(self.staging.wait(&self.main.stream)?)
    }

    fn unload_adapter(&mut self, id: AdapterId) {
        self.spare.extend(self.adapters.remove(&id));
    }

    fn forward(&mut self, batch: &Batch) -> std::result::Result<(), EngineError> {
        let adapter = |id| self.adapters.get(&id).map(|packed| packed.address);
        let plan = Plan::new(
            batch,
            &self.weights.architecture,
            self.options.sequences,
            self.main.stream.gpu().processors,
            adapter,
        )?;
        let inputs = self.send(|scratch| &mut scratch.plan, &plan.words)?;
        if let Some(table) = &self.weights.layer_inputs {
            let rows = table.rows(plan.ids).to(self.precision);
            self.staging.write(&self.main.stream, self.scratch.layer_inputs, &rows.bytes)?;
        }
        let Self { main, side, weights, packing, scratch, graphs, failed_recordings, .. } = self;
        if let Some(graph) = graphs.get(&plan.sizes) {
            return Ok(main.stream.replay(graph)?);
        }
        let pass = Pass { main, side, weights, packing, scratch, sizes: plan.sizes, inputs: plan.sizes.inputs(inputs) };
        pass.run()?;
        if plan.recurs && *failed_recordings < RECORDING_ATTEMPTS {
            // The host records while the GPU runs this first one.
            match main.stream.record(|| pass.run()) {
                Ok(graph) => (_, *failed_recordings) = (graphs.insert(plan.sizes, graph), 0),
                Err(error) => {
                    *failed_recordings += 1;
                    warn!("cannot record a decode step, so its kernels are launched one by one: {error}");
                }
            }
        }
        Ok(())
    }

    fn draw(&mut self, vocab: usize, choices: &[Choice]) -> std::result::Result<Vec<Option<Draw>>, EngineError> {
        if choices.is_empty() {
            self.staging.wait(&self.main.stream)?;
        }
        let mut draws = Vec::with_capacity(choices.len());
        for choices in choices.chunks(MAX_SEQUENCES) {
            draws.extend(self.draw_some(vocab, choices)?);
        }
        Ok(draws)
    }
}
