//! Weights & Biases. `troupe-wandb`, of the Python package, follows the run directory and talks to the service.
//! The learner says in `wandb.json` which run that is and how it stands, and starts the command unless another does.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, Sender, TryRecvError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use serde::Serialize;
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};
use troupe_episode::seed;
use troupe_service::{exit::Resumable, process};

use super::{PATIENCE, POLL};
use crate::output::{Progress, remove, write_atomically};

const FILE: &str = "wandb.json";
const FORMAT: u32 = 1;
const COMMAND: &str = "troupe-wandb";

#[derive(Serialize)]
struct Notice {
    format: u32,
    project: String,
    entity: Option<String>,
    name: Option<String>,
    /// The run's, in W&B.
    id: String,
    /// Differs for each learner, so that a follower knows when the logs may have been rolled back.
    incarnation: String,
    state: State,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Running,
    Finished,
    Stopped,
    Failed,
}

pub(super) struct Wandb {
    path: PathBuf,
    notice: Notice,
    /// The thread that watches the command. Sending it a token says that the run has ended.
    watcher: Option<(Sender<CancellationToken>, JoinHandle<()>)>,
}

fn give_up(error: &anyhow::Error) {
    warn!("Weights & Biases is not getting this run, and training is not affected: {error:#}");
}

/// Whether `path` holds something that no learner wrote.
fn is_foreign(path: &Path) -> bool {
    let is_notice = |stored: serde_json::Value| stored["format"].is_u64() && stored["incarnation"].is_string();
    fs::read(path).is_ok_and(|bytes| !serde_json::from_slice(&bytes).is_ok_and(is_notice))
}

impl Wandb {
    /// Gives `progress` the id that it lacks. `None` if the run has no project, or cannot be announced.
    pub fn start(folder: &Path, settings: &troupe_settings::Wandb, progress: &mut Progress) -> Option<Self> {
        let (path, given) = (folder.join(FILE), |text: &Option<String>| text.clone().filter(|text| !text.is_empty()));
        let Some(project) = given(&settings.project) else {
            // A follower would take an old notice for this learner's.
            if !is_foreign(&path) {
                drop(remove(&path));
            }
            return None;
        };
        if is_foreign(&path) {
            give_up(&anyhow!("{} is not Troupe's; move it away", path.display()));
            return None;
        }
        let incarnation = format!("{:016x}", process::random());
        let id = match progress.step {
            0 => incarnation.clone(),
            // Every learner that resumes from a checkpoint with no id must come to the same one.
            step => format!("{:016x}", seed::derive("wandb", &[step, progress.wall_seconds.to_bits()])),
        };
        let id = progress.wandb_id.get_or_insert(id).clone();
        let (entity, name) = (given(&settings.entity), given(&settings.name));
        let notice = Notice { format: FORMAT, project, entity, name, id, incarnation, state: State::Running };
        let mut wandb = Self { path, notice, watcher: None };
        wandb.announce().inspect_err(give_up).ok()?;
        if settings.launch {
            wandb.watcher = launch(folder, Duration::from_secs_f64(settings.finish_seconds)).inspect_err(give_up).ok();
        }
        Some(wandb)
    }

    pub fn close(mut self, outcome: &anyhow::Result<()>, stop: &CancellationToken) {
        self.notice.state = match outcome {
            Ok(()) => State::Finished,
            Err(error) if error.is::<Resumable>() => State::Stopped,
            Err(_) => State::Failed,
        };
        if let Err(error) = self.announce() {
            warn!("Weights & Biases is not told how the run ended: {error:#}");
        }
        if let Some((ending, watcher)) = self.watcher {
            drop(ending.send(stop.clone()));
            drop(watcher.join());
        }
    }

    fn announce(&self) -> anyhow::Result<()> {
        write_atomically(&self.path, &serde_json::to_vec_pretty(&self.notice)?)
    }
}

