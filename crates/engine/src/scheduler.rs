//! Continuous batching: chooses the tokens of each forward pass, and touches no tensor.
//!
//! Running sequences go first, oldest first; waiting ones fill what is left of the pass. When the cache is full the
//! youngest sequence waits and is prefilled again later, so the oldest always advances.

use std::{collections::VecDeque, io, ops::Range};

use troupe_kernels::Pool;

use crate::{
    Draw, EngineError, Request, Vocabulary,
    backend::{AdapterId, BLOCK_TOKENS, Backend, Batch, BlockCopy, Span},
    prefix_cache::PrefixCache,
    sequence::Sequence,
};

/// The engine's work so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Forward passes.
    pub passes: u64,
    /// Tokens run through the model.
    pub computed_tokens: u64,
    /// Prompt tokens that came from the cache instead.
    pub reused_tokens: u64,
    /// Times that a sequence gave up its blocks to an older one.
    pub evictions: u64,
}

#[derive(Debug, Default)]
struct Plan {
    /// Indices into `running`, with the positions to run.
    spans: Vec<(usize, Range<usize>)>,
    copies: Vec<BlockCopy>,
    /// Indices into `running`, with the row of logits that each draws from.
    draws: Vec<(usize, usize)>,
    rows: usize,
    tokens: usize,
}

/// A sequence on its way to its next token.
struct Drawing<'a> {
    sequence: &'a mut Sequence,
    row: usize,
    mask: Option<Vec<u32>>,
    draw: Option<Draw>,
    /// Whether its reply has ended.
    ended: Result<bool, EngineError>,
}

pub(crate) struct Scheduler {
    vocabulary: Vocabulary,
    cache: PrefixCache,
    grammars: Pool,
    pass_tokens: usize,
    pass_rows: usize,
    /// Oldest first.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    pub counts: Counts,
}

impl Scheduler {
    pub fn new(vocabulary: Vocabulary, backend: &impl Backend) -> io::Result<Self> {
        Ok(Self {
            vocabulary,
            cache: PrefixCache::new(backend.blocks()),
            grammars: Pool::new(backend.grammar_threads())?,
            pass_tokens: backend.pass_tokens(),
            pass_rows: backend.pass_rows(),
            running: Vec::new(),
            waiting: VecDeque::new(),
            counts: Counts::default(),
        })
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn submit(&mut self, mut sequence: Sequence) {
        match self.check(&sequence.request).and_then(|()| sequence.force(&self.vocabulary)) {
            Ok(false) => self.waiting.push_back(sequence),
            ended => sequence.finish(ended.map(drop)),
        }
    }

    pub fn forget(&mut self, adapter: AdapterId) {
        self.cache.forget(adapter);
    }

    /// Runs one forward pass, and draws a token for every sequence that is ready for one.
    pub fn step(&mut self, backend: &mut impl Backend) -> Result<(), EngineError> {
        self.drop_abandoned();
        let plan = self.plan();
        if plan.spans.is_empty() {
            return Ok(());
        }
        let spans = plan.spans.iter().map(|(index, positions)| {
            let sequence = &self.running[*index];
            Span {
                tokens: &sequence.tokens()[positions.clone()],
                start: positions.start,
                blocks: &sequence.blocks,
                adapter: sequence.adapter(),
                logits: sequence.is_caught_up(),
            }
        });
        backend.forward(&Batch { spans: spans.collect(), copies: &plan.copies })?;
        self.counts.passes += 1;
        self.counts.computed_tokens += plan.tokens as u64;
        for copy in &plan.copies {
            self.cache.release(&[copy.from]);
        }
        let outcomes = self.draw(backend, &plan.draws)?;
        // Backwards, so that removing a finished sequence leaves the other indices valid.
        for (&(index, _), ended) in plan.draws.iter().zip(outcomes).rev() {
            if ended != Ok(false) {
                let sequence = self.running.remove(index);
                self.cache.release(&sequence.blocks);
                sequence.finish(ended.map(drop));
            }
        }
        Ok(())
    }

    /// Gives each of [`Plan::draws`] its token, and says whether its reply has ended.
    /// Masks do not depend on the pass, so they are built while a device still runs it.
    fn draw(
        &mut self,
        backend: &mut impl Backend,
        draws: &[(usize, usize)],
    ) -> Result<Vec<Result<bool, EngineError>>, EngineError> {
        let mut draws = draws.iter().peekable();
        let drawing = |(index, sequence)| {
            let &(_, row) = draws.next_if(|(wanted, _)| *wanted == index)?;
            Some(Drawing { sequence, row, mask: None, draw: None, ended: Ok(false) })
        };
        let mut drawings: Vec<_> = self.running.iter_mut().enumerate().filter_map(drawing).collect();
        let constrained = drawings.iter().any(|drawing| drawing.sequence.is_constrained());
        let for_each = |drawings: &mut [Drawing], work: &(dyn Fn(&mut Drawing) + Sync)| {
            let live = drawings.iter_mut().filter(|drawing| drawing.ended.is_ok());
            if constrained { self.grammars.for_each(live.collect::<Vec<_>>(), work) } else { live.for_each(work) }
        };

        for_each(&mut drawings, &|drawing| match drawing.sequence.mask() {
            Ok(mask) => drawing.mask = mask,
            Err(error) => drawing.ended = Err(error),
        });
        let choices: Vec<_> = drawings.iter().map(|it| it.sequence.choice(it.row, it.mask.as_deref())).collect();
        let drawn = backend.draw(self.vocabulary.size, &choices)?;
        drawings.iter_mut().zip(drawn).for_each(|(drawing, draw)| drawing.draw = draw);
        for_each(&mut drawings, &|Drawing { sequence, mask, draw, ended, .. }| {
            let draw = draw.take().ok_or(EngineError::NotFinite);
            *ended = draw.and_then(|draw| sequence.accept(draw, mask.take(), &self.vocabulary));
        });
        Ok(drawings.into_iter().map(|drawing| drawing.ended).collect())
    }

    fn has_room(&self, plan: &Plan) -> bool {
        plan.tokens < self.pass_tokens && plan.rows < self.pass_rows
    }

    fn check(&self, request: &Request) -> Result<(), EngineError> {
        let tokens = request.prompt.len().saturating_add(request.max_new_tokens);
        // One block is set aside for the source of a copy.
        let capacity = self.cache.capacity().saturating_sub(1) * BLOCK_TOKENS;
        if request.prompt.is_empty() || request.max_new_tokens == 0 || !request.sampling.is_valid() {
            Err(EngineError::Invalid("a request needs a prompt, room for a reply and valid sampling settings".into()))
        } else if let Some(id) = request.prompt.iter().find(|&&id| id as usize >= self.vocabulary.size) {
            Err(EngineError::Invalid(format!("the prompt holds token {id}, which the model does not have")))
        } else if tokens > capacity {
            Err(EngineError::CacheTooSmall { tokens, capacity })
        } else {
            Ok(())
        }
    }

    fn drop_abandoned(&mut self) {
        self.waiting.retain(|sequence| !sequence.reply.is_closed());
        for sequence in self.running.extract_if(.., |sequence| sequence.reply.is_closed()) {
            self.cache.release(&sequence.blocks);
        }
    }

    fn plan(&mut self) -> Plan {
        let mut plan = Plan::default();
        let evictions = self.counts.evictions;
        let mut index = 0;
        while index < self.running.len() && self.has_room(&plan) {
            if self.advance(index, &mut plan) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                self.cache.release(&std::mem::take(&mut youngest.blocks));
                self.waiting.push_front(youngest);
                self.counts.evictions += 1;
            }
        }
        while self.has_room(&plan) && self.counts.evictions == evictions && self.admit(&mut plan) {}
        plan
    }

