//! The real `env-server`, as a process.

use std::process::Stdio;

use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    net::TcpSocket,
    process::{Child, ChildStderr, Command},
    sync::{Mutex, mpsc},
};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming, service::Routes};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};
use troupe_env_server::SERVICE_NAME;
use troupe_proto::{
    self as proto, DescribeRequest, RunEnd,
    environment_client::EnvironmentClient,
    learner_server::{Learner, LearnerServer},
};
use troupe_service::net;

use crate::{eventually, folder};

const ROWS: &str = "prompt,answer\na,1\nb,2\nc,3\nd,4\ne,5\n";

fn command(folder: &TempDir, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_env-server"));
    command.env_clear().arg("--config").arg(folder.path().join("run.toml")).args(["--bind", "127.0.0.1:0"]).args(args);
    command.stderr(Stdio::piped()).kill_on_drop(true);
    command
}

struct Server {
    child: Child,
    log: Lines<BufReader<ChildStderr>>,
}

impl Server {
    fn start(folder: &TempDir, args: &[&str]) -> Self {
        let mut child = command(folder, args).spawn().unwrap();
        Self { log: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    /// The rest of the next log line that says `words`.
    async fn logs(&mut self, words: &str) -> String {
        while let Some(line) = eventually(self.log.next_line()).await.unwrap() {
            if let Some((_, rest)) = line.split_once(words) {
                return rest.into();
            }
        }
        panic!("the server exited without saying `{words}`");
    }

    async fn terminate(&mut self) -> Option<i32> {
        let kill = format!("kill -TERM {}", self.child.id().unwrap());
        assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
        self.exit_code().await
    }

    async fn exit_code(&mut self) -> Option<i32> {
        eventually(self.child.wait()).await.unwrap().code()
    }
}

#[tokio::test]
async fn it_serves_with_health_and_reflection_until_sigterm() {
    let folder = folder("train = 'a.csv'", &[("a.csv", ROWS)]);
    let mut server = Server::start(&folder, &[]);
    let channel = net::endpoint(&server.logs("listening on ").await).unwrap().connect().await.unwrap();

    let description = EnvironmentClient::new(channel.clone()).describe(DescribeRequest {}).await.unwrap().into_inner();
    assert_eq!((description.scenarios[0].train_tasks, description.scenarios[0].eval_tasks), (4, 1));

    for service in ["", SERVICE_NAME] {
        let health = HealthClient::new(channel.clone()).check(HealthCheckRequest { service: service.into() }).await;
        assert_eq!(health.unwrap().into_inner().status(), ServingStatus::Serving);
    }

    let message_request = Some(MessageRequest::ListServices(String::new()));
    let request = tokio_stream::once(ServerReflectionRequest { host: String::new(), message_request });
    let mut answers = ServerReflectionClient::new(channel).server_reflection_info(request).await.unwrap().into_inner();
    let answer = answers.message().await.unwrap().unwrap().message_response;
    let Some(MessageResponse::ListServicesResponse(list)) = answer else { panic!("{answer:?}") };
    assert!(list.service.iter().any(|service| service.name == SERVICE_NAME));

    assert_eq!(server.terminate().await, Some(0));
}

#[tokio::test]
async fn bad_input_exits_2_before_it_listens() {
    let folder = folder("train = 'a.csv'", &[("a.csv", ROWS), ("b.csv", "prompt,answer\na,1\nb\n")]);
    let broken = format!("env.options.eval={}", folder.path().join("b.csv").display());
    for (args, cause) in [
        (["--set", &broken], "b.csv:3: this row has 1 cell"),
        (["--set", "env.options.answer_field=label"], "a.csv:1: no field `label`"),
        (["--set", "env.options.trian=a.csv"], "`env.options.train`"),
        (["--set", "env.name=datset"], "(the nearest is `dataset`); the known environments are `carbon-scheduler`"),
        (["--set", "env.name="], "required; the known environments are `carbon-scheduler`, `compiler-opt`, `dataset`"),
        (["--learner", "no port"], "--learner: `no port`"),
    ] {
        let output = eventually(command(&folder, &args).output()).await.unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(2), "{log}");
        assert!(log.contains(cause) && !log.contains("listening"), "wanted {cause}, got {log}");
    }
}

#[tokio::test]
async fn it_warns_when_the_splits_overlap() {
    let folder = folder("train = 'a.csv'\neval = 'b.csv'", &[("a.csv", ROWS), ("b.csv", "prompt,answer\nb,2\n")]);
    assert!(Server::start(&folder, &[]).logs("WARN").await.contains("left out 1 of the 5 rows"));
}

#[tokio::test]
async fn it_warns_of_an_answer_that_the_pattern_cannot_give() {
    let rows = "prompt,answer\na,Pin\nb,pin.\nc,Refund\n";
    let folder = folder("train = 'a.csv'\nreply_pattern = '[A-Z][a-z]+'", &[("a.csv", rows)]);
    let warning = Server::start(&folder, &[]).logs("WARN").await;
    assert!(warning.contains("a.csv:3: reply_pattern") && warning.contains("1 of 3 rows"), "{warning}");
}

/// A learner that gives each call to `AwaitEnd` the next outcome that the test sends.
struct Scripted(Mutex<mpsc::Receiver<Result<RunEnd, Status>>>);

type Answer<T> = Result<Response<T>, Status>;
type Nothing<T> = tokio_stream::Empty<Result<T, Status>>;

#[tonic::async_trait]
impl Learner for Scripted {
    type FetchFileStream = Nothing<proto::Chunk>;
    type FetchWeightsStream = Nothing<proto::Chunk>;
    type WorkStream = Nothing<proto::LearnerMessage>;

