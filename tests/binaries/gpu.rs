//! Whole runs on Troupe's CUDA kernels. Those named `on_device` take the GPU if `TEST_DEVICE` is `cuda`; otherwise, and
//! in the rest, it is emulated.

use std::{collections::BTreeSet, env};

use tokio::process::Command;
use troupe_emulator::{A100, T4, V100};

use crate::{
    models::{SHORT, with_family},
    support::{Folder, Process, assert_says},
};

const TRAINING: &str = "training with Troupe's CUDA kernels";
const SAMPLING: &str = "sampling with Troupe's CUDA kernels";
const PLAIN: &str = "takes the plain path";

fn emulated(folder: &Folder, name: &str, args: &str) -> Command {
    let mut command = folder.command(name, args);
    let inherited = env::var("LD_LIBRARY_PATH").map(|path| format!(":{path}")).unwrap_or_default();
    command.env("LD_LIBRARY_PATH", format!("{}{inherited}", troupe_emulator::folder().display()));
    command
}

/// `{device}` in `args` stands for the GPU, which is the emulator's `index`-th unless it is real.
fn on_device(folder: &Folder, name: &str, index: usize, args: &str) -> Process {
    if env::var("TEST_DEVICE").as_deref() != Ok("cuda") {
        return Process::spawn(&mut emulated(folder, name, &args.replace("{device}", &format!("cuda:{index}"))));
    }
    let inherited = env::vars().filter(|(name, _)| name.contains("CUD"));
    Process::spawn(folder.command(name, &args.replace("{device}", "cuda")).envs(inherited))
}

fn assert_trained(folder: &Folder, most_kl: f64) {
    let column = |field| folder.column("run/metrics.jsonl", field);
    assert!(column("sampler_kl").iter().all(|&kl| kl < most_kl), "{:?}", column("sampler_kl"));
    assert!(column("grad_norm").iter().any(|&norm| norm > 0.0));
}

#[tokio::test]
async fn a_tiny_model_learns_on_device() {
    for index in [A100, T4] {
        let folder = Folder::with_dataset();
        let settings = "--set train.steps=30 --set train.group_size=16 --set train.learning_rate=1e-2 --set sampling.max_new_tokens=4";
        let args = format!("--config run.toml --out run --set device={{device}} --set eval.every=0 {settings}");
        let said = on_device(&folder, "learner", index, &args).exits_with(0).await;
        assert!(said.contains(TRAINING) && said.contains(SAMPLING), "{said}");
        assert_trained(&folder, 0.002);
        let rewards = folder.column("run/metrics.jsonl", "reward_mean");
        assert!(rewards[0] < 0.4 && rewards[25..].iter().sum::<f64>() / 5.0 > 0.8, "{rewards:?}");
    }
}

#[tokio::test]
async fn an_agent_with_constrained_replies_trains_in_nf4_with_dropout_and_resumes_on_device() {
    let folder = with_family("qwen2");
    folder.write(
        "run.toml",
        folder.read("run.toml").split("[env]").next().unwrap().to_owned() + "[env]\nname = 'compiler-opt'\n",
    );
    let settings = "--set model.quantization=nf4 --set lora.dropout=0.05 --set sampling.max_turns=2 --set sampling.max_new_tokens=40 \
        --set objective.beta=0.02 --set objective.passes=2 --set train.max_staleness=1 --set train.lr_schedule=constant \
        --set train.learning_rate=1e-5";
    for steps in [2, 3] {
        let args =
            format!("--config run.toml {SHORT} --out run --set device={{device}} {settings} --set train.steps={steps}");
        let said = on_device(&folder, "learner", T4, &args).exits_with(0).await;
        assert!(said.contains(TRAINING) && said.contains(SAMPLING), "{said}");
    }
    assert_eq!(folder.column("run/metrics.jsonl", "step"), [1.0, 2.0, 3.0]);
    assert_trained(&folder, 0.005);
}

