//! An adapter that is to be served, and the settings that its folders imply.

use std::path::{Path, PathBuf};

use toml::{Table, Value};
use troupe_base::Origin;
use troupe_input::{InputError, text};
use troupe_model::peft;
use troupe_run::layout::{ADAPTER, BEST, MANIFEST, SETTINGS};
use troupe_settings::RunFile;

pub struct Source {
    /// The model's, in requests.
    pub name: String,
    pub adapter: PathBuf,
    /// Its base model, and how its run was evaluated if that is at hand.
    pub run: RunFile,
}

impl Source {
    /// From `[NAME=]DIR`, under the `overrides` of `--set`.
    pub fn new(given: &str, overrides: &[String]) -> anyhow::Result<Self> {
        // A sweep's folders have `=` in their names.
        let named = given.split_once('=').filter(|(name, _)| !name.is_empty() && !Path::new(given).exists());
        let folder = Path::new(named.map_or(given, |(_, folder)| folder));
        let found =
            [folder.into(), folder.join(ADAPTER)].into_iter().find(|it: &PathBuf| it.join(peft::CONFIG).exists());
        let adapter = found.ok_or_else(|| {
            InputError(format!(
                "{} holds no LoRA adapter; a language model's run writes one when it ends",
                folder.display()
            ))
        })?;
        let adapter = adapter.canonicalize()?;
        let run_folder = adapter.parent().filter(|parent| parent.join(MANIFEST).exists());
        let name_of = |folder: &Path| folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let name = match (named, run_folder) {
            (Some((name, _)), _) => name.into(),
            (_, Some(run)) if adapter.ends_with(ADAPTER) => name_of(run),
            (_, Some(run)) if adapter.ends_with(BEST) => format!("{}/{BEST}", name_of(run)),
            _ => name_of(&adapter),
        };

        let mut settings = match run_folder.map(|run| run.join(SETTINGS)).filter(|path| path.exists()) {
            Some(path) => {
                text::read(&path)?.parse().map_err(|error| InputError(format!("{}: {error}", path.display())))?
            }
            // Only the context ends a reply.
            None => toml::toml! { sampling.max_new_tokens = 0x7fff_ffff },
        };
        settings.retain(|table, _| table == "sampling" || table == "eval");
        settings.insert("model".into(), model(&adapter)?.into());
        let run = RunFile::implied(&adapter.join(peft::CONFIG), &settings, overrides)?;
        Ok(Self { name, adapter, run })
    }
}

/// The table `[model]` of the base that `adapter` was trained on.
fn model(adapter: &Path) -> anyhow::Result<Table> {
    let (config, origin) = (peft::Config::read(adapter).map_err(InputError::new)?, Origin::read(adapter)?);
    let here = |name: String| Path::new(&name).canonicalize().map_or(name, |folder| folder.display().to_string());
    let settings = [
        ("name", config.base_model_name_or_path.map(here).map(Value::from)),
        ("revision", config.revision.map(Value::from)),
        ("quantization", origin.as_ref().filter(|origin| origin.nf4).map(|_| "nf4".into())),
        ("raw_prompts", origin.map(|origin| origin.raw_prompts.into())),
    ];
    Ok(settings.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect())
}
