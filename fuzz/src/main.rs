//! libFuzzer on the target that `FUZZ_TARGET` names. Without one, it lists them. `scripts/fuzz.sh` builds and runs it.

#![no_main]

use std::{env, fs, panic, path::Path, process, sync::LazyLock};

use libfuzzer_sys::{Corpus, fuzz_mutator, fuzz_target, fuzzer_mutate};
use troupe_environment::Rng;
use troupe_fuzz::{TARGETS, Target, mutate};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit(0);
    };
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!("error: there is no target `{name}`; `scripts/fuzz.sh list` names them");
        process::exit(2);
    })
});
static SEEDS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| (TARGET.seeds)());

fn prepare() {
    // libfuzzer-sys's hook would abort even on a panic that a library catches and turns into an error.
    drop(panic::take_hook());
    LazyLock::force(&SEEDS);
    if let Some(corpus) = env::var_os("FUZZ_CORPUS") {
        for (index, seed) in SEEDS.iter().enumerate() {
            fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).expect("the corpus can be written");
        }
    }
}

fn check(input: &[u8]) -> Corpus {
    match panic::catch_unwind(|| TARGET.check(input)) {
        Err(_) => process::abort(),
        // There are so many ways to be malformed that keeping them all would crowd the valid inputs out of the corpus.
        Ok(Err(_)) if !input.len().is_multiple_of(32) => Corpus::Reject,
        Ok(_) => Corpus::Keep,
    }
}

fuzz_target!(init: prepare(), |input: &[u8]| -> Corpus { check(input) });

// libFuzzer's own edits seldom leave a document well-formed, so most of the edits are ours.
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut rng = Rng::new(seed.into());
    if rng.chance(0.3) {
        return fuzzer_mutate(data, size, max_size);
    }
    let mut input = if rng.chance(0.2) { rng.pick(&SEEDS).clone() } else { data[..size].to_vec() };
    mutate(&mut input, &mut rng);
    input.truncate(max_size);
    data[..input.len()].copy_from_slice(&input);
    input.len()
});