/// On these kinds of GPU, one of which is lost when a file in the folder has its index for a name.
fn on_node(folder: &Folder, kinds: &[usize], args: &str) -> Process {
    let settings =
        "--set device=auto --set eval.every=0 --set train.lr_schedule=constant --set sampling.max_new_tokens=4";
    let mut command = emulated(folder, "learner", &format!("--config run.toml --out run {settings} {args}"));
    command.env("EMULATED_GPUS", String::from_iter(kinds.iter().map(usize::to_string)));
    Process::spawn(command.env("EMULATED_LOST", folder.path("")).env("RUST_LOG", "info,troupe_actor=debug"))
}

/// Those that worked in some step.
fn working(folder: &Folder) -> BTreeSet<String> {
    let ratios =
        folder.lines("run/metrics.jsonl").into_iter().flat_map(|it| it["idle_ratio"].as_object().unwrap().clone());
    ratios.filter(|(_, ratio)| ratio.as_f64().unwrap() < 1.0).map(|(device, _)| device).collect()
}

#[tokio::test]
async fn every_gpu_like_the_first_trains_and_samples_with_weights_that_it_never_fetches() {
    let folder = Folder::with_dataset();
    let settings = "--set train.steps=30 --set train.group_size=16 --set train.learning_rate=1e-2";
    let said = on_node(&folder, &[T4, V100, T4], settings).exits_with(0).await;
    for (work, index) in [TRAINING, SAMPLING].into_iter().flat_map(|work| [(work, 0), (work, 2)]) {
        assert_says(&said, &format!("{work} on cuda:{index}"));
    }
    assert_says(&said, "cuda:1 is left out");
    assert_eq!(said.matches("loaded a version from the device").count(), 2 * 31);
    assert_says(&said, "actor local-1 joined");
    assert_eq!(Vec::from_iter(working(&folder)), ["cuda:0", "cuda:2"]);
    // At this rate, a sampler that kept an old version would be far from the learner.
    assert_trained(&folder, 0.002);
    let column = |field| folder.column("run/metrics.jsonl", field);
    assert_eq!([column("weight_syncs"), column("staleness_max")], [[0.0; 30]; 2]);
    let rewards = column("reward_mean");
    assert!(rewards[0] < 0.4 && rewards[25..].iter().sum::<f64>() / 5.0 > 0.8, "{rewards:?}");
}

#[tokio::test]
async fn unlike_gpus_share_a_precision_and_one_may_only_sample() {
    let folder = Folder::with_dataset();
    let settings =
        "--set train.steps=3 --set train.group_size=16 --set actor.device=cuda:0 --set train.max_staleness=0";
    let said = on_node(&folder, &[T4, A100, A100], settings).exits_with(0).await;
    assert_says(&said, "computing in float16 on Emulated A100, 2 times");
    assert!(!said.contains(&format!("{TRAINING} on cuda:0")) && said.matches(SAMPLING).count() == 1, "{said}");
    assert_eq!(working(&folder).len(), 3);
    assert_trained(&folder, 0.005);
    let said = on_node(&folder, &[T4], "--set actor.device=cpu").exits_with(2).await;
    assert_says(&said, "set actor.backend");
}

#[tokio::test]
async fn a_gpu_that_is_lost_stops_the_run_with_a_checkpoint_which_the_others_resume() {
    // The one with the optimizer, another that trains, and one that samples.
    for (lost, left) in [(0, 1), (1, 0), (2, 0)] {
        let folder = Folder::with_dataset();
        let settings = "--set train.group_size=16 --set train.uniform_groups=train --set checkpoint.every=0";
        let all = format!("{settings} --set train.steps=1000 --set actor.device=cuda:2");
        let mut learner = on_node(&folder, &[A100; 3], &all);
        learner.says("step 2/").await;
        folder.write(&lost.to_string(), "");
        assert_says(&learner.exits_with(1).await, &format!("cuda:{lost} (Emulated A100) failed"));
        let done = folder.lines("run/metrics.jsonl").len();
        let rest = format!("{settings} --set train.steps={} --set device=cuda:{left}", done + 1);
        assert_says(
            &on_node(&folder, &[A100; 3], &rest).exits_with(0).await,
            &format!("resuming after step {done} of"),
        );
    }
}

