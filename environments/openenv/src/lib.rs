//! `openenv`: the environment behind one or more OpenEnv servers.
//!
//! Building it dials nothing, so its servers may start later; they are asked for their `splits` when it settles. `pool`
//! finds each episode a `session`, `game` takes actions in it and asks `blame` about those that fail, and `episode`
//! speaks to the model through `action`, `legal`, `view` and `score`.
//!
//! It must not know of tokens, of libtorch, or any one server's game.

mod action;
mod blame;
mod capacity;
mod endpoint;
mod episode;
mod figures;
mod game;
mod http;
mod legal;
mod notices;
mod options;
mod pool;
mod queue;
mod schema;
mod score;
mod session;
mod socket;
mod splits;
#[cfg(test)]
mod tests;
mod totals;
mod view;
mod wire;

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::OnceCell;
use tracing::info;
use troupe_input::InputError;
use troupe_proto::{Baseline, Description, Observation, Scenario, Split, Task};
use troupe_settings::RunFile;

use troupe_environment::{EnvError, Environment, Episode, Kind, Place, Starter, env_options, tasks};

use self::{
    blame::Blame, endpoint::Endpoint, episode::Bridged, options::Options, pool::Pool, score::Scoring, splits::Splits,
    view::View,
};

/// Its entry in the registry.
pub const KIND: Kind = Kind {
    name: NAME,
    build,
    options: troupe_settings::schema::of::<Options>,
    starter: Starter {
        purpose: "Play your OpenEnv server",
        first: Some("start your server, and fill in `urls` under [env.options] with its address."),
        run_file: include_str!("../starter.toml"),
    },
};

const NAME: &str = "openenv";

struct OpenEnv {
    bridge: Arc<Bridge>,
    splits: OnceCell<Option<Splits>>,
    resolved: toml::Table,
}

/// What all episodes share.
struct Bridge {
    options: Options,
    pool: Pool,
    view: View,
    scoring: Scoring,
    blame: Blame,
    /// By tool, an action that lately worked, and so is worth trying when an environment's health is in doubt.
    proven: Mutex<BTreeMap<String, Value>>,
}

fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let options = Options::read(run)?;
    let scoring = Scoring::new(&options, &run.settings.env.reward_weights);
    let mut resolved = env_options::resolved(run, &options)?;
    troupe_settings::remove_secrets(&mut resolved);
    // Arguments that choose a task themselves leave the server's splits out of it.
    let resets = || options.scenarios.iter().map(|scenario| &scenario.reset).chain([&options.reset]);
    let chooses =
        options.seed_field != "seed" || resets().any(|it| it.contains_key("split") || it.contains_key("index"));
    let splits = OnceCell::new_with(options.splits.as_ref().map_or(chooses, Vec::is_empty).then_some(None));
    let bridge = Bridge {
        pool: Pool::new(Endpoint::all(run, &options)?, options.max_sessions),
        view: View::new(&options).map_err(|error| run.error("env.options.template", error))?,
        blame: Blame::new(run, &options)?,
        options,
        scoring,
        proven: Mutex::default(),
    };
    Ok(Arc::new(OpenEnv { bridge: Arc::new(bridge), splits, resolved }))
}

#[tonic::async_trait]
impl Environment for OpenEnv {
    fn describe(&self) -> Description {
        let (options, splits) = (&self.bridge.options, self.splits.get().and_then(Option::as_ref));
        let [most_train, most_eval] = splits.map_or([u64::MAX; 2], |splits| splits.each_ref().map(|(_, size)| *size));
        let scenario = |scenario: &options::Scenario| Scenario {
            name: scenario.name.clone(),
            train_tasks: most_train.min(scenario.train_tasks.unwrap_or(options.train_tasks).into()),
            eval_tasks: most_eval.min(scenario.eval_tasks.unwrap_or(options.eval_tasks).into()),
            weight: scenario.weight,
        };
        let of_splits = splits.into_iter().flatten().map(|(name, size)| format!(" {size} {}", name.replace(':', " ")));
        Description {
            name: NAME.into(),
            scenarios: options.scenarios.iter().map(scenario).collect(),
            reward_names: self.bridge.scoring.names(),
            fingerprint: options.fingerprint().finish().to_string() + &String::from_iter(of_splits),
            baselines: vec![Baseline::Random.into()],
            opaque: true,
            ..Description::default()
        }
    }

    async fn settle(&self) -> Result<(), EnvError> {
        let discover = async || {
            let splits = self.bridge.pool.splits(self.bridge.options.splits.as_deref()).await?;
            if let Some([(train, tasks), (eval, held_out)]) = &splits {
                info!(
                    "training on the server's split `{train}` ({tasks} tasks), and holding out `{eval}` ({held_out})"
                );
            }
            Ok(splits)
        };
        self.splits.get_or_try_init(discover).await.map(drop)
    }

    fn options(&self) -> toml::Table {
        self.resolved.clone()
    }

    async fn start_queued(&self, task: &Task, place: &Place) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        if !self.splits.initialized() {
            let _waiting = place.wait();
            self.settle().await?;
        }
        let (options, is_held_out) = (&self.bridge.options, task.split() == Split::Eval);
        let scenario = tasks::find(&self.describe(), &options.scenarios, task)?;
        let mut arguments = options.reset.clone();
        arguments.extend(scenario.reset.clone());
        // The held-out seeds begin where the training seeds end, so that the splits share none.
        let first_seed = if is_held_out { scenario.train_tasks.unwrap_or(options.train_tasks).into() } else { 0 };
        arguments.insert(options.seed_field.clone(), (first_seed + task.seed).into());
        if let Some(Some(splits)) = self.splits.get() {
            let index = if options.seed_field == "seed" { "index" } else { &options.seed_field };
            arguments.insert("split".into(), splits[usize::from(is_held_out)].0.clone().into());
            arguments.insert(index.into(), task.seed.into());
        }
        let (episode, opening) = Bridged::start(self.bridge.clone(), task, arguments.into(), place).await?;
        Ok((Box::new(episode), opening))
    }
}
