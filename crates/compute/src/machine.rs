//! How the learner's process uses the machine: its devices and its threads.

use tracing::warn;
use troupe_cuda::Gpu;
use troupe_input::InputError;
use troupe_settings::{Devices, RunFile, Settings};
use troupe_torch::Hardware;

/// `auto` leaves a GPU alone if it has less than this share of the first one's free memory. Every replica takes the
/// micro-batches and the context of the smallest.
const LEAST_MEMORY: f64 = 0.9;

/// The devices of a run. One may be in both lists, and neither is empty.
#[derive(Clone, Debug)]
pub struct Places {
    /// Each holds a replica. The first has the optimizer too.
    pub training: Vec<Hardware>,
    /// Those of the local actors.
    pub sampling: Vec<Hardware>,
}

impl Places {
    /// The CPU alone.
    pub fn cpu() -> Self {
        Self { training: vec![Hardware::cpu()], sampling: vec![Hardware::cpu()] }
    }

    /// Those that the settings ask for. A GPU that is asked for and absent is an error, never a quiet CPU run.
    pub fn choose(run: &RunFile) -> Result<Self, InputError> {
        let sampling = named(&run.settings.actor.device).map_err(|problem| run.error("actor.device", problem))?;
        let training = match &run.settings.device {
            Devices::Auto => all_but(&sampling),
            devices => named(devices),
        };
        let training = training.map_err(|problem| run.error("device", problem))?;
        let sampling = if sampling.is_empty() { training.clone() } else { sampling };
        let problem = match [&training, &sampling].map(|devices| devices[0].gpu.is_some()) {
            [true, false] => "the learner is on a GPU. To sample on the CPU, set actor.backend = \"cpu\" instead",
            [false, true] => "the learner is on the CPU. To sample on a GPU, start `actor --device cuda` instead",
            _ => return Ok(Self { training, sampling }),
        };
        Err(run.error("actor.device", problem))
    }

    /// Whether they are GPUs.
    pub fn on_gpu(&self) -> bool {
        self.training[0].gpu.is_some()
    }

    /// Whether some device samples and does not train.
    pub fn are_apart(&self) -> bool {
        self.sampling.iter().any(|hardware| !is_among(hardware, &self.training))
    }

    /// What `device` would be, to choose the same again.
    pub fn setting(&self) -> Devices {
        let indices = self.training.iter().map(|hardware| hardware.index).collect();
        if self.on_gpu() { Devices::Cuda(indices) } else { Devices::Cpu(indices) }
    }
}

/// The first device that the settings ask for.
pub fn choose_one(run: &RunFile) -> Result<Hardware, InputError> {
    let hardware = match &run.settings.device {
        Devices::Auto => best(),
        Devices::Cpu(_) => Ok(Hardware::cpu()),
        Devices::Cuda(indices) => Hardware::cuda(indices[0]),
    };
    hardware.map_err(|problem| run.error("device", problem))
}

pub(crate) fn is_among(hardware: &Hardware, others: &[Hardware]) -> bool {
    others.iter().any(|other| other.index == hardware.index)
}

/// None for `auto`.
fn named(devices: &Devices) -> Result<Vec<Hardware>, String> {
    match devices {
        Devices::Auto => Ok(Vec::new()),
        Devices::Cpu(indices) => Ok(indices.iter().map(|&index| Hardware { index, ..Hardware::cpu() }).collect()),
        Devices::Cuda(indices) => indices.iter().copied().map(Hardware::cuda).collect(),
    }
}

fn best() -> Result<Hardware, String> {
    Hardware::best().inspect(|found| {
        if found.gpu.is_none() && Hardware::has_driver() {
            warn!("this machine seems to have a GPU, but the run is on the CPU: {}", Hardware::why_no_cuda());
        }
    })
}

/// Every GPU that is as good as the first, but for those `taken` for sampling if that leaves any.
fn all_but(taken: &[Hardware]) -> Result<Vec<Hardware>, String> {
    let first = best()?;
    let names = if first.gpu.is_some() { Gpu::names().map_err(|error| error.to_string())? } else { Vec::new() };
    let mut left = names.iter().enumerate().filter(|(index, _)| taken.iter().all(|it| it.index != *index));
    let Some((index, _)) = left.next() else { return Ok(vec![first]) };
    let first = if index == first.index { first } else { Hardware::cuda(index)? };
    let has_room = |other: &Hardware| other.memory >= first.memory.map(|bytes| (LEAST_MEMORY * bytes as f64) as usize);
    let like_first = |(index, name): (usize, &String)| {
        let reason = match (*name == first.name).then(|| Hardware::cuda(index)) {
            Some(Ok(other)) if has_room(&other) => return Some(other),
            Some(Ok(_)) => "another process holds some of its memory".into(),
            Some(Err(problem)) => problem,
            None => format!("a step would wait for the slower of {name} and {}", first.name),
        };
        warn!("cuda:{index} is left out, since {reason}. To use it, name it in `device` or `actor.device`");
        None
    };
    Ok([first.clone()].into_iter().chain(left.filter_map(like_first)).collect())
}

/// Threads for libtorch on each replica, and for each local actor. Spinning pools that fight over a core are several
/// times slower, so they split the budget when they run at once, and each has all of it when they take turns.
pub fn split_threads(settings: &Settings, local_actors: usize) -> (usize, usize) {
    let budget = settings.threads.unwrap_or(1);
    let overlapping = settings.device.is_cpu() && settings.train.max_staleness > Some(0) && local_actors > 0;
    let (training, sampling) = if overlapping { (budget.div_ceil(2), budget / 2) } else { (budget, budget) };
    let replicas = if let Devices::Cpu(indices) = &settings.device { indices.len() } else { 1 };
    ((training / replicas).max(1), (sampling / local_actors.max(1)).max(1))
}
