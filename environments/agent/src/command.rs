//! A program that is a process, with a row on its input and a reward on its output.

use std::{env, fs, io, path::PathBuf, pin::pin, process::Stdio, sync::Arc, time::Duration};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::AsyncWriteExt,
    process::{self, Child},
    sync::{OnceCell, Semaphore},
    task::spawn_blocking,
    time::timeout,
};
use troupe_environment::{EnvError, Environment, Fingerprint, env_options, tasks};
use troupe_input::InputError;
use troupe_proto::{AgentAccess, Description, Scenario, Task};
use troupe_service::process::cores;
use troupe_settings::RunFile;

use crate::{
    NAME, endpoint,
    family::{self, Family},
    options::Options,
    program::{Ending, Program, Started, Tail},
    reward::{self, Expected},
    rows::Table,
};

/// For each core. If all imported their libraries at once, each would take so long as to seem hung.
const STARTING: usize = 4;
/// How long the output of a program that has ended is read for, in case something else still holds it open.
const DRAIN: Duration = Duration::from_secs(1);
/// Each program takes about five, and the usual limit is 1,024.
const OPEN_FILES: u64 = 1 << 16;

struct Command {
    words: Vec<String>,
    folder: PathBuf,
    table: Table,
    expected: Expected,
    starting: Arc<Semaphore>,
    watchdog: OnceCell<Child>,
}

pub fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let mut options = Options::read(run)?;
    let table = Table::read(run, &mut options)?;
    let version = options.version.clone().unwrap_or_else(|| version(&options));
    tracing::info!("agent: `{}`, version {version}. It is not sandboxed", options.command.join(" "));
    let mut fingerprint = Fingerprint::default();
    table.add_to(fingerprint.add(NAME).add(&version).add(&format!("{:?}", (&options.rewards, options.crash_reward))));

    let expected = Expected { names: options.rewards.clone(), has_scorers: run.settings.has_scorers() };
    let (train_tasks, eval_tasks) = (table.train.len() as u64, table.eval.len() as u64);
    let scenario = Scenario { train_tasks, eval_tasks, ..tasks::generated("default") };
    let usual = Vec::from_iter((!expected.has_scorers).then(|| reward::PLAIN.into()));
    let description = Description {
        reward_names: options.rewards.clone().unwrap_or(usual),
        opaque: options.version.is_none(),
        ..tasks::describe(NAME, [scenario], &[], &fingerprint)
    };
    let rules =
        troupe_proto::Agent { crash_reward: options.crash_reward, max_episodes: options.max_episodes.unwrap_or(0) };
    let resolved = env_options::resolved(run, &options)?;
    let (Options { command: words, folder, .. }, starting) = (options, Arc::new(Semaphore::new(STARTING * cores())));
    let command = Command { words, folder, table, expected, starting, watchdog: OnceCell::new() };
    crate::environment(run, command, (description, resolved), rules)
}

/// A hash of the script, which is the first of the command's words that names a file of text, and of the words after it.
/// Any before it name an interpreter, whose place may differ between machines.
fn version(Options { command, folder, .. }: &Options) -> String {
    let text =
        |word| Some(folder.join(word)).filter(|path| path.is_file()).and_then(|path| fs::read_to_string(path).ok());
    let script = command.iter().enumerate().find_map(|(place, word)| {
        // A bare name at the start is sought on the PATH.
        Some((place + 1, text(word).filter(|_| place > 0 || word.contains('/'))?))
    });
    let (after, script) = script.unwrap_or_default();
    let mut hash = Fingerprint::default();
    script.lines().chain(command[after..].iter().map(String::as_str)).for_each(|text| _ = hash.add(text));
    format!("{:.12}", hash.finish().to_hex().as_str())
}

#[tonic::async_trait]
impl Program for Command {
    async fn start(&self, task: &Task, access: AgentAccess) -> Result<Started, EnvError> {
        let starting = Arc::clone(&self.starting).acquire_owned().await.ok();
        let watching = self.watchdog.get_or_try_init(async || {
            let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
            let current = current.map(|now| now.max(maximum.map_or(OPEN_FILES, |most| most.min(OPEN_FILES))));
            _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
            family::watchdog(endpoint::key_prefix(&access.api_key))
        });
        watching.await.map_err(|error| EnvError::Refused(format!("agents need `sh`, which cannot be run: {error}")))?;

        let mut child = self.command(&access).spawn().map_err(|error| {
            let problem = format!("cannot run `{}` in {}: {error}", self.words[0], self.folder.display());
            match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => EnvError::Refused(format!(
                    "env.options.command: {problem}. Give each word apart, with the interpreter first, as in \
                         [\"python3\", \"agent.py\"]"
                )),
                _ => EnvError::Failed(problem),
            }
        })?;
        let family = Family::of(&child, access.api_key);
        let (row, rewards, errors) = (self.table.line(task), self.expected.clone(), Tail::default());
        let (about, tail) = (self.table.about(task), errors.clone());
        let ending = async move {
            let (input, output, printed) = (child.stdin.take(), child.stdout.take(), Tail::default());
            let error_output = child.stderr.take();
            let mut pumping = pin!(futures_util::future::maybe_done(async {
                // A program need not read it.
                let feeding = async { input?.write_all(row.as_bytes()).await.ok() };
                tokio::join!(feeding, printed.fill(output), tail.fill(error_output))
            }));
            let status = tokio::select! {
                status = child.wait() => status,
                () = &mut pumping => child.wait().await,
            };
            _ = spawn_blocking(move || drop(family)).await;
            _ = timeout(DRAIN, pumping).await;
            match status.map_err(|error| EnvError::Failed(format!("cannot wait for the agent: {error}")))? {
                status if status.success() => rewards.ending(&printed.text()),
                status => Ok(Ending::Died(format!("ended with an error ({status})"))),
            }
        };
        Ok(Started { ending: Box::pin(ending), errors, about, starting })
    }
}

impl Command {
    fn command(&self, AgentAccess { openai_base_url, anthropic_base_url, api_key }: &AgentAccess) -> process::Command {
        let mut command = process::Command::new(&self.words[0]);
        command.args(&self.words[1..]).current_dir(&self.folder).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // The run's token is among these.
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"TROUPE_")) {
            command.env_remove(name);
        }
        // LangChain and LiteLLM prefer the older names, and Anthropic's client would send a token beside the key.
        command.envs(["OPENAI_BASE_URL", "OPENAI_API_BASE"].map(|name| (name, openai_base_url)));
        command.envs(
            ["ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"].map(|name| (name, anthropic_base_url)),
        );
        command
            .envs(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"].map(|name| (name, api_key)))
            .env_remove("ANTHROPIC_AUTH_TOKEN");
        let direct =
            ["no_proxy", "NO_PROXY"].into_iter().find_map(|name| env::var(name).ok().filter(|it| !it.is_empty()));
        let direct = direct.map_or("127.0.0.1".into(), |hosts| if hosts == "*" { hosts } else { hosts + ",127.0.0.1" });
        command.envs([("no_proxy", &direct), ("NO_PROXY", &direct)]);
        command
    }
}
