//! Times the CPU engine through its scheduler, with sampling and log-probabilities, and prints a line of JSON for each
//! rank and number of sequences. `benches/speed.py` sets it against llama.cpp.

use std::{path::PathBuf, time::Instant};

use anyhow::{Context, ensure};
use clap::Parser;
use half::bf16;
use serde_json::json;
use tokio::task::JoinSet;
use troupe_engine::{CpuBackend, CpuOptions, Engine, Isa, Policy, Request, Sampling, Vocabulary};
use troupe_model::{Checkpoint, LoraLayout, Store, int8};

#[derive(Parser)]
struct Args {
    /// A checkpoint's folder. Its int8 form is kept inside it.
    model: PathBuf,
    /// Tokens of the prompt that the sequences share.
    #[arg(long, default_value_t = 128)]
    prompt: usize,
    #[arg(long, value_delimiter = ',', default_value = "8,32")]
    sequences: Vec<usize>,
    /// Tokens that each sequence writes.
    #[arg(long, default_value_t = 64)]
    tokens: usize,
    /// 0 is no adapter.
    #[arg(long, value_delimiter = ',', default_value = "0")]
    rank: Vec<usize>,
    #[arg(long)]
    threads: Option<usize>,
    #[arg(long)]
    kernels: Option<String>,
    #[arg(long, default_value_t = 2048)]
    kv_cache_mib: usize,
    /// `cargo bench` passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let checkpoint = Checkpoint::open(&args.model)?;
    let (architecture, file) =
        (checkpoint.architecture(), Store::open(args.model.join("int8"))?.quantized(&checkpoint)?);
    let isa = args
        .kernels
        .as_deref()
        .map_or(Some(Isa::best()), Isa::named)
        .context("this CPU does not have those kernels")?;
    let threads = args.threads.map_or_else(|| std::thread::available_parallelism().map(usize::from), Ok)?;
    let text = |first: usize, count: usize| (first..first + count).map(|i| (i * 7919 % architecture.vocab) as u32);

    for &rank in &args.rank {
        // The engine skips a pair whose B is zero, as it is before the first step.
        let layout = LoraLayout::new(architecture, rank.max(1), 32.0);
        let adapter = (0..layout.parameters).map(|i| if rank == 0 { 0.0 } else { 0.01 * (i as f32).sin() });
        let adapter: Vec<_> = adapter.map(bf16::from_f32).collect();
        let options = CpuOptions { threads, kv_cache_bytes: args.kv_cache_mib << 20, isa };
        let backend = CpuBackend::new(int8::Model::open(&file.path)?, layout, options)?;
        let engine = Engine::start(backend, Vocabulary { size: architecture.vocab, stop_ids: Vec::new() })?;
        let policy = engine.load(adapter).await?;

        // Like llama.cpp's warm-up, this brings the weights into memory.
        generate(&engine, &policy, [text(1 << 20, 16).collect()], 1).await?;
        let prompt: Vec<_> = text(0, args.prompt).collect();
        let prefill = generate(&engine, &policy, [prompt.clone()], 1).await?;

        let mut unused = args.prompt;
        for &sequences in &args.sequences {
            // Each starts with a token of its own, so that nothing but the prompt is shared or found in the cache.
            let prompts = text(unused, sequences).map(|own| [&prompt[..], &[own]].concat());
            let before = engine.counts().await?;
            let decode = generate(&engine, &policy, prompts, args.tokens).await?;
            let after = engine.counts().await?;
            let computed = after.computed_tokens - before.computed_tokens;
            ensure!(computed as usize >= sequences * args.tokens, "some tokens were not run");
            unused += sequences;
            let line = json!({
                "prompt": args.prompt, "sequences": sequences, "rank": rank, "kernels": isa.name(),
                "prefill_tokens_per_second": args.prompt as f64 / prefill,
                "decode_tokens_per_second": (sequences * args.tokens) as f64 / decode,
                "computed_tokens": computed, "evictions": after.evictions - before.evictions,
            });
            println!("{line}");
        }
    }
    Ok(())
}

/// The seconds until every prompt has its reply.
async fn generate(
    engine: &Engine,
    policy: &Policy,
    prompts: impl IntoIterator<Item = Vec<u32>>,
    max_new_tokens: usize,
) -> anyhow::Result<f64> {
    let (began, mut replies) = (Instant::now(), JoinSet::new());
    for (prompt, seed) in prompts.into_iter().zip(0..) {
        let sampling = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0 };
        let (engine, request) =
            (engine.clone(), Request { policy: policy.clone(), prompt, sampling, max_new_tokens, seed });
        replies.spawn(async move { engine.generate(request).await });
    }
    while let Some(reply) = replies.join_next().await {
        reply??;
    }
    Ok(began.elapsed().as_secs_f64())
}
