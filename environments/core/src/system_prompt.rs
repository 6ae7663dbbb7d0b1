//! `env.system_prompt`, for any environment.

use std::sync::Arc;

use troupe_proto::{Description, Message, Observation, Task};
use troupe_settings::RunFile;

use crate::{EnvError, Environment, Episode, Fingerprint, Place};

/// Opens each episode of `inner` with the run's `env.system_prompt`, before any system message of its own.
pub fn with_system_prompt(run: &RunFile, inner: Arc<dyn Environment>) -> Arc<dyn Environment> {
    match run.settings.env.system_prompt.clone() {
        Some(prompt) => Arc::new(WithSystemPrompt { inner, prompt }),
        None => inner,
    }
}

struct WithSystemPrompt {
    inner: Arc<dyn Environment>,
    prompt: String,
}

#[tonic::async_trait]
impl Environment for WithSystemPrompt {
    fn describe(&self) -> Description {
        let inner = self.inner.describe();
        let fingerprint = Fingerprint::default().add(&inner.fingerprint).add(&self.prompt).finish().to_string();
        Description { fingerprint, ..inner }
    }

    async fn settle(&self) -> Result<(), EnvError> {
        self.inner.settle().await
    }

    fn options(&self) -> toml::Table {
        self.inner.options()
    }

    async fn start_queued(&self, task: &Task, place: &Place) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let (episode, mut opening) = self.inner.start_queued(task, place).await?;
        match opening.messages.first_mut().filter(|first| first.role == "system") {
            Some(own) => own.content = format!("{}\n\n{}", self.prompt, own.content),
            None => opening.messages.insert(0, Message::new("system", &self.prompt)),
        }
        Ok((episode, opening))
    }
}
