//! The server of a Python file, as a child process. `troupe/_attached.py` is its side.

use std::{
    env,
    io::{self, BufRead, BufReader, Read},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, TryRecvError},
    thread::{self, JoinHandle},
    time::Duration,
};

use tokio::sync::watch;
use tracing::{info, warn};
use troupe_input::InputError;
use troupe_service::{Credentials, net};
use troupe_settings::RunFile;

/// It has to run on any Python 3, to say what is missing.
const BOOT: &str = r#"
import sys
del sys.path[0]
import json
try:
    if sys.version_info < (3, 11):
        sys.exit(print(json.dumps(["old", sys.version.split()[0]])))
    from troupe._attached import main
except ImportError as error:
    sys.exit(print(json.dumps(["missing", str(error)])))
sys.exit(main(*sys.argv[1:]))
"#;
const POLL: Duration = Duration::from_millis(20);
const GET_PYTHON: &str = "install Python 3.11 or later, as with `apt install python3` or `uv venv --seed --python 3.12`, \
                          or name it in env.interpreter";

/// A server that is started again if it crashes, on the same port, and ends when this is dropped.
pub(crate) struct Python {
    state: watch::Receiver<State>,
    supervisor: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

#[derive(Clone, Debug, PartialEq)]
enum State {
    Starting,
    Serving { url: String, fingerprint: String },
    Failed(String),
}

/// The absolute file of `FILE.py[:NAME]`, which the setting `key` gave, and the rest of it.
pub fn locate<'a>(run: &RunFile, key: &str, target: &'a str) -> (PathBuf, &'a str) {
    let (file, name) = target.split_at(target.rfind(".py:").map_or(target.len(), |at| at + ".py".len()));
    (run.resolve(key, file), name)
}

/// A command, or an absolute path. Its last link is not followed, since that is what makes a virtual environment.
pub fn interpreter(run: &RunFile) -> PathBuf {
    let given = Path::new(&run.settings.env.interpreter);
    match given.parent().filter(|folder| *folder != Path::new("")).zip(given.file_name()) {
        Some((folder, name)) => run.resolve("env.interpreter", folder).join(name),
        None => given.into(),
    }
}

impl Python {
    /// Serves the `kind` of thing in `target`, which the setting `key` gave, and gives its URL once it listens.
    pub async fn start(
        run: &RunFile,
        (key, target): (&str, &str),
        kind: &'static str,
        credentials: Credentials,
    ) -> anyhow::Result<(Self, String)> {
        let (file, name) = locate(run, key, target);
        if !file.is_file() || file.extension().is_none_or(|extension| extension != "py") {
            anyhow::bail!(run.error(key, format!("{} is not a .py file that exists", file.display())));
        }
        let label = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
        info!("starting {label}");
        let ((stop, stopped), (state, mut watched)) = (mpsc::channel(), watch::channel(State::Starting));
        let (interpreter, name) = (interpreter(run), name.to_owned());
        let supervisor = Supervisor { interpreter, kind, file, name, label, credentials, stopped, state };
        let thread = thread::Builder::new().name("python".into()).spawn(move || supervisor.run())?;
        let python = Self { state: watched.clone(), supervisor: Some((stop, thread)) };
        let settled = watched.wait_for(|state| *state != State::Starting).await?.clone();
        match settled {
            State::Serving { url, .. } => Ok((python, url)),
            _ => Err(run.error(key, python.failure().await).into()),
        }
    }

    /// Returns if it has crashed, and cannot be started again.
    pub async fn failure(&self) -> InputError {
        match self.state.clone().wait_for(|state| matches!(state, State::Failed(_))).await.as_deref() {
            Ok(State::Failed(cause)) => InputError::new(cause),
            _ => InputError::new("the Python server has gone"),
        }
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.supervisor.take() {
            drop(stop);
            drop(thread.join());
        }
    }
}

struct Supervisor {
    interpreter: PathBuf,
    kind: &'static str,
    file: PathBuf,
    name: String,
    label: String,
    credentials: Credentials,
    stopped: Receiver<()>,
    state: watch::Sender<State>,
}

