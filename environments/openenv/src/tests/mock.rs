//! A server that speaks both protocols on loopback. What a step does is spelt in its action's `say`.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard},
};

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, TcpStream},
    sync::Notify,
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, handshake::derive_accept_key, protocol::Role},
};

use crate::wire::MAX_ANSWER_BYTES;

pub struct Mock {
    pub address: String,
    /// Keeps the port until the server listens on it.
    socket: Mutex<Option<TcpSocket>>,
    state: Mutex<State>,
    /// Lets a `late` step answer.
    pub release: Notify,
    pub ponged: Notify,
}

#[derive(Default)]
pub struct State {
    /// Without one, it is a server of the HTTP dialect.
    pub schema: Option<Value>,
    pub capacity: usize,
    /// A line that every request's head must have.
    pub credential: Option<&'static str>,
    /// Every step raises, with an id in its text.
    pub broken: bool,
    /// Every step raises in the task with this seed.
    pub broken_seed: Option<u64>,
    /// No two resets look the same.
    pub drifts: bool,
    /// Offered at every reset.
    pub legal: Option<Value>,
    pub cannot_reset: bool,
    /// Offered through a `list_tools` step alone.
    pub tools: Option<Value>,
    /// What its task routes list. Each split has ten tasks for each letter of its name.
    pub splits: Option<Value>,
    pub open: usize,
    pub refusals: usize,
    pub resets: Vec<Value>,
    pub actions: Vec<Value>,
    /// The HTTP episodes that it holds, each with its count of steps.
    pub episodes: VecDeque<(usize, u64)>,
}

impl Mock {
    /// One that takes a string, and does not listen yet.
    pub fn reserve(capacity: usize) -> Arc<Self> {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let fields = json!({ "metadata": { "type": "object" }, "say": { "title": "Say", "type": "string" } });
        Arc::new(Self {
            address: socket.local_addr().unwrap().to_string(),
            socket: Mutex::new(Some(socket)),
            state: Mutex::new(State { schema: Some(json!({ "properties": fields })), capacity, ..State::default() }),
            release: Notify::new(),
            ponged: Notify::new(),
        })
    }

    pub fn start(capacity: usize) -> Arc<Self> {
        Self::reserve(capacity).listen()
    }

    pub fn listen(self: Arc<Self>) -> Arc<Self> {
        let (listener, mock) = (self.socket.lock().unwrap().take().unwrap().listen(128).unwrap(), self.clone());
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(mock.clone().serve(BufReader::new(stream)));
            }
        });
        self
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    async fn serve(self: Arc<Self>, mut stream: BufReader<TcpStream>) -> Option<()> {
        let mut head = String::new();
        while stream.read_line(&mut head).await.ok()? > 2 {}
        let header = |name: &str| head.lines().find_map(|line| line.strip_prefix(name));
        let mut body = vec![0; header("content-length: ").map_or(0, |length| length.parse().unwrap())];
        stream.read_exact(&mut body).await.ok()?;
        let (path, credential) = (head.split(' ').nth(1)?, self.state().credential);
        let (status, answer) = if credential.is_some_and(|line| !head.contains(line)) {
            (401, json!(head))
        } else if path == "/ws" {
            let accept = derive_accept_key(header("sec-websocket-key: ")?.as_bytes());
            let upgrade = "HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: websocket\r\nsec-websocket-accept";
            stream.write_all(format!("{upgrade}: {accept}\r\n\r\n").as_bytes()).await.ok()?;
            return self.admit(WebSocketStream::from_raw_socket(stream, Role::Server, None).await).await;
        } else {
            self.state().route(path, &serde_json::from_slice(&body).unwrap_or_default())
        };
        stream.write_all(format!("HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n{answer}").as_bytes()).await.ok()
    }

    async fn admit(&self, mut socket: WebSocketStream<BufReader<TcpStream>>) -> Option<()> {
        let (is_full, capacity) = {
            let mut state = self.state();
            let is_full = state.open >= state.capacity;
            *(if is_full { &mut state.refusals } else { &mut state.open }) += 1;
            (is_full, state.capacity)
        };
        if is_full {
            let refusal = json!({ "type": "error", "data": { "code": "CAPACITY_REACHED", "max_sessions": capacity } });
            socket.send(Message::text(refusal.to_string())).await.ok()?;
        } else {
            self.converse(&mut socket).await;
            self.state().open -= 1;
        }
        socket.close(None).await.ok()
    }

    async fn converse(&self, socket: &mut WebSocketStream<BufReader<TcpStream>>) -> Option<()> {
        let mut steps = 0;
        loop {
            let request: Value = match socket.next().await?.ok()? {
                Message::Text(text) => serde_json::from_str(&text).unwrap(),
                Message::Pong(_) => {
                    self.ponged.notify_one();
                    continue;
                }
                _ => return None,
            };
            let (data, say) = (&request["data"], request["data"]["say"].as_str().unwrap_or_default());
            let answer = match request["type"].as_str()? {
                "reset" => {
                    steps = 0;
                    self.state().reset(data)
                }
                "step" => self.state().step(data, &mut steps),
                "mcp" => Err(json!({ "code": "UNKNOWN_TYPE" })),
                _ => return None,
            };
            let text = match (say, answer) {
                ("drop", _) => return None,
                ("huge", _) => " ".repeat(MAX_ANSWER_BYTES + 1),
                ("deep", _) => "[".repeat(100_000),
                (_, Ok(data)) => json!({ "type": "observation", "data": data }).to_string(),
                (_, Err(data)) => json!({ "type": "error", "data": data }).to_string(),
            };
            if say == "late" {
                self.release.notified().await;
            }
            socket.send(Message::text(&text)).await.ok()?;
            match say {
                "validator" => return None,
                "twice" => socket.send(Message::text(text)).await.ok()?,
                _ => {}
            }
            socket.send(Message::Ping("".into())).await.ok()?;
        }
    }
}

