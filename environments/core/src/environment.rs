//! What an environment must do.

use troupe_proto::{Baseline, Description, Observation, Reply, Task};

use crate::{Place, Rng};

/// A source of tasks. It sees messages, never tokens, and starts many episodes at once.
#[tonic::async_trait]
pub trait Environment: Send + Sync + 'static {
    /// Says which tasks there are and how they are scored.
    fn describe(&self) -> Description;

    /// Learns what only its servers know of its tasks. [`Self::describe`] is final once this has succeeded.
    async fn settle(&self) -> Result<(), EnvError> {
        Ok(())
    }

    /// `[env.options]` as resolved, with defaults filled in and paths absolute.
    fn options(&self) -> toml::Table {
        toml::Table::new()
    }

    /// Starts an episode and gives its opening messages. The same task must always start the same way. Only an
    /// environment that makes episodes queue has a use for `place`.
    async fn start_queued(&self, task: &Task, place: &Place) -> Result<(Box<dyn Episode>, Observation), EnvError>;

    /// [`Self::start_queued`], at the front of any queue.
    async fn start(&self, task: &Task) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        self.start_queued(task, &Place::default()).await
    }
}

/// One play of a task. It is dropped when it is done, or at any await point once its client has gone.
#[tonic::async_trait]
pub trait Episode: Send {
    /// Scores one reply and answers it. It is not called again after an observation that is `done`.
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError>;

    /// A limit of the run's has ended the episode early. Gives the rewards and metrics that are still due.
    async fn finish(&mut self) -> Result<Observation, EnvError> {
        Ok(Observation::end())
    }

    /// What `policy` would reply now, if the description lists it. [`Self::step`] is called with the reply next.
    fn baseline(&mut self, _policy: Baseline, _rng: &mut Rng) -> Option<Reply> {
        None
    }
}

/// Why an episode cannot go on. It is never scored: what the model did wrong belongs in the rewards.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EnvError {
    /// The task is not one that [`Environment::describe`] lists.
    #[error("unknown task: {0}")]
    UnknownTask(String),
    /// The environment itself broke.
    #[error("the environment failed: {0}")]
    Failed(String),
    /// Its settings do not fit it, so no score could be trusted. This stops the run.
    #[error("{0}")]
    Refused(String),
}

impl EnvError {
    /// As a process's last error, whose kind chooses the exit code.
    pub fn into_fatal(self) -> anyhow::Error {
        if let Self::Refused(problem) = self { troupe_input::InputError(problem).into() } else { self.into() }
    }
}
