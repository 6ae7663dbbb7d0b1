//! A softmax over an environment's listed choices, trained by REINFORCE with Monte Carlo returns.
//! It sees no observation, so it shows how much of a reward can be had without looking.
//!
//! An actor calls [`choose`], and the learner trains [`Tabular`]. It must not know of tokens or libtorch.

use std::{fs, path::Path};

use anyhow::{Context, ensure};
use half::bf16;
use serde::{Deserialize, Serialize};
use troupe_episode::{Episode, reward, stats};
use troupe_settings::Settings;
use troupe_trainee::{Files, StepReport, Trainee, TrainerState, capped_share};

const FILE: &str = "policy.json";
const FORMAT: u32 = 1;
/// How many of the latest returns are reported.
const RECENT: usize = 10;

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    choices: Vec<String>,
    logits: Vec<f32>,
    probabilities: Vec<f64>,
    episodes: u64,
    mean_return: f32,
    last_returns: Vec<f32>,
}

/// Draws the place of one of the choices that have these `logits`, and gives it with its log-probability.
pub fn choose(logits: &[bf16], temperature: f64, seed: u64) -> anyhow::Result<(u32, f32)> {
    let logits: Vec<f32> = logits.iter().copied().map(f32::from).collect();
    Ok(troupe_engine::sample(&logits, temperature as f32, seed)?)
}

/// The policy in training.
pub struct Tabular<'a> {
    settings: &'a Settings,
    choices: &'a [String],
    logits: Vec<f32>,
    episodes: u64,
    mean_return: f32,
    last_returns: Vec<f32>,
}

impl<'a> Tabular<'a> {
    /// It begins with every choice as likely as any other.
    pub fn new(settings: &'a Settings, choices: &'a [String]) -> Self {
        Self {
            settings,
            choices,
            logits: vec![0.0; choices.len()],
            episodes: 0,
            mean_return: 0.0,
            last_returns: Vec::new(),
        }
    }

    fn probabilities(&self) -> Vec<f64> {
        let max = self.logits.iter().copied().fold(f32::MIN, f32::max);
        let weights =
            self.logits.iter().map(|logit| (f64::from(logit - max) / self.settings.sampling.temperature).exp());
        let total: f64 = weights.clone().sum();
        weights.map(|weight| weight / total).collect()
    }

    /// The discounted reward from each turn on.
    fn returns(&self, episode: &Episode) -> Vec<f64> {
        let mut returns: Vec<f64> =
            episode.turns.iter().map(|turn| reward::of_turn(turn, &self.settings.env.reward_weights)).collect();
        (1..returns.len()).rev().for_each(|turn| returns[turn - 1] += self.settings.train.discount * returns[turn]);
        returns
    }

    /// Each turn's return, less the mean of the group's other episodes from the same turn on, if it has others.
    fn advantages(&self, group: &[Episode]) -> Vec<Vec<f64>> {
        let returns: Vec<_> = group.iter().map(|episode| self.returns(episode)).collect();
        let advantage = |(turn, own): (usize, &f64)| {
            let others = returns.iter().filter_map(|returns| returns.get(turn)).sum::<f64>() - own;
            own - others / (group.len() - 1).max(1) as f64
        };
        returns.iter().map(|returns| returns.iter().enumerate().map(advantage).collect()).collect()
    }
}

