//! Plays episodes for a learner.

mod dismiss;

use std::{fs, process::ExitCode};

use clap::{Parser, Subcommand, ValueEnum, value_parser};
use troupe_actor::{Access, Options, Sampler};
use troupe_engine::{CpuOptions, Isa};
use troupe_input::InputError;
use troupe_service::{CredentialArgs, cli, exit, follow, metrics::MetricsArgs, net, process, terminal, traces};

/// Plays episodes for a learner, which sends the settings, the model and the weights. Exits when the run ends.
#[derive(Parser)]
#[command(name = "actor", version)]
#[command(after_help = cli::examples(&[
    ("Play for a learner that was started with --bind", "actor --learner http://127.0.0.1:50051"),
    ("On another machine, with four cores", "actor --learner https://learner.example.com:50051 --token-file token --threads 4"),
]))]
struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// The learner's address; it may start later
    #[arg(long, value_name = "URL", required = true)]
    learner: Option<String>,
    /// An env-server to use instead of those that the learner names; may be repeated
    #[arg(long, value_name = "URL")]
    env: Vec<String>,
    /// Threads for the engine [default: every core that the process may use]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Episodes to play at once [default: 64, or on the CUDA kernels what the GPU holds]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    episodes: Option<u32>,
    /// The most memory for keys and values [default: 2048, or on the CUDA kernels what the GPU holds]
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(1..))]
    kv_cache_mib: Option<u32>,
    /// The instruction set: portable, avx2, avx-vnni, avx512, avx512-vnni or neon-dotprod [default: the fastest that this CPU has]
    #[arg(long, value_name = "NAME", value_parser = parse_isa)]
    kernels: Option<Isa>,
    /// Sample on this device: auto, cuda, cuda:N or cpu [default: cpu]
    #[arg(long, value_name = "DEVICE", conflicts_with = "kernels")]
    device: Option<troupe_settings::Device>,
    /// What to sample with on that device
    #[arg(long, value_enum, default_value_t = Backend::Auto, requires = "device")]
    backend: Backend,
    /// Allow a --metrics-bind that other machines can reach, with no credential
    #[arg(long, requires = "metrics_bind", help_heading = "Monitoring")]
    insecure: bool,
    #[command(flatten)]
    metrics: MetricsArgs,
    #[command(flatten)]
    credentials: CredentialArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    /// Troupe's own kernels
    Auto,
    /// Plain libtorch, in a build with the `torch` feature
    Torch,
}

#[derive(Subcommand)]
enum Command {
    /// In a Kubernetes pod, wait for a learner's Job to end and scale its workers to zero
    #[command(after_help = cli::examples(&[
        ("As the Helm chart runs it", "actor dismiss --job run-learner --deployment run-actor --deployment run-env-server"),
    ]))]
    Dismiss(dismiss::Args),
}

fn parse_isa(name: &str) -> Result<Isa, String> {
    let names: Vec<_> = Isa::available().into_iter().map(Isa::name).collect();
    Isa::named(name).ok_or_else(|| format!("this CPU has {}", names.join(", ")))
}

fn main() -> ExitCode {
    let args = cli::parse::<Args>();
    terminal::init_logging();
    exit::finish(traces::during("troupe-actor", || process::light_runtime()?.block_on(run(args))))
}

async fn run(args: Args) -> anyhow::Result<()> {
    if let Some(Command::Dismiss(args)) = args.command {
        return dismiss::run(args).await;
    }
    let endpoint = |flag: &str, url: &str| net::endpoint(url).map_err(|error| InputError(format!("{flag}: {error}")));
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_else(|_| "actor".into());
    let (device, bytes) =
        (args.device.unwrap_or(troupe_settings::Device::Cpu), |mebibytes: u32| (mebibytes as usize) << 20);
    let sampler = match args.backend {
        Backend::Auto => Sampler::on(device, args.kv_cache_mib.map(bytes)),
        Backend::Torch => Sampler::torch(device),
    };
    let sampler = sampler.map_err(|error| InputError(format!("--device: {error}")))?;
    let options = Options {
        name: format!("{}/{}", host.trim(), std::process::id()),
        learner: endpoint("--learner", &args.learner.unwrap_or_default())?,
        environments: args.env.iter().map(|url| endpoint("--env", url)).collect::<Result<_, _>>()?,
        episodes: args.episodes.or((!sampler.is_cuda()).then_some(troupe_settings::CPU_EPISODES)),
        cpu: CpuOptions {
            threads: args.threads.map_or_else(process::cores, usize::from),
            kv_cache_bytes: bytes(args.kv_cache_mib.unwrap_or(troupe_settings::CPU_KV_CACHE_MIB)),
            isa: args.kernels.unwrap_or_else(Isa::best),
        },
    };
    let (learner, credentials) = (options.learner.clone(), args.credentials.load()?);
    args.metrics.serve(&credentials, args.insecure).await?;
    let access = Access { learner: credentials.clone(), environments: credentials.clone() };
    tokio::select! {
        biased;
        ended = follow::await_end(&learner, &credentials) => Ok(ended?),
        result = troupe_actor::run(options, sampler, access, process::shutdown_on_signal()?) => result,
    }
}
