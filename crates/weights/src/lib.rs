//! Versions of the adapter, and the lossless deltas between them.
//! It must not know what the numbers mean, or how they travel.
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

use std::{
    fmt,
    io::{self, Write},
    panic::resume_unwind,
    sync::Arc,
    thread,
};

use half::bf16;

const MAGIC: &[u8; 4] = b"TRW\x01";
const NO_BASE: Hash = [0; 32];
/// The planes hold skewed bytes but few repeats, so a search for matches would only cost time.
const ZSTD_LEVEL: i32 = 1;
/// Values that are split into planes at a time: few enough to stay in the processor's cache.
const PIECE: usize = 128 << 10;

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
    pub fn encode(&self, base: Option<&Weights>) -> io::Result<Vec<u8>> {
        let base = base.filter(|base| base.values.len() == self.values.len());
        let compress = |shift| compress_plane(&self.values, base.map(Self::values), shift);
        let (high, low) = if self.values.len() <= PIECE {
            (compress(8), compress(0))
        } else {
            thread::scope(|scope| {
                let (high, low) = (scope.spawn(|| compress(8)), compress(0));
                (high.join().unwrap_or_else(|panic| resume_unwind(panic)), low)
            })
        };
        Ok([&MAGIC[..], &base.map_or(NO_BASE, |base| base.hash), &high?, &low?].concat())
    }

    /// Rebuilds the `count` values whose hash is `expected`, from `bytes` and the weights already `held`.
    pub fn decode(bytes: &[u8], held: Option<&Weights>, count: usize, expected: &Hash) -> Result<Self, DecodeError> {
        let (base, frames) =
            bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).ok_or(DecodeError::Format)?;
        let base = match held {
            _ if *base == NO_BASE => None,
            Some(held) if held.hash == *base => Some(held.values()),
            _ => return Err(DecodeError::WrongBase),
        };
        let planes = zstd::bulk::decompress(frames, 2 * count).map_err(|_| DecodeError::Corrupt)?;
        let (high, low) = planes.split_at(planes.len() / 2);
        let changes = high.iter().zip(low).map(|(&high, &low)| u16::from(high) << 8 | u16::from(low));
        let values: Arc<[bf16]> = match base {
            Some(base) => changes.zip(base).map(|(change, base)| bf16::from_bits(change ^ base.to_bits())).collect(),
            None => changes.map(bf16::from_bits).collect(),
        };
        let weights = Self::new(values);
        if weights.hash == *expected && weights.values.len() == count { Ok(weights) } else { Err(DecodeError::Corrupt) }
    }

    /// The most bytes that an encoding of `count` values takes.
    pub fn max_encoded_len(count: usize) -> usize {
        MAGIC.len() + NO_BASE.len() + 2 * zstd::zstd_safe::compress_bound(count)
    }
}

/// One zstd frame of the byte at `shift` of each value's XOR with the base's.
fn compress_plane(values: &[bf16], base: Option<&[bf16]>, shift: u32) -> io::Result<Vec<u8>> {
    let mut encoder = zstd::Encoder::new(Vec::new(), ZSTD_LEVEL)?;
    encoder.set_pledged_src_size(Some(values.len() as u64))?;
    let byte = |value: &bf16| (value.to_bits() >> shift) as u8;
    let (mut plane, mut bases) = (Vec::new(), base.unwrap_or_default().chunks(PIECE));
    for piece in values.chunks(PIECE) {
        plane.clear();
        plane.extend(piece.iter().map(byte));
        plane.iter_mut().zip(bases.next().unwrap_or_default()).for_each(|(change, base)| *change ^= byte(base));
        encoder.write_all(&plane)?;
    }
    encoder.finish()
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
    use half::slice::HalfFloatSliceExt;
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn from_bits(bits: impl IntoIterator<Item = u16>) -> Weights {
        Weights::new(bits.into_iter().map(bf16::from_bits).collect::<Vec<_>>())
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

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

    /// Format 1, written the slow and obvious way, as every release must go on reading and writing it.
    #[test]
    fn the_format_is_two_planes_of_the_xor() {
        for count in [0, 1, PIECE, 2 * PIECE + 7] {
            let [old, new] = [3, 7].map(|odd| from_bits((0..count as u64).map(|i| ((i * i * odd) >> 5) as u16)));
            let changes = || old.values().iter().zip(new.values()).map(|(old, new)| old.to_bits() ^ new.to_bits());
            let planes = [8, 0].map(|shift| changes().map(|change| (change >> shift) as u8).collect::<Vec<_>>());
            let header = [b"TRW\x01", &old.hash()[..]].concat();

            let written = new.encode(Some(&old)).unwrap();
            assert!(written.len() <= Weights::max_encoded_len(count));
            let frames = written.strip_prefix(&header[..]).unwrap();
            assert!(zstd::bulk::decompress(frames, 2 * count).unwrap() == planes.concat());

            let plain = [header, planes.map(|plane| zstd::bulk::compress(&plane, 1).unwrap()).concat()].concat();
            assert_eq!(Weights::decode(&plain, Some(&old), count, new.hash()).unwrap().hash(), new.hash());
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
