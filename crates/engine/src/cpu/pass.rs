//! One forward pass.

use troupe_kernels::{self as kernels, Isa, Pool};
use troupe_model::{Architecture, Branch, EMBEDDING, Mixer, Rope, Stack, Table};

use super::{
    Token, Weights,
    attention::{Attention, Writes},
    delta::{self, Recurrent, Run, StateCache},
    kv_cache::KvCache,
    linear::{Linear, Scratch},
    rows::Rows,
};

/// Buffers that passes reuse, each with a row for every token.
#[derive(Default)]
pub(super) struct Activations {
    residual: Rows,
    /// For each kind of mixer.
    rotations: Vec<Rows>,
    /// What the projections before a core give.
    parts: [Rows; 4],
    layer_inputs: [Rows; 1],
    /// An output that is normalized before it joins the residual stream.
    branch: [Rows; 1],
    /// By head, then by token.
    mixed: Vec<f32>,
    pub logits: Rows,
    scratch: Scratch,
}

impl Activations {
    /// Leaves only these `rows` of whatever goes from one branch to the next.
    fn retain(&mut self, rows: &[usize]) {
        let carried = self.rotations.iter_mut().chain(&mut self.layer_inputs).chain([&mut self.residual]);
        carried.for_each(|it| it.retain(rows));
    }
}

/// Writes the row of an input that has the given index.
type RowWriter<'a> = Box<dyn Fn(usize, &mut [f32]) + Sync + 'a>;

pub(super) struct Pass<'a> {
    pub isa: Isa,
    pub pool: &'a Pool,
    pub weights: &'a Weights,
    pub tokens: &'a [Token<'a>],
    pub runs: &'a [Run],
    pub writes: &'a Writes<'a>,
}

