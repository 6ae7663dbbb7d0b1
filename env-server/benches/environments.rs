//! Measures the latency that the OpenEnv bridge adds to a step, and the load that an env-server process carries.
//!
//! It exits with 1 if a target is missed.

use std::{
    process::{ExitCode, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::Parser;
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::{TcpListener, TcpStream},
    process::{Child, Command},
    sync::mpsc,
    task::JoinSet,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_tungstenite::tungstenite::Message;
use tonic::{Streaming, transport::Channel};
use troupe_env_server::build;
use troupe_proto::{
    Baseline, BaselineTurn, DescribeRequest, Observation, PlayRequest, Reply, Split, Task,
    environment_client::EnvironmentClient, play_request::Request,
};
use troupe_service::net;
use troupe_settings::RunFile;

const MOST_ADDED: Duration = Duration::from_millis(1);
const LEAST_STEPS_A_SECOND: f64 = 10_000.0;
/// As if each connection were an actor with its default load.
const EPISODES_A_CONNECTION: usize = 64;
const WARM_UP_STEPS: usize = 200;

type Client = EnvironmentClient<Channel>;

#[derive(Parser)]
struct Args {
    /// Steps by each route to the OpenEnv server
    #[arg(long, default_value_t = 5000)]
    steps: usize,
    /// The built-in environment to load, in its first scenario
    #[arg(long, default_value = "support-ops")]
    env: String,
    /// Episodes to hold open on the native server
    #[arg(long, default_value_t = 2000)]
    episodes: usize,
    /// How long to step them for
    #[arg(long, default_value_t = 10)]
    seconds: u64,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let args = Args::parse();
    let added = tokio::spawn(latency(args.steps.max(1))).await??;
    let rate = load(&args.env, args.episodes, Duration::from_secs(args.seconds)).await?;
    let met = added < MOST_ADDED && rate >= LEAST_STEPS_A_SECOND;
    let verdict = if met { "met" } else { "MISSED" };
    println!("\nTargets (under {MOST_ADDED:?} added, {LEAST_STEPS_A_SECOND} steps a second): {verdict}");
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Steps one server by three routes in turn, and gives what the longest adds to the bare one at the median.
async fn latency(steps: usize) -> anyhow::Result<Duration> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("ws://{}/ws", listener.local_addr()?);
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(echo(stream));
        }
    });
    let schema = "{ properties = { op = { type = 'string' }, n = { type = 'integer' } } }";
    let run = run_file(&format!("name = 'openenv'\noptions = {{ urls = ['{url}'], action_schema = {schema} }}"))?;
    let (task, action) = (task("default", 0), json!({ "op": "add", "n": 2 }));

    let (mut bare, _) = tokio_tungstenite::connect_async_with_config(&url, None, true).await?;
    let (mut direct, _) = build(&RunFile::load(run.path(), [], &[])?)?.start(&task).await?;
    let (_process, address) = env_server(&run).await?;
    let mut remote = Play::open(&mut connect(&address).await?, task).await?;

    let mut times = [const { Vec::new() }; 3];
    for _ in 0..WARM_UP_STEPS + steps {
        let began = Instant::now();
        bare.send(Message::text(json!({ "type": "step", "data": action }).to_string())).await?;
        let answer: Value = serde_json::from_slice(&bare.next().await.context("the server hung up")??.into_data())?;
        times[0].push(began.elapsed());

        let began = Instant::now();
        let bridged = direct.step(Reply::text(action.to_string())).await?;
        times[1].push(began.elapsed());

        let began = Instant::now();
        let served = remote.ask(Request::Reply(Reply::text(action.to_string()))).await?;
        times[2].push(began.elapsed());
        ensure!(bridged == served && served.rewards.get("reward").copied() == answer["data"]["reward"].as_f64());
    }
    let [bare, direct, remote] = times.map(|mut times| percentiles(&mut times[WARM_UP_STEPS..]));
    println!("| Route, {steps} steps each | Median | 99th percentile | Added at the median |\n|---|---|---|---|");
    for (route, (median, tail)) in
        [("Bare WebSocket client", bare), ("Bridge", direct), ("Bridge in an env-server process, over gRPC", remote)]
    {
        println!("| {route} | {median:.0?} | {tail:.0?} | {:.0?} |", median.saturating_sub(bare.0));
    }
    Ok(remote.0.saturating_sub(bare.0))
}

/// An OpenEnv session that answers at once, so that its own time hides nothing.
async fn echo(stream: TcpStream) -> anyhow::Result<()> {
    stream.set_nodelay(true)?;
    let mut socket = tokio_tungstenite::accept_async(stream).await?;
    let observation = json!({ "metadata": {}, "text": "The total is now seven. ".repeat(20), "total": 7 });
    let answer = json!({ "type": "observation", "data": { "observation": observation, "reward": 0.5, "done": false } });
    let answer = Message::text(answer.to_string());
    while let Some(Ok(Message::Text(_))) = socket.next().await {
        socket.send(answer.clone()).await?;
    }
    Ok(())
}

