//! The kernels, compiled for one model's heads and precision on one GPU.

use std::sync::Arc;

use troupe_engine::{BLOCK_TOKENS, MAX_KEPT};
use troupe_model::{Architecture, Precision, Stack, nf4};

use crate::{
    CudaError, Gpu, Kernels, Result, Stream,
    device::{Module, compile},
};

macro_rules! sources {
    ($($file:literal),*) => {
        concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("kernels/", $file))),*)
    };
}

const SOURCE: &str =
    sources!("common.cu", "rows.cu", "heads.cu", "attention.cu", "adapter.cu", "quantized.cu", "vocabulary.cu");
/// The first with the tensor cores' instructions that the kernels use.
const LEAST_CAPABILITY: i32 = 75;
/// The first with bfloat16.
const AMPERE: i32 = 80;

/// How wide a head is stored.
pub fn padded_head(architecture: &Architecture) -> usize {
    architecture.head_dim.next_multiple_of(32)
}

/// The kernels, loaded. Clones share them.
#[derive(Clone, Debug)]
pub struct Program {
    module: Arc<Module>,
    precision: Precision,
}

impl Program {
    /// Why the kernels cannot run on a GPU of this compute `capability`, if they cannot.
    pub fn runs_on(capability: i32) -> Result<()> {
        if capability >= LEAST_CAPABILITY {
            return Ok(());
        }
        let (major, minor) = (capability / 10, capability % 10);
        Err(CudaError(format!("they need compute capability 7.5, as a T4 has, and this GPU has {major}.{minor}")))
    }

    /// Why the kernels cannot run this model on a GPU of this compute `capability`, if they cannot.
    pub fn supports(capability: i32, architecture: &Architecture, precision: Precision) -> Result<()> {
        let widths = Stack::ALL.map(|stack| architecture.stacked_shape(stack));
        Self::runs_on(capability)?;
        Err(CudaError(if precision == Precision::F32 || precision == Precision::Bf16 && capability < AMPERE {
            format!("they do not compute in {} on this GPU", precision.name())
        } else if architecture.hidden > 8192 || architecture.head_dim > 256 {
            "they take models of up to 8,192 wide, with heads of up to 256".into()
        } else if !widths.as_flattened().iter().all(|width| width.is_multiple_of(8)) {
            "they need layers whose widths are multiples of 8".into()
        } else {
            return Ok(());
        }))
    }

    /// The 16-bit precision for a GPU of this compute capability.
    pub fn usual_precision(capability: i32) -> Precision {
        if capability >= AMPERE { Precision::Bf16 } else { Precision::F16 }
    }

    /// Compiles them, which takes a core a few seconds, and loads them.
    pub fn new(gpu: &Gpu, architecture: &Architecture, precision: Precision) -> Result<Self> {
        Self::supports(gpu.capability, architecture, precision)?;
        let (code, _) = Self::compile(gpu.capability, padded_head(architecture), precision)?;
        Ok(Self { module: Arc::new(Module::load(gpu, &code, Self::kernel_names())?), precision })
    }

    /// Machine code for heads that are stored this wide, and the compiler's log. It needs no GPU.
    pub fn compile(capability: i32, head: usize, precision: Precision) -> Result<(Vec<u8>, String)> {
        let levels = nf4::LEVELS.map(|level| format!("{level:?}f")).join(", ");
        let bf16 = u8::from(precision == Precision::Bf16);
        let constants = format!(
            "#define BF16 {bf16}\n#define HEAD {head}\n#define BLOCK {BLOCK_TOKENS}\n#define MAX_KEPT {MAX_KEPT}\n\
             #define LEVELS {levels}\n"
        );
        compile(&(constants + SOURCE), capability)
    }

    /// Every kernel's name.
    pub fn kernel_names() -> impl Iterator<Item = &'static str> {
        SOURCE.split("__global__ void").skip(1).filter_map(|rest| {
            let rest = if rest.starts_with(" __launch_bounds__") { rest.split_once(')')?.1 } else { rest };
            Some(rest.split_once('(')?.0.trim())
        })
    }

    /// Where they run.
    pub fn gpu(&self) -> &Gpu {
        &self.module.gpu
    }

    /// Whether libtorch has flash attention for that GPU.
    pub fn has_flash_attention(&self) -> bool {
        self.gpu().capability >= AMPERE
    }

    /// Launches them among libtorch's own work, on the default stream.
    pub fn beside_libtorch(&self, architecture: &Architecture) -> Result<Kernels> {
        Ok(Kernels::new(Stream::new(&self.module, self.precision, false)?, architecture))
    }

    /// Launches them on a new stream.
    pub(crate) fn on_own_stream(&self, architecture: &Architecture) -> Result<Kernels> {
        Ok(Kernels::new(Stream::new(&self.module, self.precision, true)?, architecture))
    }

    pub(crate) fn precision(&self) -> Precision {
        self.precision
    }
}
