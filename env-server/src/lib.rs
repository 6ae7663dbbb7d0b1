//! Environments, and the gRPC service that plays their episodes.
//!
//! [`build`] makes the [`Environment`] that a run file names, and [`service()`] serves it.

mod carbon_scheduler;
mod compiler_opt;
mod dataset;
mod env_options;
mod environment;
mod fingerprint;
mod forfeit;
mod hold_out;
mod hpc_sre;
mod metrics;
mod mix;
mod neural_tuner;
mod openenv;
mod place;
mod registry;
mod remote;
mod rng;
pub mod rollout;
mod rows;
mod schema;
mod service;
mod support_ops;
mod system_prompt;
mod tasks;
#[cfg(test)]
mod testing;

pub use environment::{EnvError, Environment, Episode};
pub use fingerprint::Fingerprint;
pub use openenv::remove_secrets;
pub use place::{Place, Waiting};
pub use registry::build;
pub use remote::Remote;
pub use rng::Rng;
pub use schema::run_file_schema;
pub use service::{
    EnvironmentService, MAX_OPEN_EPISODES, MAX_REQUEST_BYTES, SERVICE_NAME, service, service_with_limit,
};
