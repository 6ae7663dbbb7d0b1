//! The run's model on this actor: fetched from the learner once, and cached by hash.

use std::{fs, io, sync::Arc};

use anyhow::{Context, ensure};
use tokio::{runtime::Handle, task::spawn_blocking};
use tonic::Status;
use tracing::info;
use troupe_chat::{Chat, Format};
use troupe_engine::{CpuOptions, Engine, Vocabulary};
use troupe_model::{LoraLayout, Store, StoredFile, int8};
use troupe_proto::{ChatFormat, FetchFileRequest, File, Lora, Run};
use troupe_service::{process, terminal::Transfer};

use crate::{Learner, Sampler, versions::Versions};

const INCOMPLETE: &str = "the learner's description of the run is incomplete";

#[derive(Clone)]
pub(crate) struct Model {
    pub run: Arc<Run>,
    /// Absent for a tabular policy, and when only baselines play.
    pub language: Option<(Arc<Chat>, Engine)>,
    pub versions: Arc<Versions>,
}

impl Model {
    pub async fn load(learner: &Learner, run: &Run, sampler: Sampler, cpu: CpuOptions) -> anyhow::Result<Self> {
        let (learner, run) = (learner.clone(), Arc::new(run.clone()));
        let Some(tokenizer) = run.tokenizer.clone() else {
            return Ok(Self {
                versions: Arc::new(Versions::new(learner, None, None, run.choices.len())),
                language: None,
                run,
            });
        };
        spawn_blocking(move || {
            let (Some(chat), Some(Lora { rank: rank @ 1..=0xffff, alpha, targets })) =
                (run.chat.clone(), run.lora.clone())
            else {
                anyhow::bail!(INCOMPLETE);
            };
            let store = Store::open(process::cache_dir().join("models"))?;
            let ChatFormat { template, special_tokens, stop_ids, arguments, raw_prompts } = chat;
            let format = Format {
                template,
                special_tokens,
                stop_ids: stop_ids.clone(),
                arguments: serde_json::from_str(&arguments)?,
                raw_prompts,
            };
            let chat = Chat::new(&fs::read(fetch(&learner, &store, "tokenizer", &tokenizer)?.path)?, format)?;

            let model = || {
                let weights = run.model.as_ref().context(INCOMPLETE)?;
                let model = int8::Model::open(&fetch(&learner, &store, &run.model_name, weights)?.path)?;
                let layout = LoraLayout::on_named(model.architecture(), rank as usize, alpha, &targets);
                Ok((model, layout.map_err(anyhow::Error::msg)?))
            };
            let engine = sampler.start(model, Vocabulary { size: chat.vocab_size(), stop_ids }, cpu)?;
            let local = if let Sampler::Local(local) = sampler { Some(local) } else { None };
            let versions = Arc::new(Versions::new(learner, Some(engine.clone()), local, engine.adapter_parameters()));
            Ok(Self { run, language: Some((Arc::new(chat), engine)), versions })
        })
        .await?
    }

    /// Returns if the engine fails.
    pub async fn failed(&self) {
        match &self.language {
            Some((_, engine)) => engine.stopped().await,
            None => std::future::pending().await,
        }
    }

    /// Whether this is the model that `run` needs.
    pub fn serves(&self, run: &Run) -> bool {
        let ours = &self.run;
        (&ours.model, &ours.tokenizer, &ours.chat, &ours.lora) == (&run.model, &run.tokenizer, &run.chat, &run.lora)
            && ours.choices == run.choices
    }
}

/// The cached copy of `file`, which is fetched first if there is none. It blocks.
fn fetch(learner: &Learner, store: &Store, name: &str, file: &File) -> anyhow::Result<StoredFile> {
    if let Some(cached) = store.get(&file.hash) {
        return Ok(cached);
    }
    info!("fetching {name} ({} MiB) from the learner", file.size >> 20);
    let (runtime, transfer) = (Handle::current(), Transfer::new(name, 0, file.size));
    let request = FetchFileRequest { hash: file.hash.clone() };
    let mut chunks = runtime.block_on(learner.clone().fetch_file(request))?.into_inner();
    let stored = store.put(|out| {
        let mut done = 0;
        while let Some(chunk) = runtime.block_on(chunks.message()).map_err(io::Error::other)? {
            out.write_all(&chunk.data)?;
            done += chunk.data.len() as u64;
            transfer.reach(done);
        }
        Ok(())
    });
    let stored = match stored.map_err(io::Error::downcast::<Status>) {
        Ok(stored) => stored,
        Err(Ok(lost_connection)) => return Err(lost_connection.into()),
        Err(Err(error)) => {
            return Err(error).with_context(|| format!("cannot cache {name} in {}", process::cache_dir().display()));
        }
    };
    ensure!(stored.hash == file.hash, "{name}, as the learner sent it, does not match its hash");
    Ok(stored)
}
