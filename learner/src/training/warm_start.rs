//! The supervised steps that make version 0.

use std::{
    borrow::Cow,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use tracing::info;
use troupe_chat::Chat;
use troupe_compute::machine;
use troupe_episode::{Fingerprint, GroupId, RoundId, Split, seed, stats};
use troupe_fleet::Tasks;
use troupe_proto::Scenario;
use troupe_run::{WarmStart, WarmStep, files, layout::PLAYED};
use troupe_service::terminal::{self, Reading};
use troupe_trainee::Imitated;
use troupe_warm::{Conversation, Course, Journal, Player, Source, Stage};

use super::{MAX_BAD_STEPS, Training};
use crate::{services::Services, setup::Setup};

const PART: &str = "the warm start";
/// How often its file is written, for a live report.
const SHOW_EVERY: Duration = Duration::from_secs(2);
/// The loss that is shown is a mean over this many steps.
const WINDOW: usize = 8;

impl Training<'_> {
    /// Takes the warm start to its end, if the run has one that is not there yet.
    pub(super) fn warm_up(&mut self, services: &mut Services) -> anyhow::Result<()> {
        let Setup { settings, source, subject, host, .. } = self.setup;
        let is_done = self.progress.warm_start.as_ref().is_some_and(WarmStart::is_done);
        let Some((source, base)) = source.as_ref().zip(subject.base()).filter(|_| !is_done) else { return Ok(()) };
        let conversations = match source {
            Source::Rows(conversations) => Cow::from(conversations),
            Source::Played(player) => self.played(player, &base.chat, services)?.into(),
        };
        self.show("reading conversations".into(), 0.0, Vec::new());
        let course = Course::new(&conversations, &base.chat, settings, || services.proceed(&PART))?;
        let tasks = self.progress.notes.warm_tasks.get_or_insert_default();
        course.conversations.iter().map(|it| it.look()).for_each(|(scenario, look)| tasks.add(scenario, look));
        self.exposure.include(tasks);

        let warm = self.progress.warm_start.get_or_insert_default();
        (warm.conversations, warm.trained_tokens) = (course.conversations.len(), course.trained_tokens);
        // Conversations that had to be played again may be fewer.
        warm.planned = course.steps().max(warm.steps.len() as u64 + 1);
        info!(
            "warm start: {} of {} steps to go, on {} conversations with {} tokens to learn",
            warm.planned - warm.steps.len() as u64,
            warm.planned,
            warm.conversations,
            warm.trained_tokens
        );
        self.checkpoint()?;
        files::remove(&self.directory.path().join(PLAYED))?;
        // No actor has anything to play yet.
        tch::set_num_threads(machine::split_threads(settings, 0).0 as i32);
        let outcome = self.imitate(&course);
        tch::set_num_threads(machine::split_threads(settings, host.local_actors).0 as i32);
        self.display.warming(None);
        self.progress.warm_start.iter().try_for_each(|warm| warm.write(self.directory.path()))?;
        outcome.and_then(|()| self.checkpoint())
    }

    /// Those that this run has played already, or else new ones.
    fn played(&self, player: &Player, chat: &Chat, services: &mut Services) -> anyhow::Result<Vec<Conversation>> {
        let (Setup { settings, env, curriculum, .. }, folder) = (self.setup, self.directory.path());
        // Without a checkpoint, the file may be another command's.
        if let Some(Some(stored)) =
            self.progress.warm_start.as_ref().map(|_| troupe_warm::stored(folder)).transpose()?
        {
            return Ok(stored);
        }
        let (seed, scenarios) = (seed::derive("warm start", &[settings.seed]), curriculum.scenarios());
        let weights = Vec::from_iter(scenarios.iter().map(Scenario::share));
        let tasks = Tasks { seed, groups_per_step: 1, scenarios };
        let draw = |place: u64| {
            tasks.train(
                GroupId { round: RoundId { step: place + 1, purpose: Split::Train }, slot: 0, draw: 0 },
                &weights,
            )
        };
        let watch = |done, all| self.show(format!("playing {done}/{all}"), done as f64 / all as f64, Vec::new());
        // Episodes outlast a change of the bar that they must pass.
        let mut unfiltered = settings.clone();
        unfiltered.warm_start.min_reward = None;
        let key = Fingerprint::default().add(&serde_json::to_string(&self.setup.identity_under(&unfiltered))?).finish();
        let journal = Journal::open(folder, key.to_string())?;
        self.show("playing".into(), 0.0, Vec::new());
        let conversations = services.beside(&PART, async {
            let stage = Stage { env: &*env.reach().await?, scorers: &env.scorers, chat, settings };
            stage.play(player, &journal, draw, watch).await
        })?;
        troupe_warm::store(folder, &conversations).map(|()| conversations)
    }

    fn imitate(&mut self, course: &Course) -> anyhow::Result<()> {
        let mut shown = None::<Instant>;
        loop {
            let warm = self.progress.warm_start.as_mut().context("the warm start has not begun")?;
            if shown.is_none_or(|shown| shown.elapsed() >= SHOW_EVERY) {
                warm.write(self.directory.path())?;
                shown = Some(Instant::now());
            }
            let began = Instant::now();
            let (sequences, rate) = course.step((warm.steps.len() as u64).min(course.steps() - 1))?;
            let Imitated { loss, grad_norm, packed_tokens } = self.trainee.imitate(&sequences, rate)?;
            let [loss, grad_norm] = [loss, grad_norm].map(|figure| Some(figure as f32).filter(|it| it.is_finite()));
            warm.steps.push(WarmStep { loss, grad_norm, packed_tokens });
            warm.seconds += began.elapsed().as_secs_f64();

            let (done, planned, recent) = (warm.steps.len() as u64, warm.planned, || warm.steps.iter().rev());
            let loss =
                stats::mean(recent().take(WINDOW).filter_map(|step| step.loss.map(f64::from))).unwrap_or(f64::NAN);
            let bad_steps = recent().take_while(|step| step.grad_norm.is_none()).count() as u64;
            if bad_steps >= planned.min(MAX_BAD_STEPS.into()) {
                // It changed nothing, and must not be what ends the warm start.
                warm.steps.pop();
                bail!(
                    "the gradient was not finite in {bad_steps} steps in a row; start a new run with a lower warm_start.learning_rate"
                );
            } else if done == planned {
                // At once, since any checkpoint from here on says that it is over.
                // If that fails, a resume repeats this step.
                self.trainee.begin().inspect_err(|_| _ = warm.steps.pop())?;
                info!("the warm start has ended, with a loss of {loss:.4}");
                return Ok(());
            }
            let left = terminal::time_left(warm.seconds * (planned - done) as f64 / done as f64);
            self.show(
                format!("step {done}/{planned}"),
                done as f64 / planned as f64,
                vec![format!("loss {loss:.4}"), left],
            );
            if self.directory.is_due(done) {
                self.checkpoint()?;
            }
            self.directory.check_bucket()?;
        }
    }

    fn show(&self, doing: String, share: f64, notes: Vec<String>) {
        self.display.warming(Some(Reading { label: format!("warm start, {doing}"), share, notes }));
    }
}
