//! The Environment service of another server, passed on as it is, so that actors reach one that is private.

use std::{error::Error, pin::Pin};

use tokio_stream::{Stream, StreamExt};
use tonic::{Request, Response, Status, Streaming};
use troupe_proto::{
    DescribeRequest, Description, MAX_MESSAGE_BYTES, Observation, PlayRequest,
    environment_server::{self, EnvironmentServer},
};
use troupe_service::net;

use crate::{MAX_REQUEST_BYTES, client::Server};

/// Serves what `server` does.
pub fn relay(server: Server) -> EnvironmentServer<Relay> {
    EnvironmentServer::new(Relay(server))
        .max_decoding_message_size(MAX_REQUEST_BYTES)
        .max_encoding_message_size(MAX_MESSAGE_BYTES)
}

/// The handler inside [`relay()`].
pub struct Relay(Server);

#[tonic::async_trait]
impl environment_server::Environment for Relay {
    type PlayStream = Pin<Box<dyn Stream<Item = Result<Observation, Status>> + Send>>;

    async fn describe(&self, _: Request<DescribeRequest>) -> Result<Response<Description>, Status> {
        self.0.describe().await.map(Response::new).map_err(passed_on)
    }

    async fn play(&self, request: Request<Streaming<PlayRequest>>) -> Result<Response<Self::PlayStream>, Status> {
        let requests = request.into_inner().map_while(Result::ok);
        let answers = self.0.client.clone().play(requests).await.map_err(passed_on)?.into_inner();
        Ok(Response::new(Box::pin(answers.map(|answer| answer.map_err(passed_on)))))
    }
}

/// A broken connection is known by its source, which does not cross the wire.
fn passed_on(status: Status) -> Status {
    if status.source().is_some() { Status::unavailable(net::explain(&status)) } else { status }
}
