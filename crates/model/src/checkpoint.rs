//! A model's folder, as transformers saves it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use serde::Deserialize;

use crate::{
    Architecture, Config, EMBEDDING, HostTable, ModelError, Precision, TensorData, TensorFile, Weight, WeightSource,
    nf4, read_json,
};

const HEAD: &str = "lm_head.weight";
/// The weights are in this file, or in those that the index lists.
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// The base model's weights, checked against its architecture. They go by the names that a plain decoder gives them.
#[derive(Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    config: Config,
    /// Never empty.
    shards: Vec<TensorFile>,
    /// What the files have in place of the `model.` that starts a name.
    tower: String,
    /// Their name for the vocabulary projection.
    head: String,
    /// Whether projections become NF4 as they are read.
    quantizes: bool,
    /// It takes gigabytes, so every replica shares one.
    layer_inputs: Mutex<Option<HostTable>>,
}

impl Checkpoint {
    /// Opens the model in `folder`, and checks that every weight is there with the right shape.
    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        let config = Config::read(folder)?;
        let shards: Vec<_> =
            shard_names(folder)?.iter().map(|name| TensorFile::open(&folder.join(name))).collect::<Result<_, _>>()?;
        let ending_in = |end: &str| {
            let names = shards.iter().flat_map(|shard| shard.header.offset_keys());
            names.filter(|name| name.ends_with(end)).min_by_key(String::len)
        };
        let tower = ending_in("embed_tokens.weight").unwrap_or(EMBEDDING.into()).replace("embed_tokens.weight", "");
        let head = ending_in(HEAD).unwrap_or(HEAD.into());
        let checkpoint = Self {
            folder: folder.into(),
            config,
            shards,
            tower,
            head,
            quantizes: false,
            layer_inputs: Mutex::default(),
        };
        for (name, shape) in checkpoint.architecture().matrices() {
            match nf4::Stored::find(&checkpoint, &checkpoint.stored_name(&name))? {
                Some(stored) => stored.require_shape(shape)?,
                None => drop(checkpoint.precision(&name, &shape)?),
            }
        }
        for (name, shape) in checkpoint.architecture().tables() {
            checkpoint.precision(&name, &shape)?;
        }
        Ok(checkpoint)
    }

    /// The same model with its blocks' projections in NF4. One that is stored so stays as it is.
    #[must_use]
    pub fn in_nf4(self) -> Self {
        Self { quantizes: !self.config.nf4, ..self }
    }

    /// Whether its projections are read as NF4.
    pub fn is_nf4(&self) -> bool {
        self.quantizes || self.config.nf4
    }

    /// How its embedding is stored, and so its other plain weights as a rule.
    pub fn stored_precision(&self) -> Result<Precision, ModelError> {
        self.precision(EMBEDDING, &[self.architecture().vocab, self.architecture().hidden])
    }

    /// What its `config.json` says.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// What the weights compute.
    pub fn architecture(&self) -> &Architecture {
        &self.config.architecture
    }

    /// Tells one model from another by the start of every matrix, wherever and however it is sharded.
    /// Run directories store it, so it must never change.
    pub fn fingerprint(&self) -> Result<String, ModelError> {
        let mut hasher = blake3::Hasher::new();
        for (name, _) in self.architecture().matrices() {
            let stored = self.stored_name(&name);
            let shard = self.shard_of(&stored);
            let (_, _, range) = shard.describe(&stored)?;
            hasher.update(name.as_bytes()).update(&shard.bytes(range.start..range.end.min(range.start + 4096))?);
        }
        Ok(hasher.finalize().to_string())
    }

    /// Like [`Self::fingerprint`], from the whole of each small tensor and from places all over each large one.
    pub fn digest(&self) -> Result<String, ModelError> {
        const PIECES: usize = 16;
        const PIECE: usize = 8192;
        let (mut hasher, architecture) = (blake3::Hasher::new(), self.architecture());
        for name in architecture.matrices().map(|(name, _)| name).chain(architecture.tables().map(|(name, _)| name)) {
            let stored = self.stored_name(&name);
            let shard = self.shard_of(&stored);
            let (_, _, range) = shard.describe(&stored)?;
            for start in range.clone().step_by(range.len().div_ceil(PIECES).max(PIECE)) {
                hasher.update(&shard.bytes(start..range.end.min(start + PIECE))?);
            }
        }
        Ok(hasher.finalize().to_string())
    }

    /// Changes whenever the weights that are read do, without reading them.
    pub(crate) fn identity(&self) -> io::Result<String> {
        let mut identity = serde_json::to_string(self.architecture())? + if self.quantizes { "nf4" } else { "" };
        for shard in &self.shards {
            let file = shard.file.metadata()?;
            identity += &format!("{:?}", (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
        }
        Ok(identity)
    }

    pub(crate) fn precision(&self, name: &str, shape: &[usize]) -> Result<Precision, ModelError> {
        let name = self.stored_name(name);
        Ok(self.shard_of(&name).locate_floats(&name, shape)?.0)
    }

    pub(crate) fn not_finite(&self, name: &str) -> ModelError {
        ModelError::new(&self.shard_of(&self.stored_name(name)).path, format!("{name} holds NaN or infinity"))
    }

    /// The files' own name for the weight `name`.
    pub(crate) fn stored_name(&self, name: &str) -> String {
        name.strip_prefix("model.").map_or_else(|| self.head.clone(), |rest| format!("{}{rest}", self.tower))
    }

    /// The name of every tensor in the files.
    pub(crate) fn stored_names(&self) -> impl Iterator<Item = String> {
        self.shards.iter().flat_map(|shard| shard.header.offset_keys())
    }

    /// The shard that holds the tensor `stored`, or else the first, which then reports it missing.
    pub(crate) fn shard_of(&self, stored: &str) -> &TensorFile {
        self.shards.iter().find(|shard| shard.contains(stored)).unwrap_or(&self.shards[0])
    }
}

impl WeightSource for Checkpoint {
    fn architecture(&self) -> &Architecture {
        &self.config.architecture
    }

    fn layer_inputs(&self) -> Result<Option<HostTable>, ModelError> {
        let mut shared = self.layer_inputs.lock().unwrap_or_else(PoisonError::into_inner);
        if shared.is_none() {
            *shared = HostTable::read(self)?;
        }
        Ok(shared.clone())
    }

    fn weight(&self, name: &str, shape: [usize; 2]) -> Result<Weight, ModelError> {
        if let Some(stored) = nf4::Stored::find(self, &self.stored_name(name))? {
            return Ok(Weight::Nf4(Box::new(stored.read()?)));
        }
        let data = self.table(name, &shape)?;
        // As in bitsandbytes, the vocabulary projection is left alone.
        if !self.quantizes || name == self.architecture().head() {
            return Ok(Weight::Dense(data));
        }
        Ok(Weight::Nf4(Box::new(nf4::Matrix::quantize(&data).ok_or_else(|| self.not_finite(name))?)))
    }

    fn table(&self, name: &str, shape: &[usize]) -> Result<TensorData, ModelError> {
        let name = self.stored_name(name);
        self.shard_of(&name).read(&name, shape)
    }
}

fn shard_names(folder: &Path) -> Result<BTreeSet<String>, ModelError> {
    if folder.join(WEIGHTS).exists() {
        Ok([WEIGHTS.to_owned()].into())
    } else if folder.join(INDEX).exists() {
        indexed_shards(folder)
    } else {
        Err(ModelError::new(folder, format!("there is no {WEIGHTS}; weights in other formats are not read")))
    }
}

/// The files that the index in `folder` lists.
pub(crate) fn indexed_shards(folder: &Path) -> Result<BTreeSet<String>, ModelError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let path = folder.join(INDEX);
    let names: BTreeSet<_> = read_json::<Index>(&path)?.weight_map.into_values().collect();
    if names.is_empty() { Err(ModelError::new(&path, "the index lists no weights")) } else { Ok(names) }
}
