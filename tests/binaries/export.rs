//! What leaves a run, and the adapters that enter one.
