//! Everything that touches CUDA, each call as NVIDIA's manuals give it. Nothing here is newer than driver 525.
//!
//! The host never reads an [`Address`], so a wrong one can fail the GPU's work, but not corrupt this process's memory.
#![allow(unsafe_code)]

/// Calls a function of the driver, cuBLAS or NVRTC, and names it if it fails.
macro_rules! call {
    (driver::$function:ident($($argument:expr),* $(,)?)) => {
        call!($function, cudarc::driver::sys::$function, $($argument),*)
    };
    ($library:ident::$function:ident($($argument:expr),* $(,)?)) => {
        super::toolkit::$library::functions().and_then(|library| call!($function, library.$function, $($argument),*))
    };
    ($name:ident, $function:expr, $($argument:expr),*) => {
        // SAFETY: every caller passes handles that it owns, and pointers to values that outlive the call.
        unsafe { ($function)($($argument),*) }
            .result()
            .map_err(|error| crate::CudaError(format!("{} failed with {:?}", stringify!($name), error.0)))
    };
}

mod module;
mod staging;
mod stream;
mod toolkit;

use std::{ffi::CStr, ptr::null_mut};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

pub use self::stream::{Grid, Output, Stream, View};
pub(crate) use self::{
    module::{Module, compile},
    staging::Staging,
    stream::{Graph, WORKSPACE_BYTES},
};
use crate::{CudaError, Result};

/// A place in the GPU's memory, or 0 for none. libtorch shares the context, so a tensor's pointer is one too.
pub type Address = u64;

/// What the driver of `crates/emulator` starts its GPUs' names with.
const EMULATED: &str = "Emulated";

/// A GPU, through its primary context. That is never released, since libtorch may be using it too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    context: usize,
    /// Among those that CUDA sees.
    pub index: usize,
    /// For people.
    pub name: String,
    /// Its compute capability, such as 75 for a T4.
    pub capability: i32,
    pub(crate) processors: usize,
}

impl Gpu {
    /// The name of each GPU that CUDA sees. It takes none of their memory.
    pub fn names() -> Result<Vec<String>> {
        // SAFETY: it only loads the library, whose initializers have no preconditions.
        if !unsafe { sys::is_culib_present() } {
            return Err(CudaError("this machine has no NVIDIA driver, or this container was not given the GPU".into()));
        }
        let mut count = 0;
        call!(driver::cuInit(0))?;
        call!(driver::cuDeviceGetCount(&mut count))?;
        let name = |index| {
            let (mut device, mut name) = (0, [0u8; 256]);
            call!(driver::cuDeviceGet(&mut device, index))?;
            call!(driver::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into())
        };
        (0..count).map(name).collect()
    }

    /// Opens the GPU with this `index`.
    pub fn open(index: usize) -> Result<Self> {
        let (names, mut device, mut context) = (Self::names()?, 0, null_mut());
        let Some(name) = names.get(index).cloned() else {
            return Err(CudaError(format!("CUDA sees {} GPUs, which are numbered from 0", names.len())));
        };
        call!(driver::cuDeviceGet(&mut device, index as i32))?;
        call!(driver::cuDevicePrimaryCtxRetain(&mut context, device))?;
        let attribute = |attribute| {
            let mut value = 0;
            call!(driver::cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value)
        };
        Ok(Self {
            context: context as usize,
            index,
            name,
            capability: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        })
    }

    /// Whether it is the tests' stand-in, whose memory is the host's.
    pub fn is_emulated(&self) -> bool {
        self.name.starts_with(EMULATED)
    }

    /// Whether CUDA's GPUs are those.
    pub fn are_emulated() -> bool {
        Self::names().is_ok_and(|names| names.iter().any(|name| name.starts_with(EMULATED)))
    }

    /// The bytes that no process holds, and all of them.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        self.bind()?;
        call!(driver::cuMemGetInfo_v2(&mut free, &mut total)).map(|()| (free, total))
    }

    /// Fails if a kernel's fault has ruined the context, for libtorch too. Otherwise it waits for all the GPU's work.
    pub fn check_health(&self) -> Result<()> {
        self.bind()?;
        call!(driver::cuCtxSynchronize())
    }

    /// Memory that holds anything at first.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let mut address = 0;
        self.bind()?;
        call!(driver::cuMemAlloc_v2(&mut address, bytes.max(1)))
            .map_err(|error| CudaError(format!("cannot reserve {} MiB on the GPU: {error}", bytes >> 20)))?;
        Ok(Buffer { gpu: self.clone(), address, bytes })
    }

    /// A context belongs to a thread, so every entry to this module starts here. It costs no call to the GPU.
    fn bind(&self) -> Result<()> {
        call!(driver::cuCtxSetCurrent(self.context as sys::CUcontext))
    }
}

/// Memory on the GPU. Whoever drops it must have waited for the work that uses it.
#[derive(Debug)]
pub(crate) struct Buffer {
    gpu: Gpu,
    pub address: Address,
    pub bytes: usize,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        drop(self.gpu.bind().and_then(|()| call!(driver::cuMemFree_v2(self.address))));
    }
}
