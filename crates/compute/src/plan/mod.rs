//! What a run will take of a device's memory, from `config.json` alone.

mod report;
#[cfg(test)]
mod tests;

use troupe_cuda::{CudaBackend, MAX_SEQUENCES, Program, usual_episodes};
use troupe_engine::{BLOCK_TOKENS, CacheCost, episodes_within};
use troupe_model::{Config, LoraLayout, Precision, int8};
use troupe_settings::{ActorBackend, Quantization, Settings, Switch, TrainBackend};
use troupe_torch::{TorchBackend, memory::Footprint};

pub use self::report::{Gpu, print};
use troupe_trainer::{Checkpointing, Limits};

/// The length of episode that is planned for if `sampling.max_context` is not set, or else a prompt and a longer reply.
const USUAL_EPISODE: usize = 4096;
const USUAL_PROMPT: usize = 1024;
/// The CUDA context and its libraries' work spaces, or on a CPU libtorch's own code.
const GPU_RUNTIME: usize = 700 << 20;
const CPU_RUNTIME: usize = 300 << 20;
/// The share of a GPU that is planned for. The rest is left to the allocator's fragments.
const USABLE: f64 = 0.92;
/// Micro-batches are planned in steps of this many tokens.
const STEP: usize = 256;
/// A micro-batch of this many tokens keeps a GPU busy, so it is better run whole than a larger one checkpointed.
const BUSY_TOKENS: usize = 2048;
/// More would gain nothing on the tuned path. Under autograd, attention's masks would grow with the square.
const MOST_TOKENS: [usize; 2] = [4096, 16_384];
/// NF4 is expanded once only if the KV cache then holds this many tokens.
const AMPLE_KV_TOKENS: usize = 32_768;

/// The blocks of a KV cache that the engine and its backend keep spare.
const SPARE_TOKENS: usize = 3 * BLOCK_TOKENS;

/// What a plan needs to know of a GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    /// Its bytes, less what other processes hold.
    pub memory: usize,
    /// Such as 75 for a T4.
    pub capability: i32,
}

/// Who samples on the learner's device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guest {
    /// Its actors are elsewhere.
    Nobody,
    /// The CPU engine, with its own int8 copy of the model.
    Int8,
    /// The libtorch backend, on the learner's weights.
    Torch,
    /// Troupe's CUDA kernels, likewise.
    Cuda,
}

impl Guest {
    /// As the settings have it.
    pub fn of(settings: &Settings, on_gpu: bool, local_actors: usize) -> Self {
        match (settings.actor.backend, on_gpu) {
            _ if local_actors == 0 => Self::Nobody,
            (ActorBackend::Torch, _) => Self::Torch,
            (ActorBackend::Auto, true) => Self::Cuda,
            (ActorBackend::Cpu, true) => Self::Nobody,
            (ActorBackend::Cpu | ActorBackend::Auto, false) => Self::Int8,
        }
    }

    /// `settings` with their staleness. Overlapping learner and actors gains nothing unless some of those are `apart`.
    pub fn with_staleness(self, mut settings: Settings, apart: bool) -> Settings {
        settings.train.max_staleness.get_or_insert(if apart || self == Self::Nobody { 4 } else { 0 });
        settings
    }

    /// Whether it needs no copy of the model.
    pub fn shares_weights(self) -> bool {
        matches!(self, Self::Torch | Self::Cuda)
    }
}

/// What a device does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Role {
    pub trains: bool,
    pub guest: Guest,
}

#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    settings: &'a Settings,
    layout: &'a LoraLayout,
    pub footprint: Footprint<'a>,
    /// A GPU's.
    memory: Option<usize>,
    trains: bool,
    guest: Guest,
    /// The run's context, once it is settled.
    context: usize,
    teacher: Taught<'a>,
}

/// A teacher's model, unless that is the base model, and the parameters of its adapter.
pub(crate) type Taught<'a> = (Option<&'a Config>, usize);

