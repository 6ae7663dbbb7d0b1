//! What the learner knows of the environment: its description, and the thing itself if it hosts it.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;
use tonic::Code;
use tracing::{info, warn};
use troupe_chat::Chat;
use troupe_environment::{EnvError, Environment, Remote};
use troupe_input::{InputError, nearest};
use troupe_proto::{DescribeRequest, Description, Split, Task, environment_client::EnvironmentClient};
use troupe_service::{
    Credentials, dial,
    net::{self, Backoff},
};
use troupe_settings::{MAX_ROUND, RunFile, Settings};

/// Of each scenario, spread over its seeds.
const TRIED_TASKS: usize = 32;
/// An environment that takes longer to start a task may be waiting for a server, and is not checked.
const TRIAL_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Env {
    pub description: Description,
    pub hosted: Option<Arc<dyn Environment>>,
}

impl Env {
    /// Builds the run's environment or, if `env.urls` names servers, waits for one and asks it.
    pub async fn find(run: &RunFile, credentials: &Credentials) -> anyhow::Result<Self> {
        let (description, hosted) = if run.settings.env.urls.is_empty() {
            let hosted = troupe_env_server::build(run)?;
            hosted.settle().await.map_err(EnvError::into_fatal)?;
            (hosted.describe(), Some(hosted))
        } else {
            let description = ask_servers(run, credentials).await?;
            compare_with_own_settings(run, &description);
            (description, None)
        };
        check(run, &description)?;
        Ok(Self { description, hosted })
    }

    /// The environment, wherever it is, to play a few episodes without an actor.
    pub async fn reach(&self, settings: &Settings, credentials: &Credentials) -> anyhow::Result<Arc<dyn Environment>> {
        match &self.hosted {
            Some(hosted) => Ok(hosted.clone()),
            None => Ok(Arc::new(Remote::connect(&settings.env, credentials).await?)),
        }
    }

    /// Makes `options` fit to be stored.
    pub fn resolve(&self, options: &mut toml::Table) {
        match &self.hosted {
            Some(hosted) => *options = hosted.options(),
            None => troupe_settings::remove_secrets(options),
        }
    }

    /// Refuses a run whose tasks the model could not even read, such as under too short a context.
    pub async fn check_prompts(&self, run: &RunFile, chat: &Chat, max_context: u32) -> Result<(), InputError> {
        let Some(env) = &self.hosted else { return Ok(()) };
        let mut problem = None;
        for scenario in env.describe().scenarios {
            for seed in (0..scenario.train_tasks).step_by((scenario.train_tasks as usize).div_ceil(TRIED_TASKS).max(1))
            {
                let task = Task { scenario: scenario.name.clone(), split: Split::Train.into(), seed };
                // An environment's own failures are handled as they are during the run.
                let Ok(Ok((_, opening))) = timeout(TRIAL_PATIENCE, env.start(&task)).await else { return Ok(()) };
                match troupe_actor::open_episode(chat, &opening, max_context) {
                    Ok(_) => return Ok(()),
                    Err(error) => problem = Some(error),
                }
            }
        }
        problem.map_or(Ok(()), |error| {
            Err(InputError(format!("{}: no task that was tried can start: {error:#}", run.path().display())))
        })
    }
}

/// The servers decide what is played, whatever this run file says, and a difference should not pass in silence.
fn compare_with_own_settings(run: &RunFile, description: &Description) {
    let env = &run.settings.env;
    if env.options.is_empty() && env.system_prompt.is_none() {
        return;
    }
    let problem = match troupe_env_server::build(run) {
        // What only an OpenEnv server knows comes last.
        Ok(own) if description.fingerprint.starts_with(&own.describe().fingerprint) => return,
        Ok(_) => "they differ from this run file's".into(),
        Err(error) => format!("this run file's cannot be compared with them: {error}"),
    };
    warn!("the env-servers' own options and system prompt apply, and {problem}");
}

async fn ask_servers(run: &RunFile, credentials: &Credentials) -> Result<Description, InputError> {
    let (env, mut backoff) = (&run.settings.env, Backoff::default());
    loop {
        for url in &env.urls {
            let mut client = EnvironmentClient::new(credentials.dial(&net::endpoint(url)?)?);
            let answer =
                timeout(Duration::from_secs_f64(env.timeout_seconds), client.describe(DescribeRequest {})).await;
            let problem = match answer {
                Ok(Ok(description)) => return Ok(description.into_inner()),
                Ok(Err(status)) if status.code() == Code::Unimplemented => {
                    return Err(run.error("env.urls", format!("the server at {url} is not an env-server")));
                }
                Ok(Err(status)) if status.code() == Code::FailedPrecondition => {
                    return Err(run.error("env.urls", format!("{url}: {}", net::explain(&status))));
                }
                Ok(Err(status)) if let Some(cause) = dial::refusal(&status) => {
                    return Err(run.error("env.urls", format!("{url}: {cause}")));
                }
                Ok(Err(status)) => dial::explain_first_call(&status),
                Err(elapsed) => elapsed.to_string(),
            };
            if backoff.is_fresh() {
                info!("waiting for the environment at {url}: {problem}. Start its server, or correct env.urls");
            }
        }
        backoff.wait().await;
    }
}

fn check(run: &RunFile, description: &Description) -> Result<(), InputError> {
    let env = &run.settings.env;
    if !env.name.is_empty() && env.name != description.name {
        return Err(run.error("env.name", format!("the servers of env.urls serve `{}`", description.name)));
    }
    if description.scenarios.iter().all(|scenario| scenario.train_tasks == 0) {
        return Err(run.error("env.name", "the environment has no tasks to train on"));
    }
    if run.settings.eval.every > 0 && description.scenarios.iter().all(|scenario| scenario.eval_tasks == 0) {
        return Err(run.error("eval.every", "the environment has no held-out tasks; set this to 0"));
    }
    let held_out = description.scenarios.iter().fold(0, |sum, scenario| scenario.eval_tasks.saturating_add(sum));
    if held_out.min(run.settings.eval.tasks) > MAX_ROUND {
        return Err(run.error("eval.tasks", format!("an evaluation holds at most {MAX_ROUND} episodes")));
    }
    match env.reward_weights.keys().find(|name| !description.reward_names.contains(name)) {
        None => Ok(()),
        Some(name) => {
            let known = nearest(name, description.reward_names.iter().map(String::as_str));
            let hint = known.map(|known| format!("; the nearest is `{known}`")).unwrap_or_default();
            Err(run.error(&format!("env.reward_weights.{name}"), format!("the environment has no such reward{hint}")))
        }
    }
}
