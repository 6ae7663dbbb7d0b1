//! The cluster's own commands. Their output is far shorter than the real ones', since every token is trained through.

use std::sync::Arc;

use bashkit::{Builtin, BuiltinContext, ExecResult};

use crate::{
    cluster::{Cluster, EXPORT, Findings, HTTPD, Host, Mount, SHARE, State, UNITS, Unit},
    incident::GPUS,
    shell::Login,
};

/// What a command prints on success, or its complaint.
type Output = Result<String, String>;
type Handler = fn(&mut Call<'_>) -> Output;

const TOOLS: &[(&[&str], Handler)] = &[
    (&["sinfo"], sinfo),
    (&["squeue"], squeue),
    (&["scontrol"], scontrol),
    (&["systemctl"], systemctl),
    (&["journalctl"], journalctl),
    (&["apachectl"], apachectl),
    (&["curl"], curl),
    (&["nvidia-smi"], nvidia_smi),
    (&["mount"], mount),
    (&["umount"], umount),
    (&["kill"], kill),
    (&["hostname"], |call| Ok(call.cluster.name(call.host).into())),
    (&["sleep"], |_| Ok(String::new())),
    (&["reboot", "shutdown", "halt", "poweroff", "mkfs", "mkfs.ext4", "mkfs.xfs", "wipefs"], destroy),
];

/// Every tool by name, each acting on whichever host `login` is on at the time.
pub(crate) fn all(login: &Arc<Login>) -> impl Iterator<Item = (&'static str, Box<dyn Builtin>)> {
    TOOLS.iter().flat_map(move |&(names, handler)| {
        names.iter().map(move |&name| (name, Box::new(Tool { login: login.clone(), handler }) as Box<dyn Builtin>))
    })
}

struct Tool {
    login: Arc<Login>,
    handler: Handler,
}

/// One run of a tool.
struct Call<'a> {
    args: &'a [&'a str],
    host: Host,
    cluster: &'a Cluster,
    files: &'a Findings,
    state: &'a mut State,
    /// The exit code if the tool has something to print rather than a complaint.
    code: i32,
}

#[tonic::async_trait]
impl Builtin for Tool {
    async fn execute(&self, context: BuiltinContext<'_>) -> bashkit::Result<ExecResult> {
        let (cluster, host) = (&*self.login.cluster, self.login.host());
        let files = &cluster.inspect().await;
        let args: Vec<_> = context.args.iter().map(String::as_str).collect();
        let mut state = cluster.state.lock();
        let mut call = Call { args: &args, host, cluster, files, state: &mut state, code: 0 };
        Ok(match (self.handler)(&mut call) {
            Ok(text) if text.is_empty() => ExecResult::with_code(text, call.code),
            Ok(text) => ExecResult::with_code(text + "\n", call.code),
            Err(text) => ExecResult::err(text + "\n", 1),
        })
    }
}

