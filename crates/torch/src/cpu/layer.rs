//! One block on one strip: all of it but its mixer's core, which comes between its two parts.

use std::{
    mem::{replace, take},
    slice,
};

use troupe_kernels::{Isa, RmsNorm, Strip, Sum, gate, gate_gradients, rotate_heads};
use troupe_model::{Architecture, Projection, Table, Tables};

use super::projection::{Gradients, Linear};

/// What the gradient needs of a strip's way through one part of a block. Whatever is cheap to find again is left out.
#[derive(Default)]
pub(super) struct Tape {
    /// Each norm's input. The first is the block's own.
    normed: [Strip; Table::ALL.len()],
    /// Each projection's [`Linear::inner`].
    inners: [Strip; Projection::ALL.len()],
    /// What the mixer's core takes: queries and keys are rotated. Later, the gradients at its projections.
    pub heads: Vec<Strip>,
    pub mixed: Strip,
    /// Of attention's softmax, a row for each head.
    pub log_totals: Strip,
    gate: Strip,
    up: Strip,
}

impl Tape {
    /// The block's.
    pub fn input(&self) -> &Strip {
        &self.normed[Table::MixerInput as usize]
    }

    pub fn into_input(mut self) -> Strip {
        take(&mut self.normed[Table::MixerInput as usize])
    }
}

pub(super) struct Layer<'a> {
    pub isa: Isa,
    pub architecture: &'a Architecture,
    /// The four stacks, in their order.
    pub inlet: Vec<Linear<'a>>,
    pub outlet: Vec<Linear<'a>>,
    pub gate_up: Vec<Linear<'a>>,
    pub down: Vec<Linear<'a>>,
    pub norms: Tables<&'a [f32]>,
}

