//! What runs the model on this actor.

use tracing::{info, warn};
use troupe_cuda::{CudaBackend, CudaOptions, Gpu, MAX_SEQUENCES, Program};
use troupe_engine::{CpuBackend, CpuOptions, Engine, Vocabulary};
use troupe_input::InputError;
use troupe_model::{LoraLayout, int8};
use troupe_settings::Device;

use crate::Local;

/// The adapters that a GPU keeps room for: the default staleness allows five, and a sixth may be loading.
const VERSIONS: usize = 6;

/// Where an actor's engine comes from.
#[derive(Clone, Debug)]
pub enum Sampler {
    /// The int8 kernels, on the model that the learner sends.
    Cpu,
    /// Troupe's CUDA kernels, on that model expanded to 16 bits. Without a size, the KV cache takes what is left.
    Cuda(Gpu, Option<usize>),
    /// libtorch, on that model expanded to the device's precision.
    #[cfg(feature = "torch")]
    Torch(troupe_torch::Hardware),
    /// One of the learner's own.
    Local(Local),
}

impl Sampler {
    /// The fastest on `device`, or why there is none.
    pub fn on(device: Device, kv_cache_bytes: Option<usize>) -> Result<Self, InputError> {
        let gpu = match device {
            Device::Cpu => return Ok(Self::Cpu),
            Device::Cuda(index) => Gpu::open(index).map_err(InputError::new)?,
            Device::Auto => match Gpu::open(0) {
                Ok(gpu) => gpu,
                Err(error) => {
                    info!("sampling on the CPU: {error}");
                    return Ok(Self::Cpu);
                }
            },
        };
        let Err(error) = Program::runs_on(gpu.capability) else { return Ok(Self::Cuda(gpu, kv_cache_bytes)) };
        warn!("sampling takes the plain path, and not Troupe's CUDA kernels: {error}");
        Self::torch(Device::Cuda(gpu.index))
    }

    /// Whether it sizes its own KV cache.
    pub fn is_cuda(&self) -> bool {
        matches!(self, Self::Cuda(..))
    }

    /// libtorch on `device`, or why that cannot be.
    #[cfg(feature = "torch")]
    pub fn torch(device: Device) -> Result<Self, InputError> {
        use troupe_torch::Hardware;
        let hardware = match device {
            Device::Auto => Hardware::best(),
            Device::Cpu => Ok(Hardware::cpu()),
            Device::Cuda(index) => Hardware::cuda(index),
        };
        hardware.map(Self::Torch).map_err(InputError)
    }

    /// libtorch on `device`, or why that cannot be.
    #[cfg(not(feature = "torch"))]
    pub fn torch(_: Device) -> Result<Self, InputError> {
        Err(InputError::new("this actor was built without libtorch; build it with `--features torch`"))
    }

    /// The engine. `fetch` is called if it needs the model. It blocks.
    pub(crate) fn start(
        &self,
        fetch: impl FnOnce() -> anyhow::Result<(int8::Model, LoraLayout)>,
        vocabulary: Vocabulary,
        cpu: CpuOptions,
    ) -> anyhow::Result<Engine> {
        match self {
            Self::Local(local) => Ok(local.engine.clone()),
            Self::Cpu => {
                let (model, layout) = fetch()?;
                info!("sampling in int8 with {} kernels on {} threads", cpu.isa.name(), cpu.threads);
                Ok(Engine::start(CpuBackend::new(model, layout, cpu)?, vocabulary)?)
            }
            Self::Cuda(gpu, kv_cache_bytes) => {
                let backend = on_gpu(gpu, fetch()?, *kv_cache_bytes, cpu).map_err(|error| {
                    let remedy = "`--backend torch` samples with plain libtorch, and `--device cpu` on the CPU";
                    InputError(format!("cannot sample with Troupe's CUDA kernels on {}: {error}. {remedy}", gpu.name))
                })?;
                let engine = Engine::start(backend, vocabulary)?;
                info!(
                    "sampling with Troupe's CUDA kernels on {}, with a KV cache of {} tokens",
                    gpu.name,
                    engine.cached_tokens()
                );
                Ok(engine)
            }
            #[cfg(feature = "torch")]
            Self::Torch(hardware) => {
                use troupe_torch::{Loading, TorchBackend, Transformer, memory};
                let (model, layout) = fetch()?;
                let precision = hardware.precision_for(model.architecture());
                info!("sampling with libtorch in {} on {}", precision.name(), hardware.name);
                tch::set_num_threads(cpu.threads as i32);
                let loading = Loading { device: hardware.device, precision, dequantize: true };
                let model = memory::within(|| Transformer::load_as(&model, loading))??;
                Ok(Engine::start(TorchBackend::new(model, layout, cpu.kv_cache_bytes)?, vocabulary)?)
            }
        }
    }
}

fn on_gpu(
    gpu: &Gpu,
    (model, layout): (int8::Model, LoraLayout),
    kv_cache_bytes: Option<usize>,
    cpu: CpuOptions,
) -> troupe_cuda::Result<CudaBackend> {
    let architecture = model.architecture();
    let program = Program::new(gpu, architecture, Program::safe_precision(gpu.capability, architecture))?;
    let working = CudaBackend::working_bytes(architecture, &layout, MAX_SEQUENCES, VERSIONS);
    let most = CudaBackend::cache_cost(architecture).bytes(MAX_SEQUENCES.saturating_mul(architecture.max_positions), 1);
    CudaBackend::from_int8(&program, (model, layout), cpu, |free| CudaOptions {
        // A tenth is left to the driver and to cuBLAS, which load their code as it is first used.
        kv_cache_bytes: kv_cache_bytes.unwrap_or(most.min(free.saturating_sub(working) / 10 * 9)),
        sequences: MAX_SEQUENCES,
        versions: VERSIONS,
        threads: cpu.threads,
    })
}
