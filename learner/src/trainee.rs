//! The trainee that a run's subject calls for, and the weights of one that is only evaluated.

use std::path::Path;

use anyhow::bail;
use half::bf16;
use tokio_util::sync::CancellationToken;
use tracing::info;
use troupe_base::{BaseModel, Start, bundle};
use troupe_episode::{Episode, Sequence, seed};
use troupe_grpo::Grpo;
use troupe_input::InputError;
use troupe_model::{LoraLayout, peft};
use troupe_proto::Description;
use troupe_service::exit::Resumable;
use troupe_settings::Settings;
use troupe_tabular::Tabular;
use troupe_torch::{Adapter, Hardware, memory, to_vec};
use troupe_trainee::{Files, Imitated, StepReport, Trainee, TrainerState};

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
    let Subject::Language(base, compute) = subject else { return Ok(Box::new(Tabular::new(settings, &env.choices))) };
    let (hardware, (model, limits)) = (compute.hardware(), compute.trainable(base)?);
    let nf4 = if base.checkpoint.is_nf4() { " in NF4" } else { "" };
    let (parameters, precision) = (base.start.layout.parameters, model.precision().name());
    info!("training {parameters} parameters on {}{nf4}, computing in {precision} on {}", base.name, hardware.name);
    memory::retain_freed();
    let Start { layout, values } = &base.start;
    let adapter = match values {
        Some(values) => Adapter::new(layout.clone(), values, hardware.device),
        None => Adapter::untrained(
            layout.clone(),
            seed::uniforms(seed::derive("adapter", &[settings.seed])),
            hardware.device,
        ),
    };
    let mut grpo = Grpo::new(model, adapter, settings, base.vocab(), Some(limits));
    if values.is_some() {
        grpo.begin();
    }
    compute.teacher()?.into_iter().for_each(|teacher| grpo.trainer.set_teacher(teacher));
    grpo.trainer.ask_first(move || {
        if stop.is_cancelled() {
            bail!(Resumable("interrupted while training a step; the same command takes it up again".into()));
        }
        Ok(())
    });
    // Read now, so that a week's run does not depend on the model's folder still being there.
    let companions = bundle::companions(base, settings, &env.name)?;
    Ok(Box::new(Lora { grpo, base, hardware, companions }))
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
    hardware: &'a Hardware,
    companions: Files,
}

impl Trainee for Lora<'_> {
    fn weights(&self) -> Vec<bf16> {
        self.grpo.trainer.adapter().to_bf16()
    }

    fn step(&mut self, step: u64, groups: &[&[Episode]]) -> anyhow::Result<StepReport> {
        self.grpo.step(step, groups).inspect(|_| self.hardware.leave_free(SAMPLER_HEADROOM))
    }

    fn imitate(&mut self, sequences: &[Sequence], rate: f64) -> anyhow::Result<Imitated> {
        self.grpo.trainer.imitate(sequences, rate)
    }

    fn begin(&mut self) {
        self.grpo.begin();
        self.hardware.leave_free(SAMPLER_HEADROOM);
    }

    fn state(&self) -> TrainerState {
        self.grpo.trainer.state()
    }

    fn restore(&mut self, state: &TrainerState) -> anyhow::Result<()> {
        self.grpo.trainer.restore(state)
    }

    fn files(&self) -> anyhow::Result<Files> {
        let adapter = self.grpo.trainer.adapter();
        let files =
            peft::files(adapter.layout(), &to_vec(adapter.flat()), &self.base.name, self.base.commit.as_deref())?;
        Ok(self.companions.iter().cloned().chain(files).collect())
    }
}
