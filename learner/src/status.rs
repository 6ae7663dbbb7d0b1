//! `learner status`.

use std::time::Duration;

use anyhow::{Context, anyhow};
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::Code;
use troupe_input::InputError;
use troupe_proto::{
    ActorStatus, Encodings, GetStatusRequest, MAX_MESSAGE_BYTES, Room, RunStatus, monitor_client::MonitorClient,
};
use troupe_service::{CredentialArgs, dial, net, process, terminal};

const PATIENCE: Duration = Duration::from_secs(10);
/// The table shows no more actors than this.
const ROWS: usize = 40;

/// Which learner to ask.
#[derive(clap::Args)]
pub struct Args {
    /// The learner's address
    #[arg(long, value_name = "URL")]
    learner: String,
    /// Print one JSON object, with every actor
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    credentials: CredentialArgs,
}

/// Prints the state of a running learner.
pub fn show(args: &Args) -> anyhow::Result<()> {
    let status = process::light_runtime()?.block_on(ask(args))?;
    terminal::print(if args.json { to_json(&status).to_string() } else { to_text(&status) });
    Ok(())
}

async fn ask(args: &Args) -> anyhow::Result<RunStatus> {
    let endpoint = net::endpoint(&args.learner).map_err(|error| InputError(format!("--learner: {error}")))?;
    let channel = args.credentials.load()?.dial(&endpoint)?;
    let learner = MonitorClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);

    let url = &args.learner;
    let call = || async { learner.clone().get_status(GetStatusRequest {}).await };
    let answer = timeout(PATIENCE, dial::knock(call)).await.ok();
    match answer.with_context(|| format!("no answer from {url} within {PATIENCE:?}"))? {
        Ok(status) => Ok(status.into_inner()),
        Err(status) if status.code() == Code::Unimplemented => {
            Err(InputError(format!("--learner: the server at {url} is not a learner")).into())
        }
        Err(status) if let Some(cause) = dial::refusal(&status) => {
            Err(InputError(format!("--learner {url}: {cause}")).into())
        }
        Err(status) => Err(anyhow!("cannot ask the learner at {url}: {}", dial::explain_first_call(&status))),
    }
}

fn to_json(status: &RunStatus) -> Value {
    let (ledger, weights) = (status.ledger.unwrap_or_default(), status.weights.unwrap_or_default());
    let room = status.room.clone().unwrap_or_default();
    let actor = |actor: &ActorStatus| {
        json!({
            "name": actor.name, "release": actor.release, "state": actor.state, "capacity": actor.capacity,
            "load": actor.load, "version": actor.version, "episodes": actor.episodes,
            "episodes_per_second": actor.episodes_per_second, "tokens_per_second": actor.tokens_per_second,
        })
    };
    let [deltas, snapshots] = [weights.deltas, weights.snapshots].map(|encodings| {
        let Encodings { encoded, fetched, last_bytes } = encodings.unwrap_or_default();
        json!({"encoded": encoded, "fetched": fetched, "last_bytes": last_bytes})
    });
    json!({
        "release": status.release, "step": status.step, "steps": status.steps,
        "ledger": {
            "opened": ledger.opened, "waiting": ledger.waiting, "leased": ledger.leased, "scoring": ledger.scoring, "queued": ledger.queued,
            "trained": ledger.trained, "evaluated": ledger.evaluated, "dropped": ledger.dropped,
            "leases": ledger.leases, "leases_expired": ledger.leases_expired, "leases_doubled": ledger.leases_doubled,
            "episodes_failed": ledger.episodes_failed, "episodes_lost": ledger.episodes_lost,
            "results_ignored": ledger.results_ignored,
        },
        "room": {"episodes": room.episodes, "actors": room.actors, "setting": room.setting},
        "weights": {"bf16_bytes": weights.bf16_bytes, "deltas": deltas, "snapshots": snapshots},
        "actors": status.actors.iter().map(actor).collect::<Value>(),
    })
}

fn to_text(status: &RunStatus) -> String {
    let (ledger, weights) = (status.ledger.unwrap_or_default(), status.weights.unwrap_or_default());
    let mut lines = vec![
        format!("Step      {} of {} (release {})", status.step, status.steps, status.release),
        format!(
            "Groups    {} opened: {} waiting, {} leased, {} queued, {} trained, {} evaluated, {} dropped",
            ledger.opened,
            ledger.waiting,
            ledger.leased,
            ledger.queued,
            ledger.trained,
            ledger.evaluated,
            ledger.dropped
        ),
        format!(
            "Leases    {} granted, {} expired, {} doubled",
            ledger.leases, ledger.leases_expired, ledger.leases_doubled
        ),
        format!(
            "Episodes  {} failed, {} lost, {} ignored",
            ledger.episodes_failed, ledger.episodes_lost, ledger.results_ignored
        ),
    ];
    if ledger.scoring > 0 {
        lines.insert(
            2,
            format!("Scoring   {} of the groups that wait have been played, and wait for a scorer", ledger.scoring),
        );
    }
    if let Some(deltas) = weights.deltas.filter(|deltas| deltas.encoded > 0) {
        let share = 100.0 * deltas.last_bytes as f64 / weights.bf16_bytes as f64;
        lines.push(format!(
            "Weights   the last delta was {} bytes, {share:.0}% of the adapter in bf16",
            deltas.last_bytes
        ));
    }
    lines.extend(status.room.as_ref().map(|room| describe_room(room, &status.actors)));
    if !status.actors.is_empty() {
        lines.push(String::new());
        lines.extend(table(&status.actors));
    }
    lines.join("\n")
}

fn describe_room(Room { episodes, actors: usable, setting }: &Room, actors: &[ActorStatus]) -> String {
    let capacity: u64 = actors.iter().map(|actor| u64::from(actor.capacity)).sum();
    format!(
        "Actors    {} connected, with room for {capacity} episodes; the run has up to {episodes} open at once\n          \
         it can use {usable} actors; raise {setting} for more",
        actors.len()
    )
}

/// Actors in trouble come first, so that they are among those shown.
fn table(actors: &[ActorStatus]) -> Vec<String> {
    let mut shown: Vec<_> = actors.iter().collect();
    shown.sort_by_key(|actor| matches!(actor.state.as_str(), "working" | "idle"));
    shown.truncate(ROWS);
    let width = shown.iter().map(|actor| actor.name.chars().count()).fold("Actor".len(), usize::max);
    let row = |[name, release, state, version, load, episodes, tokens]: [&str; 7]| {
        format!("{name:width$}  {release:7}  {state:11}  {version:>7}  {load:>9}  {episodes:>10}  {tokens:>8}")
    };
    let mut rows = vec![row(["Actor", "Release", "State", "Version", "Load", "Episodes/s", "Tokens/s"])];
    rows.extend(shown.iter().map(|actor| {
        row([
            &actor.name,
            if actor.release.is_empty() { "-" } else { &actor.release },
            &actor.state,
            &actor.version.map_or("-".into(), |version| version.to_string()),
            &format!("{}/{}", actor.load, actor.capacity),
            &format!("{:.2}", actor.episodes_per_second),
            &format!("{:.1}", actor.tokens_per_second),
        ])
    }));
    if actors.len() > ROWS {
        rows.push(format!("and {} more, which --json lists", actors.len() - ROWS));
    }
    rows
}
