//! The training loop: wait for a step's groups, train on them, publish the next version.

mod warm_start;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::bail;
use half::bf16;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use troupe_episode::{Fate, Round, RoundId, Split, reward, stats};
use troupe_insight::{
    Loggers,
    comparison::{Comparison, Scores},
    diagnosis::{Context, Diagnoses, Symptoms},
    held_out::{Exposure, Trained},
    report::{self, LiveArgs},
};
use troupe_proto::Baseline;
use troupe_run::{Bucket, EvalRecord, Progress, RunDirectory, StepRecord, Supply, Timing, WarmStart};
use troupe_service::exit::Resumable;
use troupe_settings::{RunFile, Settings};
use troupe_trainee::Trainee;
use troupe_weights::Weights;

use crate::{
    curriculum::CurriculumState,
    display::Display,
    host::Options,
    resume,
    services::Services,
    setup::{Purpose, Setup},
    trainee,
};

/// Steps in a row whose gradient is not finite before the run is given up.
const MAX_BAD_STEPS: u32 = 10;

/// What the loop keeps in each checkpoint.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Notes {
    /// Of the first evaluation and of the latest.
    scores: Vec<Scores>,
    curriculum: CurriculumState,
    #[serde(default)]
    diagnoses: Diagnoses,
    /// The run's id in Weights & Biases, once it has been sent there.
    #[serde(skip_serializing_if = "Option::is_none")]
    wandb_id: Option<String>,
    /// Those of the warm start, which are in no ledger.
    #[serde(skip_serializing_if = "Option::is_none")]
    warm_tasks: Option<Trained>,
}

/// Trains, or resumes, the run in the directory `out`, which by default is named after the run file and its settings.
/// Call it on the main thread, outside any async runtime.
pub fn train(run: &RunFile, options: &Options, live: &LiveArgs, out: Option<PathBuf>) -> anyhow::Result<()> {
    // Before the model, which may take minutes to fetch.
    let bucket = Bucket::connect(run, report::is_foreign)?;
    let has_bucket = bucket.is_some();
    let (mut setup, listener) = Setup::new(run, options, Purpose::Training)?;
    let page = live.listen(&setup.host.credentials, options.insecure)?;
    let (out, identity) = resume::find(run, &mut setup, out, bucket.as_ref())?;
    let (mut directory, saved) = RunDirectory::open(&out, &setup.settings, identity, bucket)?;
    info!("the run directory is {}", out.display());
    let stop = CancellationToken::new();
    let mut trainee = trainee::new(&setup.subject, &setup.settings, &setup.env.description, stop.clone())?;
    let mut progress = Progress::<Notes>::default();
    if let Some(saved) = saved {
        directory.resume(&saved, &mut *trainee)?;
        progress = saved.progress;
        info!("resuming after step {} of {}", progress.step, setup.settings.train.steps);
    }
    let is_warm = setup.source.is_none() || progress.warm_start.as_ref().is_some_and(WarmStart::is_done);
    let is_news = progress.step < setup.settings.train.steps || !is_warm;
    if is_news {
        progress.notes.diagnoses.withdraw_verdict();
        directory.reopen(&progress.notes)?;
    }
    let mut exposure = Exposure::default();
    let Settings { lora, teacher, .. } = &setup.settings;
    lora.init.iter().chain(&teacher.adapter).for_each(|adapter| exposure.inherit(adapter.as_ref()));
    exposure.resume(directory.path());
    progress.notes.warm_tasks.iter().for_each(|tasks| exposure.include(tasks));
    // Like the logs, the files go back to what the checkpoint knew.
    progress.warm_start.iter().try_for_each(|warm_start| warm_start.write(directory.path()))?;
    progress.notes.diagnoses.write(directory.path())?;
    let mut wandb_id = progress.notes.wandb_id.take();
    let mut loggers = Loggers::start(directory.path(), &setup.settings, &progress, &mut wandb_id);
    progress.notes.wandb_id = wandb_id;
    let _page = page.and_then(|page| page.serve(directory.path()));
    let mut is_reported = true;
    let outcome = Services::during(&setup, listener, &stop, |services| {
        let display = Display::new(&setup.settings, &progress, &services.fleet);
        let outcome = Training {
            setup: &setup,
            directory: &mut directory,
            trainee,
            progress,
            exposure,
            display,
            saving: Duration::ZERO,
        }
        .run(services, is_news);
        loggers.finish_files(&stop);
        // Only a report that is to be uploaded is worth holding the fleet for.
        if has_bucket {
            report::leave(directory.path(), &stop);
        } else {
            is_reported = false;
        }
        // Before the fleet hears of the end, since a learner that is restarted to finish the upload needs its peers.
        graver(outcome.map_err(|error| directory.explain(error)), directory.close(&stop))
    });
    if !is_reported {
        report::leave(directory.path(), &stop);
    }
    loggers.close(&outcome);
    outcome
}

