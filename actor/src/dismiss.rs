//! `actor dismiss`: on Kubernetes, scales a run's workers to zero once its Job has ended for good.
//!
//! A Deployment starts a worker again however it exits, and only the Job knows whether another learner will come.

use std::{
    env, fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use reqwest::{Certificate, Client, RequestBuilder, StatusCode, header::CONTENT_TYPE};
use serde_json::Value;
use tokio::time::sleep;
use tracing::{info, warn};
use troupe_input::InputError;
use troupe_service::{exit::Resumable, process};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const POLL_EVERY: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(20);
/// A Job is also missing just before an install makes it, and after an upgrade replaces it and this pod.
const DELETED_AFTER: Duration = Duration::from_secs(60);

/// What to watch and what to scale, in the pod's own namespace.
#[derive(clap::Args)]
pub struct Args {
    /// The learner's Job
    #[arg(long, value_name = "NAME")]
    job: String,
    /// A Deployment of workers; may be repeated
    #[arg(long, value_name = "NAME", required = true)]
    deployment: Vec<String>,
}

/// Waits for the Job to complete, fail or be deleted, and then scales each Deployment to zero.
pub async fn run(args: Args) -> anyhow::Result<()> {
    let (api, shutdown) = (Api::of_this_pod()?, process::shutdown_on_signal()?);
    let work = async {
        info!("waiting for the Job {} to end", args.job);
        info!("the Job {}", api.await_end(&args.job).await);
        for name in &args.deployment {
            api.scale_to_zero(name).await;
        }
    };
    let stopped = || Resumable("stopped before the workers were dismissed".into()).into();
    shutdown.run_until_cancelled(work).await.ok_or_else(stopped)
}

/// How a Job has ended, if no further pod of it will start.
fn ending(job: &Value) -> Option<&'static str> {
    let conditions = job["status"]["conditions"].as_array()?;
    conditions.iter().filter(|condition| condition["status"] == "True").find_map(|condition| {
        match condition["type"].as_str()? {
            "Complete" | "SuccessCriteriaMet" => Some("is complete"),
            "Failed" | "FailureTarget" => Some("has failed"),
            _ => None,
        }
    })
}

struct Api {
    client: Client,
    server: String,
    namespace: String,
}

impl Api {
    fn of_this_pod() -> anyhow::Result<Self> {
        let (Ok(host), Ok(port)) = (env::var("KUBERNETES_SERVICE_HOST"), env::var("KUBERNETES_SERVICE_PORT")) else {
            bail!(InputError::new("this runs only in a Kubernetes pod, and KUBERNETES_SERVICE_HOST is not set"));
        };
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let authorities = Certificate::from_pem_bundle(read("ca.crt")?.as_bytes())?;
        let client = Client::builder().tls_certs_only(authorities).no_proxy().timeout(TIMEOUT).build()?;
        Ok(Self { client, server: format!("https://{host}:{port}"), namespace: read("namespace")? })
    }

    async fn await_end(&self, job: &str) -> &'static str {
        let url = format!("{}/apis/batch/v1/namespaces/{}/jobs/{job}", self.server, self.namespace);
        let mut missing_since = None;
        loop {
            match insist(|| self.client.get(&url)).await {
                Some(job) if let Some(ending) = ending(&job) => return ending,
                Some(_) => missing_since = None,
                None if missing_since.get_or_insert_with(Instant::now).elapsed() > DELETED_AFTER => {
                    return "was deleted";
                }
                None => {}
            }
            sleep(POLL_EVERY).await;
        }
    }

    async fn scale_to_zero(&self, name: &str) {
        let url = format!("{}/apis/apps/v1/namespaces/{}/deployments/{name}/scale", self.server, self.namespace);
        let patch = || self.client.patch(&url).header(CONTENT_TYPE, "application/merge-patch+json");
        match insist(|| patch().body(r#"{"spec": {"replicas": 0}}"#)).await {
            Some(_) => info!("scaled {name} to zero"),
            None => info!("there is no Deployment {name}"),
        }
    }
}

/// Repeats a request until the server gives the object, or says that there is none.
/// Even a refusal may pass, since a Role takes a moment to apply.
async fn insist(request: impl Fn() -> RequestBuilder) -> Option<Value> {
    let mut told = String::new();
    loop {
        match send(request()).await.map_err(|error| format!("{error:#}")) {
            Ok(answer) => return answer,
            Err(problem) if problem == told => {}
            Err(problem) => {
                warn!("{problem}; trying again");
                told = problem;
            }
        }
        sleep(POLL_EVERY).await;
    }
}

async fn send(request: RequestBuilder) -> anyhow::Result<Option<Value>> {
    // The kubelet replaces the token long before a run ends.
    let response = request.bearer_auth(read("token")?).send().await.context("cannot reach the Kubernetes API")?;
    let (status, body) = (response.status(), serde_json::from_slice::<Value>(&response.bytes().await?));
    if status == StatusCode::NOT_FOUND {
        Ok(None)
    } else if status.is_success() {
        Ok(Some(body.context("the Kubernetes API's answer is not JSON")?))
    } else {
        bail!("the Kubernetes API says {status}: {}", body.unwrap_or_default()["message"].as_str().unwrap_or_default())
    }
}

fn read(name: &str) -> Result<String, InputError> {
    let path = Path::new(SERVICE_ACCOUNT).join(name);
    let text = fs::read_to_string(&path).map(|text| text.trim().to_owned());
    text.map_err(|error| InputError(format!("cannot read the pod's service account, {}: {error}", path.display())))
}
