//! Versions of the adapter, and the lossless deltas between them.
//!
//! An encoding is a header, then the XOR of the new values with the base's, split into a plane of high bytes and a
//! plane of low bytes, each compressed with zstd. A small update leaves most high bytes unchanged, so that plane
//! shrinks to almost nothing. A snapshot is a delta from all zeros.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | `TRW` and the format's version |
//! | 32 | the base's hash, or zeros in a snapshot |
//! | rest | two zstd frames |

use std::{fmt, sync::Arc};

use half::{bf16, slice::HalfFloatSliceExt};

const MAGIC: &[u8; 4] = b"TRW\x01";
const NO_BASE: Hash = [0; 32];
/// The planes hold skewed bytes but few repeats, so a search for matches would only cost time.
const ZSTD_LEVEL: i32 = 1;

/// BLAKE3 of an adapter's values. It names the weights wherever a version's number could mislead.
pub type Hash = [u8; 32];

/// An adapter in bf16, with its hash. Clones share the values.
#[derive(Clone, PartialEq)]
pub struct Weights {
    values: Arc<[bf16]>,
    hash: Hash,
}

/// Why bytes did not give the expected weights.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// The header is not this version's.
    #[error("the weights are in an unknown format")]
    Format,
    /// The bytes are a delta from weights that the caller does not hold.
    #[error("the delta is from another version than the one held")]
    WrongBase,
    /// The bytes are damaged, or are other weights than were asked for.
    #[error("the weights do not match their hash")]
    Corrupt,
}

impl Weights {
    /// Takes `values` and hashes them.
    pub fn new(values: impl Into<Arc<[bf16]>>) -> Self {
        let values = values.into();
        Self { hash: blake3::hash(bytemuck::cast_slice(&values)).into(), values }
    }

    /// The values, in the order of the adapter's layout.
    pub fn values(&self) -> &[bf16] {
        &self.values
    }

    /// The hash of the values.
    pub fn hash(&self) -> &Hash {
        &self.hash
    }

    /// A delta from `base`, or a snapshot if there is none of the same length.
    pub fn encode(&self, base: Option<&Weights>) -> std::io::Result<Vec<u8>> {
        let base = base.filter(|base| base.values.len() == self.values.len());
        let mut changes = self.values.reinterpret_cast().to_vec();
        xor(&mut changes, base);
        let mut bytes = [&MAGIC[..], &base.map_or(NO_BASE, |base| base.hash)].concat();
        for shift in [8, 0] {
            let plane: Vec<u8> = changes.iter().map(|change| (change >> shift) as u8).collect();
            bytes.extend(zstd::bulk::compress(&plane, ZSTD_LEVEL)?);
        }
        Ok(bytes)
    }

    /// Rebuilds the `count` values whose hash is `expected`, from `bytes` and the weights already `held`.
    pub fn decode(bytes: &[u8], held: Option<&Weights>, count: usize, expected: &Hash) -> Result<Self, DecodeError> {
        let (base, frames) =
            bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).ok_or(DecodeError::Format)?;
        let base = match held {
            _ if *base == NO_BASE => None,
            Some(held) if held.hash == *base => Some(held),
            _ => return Err(DecodeError::WrongBase),
        };
        let planes = zstd::bulk::decompress(frames, 2 * count).map_err(|_| DecodeError::Corrupt)?;
        let (high, low) = planes.split_at(planes.len() / 2);
        let mut bits: Vec<u16> = high.iter().zip(low).map(|(&high, &low)| u16::from_be_bytes([high, low])).collect();
        xor(&mut bits, base);
        let weights = Self::new(bytemuck::cast_vec::<u16, bf16>(bits));
        if weights.hash == *expected && weights.values.len() == count { Ok(weights) } else { Err(DecodeError::Corrupt) }
    }

    /// The most bytes that an encoding of `count` values takes.
    pub fn max_encoded_len(count: usize) -> usize {
        MAGIC.len() + NO_BASE.len() + 2 * zstd::zstd_safe::compress_bound(count)
    }
}

fn xor(bits: &mut [u16], base: Option<&Weights>) {
    if let Some(base) = base {
        bits.iter_mut().zip(base.values()).for_each(|(bits, base)| *bits ^= base.to_bits());
    }
}

impl AsRef<[bf16]> for Weights {
    fn as_ref(&self) -> &[bf16] {
        &self.values
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "Weights({} values, {:.12})",
            self.values.len(),
            blake3::Hash::from(self.hash).to_hex().as_str()
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn from_bits(bits: impl IntoIterator<Item = u16>) -> Weights {
        Weights::new(bits.into_iter().map(bf16::from_bits).collect::<Vec<_>>())
    }

    proptest! {
        #[test]
        fn every_bit_pattern_survives(pairs in prop::collection::vec(any::<(u16, u16)>(), 1..2000)) {
            let (old, new) = (from_bits(pairs.iter().map(|pair| pair.0)), from_bits(pairs.iter().map(|pair| pair.1)));
            for base in [None, Some(&old)] {
                let bytes = new.encode(base).unwrap();
                prop_assert!(bytes.len() <= Weights::max_encoded_len(pairs.len()));
                let decoded = Weights::decode(&bytes, Some(&old), pairs.len(), new.hash()).unwrap();
                prop_assert_eq!(decoded.values().reinterpret_cast(), new.values().reinterpret_cast());
            }
        }

        #[test]
        fn damage_never_gives_other_weights(at in any::<prop::sample::Index>(), flip in 1..=255u8, cut in any::<bool>()) {
            let (old, new) = (from_bits(0..500), from_bits((0..500).map(|i| i * 3)));
            let mut bytes = new.encode(Some(&old)).unwrap();
            let at = at.index(bytes.len());
            if cut { bytes.truncate(at) } else { bytes[at] ^= flip }
            if let Ok(decoded) = Weights::decode(&bytes, Some(&old), 500, new.hash()) {
                prop_assert_eq!(decoded.values(), new.values());
            }
        }
    }

    #[test]
    fn a_delta_needs_its_own_base_and_its_own_hash() {
        let [old, new, other] = [1, 2, 3].map(|value| from_bits([value; 8]));
        let delta = new.encode(Some(&old)).unwrap();
        assert_eq!(Weights::decode(&delta, Some(&other), 8, new.hash()), Err(DecodeError::WrongBase));
        assert_eq!(Weights::decode(&delta, None, 8, new.hash()), Err(DecodeError::WrongBase));
        assert_eq!(Weights::decode(&delta, Some(&old), 8, other.hash()), Err(DecodeError::Corrupt));
    }

    #[test]
    fn a_thousand_small_deltas_do_not_drift_and_stay_small() {
        let at = |step: usize| {
            let value = |i: usize| (i as f32).sin() * 0.04 + step as f32 * 1e-5 * (i as f32 * 0.7).cos();
            Weights::new((0..4096).map(|i| bf16::from_f32(value(i))).collect::<Vec<_>>())
        };
        let mut held = at(0);
        for step in 1..=1000 {
            let (new, delta) = (at(step), at(step).encode(Some(&at(step - 1))).unwrap());
            assert!(delta.len() < 4096, "{} bytes, against 8192 in full", delta.len());
            held = Weights::decode(&delta, Some(&held), 4096, new.hash()).unwrap();
        }
        assert_eq!(held, at(1000));
    }
}
