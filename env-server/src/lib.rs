//! Serves environments over gRPC, one stream for each episode.
