//! The real `env-server`, as a process.

use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming, service::Routes};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};
use troupe_environment::SERVICE_NAME;
use troupe_proto::{
    self as proto, DescribeRequest, RunEnd,
    environment_client::EnvironmentClient,
    learner_server::{Learner, LearnerServer},
};
use troupe_service::{Door, net};

use crate::support::{Folder, Process, assert_says, eventually, reserve_address};

const ROWS: &str = "prompt,answer\na,1\nb,2\nc,3\nd,4\ne,5\n";

/// A folder with `files`, for a dataset that trains on `a.csv`.
fn folder(files: &[(&str, &str)]) -> Folder {
    let folder = Folder::new("[env]\nname = 'dataset'\noptions.train = 'a.csv'\n");
    files.iter().for_each(|(name, text)| folder.write(name, text));
    folder
}

fn serve(folder: &Folder, args: &[&str]) -> Process {
    Process::spawn(folder.command("env-server", "--config run.toml --bind 127.0.0.1:0").args(args))
}

#[tokio::test]
async fn it_serves_with_health_and_reflection_until_sigterm() {
    let folder = folder(&[("a.csv", ROWS)]);
    let mut server = serve(&folder, &[]);
    let channel = net::endpoint(&server.says("listening on ").await).unwrap().connect().await.unwrap();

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

    server.signal("TERM").await;
    server.exits_with(0).await;
}

#[tokio::test]
async fn bad_input_exits_2_before_it_listens() {
    let folder = folder(&[("a.csv", ROWS), ("b.csv", "prompt,answer\na,1\nb\n")]);
    let mut names: Vec<_> = troupe_env_server::KINDS.iter().map(|kind| kind.name).collect();
    names.sort_unstable();
    let known = format!("; the known environments are `{}`", names.join("`, `"));
    for (args, cause) in [
        (["--set", "env.options.eval=b.csv"], "b.csv:3: this row has 1 cell"),
        (["--set", "env.options.answer_field=label"], "a.csv:1: no field `label`"),
        (["--set", "env.options.trian=a.csv"], "`env.options.train`"),
        (["--set", "env.name=datset"], &format!("(the nearest is `dataset`){known}")),
        (["--set", "env.name="], &format!("required{known}")),
        (["--learner", "no port"], "--learner: `no port`"),
    ] {
        let log = serve(&folder, &args).exits_with(2).await;
        assert!(log.contains(cause) && !log.contains("listening"), "wanted {cause}, got {log}");
    }
}

#[tokio::test]
async fn it_warns_when_the_splits_overlap() {
    let folder = folder(&[("a.csv", ROWS), ("b.csv", "prompt,answer\nb,2\n")]);
    assert_says(&serve(&folder, &["--set", "env.options.eval=b.csv"]).says("WARN").await, "left out 1 of the 5 rows");
}

#[tokio::test]
async fn it_warns_of_an_answer_that_the_pattern_cannot_give() {
    let rows = "prompt,answer\na,Pin\nb,pin.\nc,Refund\n";
    let folder = folder(&[("a.csv", rows)]);
    let warning = serve(&folder, &["--set", "env.options.reply_pattern='[A-Z][a-z]+'"]).says("WARN").await;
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

#[tokio::test]
async fn it_waits_for_a_late_learner_and_exits_when_the_run_ends() {
    let (folder, (address, socket)) = (folder(&[("a.csv", ROWS)]), reserve_address());
    let mut server = serve(&folder, &["--learner", &address]);
    let url = server.says("listening on ").await;
    server.says("waiting for the learner").await;

    let (outcomes, script) = mpsc::channel(1);
    let routes = Routes::new(LearnerServer::new(Scripted(Mutex::new(script))));
    tokio::spawn(Door::default().serve(socket.listen(8).unwrap(), routes, &[], CancellationToken::new()));
    outcomes.send(Err(Status::unavailable("restarting"))).await.unwrap();
    // There is room again only once that error has been taken, and the server must outlive it.
    let end = eventually(outcomes.reserve()).await.unwrap();
    EnvironmentClient::connect(url).await.unwrap().describe(DescribeRequest {}).await.unwrap();

    end.send(Ok(RunEnd::default()));
    server.says("the run is complete").await;
    server.exits_with(0).await;
}

#[tokio::test]
async fn sigterm_ends_the_wait_for_a_learner() {
    let (folder, (address, _socket)) = (folder(&[("a.csv", ROWS)]), reserve_address());
    let mut server = serve(&folder, &["--learner", &address]);
    server.says("waiting for the learner").await;
    server.signal("TERM").await;
    server.exits_with(0).await;
}

#[tokio::test]
async fn a_server_that_is_no_learner_is_named() {
    let folder = folder(&[("a.csv", ROWS)]);
    let mut other = serve(&folder, &[]);
    let mut server = serve(&folder, &["--learner", &other.says("listening on ").await]);
    server.says("is not a learner").await;
    server.exits_with(2).await;
}
