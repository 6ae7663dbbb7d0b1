//! The gRPC service on loopback, with an environment of several turns.
#![cfg(test)]

use std::sync::Arc;

use tokio::sync::{Notify, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, service::Routes, transport::Channel};
use troupe_env_testing::eventually;
use troupe_environment::{EnvError, Environment, Episode, MAX_REQUEST_BYTES, Place, SERVICE_NAME, service_with_limit};
use troupe_proto::{
    DescribeRequest, Description, Message, Observation, PlayRequest, Reply, Task,
    environment_client::EnvironmentClient, play_request::Request,
};
use troupe_service::Door;

/// The open episodes that the server takes.
const LIMIT: usize = 4;
/// The seed of a task that waits until another episode has ended.
const QUEUED: u64 = 7;

/// Lasts as many turns as the task's seed, and rewards each reply with its length.
struct Countdown {
    dropped: Arc<Notify>,
}

struct Turns {
    left: u64,
    dropped: Arc<Notify>,
}

#[tonic::async_trait]
impl Environment for Countdown {
    fn describe(&self) -> Description {
        Description { name: "countdown".into(), ..Description::default() }
    }

    async fn start_queued(&self, task: &Task, place: &Place) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        if task.seed == QUEUED {
            let _waiting = place.wait();
            self.dropped.notified().await;
        }
        match task.seed {
            0 => Err(EnvError::UnknownTask("no turns".into())),
            13 => panic!("unlucky"),
            left => Ok((Box::new(Turns { left, dropped: self.dropped.clone() }), observation(left, None))),
        }
    }
}

#[tonic::async_trait]
impl Episode for Turns {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        self.left -= 1;
        let reward = match reply.text.as_str() {
            "fail" => return Err(EnvError::Failed("disk full".into())),
            "panic" => panic!("{} left", self.left),
            "hang" => std::future::pending().await,
            "nan" => f64::NAN,
            "inf" => f64::INFINITY,
            text => text.len() as f64,
        };
        Ok(observation(self.left, Some(reward)))
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        self.dropped.notify_one();
    }
}

fn observation(left: u64, reward: Option<f64>) -> Observation {
    let rewards = reward.map(|reward| ("length".to_owned(), reward)).into_iter().collect();
    Observation {
        messages: vec![Message::new("user", left.to_string())],
        rewards,
        done: left == 0,
        ..Observation::default()
    }
}

fn task(seed: u64) -> PlayRequest {
    Request::Task(Task { seed, ..Task::default() }).into()
}

fn reply(text: &str) -> PlayRequest {
    Request::Reply(Reply::text(text)).into()
}

async fn start() -> (EnvironmentClient<Channel>, Arc<Notify>) {
    let listener = Door::default().listen("127.0.0.1:0", false).await.unwrap();
    let (url, dropped) = (Door::default().url(&listener).unwrap(), Arc::new(Notify::new()));
    let routes = Routes::new(service_with_limit(Arc::new(Countdown { dropped: dropped.clone() }), LIMIT));
    tokio::spawn(Door::default().serve(listener, routes, &[SERVICE_NAME], CancellationToken::new()));
    (EnvironmentClient::connect(url).await.unwrap(), dropped)
}

/// What the server answers to `requests`, and how the stream ends.
async fn play(client: &mut EnvironmentClient<Channel>, requests: Vec<PlayRequest>) -> (Vec<Observation>, Status) {
    let mut stream = client.play(tokio_stream::iter(requests)).await.unwrap().into_inner();
    let mut seen = Vec::new();
    loop {
        match stream.message().await {
            Ok(Some(observation)) => seen.push(observation),
            Ok(None) => return (seen, Status::ok("")),
            Err(status) => return (seen, status),
        }
    }
}

#[tokio::test]
async fn interleaved_episodes_keep_their_own_state() {
    let (mut client, _) = start().await;
    assert_eq!(client.describe(DescribeRequest {}).await.unwrap().into_inner().name, "countdown");
    let mut episodes = Vec::new();
    for _ in 0..2 {
        let (requests, outgoing) = mpsc::channel(1);
        episodes.push((requests, client.play(ReceiverStream::new(outgoing)).await.unwrap().into_inner()));
    }
    let turns = [(task(2), 2, None), (reply("abc"), 1, Some(3.0)), (reply(""), 0, Some(0.0))];
    for (request, left, reward) in turns {
        for (requests, answers) in &mut episodes {
            requests.send(request.clone()).await.unwrap();
            assert_eq!(answers.message().await.unwrap(), Some(observation(left, reward)));
        }
    }
    for (_requests, mut answers) in episodes {
        assert_eq!(answers.message().await.unwrap(), None);
    }
}

