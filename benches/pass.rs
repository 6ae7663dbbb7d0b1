//! Times the learner's forward and backward pass in turn with libtorch's matrix multiply, and prints a line of JSON for
//! each shape of tree. Only the arithmetic that the gradient needs is counted: no padding, masked score or recomputation.

use std::{collections::HashSet, path::PathBuf, time::Instant};

use anyhow::Context;
use clap::Parser;
use serde_json::json;
use tch::{Device, Kind, Tensor};
use troupe_engine::Isa;
use troupe_model::{Checkpoint, LoraLayout, Stack};
use troupe_torch::{Adapter, Backward, Distribution, PrefixTree, Support, Target, Transformer};

#[derive(Parser)]
struct Args {
    /// A checkpoint's folder.
    model: PathBuf,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Other kernels than this CPU's best, or `autograd` for none.
    #[arg(long)]
    kernels: Option<String>,
    /// One of the trees.
    #[arg(long)]
    only: Option<String>,
    /// `cargo bench` passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

const RANK: usize = 16;
/// A micro-batch of groups of eight: its name, its groups, and the tokens of a system prompt, a task and a reply.
const TREES: [(&str, usize, [usize; 3]); 2] = [("routing", 2, [105, 25, 11]), ("gsm8k", 1, [25, 75, 116])];

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let mut model = Transformer::load(&Checkpoint::open(&args.model)?, Device::Cpu)?;
    if let Some(name) = &args.kernels {
        let found = || Isa::named(name).context("no such kernels here");
        model = model.with_kernels((name != "autograd").then(found).transpose()?);
    }
    // As in the learner.
    troupe_torch::memory::retain_freed();
    let architecture = model.architecture();
    let layout = LoraLayout::new(architecture, RANK, 32.0);
    let values: Vec<_> = (0..layout.parameters).map(|i| 0.01 * (i as f32).sin()).collect();
    let adapter = Adapter::new(layout, &values, Device::Cpu);
    let distribution = Distribution { temperature: 1.0, vocab: architecture.vocab };

    for (name, groups, [system, task, reply]) in TREES {
        if args.only.as_ref().is_some_and(|only| only != name) {
            continue;
        }
        let text = |first: usize, count: usize| (first..first + count).map(|id| (id % architecture.vocab) as u32);
        let episode = |index: usize| text(0, system).chain(text(index / 8, task)).chain(text(index, reply)).collect();
        let episodes: Vec<Vec<u32>> = (0..8 * groups).map(episode).collect();
        let tree = PrefixTree::new(&episodes.iter().map(|ids| &ids[..ids.len() - 1]).collect::<Vec<_>>());
        let (mut targets, mut nodes) = (Vec::new(), HashSet::new());
        for (index, ids) in episodes.iter().enumerate() {
            for (position, &id) in ids[1..].iter().enumerate() {
                nodes.insert((tree.node(index, position), position));
                if position + 1 >= system + task {
                    targets.push(Target { node: tree.node(index, position), id, support: Support::All });
                }
            }
        }
        // Multiply-adds: a frozen weight is used twice, an adapter's three times, and a query meets a key in six products.
        let scored = targets.iter().map(|target| target.node).collect::<HashSet<_>>().len();
        let pairs: usize = nodes.iter().map(|(_, position)| position + 1).sum();
        // Only scored tokens need the end of the last block.
        let last =
            [Stack::Mixed, Stack::GateUp, Stack::Down].map(|it| architecture.parts(architecture.layers.len() - 1, it));
        let ending: usize = last
            .into_iter()
            .flatten()
            .map(|(_, [rows, columns])| 2 * rows * columns + 3 * RANK * (rows + columns))
            .sum();
        let products = tree.tokens() * (2 * architecture.block_weights() + 3 * values.len())
            + 6 * pairs * architecture.sum_cached(|it| it.heads * it.head_dim)
            + 2 * scored * architecture.vocab * architecture.hidden
            - (tree.tokens() - scored) * ending;
        let gflop = 2e-9 * products as f64;

        let pass = || {
            let loss = |log_probs: &Tensor| log_probs.mean(None);
            gflop
                / seconds(|| model.differentiate(&tree, &adapter, (&targets, distribution), Backward::default(), loss))
        };
        pass();
        let (ours, theirs, convolved): (Vec<_>, Vec<_>, Vec<_>) =
            (0..args.rounds).map(|_| (pass(), best_gflops(matmul), best_gflops(convolution))).collect();
        let line = json!({
            "tree": name, "tokens": tree.tokens(), "gflop": gflop, "pass_gflops": ours, "matmul_gflops": theirs,
            "convolution_gflops": convolved,
        });
        println!("{line}");
    }
    Ok(())
}

/// libtorch's float32 rate at the best of three large squares, which is more than it has on a model's own shapes.
fn best_gflops(product: fn(&Tensor, &Tensor)) -> f64 {
    let rate = |(size, repeats): (i64, i64)| {
        let [a, b] = [(); 2].map(|()| Tensor::rand([size, size], (Kind::Float, Device::Cpu)));
        let multiply = |repeats| (0..repeats).for_each(|_| product(&a, &b));
        multiply(1);
        2e-9 * (size.pow(3) * repeats) as f64 / seconds(|| multiply(repeats))
    };
    [(768, 24), (1024, 12), (2048, 2)].map(rate).into_iter().fold(0.0, f64::max)
}

fn matmul(a: &Tensor, b: &Tensor) {
    drop(a.mm(b));
}

/// The same product through oneDNN, which on AMD's AVX-512 is much the faster of libtorch's two.
fn convolution(a: &Tensor, b: &Tensor) {
    let (image, kernel) = (a.unsqueeze(1).unsqueeze(0).permute([0, 3, 1, 2]), b.unsqueeze(2).unsqueeze(3));
    drop(image.mkldnn_convolution(&kernel, None::<Tensor>, [0, 0], [1, 1], [1, 1], 1));
}

fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}