impl Pass<'_> {
    /// Leaves the logits after the `wanted` rows in `activations`.
    pub fn run(
        &self,
        (cache, states): (&mut KvCache, &mut StateCache),
        wanted: &[usize],
        activations: &mut Activations,
    ) {
        let (&Self { isa, pool, weights, .. }, architecture) = (self, self.architecture());
        self.embed(activations);
        let layers = architecture.layers.iter().enumerate();
        let branches = layers.flat_map(|(index, _)| architecture.branches().iter().map(move |&branch| (index, branch)));
        let branches = Vec::from_iter(branches);
        let stores =
            |&(index, branch): &(usize, _)| branch == Branch::Mixer && architecture.layers[index].lender.is_none();
        let (for_all, for_wanted) = branches.split_at(branches.iter().rposition(stores).map_or(0, |last| last + 1));
        for_all.iter().for_each(|&at| self.branch(at, (cache, states), activations));

        // Later tokens read nothing more of these, so only the wanted ones go on.
        let mut rows = wanted.to_vec();
        rows.sort_unstable();
        activations.retain(&rows);
        let tokens = Vec::from_iter(rows.iter().map(|&row| self.tokens[row]));
        let rest = Pass { tokens: &tokens, runs: &[], ..*self };
        if !rows.is_empty() {
            for_wanted.iter().for_each(|&at| rest.branch(at, (cache, states), activations));
        }

        let Activations { residual, logits, scratch, .. } = activations;
        rest.linear(scratch).head(wanted.len(), logits, |row, out| {
            self.norm(residual.row(rows.partition_point(|&it| it < wanted[row])), &weights.final_norm, out);
        });
        if let Some(cap) = architecture.variant.logit_cap {
            pool.for_each(logits.values_mut().chunks_mut(1 << 14), |logits| kernels::soft_cap(isa, logits, cap));
        }
    }

    /// Adds one branch of a layer to the residual stream.
    fn branch(
        &self,
        (index, branch): (usize, Branch),
        caches: (&mut KvCache, &mut StateCache),
        activations: &mut Activations,
    ) {
        let (&Self { isa, pool, weights, .. }, architecture) = (self, self.architecture());
        let Activations { residual, rotations, parts, layer_inputs, branch: output, mixed, scratch, .. } = activations;
        let (layer, tables, mut linear) = (&architecture.layers[index], &weights.tables[index], self.linear(scratch));
        let ([inlet, outlet], weight) = (branch.stacks(), branch.input_norm().map(|norm| &tables[norm]));
        linear.write(index, inlet, parts, |row, out| match weight {
            Some(weight) => self.norm(residual.row(row), weight, out),
            None => out.copy_from_slice(residual.row(row)),
        });
        let (parts, inputs) = (&*parts, &layer_inputs[0]);
        let gate = |row, by: &[f32], out: &mut [f32]| {
            kernels::gate(isa, architecture.variant.activation, parts[0].row(row), by, out);
        };
        let core: RowWriter = match branch {
            Branch::Mixer => self.mix(index, caches, parts, &rotations[layer.kind], mixed),
            Branch::FeedForward => Box::new(|row, out| gate(row, parts[1].row(row), out)),
            Branch::Input => Box::new(|row, out| gate(row, &inputs.row(row)[layer.place * out.len()..], out)),
        };
        if let Some(weight) = tables.get(branch.output_norm()) {
            linear.write(index, outlet, output, core);
            residual.update(pool, |row, sums| {
                let mut normed = vec![0.0; architecture.hidden];
                self.norm(output[0].row(row), weight, &mut normed);
                sums.iter_mut().zip(&normed).for_each(|(sum, value)| *sum += value);
            });
        } else {
            linear.add(index, outlet, residual, core);
        }
        if let Some(scalar) = tables.get(Table::Scalar).filter(|_| architecture.branches().last() == Some(&branch)) {
            residual.update(pool, |_, row| row.iter_mut().for_each(|value| *value *= scalar[0]));
        }
    }

    fn linear<'l>(&'l self, scratch: &'l mut Scratch) -> Linear<'l> {
        Linear { isa: self.isa, pool: self.pool, weights: self.weights, tokens: self.tokens, scratch }
    }

    fn architecture(&self) -> &Architecture {
        self.weights.model.architecture()
    }

    fn norm(&self, input: &[f32], weight: &[f32], out: &mut [f32]) {
        kernels::rms_norm(self.isa, input, weight, self.architecture().norm_epsilon, out);
    }

    /// Writes what each token brings with it.
    fn embed(&self, Activations { residual, rotations, layer_inputs, scratch, .. }: &mut Activations) {
        rotations.resize_with(self.architecture().mixers.len(), Rows::default);
        for (mixer, out) in self.architecture().mixers.iter().zip(rotations) {
            mixer.attention().into_iter().for_each(|attention| self.write_rotations(&attention.rope, out));
        }
        let (Weights { model, tables, .. }, Architecture { hidden, variant, .. }) = (self.weights, self.architecture());
        residual.write(self.pool, [self.tokens.len(), *hidden], |row, out| {
            model.read_row(EMBEDDING, self.tokens[row].id as usize, out);
            if let Some(scale) = variant.embedding_scale {
                out.iter_mut().for_each(|value| *value *= scale);
            }
        });
        let Some((inputs, table)) = variant.layer_inputs.zip(self.weights.layer_inputs.as_ref()) else { return };
        let ([before, after, of_table], weight) = (inputs.scales(*hidden), &tables[0][Table::LayerInputs]);
        self.linear(scratch).write(0, Stack::LayerInputs, layer_inputs, |row, out| {
            out.iter_mut().zip(residual.row(row)).for_each(|(out, value)| *out = value * before);
        });
        layer_inputs[0].update(self.pool, |index, row| {
            let (own, mut normed) = (table.rows([self.tokens[index].id]).to_f32(), vec![0.0; inputs.width]);
            for (input, own) in row.chunks_mut(inputs.width).zip(own.chunks(inputs.width)) {
                self.norm(input, weight, &mut normed);
                for ((input, normed), own) in input.iter_mut().zip(&normed).zip(own) {
                    *input = normed * after + own * of_table;
                }
            }
        });
    }

    /// Runs the mixer of `layer`, and gives what writes one token's heads side by side.
    fn mix<'m>(
        &'m self,
        layer: usize,
        (cache, states): (&mut KvCache, &mut StateCache),
        parts: &'m [Rows],
        rotations: &'m Rows,
        mixed: &'m mut Vec<f32>,
    ) -> RowWriter<'m> {
        let (&Self { isa, pool, tokens, .. }, architecture) = (self, self.architecture());
        let (tables, epsilon) = (&self.weights.tables[layer], architecture.norm_epsilon);
        let gather = move |mixed: &[f32], heads: usize, row: usize, out: &mut [f32]| {
            let width = out.len() / heads;
            for (out, head) in out.chunks_mut(width).zip(mixed.chunks(tokens.len() * width)) {
                out.copy_from_slice(&head[row * width..][..width]);
            }
        };
        match architecture.mixer(layer) {
            Mixer::Attention(shape) => {
                let attention = Attention { isa, pool, layer, shape, tables, epsilon, tokens, rotations };
                if architecture.cached(layer).is_some() {
                    attention.store(cache, [&parts[1], &parts[2]], self.writes);
                }
                attention.attend(cache, &parts[0], mixed);
                Box::new(move |row, out| {
                    gather(mixed, shape.kv_heads, row, out);
                    attention.open(parts[0].row(row), out);
                })
            }
            Mixer::Delta(shape) => {
                let offset = delta::state_before(architecture, layer);
                Recurrent { isa, pool, shape, tables, epsilon, offset }.mix(states, self.runs, parts, mixed);
                Box::new(move |row, out| gather(mixed, shape.key_heads, row, out))
            }
        }
    }

    /// For each token, the cosines of its position's angles and then their sines.
    fn write_rotations(&self, Rope { frequencies, gain }: &Rope, out: &mut Rows) {
        out.write(self.pool, [self.tokens.len(), 2 * frequencies.len()], |index, row| {
            let (cos, sin) = row.split_at_mut(frequencies.len());
            for ((cos, sin), frequency) in cos.iter_mut().zip(sin).zip(frequencies) {
                let (sine, cosine) = (self.tokens[index].position as f32 * frequency).sin_cos();
                (*sin, *cos) = (sine * gain, cosine * gain);
            }
        });
    }
}
