//! Turns leases into episodes, between an engine and an environment.
