use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use serde_json::Value;
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::TcpSocket,
    process::{Child, Command},
    sync::watch,
    time::timeout,
};

/// Only so that a hang fails instead of lasting for ever.
pub async fn eventually<T>(future: impl Future<Output = T>) -> T {
    timeout(Duration::from_secs(240), future).await.expect("it hung")
}

pub fn repository() -> PathBuf {
    // The GPU kit runs the tests away from where they were built.
    let built_in = || Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().into();
    env::var_os("TEST_REPOSITORY").map_or_else(built_in, PathBuf::from)
}

pub fn binary(name: &str) -> PathBuf {
    let path = env::current_exe().unwrap().parent().unwrap().with_file_name(name);
    assert!(path.exists(), "{} is not built; run `make test`", path.display());
    path
}

/// A loopback address that nothing listens on yet. The socket keeps others from being given its port.
pub fn reserve_address() -> (String, TcpSocket) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    (socket.local_addr().unwrap().to_string(), socket)
}

const RUN: &str = r#"
device = "cpu"
threads = 1

[model]
name = "model"

[lora]
rank = 4

[train]
steps = 6
group_size = 4
groups_per_step = 2
learning_rate = 1e-3

[sampling]
max_new_tokens = 10

[eval]
every = 4
"#;

/// A reply is right if its first vowel is an e, as a fair share of a random model's are.
const DATASET: &str = r#"
[env]
name = "dataset"

[env.options]
train = "rows.jsonl"
reply_pattern = '(?i)[aeiou]'
"#;

/// A user's folder, with a run file, a model and data.
pub struct Folder(TempDir);

impl Folder {
    pub fn with_dataset() -> Self {
        let folder = Self::new(DATASET);
        folder.write(
            "rows.jsonl",
            (0..20).map(|row| format!("{{\"prompt\": \"Row {row}\", \"answer\": \"e\"}}\n")).collect::<String>(),
        );
        folder
    }

    pub fn with_environment(url: &str) -> Self {
        Self::new(&format!("[env]\nurls = ['{url}']\n"))
    }

    pub fn new(env: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::create_dir(folder.path("model")).unwrap();
        for file in fs::read_dir(repository().join("tests/fixtures/tiny-llama")).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path("model").join(file.file_name())).unwrap();
        }
        folder.write("run.toml", [RUN, env].concat());
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn lines(&self, name: &str) -> Vec<Value> {
        self.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// One numeric field of every line.
    pub fn column(&self, name: &str, field: &str) -> Vec<f64> {
        self.lines(name)
            .iter()
            .map(|line| line[field].as_f64().unwrap_or_else(|| panic!("no {field} in {line}")))
            .collect()
    }

    pub fn adapter(&self, run: &str) -> Vec<u8> {
        fs::read(self.path(run).join("adapter/adapter_model.safetensors")).unwrap()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    /// Starts a binary here, with a cache of that binary's own and no way to the Hub. `args` are split at spaces.
    pub fn start(&self, name: &str, args: &str) -> Process {
        Process::spawn(&mut self.command(name, args))
    }

    pub fn command(&self, name: &str, args: &str) -> Command {
        let mut command = Command::new(binary(name));
        command.args(args.split_whitespace()).current_dir(self.0.path()).env_clear();
        command.env("XDG_CACHE_HOME", self.path(&format!("{name}-cache"))).env("HF_HUB_OFFLINE", "1");
        // The GPU kit's learner finds libtorch no other way.
        command.envs(env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
        command
    }

    pub fn learner(&self, args: &str) -> Process {
        self.start("learner", &format!("--config run.toml {args}"))
    }

    /// Runs the learner to a good end, and gives what it said.
    pub async fn train(&self, args: &str) -> String {
        self.learner(args).exits_with(0).await
    }
}

pub struct Process {
    child: Child,
    log: watch::Receiver<String>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let (mut lines, (writer, log)) =
            (BufReader::new(child.stderr.take().unwrap()).lines(), watch::channel(String::new()));
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                writer.send_modify(|log| *log += &(line + "\n"));
            }
        });
        Self { child, log }
    }

    /// Waits for a log line that says `words`, and gives the rest of it.
    pub async fn says(&mut self, words: &str) -> String {
        drop(eventually(self.log.wait_for(|log| log.contains(words))).await);
        let log = self.log.borrow();
        log.split_once(words).unwrap_or_else(|| panic!("no `{words}` in:\n{}", *log)).1.lines().next().unwrap().into()
    }

    pub async fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
    }

    pub fn id(&self) -> u32 {
        self.child.id().unwrap()
    }

    pub fn assert_running(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "{}", *self.log.borrow());
    }

    /// Waits for the exit, whatever its status.
    pub async fn ends(mut self) {
        eventually(self.child.wait()).await.unwrap();
    }

    pub async fn kill(mut self) {
        self.child.kill().await.unwrap();
    }

    /// Waits for the exit, and gives the log followed by standard output.
    pub async fn exits_with(mut self, code: i32) -> String {
        let mut out = String::new();
        eventually(self.child.stdout.take().unwrap().read_to_string(&mut out)).await.unwrap();
        let status = eventually(self.child.wait()).await.unwrap();
        while self.log.changed().await.is_ok() {}
        let said = self.log.borrow().clone() + &out;
        assert_eq!(status.code(), Some(code), "{said}");
        said
    }
}

#[track_caller]
pub fn assert_says(said: &str, words: &str) {
    assert!(said.contains(words), "no `{words}` in:\n{said}");
}
