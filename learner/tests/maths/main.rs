//! The learner's arithmetic: against transformers, PEFT and TRL, against the engine, and against itself.
#![cfg(test)]

mod loss;
mod reference;
mod sampler;
mod support;
