//! The trainee that a run's subject calls for, and the weights of one that is only evaluated.

use std::{panic::catch_unwind, path::Path};

use anyhow::bail;
use half::bf16;
use tch::Kind;
use tokio_util::sync::CancellationToken;
use tracing::info;
use troupe_base::{BaseModel, Start, bundle};
use troupe_compute::Node;
use troupe_episode::{Episode, Sequence, seed};
use troupe_grpo::Grpo;
use troupe_input::InputError;
use troupe_model::{LoraLayout, peft};
use troupe_proto::Description;
use troupe_run::Setback;
use troupe_service::exit::Resumable;
use troupe_settings::Settings;
use troupe_tabular::Tabular;
use troupe_torch::{Adapter, Hardware, memory, to_bf16, to_vec, wait_for};
use troupe_trainee::{Files, Imitated, Load, StepReport, Trainee, TrainerState};
use troupe_trainer::DeviceFailure;

use crate::subject::Subject;

/// For the graphs and the cuBLAS kernels that a sampler on the same GPU has yet to load.
const SAMPLER_HEADROOM: usize = 512 << 20;

/// The untrained policy. It gives up a step once `stop` is cancelled.
pub(crate) fn new<'a>(
    subject: &'a Subject,
    settings: &'a Settings,
    env: &'a Description,
    stop: CancellationToken,
) -> anyhow::Result<Box<dyn Trainee + 'a>> {
    let Subject::Language(base, node) = subject else { return Ok(Box::new(Tabular::new(settings, &env.choices))) };
    let (replicas, limits) = node.replicas(base)?;
    let (mut models, teachers): (Vec<_>, Vec<_>) = replicas.into_iter().map(|it| (it.model, it.teacher)).unzip();
    let (model, nf4) = (models.remove(0), if base.checkpoint.is_nf4() { " in NF4" } else { "" });
    let (parameters, precision, device) = (base.start.layout.parameters, model.precision().name(), model.device());
    let names = Vec::from_iter(node.hardware().take(teachers.len()).map(|hardware| &*hardware.name));
    let names = match &names[..] {
        [name, _, ..] if names.iter().all(|other| other == name) => format!("{name}, {} times", names.len()),
        _ => names.join(", "),
    };
    info!("training {parameters} parameters on {}{nf4}, computing in {precision} on {names}", base.name);
    memory::retain_freed();
    let Start { layout, values } = &base.start;
    let adapter = match values {
        Some(values) => Adapter::new(layout.clone(), values, device),
        None => Adapter::untrained(layout.clone(), seed::uniforms(seed::derive("adapter", &[settings.seed])), device),
    };
    let mut grpo = Grpo::new(model, adapter, settings, base.vocab(), Some(limits));
    if values.is_some() {
        grpo.begin();
    }
    models.into_iter().for_each(|model| grpo.trainer.add_replica(model));
    grpo.trainer.set_teachers(teachers);
    grpo.trainer.ask_first(move || {
        if stop.is_cancelled() {
            bail!(Resumable("interrupted while training a step; the same command takes it up again".into()));
        }
        Ok(())
    });
    // Read now, so that a week's run does not depend on the model's folder still being there.
    let companions = bundle::companions(base, settings, &env.name)?;
    Ok(Box::new(Lora { grpo, base, node, companions }))
}

/// Weights that are only evaluated.
pub(crate) struct Stored {
    /// A tabular policy has none.
    pub layout: Option<LoraLayout>,
    pub values: Vec<bf16>,
}

