//! Attention over the paged cache. Every index is worked out once a pass, so that no layer waits for the host.

use std::collections::BTreeMap;

use tch::{Device, Kind, Tensor};
use troupe_engine::{Span, visible};
use troupe_model::Architecture;

use crate::{
    attention::{ByLayer, additive_mask},
    block::Rotation,
    indices,
};

/// The most positions that one call of attention gathers from the cache, unless one span needs more.
pub(crate) const GATHERED_POSITIONS: usize = 1 << 16;

pub(super) struct PagedAttention {
    /// Where each token's key and value go.
    slots: Tensor,
    /// The slots to read and those to write, once the pass's own are stored.
    copies: Option<[Tensor; 2]>,
    scale: f64,
    pub views: ByLayer<View>,
}

/// What the layers of one kind see.
pub(super) struct View {
    pub rotation: Rotation,
    calls: Vec<Call>,
}

/// Consecutive spans of one length, which attend together.
struct Call {
    spans: i64,
    length: i64,
    /// For each span, the slots that it sees, padded with its last.
    slots: Tensor,
    mask: Tensor,
}

impl PagedAttention {
    /// `sources` is [`troupe_engine::Batch::copied_slots`].
    pub fn new(
        spans: &[&Span],
        sources: &BTreeMap<usize, usize>,
        architecture: &Architecture,
        options: (Kind, Device),
    ) -> Self {
        let device = options.1;
        let tokens = || spans.iter().flat_map(|&span| (span.start..end(span)).map(move |position| (span, position)));
        let positions = indices(tokens().map(|(_, position)| position), device);
        let view = |frequencies: &[f32], window| View {
            rotation: Rotation::new(&positions, frequencies),
            calls: calls(spans, window, architecture.heads / architecture.kv_heads, options),
        };
        Self {
            slots: indices(tokens().map(|(span, position)| span.slot(position)), device),
            copies: (!sources.is_empty())
                .then(|| [indices(sources.values().copied(), device), indices(sources.keys().copied(), device)]),
            scale: architecture.attention_scale().into(),
            views: ByLayer::new(architecture, view),
        }
    }

    /// Stores the keys and values in a layer's `cache`, makes the copies, and gives a row for each token.
    pub fn attend(&self, view: &View, mut cache: Tensor, [query, key, value]: [Tensor; 3]) -> Tensor {
        let kv_heads = key.size()[1];
        let mut cache = cache.index_copy_(0, &self.slots, &Tensor::stack(&[key, value], 1));
        if let Some([from, to]) = &self.copies {
            cache = cache.index_copy_(0, to, &cache.index_select(0, from));
        }
        let counts: Vec<_> = view.calls.iter().map(|call| call.spans * call.length).collect();
        let attend = |(Call { spans, length, slots, mask }, query): (&Call, Tensor)| {
            let seen = cache.index_select(0, slots).unflatten(0, [*spans, -1]).permute([2, 0, 3, 1, 4]);
            // A group's heads stand for further queries of their key-value head, which is then read once.
            let query =
                query.unflatten(0, [*spans, *length]).unflatten(2, [kv_heads, -1]).transpose(1, 2).flatten(2, 3);
            let (key, value) = (seen.get(0), seen.get(1));
            let mixed =
                Tensor::scaled_dot_product_attention(&query, &key, &value, Some(mask), 0.0, false, self.scale, false);
            mixed.unflatten(2, [*length, -1]).transpose(1, 2).reshape([spans * length, -1])
        };
        Tensor::cat(&view.calls.iter().zip(query.split_with_sizes(&counts, 0)).map(attend).collect::<Vec<_>>(), 0)
    }
}

fn end(span: &Span) -> usize {
    span.start + span.tokens.len()
}

fn calls(spans: &[&Span], window: Option<usize>, group: usize, (kind, device): (Kind, Device)) -> Vec<Call> {
    let first = |span: &Span| visible(span.start, window).start;
    let widest = |spans: &[&Span]| spans.iter().map(|span| end(span) - first(span)).max().unwrap_or(1);
    let call = |spans: &[&Span]| {
        let (width, length) = (widest(spans), spans[0].tokens.len());
        let slots =
            spans.iter().flat_map(|span| (first(span)..).take(width).map(|key| span.slot(key.min(end(span) - 1))));
        // Each query's own column, once for each head of its group.
        let own = spans.iter().flat_map(|span| (0..length * group).map(|row| span.start + row / group - first(span)));
        let own = indices(own, device).view([spans.len() as i64, 1, -1, 1]);
        let columns = Tensor::arange(width as i64, (Kind::Int64, device));
        let mut unseen = columns.gt_tensor(&own);
        if let Some(size) = window {
            unseen = unseen.logical_or(&columns.le_tensor(&(own - size as i64)));
        }
        Call {
            spans: spans.len() as i64,
            length: length as i64,
            slots: indices(slots, device),
            mask: additive_mask(&unseen, kind),
        }
    };
    let runs = spans.chunk_by(|a, b| a.tokens.len() == b.tokens.len());
    runs.flat_map(|run| run.chunks((GATHERED_POSITIONS / widest(run)).max(1))).map(call).collect()
}
