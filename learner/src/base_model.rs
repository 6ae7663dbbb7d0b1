//! Finds the model that a run file names, and readies it for the learner and for actors.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use indicatif::ProgressBar;
use tracing::info;
use troupe_chat::Chat;
use troupe_model::{
    Architecture, Checkpoint, ModelError, Store, StoredFile,
    hub::{Files, Hub},
};
use troupe_service::{InputError, RunFile, process, terminal};

pub(crate) struct BaseModel {
    /// A name on the Hub, or an absolute path.
    pub name: String,
    /// The Hub's commit, for a model from there.
    pub commit: Option<String>,
    pub checkpoint: Checkpoint,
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
            Architecture::read(&download(run, Files::Config)?).map_err(|error| blame(&error))?;
            let folder = download(run, Files::All)?;
            let commit = folder.file_name().map(|commit| commit.to_string_lossy().into_owned());
            (folder, name.clone(), commit)
        };

        let checkpoint = Checkpoint::open(&folder).map_err(|error| blame(&error))?;
        let chat = Chat::from_checkpoint(&folder).map_err(|error| blame(&error))?;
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
        Ok(Self { name, commit, checkpoint, chat, int8, tokenizer })
    }

    /// The longest episode, in tokens.
    pub fn max_context(&self, run: &RunFile) -> Result<u32, InputError> {
        let limit = u32::try_from(self.checkpoint.architecture().max_positions).unwrap_or(u32::MAX);
        match run.settings.sampling.max_context {
            Some(asked) if asked > limit => {
                Err(run.error("sampling.max_context", format!("the model's limit is {limit}")))
            }
            asked => Ok(asked.unwrap_or(limit)),
        }
    }
}

fn download(run: &RunFile, files: Files) -> anyhow::Result<PathBuf> {
    let model = &run.settings.model;
    let mut current: Option<ProgressBar> = None;
    let mut progress = |file: &str, done: u64, total: u64| {
        if let Some(finished) = current.take_if(|bar| bar.message() != file) {
            finished.finish_and_clear();
        }
        let bar = current.get_or_insert_with(|| {
            info!("downloading {file} of {}", model.name);
            terminal::transfer_bar(file, total)
        });
        bar.set_position(done);
    };
    let folder = Hub::from_env().snapshot(&model.name, &model.revision, files, &mut progress);
    current.inspect(ProgressBar::finish_and_clear);
    folder.map_err(|error| if error.is_input() { run.error("model.name", error).into() } else { error.into() })
}

fn store_for_actors(folder: &Path, checkpoint: &Checkpoint) -> io::Result<(StoredFile, StoredFile)> {
    let store = Store::open(process::cache_dir().join("models"))?;
    let tokenizer = fs::read(folder.join("tokenizer.json"))?;
    Ok((store.quantized(checkpoint)?, store.put(|out| out.write_all(&tokenizer))?))
}
