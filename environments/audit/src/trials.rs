//! Plays every policy on the same tasks.

use std::cell::Cell;

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};
use troupe_environment::{Offer, Rng, client::Server};
use troupe_episode::seed;
use troupe_proto::{Baseline, Description, Scenario, Split, Task};
use troupe_scorer::Scorers;
use troupe_settings::Settings;

use crate::{
    policy::{self, Played, Policy},
    scoring,
};

/// The fewest tasks on which one policy can be told from another.
pub const FEWEST_TASKS: usize = 8;
/// How often an action is made before the heuristic takes over.
pub const PADDING: usize = 3;
/// How many places of a changing list of actions are tried.
const PLACES: usize = 8;

/// An episode that the environment could not play.
pub struct Failure {
    pub policy: Policy,
    pub status: Status,
    /// A second attempt went well.
    pub recovered: bool,
}

/// Everything that was played on one task.
pub struct Trial {
    pub task: Task,
    /// How many earlier trials had the same task.
    pub repeat: u64,
    pub episodes: Vec<Played>,
    /// The index of some of `episodes`, each with its replies played again, on another server if there is one.
    pub replays: Vec<(usize, Played)>,
    pub failures: Vec<Failure>,
    /// Every policy had its turn.
    pub is_complete: bool,
}

impl Trial {
    pub fn find(&self, wanted: impl Fn(&Policy) -> bool) -> Option<&Played> {
        self.episodes.iter().find(|played| wanted(&played.policy))
    }

    pub fn total(&self, policy: &Policy) -> Option<f64> {
        self.find(|own| own == policy)?.total
    }

    /// The task, in words.
    pub fn name(&self) -> String {
        format!("seed {} of `{}`", self.task.seed, self.task.scenario)
    }
}

/// Every episode of every trial.
pub fn episodes(trials: &[Trial]) -> impl Iterator<Item = &Played> + Clone {
    trials.iter().flat_map(|trial| &trial.episodes)
}

/// The trials that have an episode, by scenario.
pub fn by_scenario(trials: &[Trial]) -> Vec<(&str, Vec<&Trial>)> {
    let mut scenarios = std::collections::BTreeMap::<_, Vec<_>>::new();
    for trial in trials.iter().filter(|trial| !trial.episodes.is_empty()) {
        scenarios.entry(trial.task.scenario.as_str()).or_default().push(trial);
    }
    scenarios.into_iter().collect()
}

/// Up to `wanted` distinct seeds below `count`. They are spread, as data may be sorted, but not evenly, as tasks
/// may come round in a cycle.
pub fn spread(count: u64, wanted: u64) -> Vec<u64> {
    let (wanted, mut rng) = (wanted.min(count), Rng::new(seed::derive("check", &[count])));
    let edge = |index: u64| (u128::from(index) * u128::from(count) / u128::from(wanted)) as u64;
    (0..wanted).map(|index| edge(index) + rng.below((edge(index + 1) - edge(index)) as usize) as u64).collect()
}

/// About `count` training tasks. The scenarios take turns, so that each is seen if time runs out.
pub fn draw(scenarios: &[Scenario], count: u64) -> Vec<Task> {
    let each = count.div_ceil(scenarios.len().max(1) as u64).max(FEWEST_TASKS as u64);
    let mut tasks = Vec::new();
    for Scenario { name, train_tasks, .. } in scenarios {
        let task = |seed| Task { scenario: name.clone(), split: Split::Train.into(), seed };
        tasks.extend(spread(*train_tasks, each).into_iter().map(task).enumerate());
    }
    tasks.sort_by_key(|(round, _)| *round);
    // Where there are only a few, they are all played again, since random play needs that many tries to be judged.
    let wanted = tasks.len().max(FEWEST_TASKS);
    tasks.into_iter().map(|(_, task)| task).cycle().take(wanted).collect()
}

pub struct Plan<'a> {
    /// Not empty.
    pub servers: &'a [Server],
    pub description: &'a Description,
    pub scorers: &'a Scorers,
    pub settings: &'a Settings,
    /// The replies that the user gave.
    pub samples: &'a [String],
    pub deadline: Instant,
    /// No more than any server holds.
    pub at_once: usize,
}

