//! The Hub's HTTP interface for one repository: requests, redirects, retries, and what each answer means.

use std::{error::Error, fmt::Display, io::BufReader, iter, thread, time::Duration};

use backon::{BlockingRetryable, ExponentialBuilder};
use reqwest::{
    Method, StatusCode, Url,
    blocking::{Client, RequestBuilder, Response},
    header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderValue, RANGE},
    redirect::Policy,
};
use troupe_input::secrets;

use crate::{Hub, HubError, Kind, dataset::Listing, names};

/// The file that every model has.
pub const CONFIG: &str = "config.json";
const RETRIES: usize = 3;
/// Twice the window of the Hub's rate limits.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const MAX_REDIRECTS: usize = 10;
/// How long the check for a newer commit may delay a repository that is cached.
const QUICK: Duration = Duration::from_secs(3);

/// A file of one commit, as the Hub describes it.
pub(crate) struct Entry {
    pub file: String,
    /// Names the contents, and is safe as a file name.
    pub etag: String,
    pub size: Option<u64>,
    url: Url,
}

/// One revision of a repository on the Hub.
pub struct Remote<'a> {
    client: Client,
    endpoint: Url,
    authorization: Option<HeaderValue>,
    retry_pause: Duration,
    kind: Kind,
    name: &'a str,
    revision: &'a str,
}