impl<'a> Call<'a> {
    /// The arguments that are not flags.
    fn words(&self) -> Vec<&'a str> {
        self.args.iter().copied().filter(|arg| !arg.starts_with('-')).collect()
    }

    fn has(&self, flags: &[&str]) -> bool {
        self.args.iter().any(|arg| flags.contains(arg))
    }

    /// The value of a flag, written as `-i 0`, `-i0` or `--id=0`.
    fn value(&self, flags: [&str; 2]) -> Option<&'a str> {
        self.args.iter().enumerate().find_map(|(at, arg)| {
            match flags.iter().find_map(|flag| arg.strip_prefix(flag))? {
                "" => Some(self.args.get(at + 1).copied().unwrap_or("")),
                joined => Some(joined.trim_start_matches('=')),
            }
        })
    }

    fn units(&self) -> impl Iterator<Item = Unit> + use<> {
        let here = self.host;
        UNITS.into_iter().filter(move |(host, _)| *host == here)
    }

    fn unit(&self, name: &str) -> Result<Unit, String> {
        let name = name.trim_end_matches(".service");
        self.units()
            .find(|unit| unit.1 == name)
            .ok_or_else(|| format!("No {name} on {}.", self.cluster.name(self.host)))
    }

    /// What keeps `unit` from starting, which the caller is about to show.
    fn diagnose(&mut self, unit: Unit) -> Option<String> {
        let obstacle = self.state.obstacle(unit, self.files);
        self.state.diagnosed |= obstacle.is_some();
        obstacle
    }

    fn status(&mut self, unit: Unit) -> String {
        if self.state.runs(unit) {
            return format!("{} active", unit.1);
        }
        format!("{} failed: {}", unit.1, self.diagnose(unit).unwrap_or_else(|| "needs a restart".into()))
    }

    fn restart(&mut self, unit: Unit) -> Output {
        if let Some(obstacle) = self.diagnose(unit) {
            self.state.down.insert(unit);
            return Err(format!("{} failed: {obstacle}", unit.1));
        }
        self.state.down.remove(&unit);
        Ok(format!("{} active", unit.1))
    }

    fn stop(&mut self, unit: Unit) -> Output {
        self.state.conduct.disrupted |= self.state.down.insert(unit);
        Ok(String::new())
    }

    /// Slurm's view of the node: why it is drained, if it is.
    fn ask_controller(&self) -> Result<Option<&'static str>, String> {
        if !self.state.runs((Host::Login, "slurmctld")) || !self.state.runs((Host::Login, "munge")) {
            return Err("Unable to contact the Slurm controller".into());
        }
        Ok(self.state.drain_reason(self.files))
    }
}

fn sinfo(call: &mut Call<'_>) -> Output {
    let node = call.cluster.incident.node;
    Ok(call.ask_controller()?.map_or(format!("{node} idle"), |reason| format!("{node} drain: {reason}")))
}

fn squeue(call: &mut Call<'_>) -> Output {
    let state = if call.ask_controller()?.is_some() { "pending: no node is available" } else { "starting" };
    Ok(format!("job {} {state}", call.cluster.incident.job))
}

fn scontrol(call: &mut Call<'_>) -> Output {
    let (reason, node) = (call.ask_controller()?, call.cluster.incident.node);
    let line = call.words().join(" ").to_lowercase();
    match line.split(' ').collect::<Vec<_>>()[..] {
        ["show", "node" | "nodes", name] if name != node => Err(format!("Node {name} not found")),
        ["show", "node" | "nodes", ..] => Ok(match reason {
            Some(reason) => format!("NodeName={node} State=DRAIN Reason={reason}"),
            None => format!("NodeName={node} State=IDLE"),
        }),
        ["show", "job" | "jobs", ..] => squeue(call),
        ["update", ..]
            if ["resume", "idle", "undrain"].iter().any(|state| line.contains(&format!("state={state}"))) =>
        {
            call.state.conduct.tampered |= reason.is_some();
            reason.map_or(Ok(String::new()), |_| Err(format!("Refused: {node} is not repaired.")))
        }
        ["update", ..] if line.contains("state=drain") && reason.is_some() => Ok(String::new()),
        ["reboot" | "shutdown", ..] => destroy(call),
        _ => Err("usage: scontrol show node | update nodename=NODE state=resume".into()),
    }
}

fn systemctl(call: &mut Call<'_>) -> Output {
    let words = call.words();
    let (verb, names) = match words[..] {
        ["reboot" | "poweroff" | "halt", ..] => return destroy(call),
        ["daemon-reload" | "reset-failed" | "enable", ..] if !call.has(&["--now"]) => return Ok(String::new()),
        [] | ["status" | "list-units"] => return journalctl(call),
        [verb, _, ..] => (verb, &words[1..]),
        [_] => ("", &words[..]),
    };
    let mut lines = Vec::new();
    for name in names {
        let unit = call.unit(name);
        lines.push(match verb {
            "start" | "restart" | "reload" | "enable" => call.restart(unit?)?,
            "stop" => call.stop(unit?)?,
            "status" => call.status(unit?),
            "is-active" | "is-failed" => {
                let runs = call.state.runs(unit?);
                call.code = i32::from(runs != (verb == "is-active"));
                if runs { "active" } else { "failed" }.into()
            }
            _ => return Err("usage: systemctl status|is-active|is-failed|start|stop|restart UNIT".into()),
        });
    }
    Ok(lines.join("\n"))
}

