//! The engine against the learner: both score one distribution, and an episode does not depend on who ran it.

use half::bf16;
use tokio::task::JoinSet;
use troupe_engine::{CpuBackend, CpuOptions, Engine, Generation, Isa, Kept, Policy, Request, Sampling, Vocabulary};
use troupe_episode::Episode;
use troupe_model::{Store, int8};
use troupe_torch::{TorchBackend, Transformer, to_vec};

use crate::support::*;

pub const PLAIN: Sampling = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0 };

fn engine(model: &Model, isa: Isa, threads: usize, kv_cache_bytes: usize) -> Engine {
    let file = Store::open(model.folder.path().join("store")).unwrap().quantized(&model.checkpoint).unwrap();
    let options = CpuOptions { threads, kv_cache_bytes, isa };
    let backend = CpuBackend::new(int8::Model::open(&file.path).unwrap(), model.layout.clone(), options).unwrap();
    Engine::start(backend, Vocabulary { size: VOCAB, stop_ids: Vec::new() }).unwrap()
}

fn torch_engine(model: &Model, kv_cache_bytes: usize) -> Engine {
    let backend = TorchBackend::new(
        Transformer::load(&model.checkpoint, device()).unwrap(),
        model.layout.clone(),
        kv_cache_bytes,
    );
    Engine::start(backend.unwrap(), Vocabulary { size: VOCAB, stop_ids: Vec::new() }).unwrap()
}

pub async fn load(engine: &Engine, adapter: &[f32]) -> Policy {
    engine.load(adapter.iter().copied().map(bf16::from_f32).collect::<Vec<_>>()).await.unwrap()
}

async fn play(engine: &Engine, policy: &Policy, prompt: Vec<u32>, sampling: Sampling, seed: u64) -> Episode {
    play_for(engine, policy, prompt, (sampling, 80), seed).await
}

pub async fn play_for(
    engine: &Engine,
    policy: &Policy,
    prompt: Vec<u32>,
    (sampling, max_new_tokens): (Sampling, usize),
    seed: u64,
) -> Episode {
    let request = Request { policy: policy.clone(), prompt: prompt.clone(), sampling, max_new_tokens, seed };
    let Generation { ids, log_probs, kept, .. } = engine.generate(request).await.unwrap();
    let mut episode = episode(&prompt, &ids, seed as f64);
    episode.sequences[0].draws = draws(prompt.len() as u32, &log_probs).collect();
    for (draw, kept) in episode.sequences[0].draws.iter_mut().zip(kept) {
        let Kept::Ids(ids) = kept else { panic!("{kept:?}") };
        draw.support = troupe_episode::Support::Ids(ids.into());
    }
    episode
}

/// The root mean square of the log-ratio between the learner and the sampler.
pub fn disagreement(trainer: &troupe_grpo::Grpo, episode: &Episode) -> f32 {
    let scored = score(trainer, episode);
    (scored.iter().zip(drawn(episode)).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / scored.len() as f32).sqrt()
}

#[tokio::test]
async fn the_importance_ratio_is_one_under_every_sampling_setting() {
    let model = Model::new();
    let on_cpu = Isa::available().into_iter().map(|isa| (isa.name().into(), engine(&model, isa, 2, 1 << 20)));
    assert_ratios(&model, on_cpu.chain([("libtorch".into(), torch_engine(&model, 1 << 20))])).await;
}

pub async fn assert_ratios(model: &Model, engines: impl Iterator<Item = (String, Engine)>) {
    for (name, engine) in engines {
        let policy = load(&engine, &model.adapter(1)).await;
        for (temperature, top_k, top_p) in [(1.0, 0, 1.0), (0.6, 0, 1.0), (1.0, 2, 1.0), (1.3, 0, 0.7), (0.7, 20, 0.8)]
        {
            let episode = play(&engine, &policy, tokens(1, 300), Sampling { temperature, top_k, top_p }, 3).await;
            assert!(episode.sequences[0].ids.iter().all(|&id| (id as usize) < VOCAB));
            let trainer =
                |adapter| model.trainer(&model.adapter(adapter), |s| s.sampling.temperature = temperature.into());
            // A KL divergence is half this squared: 0.07 is a quarter of the 0.01 that a real run may show.
            let (same, other) = (disagreement(&trainer(1), &episode), disagreement(&trainer(2), &episode));
            assert!(same < 0.07 && other > 0.3, "{name} at {temperature}, {top_k}, {top_p}: {same}, {other}");
        }
    }
}

