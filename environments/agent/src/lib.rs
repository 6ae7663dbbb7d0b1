//! `agent`: a program that calls a chat API, and says what it earned.
//!
//! An `episode` makes an `attempt` at running the `program`, which is a `command` or a Python `function`. Each request
//! that reaches the `endpoint` becomes an observation, through `branches`. If the program dies, `blame` says why.
//!
//! It must not know of tokens, of libtorch, or how an API is spelt.

mod attempt;
mod blame;
mod branches;
mod command;
mod endpoint;
mod episode;
mod family;
mod function;
mod options;
mod program;
mod reward;
mod rows;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use tokio::sync::{OnceCell, Semaphore};
use troupe_environment::{EnvError, Environment, Episode, Kind, Place, Starter, tasks};
use troupe_input::InputError;
use troupe_proto::{Baseline, Description, Observation, Split, Task};
use troupe_settings::{History, RunFile};

use self::{blame::Health, endpoint::Endpoint, episode::Play, options::Options, program::Program};
pub use self::{function::front, reward::read as read_reward};

/// Its entry in the registry.
pub const KIND: Kind = Kind {
    name: NAME,
    build: command::build,
    options: troupe_settings::schema::of::<Options>,
    starter: Starter {
        purpose: "Train your program that calls a chat API",
        first: Some("fill in `command` and `train` under [env.options]; see docs/guides/your-agent.md."),
        run_file: include_str!("../starter.toml"),
    },
};

const NAME: &str = "agent";
/// The name of `crash_reward`.
const CRASH: &str = "crash";
/// A program that starts none of this many tasks is taken to be broken.
const TRIED_TASKS: u64 = 3;

struct Agent {
    shared: Arc<Shared>,
    description: Description,
    options: toml::Table,
    has_started: OnceCell<()>,
}

/// What all episodes share.
struct Shared {
    program: Box<dyn Program>,
    endpoint: Endpoint,
    health: Health,
    /// One for each program that may run.
    seats: Arc<Semaphore>,
    /// How long a program may go without a call.
    patience: Duration,
    crash_reward: Option<f64>,
}

/// The environment that runs `program` under `rules`.
fn environment(
    run: &RunFile,
    program: impl Program,
    (mut description, options): (Description, toml::Table),
    rules: troupe_proto::Agent,
) -> Result<Arc<dyn Environment>, InputError> {
    let (env, sampling) = (&run.settings.env, &run.settings.sampling);
    let unusable = [
        ("env.system_prompt", env.system_prompt.is_some()),
        ("sampling.history", sampling.history != History::All),
        ("sampling.max_observation_tokens", sampling.max_observation_tokens > 0),
    ];
    if let Some((key, _)) = unusable.into_iter().find(|(_, is_set)| *is_set) {
        return Err(run.error(key, "an agent decides for itself what the model reads; leave this setting out"));
    }
    (description.agent, description.baselines) = (None, vec![Baseline::Random.into()]);
    description.reward_names.extend(rules.crash_reward.map(|_| CRASH.into()));
    let seats = if rules.max_episodes == 0 { Semaphore::MAX_PERMITS } else { rules.max_episodes as usize };
    let shared = Shared {
        program: Box::new(program),
        endpoint: Endpoint::new(),
        health: Health::default(),
        seats: Arc::new(Semaphore::new(seats)),
        patience: Duration::from_secs_f64(env.timeout_seconds),
        crash_reward: rules.crash_reward,
    };
    Ok(Arc::new(Agent { shared: Arc::new(shared), description, options, has_started: OnceCell::new() }))
}

#[tonic::async_trait]
impl Environment for Agent {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    /// A program that cannot get as far as a call stops the run at once, and not after each task has been tried.
    async fn settle(&self) -> Result<(), EnvError> {
        let start_any = async || {
            let mut outcome = Ok(());
            let tasks = self.description.scenarios.iter().flat_map(|scenario| {
                let task = |seed| Task { scenario: scenario.name.clone(), split: Split::Train.into(), seed };
                (0..scenario.train_tasks.min(TRIED_TASKS)).map(task).collect::<Vec<_>>()
            });
            for task in Vec::from_iter(tasks) {
                match self.start(&task).await {
                    Err(EnvError::Failed(why)) => outcome = Err(EnvError::Refused(why)),
                    started => return started.map(drop),
                }
            }
            outcome
        };
        self.has_started.get_or_try_init(start_any).await.copied()
    }

    fn options(&self) -> toml::Table {
        self.options.clone()
    }

    async fn start_queued(&self, task: &Task, place: &Place) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        tasks::find(&self.description, &self.description.scenarios, task)?;
        let (play, opening) = Play::start(Arc::clone(&self.shared), task, place).await?;
        Ok((Box::new(play), opening))
    }
}
