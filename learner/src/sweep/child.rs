//! One run of a sweep, in a process of its own: so it trains as it would alone, and a crash costs no other run.
//!
//! The child's standard input is a socket. On it the sweep sends a line with the job, and a byte if the run is to stop.
//! Its end means that the sweep was killed. The child writes back only why it failed.

use std::{
    env,
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::PathBuf,
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use tokio::{runtime::Runtime, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::info;
use troupe_input::{InputError, secrets};
use troupe_insight::report::{self, LiveArgs};
use troupe_run::{Bucket, has_steps};
use troupe_service::{exit::Resumable, process, terminal, traces};
use troupe_settings::RunFile;

use super::{
    Args,
    plan::{self, Planned},
};
use crate::{
    host::Options,
    resume,
    setup::{Purpose, Setup},
    train,
};

/// How long after a child has ended the signal that ended it may yet reach the sweep.
const SIGNAL_DELAY: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    /// Of the run file when the sweep began, so that editing it changes no later run.
    pub text: String,
    pub out: PathBuf,
    pub work: Work,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Work {
    /// Go no further than the checks that come before training. The sweep's own process would keep a hold on the GPU.
    Check(Vec<Planned>),
    /// The live report also shows the finished runs `beside` it.
    Train { run: Box<Planned>, beside: Vec<PathBuf> },
}

pub(super) struct Launcher {
    program: PathBuf,
    runtime: Runtime,
    /// Cancelled by a signal.
    pub stop: CancellationToken,
}

impl Launcher {
    pub fn new() -> anyhow::Result<Self> {
        let runtime = process::light_runtime()?;
        let stop = runtime.block_on(async { process::shutdown_on_signal() })?;
        Ok(Self { program: env::current_exe()?, runtime, stop })
    }

    /// Waits for the job. Its error is of the same kind as the child's.
    pub fn run(&self, job: &Job) -> anyhow::Result<()> {
        let (line, (mut ours, theirs)) = (serde_json::to_string(job)? + "\n", UnixStream::pair()?);
        let mut asking = ours.try_clone()?;
        let mut child = {
            let mut command = Command::new(&self.program);
            command.args(env::args_os().skip(1)).arg("--child").stdin(OwnedFd::from(theirs));
            // A run's own table is progress here. In JSON it is logged already.
            if !terminal::is_json() {
                command.stdout(io::stderr());
            }
            command.spawn().with_context(|| format!("cannot start {}", self.program.display()))?
        };
        // A child that has died is told by its status.
        drop(ours.write_all(line.as_bytes()));
        let stop = self.stop.clone();
        let asker = self.runtime.spawn(async move {
            stop.cancelled().await;
            drop(asking.write_all(b"\n"));
        });
        let status = child.wait()?;
        asker.abort();
        if status.success() {
            return Ok(());
        }
        drop(self.runtime.block_on(async { timeout(SIGNAL_DELAY, self.stop.cancelled()).await }));
        // What the child started may still hold the socket open.
        let mut said = Vec::new();
        drop(ours.set_nonblocking(true).and_then(|()| ours.read_to_end(&mut said)));
        let cause =
            if said.is_empty() { format!("it ended with {status}") } else { String::from_utf8_lossy(&said).into() };
        match status.code() {
            Some(2) => bail!(InputError(cause)),
            Some(code) if code == i32::from(Resumable::CODE) => bail!(Resumable(cause)),
            None if self.stop.is_cancelled() => bail!(Resumable(cause)),
            _ => bail!(cause),
        }
    }
}

/// The child's side.
pub(super) fn work(args: Args, service: &'static str) -> anyhow::Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let Job { text, out, work } = serde_json::from_str(&line)?;
    thread::Builder::new().name("sweep".into()).spawn(|| {
        while io::stdin().read_exact(&mut [0]).is_ok() {
            process::ask_to_stop();
        }
        std::process::exit(1);
    })?;
    let Args { run: file, over, local_actors, live, insecure, credentials, .. } = args;
    let options = Options { local_actors, credentials, insecure, ..Options::default() };
    let load = |run: &Planned| anyhow::Ok(file.load_from(text.clone(), &run.sets)?);
    let cause = |error: &anyhow::Error| plan::blame_over(format!("{error:#}"), over.iter().map(|axis| &*axis.key));
    match work {
        Work::Train { run, beside } => {
            let live = LiveArgs { beside, ..live };
            traces::during(service, || train(&load(&run)?, &options, &live, Some(out.join(&run.name))))
                .inspect_err(|error| tell(&cause(error)))
        }
        Work::Check(runs) => runs.iter().zip(1..).try_for_each(|(run, number)| {
            info!("checking run {number} of {}: {}", runs.len(), run.name);
            load(run).and_then(|file| check(&file, &options, &live, out.join(&run.name))).inspect_err(|error| {
                tell(&format!("nothing was trained, since {} cannot run: {}", run.name, cause(error)));
                // The sweep ends with those words, so they are not said here too.
                if error.chain().any(|cause| cause.is::<InputError>()) {
                    std::process::exit(2);
                }
            })
        }),
    }
}

/// What training does before it writes anything.
fn check(run: &RunFile, options: &Options, live: &LiveArgs, folder: PathBuf) -> anyhow::Result<()> {
    let bucket = Bucket::connect(run, report::is_foreign)?;
    let (mut setup, _) = Setup::new(run, options, Purpose::Training)?;
    live.listen(&setup.host.credentials, options.insecure)?;
    let (folder, identity) = resume::find(run, &mut setup, Some(folder), bucket.as_ref())?;
    let stored = identity.stored_in(&folder).filter(|_| has_steps(&folder));
    if let Some(change) = stored.and_then(|stored| identity.difference(&stored)) {
        let folder = folder.display();
        bail!(InputError(format!("{folder} holds another run: {change}; choose another directory with --out")));
    }
    Ok(())
}

/// Gives the sweep as much of `cause` as the socket surely holds, since it is read only afterwards.
fn tell(cause: &str) {
    let cause = format!("{:.1500}", secrets::scrub(cause));
    drop(io::stdin().as_fd().try_clone_to_owned().and_then(|socket| File::from(socket).write_all(cause.as_bytes())));
}
