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

pub use architecture::{
    Activation, Architecture, Attention, Branch, Delta, EMBEDDING, FINAL_NORM, LAYER_INPUTS, Layer, LayerInputs, Mixer,
    Projection, Rope, Stack, Table, Variant,
};
pub use checkpoint::Checkpoint;
pub use config::Config;
pub use lora::{LoraLayout, LoraPair};
pub use store::{Store, StoredFile};
pub use tensor::{HostTable, Precision, TensorData, TensorFile};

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

impl HostTable {
    fn read(source: &(impl WeightSource + ?Sized)) -> Result<Option<Self>, ModelError> {
        let Some(shape) = source.architecture().layer_inputs_shape() else { return Ok(None) };
        let TensorData { precision, bytes } = source.table(LAYER_INPUTS, &shape)?;
        Ok(Some(Self { precision, width: shape[1], bytes: bytes.into() }))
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

    /// [`LAYER_INPUTS`], if the model has them.
    fn layer_inputs(&self) -> Result<Option<HostTable>, ModelError> {
        HostTable::read(self)
    }

    /// Those of `layer`.
    fn tables_of(&self, layer: usize) -> Result<Tables<Vec<f32>>, ModelError> {
        let architecture = self.architecture();
        let read = |&table: &Table| {
            let Some((name, shape)) = architecture.table(layer, table) else {
                let normed = architecture.cached(layer).filter(|it| it.value_norm && table == Table::Value);
                return Ok(normed.map(|attention| vec![1.0; attention.head_dim]));
            };
            let offset = if table.is_offset() { architecture.variant.norm_offset } else { 0.0 };
            Ok(Some(self.table(&name, &shape)?.to_f32().into_iter().map(|value| value + offset).collect()))
        };
        Table::ALL.iter().map(read).collect::<Result<_, _>>().map(Tables)
    }

    /// What the last norm multiplies by.
    fn final_norm(&self) -> Result<Vec<f32>, ModelError> {
        let Architecture { hidden, variant, .. } = self.architecture();
        Ok(self.table(FINAL_NORM, &[*hidden])?.to_f32().into_iter().map(|it| it + variant.norm_offset).collect())
    }
}

/// A layer's small weights, as they are computed with: a norm's has its offset.
#[derive(Clone, Debug)]
pub struct Tables<T>(Vec<Option<T>>);

impl<T> Tables<T> {
    /// One of them, if the layer has it.
    pub fn get(&self, table: Table) -> Option<&T> {
        self.0[table as usize].as_ref()
    }

    /// What `each` makes of every one.
    pub fn map<'a, U>(&'a self, mut each: impl FnMut(Table, &'a T) -> U) -> Tables<U> {
        Tables(Table::ALL.iter().map(|&table| self.get(table).map(|it| each(table, it))).collect())
    }
}

/// For one that the layer's mixer or branch must have.
impl<T> std::ops::Index<Table> for Tables<T> {
    type Output = T;

    fn index(&self, table: Table) -> &T {
        self.get(table).expect("the architecture lists it")
    }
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
