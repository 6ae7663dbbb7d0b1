//! How many episodes a server holds open at once.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::time::{Instant, timeout_at};
use tonic::Code;
use troupe_proto::Task;
use troupe_service::net;
use troupe_settings::Settings;

use super::{
    client::{Server, Stream},
    report::{Report, Topic},
};

/// The most episodes that are asked for.
const MOST: usize = 256;
/// Episodes count as queued once none has opened for this long, and for a few times what the first one took.
const SETTLED: Duration = Duration::from_secs(3);

/// Opens this server's part of a step's episodes, and holds them. Gives how many opened, unless none can.
pub async fn measure(
    server: &Server,
    task: &Task,
    settings: &Settings,
    servers: usize,
    report: &mut Report,
) -> Option<usize> {
    let (name, train, began) = (&server.name, &settings.train, Instant::now());
    let wanted = (train.group_size as usize * train.groups_per_step as usize).div_ceil(servers);
    // Once more, as a run would: one failure is no proof of a broken server.
    let started = match server.start(task).await {
        Err(status) if status.code() != Code::DeadlineExceeded => server.start(task).await,
        started => started,
    };
    let mut open = match started {
        Ok((stream, _)) => vec![stream],
        Err(status) => {
            let advice = "Check that whatever it relies on is up and has a free session, and read its log. If it is \
                          only slow, raise env.timeout_seconds.";
            report.fault(Topic::Reach, format!("{name} cannot start an episode: {}", net::explain(&status)), advice);
            return None;
        }
    };

    let (quiet, limit) = (SETTLED + 4 * began.elapsed(), Instant::now() + server.patience);
    let mut starting: FuturesUnordered<_> = (1..wanted.min(MOST)).map(|_| server.try_start(task)).collect();
    let mut refusals = Vec::new();
    while let Ok(Some(started)) = timeout_at(limit.min(Instant::now() + quiet), starting.next()).await {
        match started {
            Ok((stream, _)) => open.push(stream),
            Err(status) if matches!(status.code(), Code::ResourceExhausted | Code::DeadlineExceeded) => {}
            Err(status) => refusals.push(status),
        }
    }
    drop(starting);

    let held = open.len();
    let seen = format!("{name} held {held} open at once, of the {wanted} episodes that a step brings it");
    let more = "add servers to env.urls (env.options.urls for OpenEnv), or let each hold more sessions";
    match &refusals[..] {
        [status, _, ..] => report.fault(
            Topic::Capacity,
            format!("{seen}, and failed {} others: {}", refusals.len(), net::explain(status)),
            format!("Episodes that fail are dropped. Make it queue them when it is full, or {more}."),
        ),
        _ if held < wanted.min(MOST) => report.warn(
            Topic::Capacity,
            seen,
            format!("The rest wait their turn, so steps take longer. To avoid that, {more}."),
        ),
        _ if wanted > MOST => report.ok(Topic::Capacity, format!("{seen}; no more were tried")),
        _ => report.ok(Topic::Capacity, seen),
    }
    join_all(open.into_iter().map(Stream::close)).await;
    Some(held)
}
