//! TLS, client certificates and the token, between every client and every server.

mod authority;

use std::{fs, path::Path};

use tokio::{io::AsyncReadExt, net::TcpStream};
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tonic_reflection::pb::v1::{ServerReflectionRequest, server_reflection_client::ServerReflectionClient};
use troupe_proto::{
    DescribeRequest, Split, Task, environment_client::EnvironmentClient, play_request::Request as PlayRequest,
};
use troupe_service::{CredentialArgs, Credentials, net};

use crate::support::{Folder, Process, assert_says, eventually, reserve_address};

const TOKEN: &str = "open-sesame-7f3a9c";
const CERTIFICATE: &str = "--tls-cert ours.pem --tls-key ours.key";
const EVERYTHING: &str = "--tls-cert ours.pem --tls-key ours.key --tls-ca ours-ca.pem --token-file token";
const SHORT: &str = "--set train.steps=2 --set eval.every=0";

fn folder() -> Folder {
    let folder = Folder::with_dataset();
    authority::issue(&folder, "ours");
    authority::issue(&folder, "theirs");
    folder.write("token", format!("{TOKEN}\n"));
    folder.write("wrong", "not-the-token");
    folder
}

/// The URL that a server logs, by the name in its certificate.
async fn url(server: &mut Process) -> String {
    server.says("listening on ").await.replace("127.0.0.1", "localhost")
}

async fn env_server(folder: &Folder, flags: &str) -> (Process, String) {
    let mut server = folder.start("env-server", &format!("--config run.toml --bind 127.0.0.1:0 {flags}"));
    let url = url(&mut server).await;
    (server, url)
}

fn credentials(folder: &Folder) -> Credentials {
    let [token_file, tls_cert, tls_key, tls_ca] =
        ["token", "ours.pem", "ours.key", "ours-ca.pem"].map(|name| Some(folder.path(name)));
    CredentialArgs { token_file, tls_cert, tls_key, tls_ca, tls_server_ca: None }.load().unwrap()
}

/// Every file under `path`, as text.
fn contents(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| contents(&entry.unwrap().path())).collect(),
        Err(_) => String::from_utf8_lossy(&fs::read(path).unwrap()).into(),
    }
}

#[tokio::test]
async fn a_run_behind_every_door_is_the_same_run_and_gives_no_secret_away() {
    let folder = folder();
    let start = |name, args: &str| {
        let variables = [
            ("RUST_LOG", "trace"),
            ("TROUPE_TOKEN", TOKEN),
            ("TROUPE_TLS_CERT", "ours.pem"),
            ("TROUPE_TLS_KEY", "ours.key"),
            ("TROUPE_TLS_CA", "ours-ca.pem"),
        ];
        Process::spawn(folder.command(name, args).envs(variables))
    };
    let (address, _reserved) = reserve_address();
    let learner_url = format!("https://{}", address.replace("127.0.0.1", "localhost"));
    let mut server = start("env-server", &format!("--config run.toml --bind 127.0.0.1:0 --learner {learner_url}"));
    let run = format!("--config run.toml {SHORT} --set train.max_staleness=0");
    let mut learner =
        start("learner", &format!("{run} --out locked --bind {address} --set env.urls={}", url(&mut server).await));
    learner.says("listening on https://").await;
    let mut seen = start("learner", &format!("status --learner {learner_url}")).exits_with(0).await;
    assert_says(&seen, "Step ");
    let actor = start("actor", &format!("--learner {learner_url} --threads 1"));
    for process in [learner, actor, server] {
        seen += &process.exits_with(0).await;
    }
    assert_says(&seen, "TRACE");
    start("learner", &format!("{run} --out alone")).exits_with(0).await;
    assert!(folder.adapter("locked") == folder.adapter("alone"));

    seen += &["locked", "alone", "actor-cache"].map(|name| contents(&folder.path(name))).concat();
    let key = folder.read("ours.key");
    for secret in key.lines().filter(|line| line.len() == 64).chain([TOKEN]) {
        let as_numbers = format!("{:?}", secret.as_bytes());
        assert!(!seen.contains(secret) && !seen.contains(as_numbers.trim_matches(['[', ']'])), "{secret} got out");
    }
}

