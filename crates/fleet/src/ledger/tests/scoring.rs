use troupe_episode::Scoring;
use troupe_proto::Score;

use super::*;
use crate::Scored;

fn played(change: impl FnOnce(&mut Rules)) -> Ledger {
    let mut ledger = ledger(|rules| {
        rules.has_scorers = true;
        change(rules);
    });
    // Two actors share each group.
    (0..4).for_each(|_| _ = ledger.join(hello("a", 2)));
    play_out(&mut ledger, |_, _| Outcome::Episode(episode(1.0)));
    ledger
}

fn scores(rewards: [f64; 4]) -> Scored {
    Scored::Scores(rewards.map(|reward| Score { rewards: [("s".into(), reward)].into(), ..Score::default() }).into())
}

#[test]
fn a_group_waits_for_its_scores_and_is_reviewed_with_them() {
    let mut ledger = played(|rules| rules.max_refills = 1);
    let [first, second] = [(); 2].map(|()| ledger.take_unscored().unwrap());
    assert_eq!((first.id.slot, second.id.slot, first.episodes.len(), first.episodes[3].rewards["r"]), (0, 1, 4, 1.0));
    (0..10_000).for_each(|_| ledger.tick());
    assert!(ledger.take_unscored().is_none() && leases(&mut ledger).is_empty());
    assert!(ledger.take(step(1)).unwrap().is_none());
    assert_eq!(ledger.status().ledger.unwrap().scoring, 2);

    ledger.record_scores(first.id, scores([0.0, 1.0, 2.0, 3.0]), Scoring::default());
    ledger.record_scores(first.id, scores([9.0; 4]), Scoring::default());
    ledger.record_scores(second.id, scores([5.0; 4]), Scoring::default());
    play_out(&mut ledger, |_, index| varied(index));
    let refill = ledger.take_unscored().unwrap();
    ledger.record_scores(refill.id, scores([0.0; 4]), Scoring::default());

    let round = ledger.take(step(1)).unwrap().unwrap();
    let fates: Vec<_> = round.groups.iter().map(|group| group.fate.clone()).collect();
    assert_eq!(fates, [Fate::Complete, Fate::Refilled, Fate::Complete]);
    let totals: Vec<_> = round.groups[0].episodes.iter().filter_map(|it| reward::total(it, &[].into())).collect();
    assert_eq!(totals, [1.0, 2.0, 3.0, 4.0]);
}

#[test]
fn a_group_that_cannot_be_scored_keeps_no_episode_and_ten_in_a_row_stop_the_run() {
    let mut ledger = played(|rules| rules.tasks.groups_per_step = 1);
    let fail = |ledger: &mut Ledger| {
        let id = ledger.take_unscored().unwrap().id;
        ledger.record_scores(id, Scored::Failed("it raised".into()), Scoring::default());
        play_out(ledger, |_, index| varied(index));
    };
    fail(&mut ledger);
    let id = ledger.take_unscored().unwrap().id;
    ledger.record_scores(id, scores([0.0; 4]), Scoring::default());
    let round = ledger.take(step(1)).unwrap().unwrap();
    assert_eq!((round.failures().collect::<Vec<_>>(), round.episodes().count()), (vec!["it raised"], 4));

    publish(&mut ledger, 1);
    play_out(&mut ledger, |_, index| varied(index));
    (0..10).for_each(|_| fail(&mut ledger));
    assert!(matches!(ledger.take(step(2)), Err(Fatal::Broken(reason)) if reason.contains("it raised")));
}
