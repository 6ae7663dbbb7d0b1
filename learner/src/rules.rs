//! From the run's settings to what its fleet and its actors are told.

use std::time::Duration;

use troupe_episode::{Episode, reward};
use troupe_fleet::{Player, Rules, Tasks};
use troupe_proto::{ChatFormat, File, Lora, Run, Sampling, Scenario};
use troupe_service::process;
use troupe_settings::{CPU_EPISODES, History, Settings, UniformGroups};

use crate::{environment::Env, subject::Subject};

pub(crate) fn new(settings: &Settings, subject: &Subject, env: &Env, scenarios: Vec<Scenario>) -> Rules {
    let (Settings { train, fleet, .. }, weights) = (settings, settings.env.reward_weights.clone());
    let review = move |group: &mut [&mut Episode]| {
        reward::charge_giving_up(group, &weights);
        !reward::is_uniform(group.iter().map(|episode| reward::total(episode, &weights)))
    };
    Rules {
        run: describe(settings, subject, env),
        player: match subject.base() {
            Some(base) => Player::Language { vocab: base.vocab() },
            None => Player::Tabular { choices: env.description.choices.len() },
        },
        tasks: Tasks { seed: settings.seed, groups_per_step: train.groups_per_step, scenarios },
        steps: train.steps,
        group_size: train.group_size,
        eval_tasks: settings.eval.tasks,
        max_staleness: train.max_staleness.unwrap_or(0),
        sampling: sampling(settings),
        has_scorers: !env.scorers.is_empty(),
        review: Box::new(review),
        max_refills: if train.uniform_groups == UniformGroups::Refill { train.max_refills } else { 0 },
        lease: Duration::from_secs_f64(fleet.lease_seconds),
        max_actors: fleet.max_actors,
        usual_capacity: settings.actor.episodes.unwrap_or(CPU_EPISODES),
        quarantine: fleet.quarantine,
    }
}

fn describe(settings: &Settings, subject: &Subject, env: &Env) -> Run {
    let run = Run {
        incarnation: process::random(),
        env_urls: settings.env.urls.clone(),
        env_fingerprint: env.fingerprint.clone(),
        env_timeout_seconds: settings.env.timeout_seconds,
        ..Run::default()
    };
    match subject {
        Subject::Nobody => run,
        Subject::Tabular => Run { choices: env.description.choices.clone(), ..run },
        Subject::Language(base, _) => {
            let layout = &base.start.layout;
            let [model, tokenizer] = [base.int8.as_ref(), Some(&base.tokenizer)]
                .map(|file| file.map(|file| File { hash: file.hash.clone(), size: file.size }));
            let troupe_chat::Format { template, special_tokens, stop_ids, arguments, raw_prompts } =
                base.chat.format().clone();
            let chat = Some(ChatFormat {
                template,
                special_tokens,
                stop_ids,
                arguments: serde_json::Value::from(arguments).to_string(),
                raw_prompts,
            });
            Run {
                model_name: base.name.clone(),
                max_context: settings.sampling.max_context.unwrap_or_default(),
                model,
                tokenizer,
                chat,
                lora: Some(Lora { rank: layout.rank as u32, alpha: layout.alpha, targets: layout.chosen_targets() }),
                ..run
            }
        }
    }
}

/// For steps, and for evaluations.
fn sampling(settings: &Settings) -> [Sampling; 2] {
    let Settings { sampling, eval, .. } = settings;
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
    let eval = Sampling {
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
    };
    [train, eval]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_evaluation_is_greedy_and_keeps_room_for_an_answer() {
        let mut settings = Settings::default();
        (settings.sampling.max_new_tokens, settings.sampling.thinking_budget) = (100, Some(60));
        let mut with = |most| {
            settings.eval.max_new_tokens = most;
            sampling(&settings).map(|sampling| (sampling.temperature, sampling.thinking_budget))
        };
        assert_eq!(with(None), [(1.0, Some(60)), (0.0, Some(60))]);
        assert_eq!(with(Some(64))[1], (0.0, None));
    }
}