/// Those in `folder`, with no model in memory.
pub(crate) fn stored_weights(subject: &Subject, choices: &[String], folder: &Path) -> anyhow::Result<Stored> {
    let blame = |error: &dyn std::fmt::Display| InputError(format!("--adapter: {error}"));
    let (layout, values) = match subject.base() {
        _ if folder.join("adapter").is_dir() && !folder.join(peft::CONFIG).exists() => {
            bail!(blame(&format!("this is a run directory; its adapter is {}", folder.join("adapter").display())));
        }
        Some(base) => {
            let (layout, values) = peft::read(folder, base.checkpoint.architecture()).map_err(|error| blame(&error))?;
            (Some(layout), values)
        }
        None => (None, troupe_tabular::read_logits(folder, choices).map_err(|error| blame(&format!("{error:#}")))?),
    };
    Ok(Stored { layout, values: values.into_iter().map(bf16::from_f32).collect() })
}

struct Lora<'a> {
    grpo: Grpo,
    base: &'a BaseModel,
    node: &'a Node,
    companions: Files,
}

impl Lora<'_> {
    /// A step that is taken must count, so a GPU that fails here is left for its next user to report.
    fn make_room(&self) {
        for hardware in self.node.sampling() {
            drop(catch_unwind(|| hardware.leave_free(SAMPLER_HEADROOM)));
        }
    }

    /// Names the device, if `error` is its failure. Another learner may then take the run up.
    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let failure = error.downcast_ref::<DeviceFailure>();
        match failure.and_then(|failure| self.node.hardware().nth(failure.replica)) {
            Some(hardware) => error.context(failed(hardware)),
            None => error,
        }
    }
}

pub(crate) fn failed(hardware: &Hardware) -> Setback {
    let (label, name) = (hardware.label(), &hardware.name);
    Setback(format!(
        "{label} ({name}) failed. The same command resumes the run. To go on without that device, leave it out of \
         `device` and `actor.device`, and give the run's directory as --out"
    ))
}

impl Trainee for Lora<'_> {
    fn weights(&self) -> Vec<bf16> {
        to_bf16(self.grpo.trainer.parameters())
    }

    fn lend(&self, sampler: usize, load: &mut Load) -> anyhow::Result<()> {
        let Some(hardware) = self.node.sampling().nth(sampler).filter(|it| it.gpu.is_some()) else { return load(None) };
        let flat = self.grpo.trainer.adapter().flat();
        // So that a failure of the first GPU is not laid to this one.
        DeviceFailure::catch(0, || anyhow::Ok(flat).inspect(|flat| wait_for(flat)))
            .map_err(|error| self.explain(error))?;
        let copy = || flat.to_kind(Kind::BFloat16).to(hardware.device);
        let lent = DeviceFailure::catch(0, || {
            // With no room for the copy, the sampler takes the host's.
            let copy = memory::within(copy).inspect(wait_for).ok();
            load(copy.as_ref().map(|copy| copy.data_ptr() as u64))
        });
        lent.map_err(|error| error.context(failed(hardware)))
    }

    fn step(&mut self, step: u64, groups: &[&[Episode]]) -> anyhow::Result<StepReport> {
        let report = DeviceFailure::catch(0, || self.grpo.step(step, groups));
        report.inspect(|_| self.make_room()).map_err(|error| self.explain(error))
    }

    fn imitate(&mut self, sequences: &[Sequence], rate: f64) -> anyhow::Result<Imitated> {
        self.grpo.trainer.imitate(sequences, rate).map_err(|error| self.explain(error))
    }

    fn begin(&mut self) -> anyhow::Result<()> {
        let begun = DeviceFailure::catch(0, || {
            self.grpo.begin();
            Ok(())
        });
        begun.inspect(|()| self.make_room()).map_err(|error| self.explain(error))
    }

    fn state(&self) -> TrainerState {
        self.grpo.trainer.state()
    }

    fn restore(&mut self, state: &TrainerState) -> anyhow::Result<()> {
        self.grpo.trainer.restore(state)
    }

    fn files(&self) -> anyhow::Result<Files> {
        let values = to_vec(self.grpo.trainer.parameters());
        let files = peft::files(&self.base.start.layout, &values, &self.base.name, self.base.commit.as_deref())?;
        Ok(self.companions.iter().cloned().chain(files).collect())
    }
}
