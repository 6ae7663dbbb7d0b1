//! What a person watching a run sees: a bar on a terminal, a line a step elsewhere, and a summary.

mod pace;

use std::{path::Path, sync::Arc, time::Instant};

use parking_lot::Mutex;
use tracing::{info, warn};
use troupe_episode::{RoundId, Split};
use troupe_fleet::Fleet;
use troupe_insight::{
    comparison::{Comparison, Estimate},
    diagnosis::Diagnosis,
};
use troupe_run::{Counts, EvalRecord, Progress, StepRecord, WarmStart, layout::BEST};
use troupe_service::terminal::{self, Meter, Reading};
use troupe_settings::Settings;

use self::pace::Pace;

pub(crate) struct Display {
    fleet: Arc<Fleet>,
    watched: Arc<Mutex<Watched>>,
    meter: Option<Meter>,
    /// If not, a teacher has all the say.
    learns_from_rewards: bool,
}

/// What the meter's thread reads.
struct Watched {
    pace: Pace,
    /// When the latest step or evaluation ended.
    since: Instant,
    is_evaluating: bool,
    /// That of a warm start, while it lasts.
    warming: Option<Reading>,
}

impl Watched {
    fn read(&self, fleet: &Fleet) -> Reading {
        if let Some(reading) = &self.warming {
            return reading.clone();
        }
        let (pace, spent) = (&self.pace, self.since.elapsed().as_secs_f64());
        let mut notes: Vec<_> = pace.trend().into_iter().chain(pace.notes(fleet.actors(), spent)).collect();
        // Quick steps would only make this flicker.
        if spent >= 5.0 && !self.is_evaluating {
            notes.push(match fleet.tally(RoundId { step: pace.step + 1, purpose: Split::Train }) {
                (_, 0) => format!("training, {spent:.0}s into the step"),
                (played, open) => format!("{played}/{} groups played in {spent:.0}s", played + open),
            });
        }
        let label = format!("step {}/{}", pace.step, pace.steps);
        Reading { label, share: pace.step as f64 / pace.steps.max(1) as f64, notes }
    }
}

impl Display {
    pub fn new<N>(settings: &Settings, progress: &Progress<N>, fleet: &Arc<Fleet>) -> Self {
        let watched =
            Watched { pace: Pace::new(settings, progress), since: Instant::now(), is_evaluating: false, warming: None };
        let watched = Arc::new(Mutex::new(watched));
        let meter = Meter::new({
            let (watched, fleet) = (Arc::clone(&watched), Arc::clone(fleet));
            move || watched.lock().read(&fleet)
        });
        Self {
            fleet: Arc::clone(fleet),
            watched,
            meter: Some(meter),
            learns_from_rewards: settings.teacher.weight() < 1.0,
        }
    }

    /// Shows how far a warm start has come, until it is told of nothing.
    pub fn warming(&self, reading: Option<Reading>) {
        let mut watched = self.watched.lock();
        (watched.warming, watched.since) = (reading, Instant::now());
    }

    pub fn evaluating(&self) {
        self.watched.lock().is_evaluating = true;
    }

    pub fn evaluation(&self, record: &EvalRecord) {
        self.advance(|pace| pace.count_evaluation(record.seconds));
        let line = format!("{} at step {}: {}", title(record).to_lowercase(), record.step, score(record));
        if terminal::is_json() {
            info!(step = record.step, held_out_reward = record.outcomes.reward_mean, "{line}");
        } else {
            info!("{line}");
        }
    }

    pub fn step(&mut self, record: &StepRecord) {
        self.advance(|pace| pace.count_step(record));
        if !self.meter.as_ref().is_some_and(Meter::is_bar) {
            self.log_step(record);
        }
        if !record.grad_norm.is_finite() {
            warn!("step {} changed nothing, because its gradient is not finite", record.step);
        }
    }

    pub fn clear(&mut self) {
        self.meter = None;
    }

    fn advance(&self, count: impl FnOnce(&mut Pace)) {
        let mut watched = self.watched.lock();
        count(&mut watched.pace);
        (watched.since, watched.is_evaluating) = (Instant::now(), false);
        self.meter.iter().for_each(Meter::refresh);
    }

    fn log_step(&self, record: &StepRecord) {
        let StepRecord { step, outcomes, loss, grad_norm, sampler_kl, .. } = record;
        let (watched, actors) = (self.watched.lock(), self.fleet.actors());
        let (pace, seconds) = (&watched.pace, record.wait_seconds + record.train_seconds);
        let line = format!(
            "step {step}/{}: reward {}, loss {loss:.4}, gradient {grad_norm:.3}, sampler KL {sampler_kl:.4}, {seconds:.2} s, {}",
            pace.steps,
            number(outcomes.reward_mean),
            pace.notes(actors, 0.0).collect::<Vec<_>>().join(", ")
        );
        if terminal::is_json() {
            info!(
                step,
                steps = pace.steps,
                reward_mean = outcomes.reward_mean,
                loss,
                grad_norm,
                tokens_per_second = record.tokens_per_second,
                actors,
                seconds_left = pace.seconds_left(0.0),
                "{line}"
            );
        } else {
            info!("{line}");
        }
    }

