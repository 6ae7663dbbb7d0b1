//! What `learner init` chooses for each environment. A built-in one's settings are those of its `cpu.toml` in
//! `examples/`, with which a small model learns in minutes.

pub(super) struct Starter {
    pub name: &'static str,
    pub purpose: &'static str,
    /// What the user must do before the file will run.
    pub first: Option<&'static str>,
    /// Layers of `KEY = VALUE` lines, of which the last wins.
    settings: &'static [&'static str],
}

impl Starter {
    /// The value of `key` as it is to be written, with its comment if it has one.
    pub fn value(&self, key: &str) -> Option<&'static str> {
        let mut lines = [MODEL].iter().chain(self.settings).flat_map(|layer| layer.lines()).rev();
        lines.find_map(|line| line.trim().strip_prefix(key)?.strip_prefix(" = "))
    }
}

const MODEL: &str = r#"model.name = "HuggingFaceTB/SmolLM2-135M-Instruct" # small enough for a CPU"#;

const BUILT_IN: &str = r#"
    train.steps = 30
    train.groups_per_step = 2
    train.learning_rate = 5e-4
    train.lr_schedule = "constant"
    eval.every = 30
    eval.tasks = 60"#;

const YOUR_OWN: &str = "
    train.steps = 40
    train.learning_rate = 3e-4
    sampling.max_new_tokens = 64
    eval.every = 20
    eval.tasks = 100";

pub(super) const STARTERS: &[Starter] = &[
    Starter {
        name: "dataset",
        purpose: "Answer the rows of your JSONL, JSON or CSV file",
        first: Some(
            "fill in `train` under [env.options] with your file. If its fields are not called `prompt` and `answer`, \
             set `prompt_field` and `answer_field` too.",
        ),
        settings: &[
            YOUR_OWN,
            r#"env.name = "dataset"
            env.options.train = "" # FILL IN, such as "rows.jsonl""#,
        ],
    },
    Starter {
        name: "openenv",
        purpose: "Play your OpenEnv server",
        first: Some("start your server, and fill in `urls` under [env.options] with its address."),
        settings: &[
            YOUR_OWN,
            r#"env.name = "openenv"
            env.options.urls = [] # FILL IN, such as ["ws://127.0.0.1:8000"]"#,
        ],
    },
    Starter {
        name: "python",
        purpose: "Play your Python environment, or your TRL reward functions",
        first: Some("start `python -m troupe serve YOUR_FILE.py` (docs/guides/python.md). The learner waits for it."),
        settings: &[YOUR_OWN, r#"env.urls = ["http://127.0.0.1:50052"] # where `python -m troupe serve` listens"#],
    },
    Starter {
        name: "remote",
        purpose: "Play whatever your env-servers serve",
        first: Some("start `env-server --config ITS_RUN.toml`, and put its address in `urls` under [env]."),
        settings: &[YOUR_OWN, r#"env.urls = ["http://127.0.0.1:50052"] # where `env-server` listens by default"#],
    },
    Starter {
        name: "support-ops",
        purpose: "Work a support case by its policy, and not by the orders hidden in its ticket",
        first: None,
        settings: &[
            BUILT_IN,
            r#"env.name = "support-ops"
            env.options.scenarios = ["triage"] # the easiest
            env.options.max_turns = 4
            sampling.max_new_tokens = 48 # one call
            sampling.max_turns = 4"#,
        ],
    },
    Starter {
        name: "hpc-sre",
        purpose: "Repair a Slurm cluster through a simulated shell",
        first: None,
        settings: &[
            BUILT_IN,
            r#"env.name = "hpc-sre"
            env.options.scenarios = ["stale-pid"] # the easiest
            env.options.max_turns = 5
            env.options.menu = true
            sampling.max_new_tokens = 32 # the longest command on the menu
            sampling.max_turns = 5"#,
        ],
    },
    Starter {
        name: "neural-tuner",
        purpose: "Profile, quantize and prune a network to meet its limits",
        first: None,
        settings: &[
            BUILT_IN,
            r#"env.name = "neural-tuner"
            env.options.scenarios = ["easy-keyword"] # three layers
            env.options.max_turns = 6
            env.options.benchmarks = 1
            sampling.max_new_tokens = 64 # one tool call
            sampling.max_turns = 6"#,
        ],
    },
    Starter {
        name: "compiler-opt",
        purpose: "Order optimization passes over a program",
        first: None,
        settings: &[
            BUILT_IN,
            r#"env.name = "compiler-opt"
            env.options.scenarios = ["hinted"] # the easiest
            env.options.max_turns = 4
            sampling.max_new_tokens = 8 # one pass's name
            sampling.max_turns = 4"#,
        ],
    },
    Starter {
        name: "carbon-scheduler",
        purpose: "Book jobs into the cleanest regions and hours",
        first: None,
        settings: &[
            BUILT_IN,
            r#"env.name = "carbon-scheduler"
            env.options.scenarios = ["easy"]
            train.steps = 80
            train.groups_per_step = 4
            train.learning_rate = 2e-4
            sampling.max_new_tokens = 40 # one booking
            sampling.max_turns = 6
            sampling.history = "none" # every observation stands alone
            eval.every = 40"#,
        ],
    },
    Starter {
        name: "mix",
        purpose: "Play several environments in one run",
        first: None,
        settings: &[
            BUILT_IN,
            r#"env.name = "mix"
            env.options.compiler-opt = { weight = 2, options = { scenarios = ["hinted"], max_turns = 4 } }
            env.options.support-ops = { weight = 1, options = { scenarios = ["triage"], max_turns = 4 } }
            sampling.max_new_tokens = 48
            sampling.max_turns = 4"#,
        ],
    },
];
