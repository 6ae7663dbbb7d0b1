//! Which device to compute on, and what it can do.

use tch::{Cuda, Device};
use troupe_cuda::{Gpu, Program};
use troupe_model::{Architecture, Precision};

/// About the most that opening a GPU takes of its memory.
const CONTEXT_BYTES: usize = 512 << 20;

/// A device that is there.
#[derive(Clone, Debug, PartialEq)]
pub struct Hardware {
    /// libtorch's name for it.
    pub device: Device,
    /// The same device, if it is a GPU, for Troupe's own kernels.
    pub gpu: Option<Gpu>,
    /// Among those of its kind. Any number of replicas may share the CPU.
    pub index: usize,
    /// For people.
    pub name: String,
    /// A GPU's bytes, less what other processes held when it was found.
    pub memory: Option<usize>,
    /// Its fastest.
    pub precision: Precision,
}

impl Hardware {
    /// The host itself.
    pub fn cpu() -> Self {
        Self {
            device: Device::Cpu,
            gpu: None,
            index: 0,
            name: "the CPU".into(),
            memory: None,
            precision: Precision::F32,
        }
    }

    /// The first GPU if there is one, and otherwise the CPU.
    pub fn best() -> Result<Self, String> {
        if Cuda::is_available() || Gpu::are_emulated() { Self::cuda(0) } else { Ok(Self::cpu()) }
    }

    /// The GPU with this `index`, or why it cannot be used.
    pub fn cuda(index: usize) -> Result<Self, String> {
        let gpu = Gpu::open(index);
        // The emulator's memory is the host's, so libtorch stays there.
        let device = if gpu.as_ref().is_ok_and(Gpu::is_emulated) { Device::Cpu } else { Device::Cuda(index) };
        if device.is_cuda() && Cuda::device_count() == 0 {
            return Err(format!("CUDA is not available: {}", Self::why_no_cuda()));
        }
        let described = gpu.and_then(|gpu| Ok((gpu.memory()?, gpu)));
        let ((free, total), gpu) = described.map_err(|error| format!("CUDA cannot open GPU {index}: {error}"))?;
        crate::unbound::avoid_cudnn();
        Ok(Self {
            device,
            index,
            name: gpu.name.clone(),
            memory: Some(total.min(free + CONTEXT_BYTES)),
            precision: Program::usual_precision(gpu.capability),
            gpu: Some(gpu),
        })
    }

    /// As a run file names it.
    pub fn label(&self) -> String {
        format!("{}:{}", if self.gpu.is_some() { "cuda" } else { "cpu" }, self.index)
    }

    /// What it computes a model in, unless told otherwise.
    pub fn precision_for(&self, architecture: &Architecture) -> Precision {
        self.gpu.as_ref().map_or(Precision::F32, |gpu| Program::safe_precision(gpu.capability, architecture))
    }

    /// Gives back what libtorch keeps of a GPU for reuse, if less than `bytes` are free without it.
    /// It would else keep all that it has ever had, and the sampler's memory comes from the driver.
    pub fn leave_free(&self, bytes: usize) {
        let is_short = |gpu: &Gpu| gpu.memory().is_ok_and(|(free, _)| free < bytes);
        if self.device.is_cuda() && self.gpu.as_ref().is_some_and(is_short) {
            crate::unbound::empty_cache();
        }
    }

    /// Why libtorch sees no GPU.
    pub fn why_no_cuda() -> &'static str {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
        if !maps.contains("libtorch_cuda") {
            "this program was built against the CPU libtorch. On a machine with a GPU, `make build` fetches the CUDA one"
        } else if !Self::has_driver() {
            "this machine has no NVIDIA driver, or this container was not given the GPU"
        } else {
            "libtorch sees no GPU. Check CUDA_VISIBLE_DEVICES, and that this libtorch suits the driver that `nvidia-smi` shows: \
             the CUDA 13 build needs version 580, and `make build` chooses by it"
        }
    }

    /// Whether this machine has NVIDIA's driver, and so probably a GPU.
    pub fn has_driver() -> bool {
        ["/dev/nvidiactl", "/dev/dxg"].iter().any(|path| std::path::Path::new(path).exists())
    }
}
