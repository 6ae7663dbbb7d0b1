//! The tokens that a block's second part runs on. In the last block, those are only the ones that are read.

use troupe_kernels::Strip;

use super::{layer::Tape, partition::Partition};

pub(super) struct Ending<'a> {
    whole: &'a Partition,
    /// Its strips are the second part's.
    pub partition: &'a Partition,
    /// Ascending. `None` is all.
    nodes: Option<&'a [usize]>,
}

impl<'a> Ending<'a> {
    /// `few` are some nodes, with their own partition.
    pub fn new(whole: &'a Partition, few: Option<(&'a [usize], &'a Partition)>) -> Self {
        Self { whole, partition: few.map_or(whole, |(_, partition)| partition), nodes: few.map(|(nodes, _)| nodes) }
    }

    /// Shows `run` the block's input and the mixed values, for each strip.
    pub fn with_inputs<T>(&self, tapes: &[Tape], run: impl FnOnce(Vec<[&Strip; 2]>) -> T) -> T {
        let Some(nodes) = self.nodes else { return run(tapes.iter().map(|it| [it.input(), &it.mixed]).collect()) };
        let inputs = self.gather(nodes, &Vec::from_iter(tapes.iter().map(Tape::input)));
        let mixed = self.gather(nodes, &Vec::from_iter(tapes.iter().map(|tape| &tape.mixed)));
        run(inputs.iter().zip(&mixed).map(<[_; 2]>::from).collect())
    }

    /// From strips of all the tokens to the second part's.
    pub fn narrow(&self, strips: Vec<Strip>) -> Vec<Strip> {
        self.nodes.map(|nodes| self.gather(nodes, &Vec::from_iter(&strips))).unwrap_or(strips)
    }

    /// The reverse, with zeros for the other tokens.
    pub fn widen(&self, strips: Vec<Strip>) -> Vec<Strip> {
        let Some(nodes) = self.nodes else { return strips };
        let strips = Vec::from_iter(&strips);
        self.whole.map(&self.whole.strips, |_, own| {
            let sources = own.clone().map(|node| nodes.binary_search(&node).ok());
            self.partition.columns(&strips, sources)
        })
    }

    fn gather(&self, nodes: &[usize], strips: &[&Strip]) -> Vec<Strip> {
        self.partition.map(&self.partition.strips, |_, own| {
            self.whole.columns(strips, nodes[own.clone()].iter().copied().map(Some))
        })
    }
}
