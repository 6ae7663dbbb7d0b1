//! cuBLAS and NVRTC, of one release.
//!
//! cudarc would load `libcublas.so` first, which is a system toolkit's. That would bind to the cuBLASLt that libtorch
//! has loaded, and end the process at a symbol which that one lacks. So these two are opened here.

use std::{
    ffi::{c_char, c_int, c_void},
    sync::OnceLock,
};

use cudarc::{
    cublas::sys::{
        cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasOperation_t, cublasStatus_t,
        cudaDataType, cudaStream_t,
    },
    nvrtc::sys::{nvrtcProgram, nvrtcResult},
};
use libloading::os::unix::{Library, RTLD_NOW};

use crate::{CudaError, Result};

/// Declares a library's functions, which all give a `$status`.
macro_rules! library {
    ($name:ident -> $status:ty { $($function:ident($($parameter:ty),*);)* }) => {
        #[allow(non_snake_case)]
        pub(super) mod $name {
            use super::*;

            pub struct Functions { $(pub $function: unsafe extern "C" fn($($parameter),*) -> $status,)* }

            pub fn functions() -> Result<&'static Functions> {
                static FOUND: OnceLock<Result<Functions>> = OnceLock::new();
                let find = || {
                    let library = Box::leak(Box::new(open(stringify!($name))?));
                    let missing = |error: libloading::Error| CudaError(error.to_string());
                    // SAFETY: the types are those of NVIDIA's headers, and the library is never closed.
                    unsafe { Ok(Functions { $($function: *library.get(stringify!($function)).map_err(missing)?,)* }) }
                };
                FOUND.get_or_init(find).as_ref().map_err(Clone::clone)
            }
        }
    };
}

library!(cublas -> cublasStatus_t {
    cublasCreate_v2(*mut cublasHandle_t);
    cublasDestroy_v2(cublasHandle_t);
    cublasSetStream_v2(cublasHandle_t, cudaStream_t);
    cublasSetWorkspace_v2(cublasHandle_t, *mut c_void, usize);
    cublasSetMathMode(cublasHandle_t, cublasMath_t);
    cublasGemmEx(
        cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int, *const c_void,
        *const c_void, cudaDataType, c_int, *const c_void, cudaDataType, c_int, *const c_void,
        *mut c_void, cudaDataType, c_int, cublasComputeType_t, cublasGemmAlgo_t
    );
});

library!(nvrtc -> nvrtcResult {
    nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char);
    nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
    nvrtcDestroyProgram(*mut nvrtcProgram);
});

/// The emulator's, if its driver is in use. Otherwise that of libtorch's release of CUDA, or the newest.
fn open(name: &str) -> Result<Library> {
    // SAFETY: the initializers of these libraries have no preconditions.
    let load = |file: &str, flags| unsafe { Library::open(Some(file), RTLD_NOW | flags) }.ok();
    let is_loaded = |major: &u8| load(&format!("libcublas.so.{major}"), libc::RTLD_NOLOAD).is_some();
    let mut majors = [13, 12].into_iter().find(is_loaded).into_iter().chain([13, 12]);
    let remedy = "install the CUDA toolkit, or add the folder of NVIDIA's libraries from PyTorch to LD_LIBRARY_PATH";
    load("libtroupe_emulator.so", libc::RTLD_NOLOAD)
        .or_else(|| majors.find_map(|major| load(&format!("lib{name}.so.{major}"), 0)))
        .ok_or_else(|| CudaError(format!("lib{name}.so.13 was not found, and nor was .12; {remedy}")))
}
