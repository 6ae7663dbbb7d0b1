//! What is chosen for real models on real GPUs, when nothing is set.

use serde_json::json;

use super::*;

const T4: Capacity = Capacity { memory: 14_912 << 20, capability: 75 };
const A100: Capacity = Capacity { memory: 40_330 << 20, capability: 80 };
const H100: Capacity = Capacity { memory: 81_000 << 20, capability: 90 };
/// Qwen2.5's width, feed-forward, heads and key-value heads.
const SMALL: [usize; 4] = [1536, 8960, 12, 2];
const LARGE: [usize; 4] = [3584, 18_944, 28, 4];

fn with_plan<T>(
    shape: [usize; 4],
    gpu: Capacity,
    change: impl FnOnce(&mut Settings),
    look: impl FnOnce(Plan) -> T,
) -> T {
    let [hidden, intermediate, heads, kv_heads] = shape;
    let config = json!({
        "model_type": "qwen2", "vocab_size": 152_064, "hidden_size": hidden, "intermediate_size": intermediate,
        "num_hidden_layers": 28, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "tie_word_embeddings": shape == SMALL, "max_position_embeddings": 32_768,
    });
    let (config, mut settings) = (Config::parse(&config.to_string()).unwrap(), Settings::default());
    change(&mut settings);
    let layout = LoraLayout::new(&config.architecture, settings.lora.rank as usize, 32.0);
    look(Plan::new(
        &settings,
        (&config, &layout),
        (None, 0),
        Some(gpu),
        Role { trains: true, guest: Guest::of(&settings, true, 1) },
    ))
}

fn nf4(settings: &mut Settings) {
    settings.model.quantization = Quantization::Nf4;
}

#[test]
fn the_cache_the_episodes_and_the_micro_batch_grow_with_the_gpu_and_fit_it() {
    let sizes = |plan: Plan| {
        let Limits { tokens, most, room } = plan.limits();
        let checkpointed = plan.checkpointing().applies(&plan.footprint, tokens);
        assert!(
            plan.footprint.activations(most, true).max(plan.footprint.activations(tokens, checkpointed))
                <= room.unwrap()
        );
        (usual_episodes(plan.kv_tokens()), tokens, checkpointed, plan.footprint.quantized)
    };
    let [t4, a100, h100] = [T4, A100, H100].map(|gpu| with_plan(SMALL, gpu, |_| (), sizes));
    assert!(t4.0 > 128 && a100.0 == MAX_SEQUENCES, "{t4:?}, {a100:?}");
    assert!(
        BUSY_TOKENS <= t4.1 && 3 * t4.1 < a100.1 && a100.1 < h100.1 && !(t4.2 || a100.2 || h100.2),
        "{t4:?}, {a100:?}, {h100:?}"
    );

    // A 7B model stays in NF4 and is checkpointed on a T4, and is neither on an H100.
    let [t4, h100] = [T4, H100].map(|gpu| with_plan(LARGE, gpu, nf4, sizes));
    assert!(t4.0 >= 48 && t4.1 >= BUSY_TOKENS && t4.2 && t4.3, "{t4:?}");
    assert!(h100.0 == MAX_SEQUENCES && h100.1 > 4096 && !h100.2 && !h100.3, "{h100:?}");
}

#[test]
fn the_cache_gives_way_only_to_a_context_that_is_set_and_then_fits() {
    let cache = |max_context| {
        let change = |settings: &mut Settings| {
            nf4(settings);
            (settings.lora.rank, settings.sampling.max_context) = (32, max_context);
        };
        with_plan(LARGE, T4, change, |plan| (plan.kv_tokens(), plan.fits(plan.tokens()).unwrap()))
    };
    let [(usual, _), (yielded, fits), (unhelped, _)] = [None, Some(2560), Some(16_000)].map(cache);
    assert!(usual > 16_000 && yielded < usual && fits && unhelped == usual, "{usual}, {yielded}, {fits}, {unhelped}");
    let long_replies = |settings: &mut Settings| {
        nf4(settings);
        settings.sampling.max_new_tokens = 30_000;
    };
    assert!(with_plan(LARGE, T4, long_replies, |plan| plan.kv_tokens()) > 30_000);
}

#[test]
fn what_is_set_is_kept_and_only_an_automatic_micro_batch_stretches_for_a_long_prompt() {
    let usual = with_plan(LARGE, A100, |_| (), |plan| plan.limits());
    assert!(usual.most > 3 * usual.tokens, "{usual:?}");
    let change = |settings: &mut Settings| {
        (settings.train.micro_batch_tokens, settings.actor.kv_cache_mib) = (Some(700), Some(300))
    };
    let (set, cache) = with_plan(LARGE, A100, change, |plan| (plan.limits(), plan.kv_cache()));
    assert_eq!((set.tokens, set.most, cache), (700, 700, 300 << 20));
}

#[test]
fn several_gpus_are_told_to_part_only_where_one_is_short_of_memory_for_both() {
    let reason = |shape, gpu, change: fn(&mut Settings)| with_plan(shape, gpu, change, |plan| plan.reason_to_part());
    assert_eq!([reason(SMALL, T4, |_| ()), reason(LARGE, H100, |_| ())], [None; 2]);
    assert_eq!(reason(LARGE, T4, |_| ()), None, "it does not fit either way");
    let l4 = Capacity { memory: 22_560 << 20, capability: 89 };
    assert!(reason(LARGE, l4, |_| ()).unwrap().contains("do not both fit"));
    with_plan(
        LARGE,
        l4,
        |_| (),
        |shared| {
            let sampler = Plan { trains: false, ..shared };
            assert!(sampler.kv_tokens() > 2 * shared.kv_tokens() && sampler.fits(0) == Some(true));
        },
    );
}
