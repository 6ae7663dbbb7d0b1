//! What an environment is, the gRPC service that plays its episodes, and what environments have in common.
//!
//! It must not know of tokens, of libtorch, or which environments there are. Each is a crate beside this one that
//! exports a [`Kind`], and `env-server` lists them.

pub mod client;
pub mod env_options;
mod environment;
pub mod forfeit;
mod hold_out;
mod kind;
mod metrics;
mod offer;
mod place;
pub mod python;
mod relay;
mod remote;
mod rng;
pub mod rollout;
mod servers;
mod service;
mod system_prompt;
pub mod tasks;

pub use environment::{EnvError, Environment, Episode};
pub use hold_out::hold_out;
pub use kind::{Builder, Front, Kind, Starter};
pub use offer::Offer;
pub use place::{Place, Waiting};
pub use relay::{Relay, relay};
pub use remote::Remote;
pub use rng::Rng;
pub use servers::Servers;
pub use service::{EnvironmentService, MAX_REQUEST_BYTES, SERVICE_NAME, service, service_with_limit};
pub use system_prompt::with_system_prompt;
pub use troupe_episode::Fingerprint;
