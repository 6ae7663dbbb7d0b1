//! One engine for a base model and all its adapters, so that they share each batch.

use std::sync::Arc;

use anyhow::{Context, bail};
use half::bf16;
use tokio::runtime::Runtime;
use tracing::info;
use troupe_actor::Replier;
use troupe_base::{BaseModel, Start};
use troupe_compute::{Compute, Guest, machine};
use troupe_engine::{CpuBackend, CpuOptions, Engine, Isa, Vocabulary};
use troupe_input::InputError;
use troupe_model::{int8, peft};
use troupe_proto::Sampling;
use troupe_service::process;
use troupe_settings::{Settings, TrainBackend};

use crate::{
    host::{Model, Models},
    source::Source,
};

/// Further names of the first adapter, and of the base model.
const TRAINED: &str = "trained";
const BASE: &str = "base";

/// Those of `sources`, of which there is at least one, and then their base.
pub fn models(sources: &[Source], runtime: &Runtime) -> anyhow::Result<Models> {
    let run = &sources[0].run;
    let hardware = machine::choose_one(run)?;
    let guest = Guest::of(&run.settings, hardware.gpu.is_some(), 1);
    let (mut bases, mut adapters) = (Vec::<BaseModel>::new(), Vec::new());
    for (place, Source { name, adapter, run }) in sources.iter().enumerate() {
        let blame = |problem: &dyn std::fmt::Display| InputError(format!("{}: {problem}", adapter.display()));
        if sources[..place].iter().any(|earlier| earlier.name == *name) {
            bail!(blame(&format!("two models would be called `{name}`; write one as NAME=DIR")));
        }
        let base = BaseModel::open(run, Some(adapter), place == 0 && !guest.shares_weights())?;
        if let Some(first) = bases.first()
            && (first.hashes()[..3] != base.hashes()[..3]
                || first.checkpoint.is_nf4() != base.checkpoint.is_nf4()
                || first.chat.format().stop_ids != base.chat.format().stop_ids)
        {
            let first = sources[0].adapter.display();
            bail!(blame(&format!("its base model or stop tokens are not those of {first}; serve them apart")));
        }
        adapters.push(peft::read(adapter, base.checkpoint.architecture()).map_err(|error| blame(&error))?);
        bases.push(base);
    }

    let base = &mut bases[0];
    let architecture = base.checkpoint.architecture();
    let layout = adapters.iter().fold(adapters[0].0.clone(), |all, (layout, _)| all.joined(layout, architecture));
    base.start = Start { layout: layout.clone(), values: None };
    let mut settings = run.settings.clone();
    (settings.train.backend, settings.train.max_staleness) = (TrainBackend::Torch, Some(sources.len() as u64));
    let mut compute = Compute::new(base, &settings, &hardware, guest);
    let (limit, fits) = (base.limit(), compute.longest_context(base) as u32);
    let context_of = |source: &Source| source.run.settings.sampling.max_context.unwrap_or(fits).min(limit);
    compute.hold(sources.iter().map(context_of).max().unwrap_or(fits) as usize);
    let engine = start(base, &compute, &settings)?;

    let held = engine.cached_tokens().saturating_sub(troupe_engine::BLOCK_TOKENS) as u32;
    let load = |values: Vec<f32>| runtime.block_on(engine.load(Vec::from_iter(values.into_iter().map(bf16::from_f32))));
    let (base_name, mut models) = (base.name.clone(), Vec::new());
    for ((source, base), (own, values)) in sources.iter().zip(bases).zip(adapters) {
        let [_, evaluated] = troupe_actor::sampling(&source.run.settings);
        let sampling = Sampling { max_context: context_of(source).min(held), constrained: true, ..evaluated };
        let policy = load(own.widened(&values, &layout))?;
        let replier = Replier { chat: Arc::new(base.chat), engine: engine.clone(), policy, sampling };
        models.push(Model::new(&source.name, models.is_empty().then_some(TRAINED), replier));
    }
    let untrained = Replier { policy: load(vec![0.0; layout.parameters])?, ..models[0].replier.clone() };
    models.push(Model::new(&base_name, Some(BASE), untrained));
    Ok(Models::new(models))
}

/// The engine that a learner on this device would sample with.
fn start(base: &BaseModel, compute: &Compute, settings: &Settings) -> anyhow::Result<Engine> {
    let threads = settings.threads.unwrap_or_else(process::cores);
    if let Some(engine) = compute.sampler(base, threads)? {
        return Ok(engine);
    }
    let options = CpuOptions { threads, kv_cache_bytes: compute.kv_cache(base), isa: Isa::best() };
    info!("sampling in int8 with {} kernels on {threads} threads", options.isa.name());
    let model = int8::Model::open(&base.int8.as_ref().context("the model has no int8 copy")?.path)?;
    let vocabulary = Vocabulary { size: base.vocab(), stop_ids: base.chat.format().stop_ids.clone() };
    Ok(Engine::start(CpuBackend::new(model, base.start.layout.clone(), options)?, vocabulary)?)
}
