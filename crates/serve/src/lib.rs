//! `learner serve` and `learner chat`: trained adapters, and their base, behind three chat APIs or in the terminal.
//!
//! It must not know how they were trained, or any environment.

mod chat;
mod host;
mod load;
mod source;

use std::sync::Arc;

use tracing::info;
use troupe_api::Host;
use troupe_service::{CredentialArgs, process, web::Site};

pub use self::chat::{Args as ChatArgs, run as chat};
use self::source::Source;

/// What to serve, and to whom.
#[derive(clap::Args, Debug)]
pub struct Args {
    /// Run directories or adapters, all on one base model. Each is a model with its folder's name, or with NAME
    #[arg(value_name = "[NAME=]DIR", required = true)]
    sources: Vec<String>,
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8000")]
    bind: String,
    /// Allow an address that other machines can reach, with no credential
    #[arg(long)]
    insecure: bool,
    /// Override a setting, such as device=cpu or eval.temperature=0.7; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
    #[command(flatten)]
    credentials: CredentialArgs,
}

/// Serves until a signal.
pub fn serve(args: &Args) -> anyhow::Result<()> {
    let sources =
        args.sources.iter().map(|given| Source::new(given, &args.overrides)).collect::<Result<Vec<_>, _>>()?;
    let runtime = process::light_runtime()?;
    let site = runtime.block_on(Site::open("--bind", &args.bind, &args.credentials.load()?, args.insecure))?;
    let models = Arc::new(load::models(&sources, &runtime)?);
    runtime.block_on(async {
        let shutdown = process::shutdown_on_signal()?;
        info!("the models are {}", models.models().join(", "));
        info!("listening on {}", site.url());
        let router = troupe_api::router(move |_: &str| Ok(Arc::clone(&models)));
        site.serve_refusing(router, shutdown, troupe_api::refuse).await
    })
}
