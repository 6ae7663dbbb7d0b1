//! Tests that run the real binaries, on a tiny model and on loopback. `cargo test --workspace` builds them first.
#![cfg(test)]

mod agents;
mod bad_input;
mod evaluation;
mod fleet;
mod resume;
mod scripted;
mod set_up;
mod support;
mod training;
