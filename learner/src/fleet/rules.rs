//! What does not change during a run, and what each group's purpose makes of it.

use std::time::Duration;

use troupe_episode::seed;
use troupe_proto::{Room, Run, Sampling, Scenario, Split};
use troupe_settings::{History, Settings};

use super::{TICK, group::GroupId, tasks::Tasks};

pub(crate) struct Rules {
    pub(super) settings: Settings,
    pub(super) tasks: Tasks,
    pub(super) vocab: usize,
    pub(super) incarnation: u64,
    /// Of the base model. Empty if there is none.
    pub(super) model_hash: String,
}

impl Rules {
    pub fn new(settings: &Settings, scenarios: &[Scenario], vocab: usize, run: &Run) -> Self {
        let tasks =
            Tasks { seed: settings.seed, groups_per_step: settings.train.groups_per_step, scenarios: scenarios.into() };
        let model_hash = run.model.as_ref().map(|model| model.hash.clone()).unwrap_or_default();
        Self { settings: settings.clone(), tasks, vocab, incarnation: run.incarnation, model_hash }
    }

    /// How long a lease lasts without progress.
    pub(super) fn lease(&self) -> Duration {
        Duration::from_secs_f64(self.settings.fleet.lease_seconds).max(4 * TICK)
    }

    /// How many steps may be open at once.
    pub(super) fn open_steps(&self) -> u64 {
        self.settings.train.steps.min(self.settings.train.max_staleness.unwrap_or(0) + 1)
    }

    /// How many actors the run can use: a group's episodes can each go to their own.
    pub(super) fn room(&self) -> Room {
        let Settings { train, fleet, .. } = &self.settings;
        let episodes = self.open_steps() * u64::from(train.groups_per_step) * u64::from(train.group_size);
        let allowed = fleet.max_actors as u64;
        let setting = if allowed < episodes { "fleet.max_actors" } else { "train.groups_per_step" };
        Room { episodes, actors: episodes.min(allowed), setting: setting.into() }
    }

    pub(super) fn sampling(&self, purpose: Split) -> Sampling {
        let Settings { sampling, eval, .. } = &self.settings;
        let train = Sampling {
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            max_new_tokens: sampling.max_new_tokens,
            max_turns: sampling.max_turns,
            max_context: sampling.max_context.unwrap_or(u32::MAX),
            max_observation_tokens: sampling.max_observation_tokens,
            history: if let History::Last(turns) = sampling.history { Some(turns) } else { None },
            constrained: sampling.constrained,
            thinking_budget: sampling.thinking_budget,
        };
        match purpose {
            Split::Eval => Sampling {
                temperature: eval.temperature.unwrap_or(0.0),
                top_k: eval.top_k.unwrap_or(train.top_k),
                top_p: eval.top_p.unwrap_or(train.top_p),
                max_new_tokens: eval.max_new_tokens.unwrap_or(train.max_new_tokens),
                max_turns: eval.max_turns.unwrap_or(train.max_turns),
                constrained: eval.constrained.unwrap_or(train.constrained),
                // A budget that left room for the answer in training must still do so.
                thinking_budget: (train.thinking_budget).filter(|&budget| {
                    budget >= train.max_new_tokens || eval.max_new_tokens.is_none_or(|most| budget <= most / 4 * 3)
                }),
                ..train
            },
            _ => train,
        }
    }

    /// Every evaluation of a run uses the same seeds, so that two differ by their policies alone.
    pub(super) fn episode_seed(&self, GroupId { round, slot, draw }: GroupId, index: usize) -> u64 {
        let step = if round.purpose == Split::Eval { 0 } else { round.step };
        seed::derive(round.label(), &[self.settings.seed, step, slot.into(), draw.into(), index as u64])
    }
}
