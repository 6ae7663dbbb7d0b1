//! What the learner knows of the environment: its description, and the thing itself if it hosts it.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;
use tonic::Code;
use tracing::info;
use troupe_env_server::Environment;
use troupe_proto::{DescribeRequest, Description, environment_client::EnvironmentClient};
use troupe_service::{
    InputError, RunFile, nearest,
    net::{self, Backoff},
};

/// Builds the run's environment or, if `env.urls` names servers, waits for one and asks it.
pub(crate) async fn describe(run: &RunFile) -> Result<(Description, Option<Arc<dyn Environment>>), InputError> {
    let (description, hosted) = if run.settings.env.urls.is_empty() {
        let hosted = troupe_env_server::build(run)?;
        (hosted.describe(), Some(hosted))
    } else {
        (ask_servers(run).await?, None)
    };
    check(run, &description).map(|()| (description, hosted))
}

async fn ask_servers(run: &RunFile) -> Result<Description, InputError> {
    let (env, mut backoff) = (&run.settings.env, Backoff::default());
    loop {
        for url in &env.urls {
            let mut client = EnvironmentClient::new(net::endpoint(url)?.connect_lazy());
            let answer =
                timeout(Duration::from_secs_f64(env.timeout_seconds), client.describe(DescribeRequest {})).await;
            let problem = match answer {
                Ok(Ok(description)) => return Ok(description.into_inner()),
                Ok(Err(status)) if status.code() == Code::Unimplemented => {
                    return Err(run.error("env.urls", format!("the server at {url} is not an env-server")));
                }
                Ok(Err(status)) => net::explain(&status),
                Err(elapsed) => elapsed.to_string(),
            };
            if backoff.is_fresh() {
                info!("waiting for the environment at {url}: {problem}");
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
    match env.reward_weights.keys().find(|name| !description.reward_names.contains(name)) {
        None => Ok(()),
        Some(name) => {
            let known = nearest(name, description.reward_names.iter().map(String::as_str));
            let hint = known.map(|known| format!("; the nearest is `{known}`")).unwrap_or_default();
            Err(run.error(&format!("env.reward_weights.{name}"), format!("the environment has no such reward{hint}")))
        }
    }
}
