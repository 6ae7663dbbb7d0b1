//! Versions of the adapter, and the lossless deltas between them.
