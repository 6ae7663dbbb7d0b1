//! Actors on which every episode fails at once.

use super::{faults::states, *};

fn failure(_: u32) -> Outcome {
    Outcome::Failure("down".into())
}

/// A step of 30 groups, for an actor that has room for one and three sick ones that have room for many.
fn ward() -> (Ledger, ActorId) {
    let mut ledger = ledger(|rules| rules.tasks.groups_per_step = 30);
    let well = ledger.join(hello("well", 4));
    (0..3).for_each(|_| _ = ledger.join(hello("sick", 64)));
    (ledger, well)
}

/// Plays until nothing is lent. `well` takes a second over each lease, in which the others fail all that they get.
fn play(ledger: &mut Ledger, well: ActorId, is_bad: impl Fn(&Lease) -> bool) {
    let mut held = Vec::new();
    loop {
        while let lent @ [_, ..] = &leases(ledger)[..] {
            for loan in lent {
                if loan.0 == well { held.push(loan.clone()) } else { answer(ledger, loan, failure) }
            }
        }
        let Some(loan) = held.pop() else { return };
        (0..10).for_each(|_| ledger.tick());
        answer(ledger, &loan, if is_bad(&loan.1) { failure } else { varied });
    }
}

#[test]
fn three_sick_actors_beside_a_busy_one_drop_nothing_and_stop_attracting_work() {
    let (mut ledger, well) = ward();
    play(&mut ledger, well, |_| false);
    let round = ledger.take(step(1)).unwrap().unwrap();
    assert_eq!((round.failed(), round.episodes().count()), (0, 120));
    assert_eq!(states(&ledger), ["idle", "resting", "resting", "resting"]);
    publish(&mut ledger, 1);
    assert!(leases(&mut ledger).iter().map(|(actor, _)| *actor).eq([well]));
}

#[test]
fn a_task_that_also_fails_on_the_sound_actor_is_dropped() {
    let (mut ledger, well) = ward();
    play(&mut ledger, well, |lease| lease.group == "train-1.7.0");
    let round = ledger.take(step(1)).unwrap().unwrap();
    assert!(round.with_fate(Fate::Failed("down".into())).map(|group| group.id.to_string()).eq(["train-1.7.0"]));
}

#[test]
fn an_environment_that_breaks_for_every_actor_stops_the_run() {
    for good_steps in [0, 1] {
        let (mut ledger, well) = ward();
        for number in 1..=good_steps {
            play_out(&mut ledger, |_, index| varied(index));
            publish(&mut ledger, number);
        }
        play(&mut ledger, well, |_| true);
        assert!(
            matches!(ledger.take(step(good_steps + 1)), Err(Fatal::Broken(reason)) if reason.starts_with("10 groups in a row"))
        );
    }
}

#[test]
fn a_resting_actor_is_woken_before_a_sick_one_drops_a_group() {
    let mut ledger = ledger(|_| ());
    let (well, _) = (ledger.join(hello("well", 4)), ledger.join(hello("sick", 4)));
    ledger.rest(well, "it was slow");
    play(&mut ledger, well, |_| false);
    assert_eq!(ledger.take(step(1)).unwrap().unwrap().failed(), 0);
}

#[test]
fn an_episode_ends_a_rest_that_bad_tasks_caused() {
    let mut ledger = ledger(|rules| rules.tasks.groups_per_step = 4);
    ledger.join(hello("unlucky", 64));
    let lent = leases(&mut ledger);
    ledger.join(hello("other", 64));
    lent[..3].iter().for_each(|loan| answer(&mut ledger, loan, failure));
    assert_eq!(states(&ledger)[0], "resting");
    answer(&mut ledger, &lent[3], varied);
    assert_eq!(states(&ledger)[0], "idle");
}
