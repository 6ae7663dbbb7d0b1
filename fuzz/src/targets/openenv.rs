//! The OpenEnv bridge, against a stand-in on loopback that answers with the input.

use std::sync::Arc;

use anyhow::Result;
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_tungstenite::tungstenite::Message;
use troupe_environment::{
    Episode, Rng,
    rollout::{self, Rollout},
};
use troupe_proto::{Baseline, Reply};

use super::{
    replies::{assert_scored, block_on, reply},
    settings::environment,
};
use crate::input::{joined, parts, text};

const FRAME: &str = r#"{"type": "observation", "data": {"observation": {"text": "Go on"}, "reward": 0.5}}"#;
const ONE_STRING: &str = r#"{"properties": {"move": {"type": "string"}}, "required": ["move"]}"#;

/// What the stand-in says. A reset always succeeds, because the bridge would wait for a server that refuses.
struct Server {
    schema: Value,
    tools: Value,
    step: Vec<u8>,
}

impl Server {
    /// Plays one episode through the bridge, which has these `options`.
    fn play(self, options: &str, policy: impl FnMut(&Rollout, &mut dyn Episode) -> Option<Reply>) -> Result<Rollout> {
        block_on(async {
            let listener = TcpListener::bind("127.0.0.1:0").await.expect("loopback has a free port");
            let env = environment("openenv", &format!("urls = ['ws://{}']\n{options}", listener.local_addr()?), &[])?;
            let (server, mut connections) = (Arc::new(self), JoinSet::new());
            let serve = async {
                while let Ok((stream, _)) = listener.accept().await {
                    connections.spawn(server.clone().attend(stream));
                }
            };
            let task = rollout::held_out("default", 0);
            let played = tokio::select! {
                played = rollout::play(&*env, &task, policy) => played?,
                () = serve => panic!("the stand-in cannot accept a connection"),
            };
            assert_scored(&*env, &played);
            Ok(played)
        })
    }

    async fn attend(self: Arc<Self>, mut stream: TcpStream) -> Result<()> {
        // Or the ports of closed connections would run out within seconds.
        stream.set_zero_linger()?;
        let mut start = [0; 11];
        stream.peek(&mut start).await?;
        if start == *b"GET /schema" {
            let body = json!({ "action": self.schema }).to_string();
            let head = format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}", body.len());
            stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await?;
            stream.read_to_end(&mut Vec::new()).await?;
            return Ok(());
        }
        let mut socket = tokio_tungstenite::accept_async(stream).await?;
        while let Some(request) = socket.next().await {
            let answer = match serde_json::from_slice::<Value>(&request?.into_data())?["type"].as_str() {
                Some("reset") => FRAME.into(),
                Some("step") => self.step.clone(),
                Some("mcp") => {
                    json!({ "type": "mcp", "data": { "result": { "tools": self.tools } } }).to_string().into()
                }
                _ => break,
            };
            socket.send(Message::binary(answer)).await?;
        }
        Ok(())
    }
}

pub fn frame_seeds() -> Vec<Vec<u8>> {
    let observation = |fields: Value| json!({ "type": "observation", "data": { "observation": fields, "done": 0 } });
    let error = |data: Value| json!({ "type": "error", "data": data });
    let complaint = json!({ "loc": ["move", 0], "msg": "too short", "input": "e4" });
    [
        observation(json!({ "prompt": "Hi", "reward": -1, "scores": [0.5, true], "metadata": { "a": 1 } })),
        observation(json!({ "tool_name": "t", "result": { "content": [{ "text": "4" }], "data": 4 } })),
        observation(json!({ "tool_name": "t", "result": null, "error": { "error_type": "invalid_args" } })),
        error(json!({ "code": "VALIDATION_ERROR", "errors": [complaint], "was": "CAPACITY_REACHED SESSION_ERROR" })),
    ]
    .map(|frame| frame.to_string().into())
    .into()
}

/// The input is the answer to a step. Only an observation, or a rejection of the action, is ever scored.
pub fn frame(input: &[u8]) -> Result<()> {
    let server = Server { schema: serde_json::from_str(ONE_STRING)?, tools: Value::Null, step: input.into() };
    let options = "rewards = { style = 'scores.0' }\nmetrics = { legal = 'scores.1' }";
    let played = server.play(options, |so_far, _| so_far.turns.is_empty().then(|| Reply::text("e4")))?;
    let answer: Value = serde_json::from_slice(input).expect("what is not JSON is not scored");
    let is_rejection = answer["type"] == "error" && played.latest().malformed;
    assert!(is_rejection || (answer["type"] == "observation" && answer["data"].get("observation").is_some()));
    Ok(())
}

pub fn form_seeds() -> Vec<Vec<u8>> {
    let fields = r##"{"type": "object", "required": ["n", "x", "list"], "properties": {"metadata": {},
        "n": {"type": "integer", "minimum": 1, "exclusiveMaximum": 9}, "x": {"type": "number", "maximum": 2},
        "list": {"type": "array", "minItems": 1, "prefixItems": [{"const": 1}], "items": {"$ref": "#/$defs/t"}}},
        "$defs": {"t": {"oneOf": [{"type": ["string", "null"], "maxLength": 3}, {"enum": ["a"]}]}}}"##;
    let pattern = r#"{"properties": {"move": {"type": "string", "pattern": "^[0-9]+$", "minLength": 2}}}"#;
    let tools = format!(r#"[{{"name": "add", "description": "Adds.", "inputSchema": {fields}}}]"#);
    [
        ["json", fields, "[]", "<think>{</think>So ```{\"n\": [1]}```"],
        ["tools", fields, "[]", "act {\"n\": 1}"],
        ["auto", r#"{"properties": {}}"#, &tools, "add {\"n\": 1}"],
        ["tag", ONE_STRING, "[]", "I say <action>e4</action>"],
        ["text", pattern, "[]", "12"],
    ]
    .map(joined)
    .into()
}

/// The input is a kind of reply, the action's schema, the listed tools and a reply. Once the episode has started,
/// neither that reply nor a random one makes it fail.
pub fn form(input: &[u8]) -> Result<()> {
    let [kind, schema, tools, said] = parts(input);
    let (schema, tools) = (serde_json::from_slice(schema)?, serde_json::from_slice(tools)?);
    let mut started = false;
    let policy = |so_far: &Rollout, episode: &mut dyn Episode| {
        started = true;
        match so_far.turns.len() {
            0 => Some(reply(said, !so_far.opening.tools.is_empty())),
            1 => episode.baseline(Baseline::Random, &mut Rng::new(0)),
            _ => None,
        }
    };
    let options = format!("reply = {}", toml::Value::from(text(kind)));
    let played = Server { schema, tools, step: FRAME.into() }.play(&options, policy);
    assert!(played.is_ok() || !started, "{played:?}");
    for tool in played?.opening.tools {
        assert!(serde_json::from_str::<Value>(&tool.parameters).is_ok_and(|schema| schema.is_object()));
    }
    Ok(())
}
