//! How often each scenario is trained on, as the run goes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use troupe_input::{InputError, nearest};
use troupe_proto::{Description, Scenario};
use troupe_settings::{CurriculumKind, RunFile};

use crate::grpo::reward::mean;

/// The weight of a scenario's newest group in its score.
const SCORE_RATE: f64 = 0.25;

/// What the curriculum has learned. It is saved with the run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CurriculumState {
    stage: usize,
    /// The mean reward of the stage's latest steps.
    recent: Vec<f64>,
    /// For each scenario, its groups so far and a moving mean of their reward.
    scores: BTreeMap<String, (u64, f64)>,
}

#[derive(Clone, Debug)]
pub(crate) struct Curriculum {
    settings: troupe_settings::Curriculum,
    steps: u64,
    scenarios: Vec<Scenario>,
    /// For each stage, whether it has each scenario.
    stages: Vec<Vec<bool>>,
}

impl Curriculum {
    pub fn new(run: &RunFile, description: &Description) -> Result<Self, InputError> {
        use CurriculumKind::{Mastery, Reward, Single, Steps};
        let (mut settings, mut scenarios) = (run.settings.curriculum.clone(), description.scenarios.clone());
        let select = |key: &str, patterns: &[String], scenarios: &[Scenario]| {
            let trained =
                |scenario: &Scenario, pattern: &String| scenario.train_tasks > 0 && matches(pattern, &scenario.name);
            if let Some(stray) =
                patterns.iter().find(|pattern| !scenarios.iter().any(|scenario| trained(scenario, pattern)))
            {
                let near = nearest(stray, scenarios.iter().map(|scenario| scenario.name.as_str())).unwrap_or_default();
                return Err(run.error(
                    key,
                    format!("no scenario with training tasks is `{stray}`; the nearest name is `{near}`"),
                ));
            } else if patterns.is_empty() {
                return Err(run.error(key, "it must name a scenario"));
            }
            Ok(scenarios
                .iter()
                .map(|scenario| patterns.iter().any(|pattern| trained(scenario, pattern)))
                .collect::<Vec<_>>())
        };
        let staged = matches!(settings.kind, Steps | Reward);
        for (key, is_set, is_read, kinds) in [
            ("scenario", settings.scenario.is_some(), settings.kind == Single, "\"single\""),
            ("stages", !settings.stages.is_empty(), staged, "\"steps\" or \"reward\""),
            ("shares", !settings.shares.is_empty(), settings.kind == Steps, "\"steps\""),
        ] {
            if is_set && !is_read {
                return Err(
                    run.error(&format!("curriculum.{key}"), format!("has no effect unless curriculum.kind is {kinds}"))
                );
            }
        }
        if settings.kind == Single {
            let mut chosen = select("curriculum.scenario", settings.scenario.as_slice(), &scenarios)?.into_iter();
            scenarios.retain(|_| chosen.next() == Some(true));
        }
        let trainable = || scenarios.iter().filter(|scenario| scenario.train_tasks > 0);
        let stages = match &settings.stages[..] {
            _ if !staged => vec![vec![true; scenarios.len()]],
            [] => trainable().map(|own| scenarios.iter().map(|scenario| scenario == own).collect()).collect(),
            stages => stages
                .iter()
                .map(|stage| select("curriculum.stages", stage, &scenarios))
                .collect::<Result<Vec<_>, _>>()?,
        };
        if ![0, stages.len()].contains(&settings.shares.len()) {
            return Err(run.error("curriculum.shares", format!("needs one for each of the {} stages", stages.len())));
        }
        let count = trainable().count();
        if settings.kind == Mastery && settings.min_share * count as f64 > 1.0 {
            return Err(run.error("curriculum.min_share", format!("{count} scenarios cannot each have that much")));
        }
        settings.max_share = settings.max_share.max((count as f64).recip());
        let held_out = scenarios.iter().filter(|scenario| scenario.eval_tasks > 0).count() as u64;
        if run.settings.eval.every > 0 && run.settings.eval.tasks < held_out {
            warn!("eval.tasks is {}, so some of the {held_out} scenarios are never evaluated", run.settings.eval.tasks);
        }
        Ok(Self { settings, steps: run.settings.train.steps, scenarios, stages })
    }

    /// The scenarios that the run trains and evaluates on.
    pub fn scenarios(&self) -> Vec<Scenario> {
        self.scenarios.clone()
    }

    /// The stage of `step`, from 0.
    pub fn stage(&self, state: &CurriculumState, step: u64) -> usize {
        if self.settings.kind != CurriculumKind::Steps {
            return state.stage.min(self.stages.len() - 1);
        }
        let share = |stage: usize| self.settings.shares.get(stage).copied().unwrap_or(1.0);
        let before = |stage: usize| (0..stage).map(share).sum::<f64>();
        let position = (step as f64 - 0.5) / self.steps as f64 * before(self.stages.len());
        (1..self.stages.len()).filter(|&stage| before(stage) <= position).count()
    }

    /// The relative weight of each scenario in `step`.
    pub fn weights(&self, state: &CurriculumState, step: u64) -> Vec<f64> {
        if self.settings.kind == CurriculumKind::Mastery {
            return self.mastery(state);
        }
        let included = &self.stages[self.stage(state, step)];
        self.scenarios
            .iter()
            .zip(included)
            .map(|(scenario, &included)| if included { scenario.share() } else { 0.0 })
            .collect()
    }

