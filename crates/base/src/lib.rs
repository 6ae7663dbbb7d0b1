//! Finds the model that a run file names, and any teacher, and readies it for the learner and for actors.
//!
//! It also says what an adapter must carry to be used with that model. It must not know libtorch, or how anything trains.

pub mod bundle;
pub mod card;
mod lineage;
mod origin;
mod start;
mod teacher;

use std::{
    fmt::Display,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use serde_json::json;
use tracing::info;
use troupe_chat::{Chat, ChatError};
use troupe_input::{InputError, text};
use troupe_model::{
    Architecture, Checkpoint, ModelError, Store, StoredFile,
    hub::{Files, Hub, Models},
    peft,
};
use troupe_service::{process, terminal::Transfer};
use troupe_settings::{Quantization, RunFile, Settings};

use self::start::INIT;
pub use self::{origin::Origin, start::Start, teacher::Teacher};

/// For the later turns of a model that has no template, and needs none for its raw prompts.
const PLAIN: &str = "{% for message in messages %}{{ message.content }}{% endfor %}";

/// The frozen model, and the adapter that a run starts from.
pub struct BaseModel {
    /// A name on the Hub, or an absolute path.
    pub name: String,
    /// The Hub's commit, for a model from there.
    pub commit: Option<String>,
    /// Its weights.
    pub checkpoint: Checkpoint,
    fingerprint: String,
    digest: String,
    /// Its tokenizer and template.
    pub chat: Chat,
    /// The folder whose files say which token is `eos_token` and the like: the model's, or its adapter's.
    token_names: PathBuf,
    /// The adapter.
    pub start: Start,
    /// Absent if every actor samples from the learner's own weights.
    pub int8: Option<StoredFile>,
    /// As actors fetch it.
    pub tokenizer: StoredFile,
    /// Of `tokenizer.json` as it is, which is what a run's identity holds.
    tokenizer_hash: String,
}

impl BaseModel {
    /// `adapter` is one that is to be evaluated on it.
    pub fn open(run: &RunFile, adapter: Option<&Path>, for_other_actors: bool) -> anyhow::Result<Self> {
        let blame = |problem: &dyn Display| run.error("model.name", problem);
        let Location { folder, name, commit } = locate_in(run, Files::All)?;
        let mut checkpoint = Checkpoint::open(&folder).map_err(|error| blame(&error))?;
        if run.settings.model.quantization == Quantization::Nf4 {
            checkpoint = checkpoint.in_nf4();
        }
        let start = Start::new(run, checkpoint.architecture())?;
        let arguments =
            run.settings.model.template_args.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
        let fingerprint = checkpoint.fingerprint().map_err(|error| blame(&error))?;
        let (mut template, mut token_names) = (template(run)?, folder.clone());
        let adapter = adapter.filter(|adapter| adapter.join(peft::CONFIG).exists()).map(Path::to_owned);
        for (tuned, is_init) in [(Start::folder(run), true), (adapter, false)] {
            let Some(tuned) = tuned else { continue };
            let blame = |problem: &dyn Display| match is_init {
                true => run.error(INIT, problem),
                false => InputError(format!("--adapter: {problem}")),
            };
            if let Some(problem) = lineage::check_base(&tuned, &name, &checkpoint).map_err(|error| blame(&error))? {
                bail!(blame(&problem));
            }
            if run.settings.model.chat_template.is_none()
                && let Some(brought) = lineage::template(&tuned, &folder, &arguments).map_err(|error| blame(&error))?
            {
                info!("using the chat template of the adapter in {}", tuned.display());
                template = Some(brought);
            }
            if tuned.join("tokenizer_config.json").exists() {
                token_names = tuned;
            }
        }
        let raw = run.settings.model.raw_prompts;
        let template =
            template.or_else(|| (raw && troupe_chat::checkpoint_template(&folder).is_err()).then(|| PLAIN.into()));
        let chat = match Chat::from_folders((&folder, &token_names), template, arguments) {
            Err(error @ ChatError::Template(_)) if run.settings.model.chat_template.is_some() => {
                bail!(run.error("model.chat_template", error));
            }
            Err(error @ ChatError::NoTemplate(_)) => bail!(blame(&format!(
                "{error}; set model.chat_template to a Jinja file or to its instruction-tuned model, or \
                 model.raw_prompts = true"
            ))),
            chat => chat.map_err(|error| blame(&error))?.with_raw_prompts(raw),
        };
        let (tokens, rows) = (chat.vocab_size(), checkpoint.architecture().vocab);
        // Gemma 3's text models keep the tokenizer's image token, and have no row for it.
        if (rows..tokens).any(|id| !chat.is_special(id as u32)) {
            bail!(blame(&format!("the tokenizer has {tokens} tokens, but the model's embedding has only {rows}")));
        }
        let (int8, tokenizer) =
            match store_for_actors(&checkpoint, for_other_actors).map_err(io::Error::downcast::<ModelError>) {
                Ok(files) => files,
                Err(Ok(fault)) => bail!(blame(&fault)),
                Err(Err(error)) => {
                    let cache = process::cache_dir();
                    return Err(error).context(format!("cannot write to {}; XDG_CACHE_HOME moves it", cache.display()));
                }
            };
        let tokenizer_hash = blake3::hash(&std::fs::read(folder.join("tokenizer.json"))?).to_string();
        let digest = checkpoint.digest().map_err(|error| blame(&error))?;
        Ok(Self {
            digest,
            tokenizer_hash,
            name,
            commit,
            checkpoint,
            fingerprint,
            chat,
            token_names,
            start,
            int8,
            tokenizer,
        })
    }

    /// Its own limit on the context.
    pub fn limit(&self) -> u32 {
        u32::try_from(self.checkpoint.architecture().max_positions).unwrap_or(u32::MAX)
    }

    /// A hash of each part that a run's results depend on, by name.
    pub fn hashes(&self) -> [(&'static str, String); 4] {
        let template = troupe_chat::template_without_tools(&self.chat.format().template);
        [
            ("weights", self.fingerprint.clone()),
            ("tensors", self.digest.clone()),
            ("tokenizer", self.tokenizer_hash.clone()),
            ("chat template", blake3::hash(template.as_bytes()).to_string()),
        ]
    }

    /// How many ids have both a token and a row in the model.
    pub fn vocab(&self) -> usize {
        self.chat.vocab_size().min(self.checkpoint.architecture().vocab)
    }

    /// Writes into `settings` what the model decides, and where its files were found.
    pub fn resolve(&self, run: &RunFile, settings: &mut Settings) {
        self.start.resolve(run, settings);
        let model = &mut settings.model;
        if self.checkpoint.is_nf4() {
            model.quantization = Quantization::Nf4;
        }
        model.name.clone_from(&self.name);
        model.revision = self.commit.clone().unwrap_or_else(|| model.revision.clone());
        let template_path = model.chat_template.as_ref().map(|source| run.resolve("model.chat_template", source));
        if let Some(path) = template_path.filter(|path| path.exists()) {
            model.chat_template = Some(path.display().to_string());
        }
    }
}

/// Where a model's files are.
pub struct Location {
    /// On this machine.
    pub folder: PathBuf,
    /// A name on the Hub, or an absolute path.
    pub name: String,
    /// The Hub's, for a model from there.
    pub commit: Option<String>,
}

type Blame<'a> = &'a dyn Fn(&dyn Display) -> InputError;

/// Finds `files` of the run's model.
pub fn locate_in(run: &RunFile, files: Files) -> anyhow::Result<Location> {
    let model = &run.settings.model;
    locate(&model.name, &run.resolve("model.name", &model.name), &model.revision, files, &|problem| {
        run.error("model.name", problem)
    })
}

/// Finds `files` of the model `name`: in `local`, which is that name as a path, or else on the Hub.
pub fn locate(name: &str, local: &Path, revision: &str, files: Files, blame: Blame) -> anyhow::Result<Location> {
    if name.is_empty() {
        bail!(blame(&"this setting is required: a model's name on the Hub, or its folder"));
    } else if let Some(adapter) =
        [local.into(), local.join("adapter")].iter().find_map(|it: &PathBuf| peft::Config::read(it).ok())
        && !local.join(troupe_model::Config::FILE).exists()
    {
        let base = adapter.base_model_name_or_path.unwrap_or_else(|| "its base model".into());
        bail!(blame(&format!(
            "{} holds an adapter, not a model; give it as lora.init, and set model.name to {base}",
            local.display()
        )));
    } else if local.is_dir() {
        return Ok(Location { folder: local.into(), name: local.display().to_string(), commit: None });
    } else if name.starts_with(['.', '/', '~']) || local.exists() {
        bail!(blame(&format!("there is no folder {}", local.display())));
    }
    // The architecture first, so that an unsupported model is refused before its weights are fetched.
    let mut folder = download(name, revision, Files::Config, blame)?;
    Architecture::read(&folder).map_err(|error| blame(&error))?;
    if files != Files::Config {
        folder = download(name, revision, files, blame)?;
    }
    let commit = folder.file_name().map(|commit| commit.to_string_lossy().into_owned());
    Ok(Location { folder, name: name.into(), commit })
}

/// The template that replaces the model's own: a Jinja file, or that of another model.
fn template(run: &RunFile) -> anyhow::Result<Option<String>> {
    const KEY: &str = "model.chat_template";
    let Some(source) = &run.settings.model.chat_template else { return Ok(None) };
    let path = run.resolve(KEY, source);
    if path.is_file() || source.starts_with(['.', '/', '~']) && !path.is_dir() || source.ends_with(".jinja") {
        return Ok(Some(text::read(&path).map_err(|error| run.error(KEY, error))?));
    }
    let folder = if path.is_dir() {
        path
    } else {
        download(source, "main", Files::Template, &|problem| run.error(KEY, problem))?
    };
    Ok(Some(troupe_chat::checkpoint_template(&folder).map_err(|error| run.error(KEY, error))?))
}

fn download(name: &str, revision: &str, files: Files, blame: Blame) -> anyhow::Result<PathBuf> {
    let mut current: Option<(String, Transfer)> = None;
    let mut progress = |file: &str, done: u64, total: u64| {
        current.take_if(|(shown, _)| shown != file);
        let (_, transfer) = current.get_or_insert_with(|| {
            info!("downloading {file} of {name}");
            (file.into(), Transfer::new(file, done, total))
        });
        transfer.reach(done);
    };
    let folder = Hub::from_env().snapshot(name, revision, files, &mut progress);
    folder.map_err(|error| if error.is_input() { blame(&error).into() } else { error.into() })
}

fn store_for_actors(checkpoint: &Checkpoint, with_weights: bool) -> io::Result<(Option<StoredFile>, StoredFile)> {
    let store = Store::open(process::cache_dir().join("models"))?;
    let tokenizer = troupe_chat::checkpoint_tokenizer(checkpoint.folder()).map_err(io::Error::other)?;
    Ok((with_weights.then(|| store.quantized(checkpoint)).transpose()?, store.put(|out| out.write_all(&tokenizer))?))
}
