//! Build support: checks the version of libtorch and links to it.
//! It must not know the rest of Troupe.

use std::{
    env,
    path::{Path, PathBuf},
};

/// Lets the calling package's binaries and tests find libtorch at run time.
/// Call it from the `build.rs` of a package that depends on torch-sys directly.
pub fn link() {
    println!("cargo::rerun-if-changed=build.rs");
    let Some(lib) = env::var_os("DEP_TCH_LIBTORCH_LIB").map(PathBuf::from) else { return };
    // The link in a checkout moves when a GPU build replaces a CPU one.
    println!("cargo::rerun-if-changed={}", lib.join("libtorch.so").display());
    // Resolved, so that an installed binary does not depend on a link inside the checkout.
    let lib = lib.canonicalize().unwrap_or(lib);
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", lib.display());
    if lib.join("libtorch_cuda.so").exists() {
        // No symbol of ours refers to the CUDA library, so the linker would drop it.
        println!("cargo::rustc-link-arg=-Wl,--push-state,--no-as-needed,-ltorch_cuda,--pop-state");
    }
    if let Some(nvrtc) = nvrtc_beside(&lib) {
        // Troupe opens NVRTC by name, and libtorch 2.11 has not loaded it. Unlike a RUNPATH, an RPATH also serves
        // NVRTC when it opens its builtins.
        println!("cargo::rustc-link-arg=-Wl,--disable-new-dtags,-rpath,{}", nvrtc.display());
    }
}

/// The folder where pip has put NVRTC, if `lib` is a Python installation's `torch/lib`.
fn nvrtc_beside(lib: &Path) -> Option<PathBuf> {
    let nvidia = lib.parent()?.with_file_name("nvidia");
    let names = [("cu13/lib", "libnvrtc.so.13"), ("cuda_nvrtc/lib", "libnvrtc.so.12")];
    names.into_iter().find_map(|(folder, name)| Some(nvidia.join(folder)).filter(|folder| folder.join(name).exists()))
}
