//! The model and the adapter of `[teacher]`.

use std::{collections::HashMap, fmt::Display, path::Path};

use anyhow::bail;
use serde_json::Value;
use troupe_model::{Checkpoint, Config, LoraLayout, hub::Files, peft};
use troupe_settings::{Quantization, RunFile, Settings};

use crate::{BaseModel, Location, lineage, locate, start::adapter_in};

const NAME: &str = "teacher.name";
const ADAPTER: &str = "teacher.adapter";

/// One that is known to read the base model's ids.
pub struct Teacher {
    /// Unless it is the base model.
    pub checkpoint: Option<Checkpoint>,
    /// On that model.
    pub adapter: Option<(LoraLayout, Vec<f32>)>,
    /// Tells it from others.
    pub hash: String,
}

impl Teacher {
    /// That of `run`, if it has one. `settings` are told where it was found.
    pub fn open(run: &RunFile, base: &BaseModel, settings: &mut Settings) -> anyhow::Result<Option<Self>> {
        if settings.teacher.weight() == 0.0 {
            return Ok(None);
        }
        let (blame, mut checkpoint, mut name) =
            (|problem: &dyn Display| run.error(NAME, problem), None, base.name.clone());
        if let Some(found) = Self::locate(run, Files::All)? {
            let own = Checkpoint::open(&found.folder).map_err(|error| blame(&error))?;
            let (ours, theirs) =
                (tokens(base.checkpoint.folder())?, tokens(&found.folder).map_err(|error| blame(&error))?);
            let differing = (0..base.vocab() as u64)
                .find(|id| ours.get(id) != theirs.get(id) || *id >= own.architecture().vocab as u64);
            if let Some(id) = differing {
                let [ours, theirs] =
                    [ours, theirs].map(|tokens| tokens.get(&id).map_or("nothing".into(), |it| format!("{it:?}")));
                bail!(blame(&format!(
                    "{} has another tokenizer than {}: its token {id} is {theirs}, and not {ours}. A teacher scores the \
                     student's own tokens; for any other model, serve it and use warm_start.url",
                    found.name, base.name
                )));
            }
            let own = if settings.model.quantization == Quantization::Nf4 { own.in_nf4() } else { own };
            settings.teacher.revision = found.commit.unwrap_or_else(|| settings.teacher.revision.clone());
            (settings.teacher.name, name, checkpoint) = (Some(found.name.clone()), found.name, Some(own));
        }
        let (model, mut hash) = (checkpoint.as_ref().unwrap_or(&base.checkpoint), blake3::Hasher::new());
        hash.update(model.digest().map_err(|error| blame(&error))?.as_bytes());
        let mut adapter = None;
        if let Some(folder) = &mut settings.teacher.adapter {
            let (found, blame) =
                (adapter_in(run.resolve(ADAPTER, &*folder)), |problem: &dyn Display| run.error(ADAPTER, problem));
            if let Some(problem) = lineage::check_base(&found, &name, model).map_err(|error| blame(&error))? {
                bail!(blame(&problem.replace("model.name", NAME)));
            }
            let (layout, values) = peft::read(&found, model.architecture()).map_err(|error| blame(&error))?;
            hash.update(bytemuck::cast_slice(&values)).update(&layout.alpha.to_le_bytes());
            (*folder, adapter) = (found.display().to_string(), Some((layout, values)));
        }
        Ok(Some(Self { checkpoint, adapter, hash: hash.finalize().to_string() }))
    }

    /// What a memory plan needs of that of `run`, whose base model has `base`: any other model, and its adapter's size.
    pub fn outline(run: &RunFile, base: &Config) -> anyhow::Result<(Option<Config>, usize)> {
        let found = Self::locate(run, Files::Config)?;
        let config =
            found.map(|found| Config::read(&found.folder)).transpose().map_err(|error| run.error(NAME, error))?;
        let folder = run.settings.teacher.adapter.as_ref().map(|folder| adapter_in(run.resolve(ADAPTER, folder)));
        let adapter = folder.map(|folder| peft::read(&folder, &config.as_ref().unwrap_or(base).architecture));
        let adapter = adapter.transpose().map_err(|error| run.error(ADAPTER, error))?;
        Ok((config, adapter.map_or(0, |(layout, _)| layout.parameters)))
    }

    fn locate(run: &RunFile, files: Files) -> anyhow::Result<Option<Location>> {
        let teacher = &run.settings.teacher;
        let blame = |problem: &dyn Display| {
            run.error(NAME, problem.to_string().replace("lora.init", ADAPTER).replace("model.name", NAME))
        };
        teacher
            .name
            .as_ref()
            .map(|name| locate(name, &run.resolve(NAME, name), &teacher.revision, files, &blame))
            .transpose()
    }
}

/// The text of each id of the model in `folder`.
fn tokens(folder: &Path) -> anyhow::Result<HashMap<u64, String>> {
    let tokenizer: Value = serde_json::from_slice(&troupe_chat::checkpoint_tokenizer(folder)?)?;
    let vocab = &tokenizer["model"]["vocab"];
    let named = vocab.as_object().into_iter().flatten().map(|(text, id)| (id.as_u64(), Some(&**text)));
    let listed = vocab.as_array().into_iter().flatten().zip(0..).map(|(piece, id)| (Some(id), piece[0].as_str()));
    let added = tokenizer["added_tokens"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| (it["id"].as_u64(), it["content"].as_str()));
    Ok(named.chain(listed).chain(added).filter_map(|(id, text)| Some((id?, text?.into()))).collect())
}
