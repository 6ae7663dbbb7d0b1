//! What a task's seed decides: the names and numbers of one cluster, and what is wrong with it.

use troupe_environment::Rng;
use troupe_proto::{Split, Task};

use crate::config::{DIRECTIVES, Route};

pub(crate) const GPUS: usize = 4;

/// The splits share no node, so a policy that has memorised host names fails on held-out tasks.
const TRAIN_NODES: [&str; 20] = [
    "oak", "ash", "pine", "fox", "owl", "bear", "wolf", "iron", "gold", "salt", "rain", "snow", "lake", "hill", "moon",
    "star", "rose", "corn", "bee", "sand",
];
const EVAL_NODES: [&str; 8] = ["elm", "deer", "hawk", "lime", "rock", "reed", "mint", "wind"];

/// A scenario's fault, easiest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Fault {
    StalePid,
    GpuEcc,
    PortalConfig,
    StaleNfs,
    BadRoute,
    MungeKey,
}

impl Fault {
    pub fn breaks_route(self) -> bool {
        matches!(self, Self::BadRoute | Self::MungeKey)
    }
}

/// One task. Every field is drawn for every fault; the fault decides which of the broken values are installed.
#[derive(Clone, Debug)]
pub(crate) struct Incident {
    pub fault: Fault,
    pub node: &'static str,
    pub job: usize,
    pub pid: usize,
    pub port: usize,
    pub key: String,
    pub loose_key_mode: u32,
    pub bad_gpu: usize,
    pub route: Route,
    pub bad_route: Route,
    /// A directive of the portal's configuration, and how it is misspelt.
    pub typo: (&'static str, String),
}

impl Incident {
    pub fn draw(fault: Fault, task: &Task) -> Self {
        let rng = &mut Rng::for_task(task);
        let nodes: &[&str] = if task.split() == Split::Eval { &EVAL_NODES } else { &TRAIN_NODES };
        let subnet = 1 + rng.below(99);
        let route = Route {
            address: format!("10.{subnet}.0.0"),
            netmask: (*rng.pick(&["255.255.0.0", "255.255.255.0"])).into(),
            gateway: format!("10.{subnet}.0.{}", 1 + rng.below(9)),
            device: "eth0".into(),
        };
        let mut bad_route = route.clone();
        let wrong_fields = 1 + rng.below(7);
        if wrong_fields & 1 != 0 {
            bad_route.netmask = "255.255.255.252".into();
        }
        if wrong_fields & 2 != 0 {
            bad_route.gateway = format!("10.{}.0.1", subnet + 1);
        }
        if wrong_fields & 4 != 0 {
            bad_route.device = format!("eth{}", 1 + rng.below(3));
        }
        let directive = *rng.pick(&DIRECTIVES);
        let mut misspelt = directive.to_owned();
        misspelt.remove(1 + rng.below(directive.len() - 1));
        Self {
            fault,
            node: rng.pick::<&str>(nodes),
            job: 100 + rng.below(900),
            pid: 200 + rng.below(800),
            port: 8080 + rng.below(10),
            key: format!("{:08x}\n", rng.below(1 << 31)),
            loose_key_mode: *rng.pick(&[0o644, 0o640, 0o666]),
            bad_gpu: rng.below(GPUS),
            route,
            bad_route,
            typo: (directive, misspelt),
        }
    }

    /// The symptom. Four faults share one, so it does not give away the repair.
    pub fn alert(&self) -> String {
        let Self { node, port, .. } = self;
        match self.fault {
            Fault::PortalConfig => format!("Alert: the Apache portal at http://login:{port} is down."),
            Fault::GpuEcc => format!("Alert: a GPU check failed on node {node}."),
            _ => format!("Alert: slurmd is down on node {node}."),
        }
    }
}
