//! A model's folder, as transformers saves it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
};

use serde::Deserialize;

use crate::{Architecture, ModelError, TensorData, TensorFile};

/// The base model's weights, checked against its architecture.
#[derive(Debug)]
pub struct Checkpoint {
    architecture: Architecture,
    /// Never empty.
    shards: Vec<TensorFile>,
}

impl Checkpoint {
    /// Opens the model in `folder`, and checks that every weight is there with the right shape.
    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        let architecture = Architecture::read(folder)?;
        let shards =
            shard_names(folder)?.iter().map(|name| TensorFile::open(&folder.join(name))).collect::<Result<_, _>>()?;
        let checkpoint = Self { architecture, shards };
        let matrices = checkpoint.architecture.matrices().map(|(name, shape)| (name, shape.to_vec()));
        for (name, shape) in matrices.chain(checkpoint.architecture.tables()) {
            checkpoint.shard_of(&name).locate_floats(&name, &shape)?;
        }
        Ok(checkpoint)
    }

    /// What the weights compute.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// Reads the weight `name`, which must have `shape`.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<TensorData, ModelError> {
        self.shard_of(name).read(name, shape)
    }

    /// Tells one model from another by the start of every matrix, wherever and however it is sharded.
    /// Run directories store it, so it must never change.
    pub fn fingerprint(&self) -> Result<String, ModelError> {
        let mut hasher = blake3::Hasher::new();
        for (name, shape) in self.architecture.matrices() {
            let shard = self.shard_of(&name);
            let (_, range) = shard.locate(&name, &shape)?;
            let mut start = vec![0; range.len().min(4096)];
            shard
                .file
                .read_exact_at(&mut start, range.start as u64)
                .map_err(|error| ModelError::new(&shard.path, error))?;
            hasher.update(name.as_bytes()).update(&start);
        }
        Ok(hasher.finalize().to_string())
    }

    /// Changes whenever the files do, without reading them.
    pub(crate) fn identity(&self) -> io::Result<String> {
        let mut identity = serde_json::to_string(&self.architecture)?;
        for shard in &self.shards {
            let file = shard.file.metadata()?;
            identity += &format!("{:?}", (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
        }
        Ok(identity)
    }

    /// The shard that holds `name`, or else the first, which then reports it missing.
    pub(crate) fn shard_of(&self, name: &str) -> &TensorFile {
        self.shards.iter().find(|shard| shard.contains(name)).unwrap_or(&self.shards[0])
    }
}

fn shard_names(folder: &Path) -> Result<BTreeSet<String>, ModelError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    const SINGLE: &str = "model.safetensors";
    let path = folder.join("model.safetensors.index.json");
    if folder.join(SINGLE).exists() {
        return Ok([SINGLE.to_owned()].into());
    } else if !path.exists() {
        return Err(ModelError::new(folder, format!("there is no {SINGLE}; weights in other formats are not read")));
    }
    let index = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice::<Index>(&bytes)?));
    let names: BTreeSet<_> = index.map_err(|error| ModelError::new(&path, error))?.weight_map.into_values().collect();
    if names.is_empty() { Err(ModelError::new(&path, "the index lists no weights")) } else { Ok(names) }
}
