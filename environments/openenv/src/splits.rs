//! The splits that a server lists through OpenEnv's task routes.

use reqwest::{Method, RequestBuilder, StatusCode, header::CONTENT_TYPE};
use serde_json::{Value, json};

use crate::{
    endpoint::{self, Endpoint},
    wire::{self, Fault},
};

/// The name and size of the training split, and of the held-out one.
pub(crate) type Splits = [(String, u64); 2];

/// Those that are `named`, or else the first for training and the first for testing, or else for validation.
pub(crate) async fn discover(endpoint: &Endpoint, named: Option<&[String]>) -> Result<Option<Splits>, Fault> {
    let environments = ask(endpoint.request(Method::GET, "/list_environments")).await?;
    let name = environments[0].as_str().unwrap_or_default();
    let listed = match name {
        "" => Value::Null,
        _ => ask(endpoint.request(Method::GET, &format!("/{name}/splits"))).await?,
    };
    let listed = || listed.as_array().into_iter().flatten();
    let find = |field: &str, value: &str| listed().find(|split| split[field] == value)?["name"].as_str();
    let names = || listed().filter_map(|split| split["name"].as_str());
    let of_kind = |kind: &str| {
        let by_name = || names().find(|name| name.starts_with(kind));
        find("name", kind).or_else(by_name).or_else(|| find("type", kind))
    };
    let chosen = match named {
        Some([train, eval]) => find("name", train).zip(find("name", eval)),
        _ => of_kind("train").zip(of_kind("test").or_else(|| of_kind("validation"))),
    };
    let Some((train, eval)) = chosen else {
        let names = Vec::from_iter(names()).join(", ");
        let problem = format!("env.options.splits: the server's are [{}]", wire::shorten(&names));
        return named.map_or(Ok(None), |_| Err(Fault::Invalid(problem)));
    };
    let mut splits = [train, eval].map(|split| (split.to_owned(), 0));
    for (split, size) in &mut splits {
        let request = endpoint.request(Method::POST, &format!("/{name}/num_tasks"));
        let answer = ask(request.header(CONTENT_TYPE, "application/json").body(json!({ "split": split }).to_string()));
        *size = answer.await?["num_tasks"].as_u64().ok_or_else(|| {
            Fault::Invalid(format!("the server gives no size for its split `{split}`; set env.options.splits = []"))
        })?;
    }
    Ok(Some(splits))
}

/// Null if the server has no such route.
async fn ask(request: RequestBuilder) -> Result<Value, Fault> {
    let response = match request.send().await {
        Ok(response) => response,
        Err(error) if error.is_connect() => return Err(Fault::Down(endpoint::cause(&error))),
        // A server that has only the socket may hang up on anything else.
        Err(_) => return Ok(Value::Null),
    };
    match response.status() {
        status if status.is_success() => Ok(wire::parse(&endpoint::body(response).await?).unwrap_or_default()),
        status if status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED || status.as_u16() == 429 => {
            Err(Fault::Down(format!("its task routes answered {status}; env.options.splits = [] does without them")))
        }
        _ => Ok(Value::Null),
    }
}
