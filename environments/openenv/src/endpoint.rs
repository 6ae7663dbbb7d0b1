//! One server's address and credentials, and the HTTP requests that go to it.
//!
//! Credentials go into the client's headers, marked as sensitive, and nowhere else. Redirects are not followed, as
//! they could carry those headers to another host.

use std::{env, error::Error, fmt, sync::Arc, time::Duration};

use parking_lot::Mutex;
use reqwest::{
    Certificate, Client, Method, RequestBuilder, Response, StatusCode, Url,
    header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue},
    redirect,
};
use serde_json::Value;
use troupe_environment::env_options;
use troupe_input::{InputError, secrets};
use troupe_settings::RunFile;

use crate::{
    options::{Options, Protocol},
    splits::{self, Splits},
    wire::{self, Fault, MAX_ANSWER_BYTES},
};

const TOKEN_VARIABLE: &str = "OPENENV_API_KEY";
const USE_TLS: &str = "use wss:// or https://, or set env.options.insecure = true if the network is yours";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Uvicorn closes an idle connection after 5 s, and a request that crossed that would be lost.
const KEEP_IDLE: Duration = Duration::from_secs(2);

pub(crate) struct Endpoint {
    /// As the user wrote it.
    name: String,
    /// With an HTTP scheme, and no slash at the end.
    base: String,
    client: Client,
    protocol: Protocol,
    /// The options give the action's schema, so the server's is not needed.
    has_schema: bool,
    /// `OPENENV_API_KEY` is set, and this server has no TLS to send it through.
    withholds_token: bool,
    profile: Mutex<Option<Arc<Profile>>>,
    /// For each reset and step.
    pub patience: Duration,
}

/// What a server says of itself.
pub(crate) struct Profile {
    pub action_schema: Option<Value>,
    pub speaks_ws: bool,
}

impl Endpoint {
    /// One for each of the options' URLs. Nothing is dialled yet.
    pub fn all(run: &RunFile, options: &Options) -> Result<Vec<Self>, InputError> {
        let (token, (given, has_secret)) = (token()?, headers(run, options)?);
        let arguments = options.reset_secrets();
        arguments.iter().for_each(|secret| secrets::hide(secret, true));
        let authorities = authorities(run, options)?;
        let patience = Duration::try_from_secs_f64(run.settings.env.timeout_seconds)
            .map_err(|error| run.error("env.timeout_seconds", error))?;
        let mut endpoints = Vec::<Self>::new();
        for name in &options.urls {
            let wrong = |problem| run.error("env.options.urls", problem);
            let (url, is_ws) = http_url(name).map_err(wrong)?;
            let base = url.as_str().trim_end_matches('/');
            let base = base.strip_suffix("/ws").filter(|_| url.path() != "/").unwrap_or(base).to_owned();
            if endpoints.iter().any(|other| other.base == base) {
                return Err(wrong(format!("`{name}` is listed twice")));
            }
            let is_local = secrets::is_loopback(url.host_str().unwrap_or_default());
            let is_exposed = url.scheme() == "http" && !is_local && !options.insecure;
            if is_exposed && (has_secret || !arguments.is_empty()) {
                return Err(wrong(format!(
                    "the credentials in these options would cross the network in clear to `{name}`; {USE_TLS}"
                )));
            }
            // The variable may have been meant for another server, so it is held back without stopping the run.
            let mut headers = HeaderMap::from_iter(token.clone().filter(|_| !is_exposed).map(|it| (AUTHORIZATION, it)));
            headers.extend(given.clone());
            let mut client = Client::builder()
                .http1_only()
                .default_headers(headers)
                .redirect(redirect::Policy::none())
                .connect_timeout(CONNECT_TIMEOUT)
                .pool_idle_timeout(KEEP_IDLE);
            client = match url.scheme() {
                "https" => client.tls_certs_merge(authorities.clone()),
                // A machine with no certificate store can still reach a plain server.
                _ => client.tls_certs_only([]),
            };
            let client = if is_local { client.no_proxy() } else { client };
            endpoints.push(Self {
                client: client.build().map_err(|error| wrong(format!("cannot dial `{name}`: {}", cause(&error))))?,
                name: name.clone(),
                base,
                protocol: if is_ws && options.protocol == Protocol::Auto { Protocol::Ws } else { options.protocol },
                has_schema: options.action_schema.is_some(),
                withholds_token: is_exposed && token.is_some(),
                profile: Mutex::default(),
                patience,
            });
        }
        Ok(endpoints)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.base))
    }

    /// Runs a call that a live server answers at once. It gives up early enough for another server to be tried.
    pub async fn promptly<T>(&self, call: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let patience = CONNECT_TIMEOUT.min(self.patience / 2);
        tokio::time::timeout(patience, call).await.map_err(|_| Fault::Down(format!("no answer within {patience:?}")))?
    }

    /// Asks the server what it is, unless that is known.
    pub async fn profile(&self) -> Result<Arc<Profile>, Fault> {
        if let Some(known) = self.profile.lock().clone() {
            return Ok(known);
        }
        let needs_schema = !self.has_schema || self.protocol == Protocol::Auto;
        let action_schema = if needs_schema { self.promptly(self.action_schema()).await? } else { None };
        // Every release of the library that has /ws has /schema too.
        let speaks_ws = self.protocol == Protocol::Ws || (self.protocol == Protocol::Auto && action_schema.is_some());
        let profile = Arc::new(Profile { action_schema, speaks_ws });
        *self.profile.lock() = Some(profile.clone());
        Ok(profile)
    }

    /// The server's own splits, if it has those that are `named`, or else some for training and for testing.
    pub async fn splits(&self, named: Option<&[String]>) -> Result<Option<Splits>, Fault> {
        // Only the library has the task routes, and it has /ws too.
        if !self.profile().await?.speaks_ws && named.is_none() {
            return Ok(None);
        }
        wire::within(self.patience, splits::discover(self, named)).await
    }

    /// What comes back at this address may be another server.
    pub fn forget(&self) {
        *self.profile.lock() = None;
    }

    async fn action_schema(&self) -> Result<Option<Value>, Fault> {
        let response = send(self.request(Method::GET, "/schema")).await?;
        let status = response.status();
        if !status.is_success() {
            return match refusal(status, "/schema") {
                Fault::Down(_) if status.is_client_error() => Ok(None),
                fault => Err(fault),
            };
        }
        let schemas = body(response).await.and_then(|body| wire::parse(&body));
        let schemas = schemas.map_err(|fault| Fault::Down(format!("/schema: {fault}")))?;
        Ok(schemas.get("action").filter(|action| action.is_object()).cloned())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the OpenEnv server at {}", self.name)?;
        if self.withholds_token {
            write!(formatter, " (which is not sent {TOKEN_VARIABLE}: {USE_TLS})")
        } else {
            Ok(())
        }
    }
}

