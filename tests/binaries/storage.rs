//! What a run wrote, it can read back.
