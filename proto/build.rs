//! Generates the protocol's code with protox, so that no protoc is needed.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=troupe");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_source_info(true).include_imports(true);
    compiler.open_files(["troupe/v1/environment.proto", "troupe/v1/learner.proto"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptor.bin"), compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure()
        // Sorted maps keep sums of rewards, and so whole runs, reproducible.
        .btree_map(".")
        .bytes(".troupe.v1.Chunk.data")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
