//! Trains or evaluates a model from a run file.

use std::{path::PathBuf, process::ExitCode};

use clap::{Parser, Subcommand};
use troupe_input::InputError;
use troupe_learner::{Options, PolicyKind};
use troupe_service::{cli, exit, process, terminal, traces};
use troupe_settings::RunFileArgs;

/// The name in traces.
const SERVICE: &str = "troupe-learner";

/// Trains a LoRA adapter with GRPO. Without --bind, it starts an actor and the environment in this process.
#[derive(Parser)]
#[command(name = "learner", version)]
#[command(after_help = cli::examples(&[
    ("Write a commented run file", "learner init support-ops"),
    ("See a few episodes, with no model", "learner --config run.toml --dry-run"),
    ("Train; the same command resumes a run that was stopped", "learner --config run.toml --out runs/first --set train.steps=20"),
    ("Train with actors in other processes", "learner --config run.toml --bind 127.0.0.1:50051"),
]))]
struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: Option<RunFileArgs>,
    /// The run directory; a run that is already there is resumed [default: runs/NAME-HASH, from the settings]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    live: troupe_insight::report::LiveArgs,
    /// Play a few episodes with the random policy and print them; load no model, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Build the run file's environment even if env.urls names servers, so that a mistake in it is an error and not a wait
    #[arg(long)]
    check_env: bool,
    /// With --dry-run, print the run's memory plan for this device instead, from the model's config.json alone
    #[arg(long, value_name = "NAME", value_enum, ignore_case = true, requires = "dry_run")]
    gpu: Option<troupe_compute::Gpu>,
}

#[derive(Subcommand)]
enum Command {
    /// Write a commented run file for an environment, and its schema for editors
    #[command(after_help = cli::examples(&[
        ("For a built-in environment", "learner init support-ops"),
        ("For your own rows", "learner init dataset --out sums/run.toml"),
    ]))]
    Init(troupe_learner::init::Args),
    /// Train once with each value of some settings, and compare the runs
    #[command(after_help = cli::examples(&[
        ("Three learning rates; the same command resumes", "learner sweep --config run.toml --over train.learning_rate=1e-5,3e-5,1e-4"),
        ("A grid of four short runs", "learner sweep --config run.toml --over lora.rank=8,32 --over seed=0,1 --set train.steps=20 --out runs/grid"),
        ("Values that hold commas", r#"learner sweep --config run.toml --over 'lora.targets=["q_proj","v_proj"],all-linear'"#),
    ]))]
    Sweep(troupe_learner::sweep::Args),
    /// Score the base model, adapters and the baselines on the same held-out tasks
    #[command(after_help = cli::examples(&[
        ("A trained adapter, beside the base model and the baselines", "learner eval --config run.toml --adapter runs/first/adapter"),
        ("Several adapters, in one table", "learner eval --config run.toml --adapter runs/first/adapter runs/second/adapter"),
        ("Only the baselines, which need no model", "learner eval --config run.toml --policy random --policy heuristic"),
    ]))]
    Eval {
        #[command(flatten)]
        run: RunFileArgs,
        /// A trained adapter, such as RUN/adapter, or several to compare
        #[arg(long, value_name = "DIR", num_args = 1..)]
        adapter: Vec<PathBuf>,
        /// Score only this; may be repeated [default: all that there are]
        #[arg(long, value_enum)]
        policy: Vec<PolicyKind>,
        /// Also write the table as JSON, eval.jsonl and the episodes here
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        #[command(flatten)]
        options: Options,
    },
    /// Write one HTML page with the verdict, curves and episodes of one run or several
    #[command(after_help = cli::examples(&[
        ("One run, finished or not", "learner report runs/first"),
        ("Two runs, compared task by task", "learner report runs/first runs/second --out compare.html"),
    ]))]
    Report(troupe_insight::report::Args),
    /// Merge a trained adapter into its base model, or push either to the Hub
    #[command(after_help = cli::examples(&[
        ("A model that needs no PEFT to load", "learner export runs/first --merged merged-model"),
        ("The adapter, in a private repository; HF_TOKEN must allow writing", "learner export runs/first --push OWNER/NAME"),
    ]))]
    Export(troupe_export::Args),
    /// Serve adapters and their base model through OpenAI's and Anthropic's chat APIs
    #[command(after_help = cli::examples(&[
        ("As the models `trained` and `base`, at http://127.0.0.1:8000", "learner serve runs/first"),
        ("Two adapters, one under the name that a program asks for", "learner serve gpt-4o-mini=runs/first runs/second"),
    ]))]
    Serve(troupe_serve::Args),
    /// Talk to a trained adapter in the terminal
    #[command(after_help = cli::examples(&[
        ("The last version of a run", "learner chat runs/first"),
        ("Its base model, which samples", "learner chat runs/first --base --set eval.temperature=0.7"),
    ]))]
    Chat(troupe_serve::ChatArgs),
    /// Show a running learner's step, actors and ledger
    #[command(after_help = cli::examples(&[
        ("Of a learner that was started with --bind", "learner status --learner http://127.0.0.1:50051"),
        ("For a script", "learner status --learner http://127.0.0.1:50051 --json"),
    ]))]
    Status(troupe_learner::status::Args),
    /// Print the JSON Schema of run files
    #[command(after_help = cli::examples(&[
        ("For a run file whose first line is `#:schema ./troupe.schema.json`", "learner schema > troupe.schema.json"),
    ]))]
    Schema,
}

fn main() -> ExitCode {
    troupe_torch::memory::limit_heaps(process::cores());
    let args = cli::parse::<Args>();
    terminal::init_logging();
    exit::finish(run(args))
}

fn run(args: Args) -> anyhow::Result<()> {
    if let Some(run) = args.run.as_ref().filter(|_| args.check_env) {
        troupe_env_server::build(&run.load()?)?;
    }
    match (args.command, args.run) {
        (Some(Command::Init(args)), _) => troupe_learner::init::run(&args),
        (Some(Command::Schema), _) => troupe_learner::init::print_schema(),
        (Some(Command::Eval { run, adapter, policy, out, options }), _) => traces::during(SERVICE, || {
            troupe_learner::evaluate(&run.load()?, &options, &adapter, &policy, out.as_deref())
        }),
        (Some(Command::Sweep(args)), _) => troupe_learner::sweep::run(args, SERVICE),
        (Some(Command::Report(args)), _) => troupe_insight::report::write(&args),
        (Some(Command::Status(args)), _) => troupe_learner::status::show(&args),
        (Some(Command::Serve(args)), _) => troupe_serve::serve(&args),
        (Some(Command::Chat(args)), _) => troupe_serve::chat(&args),
        (Some(Command::Export(args)), _) => troupe_export::run(&args),
        (None, Some(run)) if args.dry_run => match args.gpu {
            Some(gpu) => {
                let run = run.load()?;
                troupe_compute::print_plan(
                    &run,
                    gpu,
                    args.options.local_actors(&run.settings),
                    args.options.bind.is_some(),
                )
            }
            None => troupe_learner::dry_run(&run.load()?),
        },
        (None, Some(run)) => {
            traces::during(SERVICE, || troupe_learner::train(&run.load()?, &args.options, &args.live, args.out))
        }
        (None, None) => Err(InputError::new("--config is required").into()),
    }
}
