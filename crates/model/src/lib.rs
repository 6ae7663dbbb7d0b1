//! A checkpoint as data: Hub access, the architecture, tensors and the int8 format.

mod architecture;
mod checkpoint;
pub mod hub;
pub mod int8;
mod lora;
pub mod peft;
mod store;
mod tensor;

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

pub use architecture::{Architecture, EMBEDDING, FINAL_NORM, Projection};
pub use checkpoint::Checkpoint;
pub use lora::{LoraLayout, LoraPair};
pub use store::{Store, StoredFile};
pub use tensor::{Precision, TensorData, TensorFile};

/// A model's file cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct ModelError {
    /// The file at fault.
    pub path: PathBuf,
    /// What is wrong with it.
    pub problem: String,
}

impl ModelError {
    fn new(path: &Path, problem: impl Display) -> Self {
        Self { path: path.to_owned(), problem: problem.to_string() }
    }
}
