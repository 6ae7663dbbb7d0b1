//! What the environments' tests share.

use std::{fs, sync::Arc};

use troupe_proto::{Baseline, Reply, Task};
use troupe_settings::RunFile;

use crate::{
    Environment,
    registry::Builder,
    rollout::{Rollout, held_out, play, play_baseline},
};

/// An environment, or the message that refuses its input.
pub(crate) type Loaded = Result<Arc<dyn Environment>, String>;

/// What `build` makes of these `[env.options]`.
pub(crate) fn load(build: Builder, options: &str) -> Loaded {
    load_beside(build, "", options, &[])
}

/// The same, from a run file that starts with `settings` and lies beside `files`.
pub(crate) fn load_beside(build: Builder, settings: &str, options: &str, files: &[(&str, &[u8])]) -> Loaded {
    let folder = tempfile::tempdir().unwrap();
    let run = format!("{settings}\n[env.options]\n{options}");
    for (name, bytes) in files.iter().chain(&[("run.toml", run.as_bytes())]) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    RunFile::load(&folder.path().join("run.toml"), [], &[]).and_then(|run| build(&run)).map_err(|error| error.0)
}

/// Gives `replies`, and then stops as a limit would.
pub(crate) async fn script(env: &dyn Environment, task: &Task, replies: impl IntoIterator<Item = Reply>) -> Rollout {
    let mut replies = replies.into_iter();
    play(env, task, |_, _| replies.next()).await.unwrap()
}

/// [`script`] for replies of plain text.
pub(crate) async fn say(env: &dyn Environment, task: &Task, texts: impl IntoIterator<Item: AsRef<str>>) -> Rollout {
    script(env, task, texts.into_iter().map(|text| Reply::text(text.as_ref()))).await
}

/// The mean return of `policy` on the first `tasks` held-out tasks. Each rollout is shown to `check`.
pub(crate) async fn mean_return(
    env: &dyn Environment,
    scenario: &str,
    policy: Baseline,
    tasks: u64,
    check: impl Fn(&Rollout),
) -> f64 {
    let mut sum = 0.0;
    for seed in 0..tasks {
        let rollout = play_baseline(env, &held_out(scenario, seed), policy).await.unwrap();
        check(&rollout);
        sum += rollout.total();
    }
    sum / tasks as f64
}
