//! Checks every name, the user's or the server's, that becomes part of a path in the cache.

use crate::{HubError, Kind};

/// Refuses what cannot be a repository's name and revision.
pub fn check(kind: Kind, name: &str, revision: &str) -> Result<(), HubError> {
    // The cache writes the slash as two dashes.
    if name.split('/').count() > 2 || !name.split('/').all(is_plain) || name.contains("--") {
        let example = if kind == Kind::Model { "HuggingFaceTB/SmolLM2-135M-Instruct" } else { "openai/gsm8k" };
        return Err(HubError::Invalid(format!("{name:?} is not a {}'s name, such as {example}", kind.noun())));
    }
    if !revision.split('/').all(is_plain) {
        return Err(HubError::Invalid(format!("the revision {revision:?} is not a branch, tag or commit")));
    }
    Ok(())
}

/// Whether `name`, joined to a folder, names something directly inside it.
pub fn is_plain(name: &str) -> bool {
    (1..=200).contains(&name.len())
        && !name.starts_with('.')
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "-_.+=@".contains(character))
}

/// Whether `path`, joined to a folder, names something below it.
pub fn is_inside(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// Whether `text` is a full Git commit hash.
pub fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

/// Whether `etag` is the SHA-256 of its file, as it is for large files.
pub fn is_sha256(etag: &str) -> bool {
    is_hex(etag, 64)
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
