//! What the training loop trains.

use std::path::Path;

use anyhow::bail;
use half::bf16;
use tch::Device;
use tracing::info;
use troupe_model::{LoraLayout, peft};
use troupe_proto::Episode;
use troupe_service::{InputError, Settings, seed};
use troupe_torch::{Adapter, Transformer, to_vec};

use crate::{
    base_model::BaseModel,
    grpo::{StepReport, Trainer, TrainerState},
    process,
    setup::Setup,
    tabular::{self, Tabular},
};

pub(crate) trait Trainee {
    /// The parameters, as actors receive them.
    fn weights(&self) -> Vec<bf16>;

    /// Trains on the `groups` of `step`, which is counted from 1.
    fn step(&mut self, step: u64, groups: &[&[Episode]]) -> StepReport;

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
    let Some(base) = setup.base() else {
        return Ok(Box::new(Tabular::new(&setup.settings, &setup.description.choices)));
    };
    tch::set_num_threads(setup.threads().0 as i32);
    let adapter = untrained(base, &setup.settings, setup.device);
    info!("training {} parameters on {}, on {:?}", adapter.layout().parameters, base.name, setup.device);
    let model = Transformer::load(&base.checkpoint, setup.device).map_err(InputError::new)?;
    process::retain_freed_memory();
    Ok(Box::new(Lora { trainer: Trainer::new(model, adapter, &setup.settings, base.chat.vocab_size()), base }))
}

/// The weights of the untrained policy, and those stored in `folder` if there is one, with no model in memory.
/// The settings take on the stored adapter's shape.
pub(crate) fn stored_weights(
    setup: &mut Setup,
    folder: Option<&Path>,
) -> anyhow::Result<(Vec<bf16>, Option<Vec<bf16>>)> {
    let blame = |error: &dyn std::fmt::Display| InputError(format!("--adapter: {error}"));
    let stored = match (folder, setup.base()) {
        (None, _) => None,
        (Some(folder), _) if folder.join("adapter").is_dir() && !folder.join(peft::CONFIG).exists() => {
            bail!(blame(&format!("this is a run directory; its adapter is {}", folder.join("adapter").display())));
        }
        (Some(folder), None) => Some(
            tabular::read_logits(folder, &setup.description.choices).map_err(|error| blame(&format!("{error:#}")))?,
        ),
        (Some(folder), Some(base)) => {
            let (layout, values) = peft::read(folder, base.checkpoint.architecture()).map_err(|error| blame(&error))?;
            (setup.settings.lora.rank, setup.settings.lora.alpha) = (layout.rank as u32, layout.alpha);
            Some(values)
        }
    };
    let count = setup.base().map_or(setup.description.choices.len(), |base| layout(base, &setup.settings).parameters);
    Ok((vec![bf16::ZERO; count], stored.map(|values| values.into_iter().map(bf16::from_f32).collect())))
}

fn layout(base: &BaseModel, settings: &Settings) -> LoraLayout {
    LoraLayout::new(base.checkpoint.architecture(), settings.lora.rank as usize, settings.lora.alpha)
}

fn untrained(base: &BaseModel, settings: &Settings, device: Device) -> Adapter {
    Adapter::untrained(layout(base, settings), seed::uniforms(seed::derive("adapter", &[settings.seed])), device)
}

struct Lora<'a> {
    trainer: Trainer,
    base: &'a BaseModel,
}

impl Trainee for Lora<'_> {
    fn weights(&self) -> Vec<bf16> {
        self.trainer.adapter().to_bf16()
    }

    fn step(&mut self, step: u64, groups: &[&[Episode]]) -> StepReport {
        self.trainer.step(step, groups)
    }

    fn state(&self) -> TrainerState {
        self.trainer.state()
    }

    fn restore(&mut self, state: &TrainerState) -> anyhow::Result<()> {
        self.trainer.restore(state)
    }

    fn files(&self) -> anyhow::Result<Vec<(&'static str, Vec<u8>)>> {
        let adapter = self.trainer.adapter();
        Ok(peft::files(adapter.layout(), &to_vec(adapter.flat()), &self.base.name, self.base.commit.as_deref())?.into())
    }
}
