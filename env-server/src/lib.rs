//! The registry of environments: [`build`] makes the one that a run file names, and the binary serves it.
//!
//! It must not know of tokens, of libtorch, or how any environment works. They are in `environments/`.

mod registry;
mod schema;

pub use registry::{KINDS, build, built_in, run_file_schema, served};
pub use troupe_env_agent::{front, read_reward};
