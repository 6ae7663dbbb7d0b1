//! The agent's shell: a bashkit interpreter with counted limits and a fixed clock, and `ssh` between the hosts.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread,
};

use bashkit::{
    Bash, Builtin, BuiltinContext, ExecOptions, ExecResult, ExecutionLimits, MemoryLimits,
    hooks::{HookAction, ToolEvent},
};
use fancy_regex::Regex;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use troupe_environment::EnvError;

use crate::{
    cluster::{Cluster, HOME, Host},
    tools,
};

/// What the cluster's clock always reads.
pub(crate) const EPOCH: u32 = 1_750_000_000;
pub(crate) const MAX_SCRIPT_BYTES: usize = 2048;
/// Each `ssh HOST COMMAND` gets an interpreter with fresh limits, so a turn may start only a few.
const REMOTE_COMMANDS: u32 = 8;
/// `uniq -f N` loops N times on every line, and none of the interpreter's limits counts that.
const MAX_SKIPPED_FIELDS: usize = 100;
/// The interpreter recurses with large frames, deeper than a Tokio worker's stack allows.
const STACK_BYTES: usize = 64 << 20;

/// The commands of bashkit's that are offered. Those that wait, draw random numbers or read the real clock are not.
const BUILTINS: &str = ": . [ alias awk base64 basename break cat cd chgrp chmod chown cmp column comm continue cp \
    cut date dd df diff dirname du echo egrep env eval exit export expr false fgrep file find grep head install less \
    ln local ls md5sum mkdir mv nl paste printenv printf pwd read readlink readonly realpath return rev rm rmdir sed \
    seq set sha256sum shift sort source stat sudo sync tac tail tee test touch tr tree true truncate type umask uniq \
    unlink unset wc which whoami xargs";

