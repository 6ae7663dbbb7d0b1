//! Hashes that tell whether two servers hold the same things.

/// A hash of a sequence of texts, in which it matters where each one ends.
#[derive(Default)]
pub struct Fingerprint(blake3::Hasher);

impl Fingerprint {
    /// Adds the next text.
    pub fn add(&mut self, text: &str) -> &mut Self {
        self.0.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
        self
    }

    /// The hash of the texts so far.
    pub fn finish(&self) -> blake3::Hash {
        self.0.finalize()
    }
}
