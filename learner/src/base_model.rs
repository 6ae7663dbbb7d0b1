//! Finds the model that a run file names, and readies it for the learner and for actors.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use indicatif::ProgressBar;
use serde_json::json;
use tracing::info;
use troupe_chat::{Chat, ChatError};
use troupe_model::{
    Architecture, Checkpoint, ModelError, Store, StoredFile,
    hub::{Files, Hub},
};
use troupe_service::{InputError, RunFile, Settings, process, terminal};

pub(crate) struct BaseModel {
    /// A name on the Hub, or an absolute path.
    pub name: String,
    /// The Hub's commit, for a model from there.
    pub commit: Option<String>,
    pub checkpoint: Checkpoint,
    pub fingerprint: String,
    pub chat: Chat,
    pub int8: StoredFile,
    pub tokenizer: StoredFile,
}

impl BaseModel {
    pub fn open(run: &RunFile) -> anyhow::Result<Self> {
        let name = &run.settings.model.name;
        let blame = |problem: &dyn std::fmt::Display| run.error("model.name", problem);
        let local = run.resolve("model.name", name);
        let (folder, name, commit) = if name.is_empty() {
            bail!(blame(&"this setting is required: a model's name on the Hub, or its folder"));
        } else if local.is_dir() {
            (local.clone(), local.display().to_string(), None)
        } else if name.starts_with(['.', '/', '~']) || local.exists() {
            bail!(blame(&format!("there is no folder {}", local.display())));
        } else {
            // The architecture first, so that an unsupported model is refused before its weights are fetched.
            let fetch = |files| download(run, "model.name", name, &run.settings.model.revision, files);
            Architecture::read(&fetch(Files::Config)?).map_err(|error| blame(&error))?;
            let folder = fetch(Files::All)?;
            let commit = folder.file_name().map(|commit| commit.to_string_lossy().into_owned());
            (folder, name.clone(), commit)
        };

        let checkpoint = Checkpoint::open(&folder).map_err(|error| blame(&error))?;
        let arguments =
            run.settings.model.template_args.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
        let chat = match Chat::from_checkpoint(&folder, template(run)?, arguments) {
            Err(error @ ChatError::Template(_)) if run.settings.model.chat_template.is_some() => {
                bail!(run.error("model.chat_template", error));
            }
            chat => chat.map_err(|error| blame(&error))?,
        };
        let (tokens, rows) = (chat.vocab_size(), checkpoint.architecture().vocab);
        if tokens > rows {
            bail!(blame(&format!("the tokenizer has {tokens} tokens, but the model's embedding has only {rows}")));
        }
        let (int8, tokenizer) = match store_for_actors(&folder, &checkpoint).map_err(io::Error::downcast::<ModelError>)
        {
            Ok(files) => files,
            Err(Ok(fault)) => bail!(blame(&fault)),
            Err(Err(error)) => {
                let cache = process::cache_dir();
                return Err(error).context(format!("cannot write to {}; XDG_CACHE_HOME moves it", cache.display()));
            }
        };
        let fingerprint = checkpoint.fingerprint().map_err(|error| blame(&error))?;
        Ok(Self { name, commit, checkpoint, fingerprint, chat, int8, tokenizer })
    }

    /// Writes into `settings` what the model decides, and where its files were found.
    pub fn resolve(&self, run: &RunFile, settings: &mut Settings) -> Result<(), InputError> {
        let limit = u32::try_from(self.checkpoint.architecture().max_positions).unwrap_or(u32::MAX);
        if *settings.sampling.max_context.get_or_insert(limit) > limit {
            return Err(run.error("sampling.max_context", format!("the model's limit is {limit}")));
        }
        let model = &mut settings.model;
        model.name.clone_from(&self.name);
        model.revision = self.commit.clone().unwrap_or_else(|| model.revision.clone());
        let template_path = model.chat_template.as_ref().map(|source| run.resolve("model.chat_template", source));
        if let Some(path) = template_path.filter(|path| path.exists()) {
            model.chat_template = Some(path.display().to_string());
        }
        Ok(())
    }
}

/// The template that replaces the model's own: a Jinja file, or that of another model.
fn template(run: &RunFile) -> anyhow::Result<Option<String>> {
    const KEY: &str = "model.chat_template";
    let Some(source) = &run.settings.model.chat_template else { return Ok(None) };
    let path = run.resolve(KEY, source);
    if path.is_file() || source.starts_with(['.', '/', '~']) && !path.is_dir() || source.ends_with(".jinja") {
        let text = fs::read_to_string(&path)
            .map_err(|error| run.error(KEY, format!("cannot read {}: {error}", path.display())))?;
        return Ok(Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n")));
    }
    let folder = if path.is_dir() { path } else { download(run, KEY, source, "main", Files::Template)? };
    Ok(Some(troupe_chat::checkpoint_template(&folder).map_err(|error| run.error(KEY, error))?))
}

/// Fetches the model `name`, which the setting `key` gave.
fn download(run: &RunFile, key: &str, name: &str, revision: &str, files: Files) -> anyhow::Result<PathBuf> {
    let mut current: Option<ProgressBar> = None;
    let mut progress = |file: &str, done: u64, total: u64| {
        if let Some(finished) = current.take_if(|bar| bar.message() != file) {
            finished.finish_and_clear();
        }
        let bar = current.get_or_insert_with(|| {
            info!("downloading {file} of {name}");
            terminal::transfer_bar(file, total)
        });
        bar.set_position(done);
    };
    let folder = Hub::from_env().snapshot(name, revision, files, &mut progress);
    current.inspect(ProgressBar::finish_and_clear);
    folder.map_err(|error| if error.is_input() { run.error(key, error).into() } else { error.into() })
}

fn store_for_actors(folder: &Path, checkpoint: &Checkpoint) -> io::Result<(StoredFile, StoredFile)> {
    let store = Store::open(process::cache_dir().join("models"))?;
    let tokenizer = fs::read(folder.join("tokenizer.json"))?;
    Ok((store.quantized(checkpoint)?, store.put(|out| out.write_all(&tokenizer))?))
}