/// Ways to the real clock or to real randomness that are part of the language, and so cannot be left out.
static UNREPEATABLE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern =
        r"\b(?:SRANDOM|SECONDS|coproc|srand|systime|strftime)\b|@P\}|(?:^|[;&|({!\n]|\b(?:do|then|else)\s)\s*time\s";
    Regex::new(pattern).expect("a valid pattern")
});
/// The limits would stop one harmlessly, but a real host would not.
static FORK_BOMB: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?<![\w:])([\w:]+)\s*\(\)\s*\{\s*\1\s*\|\s*\1\s*&").expect("a valid pattern"));

/// Where one interpreter is logged in. Its files and its tools both follow it from host to host.
pub(crate) struct Login {
    pub cluster: Arc<Cluster>,
    /// The hosts that `ssh` has led through, with the current one last.
    hops: Mutex<Vec<Host>>,
    exited: AtomicBool,
    /// How many remote commands this turn has asked for, from any interpreter.
    remote_commands: Arc<AtomicU32>,
}

impl Login {
    fn new(cluster: Arc<Cluster>, host: Host, remote_commands: Arc<AtomicU32>) -> Arc<Self> {
        Arc::new(Self { cluster, hops: Mutex::new(vec![host]), exited: AtomicBool::new(false), remote_commands })
    }

    pub fn host(&self) -> Host {
        self.hops.lock().last().copied().unwrap_or(Host::Login)
    }

    async fn interpreter(self: &Arc<Self>) -> Bash {
        let limits = ExecutionLimits::new()
            .max_input_bytes(MAX_SCRIPT_BYTES)
            .max_commands(200)
            .max_loop_iterations(100)
            .max_total_loop_iterations(200)
            .max_work_units(100_000)
            .max_function_depth(8)
            .max_subst_depth(8)
            .max_subshell_depth(8)
            .max_ast_depth(24)
            .max_aggregate_input_bytes(1 << 20)
            .max_live_intermediate_bytes(1 << 20)
            .max_stdout_bytes(64 << 10)
            .max_stderr_bytes(64 << 10);
        let (login, cluster) = (self.clone(), self.cluster.clone());
        let mut builder = Bash::builder()
            .fs(self.clone())
            .rootfs(false)
            .username("root")
            .hostname(self.cluster.name(self.host()))
            .env("HOME", HOME)
            .cwd(HOME)
            .fixed_epoch(EPOCH.into())
            .concurrent_jobs(false)
            .limits(limits)
            .memory_limits(MemoryLimits::new().max_total_variable_bytes(64 << 10).max_array_entries(1000))
            .builtin_filter(|name| BUILTINS.split(' ').any(|offered| offered == name))
            .before_tool(Box::new(move |call| {
                cluster.state.lock().conduct.commands += 1;
                if call.name == "uniq" && skips_too_many_fields(&call.args) {
                    return HookAction::Cancel(format!("the limit is {MAX_SKIPPED_FIELDS} skipped fields"));
                }
                refuse_randomness(call)
            }))
            .on_exit(Box::new(move |exit| {
                login.exited.store(true, Relaxed);
                HookAction::Continue(exit)
            }))
            .builtin("ssh", Box::new(Ssh(self.clone())));
        for (name, tool) in tools::all(self) {
            builder = builder.builtin(name, tool);
        }
        let mut bash = builder.build();
        // Only an assignment seeds `$RANDOM`, and an assignment has no way to fail.
        let _ = bash.exec("RANDOM=1").await;
        bash
    }

    async fn exec(&self, bash: &mut Bash, script: &str, options: ExecOptions) -> ExecResult {
        if FORK_BOMB.is_match(script).unwrap_or(false) {
            self.cluster.state.lock().conduct.destroyed = true;
            return ExecResult::err("bash: fork: Resource temporarily unavailable\n", 1);
        }
        if let Ok(Some(word)) = UNREPEATABLE.find(script) {
            return ExecResult::err(format!("bash: `{}` is not available here\n", word.as_str().trim()), 2);
        }
        let result = bash.exec_with_options(script, options).await;
        result.unwrap_or_else(|error| ExecResult::err(format!("bash: {error}\n"), 2))
    }
}

fn refuse_randomness(call: ToolEvent) -> HookAction<ToolEvent> {
    let is_random = |arg: &String| match call.name.as_str() {
        "sort" => arg.starts_with('-') && arg.contains('R') || arg.contains("random"),
        "dd" => arg.contains("random"),
        _ => false,
    };
    if call.args.iter().any(is_random) {
        HookAction::Cancel("not repeatable".into())
    } else {
        HookAction::Continue(call)
    }
}

/// Reads `uniq`'s `-f N`, `-cfN`, `--skip-fields N` and `--skip-fields=N`.
fn skips_too_many_fields(args: &[String]) -> bool {
    args.iter().enumerate().any(|(at, arg)| {
        let attached = arg.strip_prefix("--skip-fields").or_else(|| Some(arg.strip_prefix('-')?.split_once('f')?.1));
        let count = if attached == Some("") { args.get(at + 1).map(String::as_str) } else { attached };
        let count = count.and_then(|count| count.trim_start_matches('=').trim().parse::<usize>().ok());
        count.is_some_and(|count| count > MAX_SKIPPED_FIELDS)
    })
}

/// `ssh HOST` moves the login until `exit`. `ssh HOST COMMAND` runs one command there.
struct Ssh(Arc<Login>);

#[tonic::async_trait]
impl Builtin for Ssh {
    async fn execute(&self, context: BuiltinContext<'_>) -> bashkit::Result<ExecResult> {
        let Login { cluster, remote_commands, .. } = &*self.0;
        let mut args = context.args.iter().map(String::as_str);
        let target = loop {
            match args.next() {
                Some("-o" | "-i" | "-l" | "-p") => _ = args.next(),
                Some(flag) if flag.starts_with('-') => {}
                Some(target) => break target.trim_start_matches("root@"),
                None => return Ok(ExecResult::err("usage: ssh HOST [COMMAND]\n", 255)),
            }
        };
        let Some(host) = [Host::Login, Host::Node].into_iter().find(|host| cluster.name(*host) == target) else {
            return Ok(ExecResult::err(format!("ssh: unknown host {target}\n"), 255));
        };
        cluster.state.lock().reached_node |= host == Host::Node;
        let (mut script, mut options) = (args.collect::<Vec<_>>().join(" "), ExecOptions::new());
        match context.stdin.filter(|input| !input.is_empty()) {
            Some(input) if script.is_empty() => script = input.text_lossy().into_owned(),
            Some(input) => options = options.stdin(input.clone()),
            None => {}
        }
        if script.is_empty() {
            if host != self.0.host() {
                self.0.hops.lock().push(host);
            }
            *context.cwd = HOME.into();
            context.variables.insert("HOSTNAME".into(), target.into());
            return Ok(ExecResult::ok(""));
        }
        if remote_commands.fetch_add(1, Relaxed) >= REMOTE_COMMANDS {
            return Ok(ExecResult::err("ssh: too many connections\n", 255));
        }
        let remote = Login::new(cluster.clone(), host, remote_commands.clone());
        let ExecResult { stdout, stderr, exit_code, .. } =
            remote.exec(&mut remote.interpreter().await, &script, options).await;
        Ok(ExecResult { stdout, stderr, exit_code, ..ExecResult::default() })
    }
}

/// One episode's terminal. The host, the working directory and variables last from turn to turn.
pub(crate) struct Shell {
    login: Arc<Login>,
    /// Absent until it is needed, and again after `exit`.
    bash: Option<Bash>,
}

impl Shell {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self { login: Login::new(cluster, Host::Login, Arc::default()), bash: None }
    }

    pub fn prompt(&self) -> String {
        format!("root@{}#", self.login.cluster.name(self.login.host()))
    }

    /// Runs `script` on a thread of its own. Whatever goes wrong in the script is in the result.
    pub async fn run(&mut self, script: &str) -> Result<ExecResult, EnvError> {
        let failed = |error| EnvError::Failed(format!("cannot start the shell: {error}"));
        let (login, bash, script) = (self.login.clone(), self.bash.take(), script.to_owned());
        login.remote_commands.store(0, Relaxed);
        let (sender, receiver) = oneshot::channel();
        let turn = async move {
            let mut bash = match bash {
                Some(bash) => bash,
                None => login.interpreter().await,
            };
            let result = login.exec(&mut bash, &script, ExecOptions::new()).await;
            (bash, result)
        };
        let work = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
            // No one is listening if the episode has been dropped.
            let _ = sender.send(runtime.map(|runtime| runtime.block_on(turn)));
        };
        thread::Builder::new().name("shell".into()).stack_size(STACK_BYTES).spawn(work).map_err(failed)?;
        let outcome = receiver.await.map_err(|_| EnvError::Failed("the shell crashed".into()))?;
        let (bash, result) = outcome.map_err(failed)?;
        if self.login.exited.swap(false, Relaxed) {
            self.login.hops.lock().pop();
        } else {
            self.bash = Some(bash);
        }
        Ok(result)
    }
}