#[tokio::test]
async fn a_failure_is_a_status_and_never_a_score() {
    let (mut client, _) = start().await;
    for (requests, code, cause) in [
        (vec![task(0)], Code::NotFound, "no turns"),
        (vec![task(13)], Code::Internal, "panicked: unlucky"),
        (vec![task(2), reply("fail")], Code::Internal, "disk full"),
        (vec![task(2), reply("panic")], Code::Internal, "panicked: 1 left"),
        (vec![task(2), reply("nan")], Code::Internal, "`length` is NaN"),
        (vec![task(2), reply("inf")], Code::Internal, "`length` is inf"),
        (vec![], Code::InvalidArgument, "open with a task"),
        (vec![reply("a")], Code::InvalidArgument, "open with a task"),
        (vec![task(2), task(2)], Code::InvalidArgument, "one task"),
        (vec![task(2), PlayRequest::default()], Code::InvalidArgument, "empty"),
    ] {
        let (seen, status) = play(&mut client, requests).await;
        assert!(status.code() == code && status.message().contains(cause), "wanted {cause}, got {status}");
        assert!(seen.iter().all(|observation| observation.rewards.is_empty()));
    }
}

#[tokio::test]
async fn a_client_may_stop_early_and_send_more_than_the_default_limit() {
    let (mut client, _) = start().await;
    let (seen, status) = play(&mut client, vec![task(5), reply(&"a".repeat(5_000_000))]).await;
    assert_eq!((seen, status.code()), (vec![observation(5, None), observation(4, Some(5e6))], Code::Ok));
}

#[tokio::test]
async fn a_stuck_episode_is_dropped_when_its_client_leaves() {
    let (mut client, dropped) = start().await;
    let mut answers = client.play(tokio_stream::iter([task(2), reply("hang")])).await.unwrap().into_inner();
    assert_eq!(answers.message().await.unwrap(), Some(observation(2, None)));
    drop(answers);
    eventually(dropped.notified()).await;
}

#[tokio::test]
async fn only_a_client_that_gave_a_rank_is_told_of_waiting() {
    let (mut client, turn) = start().await;
    let mut plain = client.play(tokio_stream::iter([task(QUEUED)])).await.unwrap().into_inner();
    let ranked = PlayRequest { rank: Some(0), ..task(QUEUED) };
    let mut ranked = client.play(tokio_stream::iter([ranked])).await.unwrap().into_inner();
    for _ in 0..2 {
        assert_eq!(ranked.message().await.unwrap(), Some(Observation { waiting: true, ..Observation::default() }));
    }
    turn.notify_waiters();
    assert_eq!(plain.message().await.unwrap(), Some(observation(QUEUED, None)));
    while ranked.message().await.unwrap().unwrap().waiting {}
}

#[tokio::test]
async fn episodes_past_the_limit_are_refused_until_one_ends() {
    let (mut client, _) = start().await;
    let mut open = Vec::new();
    for _ in 0..LIMIT {
        open.push(client.play(tokio_stream::iter([task(2), reply("hang")])).await.unwrap());
    }
    let refusal = client.play(tokio_stream::iter([task(2)])).await.unwrap_err();
    assert!(refusal.code() == Code::ResourceExhausted && refusal.message().contains("4 open episodes"), "{refusal}");
    open.pop();
    eventually(async { while client.play(tokio_stream::iter([task(2)])).await.is_err() {} }).await;
}

#[tokio::test]
async fn an_oversized_reply_is_refused_and_never_reaches_the_episode() {
    let (mut client, _) = start().await;
    let (seen, status) = play(&mut client, vec![task(5), reply(&"a".repeat(MAX_REQUEST_BYTES))]).await;
    assert_eq!((seen, status.code()), (vec![observation(5, None)], Code::OutOfRange));
    assert!(status.message().contains(&MAX_REQUEST_BYTES.to_string()), "{status}");
}
