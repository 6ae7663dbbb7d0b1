//! The dialect of servers that keep episodes over HTTP, each under an id.

use reqwest::{Method, StatusCode, header::CONTENT_TYPE};
use serde_json::{Value, json};

use crate::{
    endpoint::{self, Endpoint},
    wire::{self, Fault, Frame},
};

/// Starts an episode, and gives its id and its first frame.
pub(crate) async fn reset(endpoint: &Endpoint, arguments: &Value) -> Result<(Value, Frame), Fault> {
    let answer = post(endpoint, "/reset", arguments).await?;
    let ids = [&answer["state"], &answer, &answer["observation"]].map(|part| &part["episode_id"]);
    let Some(id) = ids.into_iter().find(|id| !id.is_null()).cloned() else {
        let problem = "/reset gave no `episode_id`, so it keeps no episodes over HTTP; give a ws:// or wss:// URL";
        return Err(Fault::Broken(problem.into()));
    };
    Ok((id, Frame::read(answer)?))
}

pub(crate) async fn step(endpoint: &Endpoint, id: &Value, action: &Value) -> Result<Frame, Fault> {
    Frame::read(post(endpoint, "/step", &json!({ "action": action, "episode_id": id })).await?)
}

async fn post(endpoint: &Endpoint, path: &str, body: &Value) -> Result<Value, Fault> {
    let request = endpoint.request(Method::POST, path).header(CONTENT_TYPE, "application/json").body(body.to_string());
    let response = endpoint::send(request).await?;
    let status = response.status();
    let body = endpoint::body(response).await?;
    let answered = || format!("{path} answered {status}: {}", wire::shorten(&String::from_utf8_lossy(&body)));
    Err(match status {
        _ if status.is_success() => return wire::parse(&body),
        StatusCode::CONFLICT if path == "/step" => Fault::Evicted,
        StatusCode::CONFLICT => Fault::Full(None),
        StatusCode::UNPROCESSABLE_ENTITY => match wire::parse(&body).unwrap_or_default()["detail"].as_array() {
            // The envelope around the action is ours.
            Some(errors) if errors.iter().any(|error| error["loc"][0] == "body" && error["loc"][1] != "action") => {
                Fault::Broken(answered())
            }
            Some(errors) => Fault::Invalid(wire::complaints(errors)),
            None => Fault::Invalid(answered()),
        },
        StatusCode::BAD_REQUEST | StatusCode::INTERNAL_SERVER_ERROR => Fault::Raised(answered()),
        _ => endpoint::refusal(status, path),
    })
}
