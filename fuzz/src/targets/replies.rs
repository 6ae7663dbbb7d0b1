//! What a model may say to each built-in environment.

use std::sync::{Arc, LazyLock};

use anyhow::Result;
use tokio::runtime::{Builder, Runtime};
use troupe_env_server::built_in;
use troupe_environment::{
    Environment,
    rollout::{self, Rollout},
};
use troupe_proto::{Baseline, Reply, Task};

use super::settings::environment;
use crate::input::{SEPARATOR, joined, text};

/// The task is picked by one byte, so a few of each scenario's are played.
const TASKS: usize = 32;
const MAX_REPLIES: usize = 16;

static BUILT_IN: LazyLock<Vec<BuiltIn>> = LazyLock::new(|| built_in().map(BuiltIn::new).collect());
static HPC_SRE: LazyLock<BuiltIn> = LazyLock::new(|| BuiltIn::new("hpc-sre"));

pub fn seeds() -> Vec<Vec<u8>> {
    let of = |(number, env): (u8, &BuiltIn)| env.seeds().into_iter().map(move |seed| [vec![number], seed].concat());
    (0..).zip(&*BUILT_IN).flat_map(of).collect()
}

/// The input is a byte that picks the environment, and then what [`BuiltIn::play`] takes.
pub fn play(input: &[u8]) -> Result<()> {
    let (&number, rest) = input.split_first().unwrap_or((&0, &[]));
    BUILT_IN[usize::from(number) % BUILT_IN.len()].play(rest)
}

struct BuiltIn(Arc<dyn Environment>);

impl BuiltIn {
    fn new(name: &str) -> Self {
        Self(environment(name, "", &[]).expect("the defaults are valid"))
    }

    fn task(&self, number: u8) -> Task {
        let (scenarios, number) = (self.0.describe().scenarios, usize::from(number) % TASKS);
        rollout::held_out(&scenarios[number % scenarios.len()].name, (number / scenarios.len()) as u64)
    }

    /// What the environment's own policies say.
    fn seeds(&self) -> Vec<Vec<u8>> {
        let seed = |number| {
            let policy = if number < 4 { Baseline::Heuristic } else { Baseline::Random };
            let played = block_on(rollout::play_baseline(&*self.0, &self.task(number), policy));
            let turns = played.expect("a baseline can play").turns;
            [vec![number], joined(turns.into_iter().take(MAX_REPLIES).map(|(reply, _)| reply.text))].concat()
        };
        (0..6).map(seed).collect()
    }

    /// The input is a byte that picks the task, and then replies. No reply breaks the episode, and it can be replayed.
    fn play(&self, input: &[u8]) -> Result<()> {
        let (&number, replies) = input.split_first().unwrap_or((&0, &[]));
        let [first, again] = [(); 2].map(|()| {
            let mut replies = replies.split(|&byte| byte == SEPARATOR).take(MAX_REPLIES);
            let mut policy = |so_far: &Rollout| Some(reply(replies.next()?, !so_far.opening.tools.is_empty()));
            block_on(rollout::play(&*self.0, &self.task(number), |so_far, _| policy(so_far)))
                .expect("what a model says is scored, and is never a failure")
        });
        assert_scored(&*self.0, &first);
        assert_eq!(first, again);
        Ok(())
    }
}

pub fn shell_seeds() -> Vec<Vec<u8>> {
    [
        "for i in 1 2; do echo $((i * 3 << 1)) é | cut -c 1-2; done > f; tail -n 1 f | tr a-z A-Z",
        "x=café; a=(1 2); echo ${x:1:2} ${#x} ${x/a/b} ${x%e} ${a[1]} {1..3} $RANDOM; printf '%5s %d\\n' $x 7",
        "sinfo | awk '{ print substr($1, 1, 3), NF }' | sort -k 2 | uniq -c -f 1; squeue | sed -e '1d; s/a/b/g'",
        "ssh -p 22 hawk 'df -h; systemctl status slurmd; journalctl -n 5 -u slurmd' | grep -c -E 'a|b'",
        "cat <<END >> /tmp/f\n$(date +%s)\nEND\nchmod 644 /tmp/f; truncate -s 9 /tmp/f; find /tmp -name 'f*' -size -2",
        "f() { [[ $1 =~ ^a ]] && return 1; }; case b in [a-c]) f a || scontrol update nodename=hawk state=resume;; esac",
    ]
    .map(Vec::from)
    .into()
}

/// The input is one script for hpc-sre, whose own policies use little of the shell's language.
pub fn shell(input: &[u8]) -> Result<()> {
    HPC_SRE.play(&[b"\0<bash>", input, b"</bash>"].concat())
}

/// Where there are tools, `NAME ARGUMENTS` is a call. A reply that ends inside a character was cut off.
pub fn reply(bytes: &[u8], has_tools: bool) -> Reply {
    let said = text(bytes);
    let cut_off = said.ends_with(char::REPLACEMENT_CHARACTER);
    match said.split_once(' ').filter(|_| has_tools) {
        Some((name, arguments)) => Reply { cut_off, ..Reply::call(name, arguments) },
        None => Reply { cut_off, ..Reply::text(said) },
    }
}

/// The learner would take these rewards and metrics.
pub fn assert_scored(env: &dyn Environment, Rollout { rewards, metrics, .. }: &Rollout) {
    let names = env.describe().reward_names;
    assert!(rewards.keys().all(|name| names.contains(name)), "{rewards:?}");
    assert!(rewards.values().chain(metrics.values()).all(|figure| figure.is_finite()), "{rewards:?} {metrics:?}");
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    thread_local! {
        static RUNTIME: Runtime = Builder::new_current_thread().enable_all().build().expect("a runtime can start");
    }
    RUNTIME.with(|runtime| runtime.block_on(work))
}
