//! From a run file to everything that training and evaluation both need, with all input checked.

use std::{path::Path, sync::Arc};

use anyhow::bail;
use tokio::{net::TcpListener, runtime::Runtime};
use tracing::info;
use troupe_actor::Sampler;
use troupe_env_server::Environment;
use troupe_input::InputError;
use troupe_proto::{ChatFormat, Description, File, Lora, Run};
use troupe_service::{
    CredentialArgs, Credentials, Door,
    metrics::{Exposition, MetricsArgs},
};
use troupe_settings::{ModelKind, RunFile, Settings};
use troupe_torch::Hardware;

use crate::{
    base_model::BaseModel, compute::Compute, curriculum::Curriculum, environment, output::Identity, plan::Guest,
    process,
};

/// Where the learner serves its own actors.
pub(crate) const LOOPBACK: &str = "127.0.0.1:0";

/// Where the actors are.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Options {
    /// Serve actors at this address; port 0 picks a free one
    #[arg(long, value_name = "ADDR")]
    pub bind: Option<String>,
    /// Allow an address that other machines can reach, with no credential
    #[arg(long)]
    pub insecure: bool,
    /// Actors to start in this process [default: 1, or 0 with --bind]
    #[arg(long, value_name = "N")]
    pub local_actors: Option<u8>,
    /// Where Prometheus finds the metrics.
    #[command(flatten)]
    pub metrics: MetricsArgs,
    /// What actors must show, and what env-servers are shown.
    #[command(flatten)]
    pub credentials: CredentialArgs,
}

impl Options {
    pub(crate) fn local_actors(&self) -> usize {
        self.local_actors.map_or(usize::from(self.bind.is_none()), usize::from)
    }

    /// `settings` with their staleness. Where learner and actor share the device, overlapping them gains nothing.
    pub(crate) fn with_staleness(&self, mut settings: Settings, guest: Guest) -> Settings {
        settings.train.max_staleness.get_or_insert(if self.bind.is_some() || guest == Guest::Nobody { 4 } else { 0 });
        settings
    }
}

/// Whose replies are scored.
pub(crate) enum Subject {
    Language(Box<BaseModel>, Box<Compute>),
    /// A softmax over the environment's choices.
    Tabular,
    /// Only the environment's own policies play.
    Nobody,
}

pub(crate) struct Setup {
    /// With nothing left to choose, and no path that depends on where the run file is.
    pub settings: Settings,
    pub description: Description,
    pub curriculum: Curriculum,
    pub subject: Subject,
    pub hardware: Hardware,
    pub local_actors: usize,
    pub serves_remote: bool,
    pub credentials: Credentials,
    /// The door of `--bind`.
    pub door: Door,
    /// The port of `--metrics-bind`.
    pub exposition: Option<Exposition>,
    pub hosted: Option<Arc<dyn Environment>>,
    pub runtime: Runtime,
}

impl Setup {
    /// Checks the cheap things first. The model is opened only if it is to play, and with `adapter` if one is to.
    pub fn new(
        run: &RunFile,
        options: &Options,
        with_model: bool,
        adapter: Option<&Path>,
    ) -> anyhow::Result<(Self, TcpListener)> {
        let serves_remote = options.bind.is_some();
        let local_actors = options.local_actors();
        if !serves_remote && local_actors == 0 {
            bail!(InputError::new("--local-actors 0 needs --bind, or no actor could ever join"));
        }
        let credentials = options.credentials.load()?;
        let door = if serves_remote { Door::new(&credentials)? } else { Door::default() };
        let runtime = troupe_service::process::light_runtime()?;
        let exposition = runtime.block_on(options.metrics.serve(&credentials, options.insecure))?;
        let hardware = if with_model { process::choose_hardware(run)? } else { Hardware::cpu() };
        let guest = Guest::of(&run.settings, hardware.gpu.is_some(), local_actors);
        let (description, hosted) = runtime.block_on(environment::describe(run, &credentials))?;
        let curriculum = Curriculum::new(run, &description)?;
        let listener = runtime.block_on(door.listen(options.bind.as_deref().unwrap_or(LOOPBACK), options.insecure))?;
        let mut settings = options.with_staleness(run.settings.clone(), guest);
        let subject = match run.settings.model.kind {
            ModelKind::Tabular if description.choices.is_empty() => {
                bail!(run.error(
                    "model.kind",
                    format!("`{}` has no fixed list of replies to choose from", description.name)
                ));
            }
            _ if !with_model => Subject::Nobody,
            ModelKind::Tabular => Subject::Tabular,
            ModelKind::Language => {
                let base = BaseModel::open(run, adapter, serves_remote || !guest.shares_weights())?;
                let compute = Compute::new(&base, &settings, &hardware, guest);
                Subject::Language(Box::new(base), Box::new(compute))
            }
        };

        settings.device =
            hardware.gpu.as_ref().map_or(troupe_settings::Device::Cpu, |gpu| troupe_settings::Device::Cuda(gpu.index));
        // What a GPU holds is left open, since it depends on what else is on that GPU when the run starts.
        if hardware.gpu.is_none() {
            settings.train.micro_batch_tokens.get_or_insert(troupe_settings::CPU_MICRO_BATCH_TOKENS);
            settings.actor.episodes.get_or_insert(troupe_settings::CPU_EPISODES);
        }
        settings.threads.get_or_insert_with(troupe_service::process::cores);
        // A greedy tabular policy would repeat one reply for ever.
        let tabular = settings.model.kind == ModelKind::Tabular;
        settings.eval.temperature.get_or_insert(if tabular { settings.sampling.temperature } else { 0.0 });
        if let Subject::Language(base, compute) = &subject {
            settings.model.precision = compute.precision();
            base.resolve(run, &mut settings);
        }
        if let Some(hosted) = &hosted {
            settings.env.options = hosted.options();
        } else {
            troupe_env_server::remove_secrets(&mut settings.env.options);
        }
        let setup = Self {
            settings,
            description,
            curriculum,
            subject,
            hardware,
            local_actors,
            serves_remote,
            credentials,
            door,
            exposition,
            hosted,
            runtime,
        };
        tch::set_num_threads(setup.threads().0 as i32);
        Ok((setup, listener))
    }