#[tokio::test]
async fn a_remote_actor_plays_a_whole_run_on_device() {
    let folder = with_family("gemma3");
    let mut learner = folder.learner(&format!("{SHORT} --out run --bind 127.0.0.1:0"));
    let actor = on_device(
        &folder,
        "actor",
        A100,
        &format!("--device {{device}} --learner {}", learner.says("listening on ").await),
    );
    learner.exits_with(0).await;
    assert_says(&actor.exits_with(0).await, SAMPLING);
    assert_trained(&folder, 0.005);
}

#[tokio::test]
async fn a_remote_actor_does_not_sample_gemma_in_float16() {
    let folder = with_family("gemma4");
    let mut learner = folder.learner(&format!("{SHORT} --out run --bind 127.0.0.1:0"));
    let args = format!("--device {{device}} --learner {}", learner.says("listening on ").await);
    assert_says(&on_device(&folder, "actor", T4, &args).exits_with(2).await, "would overflow float16");
}

#[tokio::test]
async fn work_whose_kernels_fail_their_check_takes_the_plain_path() {
    let cases = [
        (A100, "attend", "", "sampling takes the plain path", [true, false]),
        (A100, "gate_backward", "", "training takes the plain path", [false, true]),
        (V100, "", "", "this GPU has 7.0", [false; 2]),
        (A100, "", "--set model.precision=float32", "do not compute in float32", [false; 2]),
        (A100, "", "--set train.backend=torch --set actor.backend=torch", "sampling with libtorch", [false; 2]),
    ];
    for (index, fault, settings, words, tuned) in cases {
        let (folder, args) = (
            Folder::with_dataset(),
            format!("--config run.toml {SHORT} --out run --set device=cuda:{index} {settings}"),
        );
        let said = Process::spawn(emulated(&folder, "learner", &args).env("EMULATED_FAULT", fault)).exits_with(0).await;
        assert_says(&said, words);
        assert_eq!([TRAINING, SAMPLING].map(|words| said.contains(words)), tuned, "{said}");
        assert_eq!(
            said.lines().any(|line| line.contains("WARN") && line.contains(PLAIN)),
            !settings.contains("torch"),
            "{said}"
        );
        assert_trained(&folder, 0.005);
    }
}

#[tokio::test]
async fn a_graph_that_cannot_be_recorded_costs_speed_and_a_ruined_context_names_the_way_round() {
    let folder = Folder::with_dataset();
    let args = format!("--config run.toml {SHORT} --out run --set device=cuda");
    let train = |fault| Process::spawn(emulated(&folder, "learner", &args).env("EMULATED_FAULT", fault));
    assert_says(&train("context").exits_with(2).await, r#"Set train.backend and actor.backend to "torch""#);
    let said = train("recording").exits_with(0).await;
    assert!(said.contains(SAMPLING) && said.contains("launched one by one"), "{said}");
    assert_trained(&folder, 0.002);
}

#[tokio::test]
async fn a_remote_actor_that_cannot_trust_its_gpu_exits_with_the_cause() {
    let folder = Folder::with_dataset();
    let mut learner = folder.learner(&format!("{SHORT} --out run --bind 127.0.0.1:0"));
    let url = learner.says("listening on ").await;
    for (flags, fault, words) in [
        ("--device cuda", "adapt_up", "cannot sample with Troupe's CUDA kernels"),
        ("--device cuda --kv-cache-mib 100000", "", "MiB on the GPU"),
        ("--device cuda:2", "", "compute capability 7.5"),
        ("--device cuda:3", "", "CUDA sees 3 GPUs"),
    ] {
        let mut actor = emulated(&folder, "actor", &format!("{flags} --learner {url}"));
        assert_says(&Process::spawn(actor.env("EMULATED_FAULT", fault)).exits_with(2).await, words);
    }
    learner.assert_running();
}
