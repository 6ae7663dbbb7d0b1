//! One block on one strip: all of it but attention's mixing of values, which comes between its two parts.

use std::mem::take;

use troupe_kernels::{Isa, RmsNorm, Strip, gate, gate_gradients, rotate_heads};
use troupe_model::{
    Architecture, Norm,
    Projection::{self, Down, Gate, Key, Output, Query, Up, Value},
};

use super::{
    Keep,
    projection::{Gradients, Linear},
};

/// What the gradient needs of a strip's way through a block. Whatever is cheap to find again is left out.
#[derive(Default)]
pub(super) struct Tape {
    /// Each norm's input. The first is the block's own.
    normed: [Strip; Norm::ALL.len()],
    /// Each projection's [`Linear::inner`].
    inners: [Strip; Projection::ALL.len()],
    /// The queries, keys and values, rotated.
    pub heads: [Strip; 3],
    pub mixed: Strip,
    /// Of attention's softmax, a row for each head.
    pub log_totals: Strip,
    gate: Strip,
    up: Strip,
}

impl Tape {
    pub fn keep(self, keep: Keep) -> Self {
        let mut kept = Self::default();
        match keep {
            Keep::Nothing => {}
            Keep::Inputs => kept.normed[Norm::AttentionInput as usize] = self.into_input(),
            Keep::Activations => kept = self,
        }
        kept
    }

    pub fn into_input(mut self) -> Strip {
        take(&mut self.normed[Norm::AttentionInput as usize])
    }
}

