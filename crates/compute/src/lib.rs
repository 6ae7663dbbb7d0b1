//! The learner's devices: what a run will take of each, and the base model on it, which a local actor may sample from too.
//!
//! It must not know the algorithm, the fleet or the run directory.

pub mod machine;
mod node;
mod plan;

use std::{panic::resume_unwind, sync::Arc, thread, time::Instant};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use tracing::{debug, info, warn};
use troupe_base::{BaseModel, Teacher};
use troupe_cuda::{CudaOptions, Program};
use troupe_engine::{Engine, Vocabulary};
use troupe_input::InputError;
use troupe_model::Checkpoint;
use troupe_settings::Settings;
use troupe_torch::{Adapter, Hardware, Loading, TorchBackend, Transformer, memory};
use troupe_trainer::Limits;

use self::plan::{Capacity, Plan, Role};
pub use self::{
    node::{Node, Replica},
    plan::{Gpu, Guest, print as print_plan},
};

/// The model on one device.
pub struct Compute {
    /// As the run file has them, so that the plan sees what was left to it.
    settings: Settings,
    hardware: Hardware,
    role: Role,
    loading: Loading,
    teacher: Option<Arc<Teacher>>,
    /// The run's context, which the KV cache must hold.
    context: usize,
    /// Loaded when it is first wanted, since an evaluation on CPU actors never wants it.
    loaded: Mutex<Option<Loaded>>,
}

/// The model, and the kernels for each use of it whose check they passed.
struct Loaded {
    model: Transformer,
    training: Option<Program>,
    sampling: Option<Program>,
}

impl Compute {
    /// Loads nothing yet.
    pub fn new(base: &BaseModel, settings: &Settings, hardware: &Hardware, guest: Guest) -> Self {
        Self::in_role(base, None, settings, hardware, Role { trains: true, guest })
    }

    fn in_role(
        base: &BaseModel,
        teacher: Option<Arc<Teacher>>,
        settings: &Settings,
        hardware: &Hardware,
        role: Role,
    ) -> Self {
        let Plan { footprint, .. } = plan(base, teacher.as_deref(), settings, hardware, role);
        let loading =
            Loading { device: hardware.device, precision: footprint.precision, dequantize: !footprint.quantized };
        Self {
            settings: settings.clone(),
            hardware: hardware.clone(),
            role,
            loading,
            teacher,
            context: 0,
            loaded: Mutex::default(),
        }
    }

    /// The one that it computes in.
    fn precision(&self) -> troupe_settings::Precision {
        match self.loading.precision {
            troupe_model::Precision::F32 => troupe_settings::Precision::Float32,
            troupe_model::Precision::F16 => troupe_settings::Precision::Float16,
            troupe_model::Precision::Bf16 => troupe_settings::Precision::Bfloat16,
        }
    }

    /// The longest context that the device holds.
    pub fn longest_context(&self, base: &BaseModel) -> usize {
        self.plan(base).longest_context(false)
    }

    /// Plans for a `context` from now on.
    pub fn hold(&mut self, context: usize) {
        self.context = context;
    }

    /// The bytes of each local actor's KV cache.
    pub fn kv_cache(&self, base: &BaseModel) -> usize {
        self.plan(base).kv_cache()
    }

    fn plan<'a>(&'a self, base: &'a BaseModel) -> Plan<'a> {
        plan(base, self.teacher.as_deref(), &self.settings, &self.hardware, self.role).holding(self.context)
    }

    /// A handle on the one copy of `base` to train on, and how hard the device can be driven.
    fn trainable(&self, base: &BaseModel) -> anyhow::Result<(Transformer, Limits)> {
        let (Loaded { model, training, .. }, plan) = self.load(base)?;
        let limits = plan.limits();
        let Some(program) = training else { return Ok((model, limits)) };
        info!("training with Troupe's CUDA kernels on {}", self.hardware.label());
        Ok((model.tuned(&program)?, limits))
    }

    /// Puts the teacher on the device, if there is one.
    fn teacher(&self) -> Result<Option<troupe_trainer::Teacher>, InputError> {
        let Some(Teacher { checkpoint, adapter, .. }) = self.teacher.as_deref() else { return Ok(None) };
        let loading = Loading { dequantize: false, ..self.loading };
        let loaded = memory::within(|| {
            let model = checkpoint.as_ref().map(|checkpoint| Transformer::load_as(checkpoint, loading)).transpose();
            let adapter = adapter.as_ref().map(|(layout, values)| Adapter::new(layout.clone(), values, loading.device));
            model.map(|model| Some(troupe_trainer::Teacher { model, adapter }))
        });
        let advice =
            |error| InputError(format!("{error} while loading the teacher; `--dry-run --gpu NAME` says what fits"));
        loaded.map_err(advice)?.map_err(|error| InputError(format!("teacher.name: {error}")))
    }

