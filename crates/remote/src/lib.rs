//! A model behind an OpenAI-compatible server: one call of its chat completions, what kind of trouble a failure is,
//! and the pauses while it is down.
//!
//! It must not know what the model is asked.

mod pause;

use std::{env, error::Error, fmt, time::Duration};

use parking_lot::Mutex;
use reqwest::{
    Url,
    header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER},
    redirect,
};
use serde_json::{Value, json};
use tracing::info;
use troupe_episode::Scoring;
use troupe_input::{InputError, secrets};
use troupe_settings::RunFile;

pub use self::pause::{Outage, Patience, Pauses, Reminder};

const PATH: &str = "/chat/completions";
/// Servers share no status or code for it, so it is known by their words.
const OVER_CONTEXT: [&str; 4] = ["context length", "context size", "context window", "model length"];
/// From a server that blames itself, these may be about time.
const TOO_MUCH: [&str; 3] = ["too long", "too large", "token count"];

/// The settings of a server, which are in the run file's `table`.
#[allow(missing_docs)]
pub struct Server<'a> {
    pub table: &'static str,
    pub url: &'a str,
    pub model: &'a str,
    pub key_variable: &'a str,
    /// Whether it is a mistake if that is not set.
    pub needs_key: bool,
    pub insecure: bool,
    pub options: &'a toml::Table,
}

/// One of a [`Server`].
pub struct Client {
    table: &'static str,
    http: reqwest::Client,
    url: Url,
    /// The model, and the options.
    fields: serde_json::Map<String, Value>,
    /// The optional fields that it does without.
    refused: Mutex<Vec<&'static str>>,
    key_advice: String,
}

/// Why a call has no answer, in words that follow the model's name.
#[derive(Debug, PartialEq)]
pub enum Trouble {
    /// It is down or overloaded, and may have said for how long.
    Busy(String, Duration),
    /// It gave no answer in time.
    Late(String),
    /// The request does not fit its context.
    TooLong(String),
    /// It refused an optional field, which is now left out.
    Reworded,
    /// It does not accept the key.
    Denied(String),
    /// It blames the request.
    Rejected(String),
    /// It blames itself or ran out of time, which a long request may cause.
    Broken(String),
    /// The caller can make nothing of its answer.
    Unreadable(String),
    /// The same, because a limit cut it off.
    CutOff(String),
}

impl fmt::Display for Trouble {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Busy(said, _)
            | Self::TooLong(said)
            | Self::Denied(said)
            | Self::Rejected(said)
            | Self::Late(said)
            | Self::Unreadable(said)
            | Self::CutOff(said)
            | Self::Broken(said) => formatter.write_str(said),
            Self::Reworded => formatter.write_str("refused a field"),
        }
    }
}

impl Client {
    /// Checks the settings, and makes no call.
    pub fn new(run: &RunFile, server: &Server) -> Result<Self, InputError> {
        let Server { table, key_variable: variable, options, .. } = *server;
        let blame = |name: &str, problem: &dyn fmt::Display| run.error(&format!("{table}.{name}"), problem);
        let url = endpoint(server.url, table).map_err(|problem| blame("url", &problem))?;
        let (is_local, is_plain) = (secrets::is_loopback(url.host_str().unwrap_or_default()), url.scheme() == "http");
        let mut headers = HeaderMap::new();
        if variable.is_empty() || !variable.chars().all(|it| it.is_ascii_alphanumeric() || it == '_') {
            return Err(blame("key_variable", &"give the name of a variable, and not the key itself"));
        }
        let key = env::var(variable).ok().filter(|key| !key.trim().is_empty());
        if let Some(key) = &key {
            secrets::hide(key, true);
            if is_plain && !is_local && !server.insecure {
                let advice = format!("use https://, or set {table}.insecure = true if the network is yours");
                return Err(blame("url", &format!("{variable} would cross the network in clear; {advice}")));
            }
            let mut value = HeaderValue::from_str(&format!("Bearer {}", key.trim()))
                .map_err(|_| blame("key_variable", &format!("{variable} holds more than a key")))?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        } else if server.needs_key {
            return Err(blame("key_variable", &"that variable is not set"));
        }
        let is_ours = |name: &str| ["model", "messages", "stream", "tools"].contains(&name);
        let is_secret = |name: &str, value: Option<&str>| value.is_some_and(|value| secrets::is_secret(name, value));
        if let Some((name, _)) = options.iter().find(|(name, it)| is_ours(name) || is_secret(name, it.as_str())) {
            return Err(blame(&format!("options.{name}"), &"this field cannot be set here"));
        }

        // Uvicorn closes an idle connection after 5 s, and a request that crossed that would be lost.
        let mut http = reqwest::Client::builder().pool_idle_timeout(Duration::from_secs(2));
        http =
            http.default_headers(headers).redirect(redirect::Policy::none()).connect_timeout(Duration::from_secs(10));
        // A machine with no certificate store can still reach a plain server.
        http = if is_plain { http.tls_certs_only([]) } else { http };
        let http = if is_local { http.no_proxy() } else { http }.build();
        let options = options.iter().map(|(name, value)| (name.clone(), json!(value)));
        Ok(Self {
            table,
            http: http.map_err(|error| blame("url", &cause(&error)))?,
            url,
            fields: options.chain([("model".into(), json!(server.model))]).collect(),
            refused: Mutex::default(),
            key_advice: match key {
                Some(_) => format!("Check the key in {variable}"),
                None => format!("Set {variable}, or name the variable that has the key in {table}.key_variable"),
            },
        })
    }

