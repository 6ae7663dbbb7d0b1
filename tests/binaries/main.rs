//! Tests that run the real binaries, on a tiny model and on loopback. `cargo test --workspace` builds them first.
#![cfg(test)]

mod agents;
mod bad_input;
mod chaos;
mod check;
mod context;
mod diagnoses;
mod dictated;
mod doors;
mod env_server;
mod evaluation;
mod export;
mod fleet;
mod gpu;
mod layers;
mod links;
mod loggers;
mod models;
mod prompts;
mod reference;
mod replicas;
mod report;
mod rescoring;
mod resume;
mod scripted;
mod set_up;
mod storage;
mod support;
mod sweep;
mod thinking;
mod training;
mod verdicts;