    /// What local actors sample with, unless that is a CPU engine of their own. Grammars may use `threads`.
    pub fn sampler(&self, base: &BaseModel, threads: usize) -> anyhow::Result<Option<Engine>> {
        if !self.role.guest.shares_weights() {
            return Ok(None);
        }
        let (Loaded { model, sampling, .. }, plan) = self.load(base)?;
        let (layout, kv_cache_bytes) = (base.start.layout.clone(), plan.kv_cache());
        let vocabulary = Vocabulary { size: base.vocab(), stop_ids: base.chat.format().stop_ids.clone() };
        let too_large = |error: &dyn std::fmt::Display| InputError(format!("actor.kv_cache_mib: {error}"));
        let (engine, with) = match sampling {
            Some(program) => {
                let options =
                    CudaOptions { kv_cache_bytes, sequences: plan.sequences(), versions: plan.versions(), threads };
                let backend = model.cuda_backend(&program, layout, options).map_err(|error| too_large(&error))?;
                (Engine::start(backend, vocabulary), "Troupe's CUDA kernels")
            }
            None => {
                let backend = TorchBackend::new(model, layout, kv_cache_bytes).map_err(|error| too_large(&error))?;
                (Engine::start(backend, vocabulary), "libtorch")
            }
        };
        let engine = engine.context("cannot start the engine")?;
        info!(
            "sampling with {with} on {}, from the learner's own weights, with a KV cache of {} tokens",
            self.hardware.label(),
            engine.cached_tokens()
        );
        Ok(Some(engine))
    }

    /// Another handle on what is loaded, and the plan for the paths that it takes.
    fn load<'a>(&'a self, base: &'a BaseModel) -> anyhow::Result<(Loaded, Plan<'a>)> {
        let mut slot = self.loaded.lock();
        let is_new = slot.is_none();
        let loaded = slot.take().map_or_else(|| self.load_and_check(base), Ok)?;
        let Loaded { model, training, sampling } = slot.insert(loaded);
        let plan = self.plan(base).taking(model.is_quantized(), training.is_some(), sampling.is_some());
        plan.summary().iter().filter(|_| is_new).for_each(|summary| info!("on {}, {summary}", self.hardware.label()));
        plan.warnings().iter().filter(|_| is_new).for_each(|warning| warn!("{warning}"));
        Ok((Loaded { model: model.share(), training: training.clone(), sampling: sampling.clone() }, plan))
    }

    fn load_and_check(&self, base: &BaseModel) -> anyhow::Result<Loaded> {
        let (trains, samples) = (
            self.role.trains && self.settings.train.backend == troupe_settings::TrainBackend::Auto,
            self.role.guest == Guest::Cuda,
        );
        let gpu = self.hardware.gpu.as_ref().filter(|_| trains || samples);
        let (architecture, loading) = (base.checkpoint.architecture(), self.loading);
        let (model, program) = thread::scope(|scope| {
            let compiling = gpu.map(|gpu| scope.spawn(move || Program::new(gpu, architecture, loading.precision)));
            let model = memory::within(|| Transformer::load_as(&base.checkpoint, loading));
            let compiled = compiling.map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
            (model, compiled.map(|program| program.map_err(|error| error.to_string())))
        });
        let advice =
            |error| InputError(format!("{error} while loading {}; `--dry-run --gpu NAME` says what fits", base.name));
        let model = model.map_err(advice)?.map_err(InputError::new)?;

        let (layout, with_dropout) = (&base.start.layout, self.settings.lora.dropout > 0.0);
        let training = program.as_ref().filter(|_| trains).and_then(|program| {
            checked(("training", "train.backend"), program, |program| {
                model.check_training(program, layout, with_dropout)
            })
        });
        let sampling = program.as_ref().filter(|_| samples).and_then(|program| {
            checked(("sampling", "actor.backend"), program, |program| model.check_sampling(program, layout))
        });
        if let Some(Err(error)) = gpu.map(troupe_cuda::Gpu::check_health) {
            bail!(InputError(format!(
                "checking Troupe's CUDA kernels left the GPU unusable to this process: {error}. \
                 Set train.backend and actor.backend to \"torch\""
            )));
        }
        self.hardware.leave_free(usize::MAX);
        Ok(Loaded { model, training, sampling })
    }
}

fn plan<'a>(
    base: &'a BaseModel,
    teacher: Option<&'a Teacher>,
    settings: &'a Settings,
    hardware: &Hardware,
    role: Role,
) -> Plan<'a> {
    let gpu = hardware.gpu.as_ref().zip(hardware.memory);
    let capacity = gpu.map(|(gpu, memory)| Capacity { memory, capability: gpu.capability });
    let teacher = teacher.map_or((None, 0), |Teacher { checkpoint, adapter, .. }| {
        (checkpoint.as_ref().map(Checkpoint::config), adapter.as_ref().map_or(0, |(layout, _)| layout.parameters))
    });
    Plan::new(settings, (base.checkpoint.config(), &base.start.layout), teacher, capacity, role)
}

/// `program`, if it was made and passes `check`. If not, the user is told why the `work` of that `setting` is slow.
fn checked(
    (work, setting): (&str, &str),
    program: &Result<Program, String>,
    check: impl FnOnce(&Program) -> Result<f64, String>,
) -> Option<Program> {
    let began = Instant::now();
    let passed = program.clone().and_then(|program| {
        let figure = check(&program).map_err(|error| format!("they failed their check against libtorch: {error}"))?;
        debug!("the kernels passed their check for {work} with {figure:.4}, in {:.2?}", began.elapsed());
        Ok(program)
    });
    let complain = |reason: &String| {
        warn!(
            "{work} takes the plain path, and not Troupe's CUDA kernels: {reason}. \
             To take it without trying them, set {setting} = \"torch\""
        );
    };
    passed.inspect_err(complain).ok()
}
