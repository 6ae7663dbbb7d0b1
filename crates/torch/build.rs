//! Compiles the few calls that tch lacks, and links to libtorch.

use std::{env, path::PathBuf};

fn main() {
    const SOURCE: &str = "src/unbound.cpp";
    println!("cargo::rerun-if-changed={SOURCE}");
    let beside_libraries = || Some(PathBuf::from(env::var_os("DEP_TCH_LIBTORCH_LIB")?).parent()?.to_owned());
    let root = env::var_os("LIBTORCH_INCLUDE").map(PathBuf::from).or_else(beside_libraries).unwrap_or_default();
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").opt_level(0).warnings(false).define("NDEBUG", None).include(root.join("include"));
    if let Ok(abi) = env::var("LIBTORCH_CXX11_ABI") {
        build.define("_GLIBCXX_USE_CXX11_ABI", abi.as_str());
    }
    build.file(SOURCE).compile("unbound");
    troupe_libtorch::link();
}
