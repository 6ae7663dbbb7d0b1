//! The learner's arithmetic: against transformers, PEFT and TRL, against the engine, and against itself.
#![cfg(test)]

mod comparison;
mod families;
mod form;
mod gpu;
mod kernels;
mod loss;
mod precision;
mod reference;
mod replicas;
mod sampler;
mod states;
mod support;
