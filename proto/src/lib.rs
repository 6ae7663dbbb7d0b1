//! The troupe.v1 gRPC protocol. The `.proto` files beside this crate are its reference.

#[allow(missing_docs, clippy::all)]
mod generated {
    tonic::include_proto!("troupe.v1");
}

pub use generated::*;

/// The protocol's descriptors, for server reflection.
pub const DESCRIPTOR: &[u8] = tonic::include_file_descriptor_set!("descriptor");

/// Raised when an actor and a learner of different releases can no longer work together.
pub const PROTOCOL: u32 = 1;

/// The largest message that any service accepts.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

impl Message {
    /// A message from `role`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

impl StopReason {
    /// The name that metrics and transcripts use.
    pub fn label(self) -> &'static str {
        match self {
            Self::Unspecified => "unspecified",
            Self::Done => "done",
            Self::TokenLimit => "token_limit",
            Self::TurnLimit => "turn_limit",
            Self::ContextLimit => "context_limit",
        }
    }
}

impl Episode {
    /// How many tokens the model wrote, over all turns.
    pub fn completion_tokens(&self) -> usize {
        self.turns.iter().map(|turn| turn.log_probs.len()).sum()
    }

    /// Whether a limit on tokens ended the last reply or the episode.
    pub fn is_cut_off(&self) -> bool {
        matches!(self.stop_reason(), StopReason::TokenLimit | StopReason::ContextLimit)
    }
}
