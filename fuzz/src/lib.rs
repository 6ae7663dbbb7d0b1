//! What must hold of every parser on any input, as seeded property tests and as libFuzzer targets.
//!
//! A target is a function of bytes. It returns the product's error if the input is refused, and panics if a property
//! does not hold. The tests and the fuzzer both start from its seeds, which are valid inputs.

mod input;
mod memory;
mod mutation;
mod targets;
mod tensors;

pub use mutation::mutate;
pub use targets::TARGETS;

/// Inputs are a few kilobytes, so a parser that needs more than this has believed a size that it was told.
const MAX_HELD_BYTES: usize = 128 << 20;

/// One parser, and what must hold of it.
pub struct Target {
    /// What `scripts/fuzz.sh` calls it.
    pub name: &'static str,
    /// Inputs that it accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
    properties: fn(&[u8]) -> anyhow::Result<()>,
}

impl Target {
    /// Gives `input` to the parser, which may refuse it.
    ///
    /// # Panics
    /// If a property does not hold.
    pub fn check(&self, input: &[u8]) -> anyhow::Result<()> {
        let (verdict, held) = memory::peak(|| (self.properties)(input));
        assert!(held <= MAX_HELD_BYTES, "{} bytes of input took {held} bytes of memory", input.len());
        verdict.inspect_err(|error| assert!(!error.to_string().trim().is_empty(), "a refusal gives no reason"))
    }

    /// Checks the seeds, and `cases` mutants of them that are the same in every run.
    #[cfg(test)]
    fn test(&self, cases: u64) {
        let seeds = (self.seeds)();
        let check = |input: &[u8]| {
            let verdict = std::panic::catch_unwind(|| self.check(input));
            verdict.unwrap_or_else(|_| panic!("{} fails on b\"{}\"", self.name, input.escape_ascii()))
        };
        for seed in &seeds {
            check(seed).unwrap_or_else(|error| panic!("the seed b\"{}\" is refused: {error}", seed.escape_ascii()));
        }
        let accepted = (0..cases).filter(|&case| {
            let mut rng = troupe_environment::Rng::new(case);
            let mut input = rng.pick(&seeds).clone();
            (0..=rng.below(2)).for_each(|_| mutate(&mut input, &mut rng));
            check(&input).is_ok()
        });
        assert!(accepted.count() > 0, "no mutant was accepted, so the properties of accepted input went untested");
    }
}