/// Keeps `episodes` of `env` open, and gives the steps a second. Each is played by the heuristic, as fast
/// as it is answered. One that ends is replaced, which is timed but is not counted as a step.
async fn load(env: &str, episodes: usize, duration: Duration) -> anyhow::Result<f64> {
    let run = run_file(&format!("name = '{env}'"))?;
    let (_process, address) = env_server(&run).await?;
    let mut client = connect(&address).await?;
    let description = client.describe(DescribeRequest {}).await?.into_inner();
    let scenario = &description.scenarios.first().context("there is no scenario")?.name;
    let mut open = Vec::new();
    for index in 0..episodes {
        if index % EPISODES_A_CONNECTION == 0 {
            client = connect(&address).await?;
        }
        let task = task(scenario, index as u64);
        open.push((Play::open(&mut client, task.clone()).await?, client.clone(), task));
    }

    let (began, mut players) = (Instant::now(), JoinSet::new());
    let heuristic = BaselineTurn { policy: Baseline::Heuristic.into(), seed: 0 };
    for (mut play, mut client, task) in open {
        players.spawn(async move {
            let (mut times, mut ended) = (Vec::new(), 0);
            while began.elapsed() < duration {
                let asked = Instant::now();
                let answer = play.ask(Request::Baseline(heuristic)).await?;
                times.push(asked.elapsed());
                ensure!(!answer.malformed, "the benchmark's reply is malformed: {:?}", answer.messages);
                if answer.done {
                    (play, ended) = (Play::open(&mut client, task.clone()).await?, ended + 1);
                }
            }
            Ok((times, ended))
        });
    }
    let (mut times, mut ended) = (Vec::new(), 0);
    for outcome in players.join_all().await {
        let (own_times, own_ended) = outcome?;
        times.extend(own_times);
        ended += own_ended;
    }
    let (rate, (median, tail)) = (times.len() as f64 / began.elapsed().as_secs_f64(), percentiles(&mut times));
    println!("\n| Open episodes | Steps a second | Episodes ended | Median | 99th percentile |\n|---|---|---|---|---|");
    println!("| {episodes} | {rate:.0} | {ended} | {median:.1?} | {tail:.1?} |");
    Ok(rate)
}

struct Play(mpsc::Sender<PlayRequest>, Streaming<Observation>);

impl Play {
    async fn open(client: &mut Client, task: Task) -> anyhow::Result<Self> {
        let (requests, outgoing) = mpsc::channel(1);
        requests.send(PlayRequest { rank: Some(0), ..Request::Task(task).into() }).await?;
        let mut play = Self(requests, client.play(ReceiverStream::new(outgoing)).await?.into_inner());
        play.answer().await.map(|_| play)
    }

    async fn ask(&mut self, request: Request) -> anyhow::Result<Observation> {
        self.0.send(request.into()).await?;
        self.answer().await
    }

    async fn answer(&mut self) -> anyhow::Result<Observation> {
        loop {
            let observation = self.1.message().await?.context("the episode ended early")?;
            if !observation.waiting {
                return Ok(observation);
            }
        }
    }
}

/// Starts the binary, and gives it with its address.
async fn env_server(run: &NamedTempFile) -> anyhow::Result<(Child, String)> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_env-server"));
    command.args(["--bind", "127.0.0.1:0", "--config"]).arg(run.path()).env_remove("RUST_LOG");
    let mut process = command.stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    let mut log = BufReader::new(process.stderr.take().context("there is no log")?).lines();
    let line = log.next_line().await?.unwrap_or_default();
    let (_, address) = line.split_once("listening on ").with_context(|| format!("env-server said: {line}"))?;
    tokio::spawn(async move { while let Ok(Some(_)) = log.next_line().await {} });
    Ok((process, address.to_owned()))
}

async fn connect(address: &str) -> anyhow::Result<Client> {
    Ok(Client::new(net::endpoint(address)?.connect().await?))
}

fn run_file(env: &str) -> anyhow::Result<NamedTempFile> {
    let file = NamedTempFile::new()?;
    std::fs::write(&file, format!("[env]\n{env}\n"))?;
    Ok(file)
}

fn task(scenario: &str, seed: u64) -> Task {
    Task { scenario: scenario.into(), split: Split::Train.into(), seed }
}

/// The median and the 99th percentile.
fn percentiles(times: &mut [Duration]) -> (Duration, Duration) {
    times.sort();
    let at = |percent: usize| times.get(times.len() * percent / 100).copied().unwrap_or_default();
    (at(50), at(99))
}
