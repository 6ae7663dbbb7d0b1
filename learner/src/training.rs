//! The training loop: wait for a step's groups, train on them, publish the next version.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use tokio::{runtime::Runtime, task::JoinSet, time};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use troupe_proto::Split;
use troupe_service::{Settings, exit::Resumable};
use troupe_weights::Weights;

use crate::{
    base_model::BaseModel,
    fleet::{Fate, Fleet, Round, RoundId},
    grpo::Trainer,
    output::{Display, EvalRecord, Progress, RunDirectory, Saved, StepRecord},
};

/// How often a learner that waits says so.
const REMIND_EVERY: Duration = Duration::from_secs(30);
/// Steps in a row whose gradient is not finite before the run is given up.
const MAX_BAD_STEPS: u32 = 10;

pub(crate) struct Training<'a> {
    pub settings: &'a Settings,
    pub base: &'a BaseModel,
    pub runtime: &'a Runtime,
    pub fleet: &'a Fleet,
    /// The server and the local actors, none of which ends while the run is well.
    pub services: &'a mut JoinSet<anyhow::Result<()>>,
    pub stop: CancellationToken,
    pub directory: RunDirectory,
    pub trainer: Trainer,
}

impl Training<'_> {
    /// Trains to the last step. However that ends, the steps that were completed are checkpointed.
    pub fn run(mut self, saved: Option<Saved>) -> anyhow::Result<()> {
        let mut progress = Progress::default();
        if let Some(saved) = saved {
            self.trainer.restore(&saved.state)?;
            progress = saved.progress;
            info!("resuming after step {} of {}", progress.step, self.settings.train.steps);
        }
        let mut display = Display::new(self.settings, &progress);
        let outcome = self.run_steps(&mut progress, &mut display);
        display.clear();
        let saving = self.directory.checkpoint(&progress, &self.trainer);
        if let (Err(error), Err(_)) = (&outcome, &saving) {
            warn!("{error:#}");
        }
        saving.and(outcome)?;
        self.directory.write_adapter(self.trainer.adapter(), self.base)?;
        display.summarize(&progress, self.directory.path());
        Ok(())
    }

    fn run_steps(&mut self, progress: &mut Progress, display: &mut Display) -> anyhow::Result<()> {
        let Settings { train, eval, checkpoint, .. } = self.settings;
        let mut bad_steps = 0;
        loop {
            let (step, mut began) = (progress.step, Instant::now());
            self.fleet.publish(step, Weights::new(self.trainer.adapter().to_bf16()));
            let evaluated = progress.evaluations.last().is_some_and(|last| last.step == step);
            let publishing = began.elapsed();
            if eval.every > 0 && (step.is_multiple_of(eval.every) || step == train.steps) && !evaluated {
                display.evaluating();
                self.evaluate(progress, display)?;
            }
            if step == train.steps {
                return Ok(());
            } else if checkpoint.every > 0 && step.is_multiple_of(checkpoint.every) {
                self.directory.checkpoint(progress, &self.trainer)?;
            }
            // Only now, so that no sampling hides in the time of an evaluation.
            began = Instant::now() - publishing;
            self.fleet.open_steps();
            let record = self.step(progress, began)?;
            display.step(&record);
            bad_steps = if record.grad_norm.is_finite() { 0 } else { bad_steps + 1 };
            if bad_steps == MAX_BAD_STEPS {
                bail!("the gradient was not finite in {MAX_BAD_STEPS} steps in a row; lower train.learning_rate");
            }
        }
    }

    fn step(&mut self, progress: &mut Progress, began: Instant) -> anyhow::Result<StepRecord> {
        let step = progress.step + 1;
        let round = self.wait_for(RoundId { step, purpose: Split::Train }, progress)?;
        let waiting = began.elapsed();
        let groups: Vec<_> = round.with_fate(Fate::Complete).map(|group| &group.episodes[..]).collect();
        let report = self.trainer.step(step, &groups);
        let record = StepRecord::new(&round, &report, self.settings, progress.wall_seconds, waiting, began.elapsed());
        // The weights have moved, so the step counts even if its logs cannot be written.
        progress.count_step(&record);
        self.directory.log_step(&record, &round, &report)?;
        Ok(record)
    }

    fn evaluate(&mut self, progress: &mut Progress, display: &mut Display) -> anyhow::Result<()> {
        let began = Instant::now();
        let round = self.wait_for(self.fleet.open_evaluation(), progress)?;
        let record = EvalRecord::new(&round, self.settings, began.elapsed());
        self.directory.log_evaluation(&record, &round)?;
        display.evaluation(&record);
        progress.evaluations.push(record);
        Ok(())
    }

    fn wait_for(&mut self, id: RoundId, progress: &Progress) -> anyhow::Result<Round> {
        self.runtime.block_on(async {
            let began = Instant::now();
            loop {
                tokio::select! {
                    biased;
                    () = self.stop.cancelled() => {
                        bail!(Resumable(format!("interrupted after step {}; the same command resumes the run", progress.step)));
                    }
                    Some(ended) = self.services.join_next() => {
                        return Err(ended.context("a service crashed")?.err().unwrap_or_else(|| anyhow!("a service stopped")));
                    }
                    round = self.fleet.take(id) => return round,
                    () = time::sleep(REMIND_EVERY) => match (self.fleet.actors(), began.elapsed().as_secs()) {
                        (0, seconds) => warn!("{id} has waited {seconds} s, and no actor is connected; start one with `actor --learner URL`"),
                        (actors, seconds) => info!("{id} has waited {seconds} s for episodes, from {actors} actors"),
                    },
                }
            }
        })
    }
}