    /// The model's message, and whether a limit cut it off. Some models refuse some `optional` fields, and do without.
    pub async fn complete(
        &self,
        required: impl IntoIterator<Item = (&'static str, Value)>,
        mut optional: Vec<(&'static str, Value)>,
        limit: Duration,
        taken: &mut Scoring,
    ) -> Result<(Value, bool), Trouble> {
        optional.retain(|(name, _)| !self.fields.contains_key(*name) && !self.refused.lock().contains(name));
        let (sent, mut body) = (Vec::from_iter(optional.iter().map(|(name, _)| *name)), self.fields.clone());
        body.extend(optional.into_iter().chain(required).map(|(name, value)| (name.to_owned(), value)));
        let request = self.http.post(self.url.clone()).header(CONTENT_TYPE, "application/json").timeout(limit);
        let failed = |error: reqwest::Error| match cause(&error) {
            cause if cause.contains("certificate") => {
                Trouble::Rejected(format!("at {} is not trusted: {cause}", self.url))
            }
            _ if error.is_timeout() && !error.is_connect() => {
                Trouble::Late(format!("gave no answer in {limit:?} ({}.timeout_seconds)", self.table))
            }
            cause => Trouble::Busy(format!("at {} cannot be reached: {cause}", self.url), Duration::ZERO),
        };
        let response = request.body(Value::from(body).to_string()).send().await;
        taken.judge_calls += u64::from(!response.as_ref().is_err_and(reqwest::Error::is_connect));
        let response = response.map_err(failed)?;
        let asked = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.trim().parse().ok());
        let asked = asked.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or_default();
        let (status, text) = (response.status(), response.text().await.map_err(failed)?);

        let answer: Value = serde_json::from_str(&text).unwrap_or_default();
        let count = |name: &str| answer["usage"][name].as_u64().unwrap_or(0);
        let (judge_prompt_tokens, judge_completion_tokens) = (count("prompt_tokens"), count("completion_tokens"));
        *taken = *taken + Scoring { judge_prompt_tokens, judge_completion_tokens, ..Scoring::default() };
        if let Some(choice) = answer["choices"].get(0).filter(|_| status.is_success()) {
            let mut message = choice["message"].clone();
            scrub(&mut message);
            return Ok((message, choice["finish_reason"] == "length"));
        }
        let message = answer["error"]["message"].as_str().unwrap_or(&text);
        let (words, quoted) = (message.to_lowercase(), secrets::scrub_echo(message));
        let quoted: String = quoted.trim().replace(char::is_control, " ").chars().take(300).collect();
        let said = format!("at {} answered {status}: {quoted}", self.url);
        Err(match status.as_u16() {
            401 => Trouble::Denied(format!("{said}. {}", self.key_advice)),
            403 => Trouble::Rejected(format!("{said}. {}", self.key_advice)),
            413 => Trouble::TooLong(said),
            // One request may be over a limit on tokens a minute, which no wait would mend.
            429 if words.contains("too large") => Trouble::TooLong(said),
            400 | 422 | 500 if OVER_CONTEXT.iter().any(|it| words.contains(it)) => Trouble::TooLong(said),
            400 | 422 if TOO_MUCH.iter().any(|it| words.contains(it)) => Trouble::TooLong(said),
            400 | 422 if let Some(refused) = sent.iter().find(|name| words.contains(**name)) => {
                let mut known = self.refused.lock();
                if !known.contains(refused) {
                    known.push(refused);
                    info!("the server of {}.url refuses `{refused}`, which is left out from now on", self.table);
                }
                Trouble::Reworded
            }
            402 | 409 | 429 | 503 | 529 => Trouble::Busy(said, asked),
            408 => Trouble::Broken(said),
            300..500 | 501 => Trouble::Rejected(said),
            // A page that is no completion comes from a wrong URL. Some gateways report an outage as a success.
            _ if status.is_success() && answer.get("error").is_none() => Trouble::Rejected(said),
            _ => Trouble::Broken(said),
        })
    }
}

/// The address of chat completions, from that of a server, of its API or of the method itself.
fn endpoint(written: &str, table: &str) -> Result<Url, String> {
    if written.contains(['@', '?']) {
        // The URL is left out of the message, as it may hold a secret.
        return Err(format!(
            "a URL cannot carry a password or a query; put the key in the variable of {table}.key_variable"
        ));
    }
    let parsed = Url::parse(written.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = parsed.ok_or_else(|| format!("`{written}` is not a URL such as http://127.0.0.1:8080/v1"))?;
    let base = url.path().trim_end_matches('/').trim_end_matches(PATH).to_owned();
    url.set_path(&format!("{}{PATH}", if url.path() == "/" { "/v1" } else { &base }));
    Ok(url)
}

fn scrub(value: &mut Value) {
    match value {
        Value::String(text) => *text = secrets::scrub(text).into(),
        Value::Array(items) => items.iter_mut().for_each(scrub),
        Value::Object(fields) => fields.values_mut().for_each(scrub),
        _ => {}
    }
}

fn cause(error: &(dyn Error + 'static)) -> String {
    troupe_service::net::root_cause(error).to_string()
}

#[cfg(test)]
mod tests {
    fn endpoint(written: &str) -> Result<reqwest::Url, String> {
        super::endpoint(written, "judge")
    }

    #[test]
    fn a_url_may_be_of_the_server_its_api_or_the_method() {
        for path in ["", "/", "/v1", "/v1/", "/v1/chat/completions"] {
            assert_eq!(endpoint(&format!("http://a:1{path}")).unwrap().as_str(), "http://a:1/v1/chat/completions");
        }
        assert_eq!(endpoint("https://a/v1beta/openai/").unwrap().path(), "/v1beta/openai/chat/completions");
        for wrong in ["a:1", "ws://a", "https://me:hush@a", "https://a/v1?key=hush"] {
            assert!(!endpoint(wrong).unwrap_err().contains("hush"));
        }
    }
}
