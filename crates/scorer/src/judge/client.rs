//! One call of OpenAI's chat completions, and what kind of trouble its failure is.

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

const PATH: &str = "/chat/completions";
/// What makes a verdict repeatable and well formed. Some models refuse some of these, and do without.
const OPTIONAL: [&str; 3] = ["temperature", "seed", "response_format"];
/// Servers share no status or code for it, so it is known by their words.
const OVER_CONTEXT: [&str; 4] = ["context length", "context size", "context window", "model length"];
/// From a server that blames itself, these may be about time.
const TOO_MUCH: [&str; 3] = ["too long", "too large", "token count"];

pub(super) struct Client {
    http: reqwest::Client,
    url: Url,
    /// The model, and `judge.options`.
    fields: serde_json::Map<String, Value>,
    optional: Mutex<Vec<&'static str>>,
    key_advice: String,
}

#[derive(Debug, PartialEq)]
pub(super) enum Trouble {
    /// It is down or overloaded, and may have said for how long.
    Busy(String, Duration),
    Late(Duration),
    TooLong(String),
    /// It refused an optional field, which is now left out.
    Reworded,
    /// It does not accept the key.
    Denied(String),
    /// It blames the request.
    Rejected(String),
    /// It blames itself or ran out of time, which a long request may cause.
    Broken(String),
    Unreadable(String),
    CutOff,
}

impl fmt::Display for Trouble {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Busy(said, _)
            | Self::TooLong(said)
            | Self::Denied(said)
            | Self::Rejected(said)
            | Self::Broken(said) => formatter.write_str(said),
            Self::Late(limit) => write!(formatter, "gave no answer in {limit:?} (judge.timeout_seconds)"),
            Self::Reworded => formatter.write_str("refused a field"),
            Self::Unreadable(problem) => {
                write!(formatter, "gave an unreadable verdict: {}", secrets::scrub_echo(problem))
            }
            Self::CutOff => formatter.write_str("ran out of tokens before its verdict was complete"),
        }
    }
}

impl Client {
    pub fn new(run: &RunFile) -> Result<Self, InputError> {
        let judge = &run.settings.judge;
        let url =
            endpoint(judge.url.as_deref().unwrap_or_default()).map_err(|problem| run.error("judge.url", problem))?;
        let (is_local, is_plain) = (secrets::is_loopback(url.host_str().unwrap_or_default()), url.scheme() == "http");
        let (variable, mut headers) = (&judge.key_variable, HeaderMap::new());
        if variable.is_empty() || !variable.chars().all(|it| it.is_ascii_alphanumeric() || it == '_') {
            return Err(run.error("judge.key_variable", "give the name of a variable, and not the key itself"));
        }
        let key = env::var(variable).ok().filter(|key| !key.trim().is_empty());
        if let Some(key) = &key {
            secrets::hide(key, true);
            if is_plain && !is_local && !judge.insecure {
                let advice = "use https://, or set judge.insecure = true if the network is yours";
                return Err(run.error("judge.url", format!("{variable} would cross the network in clear; {advice}")));
            }
            let mut value = HeaderValue::from_str(&format!("Bearer {}", key.trim()))
                .map_err(|_| run.error("judge.key_variable", format!("{variable} holds more than a key")))?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        } else if *variable != troupe_settings::Judge::default().key_variable {
            return Err(run.error("judge.key_variable", "that variable is not set"));
        }
        let is_ours = |name: &str| ["model", "messages", "stream"].contains(&name);
        let is_secret = |name: &str, value: Option<&str>| value.is_some_and(|value| secrets::is_secret(name, value));
        if let Some((name, _)) = judge.options.iter().find(|(name, it)| is_ours(name) || is_secret(name, it.as_str())) {
            return Err(run.error(&format!("judge.options.{name}"), "this field cannot be set here"));
        }

        // Uvicorn closes an idle connection after 5 s, and a request that crossed that would be lost.
        let mut http = reqwest::Client::builder().pool_idle_timeout(Duration::from_secs(2));
        http =
            http.default_headers(headers).redirect(redirect::Policy::none()).connect_timeout(Duration::from_secs(10));
        // A machine with no certificate store can still reach a plain server.
        http = if is_plain { http.tls_certs_only([]) } else { http };
        let http = if is_local { http.no_proxy() } else { http }.build();
        let options = judge.options.iter().map(|(name, value)| (name.clone(), json!(value)));
        Ok(Self {
            http: http.map_err(|error| run.error("judge.url", cause(&error)))?,
            url,
            fields: options.chain([("model".into(), json!(judge.model))]).collect(),
            optional: Mutex::new(OPTIONAL.into_iter().filter(|name| !judge.options.contains_key(*name)).collect()),
            key_advice: match key {
                Some(_) => format!("Check the key in {variable}"),
                None => format!("Set {variable}, or name the variable that has the key in judge.key_variable"),
            },
        })
    }

    /// The model's answer, which should fit `schema`, and whether a limit cut it off.
    pub async fn complete(
        &self,
        messages: Value,
        schema: Value,
        limit: Duration,
        taken: &mut Scoring,
    ) -> Result<(String, bool), Trouble> {
        let format =
            json!({ "type": "json_schema", "json_schema": { "name": "verdict", "strict": true, "schema": schema } });
        let (sent, mut body) = (self.optional.lock().clone(), self.fields.clone());
        let optional = OPTIONAL.into_iter().zip([json!(0), json!(0), format]).filter(|(name, _)| sent.contains(name));
        body.extend(optional.chain([("messages", messages)]).map(|(name, value)| (name.to_owned(), value)));
        let request = self.http.post(self.url.clone()).header(CONTENT_TYPE, "application/json").timeout(limit);
        let failed = |error: reqwest::Error| match cause(&error) {
            cause if cause.contains("certificate") => {
                Trouble::Rejected(format!("at {} is not trusted: {cause}", self.url))
            }
            _ if error.is_timeout() && !error.is_connect() => Trouble::Late(limit),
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
            let content = choice["message"]["content"].as_str().unwrap_or_default();
            return Ok((secrets::scrub(content).into(), choice["finish_reason"] == "length"));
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
                let mut optional = self.optional.lock();
                if let Some(at) = optional.iter().position(|name| name == refused) {
                    info!("the judge refuses `{}`, which is left out from now on", optional.remove(at));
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
fn endpoint(written: &str) -> Result<Url, String> {
    if written.contains(['@', '?']) {
        // The URL is left out of the message, as it may hold a secret.
        return Err(
            "a URL cannot carry a password or a query; put the key in the variable of judge.key_variable".into()
        );
    }
    let parsed = Url::parse(written.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = parsed.ok_or_else(|| format!("`{written}` is not a URL such as http://127.0.0.1:8080/v1"))?;
    let base = url.path().trim_end_matches('/').trim_end_matches(PATH).to_owned();
    url.set_path(&format!("{}{PATH}", if url.path() == "/" { "/v1" } else { &base }));
    Ok(url)
}

fn cause(error: &(dyn Error + 'static)) -> String {
    troupe_service::net::root_cause(error).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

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
