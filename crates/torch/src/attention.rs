//! Attention over a prefix tree.
//!
//! The tree is cut into segments of consecutive nodes, and each attends to its ancestors' keys and its own.
//! Siblings' tokens are thus mostly never compared, and no mask spans the whole tree.

use std::ops::Range;

use tch::{Device, Tensor};
use troupe_model::Architecture;

use crate::{PrefixTree, indices};

/// A segment ends at the first branch after this many nodes...
const MIN_SEGMENT: usize = 64;
/// ...or else here.
const MAX_SEGMENT: usize = 256;

/// What every layer's attention over one tree has in common.
pub(crate) struct TreeAttention {
    head_dim: i64,
    cos: Tensor,
    /// Negated in the first half, to rotate without a second product.
    sin: Tensor,
    /// Every segment's keys, one segment after another.
    keys: Tensor,
    query_counts: Vec<i64>,
    key_counts: Vec<i64>,
    masks: Vec<Tensor>,
}

impl TreeAttention {
    pub fn new(tree: &PrefixTree, architecture: &Architecture, device: Device) -> Self {
        let (mut all_keys, mut query_counts, mut key_counts, mut masks) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for queries in segments(tree) {
            let keys = tree.keys(queries.clone());
            let row = |query| keys.iter().map(move |&key| if tree.sees(query, key) { 0.0 } else { f32::NEG_INFINITY });
            let mask: Vec<f32> = queries.clone().flat_map(row).collect();
            masks.push(Tensor::from_slice(&mask).view([-1, keys.len() as i64]).to(device));
            query_counts.push(queries.len() as i64);
            key_counts.push(keys.len() as i64);
            all_keys.extend(keys);
        }
        let positions: Vec<f32> = tree.nodes.iter().map(|node| node.position as f32).collect();
        let angles = Tensor::from_slice(&positions).outer(&Tensor::from_slice(&architecture.rope_frequencies));
        let angles = angles.unsqueeze(1).to(device);
        let (cos, sin) = (angles.cos(), angles.sin());
        Self {
            head_dim: architecture.head_dim as i64,
            cos: Tensor::cat(&[&cos, &cos], -1),
            sin: Tensor::cat(&[&-&sin, &sin], -1),
            keys: indices(all_keys, device),
            query_counts,
            key_counts,
            masks,
        }
    }

    /// Takes and gives a row for each node, with the heads side by side.
    pub fn attend(&self, query: &Tensor, key: &Tensor, value: &Tensor) -> Tensor {
        let heads = |rows: &Tensor| rows.unflatten(1, [-1, self.head_dim]);
        let rotate = |heads: Tensor| (&heads * &self.cos).addcmul(&heads.roll([self.head_dim / 2], [-1]), &self.sin);
        // One gather and one split, whose gradients are one pass each; a slice a segment would cost a pass each.
        let gather = |heads: Tensor| heads.index_select(0, &self.keys).split_with_sizes(&self.key_counts, 0);
        let queries = rotate(heads(query)).split_with_sizes(&self.query_counts, 0);
        let (keys, values) = (gather(rotate(heads(key))), gather(heads(value)));

        let attend = |(segment, mask)| {
            let [query, key, value] = [&queries, &keys, &values]
                .map(|parts: &Vec<Tensor>| Tensor::unsqueeze(&parts[segment], 0).transpose(1, 2));
            let mixed = Tensor::scaled_dot_product_attention(&query, &key, &value, Some(mask), 0.0, false, None, true);
            mixed.transpose(1, 2).squeeze_dim(0)
        };
        Tensor::cat(&self.masks.iter().enumerate().map(attend).collect::<Vec<_>>(), 0).flatten(1, 2)
    }
}

fn segments(tree: &PrefixTree) -> Vec<Range<usize>> {
    let (mut segments, mut start) = (Vec::new(), 0);
    for index in 1..=tree.tokens() {
        let ends = tree
            .nodes
            .get(index)
            .is_none_or(|node| index - start >= if node.parent == Some(index - 1) { MAX_SEGMENT } else { MIN_SEGMENT });
        if ends {
            segments.push(start..index);
            start = index;
        }
    }
    segments
}
