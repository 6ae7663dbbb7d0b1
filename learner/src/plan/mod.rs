//! What a run will take of a device's memory, from `config.json` alone.

mod report;

use troupe_engine::BLOCK_TOKENS;
use troupe_model::{Config, LoraLayout, Precision, int8};
use troupe_service::{
    Settings,
    settings::{self, ActorBackend, Quantization},
};
use troupe_torch::memory::{Footprint, kv_bytes_per_token};

pub use self::report::{Gpu, print};
use crate::grpo::Checkpointing;

/// The length of episode that is planned for if `sampling.max_context` is not set.
const USUAL_EPISODE: usize = 4096;
/// The CUDA context and its libraries' work spaces, or on a CPU libtorch's own code.
const GPU_RUNTIME: usize = 700 << 20;
const CPU_RUNTIME: usize = 300 << 20;
/// The share of a GPU that is planned for. The rest is left to the allocator's fragments.
const USABLE: f64 = 0.92;

/// Who samples on the learner's device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Guest {
    Nobody,
    /// The CPU engine, with its own int8 copy of the model.
    Int8,
    /// The libtorch backend, on the learner's weights.
    Torch,
}

impl Guest {
    pub fn of(settings: &Settings, on_gpu: bool, local_actors: usize) -> Self {
        match (settings.actor.backend, on_gpu) {
            _ if local_actors == 0 => Self::Nobody,
            (ActorBackend::Torch, _) | (ActorBackend::Auto, true) => Self::Torch,
            (ActorBackend::Cpu, true) => Self::Nobody,
            (ActorBackend::Cpu | ActorBackend::Auto, false) => Self::Int8,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    settings: &'a Settings,
    pub footprint: Footprint<'a>,
    /// A GPU's.
    memory: Option<usize>,
    guest: Guest,
}

impl<'a> Plan<'a> {
    /// `usual` is the device's own precision, and `memory` a GPU's bytes.
    pub fn new(
        settings: &'a Settings,
        (config, layout): (&'a Config, &LoraLayout),
        usual: Precision,
        memory: Option<usize>,
        guest: Guest,
    ) -> Self {
        let footprint = Footprint {
            architecture: &config.architecture,
            precision: match settings.model.precision {
                settings::Precision::Auto => usual,
                settings::Precision::Float32 => Precision::F32,
                settings::Precision::Bfloat16 => Precision::Bf16,
                settings::Precision::Float16 => Precision::F16,
            },
            quantized: config.nf4 || settings.model.quantization == Quantization::Nf4,
            adapter: layout.parameters,
            dropout: settings.lora.dropout > 0.0,
            budget: settings.train.micro_batch_tokens,
        };
        let plan = Self { settings, footprint, memory, guest };
        // Otherwise every sampled token would dequantize the whole model.
        let dense = Self { footprint: Footprint { quantized: false, ..footprint }, ..plan };
        if guest == Guest::Torch && dense.fits(dense.tokens()) == Some(true) { dense } else { plan }
    }

    /// The largest micro-batch: the budget, one whole episode, or on a CPU's kernels a long prompt with its replies.
    fn tokens(&self) -> usize {
        let (budget, episode) = (self.settings.train.micro_batch_tokens, self.episode());
        if self.memory.is_none() && self.footprint.suits_kernels() && self.settings.sampling.max_context.is_none() {
            return budget.max(self.footprint.architecture.max_positions.min(episode + episode.min(budget)));
        }
        budget.max(episode)
    }

    fn episode(&self) -> usize {
        let usual = USUAL_EPISODE.min(self.footprint.architecture.max_positions);
        self.settings.sampling.max_context.map_or(usual, |tokens| tokens as usize)
    }

    fn checkpointing(&self) -> Checkpointing {
        Checkpointing::new(self.settings.train.activation_checkpointing, self.memory)
    }

    /// Each part's name and bytes, with micro-batches of up to `tokens`.
    fn parts(&self, tokens: usize) -> Vec<(&'static str, usize)> {
        let (footprint, actor) = (&self.footprint, &self.settings.actor);
        let kv_cache = (actor.kv_cache_mib as usize) << 20;
        let mut parts = vec![
            ("Base weights", footprint.weights()),
            ("Adapter and optimizer", footprint.optimizer()),
            ("Activations", self.checkpointing().peak(footprint, tokens)),
        ];
        match self.guest {
            Guest::Nobody => {}
            Guest::Torch => {
                let versions = self.settings.train.max_staleness.unwrap_or(0) as usize + 2;
                parts.extend([
                    ("KV cache", kv_cache),
                    ("Sampling", footprint.sampling(actor.episodes as usize, versions)),
                ]);
            }
            Guest::Int8 => {
                let weights: usize = footprint.architecture.matrices().map(|(_, [rows, columns])| rows * columns).sum();
                // Sent, received and transposed, in bf16, and the version before.
                let adapters = 6 * 2 * footprint.adapter;
                parts.extend([("KV cache", kv_cache), ("Sampling", weights + 2 * weights / int8::BLOCK + adapters)]);
            }
        }
        parts.push(("Runtime", if self.memory.is_some() { GPU_RUNTIME } else { CPU_RUNTIME }));
        parts
    }

    fn total(&self, tokens: usize) -> usize {
        self.parts(tokens).iter().map(|(_, bytes)| bytes).sum()
    }

    /// `None` on a CPU.
    fn fits(&self, tokens: usize) -> Option<bool> {
        self.memory.map(|memory| self.total(tokens) as f64 <= USABLE * memory as f64)
    }

    /// The largest `train.micro_batch_tokens` that fits.
    fn budget(&self) -> Option<usize> {
        Self { footprint: Footprint { budget: usize::MAX, ..self.footprint }, ..*self }.longest()
    }

    /// The longest episode that fits, in steps of 256 tokens.
    fn longest(&self) -> Option<usize> {
        (1..=4096).map(|steps| steps * 256).take_while(|&tokens| self.fits(tokens) == Some(true)).last()
    }

    /// What a user should know before the run starts.
    pub fn warnings(&self) -> Vec<String> {
        let Footprint { architecture, precision, quantized, .. } = self.footprint;
        let mut warnings = Vec::new();
        if quantized && self.guest == Guest::Torch && self.memory.is_some() {
            warnings.push(
                "The NF4 weights do not fit dequantized, so sampling dequantizes them for every token, which is slow. \
                 Lower actor.kv_cache_mib, train.micro_batch_tokens or sampling.max_context, or use remote actors."
                    .into(),
            );
        }
        if precision == Precision::F16 && architecture.variant.output_norms {
            warnings.push(
                "Gemma's activations may overflow float16. If they do, set model.precision = \"float32\".".into(),
            );
        }
        // The engine keeps two blocks spare.
        if self.guest != Guest::Nobody && self.kv_tokens() < self.episode() + 2 * BLOCK_TOKENS {
            let (held, episode) = (self.kv_tokens(), self.episode());
            warnings.push(format!(
                "The KV cache holds {held} tokens, too few for an episode of {episode}. Raise actor.kv_cache_mib."
            ));
        }
        warnings
    }

    /// How many tokens the guest's KV cache holds.
    fn kv_tokens(&self) -> usize {
        let precision = if self.guest == Guest::Torch { self.footprint.precision } else { Precision::F16 };
        ((self.settings.actor.kv_cache_mib as usize) << 20) / kv_bytes_per_token(self.footprint.architecture, precision)
    }
}
