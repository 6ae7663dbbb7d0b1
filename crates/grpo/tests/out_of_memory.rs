//! Alone in its process, since it lowers the process's limit on memory until allocations really fail.
#![cfg(test)]

#[allow(dead_code)]
#[path = "maths/support.rs"]
mod support;

use std::{env, fs, process::Command};

use serde_json::json;
use support::*;
use troupe_engine::Isa;
use troupe_grpo::Grpo;
use troupe_settings::{Settings, Switch};
use troupe_torch::{Adapter, Transformer};

fn allow_mebibytes_more(more: usize) {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let used_kib: usize = status.split_once("VmData:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
    let limit = format!("--data={}:", (used_kib << 10) + (more << 20));
    assert!(
        Command::new("prlimit").args(["--pid", &std::process::id().to_string(), &limit]).status().unwrap().success()
    );
}

#[test]
#[ignore = "takes a minute; see `make test-out-of-memory`"]
fn a_micro_batch_that_does_not_fit_is_split_and_an_episode_that_does_not_is_named() {
    if device().is_cuda() {
        return eprintln!("skipped: the limit is on the host's memory");
    }
    // By default glibc keeps an unknown share of what is freed, which would add to the limit or take from it.
    const RETURN_FREED: &str = "MALLOC_MMAP_THRESHOLD_";
    if env::var_os(RETURN_FREED).is_none() {
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(env::args_os().skip(1)).env(RETURN_FREED, (1 << 20).to_string());
        return assert!(again.status().unwrap().success());
    }
    // libtorch starts its second thread before there is a limit.
    tch::set_num_threads(2);
    // Each of the feed-forward's tensors takes 24 KiB a token. Autograd keeps four a layer, and the kernels two.
    let model = Model::configured(
        json!({"hidden_size": 24, "intermediate_size": 6144, "num_hidden_layers": 5, "num_attention_heads": 2}),
        |_| (),
    );
    let trainer = |switch, kernels| {
        let mut settings = Settings::default();
        (settings.train.micro_batch_tokens, settings.train.activation_checkpointing) = (Some(10_000), switch);
        let transformer = Transformer::load(&model.checkpoint, device()).unwrap().with_kernels(kernels);
        Grpo::new(transformer, Adapter::new(model.layout.clone(), &model.adapter(1), device()), &settings, VOCAB, None)
    };
    let group =
        |count, length| vec![(0..count).map(|index| episode(&tokens(index, length), &[1, 2], index as f64)).collect()];
    let (short, long) = (group(32, 128), group(2, 4000));
    let [expected_short, expected_long] = [&short, &long].map(|it| gradient(&trainer(Switch::On, None), it));

    allow_mebibytes_more(450);
    for (kernels, threads) in [(Some(Isa::best()), 2), (None, 1)] {
        tch::set_num_threads(threads);
        let whole = trainer(Switch::Off, kernels);
        assert_eq!(whole.prepare(&slices(&short)).packed.sizes().len(), 1);
        assert_close("split", &gradient(&whole, &short), &expected_short, 1e-4);
        let error = try_gradient(&whole, &long).unwrap_err().to_string();
        assert!(error.contains("4001 tokens") && error.contains("train.activation_checkpointing"), "{error}");
        assert_close("checkpointed", &gradient(&trainer(Switch::Auto, kernels), &long), &expected_long, 1e-4);
    }
}
