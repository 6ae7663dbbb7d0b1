//! Randomness that depends only on what it is for, never on who asks or when.

/// A well-mixed number from `parts`. Each `purpose` is an independent stream.
pub fn derive(purpose: &str, parts: &[u64]) -> u64 {
    let mut hasher = blake3::Hasher::new();
    hasher.update(purpose.as_bytes()).update(&[0]);
    for part in parts {
        hasher.update(&part.to_le_bytes());
    }
    let mut bytes = [0; 8];
    hasher.finalize_xof().fill(&mut bytes);
    u64::from_le_bytes(bytes)
}