pub(crate) async fn send(request: RequestBuilder) -> Result<Response, Fault> {
    request.send().await.map_err(|error| Fault::Down(cause(&error)))
}

/// A response's body, unless it is over the limit.
pub(crate) async fn body(mut response: Response) -> Result<Vec<u8>, Fault> {
    if response.content_length().is_some_and(|length| length > MAX_ANSWER_BYTES as u64) {
        return Err(Fault::too_large());
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| Fault::Lost(cause(&error)))? {
        if body.len() + chunk.len() > MAX_ANSWER_BYTES {
            return Err(Fault::too_large());
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// What an unwelcome status means on any route. The body is not quoted, as it may echo a credential.
pub(crate) fn refusal(status: StatusCode, path: &str) -> Fault {
    let answer = format!("{path} answered {status}");
    match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Fault::Denied(answer),
        StatusCode::TOO_MANY_REQUESTS => Fault::Full(None),
        _ => Fault::Down(answer),
    }
}

/// The innermost error, which is the one that says what happened.
pub(crate) fn cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

/// `written` with an HTTP scheme, and whether it had a WebSocket one.
fn http_url(written: &str) -> Result<(Url, bool), String> {
    if written.contains(['@', '?']) {
        // The URL is left out of the message, as it may hold a secret.
        return Err(format!("a URL cannot carry a password or a query; use {TOKEN_VARIABLE} or header_variables"));
    }
    let rest = written.strip_prefix("ws");
    let url = Url::parse(&rest.map_or(written.into(), |rest| format!("http{rest}")));
    let url = url.ok().filter(|url| ["http", "https"].contains(&url.scheme()) && url.fragment().is_none());
    let url =
        url.ok_or_else(|| format!("`{written}` is not a ws, wss, http or https URL, such as ws://127.0.0.1:8000"))?;
    Ok((url, rest.is_some()))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn sensitive(value: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(value.trim()).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn token() -> Result<Option<HeaderValue>, InputError> {
    let bearer = |token: String| {
        sensitive(&format!("Bearer {}", token.trim()))
            .ok_or_else(|| InputError(format!("{TOKEN_VARIABLE}: it must be one line of text")))
    };
    variable(TOKEN_VARIABLE).map(bearer).transpose()
}

/// The options' headers, and whether any is a credential.
fn headers(run: &RunFile, options: &Options) -> Result<(HeaderMap, bool), InputError> {
    let (mut headers, mut has_secret) = (HeaderMap::new(), false);
    let mut add = |name: &str, value: &str, is_secret: bool| {
        let name = HeaderName::try_from(name).map_err(|_| "a header's name must be one word".to_owned())?;
        headers.insert(&name, sensitive(value).ok_or_else(|| format!("`{name}` must be one line of text"))?);
        secrets::hide(value, is_secret);
        has_secret |= is_secret;
        Ok::<_, String>(())
    };
    if let Some(given) = &options.headers {
        let wrong = |problem| run.error("env.options.headers", problem);
        let not_texts = || wrong("must be a table of texts, such as { X-Team = \"blue\" }".to_owned());
        for (name, value) in given.as_table().ok_or_else(not_texts)? {
            let value = value.as_str().ok_or_else(not_texts)?;
            add(name, value, secrets::is_secret(name, value)).map_err(wrong)?;
        }
    }
    for (name, source) in &options.header_variables {
        let wrong = |problem| run.error("env.options.header_variables", problem);
        // It is not quoted, in case the secret itself was written here.
        let value = variable(source).ok_or_else(|| wrong(format!("the variable that `{name}` names is not set")))?;
        add(name, &value, true).map_err(wrong)?;
    }
    Ok((headers, has_secret))
}

fn authorities(run: &RunFile, options: &Options) -> Result<Vec<Certificate>, InputError> {
    const KEY: &str = "env.options.ca_file";
    let Some(path) = &options.ca_file else { return Ok(Vec::new()) };
    let found = Certificate::from_pem_bundle(&env_options::read_file(run, KEY, path)?);
    let found = found.ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| run.error(KEY, format!("{} holds no certificate in PEM form", path.display())))
}
