//! The blocks, forward and backward.

use tch::Tensor;
use troupe_cuda::{Address, Frame, Layer, Mixer};
use troupe_model::Architecture;

use super::{
    Tuned, address,
    attention::{Attended, TreeAttention},
    optional,
    projection::{Projected, Projections},
    queued,
};
use crate::{Adapter, Backward, PrefixTree, send};

/// The residual stream, and a branch that is yet to join it, with that branch's norm. The next norm adds them.
struct Flow {
    residual: Tensor,
    branch: Option<(Tensor, Address)>,
}

/// What a frame keeps for its gradient.
struct Tape {
    /// The residual stream that it read.
    residual: Tensor,
    inlet: Projected,
    /// The inlet's output.
    wide: Tensor,
    outlet: Projected,
    /// The outlet's output, if that has a norm.
    branch: Option<Tensor>,
}

struct LayerTape {
    mixer: Tape,
    attended: Attended,
    feed_forward: Tape,
}

/// What is kept of a layer.
enum Kept {
    Tape(Box<LayerTape>),
    /// The residual stream before it, from which it is run again.
    Input(Tensor),
}

pub(crate) struct Pass<'a> {
    tuned: &'a Tuned,
    tree: &'a PrefixTree,
    projections: Projections<'a>,
    attention: TreeAttention<'a>,
    /// `None` if no gradient is wanted.
    backward: Option<Backward>,
    kept: Vec<Kept>,
}

impl<'a> Pass<'a> {
    pub fn new(tuned: &'a Tuned, tree: &'a PrefixTree, adapter: Option<&Adapter>, backward: Option<Backward>) -> Self {
        let projections = Projections::new(tuned, adapter, backward.unwrap_or_default());
        Self { tuned, tree, projections, attention: TreeAttention::new(tuned, tree), backward, kept: Vec::new() }
    }

    /// The residual stream after the last block.
    pub fn forward(&mut self) -> Tensor {
        let Tuned { kernels, weights, options: (_, device), .. } = self.tuned;
        let ids = send(&self.tree.nodes.iter().map(|node| node.id as i32).collect::<Vec<_>>(), *device);
        let mut flow = Flow { residual: self.tuned.float(self.rows()), branch: None };
        queued(kernels.embed(self.tree.tokens(), [address(&flow.residual), weights.embedding, address(&ids)]));
        for layer in &weights.layers {
            let tape;
            (flow, tape) = self.layer(layer, flow, true);
            self.kept.extend(self.backward.map(|Backward { checkpointing, .. }| match checkpointing {
                true => Kept::Input(tape.mixer.residual),
                false => Kept::Tape(Box::new(tape)),
            }));
        }
        self.join(flow, None)
    }

    /// The adapter's flat gradient, from `upstream`, which is that of what [`Self::forward`] gave.
    pub fn backward(mut self, upstream: Tensor) -> Tensor {
        let (kernels, tokens, upstream) = (&self.tuned.kernels, self.tree.tokens(), upstream.contiguous());
        for (layer, kept) in self.tuned.weights.layers.iter().zip(std::mem::take(&mut self.kept)).rev() {
            let LayerTape { mixer, attended, feed_forward } = match kept {
                Kept::Tape(tape) => *tape,
                Kept::Input(residual) => self.layer(layer, Flow { residual, branch: None }, false).1,
            };
            self.frame_backward(&layer.feed_forward, feed_forward, &upstream, |both, inner| {
                queued(kernels.gate_backward(tokens, [address(&both), address(&inner)]));
                both
            });
            let (frame, Mixer::Attention(attention)) = &layer.mixer;
            self.frame_backward(frame, mixer, &upstream, |stacked, inner| {
                self.attention.backward((frame.inlet.layer, attention), &stacked, &attended, &inner)
            });
        }
        self.projections.gradient()
    }

    /// Without `output`, only the tape is of use.
    fn layer(&self, layer: &Layer, flow: Flow, output: bool) -> (Flow, LayerTape) {
        let (frame, Mixer::Attention(attention)) = &layer.mixer;
        let (flow, mixer, attended) =
            self.frame(frame, flow, true, |stacked| self.attention.forward((frame.inlet.layer, attention), stacked));
        let (flow, feed_forward, ()) = self.frame(&layer.feed_forward, flow, output, |both| {
            let inner = self.tuned.narrow([self.tree.tokens(), layer.feed_forward.outlet.inputs]);
            queued(self.tuned.kernels.gate(self.tree.tokens(), [address(&inner), address(both), 0]));
            (inner, ())
        });
        (flow, LayerTape { mixer, attended, feed_forward })
    }

    /// `inside` takes the inlet's output, and gives the outlet's input and what else it keeps.
    fn frame<T>(
        &self,
        frame: &Frame,
        flow: Flow,
        output: bool,
        inside: impl FnOnce(&Tensor) -> (Tensor, T),
    ) -> (Flow, Tape, T) {
        let normed = self.tuned.narrow(self.rows());
        let residual = self.join(flow, Some((&normed, frame.input_norm)));
        let inlet = self.projections.begin(&frame.inlet, normed);
        let wide = self.projections.output(&frame.inlet, &inlet);
        let (inner, own) = inside(&wide);
        let outlet = self.projections.begin(&frame.outlet, inner);
        let has_norm = frame.output_norm != 0;
        let branch = (output || has_norm).then(|| self.projections.output(&frame.outlet, &outlet));
        let kept_branch = branch.as_ref().filter(|_| has_norm).map(Tensor::shallow_clone);
        let flow =
            Flow { residual: residual.shallow_clone(), branch: branch.map(|branch| (branch, frame.output_norm)) };
        (flow, Tape { residual, inlet, wide, outlet, branch: kept_branch }, own)
    }

    /// Adds to `upstream` what passes back through `frame`. `inside` takes the inlet's output and the gradient at the
    /// outlet's input, and gives that at the inlet's output.
    fn frame_backward(
        &self,
        frame: &Frame,
        tape: Tape,
        upstream: &Tensor,
        inside: impl FnOnce(Tensor, Tensor) -> Tensor,
    ) {
        let (kernels, tokens, branch) = (&self.tuned.kernels, self.tree.tokens(), self.tuned.narrow(self.rows()));
        let entering = [address(&branch), address(upstream), optional(tape.branch.as_ref()), frame.output_norm];
        queued(kernels.enter_branch(tokens, entering));
        let wide = inside(tape.wide, self.projections.backward(&frame.outlet, tape.outlet, &branch));
        let normed = self.projections.backward(&frame.inlet, tape.inlet, &wide);
        let leaving = [address(upstream), address(&normed), address(&tape.residual), frame.input_norm];
        queued(kernels.leave_branch(tokens, leaving));
    }

    /// The residual stream with its branch. Its norm under a weight goes to `normed`, if that is wanted.
    fn join(&self, Flow { residual, branch }: Flow, normed: Option<(&Tensor, Address)>) -> Tensor {
        let sum = branch.as_ref().map(|_| self.tuned.float(self.rows()));
        let (added, own_norm) = branch.as_ref().map_or((0, 0), |(branch, norm)| (address(branch), *norm));
        let (normed, weight) = normed.map_or((0, 0), |(normed, weight)| (address(normed), weight));
        let addresses = [normed, optional(sum.as_ref()), address(&residual), added, 0, own_norm, weight, 0];
        queued(self.tuned.kernels.add_norm(self.tree.tokens(), addresses));
        sum.unwrap_or(residual)
    }

    fn rows(&self) -> [usize; 2] {
        let Architecture { hidden, .. } = self.tuned.weights.architecture;
        [self.tree.tokens(), hidden]
    }
}
