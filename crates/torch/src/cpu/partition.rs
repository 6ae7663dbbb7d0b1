//! Cuts a pass's tokens into strips, and those into shares for the threads to take.
//!
//! Both cuts depend on the tokens alone, so every sum has one order on any number of threads.

use std::{cell::RefCell, ops::Range, sync::Arc};

use tch::{Device, Kind, Tensor};
use troupe_kernels::{Isa, LANES, Pool, STRIP_TOKENS, Strip, View};

use super::memory::{floats, floats_mut};

/// Each share has its own copy of a block's gradient.
const MOST_SHARES: usize = 32;

/// As many threads as libtorch has, since libtorch is idle meanwhile. They outlive the pass: glibc may give a new
/// thread another heap, in which its strips would be faulted in again, while the last one's stayed resident.
fn pool() -> Arc<Pool> {
    thread_local!(static POOL: RefCell<Arc<Pool>> = RefCell::default());
    let threads = tch::get_num_threads().max(1) as usize;
    POOL.with_borrow_mut(|pool| {
        if pool.threads() != threads {
            // A system that has no thread to spare still has the caller's.
            *pool = Arc::new(Pool::new(threads).unwrap_or_default());
        }
        Arc::clone(pool)
    })
}

pub(super) struct Partition {
    pub isa: Isa,
    pub pool: Arc<Pool>,
    /// Each one's tokens.
    pub strips: Vec<Range<usize>>,
    /// Consecutive strips in a share.
    share: usize,
}

impl Partition {
    pub fn new(tokens: usize, isa: Isa) -> Self {
        let vectors = tokens.div_ceil(LANES);
        // An even number suits most machines, but narrower strips would wait for the weights.
        let count = vectors.div_ceil(STRIP_TOKENS / LANES).next_multiple_of(2).min(vectors.div_ceil(3));
        let share = count.div_ceil(MOST_SHARES).max(1);
        let edge = |index: usize| tokens.min(index * vectors / count * LANES);
        let strips = (0..count).map(|index| edge(index)..edge(index + 1)).collect();
        Self { isa, pool: pool(), strips, share }
    }

    /// Calls `each` with every strip's index and item.
    pub fn map<T: Send, U: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        each: impl Fn(usize, T) -> U + Sync,
    ) -> Vec<U> {
        self.map_with(&mut self.states(), items, |(), index, item| each(index, item))
    }

    /// Within an item of the pool's, maps `items` with `each`. Threads that are idle take some.
    pub fn spread<T: Send, U: Send>(&self, items: impl Iterator<Item = T>, each: impl Fn(T) -> U + Sync) -> Vec<U> {
        if self.pool.idle() == 0 { items.map(each).collect() } else { self.pool.offer(items, each) }
    }

    /// One for each share.
    pub fn states<S: Default>(&self) -> Vec<S> {
        self.strips.chunks(self.share).map(|_| S::default()).collect()
    }

    /// [`Self::map`], with the state of the strip's share too.
    pub fn map_with<S: Send, T: Send, U: Send>(
        &self,
        states: &mut [S],
        items: impl IntoIterator<Item = T>,
        each: impl Fn(&mut S, usize, T) -> U + Sync,
    ) -> Vec<U> {
        let mut items = items.into_iter().enumerate();
        let shares = states.iter_mut().map(|state| (state, items.by_ref().take(self.share).collect::<Vec<_>>()));
        let results = self.pool.map(shares, |(state, items)| {
            items.into_iter().map(|(index, item)| each(state, index, item)).collect::<Vec<_>>()
        });
        results.into_iter().flatten().collect()
    }

    /// A strip of some `tokens` of these `strips`, with zeros for each `None`.
    pub fn columns(&self, strips: &[&Strip], tokens: impl ExactSizeIterator<Item = Option<usize>>) -> Strip {
        let mut picked = Strip::zeros(strips[0].height(), tokens.len());
        let width = picked.width();
        for (column, token) in tokens.enumerate().filter_map(|(column, token)| Some((column, token?))) {
            let strip = self.strips.partition_point(|strip| strip.end <= token);
            let from = token - self.strips[strip].start;
            strips[strip].view().columns(from..from + 1).add_to(&mut picked[column..], width);
        }
        picked
    }

    /// A tensor with a row for each token, as strips.
    pub fn split(&self, rows: &Tensor) -> Vec<Strip> {
        let rows = rows.contiguous();
        let view = View::new(floats(&rows), rows.size()[1] as usize);
        self.map(&self.strips, |_, tokens| Strip::of(view.rows(tokens.clone()).t()))
    }

    /// The reverse.
    pub fn join(&self, strips: &[Strip]) -> Tensor {
        let (tokens, width) = (self.strips.last().map_or(0, |last| last.end), strips[0].height());
        let mut rows = Tensor::zeros([tokens as i64, width as i64], (Kind::Float, Device::Cpu));
        let mut rest = floats_mut(&mut rows);
        let parts = self.strips.iter().map(|tokens| rest.split_off_mut(..tokens.len() * width).unwrap_or_default());
        self.map(strips.iter().zip(parts), |_, (strip, part)| strip.view().t().add_to(part, width));
        rows
    }
}