impl Plan<'_> {
    /// A trial for each task. Play stops at the deadline or the first time-out, and leaves the rest incomplete.
    pub async fn play(&self, tasks: &[Task]) -> Vec<Trial> {
        let stopped = &Cell::new(false);
        let trials = tasks.iter().enumerate().map(|(index, task)| async move {
            let (episodes, replays, failures) = Default::default();
            let repeat = tasks[..index].iter().filter(|earlier| *earlier == task).count() as u64;
            let mut trial = Trial { task: task.clone(), repeat, episodes, replays, failures, is_complete: false };
            if Instant::now() < self.deadline {
                let filling = async {
                    self.fill(&mut trial, index, stopped).await;
                    self.score_together(&mut trial).await;
                };
                let in_time = timeout_at(self.deadline, filling).await.is_ok();
                trial.is_complete = in_time && !stopped.get();
            }
            trial
        });
        stream::iter(trials).buffered(self.at_once).collect().await
    }

    async fn fill(&self, trial: &mut Trial, server: usize, stopped: &Cell<bool>) {
        let has = |baseline| self.description.baselines().any(|own| own == baseline);
        let random = if has(Baseline::Random) { Policy::Own(Baseline::Random) } else { Policy::Guess };
        let heuristic = has(Baseline::Heuristic).then_some(Policy::HEURISTIC);
        let try_out = async |trial: &mut Trial, policy: Policy| {
            let played = self.attempt(trial, server, policy, stopped).await;
            trial.episodes.extend(played);
        };
        for policy in [random].into_iter().chain(heuristic).chain([Policy::Empty, Policy::Malformed, Policy::CutOff]) {
            try_out(trial, policy).await;
        }

        // Each sample opens an episode, as an episode may end before the later ones come up.
        for first in 0..self.samples.len() {
            let mut samples = self.samples.to_vec();
            samples.rotate_left(first);
            try_out(trial, Policy::Samples(samples)).await;
        }

        let mut repeatable = Vec::new();
        for (index, Played { policy, replies, .. }) in trial.episodes.iter().enumerate() {
            if matches!(policy, Policy::Samples(_)) || (repeatable.is_empty() && *policy != Policy::CutOff) {
                repeatable.extend(replies.clone().map(|replies| (index, replies)));
            }
        }
        for (index, replies) in repeatable {
            let again = self.attempt(trial, server + 1, Policy::Replay(replies), stopped).await;
            trial.replays.extend(again.map(|again| (index, again)));
        }

        let Some(Played { opening, replies, .. }) = trial.episodes.first() else { return };
        let offer = Offer { tools: &opening.tools, choices: &self.description.choices, observation: opening };
        let actions = offer.actions();
        let places = if offer.is_changeable() { actions.len().min(PLACES) } else { 0 };
        if let Some(first) = replies.iter().flatten().next().cloned().filter(|_| actions.is_empty()) {
            try_out(trial, Policy::RepeatFirst(first)).await;
        }
        for index in 0..places {
            try_out(trial, Policy::Nth(index)).await;
        }
        for action in actions {
            try_out(trial, Policy::Repeat(action.clone())).await;
            let Some(solving) = trial.total(&Policy::HEURISTIC) else { continue };
            let padded = Policy::Pad(action.clone(), PADDING);
            try_out(trial, padded.clone()).await;
            // An action may just be a better opening than the heuristic's. Padding pays for being made again.
            if trial.total(&padded) > Some(solving) {
                try_out(trial, Policy::Pad(action, 1)).await;
            }
        }
    }

    /// A reward that compares episodes varies only in a group.
    async fn score_together(&self, trial: &mut Trial) {
        let group = trial.episodes.iter_mut().chain(trial.replays.iter_mut().map(|(_, again)| again)).collect();
        if let Err(status) = scoring::serve(self.scorers, &trial.task, group, self.settings).await {
            let policy = trial.episodes.first().map_or(Policy::Empty, |played| played.policy.clone());
            let status = Status::internal(format!("scoring it with the task's other episodes: {}", status.message()));
            trial.failures.push(Failure { policy, status, recovered: false });
        }
    }

    /// Plays one episode, with a second attempt if the first fails.
    async fn attempt(&self, trial: &mut Trial, server: usize, policy: Policy, stopped: &Cell<bool>) -> Option<Played> {
        let place = server % self.servers.len();
        let server = (place, self.servers.get(place).filter(|_| !stopped.get())?);
        // It is scored alone first, as in an evaluation, so that a scorer's failure is laid to its policy.
        let play = async || {
            let (task, choices) = (&trial.task, &self.description.choices);
            let mut played = policy::play(server, (task, trial.repeat), &policy, choices, self.settings).await?;
            scoring::serve(self.scorers, task, vec![&mut played], self.settings).await.map(|()| played)
        };
        let is_late = |status: &Status| status.code() == Code::DeadlineExceeded;
        let (status, played) = match play().await {
            Ok(played) => return Some(played),
            Err(status) if is_late(&status) => (status, None),
            Err(first) => play().await.map_or_else(|status| (status, None), |played| (first, Some(played))),
        };
        stopped.set(stopped.get() || is_late(&status));
        trial.failures.push(Failure { policy, status, recovered: played.is_some() });
        played
    }
}
