//! Real processes under a seeded run of faults, against the same run undisturbed.
//!
//! `CHAOS_FAULTS` sets how many, and `CHAOS_SEED` which, in what order and with what pauses.

mod proxy;

use std::{collections::BTreeSet, env, fs, time::Duration};

use serde_json::Value;
use tokio::time::sleep;
use troupe_episode::seed;

use self::proxy::Proxy;
use crate::{
    scripted::{Answer, Scripted, by_length},
    support::{Folder, Process, eventually, reserve_address},
};

const ACTORS: usize = 3;
/// A constant rate, so that the last step can be chosen once the faults are over.
const SETTINGS: &str = "--set train.max_staleness=0 --set train.lr_schedule=constant --set eval.every=10";

#[derive(Clone, Copy, Debug)]
enum Target {
    Learner,
    EnvServer,
    Actor,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    /// Sends the signal, and starts the process again once it has ended.
    Restart(Target, &'static str),
    Freeze(Target),
    CutLearner,
    CutEnvServer,
}

/// Each kind once, in a new order every time round.
fn faults(seed: u64) -> impl Iterator<Item = Fault> {
    let of = |target| [Fault::Restart(target, "KILL"), Fault::Restart(target, "TERM"), Fault::Freeze(target)];
    let kinds = [Target::Learner, Target::EnvServer, Target::Actor].into_iter().flat_map(of);
    let kinds = kinds.chain([Fault::CutLearner, Fault::CutEnvServer]);
    (0..).flat_map(move |round| {
        let mut order: Vec<_> = kinds.clone().zip(0..).collect();
        order.sort_by_key(|&(_, place)| seed::derive("order", &[seed, round, place]));
        order.into_iter().map(|(fault, _)| fault)
    })
}

struct Troupe<'a> {
    folder: &'a Folder,
    /// The binary and flags of the learner, the env-server and each actor.
    commands: Vec<(&'static str, String)>,
    processes: Vec<Process>,
    to_learner: Proxy,
    to_env_server: Proxy,
}

impl<'a> Troupe<'a> {
    async fn start(folder: &'a Folder, learner_at: &str, env_at: &str) -> Self {
        let (to_learner, to_env_server) = (Proxy::to(learner_at).await, Proxy::to(env_at).await);
        let (learner, env) = (&to_learner.address, &to_env_server.address);
        let own = format!("--set env.urls={env} --set fleet.lease_seconds=1 --set checkpoint.every=3");
        let mut commands = vec![
            (
                "learner",
                format!("--config run.toml --out chaos --bind {learner_at} {SETTINGS} {own} --set train.steps=1000000"),
            ),
            ("env-server", format!("--config run.toml --bind {env_at} --learner {learner}")),
        ];
        commands
            .extend((1..=ACTORS).map(|n| ("actor", format!("--learner {learner} --threads 1 --episodes {}", 2 * n))));
        let processes = commands.iter().map(|(name, flags)| folder.start(name, flags)).collect();
        Self { folder, commands, processes, to_learner, to_env_server }
    }

    async fn suffer(&mut self, fault: Fault, luck: u64) {
        let index = |target| match target {
            Target::Learner => 0,
            Target::EnvServer => 1,
            Target::Actor => 2 + luck as usize % ACTORS,
        };
        match fault {
            Fault::Restart(target, signal) => {
                self.stop(index(target), signal).await;
                self.start_again(index(target));
            }
            // Some outlast a lease.
            Fault::Freeze(target) => {
                self.processes[index(target)].signal("STOP").await;
                sleep(Duration::from_millis(luck % 1800)).await;
                self.processes[index(target)].signal("CONT").await;
            }
            Fault::CutLearner => self.to_learner.cut(),
            Fault::CutEnvServer => self.to_env_server.cut(),
        }
        self.processes.iter_mut().for_each(Process::assert_running);
    }

    async fn stop(&mut self, index: usize, signal: &str) {
        let process = self.processes.remove(index);
        let is_orderly = signal == "TERM" && catches_sigterm(&process);
        process.signal(signal).await;
        if is_orderly {
            process.exits_with(if self.commands[index].0 == "learner" { 75 } else { 0 }).await;
        } else {
            process.ends().await;
        }
    }

    fn start_again(&mut self, index: usize) {
        let (name, flags) = &self.commands[index];
        self.processes.insert(index, self.folder.start(name, flags));
    }

    fn steps(&self) -> usize {
        fs::read_to_string(self.folder.path("chaos/metrics.jsonl")).map_or(0, |log| log.lines().count())
    }

    async fn advance(&mut self) {
        let before = self.steps();
        while self.steps() <= before {
            self.processes.iter_mut().for_each(Process::assert_running);
            sleep(Duration::from_millis(10)).await;
        }
    }