fn launch(folder: &Path, patience: Duration) -> anyhow::Result<(Sender<CancellationToken>, JoinHandle<()>)> {
    let mut command = Command::new(COMMAND);
    for (name, _) in std::env::vars_os() {
        let shown = name.to_string_lossy();
        if troupe_input::secrets::is_secret(&shown, "") && !shown.starts_with("WANDB_") {
            command.env_remove(name);
        }
    }
    // Its own limit is for when the learner is killed, so it comes after the learner's.
    command.args(["--attached", "--finish-seconds", &(patience + PATIENCE).as_secs().to_string(), "--"]).arg(folder);
    // In a group of its own, so that Ctrl-C leaves it to send the last step.
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let child = match command.spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("{COMMAND} is not on the PATH; `pip install './python[wandb]'` in Troupe's repository installs it")
        }
        child => child.with_context(|| format!("cannot start {COMMAND}"))?,
    };
    let (ending, ended) = mpsc::channel();
    let watcher = thread::Builder::new().name("wandb".into());
    Ok((ending, watcher.spawn(move || watch(child, &ended, patience).unwrap_or_else(|error| give_up(&error)))?))
}

/// Passes on what the command says, until it exits. Once the run has `ended`, it has `patience` to do so.
fn watch(mut child: Child, ended: &Receiver<CancellationToken>, patience: Duration) -> anyhow::Result<()> {
    let (complain, complaints) = mpsc::channel();
    relay(child.stdout.take(), |line| info!("{line}"))?;
    relay(child.stderr.take(), move |line| drop(complain.send(line)))?;
    let mut cause = None;
    let mut note = |line: String| {
        debug!("{COMMAND}: {line}");
        // The client may add remarks of its own after the command's last word.
        if line.starts_with("error: ") || !cause.as_ref().is_some_and(|last: &String| last.starts_with("error: ")) {
            cause = Some(line);
        }
    };
    let mut ending = None::<(Instant, CancellationToken)>;
    let status = loop {
        complaints.try_iter().for_each(&mut note);
        if let Some(status) = child.try_wait()? {
            break status;
        }
        match &ending {
            None => match ended.try_recv() {
                Err(TryRecvError::Empty) => {}
                stop => {
                    // The end of its input is its cue, so that a learner that is killed gives it too.
                    drop(child.stdin.take());
                    ending = Some((Instant::now(), stop.unwrap_or_default()));
                }
            },
            Some((since, stop))
                if since.elapsed() >= patience || stop.is_cancelled() && since.elapsed() >= PATIENCE =>
            {
                child.kill()?;
                let seconds = since.elapsed().as_secs();
                bail!(
                    "{COMMAND} had not finished after {seconds} s (wandb.finish_seconds); the same command sends the rest"
                )
            }
            Some(_) => {}
        }
        thread::sleep(POLL / 10);
    };
    if status.success() && ending.is_some() {
        return Ok(());
    }
    // A process that it started may hold the pipe open.
    let deadline = Instant::now() + POLL;
    while let Some(line) =
        deadline.checked_duration_since(Instant::now()).and_then(|left| complaints.recv_timeout(left).ok())
    {
        note(line);
    }
    match cause {
        Some(line) => bail!("{COMMAND}: {}", line.trim_start_matches("error: ")),
        None => bail!("{COMMAND} ended early ({status})"),
    }
}

/// Gives each line of `pipe` that is not blank to `take`, on a thread that nothing waits for.
fn relay(pipe: Option<impl Read + Send + 'static>, take: impl Fn(String) + Send + 'static) -> io::Result<()> {
    let lines = pipe.into_iter().flat_map(|pipe| BufReader::new(pipe).split(b'\n').map_while(Result::ok));
    let lines = lines.map(|line| String::from_utf8_lossy(&line).trim().to_owned()).filter(|line| !line.is_empty());
    thread::Builder::new().name("wandb".into()).spawn(move || lines.for_each(take)).map(drop)
}