#[tokio::test]
async fn local_actors_need_no_name_in_the_certificate_and_show_env_servers_the_credentials() {
    let folder = folder();
    let (_server, url) = env_server(&folder, EVERYTHING).await;
    let learner = format!("{SHORT} --bind 127.0.0.1:0 --local-actors 1 {EVERYTHING}");
    folder.train(&format!("{learner} --out hosted")).await;
    folder.train(&format!("{learner} --out served --set env.urls={url}")).await;
    let check = format!("check --config run.toml --tasks 1 --set env.urls={url} {EVERYTHING}");
    let report = folder.command("env-server", &check).output().await.unwrap().stdout;
    assert_says(&String::from_utf8_lossy(&report), "answers as `dataset`");
}

#[tokio::test]
async fn every_client_that_is_turned_away_exits_with_2_and_the_cause() {
    let folder = folder();
    let mut learner = folder.learner(&format!("--out run --bind 127.0.0.1:0 {EVERYTHING}"));
    let locked = url(&mut learner).await;
    let (_server, clear) = env_server(&folder, "").await;
    let trusting = "--tls-ca ours-ca.pem";
    for (url, flags, cause) in [
        (locked.clone(), format!("{trusting} {CERTIFICATE}"), "needs a token"),
        (locked.clone(), format!("{trusting} {CERTIFICATE} --token-file wrong"), "the token is wrong"),
        (locked.clone(), "--tls-server-ca ours-ca.pem --token-file token".into(), "needs a client certificate"),
        (
            locked.clone(),
            format!("{trusting} --tls-cert theirs.pem --tls-key theirs.key"),
            "does not trust the authority",
        ),
        (locked.clone(), format!("--tls-ca theirs-ca.pem {CERTIFICATE}"), "its certificate is not trusted"),
        (locked.replace("localhost", "127.0.0.1"), EVERYTHING.into(), "for another name"),
        (locked.replace("https", "http"), EVERYTHING.into(), "write its address with https://"),
        (clear.replace("http", "https"), EVERYTHING.into(), "does not speak TLS"),
    ] {
        for (name, client) in [
            ("actor", "--learner "),
            ("learner", "status --learner "),
            ("learner", "--config run.toml --out other --set env.urls="),
            ("env-server", "--config run.toml --bind 127.0.0.1:0 --learner "),
            ("env-server", "check --config run.toml --set env.urls="),
        ] {
            let said = folder.start(name, &format!("{client}{url} {flags}")).exits_with(2).await;
            assert_says(&said, cause);
            assert!(!said.contains("not-the-token") && !said.contains(TOKEN));
        }
    }
    learner.signal("TERM").await;
    let log = learner.exits_with(75).await;
    assert!((1..=4).contains(&log.matches("turned away").count()), "at most one line a minute:\n{log}");
}

#[tokio::test]
async fn an_actor_that_an_env_server_turns_away_exits_with_2() {
    let folder = folder();
    let (_server, locked) = env_server(&folder, "--token-file token").await;
    let mut learner = folder.learner("--out run --bind 127.0.0.1:0");
    let actor = folder.start("actor", &format!("--learner {} --env {locked} --threads 1", url(&mut learner).await));
    assert_says(&actor.exits_with(2).await, "needs a token");
}

#[tokio::test]
async fn without_an_authority_the_systems_are_trusted() {
    let folder = folder();
    let mut learner = folder.learner(&format!("--out run --bind 127.0.0.1:0 {CERTIFICATE}"));
    let status = format!("status --learner {}", url(&mut learner).await);
    for (roots, code) in [("ours-ca.pem", 0), ("theirs-ca.pem", 2)] {
        Process::spawn(folder.command("learner", &status).env("SSL_CERT_FILE", roots)).exits_with(code).await;
    }
}