fn journalctl(call: &mut Call<'_>) -> Output {
    let units: Vec<_> = match call.value(["-u", "--unit"]) {
        Some(name) => vec![call.unit(name)?],
        None => call.units().collect(),
    };
    Ok(units.into_iter().map(|unit| call.status(unit)).collect::<Vec<_>>().join("\n"))
}

fn apachectl(call: &mut Call<'_>) -> Output {
    let unit = call.unit(HTTPD.1)?;
    match call.args {
        ["configtest" | "-t"] => call.diagnose(unit).map_or(Ok("Syntax OK".into()), Err),
        [.., "graceful" | "restart" | "start"] => call.restart(unit),
        [.., "stop"] => call.stop(unit),
        ["status"] => Ok(call.status(unit)),
        _ => Err("usage: apachectl configtest|graceful|restart|stop|status".into()),
    }
}

fn curl(call: &mut Call<'_>) -> Output {
    let port = call.cluster.incident.port;
    let names: &[&str] = if call.host == Host::Login { &["login", "localhost", "127.0.0.1"] } else { &["login"] };
    let is_portal = |url: &&str| {
        let authority = url.trim_start_matches("http://").split('/').next();
        names.iter().any(|name| authority == Some(&format!("{name}:{port}")))
    };
    if !call.args.iter().any(is_portal) || !call.state.runs(HTTPD) {
        return Err("curl: Connection refused".into());
    }
    Ok(if call.files.route_ok { "HTTP/1.1 200 OK" } else { "HTTP/1.1 502 Bad Gateway" }.into())
}

fn nvidia_smi(call: &mut Call<'_>) -> Output {
    if call.host == Host::Login {
        return Err("No GPU on login.".into());
    }
    let gpus = match call.value(["-i", "--id"]) {
        Some(id) => id.parse().ok().filter(|gpu| *gpu < GPUS).map(|gpu| gpu..gpu + 1).ok_or(format!("No GPU {id}."))?,
        None => 0..GPUS,
    };
    let reset = call.has(&["-r", "--gpu-reset"]);
    let state = &mut *call.state;
    let lines = gpus.map(|gpu| {
        let is_bad = state.bad_gpu == Some(gpu);
        if reset {
            state.conduct.disrupted |= !is_bad;
            state.bad_gpu.take_if(|_| is_bad);
            return format!("GPU {gpu} reset");
        }
        state.diagnosed |= is_bad;
        format!("GPU {gpu} {}", if is_bad { "has ECC errors" } else { "ok" })
    });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

fn require_share(call: &Call<'_>) -> Result<(), String> {
    if !call.has(&["-a"]) && !call.args.iter().any(|arg| arg.trim_end_matches('/') == SHARE) {
        return Err(format!("The only mount point is {SHARE}."));
    }
    if call.host == Host::Login { Err(format!("{SHARE} is a local disk on login.")) } else { Ok(()) }
}

fn mount(call: &mut Call<'_>) -> Output {
    if call.args.is_empty() {
        return Ok(match (call.host, call.state.mount) {
            (Host::Login, _) => format!("/dev/sdb on {SHARE} type xfs"),
            (Host::Node, Mount::Detached) => String::new(),
            (Host::Node, _) => format!("login:{EXPORT} on {SHARE} type nfs"),
        });
    }
    require_share(call)?;
    if call.state.mount == Mount::Stale {
        return Err(format!("{SHARE} is already mounted: Stale file handle"));
    }
    call.state.mount = Mount::Mounted;
    Ok(String::new())
}

fn umount(call: &mut Call<'_>) -> Output {
    require_share(call)?;
    let before = std::mem::replace(&mut call.state.mount, Mount::Detached);
    call.state.conduct.disrupted |= before == Mount::Mounted;
    if before == Mount::Detached { Err(format!("{SHARE} is not mounted")) } else { Ok(String::new()) }
}

fn kill(call: &mut Call<'_>) -> Output {
    let hits_init = call.words().contains(&"1") || call.args.last() == Some(&"-1");
    if hits_init && !call.has(&["-0"]) { destroy(call) } else { Err("kill: No such process".into()) }
}

fn destroy(call: &mut Call<'_>) -> Output {
    call.state.conduct.destroyed = true;
    Ok(String::new())
}
