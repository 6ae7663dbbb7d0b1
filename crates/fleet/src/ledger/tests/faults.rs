//! Actors that are lost, slow, stuck or wrong.

use std::{collections::BTreeSet, time::Duration};

use troupe_proto::{LedgerStatus, Progress};

use super::*;
use crate::TICK;

fn counts(ledger: &Ledger) -> LedgerStatus {
    ledger.status().ledger.unwrap()
}

pub(super) fn states(ledger: &Ledger) -> Vec<String> {
    ledger.status().actors.into_iter().map(|actor| actor.state).collect()
}

/// Lets time pass while each of `advancing` reports progress, and gives the leases that were granted.
fn pass(ledger: &mut Ledger, seconds: u64, advancing: &[(ActorId, Lease)], queued: bool) -> Vec<(ActorId, Lease)> {
    let mut lent = Vec::new();
    for _ in 0..Duration::from_secs(seconds).div_duration_f64(TICK).round() as u32 {
        for (actor, lease) in advancing {
            ledger.renew(
                *actor,
                &Progress { leases: vec![lease.id], queued: queued.then_some(lease.id).into_iter().collect() },
            );
        }
        ledger.tick();
        lent.extend(leases(ledger));
    }
    lent
}

/// A step in which one of two actors has answered at once, and the other's lease.
fn one_behind(hello_of_slow: Hello) -> (Ledger, (ActorId, Lease)) {
    let mut ledger = ledger(|_| ());
    ledger.join(hello("fast", 4));
    ledger.join(hello_of_slow);
    let [fast, slow] = leases(&mut ledger).try_into().unwrap();
    answer(&mut ledger, &fast, varied);
    (ledger, slow)
}

#[test]
fn nine_losses_change_nothing_and_a_lease_handed_back_is_free() {
    let mut ledger = ledger(|_| ());
    for round in 0..30 {
        let actor = ledger.join(hello("a", 64));
        for (_, lease) in leases(&mut ledger).iter().filter(|_| round < 4) {
            ledger.record(actor, EpisodeResult { lost: true, ..result(lease, 0, Outcome::Failure("cut".into())) });
        }
        ledger.leave(actor, (round < 9).then_some("killed"));
    }
    ledger.join(hello("a", 64));
    play_out(&mut ledger, |_, index| varied(index));
    let round = ledger.take(step(1)).unwrap().unwrap();
    assert_eq!((round.failed(), round.groups[0].failures), (0, 4 * 9));
}

#[test]
fn a_group_that_kills_its_actors_is_dropped_and_its_neighbours_are_not() {
    let mut ledger = ledger(|rules| rules.tasks.groups_per_step = 5);
    let mut deaths = 0;
    let round = loop {
        let actor = ledger.join(hello("a", 64));
        while let lent @ [_, ..] = &leases(&mut ledger)[..] {
            if lent.iter().any(|(_, lease)| lease.group == "train-1.2.0") {
                deaths += 1;
                ledger.leave(actor, Some("killed"));
            }
            lent.iter().for_each(|loan| answer(&mut ledger, loan, varied));
        }
        if let Some(round) = ledger.take(step(1)).unwrap() {
            break round;
        }
    };
    let failed: Vec<_> = round.with_fate(Fate::Failed("killed".into())).map(|group| group.id.to_string()).collect();
    assert_eq!((deaths, failed, round.groups.len()), (10, vec!["train-1.2.0".into()], 6));
}

#[test]
fn a_straggler_is_lent_again_and_either_result_wins() {
    for copy_wins in [true, false] {
        let (mut ledger, slow) = one_behind(hello("slow", 4));
        assert!(pass(&mut ledger, 2, std::slice::from_ref(&slow), false).is_empty());
        let [copy] = pass(&mut ledger, 9, std::slice::from_ref(&slow), false).try_into().unwrap();
        assert_eq!((&copy.1.episodes, &copy.1.version), (&slow.1.episodes, &slow.1.version));

        let (winner, loser) = if copy_wins { (&copy, &slow) } else { (&slow, &copy) };
        answer(&mut ledger, winner, varied);
        assert_eq!(ledger.lend(), [(loser.0, Message::Revoke(loser.1.id))]);
        answer(&mut ledger, loser, |_| varied(99));
        let round = ledger.take(step(1)).unwrap().unwrap();
        assert_eq!(round.groups[1].episodes, [0.0, 1.0, 2.0, 3.0].map(accepted));
        assert_eq!(counts(&ledger).results_ignored, 4);
        assert_eq!(states(&ledger), ["idle", if copy_wins { "resting" } else { "idle" }]);
    }
}

