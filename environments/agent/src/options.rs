//! The agent's `[env.options]`. `make reference` copies their doc comments to `docs/guides/your-agent.md`.

use std::path::PathBuf;

use troupe_input::InputError;
use troupe_settings::RunFile;

use crate::{CRASH, reward};

troupe_rows::options! {
    /// The program and its arguments, with no shell. It is [not sandboxed](guides/your-agent.md#what-it-can-reach).
    /// Required.
    command: Vec<String> = Vec::new(),
    /// Where it runs.
    /// Default: the run file's folder.
    folder: PathBuf = ".".into(),
    /// The names of the rewards that it prints, which `env.reward_weights` needs. `[]` leaves the rewards to
    /// [a judge or a scorer](guides/scorers.md).
    /// Default: any.
    rewards: Option<Vec<String>> = None,
    /// What an episode earns if [the model's replies kill it](guides/your-agent.md#if-it-dies).
    /// Default: it ranks last.
    crash_reward: Option<f64> = None,
    /// How many may run at once on each env-server. The others wait.
    /// Default: no limit.
    #[schemars(range(min = 1))]
    max_episodes: Option<u32> = None,
    /// Stands for the command and its script, when a resume compares them.
    /// Default: their hash, which is logged.
    version: Option<String> = None,
}

impl Options {
    pub fn read(run: &RunFile) -> Result<Self, InputError> {
        let wrong = |name: &str, problem: &str| Err(run.error(&format!("env.options.{name}"), problem));
        let example = r#"list the program and each argument, as in ["python", "my_agent.py"]"#;
        if run.settings.env.options.get("command").is_some_and(toml::Value::is_str) {
            return wrong("command", example);
        }
        let mut options: Self = run.env_options()?;
        if options.command.first().is_none_or(String::is_empty) {
            return wrong("command", &format!("this setting is required: {example}"));
        }
        options.splits().check(run)?;
        options.folder = run.resolve("env.options.folder", &options.folder);
        let is_unlisted =
            |name: &&String| options.rewards.is_none() && ![reward::PLAIN, CRASH].contains(&name.as_str());
        let unlisted = run.settings.env.reward_weights.keys().find(is_unlisted);
        if !options.folder.is_dir() {
            wrong("folder", &format!("there is no folder {}", options.folder.display()))
        } else if options.rewards.as_ref().is_some_and(Vec::is_empty) && !run.settings.has_scorers() {
            wrong("rewards", "with none, nothing gives a reward; leave this out, or add [judge] or [scorer]")
        } else if let Some(name) = unlisted.filter(|_| !run.settings.has_scorers()) {
            wrong("rewards", &format!("`{name}` has a weight, so list here each reward that the program prints"))
        } else if options.crash_reward.is_some_and(|reward| !reward.is_finite()) {
            wrong("crash_reward", "must be a finite number")
        } else if options.max_episodes == Some(0) {
            wrong("max_episodes", "must be at least 1")
        } else {
            Ok(options)
        }
    }
}
