//! From the run's settings to what its fleet and its actors are told.

use std::time::Duration;

use troupe_episode::{Episode, reward};
use troupe_fleet::{Player, Rules, Tasks};
use troupe_proto::{ChatFormat, File, Lora, Run, Scenario};
use troupe_service::process;
use troupe_settings::{CPU_EPISODES, Settings, UniformGroups};

use crate::{
    environment::{Env, Place},
    subject::Subject,
};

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
        sampling: troupe_actor::sampling(settings),
        has_scorers: !env.scorers.is_empty(),
        review: Box::new(review),
        // To a teacher alone, no group is better than another.
        max_refills: if train.uniform_groups == UniformGroups::Refill && settings.teacher.weight() < 1.0 {
            train.max_refills
        } else {
            0
        },
        lease: Duration::from_secs_f64(fleet.lease_seconds),
        max_actors: fleet.max_actors,
        usual_capacity: settings.actor.episodes.unwrap_or(CPU_EPISODES),
        quarantine: fleet.quarantine,
    }
}

fn describe(settings: &Settings, subject: &Subject, env: &Env) -> Run {
    let run = Run {
        incarnation: process::random(),
        env_urls: if let Place::Served(_) = env.place { settings.env.urls.clone() } else { Vec::new() },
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
