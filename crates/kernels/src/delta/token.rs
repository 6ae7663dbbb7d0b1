//! One token of the gated delta rule.

use crate::{
    Isa, LANES, Strided, float_gemm,
    isa::dispatch,
    simd::Simd,
    vector::{exp, lanes},
};

/// Writes the SiLU of a convolution over `history` and then `input`, and moves `input` into `history`. That and `taps`
/// have a row for each position, from the earliest.
pub fn convolve(isa: Isa, taps: &[f32], history: &mut [f32], input: &[f32], out: &mut [f32]) {
    out.fill(0.0);
    dispatch!(isa, |simd| {
        for (taps, row) in taps.chunks(input.len()).zip(history.chunks(input.len()).chain([input])) {
            for ((out, tap), value) in out.iter_mut().zip(taps).zip(row) {
                *out += tap * value;
            }
        }
        for out in out.iter_mut() {
            *out /= 1.0 + exp(simd, -*out);
        }
    });
    history.copy_within(input.len().., 0);
    let last = history.len() - input.len();
    history[last..].copy_from_slice(input);
}

/// Multiplies `state` by `decay`, adds `key ⊗ rate · (value − stateᵀ key)`, and gives `stateᵀ query`.
///
/// `probes` are the query and then the key. `state` has a row of whole vectors for each of their elements, and `scratch`
/// is as long as two. It is read from memory once, and both products are taken before it changes.
pub fn delta_rule<'a>(
    isa: Isa,
    state: &mut [f32],
    (probes, value): (&[f32], &[f32]),
    [decay, rate]: [f32; 2],
    scratch: &'a mut [f32],
) -> &'a [f32] {
    let ((query, key), width) = (probes.split_at(probes.len() / 2), scratch.len() / 2);
    scratch.fill(0.0);
    let (shape, old) = ([2, key.len(), width], Strided(&*state, width));
    float_gemm(isa, shape, Strided(probes, key.len()), old, Strided(&mut *scratch, width));
    let (read, change) = scratch.split_at_mut(width);
    dispatch!(isa, |simd| {
        let mut overlap = [0.0; LANES];
        let ((queries, query_rest), (keys, key_rest)) = (query.as_chunks::<LANES>(), key.as_chunks::<LANES>());
        for (query, key) in queries.iter().zip(keys) {
            overlap = lanes!(|lane| overlap[lane] + query[lane] * key[lane]);
        }
        let overlap: f32 = overlap.into_iter().chain(query_rest.iter().zip(key_rest).map(|(a, b)| a * b)).sum();
        for ((read, change), value) in read.iter_mut().zip(&mut *change).zip(value) {
            *change = rate * (value - decay * *change);
            *read = decay * *read + overlap * *change;
        }
        for (row, &key) in state.chunks_exact_mut(width).zip(key) {
            for (vector, change) in row.as_chunks_mut().0.iter_mut().zip(change.as_chunks().0) {
                let kept = simd.mul(simd.splat(decay), simd.load(vector));
                simd.store(simd.mul_add(simd.splat(key), simd.load(change), kept), vector);
            }
        }
    });
    &read[..value.len()]
}
