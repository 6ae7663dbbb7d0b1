//! The launches of one forward pass. It neither allocates, copies nor waits, so it can be recorded as a graph.

use troupe_model::Architecture;

use super::{
    plan::{Inputs, Sizes},
    scratch::Scratch,
};
use crate::{
    Address, Attention, Frame, Grid, Kernels, Linear, Matrix, Mixer, Output, Packing, Pair, Result, View, Weights,
    launch::{THREADS, real},
    padded_head,
};

/// A stack's output, and the adapter's term for it or 0. Whatever reads them adds them.
type Projected = [Address; 2];

/// What the last frame adds to the residual stream, and the norm that it goes through first.
type Branch = [Address; 3];

pub(super) struct Pass<'a> {
    pub main: &'a Kernels,
    pub side: &'a Kernels,
    pub weights: &'a Weights,
    pub packing: &'a Packing,
    pub scratch: &'a Scratch,
    pub sizes: Sizes,
    pub inputs: Inputs,
}

impl Pass<'_> {
    pub fn run(&self) -> Result<()> {
        let &Self { main, weights, scratch, sizes: Sizes { tokens, rows, .. }, inputs, .. } = self;
        let Architecture { vocab, hidden, ref variant, .. } = weights.architecture;
        main.embed(tokens, [scratch.residual, weights.embedding, inputs.ids])?;
        for kind in 0..=usize::from(variant.window.is_some()) {
            main.angles(tokens, [scratch.angles[kind], inputs.positions, scratch.frequencies[kind]])?;
        }
        let mut branch = [0; 3];
        for (index, layer) in weights.layers.iter().enumerate() {
            let (frame, mixer) = &layer.mixer;
            branch = self.around(frame, branch, |projected| match mixer {
                Mixer::Attention(attention) => self.attend(index, attention, projected),
            })?;
            branch = self
                .around(&layer.feed_forward, branch, |[both, term]| main.gate(tokens, [scratch.inner, both, term]))?;
        }
        if rows == 0 {
            return Ok(());
        }
        let [branch, term, norm] = branch;
        main.add_norm(
            rows,
            [scratch.normed, 0, scratch.residual, branch, term, norm, weights.final_norm, inputs.rows],
        )?;
        // In float32, as the learner scores them: bfloat16 would round logits to eighths, and tie the best tokens.
        let (states, head) = (View::new(scratch.normed, [rows, hidden]), View::new(weights.head, [vocab, hidden]));
        main.stream.product(Output::Float(scratch.logits, main.logit_stride()), states, head.t(), 1.0)
    }

    /// Adds the last branch to the residual stream, and runs `frame` on the sum. `inside` writes what the outlet takes.
    fn around(
        &self,
        frame: &Frame,
        [branch, term, norm]: Branch,
        inside: impl FnOnce(Projected) -> Result<()>,
    ) -> Result<Branch> {
        let Scratch { residual, normed, inner, .. } = *self.scratch;
        self.main.add_norm(self.sizes.tokens, [normed, residual, residual, branch, term, norm, frame.input_norm, 0])?;
        inside(self.project(&frame.inlet, normed)?)?;
        self.project(&frame.outlet, inner).map(|[branch, term]| [branch, term, frame.output_norm])
    }

    fn project(&self, linear: &Linear, input: Address) -> Result<Projected> {
        let (main, side, tokens) = (&self.main.stream, &self.side.stream, self.sizes.tokens);
        let (&Linear { outputs, inputs, .. }, [output, term]) = (linear, self.scratch.projected);
        let pair = self.packing.pair(linear.layer, linear.stack);
        if let Some(pair) = pair {
            // Its two small products take about as long as the frozen one, and leave most of the GPU to that.
            side.follow(main)?;
            self.adapt(linear, pair, input)?;
        }
        match linear.matrix {
            Matrix::Dense(matrix) => {
                let (input, matrix) = (View::new(input, [tokens, inputs]), View::new(matrix, [outputs, inputs]));
                main.product(Output::Write(View::new(output, [tokens, outputs])), input, matrix.t(), 1.0)?;
            }
            Matrix::Nf4([codes, scales]) => {
                let words = [output, input, codes, scales, tokens as u64, outputs as u64, inputs as u64];
                main.launch("multiply_nf4", Grid(outputs.div_ceil(64), tokens.div_ceil(64), 256), &words)?;
            }
        }
        pair.map_or(Ok([output, 0]), |_| main.follow(side).map(|()| [output, term]))
    }

    fn adapt(
        &self,
        &Linear { outputs, inputs, .. }: &Linear,
        Pair { a, b, ranks, .. }: Pair,
        input: Address,
    ) -> Result<()> {
        let (stream, tiles, Scratch { low_rank, projected: [_, term], .. }) =
            (&self.side.stream, self.inputs.tiles, self.scratch);
        let words = [*low_rank, input, tiles, a as u64, inputs as u64, real(self.packing.scale)];
        stream.launch("adapt_down", Grid(self.sizes.tiles, ranks / 16, 32 * inputs.div_ceil(128).min(16)), &words)?;
        let threads = outputs.next_multiple_of(32).min(THREADS);
        let words = [*term, *low_rank, tiles, b as u64, ranks as u64, outputs as u64];
        stream.launch("adapt_up", Grid(self.sizes.tiles, outputs.div_ceil(threads), threads), &words)
    }

    fn attend(&self, layer: usize, attention: &Attention, [stacked, term]: Projected) -> Result<()> {
        let &Self { main, weights: Weights { architecture, .. }, scratch, sizes, inputs, .. } = self;
        let Architecture { heads, kv_heads, head_dim, .. } = *architecture;
        let ([keys, values], head) = (scratch.cache(layer), padded_head(architecture));
        let source = (attention, [stacked, scratch.angles[usize::from(attention.window.is_some())]]);
        main.on_heads("store_heads", sizes.tokens, source, &[term, scratch.queries, keys, values, inputs.slots])?;
        main.stream.launch("copy_slots", Grid(sizes.copies, kv_heads, head), &[keys, values, inputs.copies])?;

        let Inputs { plan, tasks, positions, parts, .. } = inputs;
        let addresses = [scratch.inner, scratch.partial, scratch.queries, keys, values, plan, tasks, positions, parts];
        let window = attention.window.unwrap_or(usize::MAX).min(1 << 30);
        let numbers = [(heads / kv_heads) as u64, head_dim as u64, window as u64, real(architecture.attention_scale())];
        main.stream.launch("attend", Grid(sizes.attention, kv_heads, 128), &[&addresses[..], &numbers].concat())?;
        let words = [scratch.inner, scratch.partial, parts, head_dim as u64];
        main.stream.launch("merge", Grid(sizes.tokens, heads, head), &words)
    }
}