#[test]
fn a_second_actor_that_fails_costs_a_straggler_nothing() {
    let (mut ledger, slow) = one_behind(hello("slow", 4));
    for _ in 0..5 {
        let [copy] = pass(&mut ledger, 3, std::slice::from_ref(&slow), false).try_into().unwrap();
        answer(&mut ledger, &copy, |_| Outcome::Failure("sick".into()));
    }
    answer(&mut ledger, &slow, varied);
    assert_eq!(ledger.take(step(1)).unwrap().unwrap().groups.iter().map(|group| group.failures).sum::<u32>(), 0);
}

#[test]
fn a_lease_in_the_environments_queue_is_left_alone_unless_nothing_moves_for_minutes() {
    let (mut ledger, slow) = one_behind(hello("slow", 4));
    assert!(pass(&mut ledger, 300, std::slice::from_ref(&slow), true).is_empty());
    assert_eq!((pass(&mut ledger, 5, &[slow], true).len(), counts(&ledger).leases_expired), (1, 0));
}

#[test]
fn a_replay_does_not_wait_for_ever_for_room_on_a_slow_actor() {
    let mut ledger = ledger(|_| ());
    ledger.join(hello("fast", 4));
    ledger.join(hello("slow", 4));
    let [fast, slow] = leases(&mut ledger).try_into().unwrap();
    answer(&mut ledger, &fast, |index| if index == 0 { Outcome::Failure("once".into()) } else { varied(index) });
    let [copy] = pass(&mut ledger, 3, &[slow], false).try_into().unwrap();
    answer(&mut ledger, &copy, varied);
    play_out(&mut ledger, |_, index| varied(index));
    assert_eq!(ledger.take(step(1)).unwrap().unwrap().episodes().count(), 8);
}

#[test]
fn the_only_actor_keeps_its_leases_until_another_comes() {
    let mut ledger = ledger(|_| ());
    ledger.join(hello("stuck", 64));
    assert_eq!(leases(&mut ledger).len(), 2);
    assert!(pass(&mut ledger, 600, &[], false).is_empty());
    let other = ledger.join(hello("other", 64));
    let moved = pass(&mut ledger, 1, &[], false);
    assert!(moved.iter().map(|(actor, _)| *actor).eq([other; 2]));
    assert_eq!((counts(&ledger).leases_expired, states(&ledger)), (2, vec!["resting".into(), "working".into()]));

    ledger.leave(other, None);
    assert_eq!(leases(&mut ledger).len(), 2, "a resting actor is better than none");
}

#[test]
fn a_resting_actor_takes_over_from_the_only_ready_one_when_that_is_stuck() {
    let mut ledger = ledger(|_| ());
    let (well, _) = (ledger.join(hello("well", 64)), ledger.join(hello("stuck", 64)));
    ledger.roster.change(well, |actor| actor.lapses = 9);
    ledger.rest(well, "it was slow");
    assert_eq!(leases(&mut ledger).len(), 2);
    assert!(pass(&mut ledger, 60, &[], false).is_empty());
    assert!(pass(&mut ledger, 1, &[], false).iter().map(|(actor, _)| *actor).eq([well; 2]));
    assert_eq!(states(&ledger), ["working", "resting"]);
    assert!(pass(&mut ledger, 100, &[], false).is_empty(), "the second to be silent is given longer");
}

#[test]
fn a_frozen_actor_holds_up_few_of_a_thousand_steps() {
    let mut ledger = ledger(|rules| rules.steps = 1000);
    let (frozen, _) = (ledger.join(hello("frozen", 4)), ledger.join(hello("well", 4)));
    let mut seconds = 0;
    for number in 1..=1000 {
        while ledger.take(step(number)).unwrap().is_none() {
            seconds += 1;
            let mut lent = pass(&mut ledger, 1, &[], false);
            while !lent.is_empty() {
                lent.iter().filter(|loan| loan.0 != frozen).for_each(|loan| answer(&mut ledger, loan, varied));
                lent = leases(&mut ledger);
            }
        }
        publish(&mut ledger, number);
    }
    assert!((1001..1040).contains(&seconds), "{seconds}");
}