impl Trainee for Tabular<'_> {
    fn weights(&self) -> Vec<bf16> {
        self.logits.iter().copied().map(bf16::from_f32).collect()
    }

    fn step(&mut self, step: u64, groups: &[&[Episode]]) -> anyhow::Result<StepReport> {
        let Settings { train, objective, sampling, env, .. } = self.settings;
        let (probabilities, rate) = (self.probabilities(), train.rate_at(step));
        let advantages: Vec<_> = groups.iter().map(|group| self.advantages(group)).collect();
        let share = (groups.iter().map(|group| group.len()).sum::<usize>() as f64).recip();
        let (mut gradient, mut loss, mut gaps) = (vec![0.0; probabilities.len()], 0.0, Vec::new());
        for (episode, advantages) in groups.iter().copied().flatten().zip(advantages.iter().flatten()) {
            for (turn, advantage) in episode.turns.iter().zip(advantages) {
                let (choice, log_prob) = turn.choice.context("a turn has no choice")?;
                let gap = probabilities[choice].ln() - f64::from(log_prob);
                let correction =
                    if objective.sampler_weight_cap > 0.0 { gap.exp().min(objective.sampler_weight_cap) } else { 1.0 };
                let weight = share * correction * advantage;
                loss -= weight * probabilities[choice].ln();
                for (index, (gradient, probability)) in gradient.iter_mut().zip(&probabilities).enumerate() {
                    *gradient += weight * (f64::from(index == choice) - probability) / sampling.temperature;
                }
                gaps.push(gap);
            }
            let total = reward::total(episode, &env.reward_weights).unwrap_or(0.0) as f32;
            self.episodes += 1;
            self.mean_return += (total - self.mean_return) / self.episodes as f32;
            self.last_returns.push(total);
        }
        self.last_returns.drain(..self.last_returns.len().saturating_sub(RECENT));
        let grad_norm = gradient.iter().map(|part| part * part).sum::<f64>().sqrt();
        if grad_norm.is_finite() {
            self.logits.iter_mut().zip(gradient).for_each(|(logit, gradient)| *logit += (rate * gradient) as f32);
        }
        Ok(StepReport {
            busy: Vec::new(),
            loss,
            grad_norm,
            learning_rate: rate,
            trained_tokens: gaps.len(),
            packed_tokens: 0,
            divergences: {
                let mut rest = gaps.iter().copied();
                let mut of = |episode: &Episode| Some(stats::divergence(rest.by_ref().take(episode.turns.len())));
                groups.iter().map(|group| group.iter().map(&mut of).collect()).collect()
            },
            teacher_kl: None,
            form_loss: None,
            reference_kl: f64::NAN,
            clipped_ratio: 0.0,
            sampler_capped_ratio: capped_share(objective.sampler_weight_cap, gaps.iter().copied()),
            sampler_kl: stats::divergence(gaps),
            entropy: -probabilities.iter().filter(|&&p| p > 0.0).map(|p| p * p.ln()).sum::<f64>(),
            uniform: advantages
                .iter()
                .map(|group| group.iter().flatten().all(|advantage| advantage.abs() < 1e-12))
                .collect(),
            advantages: advantages.iter().map(|group| group.iter().map(|turns| turns[0]).collect()).collect(),
            turn_advantages: Some(advantages),
            skips_uniform: false,
        })
    }

    fn state(&self) -> TrainerState {
        TrainerState {
            reference: None,
            loss_scale: None,
            updates: self.episodes,
            vectors: [self.logits.clone(), vec![self.mean_return], self.last_returns.clone()],
        }
    }

    fn restore(&mut self, state: &TrainerState) -> anyhow::Result<()> {
        let [logits, mean_return, last_returns] = state.vectors.clone();
        ensure!(logits.len() == self.choices.len() && mean_return.len() == 1, "the checkpoint is of another policy");
        (self.logits, self.episodes, self.mean_return, self.last_returns) =
            (logits, state.updates, mean_return[0], last_returns);
        Ok(())
    }

    fn files(&self) -> anyhow::Result<Files> {
        let stored = Stored {
            format: FORMAT,
            choices: self.choices.to_vec(),
            logits: self.logits.clone(),
            probabilities: self.probabilities(),
            episodes: self.episodes,
            mean_return: self.mean_return,
            last_returns: self.last_returns.clone(),
        };
        Ok(vec![(FILE, serde_json::to_vec_pretty(&stored)?)])
    }

    fn summary(&self) -> Vec<String> {
        let probabilities: Vec<_> =
            self.choices.iter().zip(self.probabilities()).map(|(choice, p)| format!("{choice} {p:.3}")).collect();
        vec![
            format!("Probabilities: {}", probabilities.join(", ")),
            format!("Mean return: {:.3}; the last were {:.3?}", self.mean_return, self.last_returns),
        ]
    }
}

/// The logits of a policy over `choices` that a run left in `folder`.
pub fn read_logits(folder: &Path, choices: &[String]) -> anyhow::Result<Vec<f32>> {
    let path = folder.join(FILE);
    let stored = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice::<Stored>(&bytes)?));
    let stored = stored.with_context(|| path.display().to_string())?;
    ensure!(stored.format == FORMAT, "{} has format {}, and this Troupe reads {FORMAT}", path.display(), stored.format);
    ensure!(
        stored.choices == choices && stored.logits.len() == choices.len(),
        "it chooses among {:?}, not {choices:?}",
        stored.choices
    );
    Ok(stored.logits)
}

#[cfg(test)]
mod tests {
    use troupe_episode::Turn;
    use troupe_settings::Schedule;

    use super::*;

    fn episode(turns: &[(usize, f64)]) -> Episode {
        let turn = |&(choice, reward): &(usize, f64)| Turn {
            choice: Some((choice, 0.5f32.ln())),
            rewards: [("r".into(), reward)].into(),
            ..Turn::default()
        };
        Episode { turns: turns.iter().map(turn).collect(), ..Episode::default() }
    }

    fn first_logit_after(discount: f64, group: &[Episode]) -> f32 {
        let mut settings = Settings::default();
        (settings.train.learning_rate, settings.train.lr_schedule, settings.train.discount) =
            (0.1, Schedule::Constant, discount);
        let choices = ["a".into(), "b".into()];
        let mut tabular = Tabular::new(&settings, &choices);
        tabular.step(1, &[group]).unwrap();
        tabular.logits[0]
    }

    #[test]
    fn each_turn_reports_its_own_advantage() {
        let (settings, choices) = (Settings::default(), ["a".into(), "b".into()]);
        let report = Tabular::new(&settings, &choices).step(1, &[&[episode(&[(0, 1.0), (1, 2.0)])]]).unwrap();
        assert_eq!(report.turn_advantages, Some(vec![vec![vec![3.0, 2.0]]]));
    }

    #[test]
    fn a_step_is_reinforce_on_the_return_from_each_turn() {
        let alone = [episode(&[(0, 1.0), (1, 2.0)])];
        // Returns of 3 and 2, times the gradients +1/2 and -1/2 of the first logit.
        assert!((first_logit_after(1.0, &alone) - 0.1 * (1.5 - 1.0)).abs() < 1e-6);
        assert!((first_logit_after(0.25, &alone) - 0.1 * (0.75 - 1.0)).abs() < 1e-6);
        // Against each other, the advantages are +3 and -3.
        assert!((first_logit_after(1.0, &[episode(&[(0, 5.0)]), episode(&[(1, 2.0)])]) - 0.1 * 1.5).abs() < 1e-6);
    }
}
