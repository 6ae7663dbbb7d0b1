//! `env-server play`: a person takes the model's place.

use std::{
    io::{self, BufRead, Write},
    sync::Arc,
};

use anyhow::bail;
use troupe_env_server::{build, front};
use troupe_environment::{EnvError, Environment, Episode, Remote, Rng, Servers, rollout};
use troupe_input::InputError;
use troupe_proto::{Baseline, Observation, Reply, Score, Split, Task, reply_form::Form};
use troupe_scorer::{Group, Patience, Scorers};
use troupe_service::{CredentialArgs, terminal};
use troupe_settings::RunFileArgs;

/// Like `println!`, but a closed pipe is no reason to panic.
macro_rules! say {
    ($($text:tt)*) => {
        drop(writeln!(io::stdout(), $($text)*))
    };
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    run: RunFileArgs,
    /// The scenario to play [default: the first]
    #[arg(long, value_name = "NAME")]
    scenario: Option<String>,
    /// Which of its training tasks
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    credentials: CredentialArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (credentials, run) = (&args.credentials.load()?, args.run.load()?);
    let servers = Servers::of_env(&run, credentials).await?.map(Arc::new);
    let env = match &servers {
        Some(servers) => match Remote::connect(servers).await? {
            remote if remote.describe().agent.is_some() => front(&run, servers, &remote.describe())?,
            remote => Arc::new(remote),
        },
        None => build(&run)?,
    };
    env.settle().await.map_err(EnvError::into_fatal)?;
    let mut description = env.describe();
    let scorers = Scorers::find(&run, servers.as_ref(), &mut description, credentials, Patience::Brief).await?;
    let scenarios = description.scenarios;
    let Some(scenario) =
        scenarios.iter().find(|scenario| args.scenario.as_ref().is_none_or(|name| *name == scenario.name))
    else {
        let names: Vec<_> = scenarios.iter().map(|scenario| scenario.name.as_str()).collect();
        bail!(InputError(format!("--scenario: the scenarios are {}", names.join(", "))));
    };
    if args.seed >= scenario.train_tasks {
        bail!(InputError(format!("--seed: `{}` has {} training tasks", scenario.name, scenario.train_tasks)));
    }
    say!("Type each reply on one line. /random and /heuristic let a baseline move, and /quit ends the episode.");

    let task = Task { scenario: scenario.name.clone(), split: Split::Train.into(), seed: args.seed };
    let mut rng = Rng::new(args.seed);
    let played = rollout::play(&*env, &task, |played, episode| {
        show(played.latest());
        ask(episode, played.offer(), &mut rng)
    });
    let mut played = played.await.map_err(EnvError::into_fatal)?;
    if played.latest().done {
        show(played.latest());
    }
    if !played.turns.is_empty() {
        let group = Group { task, seed: args.seed, episodes: vec![played.transcript.clone()] };
        for Score { rewards, metrics, reasons } in scorers.score(group, Patience::Brief).await.0? {
            rewards.iter().for_each(|(name, value)| say!("({name} {value:+.3})"));
            reasons.iter().for_each(|(name, reason)| say!("\n[{name}]\n{reason}"));
            played.rewards.extend(rewards);
            played.metrics.extend(metrics);
        }
    }
    say!("\nReturn: {:.3}", played.total() + 0.0);
    played.rewards.iter().chain(&played.metrics).for_each(|(name, value)| say!("  {name}: {value:.3}"));
    Ok(())
}

fn show(observation: &Observation) {
    observation.baseline_reply.iter().for_each(|reply| say!("{}", reply.text));
    observation.shown().iter().for_each(|message| say!("\n[{}]\n{}", message.role, message.text()));
    observation.rewards.iter().for_each(|(name, value)| say!("({name} {value:+.3})"));
    if !observation.tools.is_empty() {
        say!("\nCall a tool as NAME {{\"argument\": value}}:");
        observation.tools.iter().for_each(|tool| say!("  {}: {} {}", tool.name, tool.description, tool.parameters));
    }
    if let Some(Form::Choices(list)) = observation.form.as_ref().and_then(|form| form.form.as_ref()) {
        say!("Choices: {}", list.choices.join(" | "));
    }
}

/// The person's next reply, or `None` if they have had enough.
fn ask(episode: &mut dyn Episode, offer: &Observation, rng: &mut Rng) -> Option<Reply> {
    loop {
        if !terminal::is_json() {
            eprint!("> ");
        }
        let line = io::stdin().lock().lines().next()?.ok()?;
        let policy = match line.trim() {
            "" => continue,
            "/quit" => return None,
            "/random" => Baseline::Random,
            "/heuristic" => Baseline::Heuristic,
            // An agent's tools are optional.
            text if offer.tools.iter().any(|tool| offer.call.is_none() || text.starts_with(&tool.name)) => {
                return Some(tool_call(text));
            }
            text => return Some(Reply::written(text, false)),
        };
        match episode.baseline(policy, rng) {
            Some(reply) => return Some(reply).inspect(|reply| say!("{}", reply.text)),
            None => say!("This environment has no {} policy.", policy.label()),
        }
    }
}

fn tool_call(text: &str) -> Reply {
    let (name, arguments) = text.split_at(text.find([' ', '{']).unwrap_or(text.len()));
    match serde_json::from_str(if arguments.is_empty() { "{}" } else { arguments }) {
        Ok(arguments @ serde_json::Value::Object(_)) => Reply::call(name, arguments),
        _ => Reply { tool_call_error: "The arguments are not a JSON object.".into(), ..Reply::text(text) },
    }
}
