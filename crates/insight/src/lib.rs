//! What a run means: which tasks count, whether it learned, why not, and the files and page that show it.
//!
//! It reads what `troupe-run` wrote, and must not know the fleet, the trainer or any model. Watching changes nothing.

pub mod comparison;
pub mod diagnosis;
pub mod held_out;
mod loggers;
pub mod ranking;
pub mod report;

pub use self::loggers::Loggers;