    /// Has the run end a few steps from now, and gives its last step.
    async fn finish(mut self) -> usize {
        self.stop(0, "TERM").await;
        let steps = self.steps() + 3;
        self.commands[0].1 = self.commands[0].1.replace("steps=1000000", &format!("steps={steps}"));
        self.start_again(0);
        for process in self.processes {
            process.exits_with(0).await;
        }
        steps
    }
}

/// A process that has only just started does not, and so dies with no exit code.
fn catches_sigterm(process: &Process) -> bool {
    const SIGTERM: u32 = 15;
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
    u64::from_str_radix(caught.trim(), 16).unwrap() & (1 << (SIGTERM - 1)) != 0
}

/// `fields` of every line of a file of both runs are equal.
fn assert_same(folder: &Folder, file: &str, fields: &[&str]) {
    let [chaos, steady] = ["chaos", "steady"].map(|run| {
        let pick = |line: Value| fields.iter().map(|&field| line.get(field).unwrap().clone()).collect::<Vec<_>>();
        folder.lines(&format!("{run}/{file}")).into_iter().map(pick).collect::<Vec<_>>()
    });
    chaos.iter().zip(&steady).for_each(|(chaos, steady)| assert_eq!(chaos, steady, "in {file}"));
    assert_eq!(chaos.len(), steady.len(), "in {file}");
}

#[tokio::test]
async fn faults_change_nothing() {
    let setting = |name, default| env::var(name).map_or(default, |value| value.parse::<u64>().unwrap());
    let (count, seed) = (setting("CHAOS_FAULTS", 22), setting("CHAOS_SEED", 0));
    let folder = Folder::with_dataset();
    let ((learner_at, _first), (env_at, _second)) = (reserve_address(), reserve_address());
    let mut troupe = Troupe::start(&folder, &learner_at, &env_at).await;
    for (number, fault) in (0..count).zip(faults(seed)) {
        let luck = |purpose| seed::derive(purpose, &[seed, number]);
        // Faults come in bursts of up to five, between which the run must get somewhere.
        if number % 5 == 0 || luck("burst") % 2 == 0 {
            eventually(troupe.advance()).await;
        }
        sleep(Duration::from_millis(luck("pause") % 60)).await;
        println!("fault {number}, after step {}: {fault:?}", troupe.steps());
        troupe.suffer(fault, luck("fault")).await;
    }
    eventually(troupe.advance()).await;
    let steps = troupe.finish().await;
    let lost: f64 = folder.column("chaos/ledger.jsonl", "attempts_failed").iter().sum();
    println!("{count} faults in {steps} steps, whose groups lost {lost} attempts");

    folder.train(&format!("--out steady {SETTINGS} --set train.steps={steps}")).await;
    assert!(folder.column("chaos/metrics.jsonl", "step").into_iter().eq((1..=steps).map(|step| step as f64)));
    let ledger = folder.lines("chaos/ledger.jsonl");
    let of_steps = ledger.iter().filter(|line| ["trained", "skipped"].contains(&line["fate"].as_str().unwrap()));
    assert_eq!(of_steps.map(|line| line["group"].to_string()).collect::<BTreeSet<_>>().len(), 2 * steps);
    assert_same(&folder, "ledger.jsonl", &["group", "task", "version", "fate"]);
    assert_same(&folder, "metrics.jsonl", &["step", "reward_mean", "loss", "grad_norm", "sampler_kl"]);
    assert_same(&folder, "eval.jsonl", &["step", "episodes", "reward_mean"]);
    for step in 1..=steps {
        assert_same(&folder, &format!("episodes/train-{step:06}.jsonl"), &["group", "episode", "turns", "advantage"]);
    }
    assert!(folder.adapter("chaos") == folder.adapter("steady"));
}

#[tokio::test]
async fn an_episode_that_loses_its_env_server_again_and_again_is_not_dropped() {
    let hanging = Scripted::serve(|call| if call.serial < 5 { Answer::Hang } else { by_length(&call) }).await;
    let link = Proxy::to(hanging.url.trim_start_matches("http://")).await;
    let folder = Folder::with_environment(&link.address);
    let learner = folder.learner("--out out --set actor.episodes=1 --set eval.every=0 --set train.steps=1");
    for _ in 0..5 {
        hanging.hangs().await;
        link.cut();
    }
    learner.exits_with(0).await;
    assert_eq!(folder.column("out/ledger.jsonl", "attempts_failed"), [5.0, 0.0]);
    assert_eq!(folder.column("out/metrics.jsonl", "groups_failed"), [0.0]);
}
