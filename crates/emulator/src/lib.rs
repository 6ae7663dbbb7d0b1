//! For tests: stand-ins for CUDA's driver, cuBLAS, NVRTC and libtorch's attention, which run the GPU's kernels on a CPU.
//! It must not know the rest of Troupe.
//!
//! Troupe loads them in place of NVIDIA's, so all of its GPU code runs as it is. They refuse what NVIDIA's manuals
//! forbid, run queued work as late and in as awkward an order as its streams allow, fill new memory with NaN, and stop
//! at a misaligned access or one past the end of a buffer. They cannot show speed, a race inside a kernel that warps
//! running ahead do not expose, or a rule that both they and Troupe have misread.
//!
//! `EMULATED_GPUS` has a digit for each GPU, such as `11` for two [`T4`]s. A GPU fails from when the folder that
//! `EMULATED_LOST` names has a file named for its index.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CString, c_char},
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use libloading::Library;

/// The index of the GPU with bfloat16 and flash attention.
pub const A100: usize = 0;
/// That of the one with neither.
pub const T4: usize = 1;
/// That of the one that is too old for the kernels.
pub const V100: usize = 2;

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!($name))),*] };
}

const FILES: [(&str, &str); 7] =
    files!("queue.h", "driver.cpp", "cublas.cpp", "nvrtc.cpp", "threads.h", "attention.cpp", "build.sh");

/// The folder of the libraries, in the user's cache. The first call builds them.
pub fn folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| build().expect("the emulator can be built"))
}

fn build() -> std::io::Result<PathBuf> {
    let libtorch = fs::canonicalize(env!("LIBTORCH"))?;
    let hash = blake3::hash(format!("{FILES:?}{libtorch:?}").as_bytes()).to_hex();
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = cache.unwrap_or_else(env::temp_dir).join(format!("troupe/emulator-{hash:.12}"));
    fs::create_dir_all(&folder)?;
    let lock = File::create(folder.join("lock"))?;
    lock.lock()?;
    if !folder.join("built").exists() {
        FILES.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
        assert!(Command::new("sh").arg("build.sh").arg(libtorch).current_dir(&folder).status()?.success());
        fs::write(folder.join("built"), "")?;
    }
    Ok(folder)
}

/// Makes this process use the emulator. It must not have used CUDA yet.
pub fn install() {
    driver();
}

fn driver() -> &'static Library {
    static LOADED: OnceLock<Library> = OnceLock::new();
    // SAFETY: it is ours, and its initializers have no preconditions.
    LOADED.get_or_init(|| unsafe { Library::new(folder().join("libcuda.so")) }.expect("the emulator loads"))
}

/// What a thread asked of the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counts {
    /// Kernels, products and fills that the host launched one by one.
    pub launches: usize,
    /// Graphs that it launched.
    pub graphs: usize,
    /// What those held.
    pub graph_nodes: usize,
    /// libtorch's operators, but for those that only make or view a tensor.
    pub operators: usize,
    /// Times that the host blocked, in the driver or in what libtorch would do on a GPU.
    pub waits: usize,
    /// To the GPU.
    pub bytes_sent: usize,
    /// From it.
    pub bytes_received: usize,
}

/// What `work` asks of the GPU on this thread.
pub fn count(work: impl FnOnce()) -> Counts {
    // SAFETY: `driver.cpp` defines it so, and gives the calling thread's own counts.
    let counts = unsafe { driver().get::<extern "C" fn() -> *mut Counts>("emulated_counts") }.expect("it is there")();
    // SAFETY: they live as long as the thread, and no other writes them.
    unsafe { counts.write(Counts::default()) };
    work();
    // SAFETY: as above.
    unsafe { counts.read() }
}

/// Makes the launches of `kernel` by this thread do nothing. `EMULATED_FAULT` does the same for a whole process.
/// In place of a kernel, `recording` makes graphs fail to record, and `context` any kernel ruin the context.
pub fn disable(kernel: &str) {
    let kernel = CString::new(kernel).expect("it is a name");
    // SAFETY: `driver.cpp` defines it so, and copies the name.
    unsafe { driver().get::<extern "C" fn(*const c_char)>("emulated_fault") }.expect("it is there")(kernel.as_ptr());
}
