//! One session on /ws.
//!
//! Requests have no ids, so an answer is only ever read for the request just sent: a socket whose caller stopped
//! waiting, or that spoke unasked, is dropped. A task of its own keeps reading between calls, which answers pings.

use std::{sync::Arc, time::Duration};

use futures_util::{SinkExt, StreamExt};
use reqwest::{Method, StatusCode, Upgraded, header};
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Error, Message,
        handshake::{client::generate_key, derive_accept_key},
        protocol::{Role, WebSocketConfig},
    },
};

use crate::{
    endpoint::{self, Endpoint},
    queue::Seat,
    wire::{self, Fault, MAX_ANSWER_BYTES},
};

/// How long a server gets to free the session's slot and hang up.
const FAREWELL: Duration = Duration::from_secs(2);
/// The library's default is zeroed for each read and kept by each socket, and most answers are small.
const READ_BUFFER_BYTES: usize = 16 << 10;

type Stream = WebSocketStream<Upgraded>;
type Call = (String, oneshot::Sender<Result<Value, Fault>>);

pub(crate) struct Socket {
    calls: mpsc::Sender<Call>,
    task: JoinHandle<()>,
}

impl Socket {
    /// Dials, and holds `seat` until the connection has closed.
    ///
    /// The upgrade goes through the HTTP client, so both kinds of request share certificates, proxies and credentials.
    pub async fn open(endpoint: &Endpoint, seat: Arc<Seat>) -> Result<Self, Fault> {
        let key = generate_key();
        let request = endpoint
            .request(Method::GET, "/ws")
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, &key);
        let response = endpoint::send(request).await?;
        let accept = derive_accept_key(key.as_bytes());
        if response.status() != StatusCode::SWITCHING_PROTOCOLS
            || response.headers().get(header::SEC_WEBSOCKET_ACCEPT).is_none_or(|given| *given != accept)
        {
            return Err(endpoint::refusal(response.status(), "/ws"));
        }
        let upgraded = response.upgrade().await.map_err(|error| Fault::Down(endpoint::cause(&error)))?;
        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BUFFER_BYTES)
            .max_frame_size(Some(MAX_ANSWER_BYTES))
            .max_message_size(Some(MAX_ANSWER_BYTES));
        let stream = Stream::from_raw_socket(upgraded, Role::Client, Some(config)).await;
        let (calls, inbox) = mpsc::channel(1);
        let task = tokio::spawn(async move { attend(stream, inbox, &seat).await });
        Ok(Self { calls, task })
    }

    /// Sends a message of type `kind`, and gives the `data` of its answer, whose type must be `expected`.
    pub async fn call(&self, kind: &str, data: &Value, expected: &str) -> Result<Value, Fault> {
        let (sender, answer) = oneshot::channel();
        // If the task has ended, the sender is dropped with the call.
        drop(self.calls.send((json!({ "type": kind, "data": data }).to_string(), sender)).await);
        let mut answer = answer.await.map_err(|_| Fault::Lost("it was discarded".into()))??;
        let content = answer.get_mut("data").map(Value::take).unwrap_or_default();
        match answer["type"].as_str() {
            Some("error") => Err(Fault::from_error(&content, data)),
            Some(kind) if kind == expected => Ok(content),
            _ => Err(out_of_turn()),
        }
    }

    /// Returns once the server has let the session go. Dropping the socket does the same in the background.
    pub async fn close(self) {
        drop(self.calls);
        drop(self.task.await);
    }
}

async fn attend(mut stream: Stream, mut calls: mpsc::Receiver<Call>, seat: &Seat) {
    loop {
        let (request, mut caller) = tokio::select! {
            biased;
            unasked = receive(&mut stream) => {
                drop(stream);
                if let Some((_, caller)) = calls.recv().await {
                    drop(caller.send(Err(unasked.map_or_else(|fault| fault, |message| interruption(&message)))));
                }
                return;
            }
            call = calls.recv() => match call {
                Some(call) => call,
                None => return drop(tokio::time::timeout(FAREWELL, hang_up(&mut stream)).await),
            },
        };
        let exchange = async {
            // A full server has already hung up, and its reason is still there to be read.
            drop(stream.send(Message::text(request)).await);
            receive(&mut stream).await
        };
        let answer = tokio::select! {
            answer = exchange => answer,
            () = caller.closed() => return seat.abandoned(),
        };
        let failed = answer.is_err();
        if caller.send(answer).is_err() || failed {
            return;
        }
    }
}

async fn receive(stream: &mut Stream) -> Result<Value, Fault> {
    loop {
        return match stream.next().await {
            Some(Ok(Message::Text(text))) => wire::parse(text.as_bytes()),
            Some(Ok(Message::Binary(bytes))) => wire::parse(&bytes),
            Some(Ok(Message::Close(Some(close)))) => {
                Err(Fault::Lost(wire::shorten(&format!("closed with code {} {}", close.code, close.reason))))
            }
            Some(Ok(Message::Close(None))) | None => Err(Fault::Lost("closed".into())),
            Some(Ok(_)) => continue,
            Some(Err(Error::Capacity(_))) => Err(Fault::too_large()),
            Some(Err(error)) => Err(Fault::Lost(endpoint::cause(&error))),
        };
    }
}

/// The server frees its slot before it closes, so waiting for that spares the next episode a refusal.
async fn hang_up(stream: &mut Stream) {
    drop(stream.send(Message::text(r#"{"type":"close"}"#)).await);
    while let Some(Ok(_)) = stream.next().await {}
}

/// What a message that nobody asked for means. It is never the fault of an action that has yet to be sent.
fn interruption(message: &Value) -> Fault {
    if message["type"] != "error" {
        return out_of_turn();
    }
    match Fault::from_error(&message["data"], &Value::Null) {
        fault @ (Fault::Full(_) | Fault::Down(_)) => fault,
        fault => Fault::Lost(fault.to_string()),
    }
}

fn out_of_turn() -> Fault {
    Fault::Broken(
        "its /ws does not answer as OpenEnv's does; if it keeps episodes over HTTP, set protocol = \"http\"".into(),
    )
}
