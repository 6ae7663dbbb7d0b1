//! Where a run's environment or scorer is served, when that is not in this process.

use std::time::Duration;

use troupe_input::InputError;
use troupe_service::Credentials;
use troupe_settings::RunFile;

use crate::{client::Server, python::Python};

/// The servers that a table's `urls` names, or else the one that is started for its `python`.
pub struct Servers {
    /// The setting that gave them.
    pub key: &'static str,
    /// Each one's name in messages, and its URL.
    pub urls: Vec<(String, String)>,
    /// What they are shown.
    pub credentials: Credentials,
    /// `env.timeout_seconds`.
    pub patience: Duration,
    python: Option<Python>,
}

impl Servers {
    /// Those of `[env]`.
    pub async fn of_env(run: &RunFile, credentials: &Credentials) -> anyhow::Result<Option<Self>> {
        let env = &run.settings.env;
        Self::find(run, ("env.urls", &env.urls), ("env.python", &env.python), "environment", credentials).await
    }

    /// Those of `[scorer]`.
    pub async fn of_scorer(run: &RunFile, credentials: &Credentials) -> anyhow::Result<Option<Self>> {
        let scorer = &run.settings.scorer;
        Self::find(run, ("scorer.urls", &scorer.urls), ("scorer.python", &scorer.python), "scorer", credentials).await
    }

    async fn find(
        run: &RunFile,
        urls: (&'static str, &[String]),
        python: (&'static str, &Option<String>),
        kind: &'static str,
        credentials: &Credentials,
    ) -> anyhow::Result<Option<Self>> {
        let patience = Duration::try_from_secs_f64(run.settings.env.timeout_seconds)?;
        Ok(match (urls, python) {
            ((_, []), (_, None)) => None,
            ((_, []), (key, Some(target))) => {
                let credentials = Credentials::private()?;
                let (python, url) = Python::start(run, (key, target), kind, credentials.clone()).await?;
                Some(Self { key, urls: vec![(target.clone(), url)], credentials, patience, python: Some(python) })
            }
            ((key, urls), _) => {
                let urls = urls.iter().map(|url| (url.clone(), url.clone())).collect();
                Some(Self { key, urls, credentials: credentials.clone(), patience, python: None })
            }
        })
    }

    /// A client of each one's Environment service.
    pub fn dial(&self) -> Result<Vec<Server>, InputError> {
        self.urls.iter().map(|(name, url)| Server::dial(name, url, self.patience, &self.credentials)).collect()
    }

    /// Whether it is a child of this process, which no other can reach.
    pub fn is_private(&self) -> bool {
        self.python.is_some()
    }

    /// Returns if the server that was started has crashed for good.
    pub async fn failure(&self) -> InputError {
        match &self.python {
            Some(python) => python.failure().await,
            None => std::future::pending().await,
        }
    }
}
