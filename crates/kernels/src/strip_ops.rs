//! A block's norms, rotations and gates on a [`Strip`], with their gradients.

use troupe_model::Activation;

use crate::{
    Isa, LANES, Strip,
    isa::dispatch,
    simd::Simd,
    vector::{GELU, Lanes, column, column_mut, exp, lanes},
};

/// An RMS norm over each run of as many rows as it has weights: all of them, or each head's.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm<'a> {
    /// What each row is multiplied by.
    pub weights: &'a [f32],
    /// Added to the mean square.
    pub epsilon: f32,
}

impl RmsNorm<'_> {
    /// `input`, normalized.
    pub fn forward(self, isa: Isa, input: &Strip) -> Strip {
        let (mut out, vectors) = (input.room(input.height()), input.width() / LANES);
        let run = self.weights.len() * input.width();
        dispatch!(isa, |_| for (input, out) in input.chunks(run).zip(out.chunks_mut(run)) {
            for vector in 0..vectors {
                let inverse = self.inverse(input, vector, vectors);
                let rows = column(input, vector, vectors).zip(column_mut(out, vector, vectors));
                for ((input, out), weight) in rows.zip(self.weights) {
                    *out = lanes!(|lane| input[lane] * inverse[lane] * weight);
                }
            }
        });
        out
    }

    /// Turns the `gradient` at the output into that at `input`.
    pub fn backward(self, isa: Isa, input: &Strip, gradient: &mut Strip) {
        let (vectors, run) = (input.width() / LANES, self.weights.len() * input.width());
        dispatch!(isa, |_| for (input, gradient) in input.chunks(run).zip(gradient.chunks_mut(run)) {
            for vector in 0..vectors {
                let (inverse, mut dot) = (self.inverse(input, vector, vectors), [0.0; LANES]);
                let rows = column(input, vector, vectors).zip(column(gradient, vector, vectors));
                for ((input, gradient), weight) in rows.zip(self.weights) {
                    dot = lanes!(|lane| dot[lane] + gradient[lane] * weight * input[lane]);
                }
                let along = lanes!(|lane| dot[lane] * inverse[lane] * inverse[lane] / self.weights.len() as f32);
                let rows = column(input, vector, vectors).zip(column_mut(gradient, vector, vectors));
                for ((input, gradient), weight) in rows.zip(self.weights) {
                    *gradient = lanes!(|lane| (gradient[lane] * weight - input[lane] * along[lane]) * inverse[lane]);
                }
            }
        });
    }

    /// One over each column's root mean square.
    #[inline(always)]
    fn inverse(self, input: &[f32], vector: usize, vectors: usize) -> Lanes {
        let mut squares = [0.0; LANES];
        for input in column(input, vector, vectors) {
            squares = lanes!(|lane| squares[lane] + input[lane] * input[lane]);
        }
        lanes!(|lane| (squares[lane] / self.weights.len() as f32 + self.epsilon).sqrt().recip())
    }
}

/// Rotates every head. `rotation` has rows of cosines, then of sines. A `direction` of −1 undoes it, as a gradient needs.
pub fn rotate_heads(isa: Isa, heads: &mut Strip, rotation: &Strip, direction: f32) {
    let (cos, sin) = rotation.split_at(rotation.len() / 2);
    dispatch!(isa, |_| for head in heads.chunks_mut(rotation.len()) {
        let (x, y) = head.split_at_mut(cos.len());
        for (((x, y), cos), sin) in x.iter_mut().zip(y).zip(cos).zip(sin) {
            (*x, *y) = (*x * cos - *y * sin * direction, *y * cos + *x * sin * direction);
        }
    });
}

/// Given the `gradient` at `activation(gate) · up`, replaces `gate` and `up` with their own.
pub fn gate_gradients(isa: Isa, activation: Activation, gate: &mut [f32], up: &mut [f32], gradient: &[f32]) {
    /// `polynomial` gives its value and its slope.
    #[inline(always)]
    fn each(
        simd: impl Simd,
        gate: &mut [f32],
        up: &mut [f32],
        gradient: &[f32],
        polynomial: impl Fn(f32) -> (f32, f32),
    ) {
        for ((gate, up), gradient) in gate.iter_mut().zip(up).zip(gradient) {
            let (x, (value, slope)) = (*gate, polynomial(*gate));
            let sigmoid = (1.0 + exp(simd, -value)).recip();
            (*gate, *up) = (gradient * *up * sigmoid * (1.0 + x * slope * (1.0 - sigmoid)), gradient * x * sigmoid);
        }
    }
    let [outer, cubic] = GELU;
    dispatch!(isa, |simd| match activation {
        Activation::Silu => each(simd, gate, up, gradient, |x| (x, 1.0)),
        Activation::GeluTanh => {
            each(simd, gate, up, gradient, |x| (outer * (x + cubic * x * x * x), outer * (1.0 + 3.0 * cubic * x * x)));
        }
    });
}
