//! What the learner knows of the environment: its description, where it is, and its scorers.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;
use tonic::Code;
use tracing::{info, warn};
use troupe_chat::Chat;
use troupe_environment::{EnvError, Environment, Remote, Servers, python, tasks};
use troupe_input::{InputError, nearest};
use troupe_proto::{DescribeRequest, Description, Split, Task, environment_client::EnvironmentClient};
use troupe_scorer::{Patience, Scorers};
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
    /// With the scorers' rewards, and a fingerprint that covers them.
    pub description: Description,
    /// The environment's own, which actors hold its servers to.
    pub fingerprint: String,
    pub place: Place,
    pub scorers: Arc<Scorers>,
}

pub(crate) enum Place {
    Hosted(Arc<dyn Environment>),
    Served(Arc<Servers>),
}

impl Env {
    /// Builds the run's environment, or asks its servers once one is up. Then it finds the scorers likewise.
    pub async fn find(run: &RunFile, credentials: &Credentials) -> anyhow::Result<Self> {
        let servers = Servers::of_env(run, credentials).await?.map(Arc::new);
        let host = async |hosted: Arc<dyn Environment>| {
            hosted.settle().await.map_err(EnvError::into_fatal)?;
            anyhow::Ok((hosted.describe(), Place::Hosted(hosted)))
        };
        let (mut description, place) = match &servers {
            None => host(troupe_env_server::build(run)?).await?,
            Some(servers) => match ask_servers(run, servers).await? {
                described if described.agent.is_some() => {
                    host(troupe_env_server::front(run, servers, &described)?).await?
                }
                described => {
                    compare_with_own_settings(run, &described);
                    (described, Place::Served(Arc::clone(servers)))
                }
            },
        };
        let fingerprint = description.fingerprint.clone();
        let scorers = Scorers::find(run, servers.as_ref(), &mut description, credentials, Patience::Endless).await?;
        check(run, &description)?;
        Ok(Self { description, fingerprint, place, scorers: Arc::new(scorers) })
    }

    /// One with no tasks, for a plain fine-tune.
    pub fn none() -> Self {
        let place = Place::Hosted(tasks::none());
        Self { description: Description::default(), fingerprint: String::new(), place, scorers: Arc::default() }
    }

    /// The environment, wherever it is, to play a few episodes without an actor.
    pub async fn reach(&self) -> anyhow::Result<Arc<dyn Environment>> {
        match &self.place {
            Place::Hosted(hosted) => Ok(hosted.clone()),
            Place::Served(servers) => Ok(Arc::new(Remote::connect(servers).await?)),
        }
    }

    /// The server of `env.python`, which actors reach through the learner.
    pub fn child(&self) -> Option<&Arc<Servers>> {
        match &self.place {
            Place::Served(servers) if servers.is_private() => Some(servers),
            _ => None,
        }
    }

    /// Makes its `settings` fit to be stored.
    pub fn resolve(&self, run: &RunFile, Settings { env, scorer, judge, .. }: &mut Settings) {
        match &self.place {
            Place::Hosted(hosted) => env.options = hosted.options(),
            Place::Served(_) => troupe_settings::remove_secrets(&mut env.options),
        }
        env.interpreter = python::interpreter(run).display().to_string();
        for (key, target) in [("env.python", &mut env.python), ("scorer.python", &mut scorer.python)] {
            let located = target.as_ref().map(|target| python::locate(run, key, target));
            *target = located.map(|(file, name)| format!("{}{name}", file.display()));
        }
        judge.rubric = self.scorers.judge.as_ref().map(|judge| judge.rubric.clone());
    }

    /// Refuses a run whose tasks the model could not even read, such as under too short a context.
    pub async fn check_prompts(&self, run: &RunFile, chat: &Chat, max_context: u32) -> Result<(), InputError> {
        let is_own = matches!(self.place, Place::Hosted(_)) || self.child().is_some();
        let env = if is_own { self.reach().await.ok() } else { None };
        let Some(env) = env else { return Ok(()) };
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

async fn ask_servers(run: &RunFile, servers: &Servers) -> Result<Description, InputError> {
    let mut backoff = Backoff::default();
    loop {
        for (_, url) in &servers.urls {
            let mut client = EnvironmentClient::new(servers.credentials.dial(&net::endpoint(url)?)?);
            let answer = timeout(servers.patience, client.describe(DescribeRequest {})).await;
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
