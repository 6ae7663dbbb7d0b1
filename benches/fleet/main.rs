//! Measures the fleet with the real binaries, on loopback. Build them first:
//!
//! ```sh
//! make build && cargo bench --workspace --bench fleet [-- ledger|memory|weights|scaling|throng ...]
//! ```
//!
//! `--smoke` shrinks each to a few seconds, to see that it runs.
#![allow(clippy::unwrap_used)]

mod environment;
#[path = "../../tests/binaries/fleet/puppet.rs"]
mod puppet;
#[allow(dead_code)]
#[path = "../../tests/binaries/support.rs"]
mod support;
mod wide_model;

use std::{
    env, fs,
    time::{Duration, Instant},
};

use tokio::{task::JoinSet, time::sleep};
use tonic::Status;
use troupe_proto::{FetchWeightsRequest, RunStatus, learner_message::Message};

use self::{
    puppet::{Puppet, status_when},
    support::{Folder, Process, eventually},
};

const TABULAR: &str = "model.kind=tabular train.group_size=8 train.learning_rate=1e-5";

#[tokio::main]
async fn main() {
    let chosen: Vec<_> = env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let is_chosen = |name: &str| chosen.is_empty() || chosen.iter().any(|chosen| chosen == name);
    if is_chosen("ledger") {
        ledger(size(1000)).await;
    }
    if is_chosen("memory") {
        memory(false).await;
        memory(true).await;
    }
    if is_chosen("weights") {
        weights().await;
    }
    if is_chosen("scaling") {
        let (one, eight) = (episode_rate(1).await, episode_rate(8).await);
        println!(
            "scaling: {one:.1} episodes/s from one actor and {eight:.1} from eight, {:.2} times as many",
            eight / one
        );
    }
    if is_chosen("throng") {
        ledger(size(10_000)).await;
    }
}

/// `full`, or much less in a smoke run.
fn size(full: usize) -> usize {
    if env::args().any(|arg| arg == "--smoke") { full.div_ceil(20) } else { full }
}

/// A learner that runs until it is dropped.
struct Run {
    learner: Process,
    url: String,
    folder: Folder,
}

impl Run {
    async fn start(folder: Folder, settings: &str) -> Self {
        let settings =
            format!("train.steps=1000000 train.lr_schedule=constant eval.every=0 checkpoint.every=1000 {settings}");
        let flags: String = settings.split(' ').map(|setting| format!(" --set {setting}")).collect();
        let mut learner = folder.learner(&format!("--out out --bind 127.0.0.1:0{flags}"));
        Self { url: learner.says("listening on ").await, learner, folder }
    }

    async fn after_step(&self, step: u64) -> RunStatus {
        eventually(status_when(&self.url, |status| status.step >= step)).await
    }

    /// By how much a second `count` rises, once the run is under way, and the status at the end.
    async fn rate(&self, count: impl Fn(&RunStatus) -> u64) -> (f64, RunStatus) {
        let before = self.after_step(self.after_step(0).await.step + 2).await;
        let began = Instant::now();
        sleep(Duration::from_secs(size(10) as u64)).await;
        let after = self.after_step(0).await;
        ((count(&after) - count(&before)) as f64 / began.elapsed().as_secs_f64(), after)
    }

    /// Connects `count` light clients, and then sets them to work.
    async fn crowd(&self, count: usize) -> JoinSet<Result<(), Status>> {
        let mut puppets = Vec::new();
        for index in 0..count {
            puppets.push(Puppet::join(&self.url, &format!("light-{index}"), 8).await.unwrap());
        }
        puppets.into_iter().map(work).collect()
    }

    fn resident_mib(&self) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.learner.id())).unwrap();
        let kib = status.split_once("VmRSS:").and_then(|(_, rest)| rest.split_whitespace().next());
        kib.unwrap().parse::<f64>().unwrap() / 1024.0
    }
}

