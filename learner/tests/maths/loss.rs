//! What must not change the gradient, and what must not break it.

use std::collections::HashSet;

use tch::Device;
use troupe_learner::grpo::Trainer;
use troupe_model::EMBEDDING;
use troupe_proto::{Episode, Kept, Mask, StopReason};
use troupe_settings::{Loss, UniformGroups};
use troupe_torch::{PrefixTree, Transformer, to_vec};

use crate::support::*;

/// Two groups of four, long enough to span several segments, in which prompts and some replies share a start.
fn groups(trainer: &Trainer) -> Vec<Vec<Episode>> {
    let group = |group: u64| {
        let prompt = [tokens(0, 70), tokens(1 + group, 9)].concat();
        let reply = |index: u64| {
            [tokens(10 + index / 2, 5), tokens(20 + 4 * group + index, [1, 40, 90, 300][index as usize])].concat()
        };
        (0..4).map(|index| on_policy(trainer, episode(&prompt, &reply(index), ((index + group) % 3) as f64))).collect()
    };
    vec![group(0), group(1)]
}

#[test]
fn the_packed_tree_gives_the_gradient_of_the_unpacked_episodes_however_it_is_split() {
    let model = Model::new();
    for loss in [Loss::Dapo, Loss::Grpo] {
        let trainer = |budget| {
            model.trainer(&model.adapter(1), |s| (s.train.micro_batch_tokens, s.objective.loss) = (Some(budget), loss))
        };
        let groups = groups(&trainer(1));
        let unpacked = gradient(&trainer(1), &groups);
        for (budget, micro_batches) in [(1, 8), (700, 2), (5000, 1)] {
            assert_eq!(trainer(budget).prepare(&slices(&groups)).packed_tokens().len(), micro_batches);
            assert_close("gradient", &gradient(&trainer(budget), &groups), &unpacked, 2e-5);
        }
        let ids = || groups.iter().flatten().map(|episode| &episode.sequences[0].ids);
        let prefixes: HashSet<_> = ids().flat_map(|ids| (1..ids.len()).map(|end| &ids[..end])).collect();
        assert_eq!(trainer(5000).prepare(&slices(&groups)).packed_tokens(), [prefixes.len()]);
    }
}

#[test]
fn a_prompt_longer_than_the_budget_runs_once_if_the_context_has_room_for_its_replies() {
    let model = Model::new();
    let trainer = |budget, context| {
        model.trainer(&model.adapter(1), |s| {
            (s.train.micro_batch_tokens, s.sampling.max_context) = (Some(budget), context)
        })
    };
    // The last token of a reply is never read, so each adds ten.
    let reply = |index: u32| [vec![index + 1], tokens(2, 10)].concat();
    let sample = |index| on_policy(&trainer(1, None), episode(&tokens(1, 100), &reply(index), f64::from(index % 3)));
    let groups = [(0..8).map(sample).collect::<Vec<_>>()];
    let packed = |budget, context| trainer(budget, context).prepare(&slices(&groups)).packed_tokens();
    assert_eq!(packed(1, None), [110; 8]);
    let with_dropout =
        model.trainer(&model.adapter(1), |s| (s.train.micro_batch_tokens, s.lora.dropout) = (Some(80), 0.1));
    assert_eq!(with_dropout.prepare(&slices(&groups)).packed_tokens(), [110; 8], "autograd is never stretched");
    if device().is_cuda() || !troupe_engine::Isa::best().is_avx() {
        return;
    }
    assert_eq!(packed(40, None), [140; 2]);
    assert_eq!(packed(80, None), [180]);
    assert_eq!(packed(80, Some(125)), [120; 4]);
    assert_close("gradient", &gradient(&trainer(40, None), &groups), &gradient(&trainer(1, None), &groups), 2e-5);
}

