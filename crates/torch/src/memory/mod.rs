//! How much memory a run takes, and surviving when it runs out.

mod allocator;
mod exhaustion;
mod footprint;

pub use allocator::{limit_heaps, retain_freed};
pub(crate) use exhaustion::ran_out;
pub use exhaustion::{OutOfMemory, within};
pub use footprint::Footprint;
