//! What the training loop trains.

use std::path::Path;

use anyhow::bail;
use half::bf16;
use tokio_util::sync::CancellationToken;
use tracing::info;
use troupe_input::InputError;
use troupe_model::peft;
use troupe_proto::Episode;
use troupe_torch::{Hardware, memory, to_vec};

use crate::{
    base_model::BaseModel,
    export,
    grpo::{StepReport, Trainer, TrainerState},
    setup::{Setup, Subject},
    start::Start,
    tabular::{self, Tabular},
};

/// For the graphs and the cuBLAS kernels that a sampler on the same GPU has yet to load.
const SAMPLER_HEADROOM: usize = 512 << 20;

pub(crate) trait Trainee {
    /// The parameters, as actors receive them.
    fn weights(&self) -> Vec<bf16>;

    /// Trains on the `groups` of `step`, which is counted from 1. A step that fails changes nothing.
    fn step(&mut self, step: u64, groups: &[&[Episode]]) -> anyhow::Result<StepReport>;

    /// Gives up a step once `stop` is cancelled. One whose steps take no time has nothing to do.
    fn stop_on(&mut self, _stop: CancellationToken) {}

    fn state(&self) -> TrainerState;

    fn restore(&mut self, state: &TrainerState) -> anyhow::Result<()>;

    /// The name and contents of each file of the run's `adapter/`.
    fn files(&self) -> anyhow::Result<Vec<(&'static str, Vec<u8>)>>;

    /// What a run's summary should say of it.
    fn summary(&self) -> Vec<String> {
        Vec::new()
    }
}

/// The untrained policy.
pub(crate) fn new(setup: &Setup) -> anyhow::Result<Box<dyn Trainee + '_>> {
    let Subject::Language(base, compute) = &setup.subject else {
        return Ok(Box::new(Tabular::new(&setup.settings, &setup.description.choices)));
    };
    let (settings, hardware, (model, limits)) = (&setup.settings, &setup.hardware, compute.trainable(base)?);
    let nf4 = if base.checkpoint.is_nf4() { " in NF4" } else { "" };
    let (parameters, precision) = (base.start.layout.parameters, model.precision().name());
    info!("training {parameters} parameters on {}{nf4}, computing in {precision} on {}", base.name, hardware.name);
    memory::retain_freed();
    let adapter = || base.start.adapter(settings.seed, hardware.device);
    // As in TRL, the KL term holds the policy near where it began.
    let reference = (base.start.values.is_some() && settings.objective.beta > 0.0).then(adapter);
    let trainer = Trainer::new(model, adapter(), settings, base.vocab()).with_reference(reference).with_limits(limits);
    // Read now, so that a week's run does not depend on the model's folder still being there.
    let companions = export::companions(base, settings, &setup.description.name)?;
    Ok(Box::new(Lora { trainer, base, hardware, companions }))
}

/// The weights of the untrained policy, and those stored in `folder` if there is one, with no model in memory.
/// The run takes on the stored adapter's shape.
pub(crate) fn stored_weights(
    setup: &mut Setup,
    folder: Option<&Path>,
) -> anyhow::Result<(Vec<bf16>, Option<Vec<bf16>>)> {
    let blame = |error: &dyn std::fmt::Display| InputError(format!("--adapter: {error}"));
    let stored = match (folder, &mut setup.subject) {
        (None, _) => None,
        (Some(folder), _) if folder.join("adapter").is_dir() && !folder.join(peft::CONFIG).exists() => {
            bail!(blame(&format!("this is a run directory; its adapter is {}", folder.join("adapter").display())));
        }
        (Some(folder), Subject::Language(base, _)) => {
            let (layout, values) = peft::read(folder, base.checkpoint.architecture()).map_err(|error| blame(&error))?;
            base.start = Start { layout, values: None };
            Some(values)
        }
        (Some(folder), _) => Some(
            tabular::read_logits(folder, &setup.description.choices).map_err(|error| blame(&format!("{error:#}")))?,
        ),
    };
    let count = setup.base().map_or(setup.description.choices.len(), |base| base.start.layout.parameters);
    Ok((vec![bf16::ZERO; count], stored.map(|values| values.into_iter().map(bf16::from_f32).collect())))
}

struct Lora<'a> {
    trainer: Trainer,
    base: &'a BaseModel,
    hardware: &'a Hardware,
    companions: Vec<(&'static str, Vec<u8>)>,
}

impl Trainee for Lora<'_> {
    fn weights(&self) -> Vec<bf16> {
        self.trainer.adapter().to_bf16()
    }

    fn step(&mut self, step: u64, groups: &[&[Episode]]) -> anyhow::Result<StepReport> {
        self.trainer.try_step(step, groups).inspect(|_| self.hardware.leave_free(SAMPLER_HEADROOM))
    }

    fn stop_on(&mut self, stop: CancellationToken) {
        self.trainer.stop_on(stop);
    }

    fn state(&self) -> TrainerState {
        self.trainer.state()
    }

    fn restore(&mut self, state: &TrainerState) -> anyhow::Result<()> {
        self.trainer.restore(state)
    }

    fn files(&self) -> anyhow::Result<Vec<(&'static str, Vec<u8>)>> {
        let adapter = self.trainer.adapter();
        let files =
            peft::files(adapter.layout(), &to_vec(adapter.flat()), &self.base.name, self.base.commit.as_deref())?;
        Ok(self.companions.iter().cloned().chain(files).collect())
    }
}