#[tokio::test]
async fn a_probe_learns_of_health_and_nothing_else() {
    let folder = folder();
    let (_server, url) = env_server(&folder, EVERYTHING).await;
    let probe = Credentials::default().dial(&net::endpoint(&url.replace("https", "http")).unwrap()).unwrap();
    let health = HealthClient::new(probe.clone()).check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(health.get_ref().status(), ServingStatus::Serving);
    let described = EnvironmentClient::new(probe.clone()).describe(DescribeRequest {}).await;
    assert_eq!(described.unwrap_err().code(), Code::Unauthenticated);

    let reflect = async |channel| {
        let requests = tokio_stream::empty::<ServerReflectionRequest>();
        ServerReflectionClient::new(channel).server_reflection_info(requests).await.err().map(|status| status.code())
    };
    assert_eq!(reflect(probe).await, Some(Code::Unauthenticated));
    assert_eq!(reflect(credentials(&folder).dial(&net::endpoint(&url).unwrap()).unwrap()).await, None);
}

#[tokio::test]
async fn a_silent_connection_is_closed_while_an_admitted_one_keeps_thousands_of_episodes() {
    let folder = folder();
    let (_server, url) = env_server(&folder, EVERYTHING).await;
    let mut client = EnvironmentClient::new(credentials(&folder).dial(&net::endpoint(&url).unwrap()).unwrap());
    let scenario = client.describe(DescribeRequest {}).await.unwrap().into_inner().scenarios.remove(0).name;
    let mut silent = TcpStream::connect(url.trim_start_matches("https://")).await.unwrap();
    let mut episodes = Vec::new();
    for _ in 0..2_000 {
        let (requests, outgoing) = tokio::sync::mpsc::channel(1);
        let task = Task { scenario: scenario.clone(), split: Split::Train.into(), seed: 0 };
        requests.send(PlayRequest::Task(task).into()).await.unwrap();
        let opened = client.play(tokio_stream::wrappers::ReceiverStream::new(outgoing));
        let mut observations = eventually(opened).await.unwrap().into_inner();
        observations.message().await.unwrap().unwrap();
        episodes.push((requests, observations));
    }
    assert_eq!(eventually(silent.read(&mut [0])).await.unwrap(), 0);
    let (requests, observations) = &mut episodes[0];
    requests.send(PlayRequest::Reply(troupe_proto::Reply::text("e")).into()).await.unwrap();
    assert!(observations.message().await.unwrap().unwrap().done);
}

#[tokio::test]
async fn credentials_that_cannot_work_are_refused_by_name() {
    let folder = folder();
    folder.write("empty", "\n");
    for (flags, cause) in [
        ("--token-file missing", "--token-file missing: No such file"),
        ("--token-file empty", "--token-file empty: a token is"),
        ("--tls-cert ours.pem", "--tls-cert and --tls-key go together"),
        ("--tls-cert ours.key --tls-key ours.pem", "--tls-cert ours.key: it holds no certificate"),
        ("--tls-cert ours.pem --tls-key theirs.key", "--tls-key theirs.key: it must be the unencrypted PEM key"),
        ("--tls-ca token", "--tls-ca token: it holds no certificate"),
        ("--tls-ca ours-ca.pem", "this server needs --tls-cert"),
    ] {
        let said =
            folder.start("env-server", &format!("--config run.toml --bind 127.0.0.1:0 {flags}")).exits_with(2).await;
        assert_says(&said, cause);
    }
}

#[tokio::test]
async fn episodes_are_played_again_when_one_of_two_env_servers_dies() {
    let folder = folder();
    let ((doomed, first), (_survivor, second)) =
        (env_server(&folder, EVERYTHING).await, env_server(&folder, EVERYTHING).await);
    let mut learner = folder.learner(&format!("--out fleet {EVERYTHING} --set env.urls=['{first}','{second}']"));
    while fs::read_to_string(folder.path("fleet/metrics.jsonl")).unwrap_or_default().is_empty() {
        learner.assert_running();
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
    doomed.kill().await;
    assert_says(&learner.exits_with(0).await, &format!("lost the environment at {first}"));
    folder.train("--out alone").await;
    assert!(folder.adapter("fleet") == folder.adapter("alone"));
}