    /// Prints the result on standard output, or logs it if the log is JSON. `is_news` unless the run had finished before.
    pub fn summarize<N>(
        &self,
        progress: &Progress<N>,
        is_news: bool,
        remarks: Vec<String>,
        diagnoses: &[Diagnosis],
        comparison: Option<&Comparison>,
        directory: &Path,
    ) {
        let Progress { step, wall_seconds, groups, uniform_groups, failed_groups, evaluations, .. } = progress;
        let opening =
            if is_news { "Trained" } else { "This run had already finished, so this command trained nothing. It took" };
        let warm = progress.warm_start.as_ref().map(|WarmStart { planned, seconds, conversations, .. }| {
            format!("a warm start of {planned} steps in {seconds:.0} s, on {conversations} conversations")
        });
        let played = (*step > 0).then(|| {
            format!("{step} steps in {wall_seconds:.0} s, on {groups} groups, of which {uniform_groups} were uniform")
        });
        let mut lines =
            vec![format!("{opening} {}.", Vec::from_iter(warm.into_iter().chain(played)).join(", and then "))];
        if *step > 0 && uniform_groups == groups && self.learns_from_rewards {
            lines.push("No group had rewards that differed, so the rewards taught the model nothing.".into());
        }
        if *failed_groups > 0 {
            lines
                .push(format!("{failed_groups} more could not be played, and were not scored; ledger.jsonl says why."));
        }
        if let Some(comparison) = comparison {
            // From the table, so that both are of the same tasks.
            let before = comparison.reward_of("start").or(comparison.reward_of("base"));
            let after = comparison.reward_of("adapter").or(comparison.reward_of("warm_start"));
            for (when, reward) in [("before:", before), ("after: ", after)] {
                let title = comparison.counts.title();
                lines.extend(reward.map(|reward| format!("{title} {when} {reward} on {} tasks", reward.tasks)));
            }
        }
        lines.extend(remarks);
        lines.push(format!("Adapter: {}", directory.join("adapter").display()));
        if let Some(best) = progress.best.filter(|best| best.step != *step) {
            let folder = directory.join(BEST);
            let place = if best.is_in(&folder) { format!(", in {}", folder.display()) } else { String::new() };
            let title = evaluations.last().map_or("reward", title).to_lowercase();
            lines.push(format!("Best {title}: {:.3} at step {}{place}", best.reward_mean, best.step));
        }
        if !diagnoses.is_empty() {
            lines.push("\nDiagnoses:".into());
            lines.extend(diagnoses.iter().map(|diagnosis| format!("  - {diagnosis}")));
        }
        lines.extend(comparison.map(|comparison| format!("\n{comparison}")));
        if terminal::is_json() {
            let held_out_reward = evaluations.last().and_then(|record| record.outcomes.reward_mean);
            let directory = directory.display();
            info!(target: terminal::OUTCOME, step, wall_seconds, held_out_reward, %directory, "{}", lines.join("\n"));
        } else {
            terminal::print(lines.join("\n"));
        }
    }
}

/// Shows how many of an evaluation's tasks have been played, until it is dropped.
pub(crate) fn watch_evaluation(fleet: &Arc<Fleet>, round: RoundId) -> Meter {
    let (began, (played, open), fleet) = (Instant::now(), fleet.tally(round), Arc::clone(fleet));
    let tasks = played + open;
    Meter::new(move || {
        let open = fleet.tally(round).1;
        let played = tasks.saturating_sub(open);
        let left =
            (played > 0).then(|| terminal::time_left(began.elapsed().as_secs_f64() * open as f64 / played as f64));
        let label = format!("evaluating {played}/{tasks}");
        Reading { label, share: played as f64 / tasks.max(1) as f64, notes: left.into_iter().collect() }
    })
}

fn number(value: Option<f64>) -> String {
    value.map_or("missing".into(), |value| format!("{value:.3}"))
}

fn title(record: &EvalRecord) -> &'static str {
    record.counts.as_ref().map_or("Reward", Counts::title)
}

fn score(EvalRecord { outcomes, counts, .. }: &EvalRecord) -> String {
    let tasks = counts.map_or(outcomes.episodes, |counts| counts.tasks);
    let estimate =
        outcomes.reward_mean.map(|mean| Estimate::from_moments(mean, outcomes.reward_std, tasks).to_string());
    let remarks: String = counts.iter().flat_map(Counts::remarks).map(|remark| format!("; {remark}")).collect();
    format!("{} on {tasks} tasks{remarks}", estimate.as_deref().unwrap_or("missing"))
}