pub(super) struct Layer<'a> {
    pub isa: Isa,
    pub architecture: &'a Architecture,
    pub linears: [Linear<'a>; Projection::ALL.len()],
    pub norms: [Option<&'a [f32]>; Norm::ALL.len()],
}

impl Layer<'_> {
    /// From the residual stream to the heads.
    pub fn begin(&self, input: Strip, rotation: &Strip) -> Tape {
        let mut tape = Tape::default();
        let normed = self.norm(Norm::AttentionInput, input, &mut tape);
        let [query, key, value] = [Query, Key, Value].map(|projection| self.project(projection, &normed, &mut tape));
        let [query, key] = [(Norm::Query, query), (Norm::Key, key)].map(|(norm, heads)| {
            let mut heads = self.norm(norm, heads, &mut tape);
            rotate_heads(self.isa, &mut heads, rotation, 1.0);
            heads
        });
        Tape { heads: [query, key, value], ..tape }
    }

    /// From the mixed values to the residual stream. If only the tape is `wanted`, the last product may be left out.
    pub fn finish(&self, tape: &mut Tape, wanted: bool) -> Strip {
        let mixed = take(&mut tape.mixed);
        let mut middle = self.norm(Norm::AttentionOutput, self.project(Output, &mixed, tape), tape);
        middle += &tape.normed[Norm::AttentionInput as usize];
        tape.mixed = mixed;

        let normed = self.norm(Norm::FeedForwardInput, middle, tape);
        [tape.gate, tape.up] = [Gate, Up].map(|projection| self.project(projection, &normed, tape));
        let gated = self.gated(&tape.gate, &tape.up);
        if !wanted && self.rms_norm(Norm::FeedForwardOutput).is_none() {
            tape.inners[Down as usize] = self.linears[Down as usize].inner(&gated);
            return Strip::default();
        }
        let mut output = self.norm(Norm::FeedForwardOutput, self.project(Down, &gated, tape), tape);
        output += &tape.normed[Norm::FeedForwardInput as usize];
        output
    }

    /// From the gradient at the block's output, gives those at the stream between its halves and at the mixed values.
    pub fn finish_backward(&self, tape: &mut Tape, upstream: Strip, sums: &mut Gradients) -> (Strip, Strip) {
        let (mut gate, mut up) = (take(&mut tape.gate), take(&mut tape.up));
        let at_branch = self.norm_backward(Norm::FeedForwardOutput, Strip::of(upstream.view()), tape);
        let at_gated = self.project_backward(&self.gated(&gate, &up), [(Down, at_branch)], tape, sums);
        gate_gradients(self.isa, self.architecture.variant.activation, &mut gate, &mut up, &at_gated);
        let mut at_middle = self.branch_backward(Norm::FeedForwardInput, [(Gate, gate), (Up, up)], tape, sums);
        at_middle += &upstream;

        let at_branch = self.norm_backward(Norm::AttentionOutput, Strip::of(at_middle.view()), tape);
        (at_middle, self.project_backward(&tape.mixed, [(Output, at_branch)], tape, sums))
    }

    /// From the gradients at the heads and between the halves, gives that at the block's input.
    pub fn begin_backward(
        &self,
        tape: Tape,
        rotation: &Strip,
        [query, key, value]: [Strip; 3],
        at_middle: Strip,
        sums: &mut Gradients,
    ) -> Strip {
        let [query, key] = [(Norm::Query, query), (Norm::Key, key)].map(|(norm, mut gradient)| {
            rotate_heads(self.isa, &mut gradient, rotation, -1.0);
            self.norm_backward(norm, gradient, &tape)
        });
        let outputs = [(Query, query), (Key, key), (Value, value)];
        let mut at_input = self.branch_backward(Norm::AttentionInput, outputs, &tape, sums);
        at_input += &at_middle;
        at_input
    }

    fn gated(&self, gates: &Strip, up: &Strip) -> Strip {
        let mut gated = up.blank(up.height());
        gate(self.isa, self.architecture.variant.activation, gates, up, &mut gated);
        gated
    }

    fn project(&self, projection: Projection, input: &Strip, tape: &mut Tape) -> Strip {
        let (linear, inner) = (&self.linears[projection as usize], &mut tape.inners[projection as usize]);
        *inner = linear.inner(input);
        linear.forward(input, inner)
    }

    /// The gradient at `input`, from those at its projections.
    fn project_backward<const N: usize>(
        &self,
        input: &Strip,
        outputs: [(Projection, Strip); N],
        tape: &Tape,
        sums: &mut Gradients,
    ) -> Strip {
        let mut at_input = input.blank(input.height());
        for (projection, at_output) in outputs {
            let inputs = [input, &tape.inners[projection as usize]];
            self.linears[projection as usize].backward(inputs, &at_output, &mut at_input, sums);
        }
        at_input
    }

    /// The same for projections of the stream, back through the `norm` before them.
    fn branch_backward<const N: usize>(
        &self,
        norm: Norm,
        outputs: [(Projection, Strip); N],
        tape: &Tape,
        sums: &mut Gradients,
    ) -> Strip {
        let rms_norm = self.rms_norm(norm).expect("every block normalizes the inputs of its halves");
        let normed = rms_norm.forward(self.isa, &tape.normed[norm as usize]);
        self.norm_backward(norm, self.project_backward(&normed, outputs, tape, sums), tape)
    }

    fn rms_norm(&self, norm: Norm) -> Option<RmsNorm<'_>> {
        self.norms[norm as usize].map(|weights| RmsNorm { weights, epsilon: self.architecture.norm_epsilon })
    }

    /// Like the next, it does nothing if the model has no such norm.
    fn norm(&self, norm: Norm, input: Strip, tape: &mut Tape) -> Strip {
        let Some(rms_norm) = self.rms_norm(norm) else { return input };
        tape.normed[norm as usize] = input;
        rms_norm.forward(self.isa, &tape.normed[norm as usize])
    }

    fn norm_backward(&self, norm: Norm, mut gradient: Strip, tape: &Tape) -> Strip {
        if let Some(rms_norm) = self.rms_norm(norm) {
            rms_norm.backward(self.isa, &tape.normed[norm as usize], &mut gradient);
        }
        gradient
    }
}
