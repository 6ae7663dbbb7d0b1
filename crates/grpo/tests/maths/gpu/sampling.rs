//! The GPU's sampler under the engine, against the learner in float32.

use serde_json::json;
use tokio::task::JoinSet;
use troupe_engine::{Engine, Policy};
use troupe_grpo::Grpo;

use super::{Rig, gemma, in_nf4, model};
use crate::{
    sampler::{PLAIN, assert_ratios, disagreement, load, play_for},
    support::*,
};

/// Plays them all at once, each under the adapter of its number, and gives how far each is from that adapter's trainer.
async fn gaps(
    engine: &Engine,
    (policies, trainers): (&[Policy], &[Grpo]),
    prompts: Vec<(usize, Vec<u32>)>,
    reply: usize,
) -> Vec<f32> {
    let mut episodes = JoinSet::new();
    for ((adapter, prompt), seed) in prompts.into_iter().zip(0..) {
        let (engine, policy) = (engine.clone(), policies[adapter].clone());
        episodes.spawn(async move { (adapter, play_for(&engine, &policy, prompt, (PLAIN, reply), seed).await) });
    }
    episodes.join_all().await.iter().map(|(adapter, episode)| disagreement(&trainers[*adapter], episode)).collect()
}

async fn versions(engine: &Engine, model: &Model, count: u64) -> (Vec<Policy>, Vec<Grpo>) {
    let mut policies = Vec::new();
    for seed in 0..count {
        policies.push(load(engine, &model.adapter(seed)).await);
    }
    (policies, (0..count).map(|seed| model.trainer(&model.adapter(seed), |_| ())).collect())
}

#[tokio::test]
async fn the_importance_ratio_is_one_under_every_sampling_setting() {
    let model = model(json!({}));
    let start = |rig: Rig| (rig.name(), rig.engine(&model.checkpoint, &model.layout, 30, VOCAB));
    assert_ratios(&model, Rig::all().into_iter().map(start)).await;
}

#[tokio::test]
async fn each_episode_is_scored_under_its_own_adapter_whatever_the_batch_and_the_cache() {
    let model = model(json!({}));
    for (rig, (blocks, evicts)) in Rig::all().iter().flat_map(|rig| [(rig, (200, false)), (rig, (11, true))]) {
        let engine = rig.engine(&model.checkpoint, &model.layout, blocks, VOCAB);
        let (policies, trainers) = versions(&engine, &model, 2).await;
        // The second wave finds the cache warm. Each prompt extends the last within a block, so copies are made of copies.
        for _ in 0..2 {
            let prompts = (0..12).map(|index| (index % 2, tokens(0, 70 + index / 4 * 5))).collect();
            let gaps = gaps(&engine, (&policies, &trainers), prompts, 40).await;
            assert!(gaps.iter().all(|&gap| gap < rig.sampling_bound()), "{}: {gaps:?}", rig.name());
        }
        assert_eq!(engine.counts().await.unwrap().evictions > 0, evicts);
    }
}

#[tokio::test]
async fn more_sequences_than_a_pass_takes_decode_under_many_versions() {
    let (model, rig) = (model(json!({})), Rig::all().pop().unwrap());
    let engine = rig.engine(&model.checkpoint, &model.layout, 1000, VOCAB);
    let (policies, trainers) = versions(&engine, &model, 11).await;
    let prompts = (0..600).map(|index| (index % 11, [tokens(0, 33), tokens(index as u64, 3)].concat())).collect();
    let gaps = gaps(&engine, (&policies, &trainers), prompts, 5).await;
    // Five tokens are too few for a bound on their mean, and another adapter would be off by 0.3.
    assert!(gaps.iter().all(|&gap| gap < 3.0 * rig.sampling_bound()), "{gaps:?}");
}

/// Groups share a system prompt, and episodes a task, so attention has parts at three depths.
#[tokio::test]
async fn heads_of_real_sizes_attend_to_long_shared_prompts() {
    let shapes = [(64, 9, 3), (128, 7, 1), (256, 2, 1)];
    for (rig, (head, heads, shared)) in Rig::all().iter().flat_map(|rig| shapes.map(|shape| (rig, shape))) {
        let settings = json!({"intermediate_size": 104, "head_dim": head, "num_attention_heads": heads, "num_key_value_heads": shared});
        // Outputs as large as those of the usual model, whose heads are 72 wide in all.
        let scale = (72.0 / (head * heads) as f32).sqrt();
        let model = Model::configured(settings, |tensors| {
            let outputs = tensors.iter_mut().filter(|(name, _)| name.contains("o_proj"));
            outputs.flat_map(|(_, (_, values))| values).for_each(|value| *value *= scale);
        });
        let engine = rig.engine(&model.checkpoint, &model.layout, 100, VOCAB);
        let (policies, trainers) = versions(&engine, &model, 1).await;
        let prompts = (0..6).map(|index| (0, [tokens(0, 200), tokens(1 + index / 3, 50)].concat())).collect();
        let gaps = gaps(&engine, (&policies, &trainers), prompts, 12).await;
        assert!(gaps.iter().all(|&gap| gap < rig.sampling_bound()), "{} with heads of {head}: {gaps:?}", rig.name());
    }
}

#[tokio::test]
async fn nf4_is_multiplied_as_it_is_in_batches_of_any_size() {
    let mut model = gemma();
    model.checkpoint = in_nf4(&model);
    for rig in Rig::all() {
        assert!(rig.load(&model.checkpoint).0.is_quantized());
        let engine = rig.engine(&model.checkpoint, &model.layout, 100, VOCAB);
        let (policies, trainers) = versions(&engine, &model, 1).await;
        for count in [1, 9] {
            let prompts = (0..count).map(|index| (0, tokens(index, 40 + index as usize))).collect();
            let gaps = gaps(&engine, (&policies, &trainers), prompts, 30).await;
            assert!(gaps.iter().all(|&gap| gap < rig.sampling_bound()), "{}: {gaps:?}", rig.name());
        }
    }
}