#[tokio::test]
async fn an_episode_is_the_same_bits_whatever_the_batch_the_threads_and_the_cache() {
    let model = Model::new();
    // Two adapters, two prompts with a common start, and four episodes of each.
    let prompt = |index: u64| [tokens(0, 75), tokens(1 + index / 2 % 2, 13)].concat();
    for isa in Isa::available() {
        let mut alone = Vec::new();
        for index in 0..16 {
            let cold = engine(&model, isa, 1, 1 << 20);
            alone.push(play(&cold, &load(&cold, &model.adapter(index % 2)).await, prompt(index), PLAIN, index).await);
        }
        assert_ne!(alone[0].sequences, alone[4].sequences, "episodes of one group differ");

        for (threads, kv_cache_bytes, evicts) in [(3, 1 << 22, false), (2, 70_000, true)] {
            let engine = engine(&model, isa, threads, kv_cache_bytes);
            let policies = [load(&engine, &model.adapter(0)).await, load(&engine, &model.adapter(1)).await];
            // The second wave finds the cache warm, under both adapters.
            for _ in 0..2 {
                let mut episodes = JoinSet::new();
                for index in 0..16 {
                    let (engine, policy, prompt) =
                        (engine.clone(), policies[index as usize % 2].clone(), prompt(index));
                    episodes.spawn(async move { (index, play(&engine, &policy, prompt, PLAIN, index).await) });
                }
                for (index, episode) in episodes.join_all().await {
                    assert_eq!(episode, alone[index as usize], "{} on {threads} threads", isa.name());
                }
            }
            assert_eq!(engine.counts().await.unwrap().evictions > 0, evicts);
        }
    }
}

#[tokio::test]
async fn libtorch_scores_each_episode_under_its_own_adapter_whatever_the_batch_and_the_cache() {
    let model = Model::new();
    let trainers = [0, 1].map(|adapter| model.trainer(&model.adapter(adapter), |_| ()));
    for (kv_cache_bytes, evicts) in [(1 << 22, false), (140_000, true)] {
        let engine = torch_engine(&model, kv_cache_bytes);
        let policies = [load(&engine, &model.adapter(0)).await, load(&engine, &model.adapter(1)).await];
        for _ in 0..2 {
            let mut episodes = JoinSet::new();
            for index in 0..12 {
                let (engine, policy) = (engine.clone(), policies[index % 2].clone());
                // Each prompt extends the last within a block, so copies are made of copies.
                let prompt = tokens(0, 70 + index / 4 * 5);
                episodes.spawn(async move { (index, play(&engine, &policy, prompt, PLAIN, index as u64).await) });
            }
            for (index, episode) in episodes.join_all().await {
                assert!(disagreement(&trainers[index % 2], &episode) < 1e-4);
            }
        }
        assert_eq!(engine.counts().await.unwrap().evictions > 0, evicts);
    }
}

#[tokio::test]
async fn after_a_thousand_syncs_a_tiny_step_moves_both_sides_alike() {
    let model = Model::new();
    let engine = engine(&model, Isa::best(), 1, 1 << 20);
    let mut untrained = model.adapter(1);
    model.layout.pairs.iter().for_each(|pair| untrained[pair.b.clone()].fill(0.0));
    let group = async |adapter: &[f32]| {
        let (policy, mut group) = (load(&engine, adapter).await, Vec::new());
        for seed in 0..200 {
            let request =
                Request { policy: policy.clone(), prompt: tokens(seed, 6), sampling: PLAIN, max_new_tokens: 1, seed };
            let reply = engine.generate(request).await.unwrap();
            group.push(episode(&tokens(seed, 6), &reply.ids, (seed % 2) as f64));
            group[seed as usize].sequences[0].draws[0].log_prob = reply.log_probs[0];
        }
        group
    };
    let before = group(&untrained).await;
    for sync in 0..1000 {
        load(&engine, &model.adapter(sync % 3)).await;
    }
    assert_eq!(group(&untrained).await, before);

    // No weight of the merged model would move by a tenth of its int8 step, which is 0.2 / 127.
    let mut trainer = model.trainer(&untrained, |s| s.train.learning_rate = 1.5e-4);
    let scores = |trainer: &troupe_grpo::Grpo| before.iter().map(|e| score(trainer, e)[0]).collect::<Vec<_>>();
    let learner_before = scores(&trainer);
    trainer.step(1, &[&before]).unwrap();
    let (learner_after, after) = (scores(&trainer), group(&to_vec(trainer.trainer.adapter().flat())).await);
    let (mut along, mut length) = (0.0, 0.0);
    for index in (0..200).filter(|&index| before[index].sequences[0].ids == after[index].sequences[0].ids) {
        let learner = learner_after[index] - learner_before[index];
        along += learner * (after[index].sequences[0].draws[0].log_prob - before[index].sequences[0].draws[0].log_prob);
        length += learner * learner;
    }
    assert!((0.5..1.5).contains(&(along / length)), "the sampler moved {} times as far as the learner", along / length);
}
