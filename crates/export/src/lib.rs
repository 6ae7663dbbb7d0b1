//! `learner export`: a trained adapter as a merged model, or on the Hub.
//!
//! It must not know how the adapter was trained, beyond what its folder says.

mod survival;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};
use tracing::{info, warn};
use troupe_base::{
    Origin,
    bundle::{self, CARD, GENERATION, TOKENIZER_FILES},
    card::{self, Subject},
};
use troupe_chat::{Chat, TEMPLATE};
use troupe_input::InputError;
use troupe_model::{
    Checkpoint, ModelError, Precision,
    hub::{Files, Hub},
    merge::{Merge, SHARD_BYTES},
    peft,
};
use troupe_service::terminal;

use self::survival::Yardstick;

/// Files of the base model that a merged one needs too, if they are there.
const BASE_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];

/// What to export, and where.
#[derive(clap::Args, Debug)]
#[command(group = clap::ArgGroup::new("destination").required(true).multiple(true))]
pub struct Args {
    /// A run directory, or its adapter
    #[arg(value_name = "DIR")]
    source: PathBuf,
    /// Write the base model with the adapter merged in to this new folder
    #[arg(long, value_name = "OUT", group = "destination")]
    merged: Option<PathBuf>,
    /// Merge into this model, such as the 16-bit original of a 4-bit base [default: the weights that were trained against]
    #[arg(long, value_name = "NAME_OR_DIR", requires = "merged")]
    base: Option<String>,
    /// The merged model's [default: the smallest that keeps the training]
    #[arg(long, value_enum, requires = "merged")]
    precision: Option<Stored>,
    /// Upload the merged model, or without --merged the adapter, to this repository on the Hub
    #[arg(long, value_name = "OWNER/NAME", group = "destination")]
    push: Option<String>,
    /// If the repository is new, make it public
    #[arg(long, requires = "push")]
    public: bool,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Stored {
    Bfloat16,
    Float16,
    Float32,
}

/// Does what `args` ask.
pub fn run(args: &Args) -> anyhow::Result<()> {
    let adapter =
        [args.source.clone(), args.source.join("adapter")].into_iter().find(|it| it.join(peft::CONFIG).exists());
    let adapter = adapter.ok_or_else(|| {
        InputError(format!(
            "{} holds no LoRA adapter; a language model's run writes one when it ends",
            args.source.display()
        ))
    })?;
    let hub = Hub::from_env();
    if let Some(name) = &args.push {
        hub.check_upload(name).map_err(|error| InputError(format!("--push: {error}")))?;
    }
    if let Some(out) = &args.merged {
        merge(args, &adapter, out)?;
    }
    if let Some(name) = &args.push {
        let folder = args.merged.as_ref().unwrap_or(&adapter);
        let url = hub.upload(name, folder, args.public, &mut |file| info!("uploading {file}")).map_err(|error| {
            if error.is_input() { InputError(format!("--push: {error}")).into() } else { anyhow::Error::from(error) }
        })?;
        terminal::print(format!("Uploaded: {url}"));
    }
    Ok(())
}

fn merge(args: &Args, adapter: &Path, out: &Path) -> anyhow::Result<()> {
    if out.exists() && !fs::read_dir(out).is_ok_and(|mut entries| entries.next().is_none()) {
        bail!(InputError(format!("--merged: {} is not an empty folder; choose a new one", out.display())));
    }
    let origin = Origin::read(adapter)?;
    let (checkpoint, base) = open_base(args, adapter, origin.as_ref())?;
    let (layout, values) = peft::read(adapter, checkpoint.architecture())
        .map_err(|error| InputError(format!("the adapter does not fit {base}: {error}")))?;
    let asked = args.precision.map(|stored| match stored {
        Stored::Bfloat16 => Precision::Bf16,
        Stored::Float16 => Precision::F16,
        Stored::Float32 => Precision::F32,
    });
    let tokenizer = if adapter.join(TEMPLATE).exists() { adapter } else { checkpoint.folder() };
    if tokenizer != adapter {
        warn!(
            "the adapter carries no tokenizer or template, so the base model's are used; running its training command again adds them"
        );
    }

    let template = (tokenizer == adapter).then(|| troupe_chat::checkpoint_template(adapter)).transpose();
    let chat = template
        .and_then(|template| Chat::from_folders((checkpoint.folder(), tokenizer), template, Default::default()));
    let chat =
        chat.map_err(InputError::new)?.with_raw_prompts(origin.as_ref().is_some_and(|origin| origin.raw_prompts));
    let generation = bundle::generation_config(checkpoint.folder(), &chat.format().stop_ids)?;
    let precision = checkpoint.stored_precision().map_err(InputError::new)?;
    let mut merge = Merge { checkpoint: &checkpoint, layout: &layout, values: &values, precision };
    info!("measuring how much of the training survives the merge");
    let yardstick = Yardstick::new(&merge, &chat, &adapter.join(".."))?;
    let is_servable = choose_precision(&mut merge, asked, &yardstick).map_err(InputError::new)?;
    let subject = Subject::Merged { precision: merge.precision, into_nf4: checkpoint.is_nf4(), is_servable };

    // Written beside its place and then renamed, so that a failure leaves no half of a model.
    let out = std::path::absolute(out)?;
    let parent = out.parent().unwrap_or(&out);
    let write = || -> io::Result<()> {
        fs::create_dir_all(parent)?;
        let scratch = tempfile::Builder::new().prefix(".merging-").tempdir_in(parent)?;
        let folder = scratch.path().join("model");
        fs::create_dir(&folder)?;
        merge.write(&folder, SHARD_BYTES)?;
        let copied = TOKENIZER_FILES
            .iter()
            .map(|name| (tokenizer, name))
            .chain(BASE_FILES.iter().map(|name| (checkpoint.folder(), name)));
        for (from, name) in copied.filter(|(from, name)| from.join(name).exists()) {
            fs::write(folder.join(name), fs::read(from.join(name))?)?;
        }
        fs::write(folder.join(GENERATION), &generation)?;
        fs::write(folder.join(CARD), card::card(&base, &layout, origin.as_ref(), subject))?;
        fs::rename(folder, &out)
    };
    match write().map_err(io::Error::downcast::<ModelError>) {
        Ok(()) => terminal::print(format!("Merged model: {}, in {}", out.display(), merge.precision.name())),
        Err(Ok(fault)) => bail!(InputError::new(fault)),
        Err(Err(error)) => return Err(error).with_context(|| format!("cannot write {}", out.display())),
    }
    if !is_servable {
        let command = card::serve_unmerged(&base, &adapter.to_string_lossy(), layout.rank, checkpoint.is_nf4());
        terminal::print(format!(
            "Servers load a model in 16 bits, and this one would lose much of its training so. Serve the adapter \
             unmerged instead, as the model `trained`:\n  {command}"
        ));
    }
    Ok(())
}

/// Gives `merge` the precision that was `asked` for, or else the smallest that keeps the training, and prints what
/// each that it tried keeps. Says whether a server, which loads it in 16 bits, gets what was trained.
fn choose_precision(merge: &mut Merge, asked: Option<Precision>, yardstick: &Yardstick) -> Result<bool, ModelError> {
    if !yardstick.has_shift() {
        terminal::print("The adapter changes nothing, so the merged model is the base model");
        merge.precision = asked.unwrap_or(merge.precision);
        return Ok(true);
    }
    let usual = if merge.precision == Precision::F16 { Precision::F16 } else { Precision::Bf16 };
    // float16 has three more bits, but Gemma's activations overflow it.
    let finer = (!merge.checkpoint.architecture().overflows_float16()).then_some(Precision::F16);
    let mut candidates = match asked {
        Some(Precision::F32) => vec![usual, Precision::F32],
        Some(asked) => vec![asked],
        None => [usual].into_iter().chain(finer).chain([Precision::F32]).collect(),
    };
    candidates.dedup();
    let mut servable = None;
    for precision in candidates {
        if asked.is_none() && servable.is_some() && precision == Precision::F32 {
            break;
        }
        merge.precision = precision;
        let survival = yardstick.measure(merge)?;
        terminal::print(format!("In {} the merged model {survival}", precision.name()));
        if survival.suffices() && precision != Precision::F32 {
            servable = Some(precision);
        }
        if asked.is_none() && survival.is_ample() {
            break;
        }
    }
    merge.precision = asked.or(servable).unwrap_or(Precision::F32);
    Ok(servable.is_some())
}

/// The weights to merge into, and their name.
fn open_base(args: &Args, adapter: &Path, origin: Option<&Origin>) -> anyhow::Result<(Checkpoint, String)> {
    let config = peft::Config::read(adapter).map_err(InputError::new)?;
    let (name, revision, place) = match (args.base.clone(), config.base_model_name_or_path) {
        (Some(name), trained) => {
            let revision = config.revision.filter(|_| trained.as_ref() == Some(&name));
            (name, revision, "--base")
        }
        (None, Some(name)) => (name, config.revision, "the adapter's base model, which --base can replace"),
        (None, None) => bail!(InputError::new("the adapter names no base model; give one with --base")),
    };
    let blame = |problem: &dyn std::fmt::Display| InputError(format!("{place}: {problem}"));
    let found =
        troupe_base::locate(&name, Path::new(&name), revision.as_deref().unwrap_or("main"), Files::All, &blame)?;
    let checkpoint = Checkpoint::open(&found.folder).map_err(|error| blame(&error))?;
    let Some(origin) = origin.filter(|_| args.base.is_none()) else { return Ok((checkpoint, name)) };
    if !origin.has_base(&checkpoint).map_err(|error| blame(&error))? {
        bail!(blame(&format!("{name} no longer holds the weights that the adapter was trained on")));
    }
    Ok((if origin.nf4 { checkpoint.in_nf4() } else { checkpoint }, name))
}
