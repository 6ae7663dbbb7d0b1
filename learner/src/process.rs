//! How the learner's process uses the machine: its device and its threads.

use tracing::warn;
use troupe_input::InputError;
use troupe_settings::{Device, RunFile};
use troupe_torch::Hardware;

/// The device that the settings ask for. A GPU that is asked for and absent is an error, never a quiet CPU run.
pub(crate) fn choose_hardware(run: &RunFile) -> Result<Hardware, InputError> {
    let hardware = match run.settings.device {
        Device::Auto => Hardware::best().inspect(|found| {
            if found.gpu.is_none() && Hardware::has_driver() {
                warn!("this machine seems to have a GPU, but the run is on the CPU: {}", Hardware::why_no_cuda());
            }
        }),
        Device::Cpu => Ok(Hardware::cpu()),
        Device::Cuda(index) => Hardware::cuda(index),
    };
    hardware.map_err(|problem| run.error("device", problem))
}

/// Threads for libtorch, and for each local actor. Spinning pools that fight over a core are several times slower,
/// so they split the budget when they run at once, and each has all of it when they take turns.
pub(crate) fn split_threads(budget: usize, local_actors: usize, overlapping: bool) -> (usize, usize) {
    if overlapping && local_actors > 0 {
        (budget.div_ceil(2), (budget / 2 / local_actors).max(1))
    } else {
        (budget, (budget / local_actors.max(1)).max(1))
    }
}