/// The outcome of some work and of saving it. If both failed, a plain stop matters less than a failure to save,
/// and any other failure more.
fn graver(work: anyhow::Result<()>, saving: anyhow::Result<()>) -> anyhow::Result<()> {
    let (Err(first), Err(second)) = (&work, &saving) else { return work.and(saving) };
    if first.is::<Resumable>() {
        return saving;
    } else if first.root_cause().to_string() != second.root_cause().to_string() {
        warn!("{second:#}");
    }
    work
}

struct Training<'a> {
    setup: &'a Setup,
    directory: &'a mut RunDirectory<Notes>,
    trainee: Box<dyn Trainee + 'a>,
    progress: Progress<Notes>,
    exposure: Exposure,
    display: Display,
    /// Spent on logs and checkpoints since the last step was recorded.
    saving: Duration,
}

impl<'a> Training<'a> {
    fn context(&self) -> Context<'a> {
        let Setup { settings, host, env, .. } = self.setup;
        let has_heuristic = env.description.baselines().any(|own| own == Baseline::Heuristic);
        Context { settings, has_remote_actors: host.serves_remote, name: &env.description.name, has_heuristic }
    }

    /// Trains to the last step. However that ends, the steps that were completed are checkpointed.
    fn run(mut self, services: &mut Services, is_news: bool) -> anyhow::Result<()> {
        let outcome = self.warm_up(services).and_then(|()| self.run_steps(services));
        self.display.clear();
        let saving = self.directory.checkpoint(&self.progress, &*self.trainee);
        graver(outcome, saving)?;
        self.directory.write_adapter(&[self.trainee.files()?, vec![self.exposure.file()?]].concat())?;
        let comparison = if self.setup.settings.eval.every > 0 { Some(self.compare(services)?) } else { None };
        let remarks = self.trainee.summary().into_iter().chain(self.progress.notes.diagnoses.remark()).collect();
        self.display.summarize(
            &self.progress,
            is_news,
            remarks,
            self.progress.notes.diagnoses.found(),
            comparison.as_ref(),
            self.directory.path(),
        );
        Ok(())
    }

    fn run_steps(&mut self, services: &mut Services) -> anyhow::Result<()> {
        let Settings { train, eval, .. } = &self.setup.settings;
        let mut bad_steps = 0;
        loop {
            let (step, began) = (self.progress.step, Instant::now());
            services.publish(step, &*self.trainee)?;
            let publishing = began.elapsed();
            let evaluated = self.progress.is_evaluated();
            if eval.every > 0 && (step.is_multiple_of(eval.every) || step == train.steps) && !evaluated {
                self.evaluate(services)?;
            }
            if step == train.steps {
                return Ok(());
            } else if self.directory.is_due(step) {
                self.checkpoint()?;
            }
            self.directory.check_bucket()?;
            let record = self.step(services, publishing)?;
            bad_steps = if record.grad_norm.is_finite() { 0 } else { bad_steps + 1 };
            if bad_steps == MAX_BAD_STEPS {
                bail!(
                    "the gradient was not finite in {MAX_BAD_STEPS} steps in a row; start a new run with a lower train.learning_rate"
                );
            }
        }
    }

    fn checkpoint(&mut self) -> anyhow::Result<()> {
        let began = Instant::now();
        self.directory.checkpoint(&self.progress, &*self.trainee)?;
        self.saving += began.elapsed();
        Ok(())
    }

    fn step(&mut self, services: &mut Services, publishing: Duration) -> anyhow::Result<StepRecord> {
        let Setup { settings, curriculum, .. } = self.setup;
        let (step, began, sampled) = (self.progress.step + 1, Instant::now(), services.sampled());
        // Only now, so that no sampling hides in the time of an evaluation.
        services.fleet.open_steps(|step| curriculum.weights(&self.progress.notes.curriculum, step));
        let round = services.wait_for(RoundId { step, purpose: Split::Train })?;
        let waiting = publishing + began.elapsed();
        let groups: Vec<_> = round.with_fate(Fate::Complete).map(|group| &group.episodes[..]).collect();
        let report = self.trainee.step(step, &groups)?;
        services.fleet.trained(&round, &report.divergences, |place, span| {
            span.set("troupe.uniform", report.uniform[place]);
            span.set("troupe.loss", report.loss);
            span.set("troupe.grad_norm", report.grad_norm);
        });
        self.exposure.observe(&round);

        let (whole, trained) = (publishing + began.elapsed(), Instant::now());
        let sampled = services.sampled().into_iter().zip(sampled).map(|(now, before)| now - before);
        let (earlier_seconds, busy) = (self.progress.wall_seconds, self.setup.subject.busy(&report.busy, sampled));
        let timing = Timing { earlier_seconds, saving: self.saving, publishing, waiting, whole, busy };
        let (syncs, sync_bytes) = services.fleet.take_syncs();
        let supply = Supply { actors: services.fleet.actors(), syncs, sync_bytes };
        let stage = curriculum.stage(&self.progress.notes.curriculum, step);
        let record = StepRecord::new(&round, &report, settings, stage, timing, supply);
        let means = round.groups.iter().filter_map(|group| {
            let totals =
                group.episodes.iter().filter_map(|episode| reward::total(episode, &settings.env.reward_weights));
            Some((group.task.scenario.as_str(), stats::mean(totals)?))
        });
        curriculum.observe(&mut self.progress.notes.curriculum, &means.collect::<Vec<_>>());
        self.progress.count_step(&record);
        self.directory.log_step(&record, &round, &report)?;
        services.metrics.step(&record);
        self.display.step(&record);
        self.diagnose(&round, &record)?;
        self.saving = trained.elapsed();
        Ok(record)
    }

    fn diagnose(&mut self, round: &Round, record: &StepRecord) -> anyhow::Result<()> {
        let (context, diagnoses) = (self.context(), &mut self.progress.notes.diagnoses);
        if diagnoses.observe(record.step, Symptoms::new(round, record, context.settings), &context) {
            diagnoses.write(self.directory.path())?;
        }
        Ok(())
    }

    fn evaluate(&mut self, services: &mut Services) -> anyhow::Result<()> {
        self.display.evaluating();
        let (settings, began) = (&self.setup.settings, Instant::now());
        let round = services.evaluate(Baseline::Unspecified)?;
        self.exposure.observe(&round);
        let counted =
            Scores::new("model", &round, settings).beside(&self.progress.notes.scores).counted(&self.exposure.sort());
        let record = EvalRecord::new(&round, "model", counted, settings, began.elapsed());
        self.directory.log_evaluation(&record, &round)?;
        services.metrics.evaluation(&record);
        self.display.evaluation(&record);
        if self.progress.notes.diagnoses.observe_evaluation(record.step, record.counts, round.failures().next()) {
            self.progress.notes.diagnoses.write(self.directory.path())?;
        }
        let policy = if record.step == 0 { "base" } else { "adapter" };
        self.progress.notes.scores.retain(|scores| scores.policy != policy);
        self.progress.notes.scores.push(Scores::new(policy, &round, settings));
        if self.progress.count_evaluation(record) {
            self.checkpoint()?;
        }
        Ok(())
    }

    /// The first and the last evaluation, beside the environment's baselines on the same tasks.
    fn compare(&mut self, services: &mut Services) -> anyhow::Result<Comparison> {
        let (setup, mut scores) = (self.setup, self.progress.notes.scores.clone());
        let mut play = |policy: &str, baseline, services: &mut Services| {
            let round = services.evaluate(baseline)?;
            self.exposure.observe(&round);
            anyhow::Ok(Scores::new(policy, &round, &setup.settings))
        };
        let is_warm = self.progress.warm_start.is_some();
        if let Some(base) = setup.subject.base().filter(|base| is_warm || base.start.values.is_some()) {
            // Version 0 was not the base model.
            let first = if is_warm { "warm_start" } else { "start" };
            scores.iter_mut().filter(|scores| scores.policy == "base").for_each(|scores| scores.policy = first.into());
            if let Some(values) = base.start.values.as_ref().filter(|_| is_warm) {
                let values = Vec::from_iter(values.iter().copied().map(bf16::from_f32));
                services.fleet.publish(self.progress.step, Weights::new(values));
                scores.insert(0, play("start", Baseline::Unspecified, services)?);
            }
            services.fleet.publish(self.progress.step, Weights::new(vec![bf16::ZERO; base.start.layout.parameters]));
            scores.insert(0, play("base", Baseline::Unspecified, services)?);
        }
        for baseline in setup.env.description.baselines() {
            scores.push(play(baseline.label(), baseline, services)?);
        }
        let sorted = self.exposure.sort();
        let mut comparison = Comparison::new(&scores, &sorted);
        if scores[Comparison::subject_of(&scores)].had_forms {
            services.publish(self.progress.step, &*self.trainee)?;
            if let Some(round) = services.evaluate_unconstrained()? {
                comparison.add_unconstrained(&scores, Scores::new("", &round, &setup.settings), &sorted);
            }
        }
        if let Some(lift) = comparison.lift_over(Baseline::Random.label()) {
            let context = self.context();
            self.progress.notes.diagnoses.judge(self.progress.step, lift, &context);
            self.progress.notes.diagnoses.write(self.directory.path())?;
            // So that running the finished job again does not announce the verdict as new.
            self.directory.checkpoint(&self.progress, &*self.trainee)?;
        }
        comparison.write(self.directory.path()).map(|()| comparison)
    }
}
