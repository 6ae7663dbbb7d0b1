//! From a run file to a running learner, and back to a clean exit.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Instant, SystemTime},
};

use anyhow::{Context, bail};
use tch::Device;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tracing::info;
use troupe_engine::{CpuOptions, Isa};
use troupe_env_server::Environment;
use troupe_model::{LoraLayout, StoredFile};
use troupe_proto::{ChatFormat, Description, File, Lora, Run};
use troupe_service::{InputError, RunFile, Settings, exit::Resumable, net, seed, settings};
use troupe_torch::{Adapter, Transformer};

use crate::{
    base_model::BaseModel,
    environment,
    fleet::{self, Fleet, Ledger, Rules},
    grpo::Trainer,
    output::{Identity, RunDirectory},
    process,
    training::Training,
};

/// What the command line says besides the run file.
#[derive(Clone, Debug)]
pub struct Options {
    /// The run directory. By default it is named after the run file and its settings.
    pub out: Option<PathBuf>,
    /// Where to serve remote actors.
    pub bind: Option<String>,
    /// Whether `bind` may be reachable from other machines.
    pub insecure: bool,
    /// Actors to start in this process. They use the same services as remote ones.
    pub local_actors: usize,
}

/// Trains, or resumes, the run. Call it on the main thread, outside any async runtime.
pub fn train(run: RunFile, options: &Options) -> anyhow::Result<()> {
    if options.bind.is_none() && options.local_actors == 0 {
        bail!(InputError::new("--local-actors 0 needs --bind, or no actor could ever join"));
    }
    let runtime = troupe_service::process::light_runtime()?;
    let device = process::choose_device(&run)?;
    let (description, hosted) = runtime.block_on(environment::describe(&run))?;
    let listener = runtime.block_on(net::listen(options.bind.as_deref().unwrap_or("127.0.0.1:0"), options.insecure))?;
    let base = BaseModel::open(&run)?;
    let settings = resolve(&run, options, device, &base, hosted.as_deref())?;
    let identity = Identity::new(&settings, &base, &description);
    let out = options.out.clone().unwrap_or_else(|| identity.default_folder(run.path(), &settings));
    let (directory, saved) = RunDirectory::open(&out, &settings, identity)?;

    let staleness = settings.train.max_staleness.unwrap_or_default();
    let overlapping = device == Device::Cpu && staleness > 0;
    let (threads, actor_threads) =
        process::split_threads(settings.threads.unwrap_or(1), options.local_actors, overlapping);
    tch::set_num_threads(threads as i32);
    let layout = LoraLayout::new(base.checkpoint.architecture(), settings.lora.rank as usize, settings.lora.alpha);
    info!("training {} parameters on {}, on {device:?}, in {}", layout.parameters, base.name, out.display());
    let adapter = Adapter::untrained(layout, seed::uniforms(seed::derive("adapter", &[settings.seed])), device);
    let trainer =
        Trainer::new(Transformer::load(&base.checkpoint, device)?, adapter, &settings, base.chat.vocab_size());
    process::retain_freed_memory();

    let entered = runtime.enter();
    let fleet = Fleet::new(Ledger::new(Rules::new(&settings, &description, base.chat.vocab_size(), incarnation())));
    let service =
        fleet::service(Arc::clone(&fleet), describe_run(&settings, &base, &description, fleet.incarnation()), &base);
    let (mut routes, mut names) = (Routes::new(service), vec![fleet::SERVICE_NAME]);
    if let Some(hosted) = hosted {
        routes = routes.add_service(troupe_env_server::service(hosted));
        names.push(troupe_env_server::SERVICE_NAME);
    }
    let (local_url, listening_since) = (net::local_url(&listener)?, Instant::now());
    if options.bind.is_some() {
        info!("listening on http://{}", listener.local_addr()?);
    }
    let (closing, mut services) = (CancellationToken::new(), JoinSet::new());
    let shutdown = closing.clone();
    services.spawn(async move { net::serve(listener, routes, &names, shutdown).await });
    for index in 0..options.local_actors {
        let actor = troupe_actor::Options {
            name: format!("local-{index}"),
            learner: net::endpoint(&local_url)?,
            environments: Vec::new(),
            episodes: settings.actor.episodes,
            cpu: CpuOptions {
                threads: actor_threads,
                kv_cache_bytes: (settings.actor.kv_cache_mib as usize) << 20,
                isa: Isa::best(),
            },
        };
        let shutdown = closing.clone();
        services.spawn(async move { troupe_actor::run(actor, shutdown).await.context("the local actor failed") });
    }
    let stop = troupe_service::process::shutdown_on_signal()?;
    drop(entered);

    let training = Training {
        settings: &settings,
        base: &base,
        runtime: &runtime,
        fleet: &fleet,
        services: &mut services,
        stop,
        directory,
        trainer,
    };
    let outcome = training.run(saved);

    match &outcome {
        Err(error) if error.is::<Resumable>() => {}
        outcome => fleet.end(outcome.as_ref().err().map(|error| format!("{error:#}"))),
    }
    if options.bind.is_some() {
        // Whoever was dialling before this learner came up must get one call through, or it would wait for ever.
        std::thread::sleep((2 * net::LONGEST_BACKOFF).saturating_sub(listening_since.elapsed()));
    }
    closing.cancel();
    fleet.close();
    runtime.block_on(services.join_all());
    runtime.shutdown_background();
    outcome
}

/// The settings with nothing left to choose, and no path that depends on where the run file is.
fn resolve(
    run: &RunFile,
    options: &Options,
    device: Device,
    base: &BaseModel,
    hosted: Option<&dyn Environment>,
) -> Result<Settings, InputError> {
    let mut settings = run.settings.clone();
    settings.device =
        if let Device::Cuda(index) = device { settings::Device::Cuda(index) } else { settings::Device::Cpu };
    settings.threads.get_or_insert_with(troupe_service::process::cores);
    // Where learner and actor share the cores, overlapping them gains nothing.
    settings.train.max_staleness.get_or_insert(if options.bind.is_none() && device == Device::Cpu { 0 } else { 4 });
    settings.sampling.max_context = Some(base.max_context(run)?);
    settings.model.name.clone_from(&base.name);
    if let Some(commit) = &base.commit {
        settings.model.revision.clone_from(commit);
    }
    if let Some(hosted) = hosted {
        settings.env.options = hosted.options();
    }
    Ok(settings)
}

fn incarnation() -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    seed::derive("incarnation", &[now.as_nanos() as u64, std::process::id().into()])
}

fn describe_run(settings: &Settings, base: &BaseModel, description: &Description, incarnation: u64) -> Run {
    let file = |stored: &StoredFile| Some(File { hash: stored.hash.clone(), size: stored.size });
    let troupe_chat::Format { template, special_tokens, stop_ids } = base.chat.format().clone();
    Run {
        incarnation,
        model_name: base.name.clone(),
        model: file(&base.int8),
        tokenizer: file(&base.tokenizer),
        chat: Some(ChatFormat { template, special_tokens, stop_ids }),
        lora: Some(Lora { rank: settings.lora.rank, alpha: settings.lora.alpha }),
        env_urls: settings.env.urls.clone(),
        env_fingerprint: description.fingerprint.clone(),
        env_timeout_seconds: settings.env.timeout_seconds,
    }
}
