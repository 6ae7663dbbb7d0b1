//! `--dry-run --gpu NAME`.

use std::fmt::Write;

use troupe_model::{Config, hub::Files};
use troupe_settings::{Devices, Quantization, RunFile};

use super::{Capacity, Guest, Plan, Role};
use troupe_base::Start;
use troupe_service::terminal;

/// The share of a GPU's peak rate that a training step is taken to reach.
const UTILIZATION: f64 = 0.3;
/// The int8 operations a second that an actor's core is taken to reach, over prefill and batched decoding.
const CORE_OPERATIONS: f64 = 1e11;

/// A device to plan for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[allow(missing_docs)]
pub enum Gpu {
    T4,
    L4,
    A10g,
    #[value(name = "a100-40gb", alias = "a100")]
    A100,
    #[value(name = "a100-80gb")]
    A100Large,
    H100,
    /// The CPU alone
    None,
}

struct Specification {
    name: &'static str,
    /// What CUDA can allocate, which is less than the card is sold with.
    mebibytes: usize,
    capability: i32,
    /// Of dense 16-bit products.
    teraflops: f64,
}

impl Gpu {
    fn specification(self) -> Option<Specification> {
        let (name, mebibytes, capability, teraflops) = match self {
            Self::T4 => ("a T4", 14_912, 75, 65.0),
            Self::L4 => ("an L4", 22_560, 89, 121.0),
            Self::A10g => ("an A10G", 22_500, 86, 70.0),
            Self::A100 => ("a 40 GB A100", 40_330, 80, 312.0),
            Self::A100Large => ("an 80 GB A100", 81_030, 80, 312.0),
            Self::H100 => ("an H100", 81_000, 90, 989.0),
            Self::None => return None,
        };
        Some(Specification { name, mebibytes, capability, teraflops })
    }
}

/// Prints what `run` would take on `gpu`. Of the model, it fetches only `config.json`.
pub fn print(run: &RunFile, gpu: Gpu, local_actors: usize, serves_remote: bool) -> anyhow::Result<()> {
    let found = troupe_base::locate_in(run, Files::Config)?;
    let config = Config::read(&found.folder).map_err(|error| run.error("model.name", error))?;
    let start = Start::new(run, &config.architecture)?;
    let gpu = gpu.specification();
    let guest = Guest::of(&run.settings, gpu.is_some(), local_actors);
    let capacity = gpu.as_ref().map(|gpu| Capacity { memory: gpu.mebibytes << 20, capability: gpu.capability });
    // Whether some of actor.device only sample, and whether all do.
    let [some_apart, is_apart] = match (&run.settings.device, &run.settings.actor.device) {
        _ if gpu.is_none() || !guest.shares_weights() => [false; 2],
        (Devices::Cuda(training), Devices::Cuda(sampling)) => {
            let apart = sampling.iter().filter(|it| !training.contains(it)).count();
            [apart > 0, apart == sampling.len()]
        }
        (_, sampling) => [*sampling != Devices::Auto; 2],
    };
    let settings = guest.with_staleness(run.settings.clone(), serves_remote || some_apart);
    let (teacher, its_adapter) = troupe_base::Teacher::outline(run, &config)?;
    let in_role = |trains, guest| {
        Plan::new(
            &settings,
            (&config, &start.layout),
            (teacher.as_ref(), its_adapter),
            capacity,
            Role { trains, guest },
        )
        .holding(settings.sampling.max_context.unwrap_or(0) as usize)
    };
    // A GPU that is in both lists has the least room, so that is the one to plan for.
    let plan = in_role(true, if is_apart { Guest::Nobody } else { guest });

    let weights = match (plan.footprint.quantized, config.nf4 || run.settings.model.quantization != Quantization::None)
    {
        (true, _) => "NF4 weights, ",
        (false, true) => "NF4 weights dequantized once, ",
        (false, false) => "",
    };
    let device = gpu.as_ref().map_or("the CPU", |gpu| gpu.name);
    let mut text = format!("{} on {device}: {weights}computed in {}\n\n", found.name, plan.footprint.precision.name());
    describe_memory(&plan, serves_remote, &mut text)?;
    if let Some(gpu) = gpu {
        describe_feeding(&plan, &gpu, &mut text)?;
        describe_several(&in_role(true, guest), &mut text)?;
    }
    if some_apart {
        let sampler = in_role(false, guest);
        writeln!(text, "\nEach GPU that only samples:\n")?;
        describe_parts(&sampler, &mut text)?;
        writeln!(text, "It {}.", if sampler.fits(0) == Some(true) { "fits" } else { "does not fit" })?;
    }
    terminal::print(text.trim_end());
    Ok(())
}

