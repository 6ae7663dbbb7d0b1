//! Tells an env-server that went away from one that reported an error.

use std::error::Error;

use tonic::{Code, Status};

/// An episode ended because its env-server went away, rather than with an error or a time-out of its own.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Loss(pub String);

/// Whether a stream that ended with `status` is a [`Loss`].
pub(super) fn is_loss(status: &Status) -> bool {
    // Only this side's transport errors have a source.
    status.source().is_some()
        || match status.code() {
            // A server that is stopping, or a proxy. An environment's own errors are INTERNAL.
            Code::Unavailable | Code::Cancelled => true,
            // A stream that is cut short, between messages or within one, has nothing to know it by but tonic's words.
            Code::Unknown => status.message().starts_with("protocol error: missing grpc-status trailer"),
            Code::Internal => status.message() == "Unexpected EOF decoding stream.",
            _ => false,
        }
}
