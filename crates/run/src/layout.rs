//! The names in a run directory.

/// The format, and whose run it is.
pub const MANIFEST: &str = "troupe.json";
/// The settings, resolved.
pub const SETTINGS: &str = "run.toml";
/// A line for each step, each evaluation and each group.
pub const LOGS: [&str; 3] = ["metrics.jsonl", "eval.jsonl", "ledger.jsonl"];
/// How far the warm start has come.
pub const WARM_START: &str = "warm_start.json";
/// The conversations that were played for it.
pub const CONVERSATIONS: &str = "warm_start.jsonl";
/// Each episode that has been played for it, until those are stored.
pub const PLAYED: &str = "warm_start.played";
/// The folder of transcripts.
pub const EPISODES: &str = "episodes";
/// The folder that a run resumes from.
pub const CHECKPOINTS: &str = "checkpoints";
/// The folder of the last version.
pub const ADAPTER: &str = "adapter";
/// The folder of the version with the highest held-out reward.
pub const BEST: &str = "best";
/// The closing table. This and the rest are written by other crates, and only uploaded by this one.
pub const COMPARISON: &str = "comparison.json";
/// The table of a sweep, or of an evaluation of several adapters.
pub const RANKING: &str = "ranking.json";
/// Why the run is not learning.
pub const DIAGNOSES: &str = "diagnoses.json";
/// A row for each episode.
pub const TABLE: &str = "rewards.csv";
/// The plot of the reward.
pub const CURVE: &str = "reward_curve.png";
/// The page.
pub const REPORT: &str = "report.html";
