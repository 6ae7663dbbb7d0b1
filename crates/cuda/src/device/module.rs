//! Source to machine code, and that onto a GPU.

use std::{
    collections::HashMap,
    ffi::{CStr, CString},
    ptr::{null, null_mut},
};

use cudarc::driver::sys;

use super::Gpu;
use crate::{CudaError, Result};

/// Machine code for one compute capability, and the compiler's log. It needs NVRTC, and no GPU.
/// Drivers compile PTX only from their own release or earlier, but load any machine code of their major version.
pub(crate) fn compile(source: &str, capability: i32) -> Result<(Vec<u8>, String)> {
    let (source, architecture) = (text(source)?, text(&format!("--gpu-architecture=sm_{capability}"))?);
    let options = [architecture.as_c_str(), c"--std=c++17", c"--ptxas-options=-v"].map(CStr::as_ptr);
    let (mut program, mut size) = (null_mut(), 0);
    call!(nvrtc::nvrtcCreateProgram(&mut program, source.as_ptr(), c"troupe.cu".as_ptr(), 0, null(), null()))?;
    let compiled = call!(nvrtc::nvrtcCompileProgram(program, options.len() as i32, options.as_ptr()));
    let mut outputs = || {
        call!(nvrtc::nvrtcGetProgramLogSize(program, &mut size))?;
        let mut log = vec![0u8; size];
        call!(nvrtc::nvrtcGetProgramLog(program, log.as_mut_ptr().cast()))?;
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned();
        compiled.clone().map_err(|error| CudaError(format!("{error}: {}", log.trim())))?;
        call!(nvrtc::nvrtcGetCUBINSize(program, &mut size))?;
        let mut code = vec![0u8; size];
        call!(nvrtc::nvrtcGetCUBIN(program, code.as_mut_ptr().cast())).map(|()| (code, log))
    };
    let outputs = outputs();
    call!(nvrtc::nvrtcDestroyProgram(&mut program)).and(outputs)
}

/// Kernels on a GPU.
#[derive(Debug)]
pub(crate) struct Module {
    pub gpu: Gpu,
    handle: usize,
    functions: HashMap<&'static str, usize>,
}

impl Module {
    /// Loads `code` from [`compile`], and finds its kernels of these `names`.
    pub fn load(gpu: &Gpu, code: &[u8], names: impl Iterator<Item = &'static str>) -> Result<Self> {
        let mut handle = null_mut();
        gpu.bind()?;
        call!(driver::cuModuleLoadData(&mut handle, code.as_ptr().cast()))?;
        let mut module = Self { gpu: gpu.clone(), handle: handle as usize, functions: HashMap::new() };
        for name in names {
            let (mut function, symbol) = (null_mut(), text(name)?);
            call!(driver::cuModuleGetFunction(&mut function, handle, symbol.as_ptr()))?;
            module.functions.insert(name, function as usize);
        }
        Ok(module)
    }

    pub(super) fn function(&self, name: &str) -> sys::CUfunction {
        self.functions[name] as sys::CUfunction
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        drop(self.gpu.bind().and_then(|()| call!(driver::cuModuleUnload(self.handle as sys::CUmodule))));
    }
}

fn text(text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| CudaError(error.to_string()))
}