    /// Adds as much of a running sequence as the pass has room for. False if the cache lacks the blocks.
    fn advance(&mut self, index: usize, plan: &mut Plan) -> bool {
        let sequence = &mut self.running[index];
        let positions = sequence.cached..sequence.tokens().len().min(sequence.cached + self.pass_tokens - plan.tokens);
        if positions.end.div_ceil(BLOCK_TOKENS) - sequence.blocks.len() > self.cache.available() {
            return false;
        }
        self.cache.extend(sequence.adapter(), &mut sequence.blocks, &sequence.request.prompt[positions.clone()]);
        sequence.cached = positions.end;
        sequence.generation.computed_tokens += positions.len();
        plan.tokens += positions.len();
        plan.spans.push((index, positions));
        if sequence.is_caught_up() {
            plan.draws.push((index, plan.rows));
            plan.rows += 1;
        }
        true
    }

    /// Starts the first waiting sequence from its longest cached prefix, if the cache can hold all its tokens.
    fn admit(&mut self, plan: &mut Plan) -> bool {
        let Some(next) = self.waiting.front() else { return false };
        // Logits are not cached, so the last token is run again, unless this very pass runs it for a twin.
        let is_twin = |other: &Sequence| other.adapter() == next.adapter() && other.tokens() == next.tokens();
        let twin_row = plan.draws.iter().find(|(index, _)| is_twin(&self.running[*index])).map(|&(_, row)| row);
        let reusable = next.tokens().len() - usize::from(twin_row.is_none());
        let prefix = self.cache.longest_prefix(next.adapter(), &next.tokens()[..reusable]);
        let shared = prefix.tokens / BLOCK_TOKENS;
        let needed = next.tokens().len().div_ceil(BLOCK_TOKENS) - shared + self.cache.idle_among(&prefix.blocks);
        let Some(mut sequence) = self.waiting.pop_front_if(|_| needed <= self.cache.available()) else { return false };

        // This also holds the source of the copy, if there is one, until the pass has run.
        self.cache.hold(&prefix.blocks);
        sequence.blocks = prefix.blocks[..shared].to_vec();
        if let Some(&from) = prefix.blocks.get(shared) {
            let tail = &sequence.request.prompt[shared * BLOCK_TOKENS..prefix.tokens];
            self.cache.extend(sequence.adapter(), &mut sequence.blocks, tail);
            plan.copies.push(BlockCopy { from, to: sequence.blocks[shared], tokens: tail.len() });
        }
        sequence.cached = prefix.tokens;
        self.counts.reused_tokens += prefix.tokens as u64;
        self.running.push(sequence);
        let index = self.running.len() - 1;
        match twin_row {
            Some(row) => plan.draws.push((index, row)),
            None => assert!(self.advance(index, plan), "its blocks were counted"),
        }
        true
    }
}
