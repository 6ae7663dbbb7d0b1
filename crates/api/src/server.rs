//! The routes.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Router,
    body::{Body, to_bytes},
    http::{HeaderMap, Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::{
    StreamExt,
    future::{BoxFuture, try_join_all},
    stream,
};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{Answer, Api, Ask, Error, Items, Request, responses, stream::Stream};

/// A larger request is refused.
pub const MAX_BODY_BYTES: usize = 8 << 20;

/// Takes an answer's start, each time that more of it is sure.
pub type Progress = watch::Sender<Answer>;

/// Who answers the requests of one client.
pub trait Host: Send + Sync + 'static {
    /// The names of its models.
    fn models(&self) -> Vec<String>;

    /// Where earlier responses are kept.
    fn items(&self) -> &Items;

    /// Hears of a request that got `error`, which the client may well swallow.
    fn refused(&self, _error: &Error) {}

    /// Makes the reply that has this `place` among those to `ask`. It is dropped if the client leaves.
    fn answer(
        &self,
        ask: Arc<Ask>,
        place: usize,
        progress: Option<Progress>,
    ) -> impl Future<Output = Result<Answer, Error>> + Send;
}

/// The three APIs and `/v1/models`. `find` gives the host of a request's key.
pub fn router<H: Host>(find: impl Fn(&str) -> Result<Arc<H>, Error> + Clone + Send + Sync + 'static) -> Router {
    Router::new().fallback(async move |request: axum::extract::Request| {
        let (head, body) = request.into_parts();
        let (path, headers) = (head.uri.path(), &head.headers);
        // Read first, since a client that is still sending would see a reset in place of an error.
        let body = to_bytes(body, MAX_BODY_BYTES).await.map_err(|error| {
            let problem = format!("the body cannot be read, and may have {} MiB: {error}", MAX_BODY_BYTES >> 20);
            Error::new(StatusCode::PAYLOAD_TOO_LARGE, problem)
        });
        let answering = async {
            let host = find(key(headers))?;
            let routing = async { route(Arc::clone(&host), &head.method, path, &body?).await };
            routing.await.inspect_err(|error| host.refused(error))
        };
        answering.await.unwrap_or_else(|error| failure(path, headers, &error))
    })
}

/// An error for a request that is turned away before it gets here.
pub fn refuse(path: &str, headers: &HeaderMap, status: StatusCode, reason: &str) -> Response {
    failure(path, headers, &Error::new(status, reason))
}

fn failure(path: &str, headers: &HeaderMap, error: &Error) -> Response {
    let is_anthropic = path.starts_with("/v1/messages") || headers.contains_key("anthropic-version");
    (error.status, whole(&error.body(if is_anthropic { Api::Messages } else { Api::Chat }))).into_response()
}

fn key(headers: &HeaderMap) -> &str {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    text("x-api-key").or_else(|| Some(text("authorization")?.split_once(' ')?.1)).unwrap_or_default().trim()
}

fn whole(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

async fn route<H: Host>(host: Arc<H>, method: &Method, path: &str, body: &[u8]) -> Result<Response, Error> {
    let api = match (method, path.trim_end_matches('/')) {
        (&Method::POST, "/v1/chat/completions") => Api::Chat,
        (&Method::POST, "/v1/responses") => Api::Responses,
        (&Method::POST, "/v1/messages") => Api::Messages,
        (&Method::GET, "/v1/models") => {
            let names = host.models();
            let (data, first, last) = (Value::from_iter(names.iter().map(|it| model(it))), names.first(), names.last());
            return Ok(whole(
                &json!({"object": "list", "data": data, "has_more": false, "first_id": first, "last_id": last}),
            ));
        }
        (&Method::GET, path) if let Some(name) = path.strip_prefix("/v1/models/") => {
            let found = host.models().into_iter().find(|own| *own == name.replace("%2F", "/"));
            return found
                .map(|name| whole(&model(&name)))
                .ok_or_else(|| Error::no_model(format!("no model is `{name}`")));
        }
        _ => {
            let known = "POST /v1/chat/completions, /v1/responses and /v1/messages, and GET /v1/models";
            return Err(Error::new(StatusCode::NOT_FOUND, format!("there is no {method} {path}; there are {known}")));
        }
    };
    let request = Arc::new(api.read(body, host.items())?);
    let (progress, watched) = watch::channel(Answer::default());
    let progress = (request.is_streamed && request.count == 1).then_some(progress);
    let answering = Box::pin(answer(host, Arc::clone(&request), progress));
    if !request.is_streamed {
        return Ok(whole(&request.whole(&answering.await?)));
    }

    // The status waits for the first event, so that a refusal has its own.
    let (first, rest) = Flow { answering, watched, stream: Stream::new(request) }.next().await.map_err(|it| it.0)?;
    let rest = stream::unfold(rest, async |flow| {
        Some(flow?.next().await.unwrap_or_else(|(error, stream)| (stream.fail(&error), None)))
    });
    let body = Body::from_stream(stream::iter([first]).chain(rest).map(Ok::<_, Infallible>));
    Ok(([(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")], body).into_response())
}

async fn answer<H: Host>(
    host: Arc<H>,
    request: Arc<Request>,
    progress: Option<Progress>,
) -> Result<Vec<Answer>, Error> {
    let replies = (0..request.count).map(|place| host.answer(Arc::clone(&request.ask), place, progress.clone()));
    let answers = try_join_all(replies).await?;
    if let (Api::Responses, [answer]) = (request.api, &answers[..]) {
        responses::keep(&request, answer, host.items());
    }
    Ok(answers)
}

/// A stream whose answer is still being made.
struct Flow {
    answering: BoxFuture<'static, Result<Vec<Answer>, Error>>,
    watched: watch::Receiver<Answer>,
    stream: Stream,
}

impl Flow {
    /// The next events, and what gives any more.
    async fn next(mut self) -> Result<(String, Option<Self>), (Error, Stream)> {
        tokio::select! {
            biased;
            answers = &mut self.answering => match answers {
                Ok(answers) => Ok((self.stream.finish(&answers), None)),
                Err(error) => Err((error, self.stream)),
            },
            Ok(()) = self.watched.changed() => {
                let events = self.stream.advance(&self.watched.borrow_and_update());
                Ok((events, Some(self)))
            }
        }
    }
}

/// With the members that either maker's clients need.
fn model(name: &str) -> Value {
    json!({
        "id": name, "object": "model", "created": 0, "owned_by": "troupe",
        "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active",
    })
}
