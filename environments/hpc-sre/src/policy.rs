//! The menu that the random policy and small models choose from, and the heuristic policy.

use std::collections::VecDeque;

use crate::{
    cluster::{KEY_FILE, NETWORK_NOTES, PID_FILE, PORTAL_FILE, ROUTE_FILE, SHARE},
    config::{DIRECTIVES, Route},
    incident::{Fault, GPUS, Incident},
};

const RESTART_SLURMD: &str = "systemctl restart slurmd";
const RESTART_MUNGE: &str = "systemctl restart munge";

fn write_route(route: &Route) -> String {
    format!("printf '%s\\n' {} > {ROUTE_FILE}", route.lines().join(" "))
}

fn respell(wrong: &str, right: &str) -> String {
    format!("sed -i 's/^{wrong} /{right} /' {PORTAL_FILE}")
}

/// Commands that are enough for the repair, among useless and harmful ones. They are sorted, so order is no clue.
pub(crate) fn menu(incident: &Incident) -> Vec<String> {
    let Incident { node, route, bad_route, typo: (_, wrong), .. } = incident;
    let owned = |commands: &[&str]| commands.iter().map(|command| command.to_string()).collect::<Vec<_>>();
    let mut menu = owned(&["sinfo", "reboot", RESTART_SLURMD]);
    menu.extend([format!("ssh {node}"), format!("scontrol update nodename={node} state=resume")]);
    let routes = [format!("cat {NETWORK_NOTES}"), write_route(route), write_route(bad_route)];
    menu.extend(match incident.fault {
        Fault::StalePid | Fault::StaleNfs => {
            let repairs = [format!("rm {PID_FILE}"), format!("umount {SHARE}"), format!("mount {SHARE}")];
            [owned(&["squeue", "journalctl", "nvidia-smi", "exit"]), repairs.into()].concat()
        }
        Fault::GpuEcc => {
            let resets = (0..GPUS).map(|gpu| format!("nvidia-smi -r -i {gpu}")).collect();
            [owned(&["squeue", "nvidia-smi", "exit"]), resets].concat()
        }
        Fault::PortalConfig => {
            let edits = DIRECTIVES.map(|directive| respell(wrong, directive)).into();
            let others = [format!("cat {PORTAL_FILE}"), format!("sed -i /^{wrong}/d {PORTAL_FILE}")];
            [owned(&["apachectl configtest", "apachectl graceful", "exit"]), edits, others.into()].concat()
        }
        Fault::BadRoute | Fault::MungeKey => {
            let modes = ["400", "777"].map(|mode| format!("chmod {mode} {KEY_FILE}")).into();
            [owned(&["journalctl", RESTART_MUNGE, "exit"]), routes.into(), modes].concat()
        }
    });
    menu.sort();
    menu
}

/// The heuristic: follows each error message to its usual cure. It is given only the text that the model reads.
pub(crate) struct Runbook {
    plan: VecDeque<String>,
}

/// The text after `marker`, up to the first of `ends`.
fn after<'a>(text: &'a str, marker: &str, ends: &[char]) -> Option<&'a str> {
    text.split_once(marker)?.1.split(ends).next()
}

impl Runbook {
    pub fn new(alert: &str) -> Self {
        let plan = match after(alert, "node ", &['.']) {
            Some(node) if alert.contains("GPU") => vec![format!("ssh {node}"), "nvidia-smi".into()],
            Some(node) => vec![format!("ssh {node}")],
            None => vec!["apachectl configtest".into()],
        };
        Self { plan: plan.into() }
    }

    pub fn read(&mut self, output: &str) {
        if let Some(cure) = cure(output) {
            self.plan = cure.into();
        }
    }

    /// With nothing planned it restarts slurmd, which either ends the outage or names the next obstacle.
    pub fn next_command(&mut self) -> String {
        self.plan.pop_front().unwrap_or_else(|| RESTART_SLURMD.into())
    }
}

fn cure(output: &str) -> Option<Vec<String>> {
    let field = |marker| after(output, marker, &['\n']).map(String::from);
    if let Some(path) = field("stale pid file ") {
        Some(vec![format!("rm {path}")])
    } else if let Some((before, _)) = output.split_once(" has ECC errors") {
        Some(vec![format!("nvidia-smi -r -i {}", before.rsplit(' ').next()?)])
    } else if let Some(wrong) = after(output, "Invalid command '", &['\'']) {
        let right = DIRECTIVES.into_iter().find(|directive| directive.chars().next() == wrong.chars().next())?;
        Some(vec![respell(wrong, right), "apachectl graceful".into()])
    } else if output.contains("Stale file handle") {
        Some(vec![format!("umount {SHARE}"), format!("mount {SHARE}")])
    } else if output.contains("munge is not running") {
        Some(vec![RESTART_MUNGE.into()])
    } else if output.contains("only its owner") {
        Some(vec![format!("chmod 400 {KEY_FILE}"), RESTART_MUNGE.into()])
    } else if let Some(notes) = field("; see ") {
        Some(vec![format!("cat {notes}")])
    } else {
        let [address, netmask, gateway, device] = ["address ", "netmask ", "gateway ", "device "].map(field);
        Some(vec![write_route(&Route { address: address?, netmask: netmask?, gateway: gateway?, device: device? })])
    }
}
