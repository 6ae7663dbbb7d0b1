//! The term that teaches a reply form. `tests/stages` holds its gradient to plain PyTorch.

use troupe_episode::{Episode, Support};
use troupe_grpo::Grpo;

use crate::support::*;

const CHOICE: [u32; 3] = [5, 6, 7];

/// Its reply is a forced token, one of [`CHOICE`] unless that is `None`, and two more that are forced.
fn formed(prompt: u64, choice: Option<u32>, reward: f64) -> Episode {
    let mut episode = episode(&tokens(prompt, 20), &[9, choice.unwrap_or(8), 10, 11], reward);
    let sequence = &mut episode.sequences[0];
    sequence.draws.retain(|draw| choice.is_some() && draw.position == 21);
    sequence.draws.iter_mut().for_each(|draw| draw.support = Support::Ids(CHOICE.into()));
    let allowed =
        |at: u32| if at == 21 && choice.is_some() { CHOICE.into() } else { [sequence.ids[at as usize]].into() };
    sequence.formed = (20..24).map(|at| (at, Support::Ids(allowed(at)))).collect();
    episode
}

fn trainer(model: &Model, weight: f64, budget: usize) -> Grpo {
    model.trainer(&model.adapter(1), |s| {
        (s.objective.form_weight, s.train.micro_batch_tokens) = (Some(weight), Some(budget))
    })
}

/// `−log` of the probability of each allowed set, by adding up its ids one by one.
fn by_hand(trainer: &Grpo, formed: &Episode) -> Vec<f64> {
    let sequence = &formed.sequences[0];
    let loss = |(at, allowed): &(u32, Support)| {
        let Support::Ids(ids) = allowed else { unreachable!() };
        let chance =
            |&id: &u32| f64::from(score(trainer, &episode(&sequence.ids[..*at as usize], &[id], 0.0))[0]).exp();
        -ids.iter().map(chance).sum::<f64>().ln()
    };
    sequence.formed.iter().map(loss).collect()
}

#[test]
fn it_is_the_mean_over_formed_tokens_and_one_episode_stands_for_a_uniform_group() {
    let model = Model::new();
    let groups =
        [vec![formed(1, Some(5), 0.0), formed(1, Some(6), 1.0)], [7, 5, 6].map(|id| formed(2, Some(id), 1.0)).into()];
    let mut whole = trainer(&model, 0.25, 1000);
    let counted = [&groups[0][0], &groups[0][1], &groups[1][0], &groups[1][0], &groups[1][0]];
    let expected = counted.iter().flat_map(|episode| by_hand(&whole, episode)).sum::<f64>() / 20.0;
    assert_close("gradient", &gradient(&trainer(&model, 0.25, 1), &groups), &gradient(&whole, &groups), 2e-5);

    let [with, without] =
        [&mut whole, &mut trainer(&model, 0.0, 1000)].map(|trainer| trainer.step(1, &slices(&groups)).unwrap());
    assert!((with.form_loss.unwrap() / expected - 1.0).abs() < 1e-5, "{with:?} for {expected}");
    assert!((with.loss - without.loss - 0.25 * expected).abs() < 1e-5);
    assert_eq!((with.trained_tokens, without.trained_tokens, without.form_loss), (3, 2, None));
}

#[test]
fn a_weight_of_zero_is_the_objective_without_it() {
    let model = Model::new();
    let trainer = trainer(&model, 0.0, 1000);
    let groups = [vec![formed(1, Some(5), 0.0), formed(1, Some(6), 1.0)]];
    let mut plain = groups.clone();
    plain[0].iter_mut().for_each(|episode| episode.sequences[0].formed.clear());
    assert_eq!(trainer.prepare(&slices(&groups)).packed.sizes(), [21], "what follows the last draw is not run");
    assert_close("gradient", &gradient(&trainer, &groups), &gradient(&trainer, &plain), 1e-6);
}

#[test]
fn a_reply_that_is_forced_whole_is_learned_even_beside_a_kl_term() {
    let model = Model::new();
    let mut trainer = model.trainer(&model.adapter(1), |s| {
        (s.objective.beta, s.objective.passes, s.train.learning_rate) = (0.1, 2, 1e-3);
    });
    let groups = [vec![formed(1, None, 0.0); 2]];
    let losses = Vec::from_iter((1..=3).map(|step| trainer.step(step, &slices(&groups)).unwrap().form_loss.unwrap()));
    assert!(losses.is_sorted_by(|earlier, later| earlier > later), "{losses:?}");
}
