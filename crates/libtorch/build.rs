//! Names a wrong libtorch at the start of the build. torch-sys would only fail later, deep in C++.

use std::{env, fs, path::Path};

/// What the workspace's tch binds. scripts/cargo.sh names another when it puts another tch in its place.
const VERSION: &str = "2.13.0";

fn main() {
    for name in ["LIBTORCH", "LIBTORCH_INCLUDE", "LIBTORCH_USE_PYTORCH", "PINNED_LIBTORCH"] {
        println!("cargo::rerun-if-env-changed={name}");
    }
    // torch-sys checks the version of a Python installation by itself.
    if env::var_os("LIBTORCH_USE_PYTORCH").is_some() {
        return;
    }
    let root = env::var("LIBTORCH_INCLUDE").or_else(|_| env::var("LIBTORCH")).unwrap_or_else(|_| "/usr".into());
    let version = env::var("PINNED_LIBTORCH").unwrap_or_else(|_| VERSION.into());
    let remedy = "In a checkout of Troupe, `make libtorch` fetches it and prints the folder to set LIBTORCH to.";
    match installed_version(Path::new(&root)) {
        Some(found) if found == version => {}
        Some(found) if found == "2.11.0" => {
            println!("cargo::error={root} holds libtorch {found}. Build for it with `make`, or with scripts/cargo.sh.");
        }
        Some(found) => println!("cargo::error={root} holds libtorch {found}, and Troupe needs {version}. {remedy}"),
        None => println!("cargo::error=The learner needs libtorch {version}, and {root} holds none. {remedy}"),
    }
}

fn installed_version(root: &Path) -> Option<String> {
    // Older releases define the version in the second header.
    ["include/torch/headeronly/version.h", "include/torch/csrc/api/include/torch/version.h"].iter().find_map(|path| {
        let header = fs::read_to_string(root.join(path)).ok()?;
        let part = |name: &str| {
            header
                .lines()
                .find_map(|line| Some(line.strip_prefix("#define TORCH_VERSION_")?.strip_prefix(name)?.trim()))
        };
        Some(format!("{}.{}.{}", part("MAJOR")?, part("MINOR")?, part("PATCH")?))
    })
}
