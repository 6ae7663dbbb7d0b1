//! How a run has been going of late, and so how long it has left.

use std::collections::VecDeque;

use troupe_episode::stats::mean;
use troupe_run::{Progress, StepRecord};
use troupe_service::terminal;
use troupe_settings::Settings;

/// Figures are means over this many steps, and the reward is compared with as many before them.
const WINDOW: usize = 8;

struct Step {
    reward: Option<f64>,
    sampled_tokens: f64,
    seconds: f64,
}

pub(super) struct Pace {
    pub step: u64,
    pub steps: u64,
    eval_every: u64,
    /// The step of the latest evaluation, and how long that took.
    evaluated: Option<(u64, f64)>,
    /// A step's mean time before this process took the run up.
    earlier_seconds: Option<f64>,
    /// Newest first.
    recent: VecDeque<Step>,
}

impl Pace {
    pub fn new<N>(settings: &Settings, progress: &Progress<N>) -> Self {
        Self {
            step: progress.step,
            steps: settings.train.steps,
            eval_every: settings.eval.every,
            evaluated: progress.evaluations.last().map(|record| (record.step, record.seconds)),
            earlier_seconds: (progress.step > 0).then(|| progress.wall_seconds / progress.step as f64),
            recent: VecDeque::new(),
        }
    }

    pub fn count_step(&mut self, StepRecord { step, outcomes, wait_seconds, train_seconds, .. }: &StepRecord) {
        let sampled_tokens = outcomes.completion_tokens_mean.unwrap_or(0.0) * outcomes.episodes as f64;
        self.push(*step, Step { reward: outcomes.reward_mean, sampled_tokens, seconds: wait_seconds + train_seconds });
    }

    pub fn count_evaluation(&mut self, seconds: f64) {
        self.evaluated = Some((self.step, seconds));
    }

    /// The recent reward, and its change since the steps before.
    pub fn trend(&self) -> Option<String> {
        let length = WINDOW.min(self.recent.len().div_ceil(2));
        let over = |skipped| mean(self.recent.iter().skip(skipped).take(length).filter_map(|step| step.reward));
        let now = over(0)?;
        let change = over(length).map(|before| format!(" ({:+.2})", now - before));
        Some(format!("reward {now:.2}{}", change.unwrap_or_default()))
    }

    /// Tokens that the model wrote, for each second of the steps' whole time.
    fn tokens_a_second(&self) -> Option<f64> {
        Some(self.recently(|step| step.sampled_tokens)? / self.recently(|step| step.seconds)?)
    }

    /// With the evaluations to come, `spent` seconds after the latest step or evaluation.
    pub fn seconds_left(&self, spent: f64) -> Option<f64> {
        let step_seconds = self.recently(|step| step.seconds).or(self.earlier_seconds)?;
        let (evaluated, eval_seconds) = self.evaluated.unwrap_or_default();
        // One at each multiple of `eval_every`, and one at the end.
        let evaluations = match self.eval_every {
            every if every == 0 || evaluated == self.steps => 0,
            every => self.steps.div_ceil(every).saturating_sub(evaluated / every),
        };
        let is_evaluating = evaluations > 0
            && evaluated != self.step
            && (self.step.is_multiple_of(self.eval_every) || self.step == self.steps);
        // Work that is late does not shorten what comes after it.
        let spent = spent.min(if is_evaluating { eval_seconds } else { step_seconds });
        let steps = self.steps.saturating_sub(self.step);
        Some((steps as f64 * step_seconds + evaluations as f64 * eval_seconds - spent).max(0.0))
    }

    /// The speed, the actors and the time left, as far as they are known.
    pub fn notes(&self, actors: usize, spent: f64) -> impl Iterator<Item = String> {
        let speed = self.tokens_a_second().filter(|speed| *speed > 0.0).map(|speed| format!("{speed:.0} tokens/s"));
        let actors = format!("{actors} actor{}", if actors == 1 { "" } else { "s" });
        [speed, Some(actors), self.seconds_left(spent).map(terminal::time_left)].into_iter().flatten()
    }

    fn push(&mut self, number: u64, step: Step) {
        self.step = number;
        self.recent.push_front(step);
        self.recent.truncate(2 * WINDOW);
    }

    fn recently(&self, figure: impl Fn(&Step) -> f64) -> Option<f64> {
        mean(self.recent.iter().take(WINDOW).map(figure))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_counts_steps_and_evaluations() {
        let mut settings = Settings::default();
        (settings.train.steps, settings.eval.every) = (10, 4);
        let mut pace = Pace::new(&settings, &Progress::<()>::default());
        pace.count_evaluation(100.0);
        assert_eq!((pace.seconds_left(0.0), pace.trend()), (None, None));

        for (number, reward) in (1..).zip([0.1, 0.3, 0.5, 0.9]) {
            pace.push(number, Step { reward: Some(reward), sampled_tokens: 500.0, seconds: 2.0 });
        }
        assert_eq!(pace.trend().unwrap(), "reward 0.70 (+0.50)");
        // Six steps, and the evaluations of steps 4, 8 and 10, the first of which has begun.
        assert_eq!(pace.seconds_left(30.0), Some(12.0 + 300.0 - 30.0));
        pace.count_evaluation(50.0);
        assert_eq!(pace.notes(1, 999.0).collect::<Vec<_>>(), ["250 tokens/s", "1 actor", "1m50s left"]);
    }
}