impl<'a> Plan<'a> {
    /// It counts on Troupe's CUDA kernels wherever they are wanted and support the model.
    pub fn new(
        settings: &'a Settings,
        (config, layout): (&'a Config, &'a LoraLayout),
        teacher: Taught<'a>,
        gpu: Option<Capacity>,
        Role { trains, guest }: Role,
    ) -> Self {
        let footprint = Footprint {
            architecture: &config.architecture,
            precision: match settings.model.precision {
                troupe_settings::Precision::Auto => {
                    gpu.map_or(Precision::F32, |gpu| Program::safe_precision(gpu.capability, &config.architecture))
                }
                troupe_settings::Precision::Float32 => Precision::F32,
                troupe_settings::Precision::Bfloat16 => Precision::Bf16,
                troupe_settings::Precision::Float16 => Precision::F16,
            },
            quantized: config.nf4 || settings.model.quantization == Quantization::Nf4,
            adapter: layout.parameters,
            dropout: settings.lora.dropout > 0.0,
            budget: 0,
            tuned: false,
        };
        let supported =
            gpu.is_some_and(|gpu| Program::supports(gpu.capability, &config.architecture, footprint.precision).is_ok());
        let open =
            Self { settings, layout, footprint, memory: gpu.map(|gpu| gpu.memory), trains, guest, context: 0, teacher };
        let tuned = supported && settings.train.backend == TrainBackend::Auto;
        let [dense, plan] = [false, footprint.quantized].map(|quantized| open.taking(quantized, tuned, supported));
        // Plain sampling would dequantize the whole model for every token, and the kernels are faster on dense weights.
        let is_ample = plan.guest == Guest::Torch || dense.kv_tokens() >= plan.kv_tokens().min(AMPLE_KV_TOKENS);
        if guest.shares_weights() && dense.fits(dense.tokens()) == Some(true) && is_ample { dense } else { plan }
    }

    /// The plan for weights that stay `quantized` or not, once it is known which work the kernels take.
    pub fn taking(self, quantized: bool, training: bool, sampling: bool) -> Self {
        let guest = if self.guest == Guest::Cuda && !sampling { Guest::Torch } else { self.guest };
        let plan =
            Self { footprint: Footprint { quantized, tuned: training, budget: STEP, ..self.footprint }, guest, ..self };
        let budget = plan.settings.train.micro_batch_tokens.unwrap_or_else(|| plan.usual_budget());
        Self { footprint: Footprint { budget, ..plan.footprint }, ..plan }
    }

    /// The plan whose KV cache holds an episode of `context` tokens, unless the user has set its size.
    pub fn holding(self, context: usize) -> Self {
        Self { context, ..self }
    }

    /// The longest episode that the model, the KV cache and a GPU's learner all hold.
    pub fn longest_context(&self, remote: bool) -> usize {
        self.longest_cached(remote).min(self.longest_trained())
    }

    /// That which the KV cache holds. `remote` actors count too, with the cache that they have by default.
    pub fn longest_cached(&self, remote: bool) -> usize {
        let away = Self { guest: Guest::Nobody, ..*self };
        let cached = if remote { self.kv_tokens().min(away.kv_tokens()) } else { self.kv_tokens() };
        cached.saturating_sub(SPARE_TOKENS)
    }

    /// That which the model and a GPU's learner hold.
    pub fn longest_trained(&self) -> usize {
        let trained = self.longest().map_or(usize::MAX, |tokens| tokens.max(self.episode()));
        trained.min(self.footprint.architecture.max_positions)
    }