impl State {
    fn reset(&mut self, arguments: &Value) -> Result<Value, Value> {
        if self.cannot_reset {
            return Err(json!({ "code": "EXECUTION_ERROR", "message": "no tasks" }));
        }
        self.resets.push(arguments.clone());
        let mut observation =
            json!({ "metadata": {}, "level": 2, "prompt": format!("Task {}.", arguments["seed"]), "hint": "" });
        observation["legal_actions"] = json!(self.legal);
        observation["drift"] = json!(self.drifts.then_some(self.resets.len()));
        Ok(json!({ "observation": observation, "reward": null, "done": false }))
    }

    fn step(&mut self, action: &Value, steps: &mut u64) -> Result<Value, Value> {
        let is_new = !self.actions.contains(action);
        self.actions.push(action.clone());
        let say = action["say"].as_str().unwrap_or_default();
        let error = |code, message: &str| Err(json!({ "code": code, "message": message }));
        let invalid = |field, input| {
            Err(json!({ "code": "VALIDATION_ERROR", "errors": [{ "loc": [field], "msg": "no", "input": input }] }))
        };
        *steps += u64::from(say != "invalid");
        let observation = match say {
            _ if self.broken => return error("EXECUTION_ERROR", &format!("no grade (id {})", self.actions.len())),
            _ if self.broken_seed.is_some_and(|seed| self.resets.last().unwrap()["seed"] == seed) => {
                return error("EXECUTION_ERROR", "'answer'");
            }
            "submit" => return error("EXECUTION_ERROR", "grader: connection refused"),
            "crash" => return error("EXECUTION_ERROR", "Internal Server Error"),
            "invalid" => return invalid("say", say),
            "flaky inside" if is_new => return invalid("total", "its own"),
            "validator" => return error("SESSION_ERROR", "Unable to serialize unknown type: <class 'ValueError'>"),
            "raise" => return error("EXECUTION_ERROR", "illegal move"),
            "leak" => {
                return error("EXECUTION_ERROR", &format!("server error, team turquoise: {:?}", self.resets.last()));
            }
            "echo" => json!({ "text": self.resets.last().unwrap().to_string() }),
            _ if let Some(answer) = say.strip_prefix("give ") => return Ok(serde_json::from_str(answer).unwrap()),
            "flaky" if is_new => return error("EXECUTION_ERROR", "a hiccup"),
            _ if action["type"] == "list_tools" => json!({ "tools": self.tools }),
            _ if action["type"] == "call_tool" => {
                let result = json!({ "content": [{ "type": "text", "text": format!("step {steps}") }] });
                json!({ "tool_name": action["tool_name"], "result": result, "error": action["arguments"]["error"] })
            }
            _ => json!({ "text": format!("step {steps}"), "metadata": { "steps": [*steps] } }),
        };
        let reward = serde_json::from_str::<Value>(say.trim_start_matches("end")).unwrap_or_default();
        Ok(json!({ "observation": observation, "reward": reward, "done": say.starts_with("end") }))
    }

    fn route(&mut self, path: &str, body: &Value) -> (u16, Value) {
        let (id, answer) = match path {
            "/schema" => return self.schema.clone().map_or((404, json!({})), |it| (200, json!({ "action": it }))),
            "/list_environments" if self.splits.is_some() => return (200, json!(["quiz"])),
            "/quiz/splits" => return (200, json!(self.splits)),
            "/quiz/num_tasks" => return (200, json!({ "num_tasks": 10 * body["split"].as_str().unwrap().len() })),
            "/reset" => {
                self.episodes.push_front((self.resets.len(), 0));
                self.episodes.truncate(self.capacity);
                (self.resets.len(), self.reset(body))
            }
            _ => {
                let held = self.episodes.iter().position(|(id, _)| body["episode_id"] == *id);
                let Some(at) = held.filter(|_| body["action"]["say"] != "evict") else { return (409, json!({})) };
                let (id, mut steps) = self.episodes[at];
                let answer = self.step(&body["action"], &mut steps);
                self.episodes[at].1 = steps;
                (id, answer)
            }
        };
        match answer {
            Ok(Value::Object(mut fields)) => {
                let mut observation = fields.remove("observation").unwrap();
                observation.as_object_mut().unwrap().extend(fields);
                (200, json!({ "observation": observation, "state": { "episode_id": id } }))
            }
            Err(error) if error["errors"][0]["loc"][0] == "say" => {
                (422, json!({ "detail": [{ "loc": ["body", "action", "say"], "msg": "no" }] }))
            }
            Err(error) if error["message"] != "Internal Server Error" => (400, error["message"].clone()),
            _ => (500, json!("Internal Server Error")),
        }
    }
}