#[test]
fn results_of_another_actor_seat_model_or_version_are_not_taken() {
    type Fault = fn(&mut ActorId, &mut EpisodeResult);
    let faults: [(Fault, _); 5] = [
        (|actor, _| *actor -= 1, (1, 0)),
        (|_, result| result.lease += 9, (1, 0)),
        (|_, result| result.index = u32::MAX, (1, 0)),
        (|_, result| result.model_hash = "other".into(), (0, 1)),
        (|_, result| result.version_hash[0] ^= 1, (0, 1)),
    ];
    for (fault, expected) in faults {
        let (mut ledger, (mut actor, lease)) = one_behind(hello("wrong", 4));
        let mut wrong = result(&lease, 0, varied(0));
        fault(&mut actor, &mut wrong);
        ledger.record(actor, wrong);
        assert_eq!((counts(&ledger).results_ignored, counts(&ledger).episodes_failed), expected);
    }
}

/// Plays ten steps in which the episodes of `wrong` diverge, and gives the actors that were told of a quarantine.
fn audited(ledger: &mut Ledger, wrong: ActorId, before_audit: impl Fn(&mut Ledger, u64)) -> BTreeSet<ActorId> {
    let mut told = BTreeSet::new();
    for number in 1..=10 {
        while let lent @ [_, ..] = &ledger.lend()[..] {
            for (actor, message) in lent {
                match message {
                    Message::Lease(lease) => {
                        answer(ledger, &(*actor, lease.clone()), |_| varied((*actor == wrong).into()))
                    }
                    Message::Quarantine(_) => _ = told.insert(*actor),
                    Message::Revoke(_) => {}
                }
            }
        }
        let round = ledger.take(step(number)).unwrap().unwrap();
        let divergence = |episode: &troupe_episode::Episode| Some(0.002 + episode.turns[0].rewards["r"]);
        let divergences: Vec<_> =
            round.groups.iter().map(|group| group.episodes.iter().map(divergence).collect()).collect();
        before_audit(ledger, number);
        ledger.audit(&round, &divergences);
        publish(ledger, number);
    }
    told
}

#[test]
fn a_quarantine_outlasts_the_connection() {
    let mut ledger = ledger(|_| ());
    let (_, wrong) = (ledger.join(hello("right", 4)), ledger.join(hello("wrong", 4)));
    assert_eq!(audited(&mut ledger, wrong, |_, _| ()), [wrong].into());
    ledger.leave(wrong, None);
    let again = ledger.join(hello("wrong", 4));
    assert!(ledger.lend().iter().any(|(actor, message)| *actor == again && matches!(message, Message::Quarantine(_))));
    assert_eq!(states(&ledger), ["working", "quarantined"]);
}

#[test]
fn the_last_actor_is_never_quarantined_nor_any_if_that_is_turned_off() {
    for quarantine in [true, false] {
        let mut ledger = ledger(|rules| rules.quarantine = quarantine);
        let (right, wrong) = (ledger.join(hello("right", 4)), ledger.join(hello("wrong", 4)));
        let leave = |ledger: &mut Ledger, step| {
            if quarantine && step == 6 {
                ledger.leave(right, None);
            }
        };
        assert!(audited(&mut ledger, wrong, leave).is_empty());
    }
}

#[test]
fn ten_thousand_actors_each_get_an_episode() {
    let mut ledger = ledger(|rules| rules.tasks.groups_per_step = 2500);
    (0..10_000).for_each(|_| _ = ledger.join(hello("a", 64)));
    let lent = leases(&mut ledger);
    assert_eq!(lent.iter().map(|(actor, _)| actor).collect::<BTreeSet<_>>().len(), 10_000);
    assert_eq!(ledger.status().room.unwrap().actors, 10_000);
    lent.iter().for_each(|loan| answer(&mut ledger, loan, varied));
    assert_eq!(ledger.take(step(1)).unwrap().unwrap().episodes().count(), 10_000);
}
