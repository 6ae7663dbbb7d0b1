mod faults;
mod properties;
mod scoring;
mod sickness;

use half::bf16;
use troupe_episode::{Fate, RoundId, Split, reward};
use troupe_proto::{
    Baseline, Choice, Episode, EpisodeResult, File, Hello, Lease, Mask, Run, Sampling, Scenario, Sequence, StopReason,
    Timing, Turn, episode_result::Outcome, learner_message::Message,
};
use troupe_weights::Weights;

use super::Fatal;
use crate::{ActorId, Ledger, Player, Rules, Tasks};

pub(crate) fn ledger(change: impl FnOnce(&mut Rules)) -> Ledger {
    let scenarios = vec![Scenario { name: "only".into(), train_tasks: 1000, eval_tasks: 3, weight: None }];
    let sampling = Sampling { max_new_tokens: 9, max_turns: 9, max_context: 99, ..Sampling::default() };
    let mut rules = Rules {
        run: Run { incarnation: 1, model: Some(File { hash: "base".into(), size: 1 }), ..Run::default() },
        player: Player::Language { vocab: 10 },
        tasks: Tasks { seed: 0, groups_per_step: 2, scenarios },
        steps: 100,
        group_size: 4,
        eval_tasks: 100,
        max_staleness: 0,
        sampling: [Sampling { temperature: 1.0, ..sampling }, sampling],
        has_scorers: false,
        review: Box::new(|group| !reward::is_uniform(group.iter().map(|it| reward::total(it, &[].into())))),
        max_refills: 0,
        lease: std::time::Duration::from_secs(60),
        max_actors: 10_000,
        usual_capacity: 64,
        quarantine: true,
    };
    change(&mut rules);
    let mut ledger = Ledger::new(rules);
    publish(&mut ledger, 0);
    ledger
}

fn publish(ledger: &mut Ledger, number: u64) {
    ledger.publish(number, Weights::new([bf16::from_bits(number as u16)]));
    ledger.open_steps(|_| vec![1.0]);
}

pub(crate) fn step(step: u64) -> RoundId {
    RoundId { step, purpose: Split::Train }
}

fn leases(ledger: &mut Ledger) -> Vec<(ActorId, Lease)> {
    let lease = |(actor, message)| if let Message::Lease(lease) = message { Some((actor, lease)) } else { None };
    ledger.lend().into_iter().filter_map(lease).collect()
}

fn episode(reward: f64) -> Episode {
    let turn = Turn { start: 1, log_probs: vec![-1.0], rewards: [("r".into(), reward)].into(), ..Default::default() };
    Episode {
        sequences: vec![Sequence { ids: vec![1, 2] }],
        turns: vec![turn],
        stop_reason: StopReason::Done.into(),
        ..Default::default()
    }
}

fn accepted(reward: f64) -> troupe_episode::Episode {
    let sampling = Sampling { max_new_tokens: 9, max_turns: 9, max_context: 99, ..Sampling::default() };
    crate::episode_check::accept(episode(reward), &sampling, Some(Player::Language { vocab: 10 })).unwrap()
}

pub(crate) fn hello(name: &str, capacity: u32) -> Hello {
    Hello { name: name.into(), capacity, incarnation: 1, release: "0".into(), max_context: None }
}

pub(crate) fn result(lease: &Lease, index: u32, outcome: Outcome) -> EpisodeResult {
    let (version_hash, model_hash) = (lease.version.clone().unwrap().hash, "base".into());
    EpisodeResult {
        lease: lease.id,
        index,
        outcome: Some(outcome),
        lost: false,
        refused: false,
        version_hash,
        model_hash,
    }
}

fn answer(ledger: &mut Ledger, (actor, lease): &(ActorId, Lease), outcome: impl Fn(u32) -> Outcome) {
    for ticket in &lease.episodes {
        ledger.record(*actor, result(lease, ticket.index, outcome(ticket.index)));
    }
}

/// Answers leases until there are no more.
fn play_out(ledger: &mut Ledger, outcome: impl Fn(&Lease, u32) -> Outcome) {
    while let lent @ [_, ..] = &leases(ledger)[..] {
        lent.iter().for_each(|loan| answer(ledger, loan, |index| outcome(&loan.1, index)));
    }
}

pub(crate) fn varied(index: u32) -> Outcome {
    Outcome::Episode(episode(index.into()))
}

