//! Attention over a whole prefix tree, in one call a layer.
//!
//! The tree is cut into unbranched chains, and each has its ancestors' keys before its own. A causal mask that is
//! aligned to the last key then says all that there is to say. Those copies are made again for the gradient, not kept.

use tch::{Tensor, with_grad};
use troupe_cuda::{Attention, Copies, padded_head};
use troupe_model::Architecture;

use super::{Tuned, address, queued};
use crate::{
    PrefixTree,
    attention::{ByLayer, View},
    send, unbound,
};

/// All that a fused kernel gave, or `None` if the layer took masks.
pub(super) type Attended = Option<[Tensor; 4]>;

/// A layer's index, and its weights.
type Layer<'a> = (usize, &'a Attention);

/// The rows that each node's key and value go to.
struct Spread {
    starts: Tensor,
    rows: Tensor,
    count: usize,
    repeats: usize,
}

impl Spread {
    /// `nodes` has the node of each row.
    fn new(tuned: &Tuned, tokens: usize, nodes: &[usize], repeats: usize) -> Self {
        let mut rows: Vec<i32> = (0..nodes.len() as i32).collect();
        rows.sort_by_key(|&row| nodes[row as usize]);
        let start = |node| rows.partition_point(|&row| nodes[row as usize] < node) as i32;
        let [starts, rows] =
            [&(0..=tokens).map(start).collect(), &rows].map(|list: &Vec<_>| send(list, tuned.options.1));
        Self { starts, rows, count: nodes.len(), repeats }
    }

    fn copies(&self) -> Copies {
        Copies { starts: address(&self.starts), rows: address(&self.rows), repeats: self.repeats }
    }
}

pub(super) struct TreeAttention<'a> {
    tuned: &'a Tuned,
    tokens: usize,
    angles: ByLayer<Tensor>,
    spread: Spread,
    /// Of the chains' queries and of their keys, like the next.
    starts: [Tensor; 2],
    longest: [usize; 2],
    /// For sliding layers before Ampere, where the fused kernel's gradient ignores a window that hides any key.
    masked: Option<(Spread, ByLayer<View>)>,
}

impl<'a> TreeAttention<'a> {
    pub fn new(tuned: &'a Tuned, tree: &PrefixTree) -> Self {
        let (architecture, device, tokens) = (&tuned.weights.architecture, tuned.options.1, tree.tokens());
        let positions = send(&tree.nodes.iter().map(|node| node.position as i32).collect::<Vec<_>>(), device);
        let angles = ByLayer::new(architecture, |frequencies, _| {
            let angles = tuned.float([tokens, architecture.head_dim]);
            queued(tuned.kernels.angles(tokens, [&angles, &positions, &send(frequencies, device)].map(address)));
            angles
        });
        let chains = tree.chains();
        let keys: Vec<_> = chains.iter().map(|chain| tree.keys(chain.clone())).collect();
        let lengths: [Vec<_>; 2] =
            [chains.iter().map(|chain| chain.len()).collect(), keys.iter().map(Vec::len).collect()];
        let starts = lengths.each_ref().map(|lengths| {
            let ends = lengths.iter().scan(0, |end, &length| {
                *end += length as i32;
                Some(*end)
            });
            send(&[0].into_iter().chain(ends).collect::<Vec<_>>(), device)
        });
        let longest = lengths.map(|lengths| lengths.into_iter().max().unwrap_or(0));
        let repeats = if tuned.flash { 1 } else { architecture.heads / architecture.kv_heads };
        let hides = architecture.variant.window.as_ref().is_some_and(|window| window.size < longest[1]);
        let masked = (hides && !tuned.flash).then(|| {
            (
                Spread::new(tuned, tokens, &(0..tokens).collect::<Vec<_>>(), 1),
                View::all(tree, architecture, tuned.options),
            )
        });
        Self {
            tuned,
            tokens,
            angles,
            spread: Spread::new(tuned, tokens, &keys.concat(), repeats),
            starts,
            longest,
            masked,
        }
    }