    async fn await_end(&self, _: Request<proto::AwaitEndRequest>) -> Answer<RunEnd> {
        self.0.lock().await.recv().await.unwrap().map(Response::new)
    }

    async fn describe_run(&self, _: Request<proto::DescribeRunRequest>) -> Answer<proto::Run> {
        Err(Status::unimplemented("for actors"))
    }

    async fn fetch_file(&self, _: Request<proto::FetchFileRequest>) -> Answer<Self::FetchFileStream> {
        Err(Status::unimplemented("for actors"))
    }

    async fn fetch_weights(&self, _: Request<proto::FetchWeightsRequest>) -> Answer<Self::FetchWeightsStream> {
        Err(Status::unimplemented("for actors"))
    }

    async fn work(&self, _: Request<Streaming<proto::ActorMessage>>) -> Answer<Self::WorkStream> {
        Err(Status::unimplemented("for actors"))
    }
}

/// A port of ours that refuses connections until it is listened on.
fn reserved_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

#[tokio::test]
async fn it_waits_for_a_late_learner_and_exits_when_the_run_ends() {
    let (folder, (socket, address)) = (folder("train = 'a.csv'", &[("a.csv", ROWS)]), reserved_port());
    let mut server = Server::start(&folder, &["--learner", &address]);
    let url = server.logs("listening on ").await;
    server.logs("waiting for the learner").await;

    let (outcomes, script) = mpsc::channel(1);
    let routes = Routes::new(LearnerServer::new(Scripted(Mutex::new(script))));
    tokio::spawn(net::serve(socket.listen(8).unwrap(), routes, &[], CancellationToken::new()));
    outcomes.send(Err(Status::unavailable("restarting"))).await.unwrap();
    // There is room again only once that error has been taken, and the server must outlive it.
    let end = eventually(outcomes.reserve()).await.unwrap();
    EnvironmentClient::connect(url).await.unwrap().describe(DescribeRequest {}).await.unwrap();

    end.send(Ok(RunEnd::default()));
    server.logs("the run is complete").await;
    assert_eq!(server.exit_code().await, Some(0));
}

#[tokio::test]
async fn sigterm_ends_the_wait_for_a_learner() {
    let (folder, (_socket, address)) = (folder("train = 'a.csv'", &[("a.csv", ROWS)]), reserved_port());
    let mut server = Server::start(&folder, &["--learner", &address]);
    server.logs("waiting for the learner").await;
    assert_eq!(server.terminate().await, Some(0));
}

#[tokio::test]
async fn a_server_that_is_no_learner_is_named() {
    let folder = folder("train = 'a.csv'", &[("a.csv", ROWS)]);
    let mut other = Server::start(&folder, &[]);
    let mut server = Server::start(&folder, &["--learner", &other.logs("listening on ").await]);
    server.logs("is not a learner").await;
    assert_eq!(server.exit_code().await, Some(2));
}