#[test]
fn steps_open_only_as_far_as_staleness_allows() {
    for (staleness, groups) in [(0, 2), (2, 6), (50, 10)] {
        let mut ledger = ledger(|rules| (rules.max_staleness, rules.steps) = (staleness, 5));
        ledger.join(hello("a", 1000));
        assert_eq!(leases(&mut ledger).len(), groups);
    }
}

#[test]
fn a_group_stays_whole_unless_actors_would_idle() {
    for (actors, expected) in [(1, vec![4, 4]), (2, vec![4, 4]), (4, vec![2; 4]), (20, vec![1; 8])] {
        let mut ledger = ledger(|_| ());
        (0..actors).for_each(|_| _ = ledger.join(hello("a", 64)));
        assert_eq!(leases(&mut ledger).iter().map(|(_, lease)| lease.episodes.len()).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_replay_keeps_its_version_and_seeds_and_a_late_result_is_ignored() {
    let mut ledger = ledger(|rules| (rules.max_staleness, rules.tasks.groups_per_step) = (1, 1));
    let lost = ledger.join(hello("a", 64));
    let first = leases(&mut ledger);
    answer(&mut ledger, &first[0], varied);
    assert!(ledger.take(step(1)).unwrap().is_some());
    ledger.leave(lost, Some("gone"));
    publish(&mut ledger, 1);
    ledger.join(hello("a", 64));
    let second = leases(&mut ledger);

    let seeds = |lease: &Lease| lease.episodes.iter().map(|ticket| ticket.seed).collect::<Vec<_>>();
    let (before, after) = (&first[1].1, &second[0].1);
    assert_eq!((&after.group, &after.version, seeds(after)), (&before.group, &before.version, seeds(before)));
    assert_eq!(std::collections::HashSet::<u64>::from_iter(seeds(after)).len(), 4);
    assert_eq!((after.episodes[0].attempt, second[1].1.version.as_ref().unwrap().number), (2, 1));
    assert!(ledger.version(&before.version.as_ref().unwrap().hash).is_some());
    answer(&mut ledger, &first[1], varied);
    assert!(ledger.take(step(2)).unwrap().is_none());
    answer(&mut ledger, &second[0], varied);
    assert!(ledger.version(&before.version.as_ref().unwrap().hash).is_none());
}

#[test]
fn the_third_failure_drops_the_group_and_redraws_its_slot() {
    let mut ledger = ledger(|_| ());
    ledger.join(hello("a", 64));
    play_out(&mut ledger, |lease, index| {
        if lease.group == "train-1.0.0" && index == 2 { Outcome::Failure("down".into()) } else { varied(index) }
    });
    let groups = ledger.take(step(1)).unwrap().unwrap().groups;
    let summary: Vec<_> =
        groups.iter().map(|group| (group.fate.clone(), group.episodes.len(), group.failures)).collect();
    assert_eq!(summary, [(Fate::Failed("down".into()), 0, 3), (Fate::Complete, 4, 0), (Fate::Complete, 4, 0)]);
    assert_ne!(groups[0].task, groups[1].task);
}

#[test]
fn ten_drops_in_a_row_stop_the_run_with_the_reason() {
    let mut ledger = ledger(|_| ());
    ledger.join(hello("a", 64));
    play_out(&mut ledger, |_, _| Outcome::Failure("down".into()));
    assert_eq!(
        ledger.take(step(1)).unwrap_err(),
        Fatal::Broken("10 groups in a row could not be played; the last: down".into())
    );
}

#[test]
fn a_sick_actor_beside_a_healthy_one_drops_nothing() {
    let mut ledger = ledger(|rules| rules.tasks.groups_per_step = 30);
    let (sick, _) = (ledger.join(hello("a", 64)), ledger.join(hello("a", 4)));
    while let lent @ [_, ..] = &leases(&mut ledger)[..] {
        for loan in lent {
            answer(
                &mut ledger,
                loan,
                |index| if loan.0 == sick { Outcome::Failure("down".into()) } else { varied(index) },
            );
        }
    }
    let round = ledger.take(step(1)).unwrap().unwrap();
    assert!(round.failed() == 0 && round.groups.iter().any(|group| group.failures > 0));
}

#[test]
fn scattered_bad_tasks_do_not_stop_the_run_even_if_they_fail_first() {
    let mut ledger = ledger(|rules| rules.tasks.groups_per_step = 100);
    ledger.join(hello("a", 1000));
    let mut good = Vec::new();
    while let lent @ [_, ..] = &leases(&mut ledger)[..] {
        for loan in lent {
            match loan.1.task.as_ref().unwrap().seed % 4 {
                0 => answer(&mut ledger, loan, |_| Outcome::Failure("too long".into())),
                _ => good.push(loan.clone()),
            }
        }
    }
    good.iter().for_each(|loan| answer(&mut ledger, loan, varied));
    assert!(ledger.take(step(1)).unwrap().unwrap().failed() > 10);
}

#[test]
fn an_impossible_episode_is_a_failure() {
    let faults: [fn(&mut Episode); 15] = [
        |episode| episode.turns[0].choice = Some(Choice::default()),
        |episode| episode.timing = Some(Timing { model: f64::NAN, ..Timing::default() }),
        |episode| episode.timing = Some(Timing { start: -1.0, ..Timing::default() }),
        |episode| episode.sequences[0].ids.push(1),
        |episode| episode.sequences.push(Sequence { ids: vec![1] }),
        |episode| episode.masks = vec![Mask { words: vec![0; 2] }],
        |episode| episode.masks = vec![Mask::default(); 2],
        |episode| episode.sequences[0].ids[1] = 10,
        |episode| episode.turns[0].start = 0,
        |episode| episode.turns[0].start = 2,
        |episode| episode.turns[0].sequence = 1,
        |episode| episode.turns[0].log_probs[0] = f32::NAN,
        |episode| episode.turns[0].kept.push(Default::default()),
        |episode| episode.turns.push(episode.turns[0].clone()),
        |episode| _ = episode.turns[0].rewards.insert("r".into(), f64::INFINITY),
    ];
    for fault in faults {
        let (mut ledger, mut broken) = (ledger(|_| ()), episode(1.0));
        fault(&mut broken);
        ledger.join(hello("a", 64));
        play_out(&mut ledger, |_, _| Outcome::Episode(broken.clone()));
        assert!(
            matches!(ledger.take(step(1)), Err(Fatal::Broken(reason)) if reason.contains("the episode was refused"))
        );
    }
}

#[test]
fn a_tabular_episode_has_a_possible_choice_and_no_tokens() {
    let chosen = |index, log_prob| {
        let turn = Turn { choice: Some(Choice { index, log_prob }), ..Turn::default() };
        Episode { turns: vec![turn], sequences: Vec::new(), ..episode(0.0) }
    };
    let with_ids = Episode { sequences: episode(0.0).sequences, ..chosen(2, -1.0) };
    for (played, is_sound) in [
        (chosen(2, -1.0), true),
        (chosen(3, -1.0), false),
        (chosen(2, 0.1), false),
        (episode(0.0), false),
        (with_ids, false),
    ] {
        let mut ledger = ledger(|rules| rules.player = Player::Tabular { choices: 3 });
        ledger.join(hello("a", 64));
        play_out(&mut ledger, |_, _| Outcome::Episode(played.clone()));
        let choice = ledger.take(step(1)).map(|round| round.unwrap().groups[0].episodes[0].turns[0].choice);
        assert_eq!(choice.ok(), is_sound.then_some(Some((2, -1.0))));
    }
}

#[test]
fn refilling_replaces_uniform_groups_but_never_waits_for_ever() {
    let mut ledger = ledger(|rules| rules.max_refills = 2);
    ledger.join(hello("a", 64));
    play_out(&mut ledger, |lease, index| varied(if lease.group == "train-1.0.1" { index } else { 0 }));
    let fates: Vec<_> = ledger.take(step(1)).unwrap().unwrap().groups.into_iter().map(|group| group.fate).collect();
    assert_eq!(fates, [Fate::Refilled, Fate::Complete, Fate::Refilled, Fate::Refilled, Fate::Complete]);
}

#[test]
fn an_evaluation_is_greedy_and_leaves_out_a_task_that_fails() {
    let mut ledger = ledger(|_| ());
    let id = ledger.open_evaluation(Baseline::Unspecified, false);
    ledger.join(hello("a", 64));
    play_out(&mut ledger, |lease, index| {
        assert_eq!(
            lease.sampling.unwrap().temperature == 0.0,
            lease.task.as_ref().unwrap().split() == troupe_proto::Split::Eval
        );
        if lease.group == "eval-0.1.0" { Outcome::Failure("down".into()) } else { varied(index) }
    });
    let round = ledger.take(id).unwrap().unwrap();
    assert_eq!((round.episodes().count(), round.failed()), (2, 1));
}