/// Fetches each lease's version, as an actor would, and answers.
async fn work(mut puppet: Puppet) -> Result<(), Status> {
    let mut held = Vec::new();
    loop {
        let Message::Lease(lease) = puppet.receive().await? else { continue };
        let hash = lease.version.clone().unwrap().hash;
        if hash != held {
            let request = FetchWeightsRequest { held: std::mem::replace(&mut held, hash.clone()), hash };
            // It fails if the lease has been revoked.
            if let Ok(mut chunks) = puppet.learner.fetch_weights(request).await {
                while let Ok(Some(_)) = chunks.get_mut().message().await {}
            }
        }
        puppet.answer(&lease, 0.0).await;
    }
}

/// Groups of eight a second, from their lease to their step and its logs.
async fn ledger(actors: usize) {
    let folder = Folder::with_environment(&environment::serve(Duration::ZERO).await);
    let run = Run::start(folder, &format!("{TABULAR} train.groups_per_step={}", (actors / 4).max(size(1000)))).await;
    let alone = run.resident_mib();
    let _crowd = run.crowd(actors).await;
    let (rate, status) = run.rate(|status| status.ledger.map_or(0, |ledger| ledger.queued + ledger.trained)).await;
    let (connected, deltas) = (status.actors.len(), status.weights.unwrap().deltas.unwrap());
    println!(
        "ledger: {rate:.0} groups/s with {connected} actors connected; the learner has {:.0} MiB, from {alone:.0}; \
         {} deltas encoded in {} steps, for {} fetches",
        run.resident_mib(),
        deltas.encoded,
        status.step,
        deltas.fetched
    );
}

/// The learner's memory over 10,000 steps, perhaps beside an actor that takes leases and never reads them.
async fn memory(stalled: bool) {
    let folder = Folder::with_environment(&environment::serve(Duration::ZERO).await);
    let run = Run::start(folder, &format!("{TABULAR} train.groups_per_step=2")).await;
    let _stalled = if stalled { Some(Puppet::join(&run.url, "stalled", 64).await.unwrap()) } else { None };
    let (_crowd, began) = (run.crowd(4).await, Instant::now());
    let mut readings = Vec::new();
    for step in [1000, 4000, 7000, 10_000].map(|step| size(step) as u64) {
        run.after_step(step).await;
        readings.push(format!("{:.1} MiB at step {step}", run.resident_mib()));
    }
    let company = if stalled { "with one stalled actor" } else { "with none stalled" };
    println!("memory, {company}: {}; {:.0} s in all", readings.join(", "), began.elapsed().as_secs_f64());
}

/// With no staleness, a step's `wait_seconds` runs from the end of the step before until a real actor has loaded that
/// version and played with it. The episodes are of one token, so they add little.
async fn weights() {
    let steps = 2 + size(10);
    let folder = Folder::with_environment(&environment::serve(Duration::ZERO).await);
    wide_model::write(&folder.path("model"));
    let settings =
        "lora.rank=16 train.max_staleness=0 train.learning_rate=1e-5 train.groups_per_step=1 sampling.max_new_tokens=1";
    let run = Run::start(folder, settings).await;
    let _actor = run.folder.start("actor", &format!("--learner {}", run.url));
    let weights = run.after_step(steps as u64).await.weights.unwrap();
    run.learner.kill().await;
    // The first step waits for the model too, and the second has a delta from zeros.
    let mut waits = run.folder.column("out/metrics.jsonl", "wait_seconds")[2..steps].to_vec();
    waits.sort_by(f64::total_cmp);
    println!(
        "weights: {:.1}M parameters are live and played in {:.3} s (median; at most {:.3}), as a delta of {:.1} MB",
        weights.bf16_bytes as f64 / 2e6,
        waits[waits.len() / 2],
        waits[waits.len() - 1],
        weights.deltas.unwrap().last_bytes as f64 / 1e6
    );
}

/// Episodes a second from real actors that each play eight at once, in an environment that takes 200 ms a turn.
async fn episode_rate(actors: usize) -> f64 {
    let folder = Folder::with_environment(&environment::serve(Duration::from_millis(200)).await);
    let run = Run::start(folder, &format!("{TABULAR} train.groups_per_step=8")).await;
    let start = |_| run.folder.start("actor", &format!("--learner {} --episodes 8", run.url));
    let _actors: Vec<_> = (0..actors).map(start).collect();
    eventually(status_when(&run.url, |status| status.actors.len() == actors)).await;
    run.rate(|status| status.actors.iter().map(|actor| actor.episodes).sum()).await.0
}