    /// From the stacked projection to a row for each node.
    pub fn forward(&self, layer: Layer, stacked: &Tensor) -> (Tensor, Attended) {
        let heads = self.heads(layer, stacked);
        let (mixed, attended) = match self.route(layer) {
            (_, Some(view)) => (view.attend(heads), None),
            (_, None) => {
                let outputs = unbound::attend(&heads, &self.chains(layer));
                (outputs[0].shallow_clone(), Some(outputs))
            }
        };
        let Architecture { heads, head_dim, .. } = self.tuned.weights.architecture;
        let unpadded = mixed.reshape([self.tokens as i64, heads as i64, -1]).narrow(2, 0, head_dim as i64);
        (unpadded.contiguous().view([self.tokens as i64, -1]), attended)
    }

    /// The gradient at `stacked`, from `upstream` at those rows.
    pub fn backward(&self, layer: Layer, stacked: &Tensor, attended: &Attended, upstream: &Tensor) -> Tensor {
        let (architecture, heads) = (&self.tuned.weights.architecture, self.heads(layer, stacked));
        let mut upstream = upstream.view([self.tokens as i64, -1, architecture.head_dim as i64]);
        if let padding @ 1.. = padded_head(architecture) - architecture.head_dim {
            upstream = upstream.constant_pad_nd([0, padding as i64]);
        }
        let (spread, view) = self.route(layer);
        let gradients = match (attended, view) {
            (Some(outputs), _) => unbound::attend_backward(&heads, outputs, &upstream, &self.chains(layer)).into(),
            (None, view) => with_grad(|| {
                let leaves = heads.map(|heads| heads.set_requires_grad(true));
                let mixed = view.expect("it took masks").attend(leaves.each_ref().map(Tensor::shallow_clone));
                Tensor::run_backward(&[(mixed * upstream.flatten(1, 2)).sum(None)], &leaves, false, false)
            }),
        };
        let [query, key, value] = std::array::from_fn(|index| gradients[index].contiguous());
        let downstream = stacked.empty_like();
        let (source, to) =
            ((layer.1, [stacked, self.angles.get(layer.0)].map(address)), [&query, &key, &value, &downstream]);
        queued(self.tuned.kernels.gather_heads(self.tokens, source, spread.copies(), to.map(address)));
        downstream
    }

    /// The queries, keys and values by row and head.
    fn heads(&self, layer: Layer, stacked: &Tensor) -> [Tensor; 3] {
        let (architecture, spread) = (&self.tuned.weights.architecture, self.route(layer).0);
        let shared = [spread.count, architecture.kv_heads * spread.repeats];
        let heads = [[self.tokens, architecture.heads], shared, shared]
            .map(|[rows, heads]| self.tuned.narrow([rows, heads, padded_head(architecture)]));
        let source = (layer.1, [stacked, self.angles.get(layer.0)].map(address));
        queued(self.tuned.kernels.spread_heads(self.tokens, source, spread.copies(), heads.each_ref().map(address)));
        heads
    }

    /// Where a layer's keys go, and its masks if it takes any.
    fn route(&self, (index, attention): Layer) -> (&Spread, Option<&View>) {
        match self.masked.as_ref().filter(|_| attention.window.is_some()) {
            Some((spread, views)) => (spread, Some(views.get(index))),
            None => (&self.spread, None),
        }
    }

    fn chains(&self, (_, attention): Layer) -> unbound::Chains<'_> {
        unbound::Chains {
            query_starts: (&self.starts[0]).into(),
            key_starts: (&self.starts[1]).into(),
            most_queries: self.longest[0] as i64,
            most_keys: self.longest[1] as i64,
            window: attention.window.filter(|&size| size < self.longest[1]).unwrap_or(0) as i64,
            scale: self.tuned.weights.architecture.attention_scale().into(),
            flash: self.tuned.flash,
        }
    }
}
