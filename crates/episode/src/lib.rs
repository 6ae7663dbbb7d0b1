//! Tasks, episodes, groups and token sequences.

pub mod seed;