#[test]
fn an_episode_of_two_sequences_scores_each_in_its_own_context() {
    let model = Model::new();
    let trainer = model.trainer(&model.adapter(1), |_| ());
    let [mut first, mut second] =
        [1, 2].map(|seed| on_policy(&trainer, episode(&tokens(seed, 9), &tokens(seed + 5, 4), 0.0)));
    second.turns[0].sequence = 1;
    first.sequences.extend(second.sequences);
    first.turns.extend(second.turns);
    let apart: Vec<_> = first.turns.iter().flat_map(|turn| turn.log_probs.clone()).collect();
    assert_close("log-probabilities", &to_vec(&trainer.score(&first).log_probs), &apart, 1e-5);

    let groups = [vec![first, on_policy(&trainer, episode(&[1], &[2], 1.0))]];
    let parted = model.trainer(&model.adapter(1), |s| s.train.micro_batch_tokens = Some(1));
    assert_eq!(parted.prepare(&slices(&groups)).packed_tokens().len(), 3);
    assert_close("gradient", &gradient(&parted, &groups), &gradient(&trainer, &groups), 2e-5);
}

#[test]
fn skipping_uniform_groups_changes_nothing_but_the_work() {
    let model = Model::new();
    let [mut skipping, mut training] = [UniformGroups::Skip, UniformGroups::Train].map(|choice| {
        model.trainer(&model.adapter(1), |s| {
            (s.train.uniform_groups, s.train.adam_epsilon, s.train.learning_rate) = (choice, 1e-4, 1e-2)
        })
    });
    let mut groups = groups(&training);
    for (step, group) in [(1, 0), (2, 1)] {
        groups[group].iter_mut().for_each(|episode| _ = episode.turns[0].rewards.insert("r".into(), 0.35));
        let (skipped, trained) = (skipping.step(step, &slices(&groups)), training.step(step, &slices(&groups)));
        assert!(skipped.packed_tokens < trained.packed_tokens && skipped.sampler_kl.is_finite());
        assert_eq!(skipped.packed_tokens == 0, step == 2);
    }
    assert_close("weights", &to_vec(skipping.adapter().flat()), &to_vec(training.adapter().flat()), 1e-4);
}

#[test]
fn masked_episodes_leave_the_token_count_and_never_divide_by_zero() {
    let model = Model::new();
    let mut trainer = model.trainer(&model.adapter(1), |s| s.objective.mask_cut_off = true);
    let group: Vec<_> =
        (0..4).map(|i| on_policy(&trainer, episode(&tokens(0, 9), &tokens(i + 1, 6), i as f64))).collect();
    let masking = |indices: &[usize]| {
        let mut group = group.clone();
        for &index in indices {
            group[index].set_stop_reason(StopReason::TokenLimit);
            // A log-ratio of 200, where it must not matter.
            group[index].turns[0].log_probs[2] = -200.0;
        }
        [group]
    };
    let (first, second) = (gradient(&trainer, &masking(&[0, 1])), gradient(&trainer, &masking(&[2, 3])));
    let mean: Vec<_> = first.iter().zip(second).map(|(a, b)| (a + b) / 2.0).collect();
    assert_close("gradient", &mean, &gradient(&trainer, &masking(&[])), 2e-5);

    let report = trainer.step(1, &slices(&masking(&[0, 1, 2, 3])));
    assert_eq!((report.loss, report.grad_norm), (0.0, 0.0));
    assert_eq!(to_vec(trainer.adapter().flat()), model.adapter(1));
}

#[test]
fn a_huge_log_ratio_on_a_trained_token_is_capped() {
    let model = Model::new();
    let trainer = model.trainer(&model.adapter(1), |_| ());
    let shifted = |shift: f32| {
        let mut groups = groups(&trainer);
        groups[0][0].turns[0].log_probs[3] -= shift;
        gradient(&trainer, &groups)
    };
    assert_close("gradient", &shifted(200.0), &shifted(2f32.ln()), 1e-5);
}

