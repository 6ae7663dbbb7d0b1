//! One environment object on one server, over either protocol. It is never handed to another episode, so no idle
//! connection holds a slot that another client could use.

use std::{fmt::Display, sync::Arc};

use serde_json::{Value, json};
use tokio::time::Instant;
use troupe_environment::EnvError;
use troupe_service::net::Backoff;

use crate::{
    capacity::STUCK_AFTER,
    endpoint::{Endpoint, Profile},
    http,
    queue::Seat,
    socket::Socket,
    wire::{Fault, Frame, within},
};

pub(crate) struct Session {
    pub endpoint: Arc<Endpoint>,
    pub profile: Arc<Profile>,
    seat: Arc<Seat>,
    /// `None` over HTTP, and while the session is being replaced.
    socket: Option<Socket>,
    /// Over HTTP only.
    episode_id: Value,
}

impl Session {
    pub async fn open(endpoint: Arc<Endpoint>, seat: Arc<Seat>, arguments: &Value) -> Result<(Self, Frame), Fault> {
        let profile = endpoint.profile().await?;
        let mut session = Self { endpoint, profile, seat, socket: None, episode_id: Value::Null };
        session.reset(arguments).await.map(|frame| (session, frame))
    }

    /// Starts again with a new environment object on the same server, and waits a while if the slot is taken.
    pub async fn reopen(&mut self, arguments: &Value) -> Result<Frame, Fault> {
        let (mut backoff, began) = (Backoff::default(), Instant::now());
        loop {
            if let Some(socket) = self.socket.take() {
                socket.close().await;
            }
            match self.reset(arguments).await {
                Err(Fault::Full(_)) if began.elapsed() / STUCK_AFTER < self.endpoint.patience => backoff.wait().await,
                outcome => return outcome,
            }
        }
    }

    pub async fn step(&self, action: &Value) -> Result<Frame, Fault> {
        let frame = within(self.endpoint.patience, async {
            match &self.socket {
                Some(socket) => Frame::read(socket.call("step", action, "observation").await?),
                None => http::step(&self.endpoint, &self.episode_id, action).await,
            }
        })
        .await;
        if frame == Err(Fault::Evicted) {
            self.seat.evicted();
        }
        frame
    }

    /// The MCP tools of an episode that `arguments` have just opened with `opening`.
    pub async fn tools(&mut self, arguments: &Value, opening: &mut Frame) -> Result<Vec<Value>, Fault> {
        if let Some(socket) = &self.socket {
            let request = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {} });
            let answer = within(self.endpoint.patience, socket.call("mcp", &request, "mcp")).await.unwrap_or_default();
            if let Some(tools) = answer["result"]["tools"].as_array().filter(|tools| !tools.is_empty()) {
                return Ok(tools.clone());
            }
        }
        let listing = match self.step(&json!({ "type": "list_tools" })).await {
            Ok(mut frame) => frame.observation.remove("tools"),
            Err(Fault::Invalid(_) | Fault::Refused | Fault::Raised(_)) => None,
            Err(fault) => return Err(fault),
        };
        // That may have counted as a step.
        *opening = self.reopen(arguments).await?;
        Ok(listing.as_ref().and_then(Value::as_array).cloned().unwrap_or_default())
    }

    /// A failure that names this server.
    pub fn blame(&self, problem: impl Display) -> EnvError {
        EnvError::Failed(format!("{}: {problem}", self.endpoint))
    }

    async fn reset(&mut self, arguments: &Value) -> Result<Frame, Fault> {
        let endpoint = &self.endpoint;
        if self.profile.speaks_ws {
            let socket = self.socket.insert(endpoint.promptly(Socket::open(endpoint, self.seat.clone())).await?);
            return Frame::read(within(endpoint.patience, socket.call("reset", arguments, "observation")).await?);
        }
        let (id, frame) = within(endpoint.patience, http::reset(endpoint, arguments)).await?;
        self.episode_id = id;
        Ok(frame)
    }
}