impl Supervisor {
    fn run(self) {
        let cause = loop {
            let outcome = self.spawn().and_then(|child| self.attend(child));
            match outcome {
                _ if self.is_stopped() => return,
                Ok(crash) => warn!("the server of {} ended ({crash}), and is started again", self.label),
                Err(cause) => break cause,
            }
        };
        let again = if *self.state.borrow() == State::Starting { "" } else { " again" };
        self.state.send_replace(State::Failed(format!("cannot start {}{again}: {cause}", self.label)));
    }

    fn is_stopped(&self) -> bool {
        self.stopped.try_recv() == Err(TryRecvError::Disconnected)
    }

    fn spawn(&self) -> Result<Child, String> {
        let (bind, fingerprint) = match self.state.borrow().clone() {
            State::Serving { url, fingerprint } => (url.trim_start_matches("http://").into(), fingerprint),
            _ => (net::LOOPBACK.to_owned(), String::new()),
        };
        let mut command = Command::new(&self.interpreter);
        let target = format!("{}{}", self.file.display(), self.name);
        command.args(["-u", "-c", BOOT, self.kind, &target, &bind, &fingerprint]);
        self.credentials.share_with(&mut command);
        // In a group of its own, so that Ctrl-C leaves it to its parent.
        command.current_dir(self.file.parent().unwrap_or(&self.file)).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().map_err(|error| format!("cannot run `{}` ({error}); {GET_PYTHON}", self.interpreter.display()))
    }

    /// Passes on what the child says until it exits. It gives how it ended if it had served, and else why it had not.
    fn attend(&self, mut child: Child) -> Result<String, String> {
        let (say, lines) = mpsc::channel();
        relay(child.stdout.take(), say.clone())
            .and(relay(child.stderr.take(), say))
            .map_err(|error| error.to_string())?;
        let (mut has_served, mut cause, mut status) = (false, None, None);
        let status = loop {
            match lines.recv_timeout(POLL) {
                Ok(line) => match self.hear(&line) {
                    Ok(is_ready) => has_served |= is_ready,
                    Err(said) => cause = Some(said),
                },
                // Its own children may keep its streams open, so their end is not waited for.
                Err(_) if let Some(status) = status => break status,
                Err(mpsc::RecvTimeoutError::Disconnected) => thread::sleep(POLL),
                Err(_) => {}
            }
            status = child.try_wait().map_err(|error| error.to_string())?;
            // The end of its input is its cue. A process that it forked then ends whatever is left of it.
            if self.is_stopped() {
                drop(child.stdin.take());
            }
        };
        if has_served {
            Ok(status.to_string())
        } else {
            Err(cause.unwrap_or(format!("it ended as it loaded ({status})")))
        }
    }

    /// Whether the line says that the server is ready, or why it will not be.
    fn hear(&self, line: &str) -> Result<bool, String> {
        let (label, python) = (&self.label, self.interpreter.display());
        let (kind, text): (String, String) = serde_json::from_str(line).unwrap_or_default();
        match kind.as_str() {
            "ready" if let Some((url, fingerprint)) = text.split_once(' ') => {
                self.state.send_replace(State::Serving { url: url.into(), fingerprint: fingerprint.into() });
                return Ok(true);
            }
            "error" => return Err(text),
            "old" => return Err(format!("`{python}` is Python {text}; {GET_PYTHON}")),
            "missing" => {
                return Err(format!(
                    "`{python}` lacks Troupe's package ({text}). Install it with `{python} -m pip install {}`, or \
                     name a Python that has it in env.interpreter",
                    package()
                ));
            }
            "warning" => warn!("{label}: {text}"),
            "info" => info!("{label}: {text}"),
            _ => info!("{label}: {line}"),
        }
        Ok(false)
    }
}

/// The Python package of the checkout that this program was built in.
fn package() -> String {
    let program = env::current_exe().unwrap_or_default();
    let found = program.ancestors().map(|folder| folder.join("python")).find(|it| it.join("src/troupe").is_dir());
    found.map_or("TROUPE_REPOSITORY/python".into(), |folder| folder.display().to_string())
}

fn relay(stream: Option<impl Read + Send + 'static>, say: mpsc::Sender<String>) -> io::Result<()> {
    let lines = stream.into_iter().flat_map(|stream| BufReader::new(stream).split(b'\n').map_while(Result::ok));
    let pass_on = move || lines.for_each(|line| drop(say.send(String::from_utf8_lossy(&line).into_owned())));
    thread::Builder::new().name("python-output".into()).spawn(pass_on).map(drop)
}