#[test]
fn sampler_noise_does_not_shrink_a_long_episode() {
    let model = Model::new();
    let trainer = model.trainer(&model.adapter(1), |_| ());
    for length in [10, 2000] {
        let clean = [vec![
            on_policy(&trainer, episode(&[1], &tokens(1, length), 1.0)),
            on_policy(&trainer, episode(&[1], &[2], 0.0)),
        ]];
        let mut noisy = clean.clone();
        // A mean of 0.01 a token, which as one weight for 2,000 tokens would be e⁻²⁰.
        noisy[0][0].turns[0].log_probs.iter_mut().zip(noise(3, length, 0.1)).for_each(|(p, noise)| *p += 0.01 + noise);
        let (noisy, clean) = (gradient(&trainer, &noisy), gradient(&trainer, &clean));
        assert!((1e-3..0.15).contains(&relative_error(&noisy, &clean)), "{length}: {}", relative_error(&noisy, &clean));
    }
}

#[test]
fn the_final_end_token_is_trained_even_if_it_is_the_pad_token() {
    let model = Model::new();
    let mut trainer = model.trainer(&model.adapter(1), |s| s.train.learning_rate = 1e-3);
    // Id 0 would be the padding of any batch that had some. The replies differ only in their last token.
    let group = [(0, 1.0), (5, 0.0)].map(|(end, reward)| on_policy(&trainer, episode(&[3, 4], &[7, end], reward)));
    trainer.step(1, &[&group]);
    assert!(to_vec(&trainer.score(&group[0]).log_probs)[1] > group[0].turns[0].log_probs[1] + 0.01);
}

#[test]
fn a_gradient_that_is_not_finite_changes_nothing() {
    let model = Model::new();
    let mut trainer =
        model.trainer(&model.adapter(1), |s| s.objective.scale_rewards = troupe_settings::ScaleRewards::None);
    let before = trainer.state();
    let report = trainer.step(1, &[&[episode(&[1], &[2], 1e300), episode(&[1], &[3], 0.0)]]);
    assert!(!report.grad_norm.is_finite() && trainer.state() == before);
}

#[test]
fn a_tied_checkpoint_gives_the_same_logits_with_or_without_its_head() {
    let with_head = Model::saved(|tensors| _ = tensors.insert("lm_head.weight".into(), tensors[EMBEDDING].clone()));
    let [with, without] = [with_head, Model::new()].map(|model| {
        to_vec(
            &Transformer::load(&model.checkpoint, Device::Cpu).unwrap().logits(&PrefixTree::new(&[&[1, 2, 3]]), None),
        )
    });
    assert_eq!(with, without);
}

#[test]
fn forced_tokens_are_context_and_never_trained() {
    let model = Model::new();
    let trainer = model.trainer(&model.adapter(1), |_| ());
    // The same two sampled tokens, once amid forced ones and once after a longer prompt.
    let (mut forced, mut plain) = (Vec::new(), Vec::new());
    for (id, reward) in [(5, 1.0), (6, 0.0)] {
        plain.push(on_policy(&trainer, episode(&[1, 2, 3], &[id, 7], reward)));
        let mut episode = episode(&[1], &[2, 3, id, 7, 8, 9], reward);
        let all = Kept { mask: Some(0), ..Default::default() };
        episode.masks = vec![Mask { words: vec![u32::MAX; 3] }];
        episode.turns[0].kept = (0..6)
            .map(|at| if (2..4).contains(&at) { all.clone() } else { Kept { forced: true, ..Default::default() } })
            .collect();
        episode.turns[0].log_probs[2..4].copy_from_slice(&plain[plain.len() - 1].turns[0].log_probs);
        forced.push(episode);
    }
    assert_eq!(trainer.prepare(&[&forced]).packed_tokens(), [5]);
    assert_close("gradient", &gradient(&trainer, &[forced]), &gradient(&trainer, &[plain]), 1e-5);
}
