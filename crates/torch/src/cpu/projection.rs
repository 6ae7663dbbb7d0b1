//! A frozen matrix with an adapter's pair beside it, forward and backward.

use std::mem::replace;

use troupe_kernels::{Isa, Pool, Strip, Sum, View, shared_gemm, strip_gemm};
use troupe_model::{LoraPair, Projection};

use super::partition::Partition;

pub(super) struct Linear<'a> {
    pub projection: Projection,
    isa: Isa,
    pool: &'a Pool,
    weight: View<'a>,
    bias: Option<&'a [f32]>,
    pair: Option<Pair<'a>>,
}

struct Pair<'a> {
    a: View<'a>,
    b: View<'a>,
    scale: f32,
}

impl<'a> Linear<'a> {
    /// `weight` comes with its number of inputs.
    pub fn new(
        partition: &'a Partition,
        projection: Projection,
        weight: (&'a [f32], usize),
        bias: Option<&'a [f32]>,
    ) -> Self {
        Self {
            projection,
            isa: partition.isa,
            pool: &partition.pool,
            weight: View::new(weight.0, weight.1),
            bias,
            pair: None,
        }
    }

    /// `flat` is the whole adapter.
    pub fn adapted(self, pair: &LoraPair, flat: &'a [f32], scale: f32) -> Self {
        let a = View::new(&flat[pair.a.clone()], pair.inputs);
        let b = View::new(&flat[pair.b.clone()], a.height());
        Self { pair: Some(Pair { a, b, scale }), ..self }
    }

    /// `scale · A · input`, which both directions need. Empty without a pair.
    pub fn inner(&self, input: &Strip) -> Strip {
        self.pair.as_ref().map(|pair| self.scaled(pair.a, input, pair.scale)).unwrap_or_default()
    }

    pub fn forward(&self, input: &Strip, inner: &Strip) -> Strip {
        let (mut output, mut sum) = (input.room(self.weight.height()), Sum::Overwrite);
        if let Some(pair) = &self.pair {
            strip_gemm(self.isa, pair.b, inner, (&mut output, replace(&mut sum, Sum::Add)));
        }
        shared_gemm(self.isa, self.pool, self.weight, input, (&mut output, sum));
        if let Some(bias) = self.bias {
            output.add_bias(bias);
        }
        output
    }

    /// From the gradient `at_output`, puts that `at_input`, and adds to the pair's.
    pub fn backward(
        &self,
        [input, inner]: [&Strip; 2],
        at_output: &Strip,
        (at_input, mut sum): (&mut Strip, Sum),
        sums: &mut Gradients,
    ) {
        if let Some(Pair { a, b, scale }) = self.pair {
            let at_inner = self.scaled(b.t(), at_output, scale);
            strip_gemm(self.isa, a.t(), &at_inner, (at_input, replace(&mut sum, Sum::Add)));
            let zeros = || [input, at_output].map(|side| Strip::zeros(side.height(), inner.height()));
            let [of_a, of_b] = sums.0[self.projection as usize].get_or_insert_with(zeros);
            strip_gemm(self.isa, input.view(), &Strip::of(at_inner.view().t()), (of_a, Sum::Add));
            strip_gemm(self.isa, at_output.view(), &Strip::of(inner.view().t()), (of_b, Sum::Add));
        }
        shared_gemm(self.isa, self.pool, self.weight.t(), at_output, (at_input, sum));
    }

    fn scaled(&self, matrix: View, input: &Strip, scale: f32) -> Strip {
        let mut product = input.room(matrix.height());
        strip_gemm(self.isa, matrix, input, (&mut product, Sum::Overwrite));
        product.scale(scale);
        product
    }
}

/// What some strips add to the gradients of one block's pairs: by projection, of `Aᵀ` and of `B`.
#[derive(Default)]
pub(super) struct Gradients([Option<[Strip; 2]>; Projection::ALL.len()]);

impl Gradients {
    /// Adds `shares` to `total`, which is flat like the adapter. `pairs` are the block's, in order.
    pub fn add_up<'a>(pool: &Pool, shares: &[Self], pairs: impl Iterator<Item = &'a LoraPair>, mut total: &mut [f32]) {
        let (mut parts, mut start) = (Vec::new(), 0);
        for pair in pairs {
            let (part, rest) = total[pair.a.start - start..].split_at_mut(pair.b.end - pair.a.start);
            parts.push((pair, part));
            (total, start) = (rest, pair.b.end);
        }
        // From the feed-forward's, which are the largest.
        pool.for_each(parts.into_iter().rev(), |(pair, part)| {
            let (a, b) = part.split_at_mut(pair.a.len());
            let parts = Vec::from_iter(shares.iter().filter_map(|share| share.0[pair.projection as usize].as_ref()));
            let Some(first) = parts.first() else { return };
            let [of_a, of_b] = [0, 1].map(|side| {
                let mut sum = first[side].blank(first[side].height());
                parts.iter().for_each(|part| sum += &part[side]);
                sum
            });
            of_a.view().t().add_to(a, pair.inputs);
            of_b.view().add_to(b, pair.b.len() / pair.outputs);
        });
    }
}
