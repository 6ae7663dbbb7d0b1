//! What `learner init` can write: each environment's own starter, and two for environments that others serve.

use troupe_env_server::KINDS;
use troupe_environment::Starter;

const SERVED: [(&str, Starter); 2] = [
    (
        "python",
        Starter {
            purpose: "Play your Python environment, or your TRL reward functions",
            first: Some("name your file in `python` under [env]; see docs/guides/python.md."),
            run_file: include_str!("python.toml"),
        },
    ),
    (
        "remote",
        Starter {
            purpose: "Play whatever your env-servers serve",
            first: Some("start `env-server --config ITS_RUN.toml`, and put its address in `urls` under [env]."),
            run_file: include_str!("remote.toml"),
        },
    ),
];

/// Each with its name. Those for the user's own tasks come first.
pub(super) fn all() -> Vec<(&'static str, Starter)> {
    let mut all: Vec<_> = KINDS.iter().map(|kind| (kind.name, kind.starter)).chain(SERVED).collect();
    all.sort_by_key(|(_, starter)| starter.first.is_none());
    all
}
