//! The fleet's time-outs, on a paused clock, with channels in place of connections.

use std::time::Duration;

use tokio::{
    sync::{Semaphore, mpsc},
    time::{Instant, advance, sleep, timeout},
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Code, Status};
use troupe_proto::{ActorMessage, LearnerMessage, Lease, Progress, Run, actor_message, episode_result::Outcome};

use super::{
    ledger::tests::{hello, ledger, result, step, varied},
    service::Responses,
    *,
};

const LEASE: Duration = Duration::from_secs(60);

/// A fleet whose first step has two groups of four.
fn fleet() -> Arc<Fleet> {
    let fleet = Fleet::keeping(ledger(|_| ()));
    let timed = Arc::clone(&fleet);
    tokio::spawn(async move { timed.keep_time().await });
    fleet
}

struct Peer {
    outbox: mpsc::Sender<Result<ActorMessage, Status>>,
    inbox: Responses<LearnerMessage>,
}

impl Peer {
    async fn join(fleet: &Arc<Fleet>, hello: Option<Hello>) -> Result<Self, Status> {
        let run = &Run { incarnation: 1, ..Run::default() };
        let (outbox, outgoing) = mpsc::channel(1);
        if let Some(hello) = hello {
            outbox.try_send(Ok(ActorMessage { message: Some(actor_message::Message::Hello(hello)) })).unwrap();
        }
        let place = Arc::new(Semaphore::new(1)).try_acquire_owned().unwrap();
        Ok(Self { outbox, inbox: connection::admit(fleet, run, place, ReceiverStream::new(outgoing)).await? })
    }

    async fn with_lease(fleet: &Arc<Fleet>, name: &str) -> (Self, Lease) {
        let mut peer = Self::join(fleet, Some(hello(name, 4))).await.unwrap();
        let lease = peer.lease().await;
        (peer, lease)
    }

    async fn receive(&mut self) -> Message {
        timeout(10 * LEASE, self.inbox.next()).await.unwrap().unwrap().unwrap().message.unwrap()
    }

    async fn lease(&mut self) -> Lease {
        let Message::Lease(lease) = self.receive().await else { panic!("it is no lease") };
        lease
    }

    async fn send(&self, message: actor_message::Message) {
        self.outbox.send(Ok(ActorMessage { message: Some(message) })).await.unwrap();
    }

    async fn renew(&self, lease: &Lease) {
        self.send(actor_message::Message::Progress(Progress { leases: vec![lease.id], queued: Vec::new() })).await;
    }

    async fn answer(&self, lease: &Lease) {
        for ticket in &lease.episodes {
            self.send(actor_message::Message::Result(result(lease, ticket.index, varied(ticket.index)))).await;
        }
    }
}

fn expired(fleet: &Fleet) -> u64 {
    fleet.state.lock().ledger.status().ledger.unwrap().leases_expired
}

#[tokio::test(start_paused = true)]
async fn a_lease_lasts_while_its_holder_renews_it_and_then_moves() {
    let fleet = fleet();
    let ((mut stuck, held), (mut well, own)) =
        (Peer::with_lease(&fleet, "stuck").await, Peer::with_lease(&fleet, "well").await);
    for _ in 0..20 {
        sleep(LEASE - Duration::from_secs(1)).await;
        stuck.renew(&held).await;
        well.renew(&own).await;
    }
    let last_renewal = Instant::now();
    sleep(LEASE / 2).await;
    well.renew(&own).await;
    well.renew(&held).await;
    assert_eq!(stuck.receive().await, Message::Revoke(held.id));
    assert!((LEASE..LEASE + 3 * TICK).contains(&last_renewal.elapsed()));

    well.answer(&own).await;
    let moved = well.lease().await;
    assert_eq!(moved.group, held.group);
    well.answer(&moved).await;
    assert_eq!((fleet.take(step(1)).await.unwrap().episodes().count(), expired(&fleet)), (8, 1));
}

#[tokio::test(start_paused = true)]
async fn a_learner_that_was_frozen_expires_nothing() {
    let fleet = fleet();
    let _peers = (Peer::with_lease(&fleet, "a").await, Peer::with_lease(&fleet, "b").await);
    sleep(LEASE / 4).await;
    advance(100 * LEASE).await;
    sleep(LEASE / 4).await;
    assert_eq!(expired(&fleet), 0);
}

#[tokio::test(start_paused = true)]
async fn a_stream_needs_a_timely_and_possible_hello() {
    let fleet = fleet();
    for (hello, code) in [
        (None, Code::DeadlineExceeded),
        (Some(hello("a", 0)), Code::InvalidArgument),
        (Some(hello("a", 65_537)), Code::FailedPrecondition),
        (Some(Hello { incarnation: 2, ..hello("a", 1) }), Code::Aborted),
    ] {
        assert_eq!(Peer::join(&fleet, hello).await.err().unwrap().code(), code);
    }
}

#[tokio::test(start_paused = true)]
async fn an_actor_that_never_reads_is_let_go_before_its_messages_pile_up() {
    let fleet = Fleet::keeping(ledger(|rules| rules.tasks.groups_per_step = 100));
    let (deaf, _unread) = fleet.join(hello("deaf", 4));
    for lease in deaf + 1..deaf + 100 {
        for index in 0..4 {
            let lease = Lease { id: lease, version: Some(Default::default()), ..Lease::default() };
            fleet.update(|state| state.ledger.record(deaf, result(&lease, index, Outcome::Failure("guess".into()))));
        }
    }
    assert_eq!((fleet.actors(), fleet.state.lock().ledger.status().ledger.unwrap().leased), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn the_actors_wanted_follow_the_steps_and_not_the_fleet() {
    let (fleet, wanted) = (fleet(), |fleet: &Fleet| fleet.census().1);
    assert_eq!(wanted(&fleet), 1);
    let mut peers = vec![Peer::with_lease(&fleet, "a").await, Peer::with_lease(&fleet, "b").await];
    assert_eq!(wanted(&fleet), 2, "it holds what there is until a step is measured");
    for (peer, lease) in &mut peers {
        for index in 0..4 {
            let Outcome::Episode(mut episode) = varied(index) else { panic!("it failed") };
            episode.timing = Some(troupe_proto::Timing { tokens: 1.0, ..Default::default() });
            let message = actor_message::Message::Result(result(lease, index, Outcome::Episode(episode)));
            peer.outbox.send(Ok(ActorMessage { message: Some(message) })).await.unwrap();
        }
    }
    fleet.take(step(1)).await.unwrap();
    advance(Duration::from_secs(7)).await;
    fleet.publish(1, Weights::new([]));
    // 8 s of tokens, in a quarter of the learner's 7 s.
    assert_eq!(wanted(&fleet), 5);
    let _crowd: Vec<_> = (0..10_000).map(|index| fleet.join(hello(&index.to_string(), 4))).collect();
    assert_eq!((wanted(&fleet), census::by_state(&fleet.census().0).map(|(_, count)| count)), (5, [10_002, 0, 0, 0]));
    fleet.state.lock().demand = Demand::default();
    assert_eq!(wanted(&fleet), 8, "no more episodes are ever open");
    fleet.end(None);
    assert_eq!(wanted(&fleet), 0);
}