    /// Takes in a step: each group's scenario and mean reward.
    pub fn observe(&self, state: &mut CurriculumState, groups: &[(&str, f64)]) {
        for &(scenario, reward) in groups {
            let (count, score) = state.scores.entry(scenario.into()).or_default();
            *count += 1;
            *score += (reward - *score) * SCORE_RATE.max((*count as f64).recip());
        }
        if self.settings.kind != CurriculumKind::Reward || state.stage + 1 >= self.stages.len() {
            return;
        }
        // Under staleness, groups of the stage before may still arrive.
        let in_stage = |name: &str| {
            self.scenarios.iter().zip(&self.stages[state.stage]).any(|(own, &has)| has && own.name == name)
        };
        let step_mean = mean(groups.iter().filter(|(name, _)| in_stage(name)).map(|&(_, reward)| reward));
        state.recent.extend(step_mean);
        state.recent.drain(..state.recent.len().saturating_sub(self.settings.window));
        if state.recent.len() == self.settings.window
            && mean(state.recent.iter().copied()) >= Some(self.settings.threshold)
        {
            state.recent.clear();
            state.stage += 1;
            info!("the curriculum moves on to stage {} of {}", state.stage + 1, self.stages.len());
        }
    }

    /// Shares in proportion to how far each score is below 1, within the bounds.
    fn mastery(&self, state: &CurriculumState) -> Vec<f64> {
        let troupe_settings::Curriculum { min_share, max_share, cold_start, .. } = self.settings;
        let record = |scenario: &Scenario| state.scores.get(&scenario.name).copied().unwrap_or_default();
        let cold = self.scenarios.iter().any(|scenario| scenario.train_tasks > 0 && record(scenario).0 < cold_start);
        let shares = |scale: f64| {
            self.scenarios.iter().map(move |scenario| {
                let weakness = if cold { 1.0 } else { (1.0 - record(scenario).1).clamp(1e-3, 1.0) };
                if scenario.train_tasks == 0 { 0.0 } else { (scale * weakness).clamp(min_share, max_share) }
            })
        };
        // The total grows with the scale, so bisection finds the one that makes it 1.
        let (mut low, mut high) = (0.0, 1e3);
        for _ in 0..60 {
            let middle = (low + high) / 2.0;
            *if shares(middle).sum::<f64>() < 1.0 { &mut low } else { &mut high } = middle;
        }
        shares(high).collect()
    }
}

/// Whether `name` fits `pattern`, in which `*` stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == name };
    name.strip_prefix(prefix)
        .is_some_and(|tail| (0..=tail.len()).any(|skip| tail.get(skip..).is_some_and(|tail| matches(rest, tail))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn curriculum(table: &str) -> Result<Curriculum, InputError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("train.steps = 10\n[curriculum]\n{table}")).unwrap();
        let scenario = |name: &str| Scenario { name: name.into(), train_tasks: 1, ..Scenario::default() };
        let scenarios = ["easy", "hard-1", "hard-2"].map(scenario).into();
        Curriculum::new(&RunFile::load(file.path(), [], &[])?, &Description { scenarios, ..Description::default() })
    }

    #[test]
    fn stages_take_their_share_of_the_steps() {
        let (staged, state) =
            (curriculum("kind = 'steps'\nstages = [['easy'], ['h*']]\nshares = [3, 7]").unwrap(), Default::default());
        assert_eq!(
            [3, 4, 10].map(|step| staged.weights(&state, step)),
            [[1.0, 0.0, 0.0], [0.0, 1.0, 1.0], [0.0, 1.0, 1.0]]
        );
        let thirds = curriculum("kind = 'steps'").unwrap();
        assert_eq!((1..=10).map(|step| thirds.stage(&state, step)).collect::<Vec<_>>(), [0, 0, 0, 1, 1, 1, 1, 2, 2, 2]);
        assert_eq!(curriculum("kind = 'single'\nscenario = 'hard-2'").unwrap().scenarios().len(), 1);
    }

    #[test]
    fn a_stage_ends_when_a_whole_window_of_its_own_reaches_the_threshold() {
        let (curriculum, mut state) =
            (curriculum("kind = 'reward'\nthreshold = 0.5\nwindow = 2").unwrap(), Default::default());
        let steps = [
            ("easy", 0.9),
            ("easy", 0.0),
            ("easy", 1.0),
            ("easy", 1.0),
            ("hard-1", 1.0),
            ("hard-1", 1.0),
            ("hard-2", 1.0),
            ("hard-2", 1.0),
        ];
        let stages = steps.map(|group| {
            curriculum.observe(&mut state, &[group]);
            curriculum.stage(&state, 1)
        });
        assert_eq!(stages, [0, 0, 1, 1, 1, 2, 2, 2]);
    }

    #[test]
    fn mastery_favours_the_weak_within_its_bounds_after_a_cold_start() {
        let curriculum = curriculum("kind = 'mastery'\nmin_share = 0.1\nmax_share = 0.6\ncold_start = 2").unwrap();
        let mut state = Default::default();
        for expected in [[1.0 / 3.0; 3], [0.1, 0.3, 0.6]] {
            curriculum.observe(&mut state, &[("easy", 1.0), ("hard-1", 0.8), ("hard-2", 0.0)]);
            let weights = curriculum.weights(&state, 1);
            assert!(
                weights.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-9),
                "{weights:?}"
            );
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (table, expected) in [
            (
                "kind = 'single'\nscenario = 'esy'",
                ":4: curriculum.scenario: no scenario with training tasks is `esy`; the nearest name is `easy`",
            ),
            ("kind = 'single'", "curriculum.scenario: it must name a scenario"),
            ("stages = [['easy']]", "has no effect unless"),
            ("kind = 'steps'\nshares = [1]", "needs one for each of the 3 stages"),
            ("kind = 'mastery'\nmin_share = 0.4", "3 scenarios cannot each have that much"),
        ] {
            let error = curriculum(table).unwrap_err().0;
            assert!(error.contains(expected), "{error}");
        }
    }
}