impl<'a> Remote<'a> {
    /// It sends nothing yet.
    pub fn new(hub: &Hub, kind: Kind, name: &'a str, revision: &'a str) -> Result<Self, HubError> {
        let endpoint = Url::parse(&hub.endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint
            .ok_or_else(|| HubError::Invalid("HF_ENDPOINT is not an address such as https://huggingface.co".into()))?;
        let is_local = endpoint.host_str().is_some_and(secrets::is_loopback);
        let token = hub.token.as_deref().filter(|_| is_local || endpoint.scheme() == "https");
        let authorization = token.map(bearer).transpose()?;
        // The blocking client's time-out applies to each read, so it limits stalls and not a whole download.
        let mut builder = Client::builder()
            .user_agent(concat!("troupe/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .timeout(hub.stall_limit);
        if is_local {
            builder = builder.no_proxy();
        }
        let client =
            builder.build().map_err(|error| HubError::transfer(format!("cannot reach the Hub: {}", causes(&error))))?;
        Ok(Self { client, endpoint, authorization, retry_pause: hub.retry_pause, kind, name, revision })
    }

    /// The commit that a model's revision names now. If `quick`, there is one short attempt.
    pub fn commit(&self, quick: bool) -> Result<String, HubError> {
        let url = self.url(self.revision, CONFIG);
        let attempt = || {
            let limit = |request: RequestBuilder| if quick { request.timeout(QUICK) } else { request };
            let response = self.send(Method::HEAD, &url, CONFIG, limit, Some("x-repo-commit"))?;
            let response = response.ok_or_else(|| self.missing())?;
            let commit = header(&response, "x-repo-commit").filter(|commit| names::is_commit(commit));
            commit.map(str::to_owned).ok_or_else(|| self.failure(CONFIG, "the answer names no commit"))
        };
        if quick { attempt() } else { self.retry(attempt) }
    }

    /// The commit and the files that a dataset's revision has now. If `quick`, there is one short attempt.
    pub(crate) fn listing(&self, quick: bool) -> Result<Listing, HubError> {
        const WHAT: &str = "the list of files";
        let mut url = self.at(&format!("api/datasets/{}/revision", self.name));
        if let Ok(mut path) = url.path_segments_mut() {
            path.push(self.revision);
        }
        let attempt = || {
            let limit = |request: RequestBuilder| if quick { request.timeout(QUICK) } else { request };
            let response = self.send(Method::GET, &url, WHAT, limit, None)?.ok_or_else(|| self.missing())?;
            let listing: Listing =
                serde_json::from_reader(BufReader::new(response)).map_err(|error| self.broken(WHAT, &error))?;
            listing.is_sound().then_some(listing).ok_or_else(|| self.failure(WHAT, "it has a name that is not valid"))
        };
        if quick { attempt() } else { self.retry(attempt) }
    }

    /// Describes `file` of `commit`, if it exists.
    pub(crate) fn entry(&self, commit: &str, file: &str) -> Result<Option<Entry>, HubError> {
        let url = self.url(commit, file);
        self.retry(|| {
            // A large file is described by the redirect to its storage, which has an etag of its own.
            let Some(response) = self.send(Method::HEAD, &url, file, |request| request, Some("x-linked-etag"))? else {
                return Ok(None);
            };
            let etag = header(&response, "x-linked-etag").or_else(|| header(&response, "etag"));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let etag = etag.filter(|etag| names::is_plain(etag));
            let etag = etag.ok_or_else(|| self.failure(file, "the answer has no valid etag"))?;
            let own_size = header(&response, "content-length").filter(|_| response.status().is_success());
            let size = header(&response, "x-linked-size").or(own_size).and_then(|size| size.parse().ok());
            Ok(Some(Entry { file: file.into(), etag: etag.into(), size, url: url.clone() }))
        })
    }

    /// Asks for the contents from `offset` on, or for all of them if they end before it.
    pub(crate) fn get(&self, entry: &Entry, offset: u64) -> Result<Response, HubError> {
        let range = |request: RequestBuilder| match offset {
            0 => request,
            _ => request.header(RANGE, format!("bytes={offset}-")),
        };
        match self.send(Method::GET, &entry.url, &entry.file, range, None)? {
            Some(response) => Ok(response),
            None if offset > 0 => self.get(entry, 0),
            None => Err(self.failure(&entry.file, "the Hub lists it but does not send it")),
        }
    }

    /// Repeats `attempt` a few times, while it fails in transfer.
    pub(crate) fn retry<T>(&self, attempt: impl FnMut() -> Result<T, HubError>) -> Result<T, HubError> {
        attempt
            .retry(ExponentialBuilder::new().with_min_delay(self.retry_pause).with_max_times(RETRIES))
            .when(|error| matches!(error, HubError::Transfer { .. }))
            .notify(|error, pause| {
                let HubError::Transfer { retry_after, .. } = *error else { return };
                tracing::warn!("{error}; trying again in {:.0?}", pause.max(retry_after));
                thread::sleep(retry_after.saturating_sub(pause));
            })
            .call()
    }

    pub(crate) fn failure(&self, file: &str, problem: impl Display) -> HubError {
        HubError::transfer(format!("{}: {problem}", self.doing(file)))
    }

    /// A failure of the connection.
    pub(crate) fn broken(&self, file: &str, error: &dyn Error) -> HubError {
        self.failure(file, causes(error))
    }

    fn doing(&self, file: &str) -> String {
        format!("cannot download {file} of {} from {}", self.name, self.endpoint.origin().ascii_serialization())
    }

    /// The error for a repository that does not exist.
    pub fn missing(&self) -> HubError {
        let Self { name, revision, .. } = self;
        HubError::Invalid(match self.kind {
            Kind::Model => {
                format!("the Hub has no model {name} with a {CONFIG} at revision {revision}; check the spelling")
            }
            Kind::Dataset => format!("the Hub has no dataset {name}; check the spelling"),
        })
    }

    /// The error for one that has this `problem`.
    pub fn unusable(&self, problem: String) -> HubError {
        HubError::Invalid(format!("{} cannot be used: {problem}", self.name))
    }

    /// The Hub's address for `path`.
    pub(crate) fn at(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path.split('/'));
        }
        url
    }

    pub(crate) fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    /// The token goes to the Hub itself, and never to the storage behind it.
    pub(crate) fn request(&self, method: Method, url: &Url) -> RequestBuilder {
        let request = self.client.request(method, url.clone());
        match self.authorization.as_ref().filter(|_| self.is_hub(url)) {
            Some(authorization) => request.header(AUTHORIZATION, authorization),
            None => request,
        }
    }

    fn url(&self, revision: &str, file: &str) -> Url {
        let mut url = self.at(&format!("{}{}", if self.kind == Kind::Dataset { "datasets/" } else { "" }, self.name));
        if let Ok(mut path) = url.path_segments_mut() {
            path.extend(["resolve", revision]).extend(file.split('/'));
        }
        url
    }

    /// Follows redirects to the answer, or to one that has the `wanted` header. `None` means no such file or range.
    fn send(
        &self,
        method: Method,
        url: &Url,
        file: &str,
        adjust: impl Fn(RequestBuilder) -> RequestBuilder,
        wanted: Option<&str>,
    ) -> Result<Option<Response>, HubError> {
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let (is_hub, request) =
                (self.is_hub(&url), self.request(method.clone(), &url).header(ACCEPT_ENCODING, "identity"));
            // The address of a stored file is signed, so it stays out of messages.
            let response = adjust(request).send().map_err(|error| self.broken(file, &error.without_url()))?;
            let status = response.status();
            let suffices = wanted.is_some_and(|name| header(&response, name).is_some());
            if status.is_success() || status.is_redirection() && suffices {
                return Ok(Some(response));
            }
            if !status.is_redirection() {
                return self.refusal(&response, file, is_hub).map_or(Ok(None), Err);
            }
            let target = header(&response, "location").and_then(|location| url.join(location).ok());
            url = target.ok_or_else(|| self.failure(file, "a redirect leads nowhere"))?;
        }
        Err(self.failure(file, "too many redirects"))
    }