fn describe_several(shared: &Plan, text: &mut String) -> std::fmt::Result {
    match shared.reason_to_part() {
        Some(reason) => writeln!(text, "With several, set actor.device to some that only sample, since {reason}."),
        None if shared.guest.shares_weights() && shared.fits(shared.tokens()) == Some(true) => {
            writeln!(text, "With several, let each both train and sample, as they do unless actor.device is set.")
        }
        None => Ok(()),
    }
}

fn describe_parts(plan: &Plan, text: &mut String) -> std::fmt::Result {
    let gibibytes = |bytes: usize| bytes as f64 / f64::from(1 << 30);
    let tokens = plan.tokens();
    for (name, bytes) in plan.parts(tokens).into_iter().chain([("Total", plan.total(tokens))]) {
        let remark = match (name, plan.memory) {
            ("Activations", Some(_)) => String::new(),
            ("Activations", _) if plan.checkpointing().applies(&plan.footprint, tokens) => {
                format!("  {tokens} tokens, checkpointed")
            }
            ("Activations", _) => format!("  {tokens} tokens"),
            ("Base weights", Some(_)) if plan.footprint.host_weights() > 0 => {
                format!("  and {:.2} on the host", gibibytes(plan.footprint.host_weights()))
            }
            ("KV cache", _) if plan.states() > 0 => {
                format!("  {} tokens and {} recurrent states", plan.kv_tokens(), plan.states())
            }
            ("KV cache", _) => format!("  {} tokens", plan.kv_tokens()),
            ("Total", Some(memory)) => format!("  of {:.2}", gibibytes(memory)),
            _ => String::new(),
        };
        writeln!(text, "  {name:<22}{:>7.2} GiB{remark}", gibibytes(bytes))?;
    }
    writeln!(text)?;
    plan.summary().iter().try_for_each(|summary| writeln!(text, "As set, {summary}."))
}

fn describe_memory(plan: &Plan, remote: bool, text: &mut String) -> std::fmt::Result {
    let (tokens, episode) = (plan.tokens(), plan.episode());
    describe_parts(plan, text)?;
    if plan.settings.sampling.max_context.is_none() {
        writeln!(text, "sampling.max_context is not set, so this assumes episodes of up to {episode} tokens.")?;
        writeln!(text, "A new run would limit them to {}.", plan.longest_context(remote))?;
    } else if plan.kv_cache() < plan.kv_cache_for(episode) {
        writeln!(text, "The KV cache is too small for an episode of {episode} tokens. Raise actor.kv_cache_mib.")?;
    }
    plan.warnings().iter().try_for_each(|warning| writeln!(text, "{warning}"))?;
    let lower_cache = if plan.kv_cache() > plan.kv_cache_for(episode) { ", or lower actor.kv_cache_mib" } else { "" };
    match (plan.fits(tokens), plan.budget()) {
        (None, _) => Ok(()),
        (Some(true), budget) => writeln!(
            text,
            "It fits. train.micro_batch_tokens can be up to {} with checkpointing, or one episode up to {} tokens.",
            budget.unwrap_or(0).max(plan.footprint.budget),
            plan.longest().unwrap_or(0).max(tokens).min(plan.footprint.architecture.max_positions)
        ),
        (Some(false), Some(budget)) => writeln!(
            text,
            "It does not fit. Set train.micro_batch_tokens and sampling.max_context to {budget} or less{lower_cache}."
        ),
        (Some(false), None) if plan.footprint.quantized => {
            writeln!(
                text,
                "It does not fit. Lower lora.rank or sampling.max_context, sample elsewhere with --bind, or choose a smaller model{lower_cache}."
            )
        }
        (Some(false), None) => {
            writeln!(text, "It does not fit. Set model.quantization = \"nf4\", or choose a smaller model.")
        }
    }
}

/// Every token that the learner trains on, an actor has run once.
fn describe_feeding(plan: &Plan, gpu: &Specification, text: &mut String) -> std::fmt::Result {
    let architecture = plan.footprint.architecture;
    let forward = 2.0 * architecture.matrices().map(|(_, [rows, columns])| rows * columns).sum::<usize>() as f64;
    // The backward pass skips the frozen weights' gradients, so it costs as much as a forward one.
    let passes = if plan.checkpointing().applies(&plan.footprint, plan.footprint.budget) { 3.0 } else { 2.0 };
    let rate = UTILIZATION * gpu.teraflops * 1e12 / (passes * forward);
    writeln!(
        text,
        "At {:.0}% of its peak it would train {rate:.0} tokens a second. Keeping it fed from CPUs takes about {:.0} actor cores, \
         at {:.0} billion int8 operations a second each. Both are estimates.",
        100.0 * UTILIZATION,
        (rate * forward / CORE_OPERATIONS).ceil(),
        CORE_OPERATIONS / 1e9
    )
}