    /// Why several of this GPU had better each train or sample than do both, if they had. Doing both keeps every one
    /// busy in both halves of a step and needs no staleness, so only a want of memory speaks against it.
    pub fn reason_to_part(&self) -> Option<&'static str> {
        let alone = |trains, guest| {
            let Footprint { quantized, tuned, .. } = self.footprint;
            Self { trains, guest, ..*self }.taking(quantized, tuned, true)
        };
        let (trainer, sampler) = (alone(true, Guest::Nobody), alone(false, self.guest));
        let fits = |plan: &Self| plan.fits(plan.tokens()) == Some(true);
        let recomputes = |plan: &Self| plan.checkpointing().applies(&plan.footprint, plan.footprint.budget);
        if !(self.guest.shares_weights() && fits(&trainer) && fits(&sampler)) {
            None
        } else if !fits(self) {
            Some("training and sampling do not both fit one GPU, and each does alone")
        } else if self.kv_tokens() < AMPLE_KV_TOKENS.min(sampler.kv_tokens() / 2) {
            Some("training leaves a GPU too small a KV cache to keep it busy sampling")
        } else {
            (recomputes(self) && !recomputes(&trainer))
                .then_some("sampling leaves a GPU no room to keep its activations")
        }
    }

    /// The KV cache that an episode of `tokens` needs.
    pub fn kv_cache_for(&self, tokens: usize) -> usize {
        self.cache_cost().bytes(tokens + SPARE_TOKENS, 1)
    }

    /// How large the learner's micro-batches may be.
    pub fn limits(&self) -> Limits {
        let (tokens, stretches) =
            (self.footprint.budget, self.footprint.tuned && self.settings.train.micro_batch_tokens.is_none());
        let checkpointing = self.settings.train.activation_checkpointing != Switch::Off;
        Limits { tokens, most: if stretches { self.largest(checkpointing) } else { tokens }, room: self.room() }
    }

    /// The guest's bytes for keys and values. On a GPU that is a third of what is free, or all of it if the GPU does
    /// not train. It gives way to a size that the user has set, if that then fits, but not to an episode that is only
    /// assumed.
    pub fn kv_cache(&self) -> usize {
        let Settings { actor, train, sampling, .. } = self.settings;
        let floor = self.kv_cache_for(self.context);
        let free = match (actor.kv_cache_mib, self.free().filter(|_| self.guest != Guest::Nobody)) {
            (Some(given), _) => return (given as usize) << 20,
            (None, None) => return floor.max((troupe_settings::CPU_KV_CACHE_MIB as usize) << 20),
            (None, Some(free)) => free,
        };
        let least = self.kv_cache_for(self.episode());
        if !self.trains {
            return free.clamp(least, MAX_SEQUENCES * least).max(floor);
        }
        let budget = train.micro_batch_tokens.unwrap_or(STEP);
        let tokens = budget.max(sampling.max_context.unwrap_or(0) as usize);
        let needed =
            Footprint { budget, ..self.footprint }.activations(tokens, train.activation_checkpointing != Switch::Off);
        let left = free.checked_sub(needed).filter(|&left| left >= least).unwrap_or(free);
        left.min(free / 3).clamp(least, MAX_SEQUENCES * least).max(floor)
    }

    /// How a GPU is used, for people.
    pub fn summary(&self) -> Option<String> {
        self.memory?;
        let tokens = self.footprint.budget;
        let kept = if self.checkpointing().applies(&self.footprint, tokens) { ", checkpointed" } else { "" };
        let episodes = self.settings.actor.episodes.map_or(usual_episodes(self.kv_tokens()), |count| count as usize);
        let episodes = episodes.min(episodes_within(self.states()));
        let parts = [
            self.trains.then(|| format!("micro-batches are of up to {tokens} tokens{kept}")),
            self.guest.shares_weights().then(|| format!("{episodes} episodes play at once")),
        ];
        Some(Vec::from_iter(parts.into_iter().flatten()).join(", and "))
    }

    /// The most that the guest decodes at once.
    pub fn sequences(&self) -> usize {
        let usual = if self.memory.is_some() { MAX_SEQUENCES } else { troupe_settings::CPU_EPISODES as usize };
        self.settings.actor.episodes.map_or(usual, |episodes| episodes as usize)
    }

    /// The adapters that the guest keeps room for. Any more are allocated as they come.
    pub fn versions(&self) -> usize {
        self.settings.train.max_staleness.unwrap_or(0).min(8) as usize + 2
    }

    /// The largest micro-batch that a GPU runs whole, or else checkpointed.
    fn usual_budget(&self) -> usize {
        let (whole, rule) = (self.largest(false), self.checkpointing());
        match self.memory {
            None => troupe_settings::CPU_MICRO_BATCH_TOKENS,
            _ if rule.forced == Some(false) || whole >= BUSY_TOKENS && !rule.applies(&self.footprint, 1) => whole,
            _ => self.largest(true),
        }
    }

    /// The largest that fits a GPU, and leaves an episode no less room. On the plain path it decides that one's masks.
    fn largest(&self, checkpointing: bool) -> usize {
        let room = self.room().unwrap_or(0);
        let takes =
            |budget, tokens, checkpointing| Footprint { budget, ..self.footprint }.activations(tokens, checkpointing);
        let [episode, least] = [self.episode(), takes(STEP, self.episode(), true)];
        let fits = |&budget: &usize| {
            takes(budget, budget, checkpointing) <= room && takes(budget, episode, true) <= room.max(least)
        };
        (STEP..=MOST_TOKENS[usize::from(self.footprint.tuned && self.footprint.is_simple())])
            .step_by(STEP)
            .take_while(fits)
            .last()
            .unwrap_or(STEP)
    }

    /// What a GPU has for the KV cache and the activations.
    fn free(&self) -> Option<usize> {
        let fixed: usize = self.fixed_parts().iter().map(|(_, bytes)| bytes).sum();
        Some(((USABLE * self.memory? as f64) as usize).saturating_sub(fixed))
    }

    /// What it has for the activations.
    fn room(&self) -> Option<usize> {
        Some(self.free()?.saturating_sub(if self.guest == Guest::Nobody { 0 } else { self.kv_cache() }))
    }

    /// The largest micro-batch: the budget, one whole episode, or on a CPU's kernels a long prompt with its replies.
    fn tokens(&self) -> usize {
        let (budget, episode) = (self.footprint.budget, self.episode());
        if self.memory.is_none() && self.footprint.suits_kernels() && self.settings.sampling.max_context.is_none() {
            return budget.max(self.footprint.architecture.max_positions.min(episode + episode.min(budget)));
        }
        budget.max(episode)
    }

    fn episode(&self) -> usize {
        let usual = USUAL_EPISODE
            .max(USUAL_PROMPT + self.settings.sampling.max_new_tokens as usize)
            .min(self.footprint.architecture.max_positions);
        self.settings.sampling.max_context.map_or(usual, |tokens| tokens as usize)
    }

    fn checkpointing(&self) -> Checkpointing {
        Checkpointing::new(self.settings.train.activation_checkpointing.forced(), self.room())
    }

    /// Each part's name and bytes, with micro-batches of up to `tokens`.
    fn parts(&self, tokens: usize) -> Vec<(&'static str, usize)> {
        let mut parts = self.fixed_parts();
        let kv_cache = (self.guest != Guest::Nobody).then(|| ("KV cache", self.kv_cache()));
        let peak = |tokens| self.checkpointing().peak(&self.footprint, tokens);
        let activations =
            self.trains.then(|| ("Activations", peak(tokens).max(peak(tokens.min(self.footprint.budget)))));
        parts.splice(2..2, activations.into_iter().chain(kv_cache));
        parts
    }

    /// Those that do not depend on what is free.
    fn fixed_parts(&self) -> Vec<(&'static str, usize)> {
        let (footprint, sequences, versions) = (&self.footprint, self.sequences(), self.versions());
        let sampling = match self.guest {
            Guest::Nobody => None,
            Guest::Torch => Some(footprint.sampling(sequences, versions)),
            Guest::Cuda => Some(CudaBackend::working_bytes(footprint.architecture, self.layout, sequences, versions)),
            Guest::Int8 => {
                let weights: usize = footprint.architecture.matrices().map(|(_, [rows, columns])| rows * columns).sum();
                // Adapters are sent, received and transposed, in bf16, and so is the version before.
                Some(weights + 2 * weights / int8::BLOCK + 6 * 2 * footprint.adapter)
            }
        };
        // A sampler is lent each version in bf16.
        let adapter = if self.trains { footprint.optimizer() } else { 2 * footprint.adapter };
        let mut parts = vec![("Base weights", self.weights(footprint)), ("Adapter and optimizer", adapter)];
        parts.extend(Some(("Teacher", self.teacher())).filter(|(_, bytes)| self.trains && *bytes > 0));
        parts.extend(sampling.map(|bytes| ("Sampling", bytes)));
        parts.push(("Runtime", if self.memory.is_some() { GPU_RUNTIME } else { CPU_RUNTIME }));
        parts
    }

    fn weights(&self, footprint: &Footprint) -> usize {
        footprint.weights() + self.memory.map_or(footprint.host_weights(), |_| 0)
    }

    /// Its pass keeps nothing and comes before the student's, so only what it takes beyond that counts.
    fn teacher(&self) -> usize {
        let (config, adapter) = self.teacher;
        let model = config.map_or(0, |Config { architecture, nf4, .. }| {
            let quantized = *nf4 || self.settings.model.quantization == Quantization::Nf4;
            let [ours, theirs] =
                [self.footprint, Footprint { architecture, quantized, tuned: false, ..self.footprint }]
                    .map(|footprint| Footprint { budget: STEP, ..footprint });
            let pass = |footprint: Footprint| footprint.activations(self.episode(), true);
            self.weights(&theirs) + pass(theirs).saturating_sub(pass(ours))
        });
        model + adapter * size_of::<f32>()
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

    /// The longest episode that fits, in whole steps.
    fn longest(&self) -> Option<usize> {
        (1..=4096).map(|steps| steps * STEP).take_while(|&tokens| self.fits(tokens) == Some(true)).last()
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
        if precision == Precision::F16 && architecture.overflows_float16() {
            warnings
                .push("Gemma's activations may overflow float16. If they do, set model.precision = \"auto\".".into());
        }
        warnings
    }

    /// How many tokens the guest's KV cache holds.
    fn kv_tokens(&self) -> usize {
        self.cache_cost().blocks(self.kv_cache()) * BLOCK_TOKENS
    }

    /// How many recurrent states.
    fn states(&self) -> usize {
        self.cache_cost().states(self.kv_cache())
    }

    fn cache_cost(&self) -> CacheCost {
        let Footprint { architecture, precision, .. } = self.footprint;
        match self.guest {
            Guest::Cuda => CudaBackend::cache_cost(architecture),
            Guest::Torch => TorchBackend::cache_cost(architecture, precision),
            Guest::Int8 | Guest::Nobody => troupe_engine::CpuBackend::cache_cost(architecture),
        }
    }
}