    /// The error that a failing status stands for, unless it only says that the file or range does not exist.
    fn refusal(&self, response: &Response, file: &str, is_hub: bool) -> Option<HubError> {
        let denied = |advice| HubError::Denied { name: self.name.into(), advice };
        Some(match (header(response, "x-error-code"), response.status()) {
            (Some("EntryNotFound"), _) | (_, StatusCode::RANGE_NOT_SATISFIABLE) => return None,
            (Some("RevisionNotFound"), _) => {
                HubError::Invalid(format!("{} has no revision {}", self.name, self.revision))
            }
            (Some("GatedRepo"), _) => denied("it is gated; accept its terms on its page, and set HF_TOKEN"),
            (Some("RepoNotFound"), StatusCode::NOT_FOUND) => self.missing(),
            // From the storage behind the Hub, these statuses say nothing of the repository.
            (None, StatusCode::NOT_FOUND) if is_hub => return None,
            (_, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) if is_hub => {
                denied("check the spelling; if it is private or gated, set HF_TOKEN to a token that can read it")
            }
            (_, status) => HubError::Transfer {
                problem: format!("{}: the server answered {status}", self.doing(file)),
                retry_after: retry_after(response),
            },
        })
    }
}

fn bearer(token: &str) -> Result<HeaderValue, HubError> {
    let mut value = HeaderValue::from_str(&format!("Bearer {token}"))
        .map_err(|_| HubError::Invalid("HF_TOKEN, or the token file, holds more than a token".into()))?;
    value.set_sensitive(true);
    Ok(value)
}

fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// The wait that a server asks for: by `Retry-After`, or as the Hub does by `RateLimit: "api";r=0;t=55`.
pub fn retry_after(response: &Response) -> Duration {
    let reset = || Some(header(response, "ratelimit")?.split_once(";r=0;t=")?.1);
    let seconds = header(response, "retry-after").or_else(reset).and_then(|seconds| seconds.parse().ok());
    Duration::from_secs(seconds.unwrap_or(0)).min(LONGEST_WAIT)
}

/// An error with its causes, since the outermost one rarely says what happened.
pub fn causes(error: &dyn Error) -> String {
    iter::successors(Some(error), |&error| error.source()).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
