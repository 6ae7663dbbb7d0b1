//! The adapter that a run starts from: a new one, or that of `lora.init`.

use std::path::PathBuf;

use troupe_input::InputError;
use troupe_model::{Architecture, LoraLayout, peft};
use troupe_settings::{RunFile, Settings};

pub(crate) const INIT: &str = "lora.init";

/// Version 0.
pub struct Start {
    /// Its shape.
    pub layout: LoraLayout,
    /// Those of `lora.init`.
    pub values: Option<Vec<f32>>,
}

impl Start {
    /// Checks it against the model's `architecture`.
    pub fn new(run: &RunFile, architecture: &Architecture) -> Result<Self, InputError> {
        let lora = &run.settings.lora;
        let asked = LoraLayout::on_named(architecture, lora.rank as usize, lora.alpha, &lora.targets)
            .map_err(|problem| run.error("lora.targets", problem))?;
        let Some(folder) = Self::folder(run) else { return Ok(Self { layout: asked, values: None }) };
        let (layout, values) = peft::read(&folder, architecture).map_err(|error| run.error(INIT, error))?;
        let shape =
            |layout: &LoraLayout| [layout.rank.to_string(), layout.alpha.to_string(), layout.targets().join(", ")];
        for ((key, asked), stored) in
            ["lora.rank", "lora.alpha", "lora.targets"].into_iter().zip(shape(&asked)).zip(shape(&layout))
        {
            if asked != stored && run.is_given(key) {
                return Err(run.error(key, format!("the adapter of {INIT} has {stored}; leave this setting out")));
            }
        }
        Ok(Self { layout, values: Some(values) })
    }

    /// That of the adapter of `lora.init`.
    pub(crate) fn folder(run: &RunFile) -> Option<PathBuf> {
        Some(adapter_in(run.resolve(INIT, run.settings.lora.init.as_ref()?)))
    }

    /// Writes the adapter's shape into `settings`.
    pub(crate) fn resolve(&self, run: &RunFile, settings: &mut Settings) {
        let lora = &mut settings.lora;
        (lora.rank, lora.alpha, lora.targets) =
            (self.layout.rank as u32, self.layout.alpha, self.layout.chosen_targets());
        lora.init = lora.init.as_ref().map(|folder| run.resolve(INIT, folder).display().to_string());
    }

    /// Tells one `lora.init` from another.
    pub fn hash(&self) -> Option<String> {
        self.values.as_ref().map(|values| blake3::hash(bytemuck::cast_slice(values)).to_string())
    }
}

/// The adapter that is meant by `folder`, which may be a run directory.
pub(crate) fn adapter_in(folder: PathBuf) -> PathBuf {
    if folder.join("adapter").join(peft::CONFIG).exists() { folder.join("adapter") } else { folder }
}