    /// The model's own limit on the context.
    pub fn model_limit(&self) -> Option<u32> {
        self.base().map(|base| u32::try_from(base.checkpoint.architecture().max_positions).unwrap_or(u32::MAX))
    }

    /// Fixes the context limit: the run file's, or else that of the `earlier` run that this goes on from, or else the
    /// most that fits. It decides rewards, so the KV cache must suit it and not the other way round.
    pub fn settle_context(&mut self, run: &RunFile, earlier: Option<&Identity>) -> Result<(), InputError> {
        let (Some(limit), Subject::Language(base, compute)) = (self.model_limit(), &mut self.subject) else {
            return Ok(());
        };
        let fits = compute.plan(base).longest_context(self.serves_remote) as u32;
        let (context, reason) = match (run.settings.sampling.max_context, earlier.and_then(|run| run.context(fits))) {
            (Some(given), _) if given > limit => {
                return Err(run.error("sampling.max_context", format!("the model's limit is {limit}")));
            }
            (Some(given), _) => (given, "sampling.max_context"),
            (None, Some(kept)) => (kept, "as when the run began"),
            (None, None) if fits == limit => (fits, "the model's"),
            (None, None) => {
                (fits.max(1), "the most that the KV cache and the learner hold; sampling.max_context sets it")
            }
        };
        (compute.context, self.settings.sampling.max_context) = (context as usize, Some(context));
        let plan = compute.plan(base);
        let [held, needed] =
            [plan.kv_cache(), plan.kv_cache_for(context as usize)].map(|bytes| bytes.div_ceil(1 << 20));
        if self.local_actors > 0 && held < needed {
            let problem = format!("the run's context of {context} tokens ({reason}) needs at least {needed}");
            return Err(run.error("actor.kv_cache_mib", problem));
        } else if self.hardware.gpu.is_none() {
            self.settings.actor.kv_cache_mib = Some(held as u32);
        }
        info!("the context limit is {context} tokens ({reason})");
        let check = |hosted| self.runtime.block_on(environment::check_prompts(run, hosted, &base.chat, context));
        self.hosted.as_deref().map_or(Ok(()), check)
    }

    /// The bytes of each local actor's KV cache.
    pub fn kv_cache(&self) -> usize {
        if let Subject::Language(base, compute) = &self.subject { compute.plan(base).kv_cache() } else { 0 }
    }

    /// What local actors sample with.
    pub fn sampler(&self) -> anyhow::Result<Sampler> {
        if let Subject::Language(base, compute) = &self.subject {
            compute.sampler(base, self.settings.threads.unwrap_or(1))
        } else {
            Ok(Sampler::Cpu)
        }
    }

    pub fn base(&self) -> Option<&BaseModel> {
        if let Subject::Language(base, _) = &self.subject { Some(base) } else { None }
    }

    /// How many ids an episode's sequences are made of.
    pub fn vocab(&self) -> usize {
        self.base().map_or(self.description.choices.len(), BaseModel::vocab)
    }

    /// Threads for libtorch, and for each local actor.
    pub fn threads(&self) -> (usize, usize) {
        let overlapping = self.hardware.gpu.is_none() && self.settings.train.max_staleness > Some(0);
        process::split_threads(self.settings.threads.unwrap_or(1), self.local_actors, overlapping)
    }

    /// What actors are told.
    pub fn describe_run(&self, incarnation: u64) -> Run {
        let env = &self.settings.env;
        let run = Run {
            incarnation,
            env_urls: env.urls.clone(),
            env_fingerprint: self.description.fingerprint.clone(),
            env_timeout_seconds: env.timeout_seconds,
            ..Run::default()
        };
        match &self.subject {
            Subject::Nobody => run,
            Subject::Tabular => Run { choices: self.description.choices.clone(), ..run },
            Subject::Language(base, _) => {
                let layout = &base.start.layout;
                let [model, tokenizer] = [base.int8.as_ref(), Some(&base.tokenizer)]
                    .map(|file| file.map(|file| File { hash: file.hash.clone(), size: file.size }));
                let troupe_chat::Format { template, special_tokens, stop_ids, arguments, raw_prompts } =
                    base.chat.format().clone();
                let chat = Some(ChatFormat {
                    template,
                    special_tokens,
                    stop_ids,
                    arguments: serde_json::Value::from(arguments).to_string(),
                    raw_prompts,
                });
                Run {
                    model_name: base.name.clone(),
                    max_context: self.settings.sampling.max_context.unwrap_or_default(),
                    model,
                    tokenizer,
                    chat,
                    lora: Some(Lora {
                        rank: layout.rank as u32,
                        alpha: layout.alpha,
                        targets: layout.chosen_targets(),
                    }),
                    ..run
                }
            }
        }
    }
}
