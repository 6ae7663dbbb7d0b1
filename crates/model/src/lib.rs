//! A checkpoint as data: Hub access, the architecture, tensors, quantized formats and adapters.
//! It must not know any backend that computes with them.

mod architecture;
mod checkpoint;
mod config;
#[cfg(feature = "hub")]
pub mod hub;
pub mod int8;
mod lora;
pub mod merge;
pub mod nf4;
pub mod peft;
mod store;
mod tensor;

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

pub use architecture::{Activation, Architecture, EMBEDDING, FINAL_NORM, Norm, Projection, Stack, Variant, Window};
pub use checkpoint::Checkpoint;
pub use config::Config;
pub use lora::{LoraLayout, LoraPair};
pub use store::{Store, StoredFile};
pub use tensor::{Precision, TensorData, TensorFile};

/// A weight, in the form that the model computes with.
#[derive(Debug)]
pub enum Weight {
    /// Plain numbers.
    Dense(TensorData),
    /// Four bits each.
    Nf4(Box<nf4::Matrix>),
}

impl Weight {
    /// The numbers that it stands for.
    pub fn to_f32(&self) -> Vec<f32> {
        match self {
            Self::Dense(data) => data.to_f32(),
            Self::Nf4(matrix) => matrix.to_f32(),
        }
    }
}

/// Somewhere that a model's weights can be read from, one at a time.
pub trait WeightSource {
    /// What the weights compute.
    fn architecture(&self) -> &Architecture;

    /// One of [`Architecture::matrices`].
    fn weight(&self, name: &str, shape: [usize; 2]) -> Result<Weight, ModelError>;

    /// One of [`Architecture::tables`].
    fn table(&self, name: &str, shape: &[usize]) -> Result<TensorData, ModelError>;
}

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

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T, ModelError> {
    let text = troupe_input::text::read_verbatim(path).map_err(|error| ModelError::new(path, error))?;
    serde_json::from_str(&text).map_err(|error| ModelError::new(path, error))
}
