//! Whether the environment answers, and is the one that the run file means.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{task::spawn_blocking, time::timeout};
use tonic::{Code, service::Routes};
use troupe_environment::{Builder, Environment, SERVICE_NAME, client::Server, service};
use troupe_input::{InputError, nearest};
use troupe_proto::{Description, Scenario};
use troupe_service::{Credentials, Door, dial, net};
use troupe_settings::{RunFile, Settings};

use crate::report::{Report, Topic};

/// Reading a large dataset may take longer than `env.timeout_seconds`, which is meant for one call.
const LOADING: Duration = Duration::from_secs(300);

/// Those of `servers` that answer and agree, and what they serve.
pub async fn connect(servers: Vec<Server>, report: &mut Report) -> anyhow::Result<Option<(Vec<Server>, Description)>> {
    let answers = join_all(servers.iter().map(Server::describe)).await;
    let mut agreed: Option<(Vec<Server>, Description)> = None;
    for (server, answer) in servers.into_iter().zip(answers) {
        let name = &server.name;
        // Being turned away is the user's mistake, not the environment's.
        if let Some(cause) = answer.as_ref().err().and_then(dial::refusal) {
            return Err(InputError(format!("{name}: {cause}")).into());
        }
        match (answer, &mut agreed) {
            (Err(status), _) if status.code() == Code::Unimplemented => {
                report.fault(Topic::Reach, format!("{name} is not an env-server"), "Correct env.urls.");
            }
            (Err(status), _) if status.code() == Code::FailedPrecondition => {
                report.fault(Topic::Reach, format!("{name} cannot start: {}", net::explain(&status)), "Mend that.");
            }
            (Err(status), _) => report.fault(
                Topic::Reach,
                format!("{name} cannot be reached: {}", net::explain(&status)),
                "Start it, or correct env.urls. An OpenEnv server belongs in env.options.urls, with env.name = \"openenv\".",
            ),
            (Ok(own), Some((_, first))) if own.fingerprint != first.fingerprint => report.fault(
                Topic::Reach,
                format!("{name} has another fingerprint than the first server, so other tasks or scoring"),
                "Start every server of env.urls with the same code, run file, data and seed.",
            ),
            (Ok(own), agreed) => {
                report.ok(Topic::Reach, format!("{name} answers as `{}`", own.name));
                agreed.get_or_insert((Vec::new(), own)).0.push(server);
            }
        }
    }
    Ok(agreed)
}

/// The run's own environment.
pub async fn load(run: &RunFile, build: Builder) -> anyhow::Result<Arc<dyn Environment>> {
    let run = run.clone();
    let built = timeout(LOADING, spawn_blocking(move || build(&run))).await;
    Ok(built.map_err(|_| anyhow::anyhow!("the environment did not load in {LOADING:?}"))???)
}

/// Serves `env` on loopback, until the process ends.
pub async fn host(run: &RunFile, env: Arc<dyn Environment>) -> anyhow::Result<Vec<Server>> {
    let listener = Door::default().listen("127.0.0.1:0", false).await?;
    let url = Door::default().url(&listener)?;
    tokio::spawn(Door::default().serve(listener, Routes::new(service(env)), &[SERVICE_NAME], Default::default()));
    let patience = Duration::try_from_secs_f64(run.settings.env.timeout_seconds)?;
    Ok(vec![Server::dial("the environment", &url, patience, &Credentials::default())?])
}

/// The scenarios that the run trains on. Also reports the settings that do not fit the description.
pub fn scenarios(settings: &Settings, description: &Description, report: &mut Report) -> Vec<Scenario> {
    let Settings { env, eval, curriculum, .. } = settings;
    if !env.name.is_empty() && env.name != description.name {
        let seen = format!("the run is for `{}`, and the servers serve `{}`", env.name, description.name);
        report.fault(Topic::Reach, seen, "Correct env.name or env.urls.");
    }
    for name in env.reward_weights.keys().filter(|name| !description.reward_names.contains(name)) {
        let advice = match nearest(name, description.reward_names.iter().map(String::as_str)) {
            Some(near) => format!("Correct env.reward_weights; the nearest name is `{near}`."),
            None => "Remove it from env.reward_weights.".into(),
        };
        report.fault(Topic::Rewards, format!("`{name}` has a weight, and is no reward of the environment's"), advice);
    }
    if eval.every > 0 && description.scenarios.iter().all(|scenario| scenario.eval_tasks == 0) {
        report.fault(Topic::Seeds, "there are no held-out tasks", "Hold some out, or set eval.every = 0.");
    }
    let is_trained = |scenario: &&Scenario| {
        let chosen = curriculum.scenario.as_ref().filter(|name| !name.contains('*'));
        scenario.train_tasks > 0 && chosen.is_none_or(|name| *name == scenario.name)
    };
    let trained: Vec<_> = description.scenarios.iter().filter(is_trained).cloned().collect();
    if trained.is_empty() {
        let advice = "Give a scenario some, and check curriculum.scenario if it is set.";
        report.fault(Topic::Reach, "there are no tasks to train on", advice);
    }
    trained
}