impl Layer<'_> {
    /// From the residual stream to the heads. Without a `rotation`, they stay as they are projected.
    pub fn begin(&self, input: Strip, rotation: Option<&Strip>) -> Tape {
        let mut tape = Tape::default();
        let normed = self.norm(Table::MixerInput, input, &mut tape);
        let mut heads = Vec::from_iter(self.inlet.iter().map(|linear| project(linear, &normed, &mut tape)));
        if let Some(rotation) = rotation {
            for (norm, heads) in [Table::Query, Table::Key].into_iter().zip(&mut heads) {
                *heads = self.norm(norm, take(heads), &mut tape);
                rotate_heads(self.isa, heads, rotation, 1.0);
            }
        }
        Tape { heads, ..tape }
    }

    /// From the block's input and the mixed values to the residual stream, and the tape of that way. If that is not
    /// `wanted`, the last product may be left out.
    pub fn finish(&self, [input, mixed]: [&Strip; 2], wanted: bool) -> (Strip, Tape) {
        let (mut tape, down) = (Tape::default(), &self.down[0]);
        let mut middle = self.norm(Table::MixerOutput, project(&self.outlet[0], mixed, &mut tape), &mut tape);
        middle += input;

        let normed = self.norm(Table::FeedForwardInput, middle, &mut tape);
        [tape.gate, tape.up] = [0, 1].map(|part| project(&self.gate_up[part], &normed, &mut tape));
        let gated = self.gated(&tape.gate, &tape.up);
        if !wanted && self.rms_norm(Table::FeedForwardOutput).is_none() {
            tape.inners[down.projection as usize] = down.inner(&gated);
            return (Strip::default(), tape);
        }
        let mut output = self.norm(Table::FeedForwardOutput, project(down, &gated, &mut tape), &mut tape);
        output += &tape.normed[Table::FeedForwardInput as usize];
        (output, tape)
    }

    /// From the gradient at the block's output, gives those at the stream between its halves and at the `mixed` values.
    pub fn finish_backward(
        &self,
        (mixed, mut tape): (&Strip, Tape),
        upstream: &Strip,
        sums: &mut Gradients,
    ) -> (Strip, Strip) {
        let (mut gate, mut up, tape) = (take(&mut tape.gate), take(&mut tape.up), &tape);
        let gated = self.gated(&gate, &up);
        let at_gated = self.outlet_backward((Table::FeedForwardOutput, &self.down), &gated, upstream, tape, sums);
        gate_gradients(self.isa, self.architecture.variant.activation, &mut gate, &mut up, &at_gated);
        let mut at_middle = self.inlet_backward(Table::FeedForwardInput, &self.gate_up, &[gate, up], tape, sums);
        at_middle += upstream;
        let at_mixed = self.outlet_backward((Table::MixerOutput, &self.outlet), mixed, &at_middle, tape, sums);
        (at_middle, at_mixed)
    }

    /// From the gradients at the rotated heads, gives those at their projections.
    pub fn rotate_backward(&self, tape: &Tape, rotation: &Strip, [query, key, value]: [Strip; 3]) -> Vec<Strip> {
        let [query, key] = [(Table::Query, query), (Table::Key, key)].map(|(norm, mut gradient)| {
            rotate_heads(self.isa, &mut gradient, rotation, -1.0);
            self.norm_backward(norm, gradient, tape)
        });
        vec![query, key, value]
    }

    /// From those in [`Tape::heads`] and that between the halves, gives the gradient at the block's input.
    pub fn begin_backward(&self, tape: Tape, at_middle: Strip, sums: &mut Gradients) -> Strip {
        let mut at_input = self.inlet_backward(Table::MixerInput, &self.inlet, &tape.heads, &tape, sums);
        at_input += &at_middle;
        at_input
    }

    fn gated(&self, gates: &Strip, up: &Strip) -> Strip {
        let mut gated = up.room(up.height());
        gate(self.isa, self.architecture.variant.activation, gates, up, &mut gated);
        gated
    }

    /// [`project_backward`] for projections of the stream, back through the `norm` before them.
    fn inlet_backward(
        &self,
        norm: Table,
        stack: &[Linear],
        outputs: &[Strip],
        tape: &Tape,
        sums: &mut Gradients,
    ) -> Strip {
        let rms_norm = self.rms_norm(norm).expect("every block normalizes the inputs of its halves");
        let normed = rms_norm.forward(self.isa, &tape.normed[norm as usize]);
        self.norm_backward(norm, project_backward(stack, &normed, outputs, tape, sums), tape)
    }

    /// [`project_backward`] for a projection into the stream, from `upstream` of any `norm` after it.
    fn outlet_backward(
        &self,
        (norm, stack): (Table, &[Linear]),
        input: &Strip,
        upstream: &Strip,
        tape: &Tape,
        sums: &mut Gradients,
    ) -> Strip {
        let at_norm = self.rms_norm(norm).map(|_| self.norm_backward(norm, Strip::of(upstream.view()), tape));
        project_backward(stack, input, slice::from_ref(at_norm.as_ref().unwrap_or(upstream)), tape, sums)
    }

    fn rms_norm(&self, norm: Table) -> Option<RmsNorm<'_>> {
        self.norms.get(norm).map(|weights| RmsNorm { weights, epsilon: self.architecture.norm_epsilon })
    }

    /// Like the next, it does nothing if the model has no such norm.
    fn norm(&self, norm: Table, input: Strip, tape: &mut Tape) -> Strip {
        let Some(rms_norm) = self.rms_norm(norm) else { return input };
        tape.normed[norm as usize] = input;
        rms_norm.forward(self.isa, &tape.normed[norm as usize])
    }

    fn norm_backward(&self, norm: Table, mut gradient: Strip, tape: &Tape) -> Strip {
        if let Some(rms_norm) = self.rms_norm(norm) {
            rms_norm.backward(self.isa, &tape.normed[norm as usize], &mut gradient);
        }
        gradient
    }
}

fn project(linear: &Linear, input: &Strip, tape: &mut Tape) -> Strip {
    let inner = &mut tape.inners[linear.projection as usize];
    *inner = linear.inner(input);
    linear.forward(input, inner)
}

/// The gradient at `input`, from those at the `outputs` of its projections.
fn project_backward(stack: &[Linear], input: &Strip, outputs: &[Strip], tape: &Tape, sums: &mut Gradients) -> Strip {
    let (mut at_input, mut sum) = (input.room(input.height()), Sum::Overwrite);
    for (linear, at_output) in stack.iter().zip(outputs) {
        let inner = &tape.inners[linear.projection as usize];
        linear.backward([input, inner], at_output, (&mut at_input, replace(&mut sum, Sum::Add)), sums);
    }
    at_input
}
