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

/// An endless run of numbers in [0, 1), from `seed`.
pub fn uniforms(seed: u64) -> impl Iterator<Item = f32> {
    let mut stream = blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof();
    std::iter::repeat_with(move || {
        let mut words = [[0; 4]; 256];
        stream.fill(words.as_flattened_mut());
        words.map(|word| (u32::from_le_bytes(word) >> 8) as f32 / (1 << 24) as f32)
    })
    .flatten()
}
