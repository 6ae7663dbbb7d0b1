use std::collections::BTreeSet;

use proptest::{
    collection::vec,
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed},
};
use troupe_proto::Progress;

use super::*;

const STEPS: u64 = 6;

#[derive(Clone, Copy, Debug)]
enum Event {
    Join,
    Crash,
    Leave,
    Answer,
    /// Answers, and will again.
    Repeat,
    Fail,
    Lose,
    Renew,
    Wait,
}

fn events() -> impl Strategy<Value = Vec<(Event, Index)>> {
    use Event::*;
    let rare = prop::sample::select(&[Join, Join, Join, Crash, Leave, Repeat, Fail, Lose, Renew, Wait, Wait]);
    vec((prop_oneof![rare, Just(Answer)], any::<Index>()), 0..400)
}

/// The ledger, and what its actors believe. They ignore revocations, so results also come late.
struct World {
    ledger: Ledger,
    actors: Vec<ActorId>,
    owed: Vec<(ActorId, Lease, u32)>,
}

impl World {
    fn apply(&mut self, event: Event, pick: impl Fn(usize) -> usize) {
        let Self { ledger, actors, owed } = self;
        match event {
            Event::Join => actors.push(ledger.join(hello("a", 1 + pick(6) as u32))),
            Event::Wait => (0..pick(50)).for_each(|_| ledger.tick()),
            Event::Crash | Event::Leave if actors.is_empty() => {}
            Event::Crash => ledger.leave(actors.swap_remove(pick(actors.len())), Some("crash")),
            Event::Leave => ledger.leave(actors.swap_remove(pick(actors.len())), None),
            _ if owed.is_empty() => {}
            _ => {
                let place = pick(owed.len());
                let stays = matches!(event, Event::Repeat | Event::Renew);
                let (actor, lease, index) = if stays { owed[place].clone() } else { owed.remove(place) };
                let failure = result(&lease, index, Outcome::Failure("down".into()));
                match event {
                    Event::Renew => ledger.renew(actor, &Progress { leases: vec![lease.id], queued: Vec::new() }),
                    Event::Fail => ledger.record(actor, failure),
                    Event::Lose => ledger.record(actor, EpisodeResult { lost: true, ..failure }),
                    _ => ledger.record(actor, result(&lease, index, varied(index))),
                }
            }
        }
        for (actor, lease) in leases(ledger) {
            assert!(actors.contains(&actor));
            owed.extend(lease.episodes.iter().map(|ticket| (actor, lease.clone(), ticket.index)));
        }
    }

    /// Every group is somewhere, and actors, leases and seats agree on who owes what.
    fn assert_balanced(&self) {
        let Ledger { groups, loans, roster, .. } = &self.ledger;
        let counts = self.ledger.status().ledger.unwrap();
        let placed =
            counts.waiting + counts.leased + counts.queued + counts.trained + counts.evaluated + counts.dropped;
        assert_eq!(counts.opened, placed);
        for (_, actor) in roster.iter() {
            assert_eq!(actor.load, actor.leases.iter().map(|lease| loans[lease].owed.len()).sum::<usize>());
            assert!(actor.load <= actor.capacity && actor.suspects <= actor.leases.len());
        }
        assert_eq!(roster.idle(), roster.iter().filter(|(id, actor)| roster.is_ready(*id) && actor.load == 0).count());
        assert_eq!(loans.len(), roster.iter().map(|(_, actor)| actor.leases.len()).sum::<usize>());
        let by_loan =
            loans.iter().flat_map(|(&lease, loan)| loan.owed.iter().map(move |&seat| (lease, loan.group, seat)));
        let seats = groups.iter().flat_map(|(&id, group)| group.seats.iter().enumerate().map(move |seat| (id, seat)));
        let by_seat = seats.flat_map(|(id, (index, seat))| seat.leases.iter().map(move |&lease| (lease, id, index)));
        assert_eq!(by_loan.collect::<BTreeSet<_>>(), by_seat.collect());
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_slot_is_filled_once_whatever_actors_do(staleness in 0..3u64, events in events()) {
        let ledger = ledger(|rules| {
            (rules.max_staleness, rules.steps, rules.lease) = (staleness, STEPS, std::time::Duration::from_secs(6));
        });
        let (mut world, mut events, mut next) = (World { ledger, actors: Vec::new(), owed: Vec::new() }, events.into_iter(), 1);
        for _ in 0..2000 {
            match events.next() {
                Some((event, pick)) => world.apply(event, |count| pick.index(count)),
                None if next > STEPS => break,
                None => world.apply(if world.actors.is_empty() { Event::Join } else { Event::Answer }, |_| 0),
            }
            world.assert_balanced();
            while let Some(round) = world.ledger.take(step(next)).unwrap() {
                let filled: Vec<_> = round.with_fate(Fate::Complete).collect();
                prop_assert_eq!(filled.iter().map(|group| group.id.slot).collect::<Vec<_>>(), [0, 1]);
                for group in filled {
                    prop_assert!(next - 1 - group.version <= staleness);
                    prop_assert_eq!(&group.episodes, &[0.0, 1.0, 2.0, 3.0].map(accepted));
                }
                publish(&mut world.ledger, next);
                next += 1;
            }
        }
        prop_assert_eq!(next, STEPS + 1);
        prop_assert!(world.ledger.loans.is_empty() && world.ledger.groups.is_empty());
    }
}
