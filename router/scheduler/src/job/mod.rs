//! What is admitted, stepped and preempted as one: a sequence, or all the beams of a search.
//!
//! A request for several choices is one job until its prompt is read, and then forks into a job for each.

mod absorb;
mod admit;
mod draft;

use std::ops::Range;
use std::rc::Rc;

use penstock_protocol::{Block, Masks, Outcome, Sampled, Step, Want};

use self::draft::Drafting;
use crate::beams::BeamSearch;
use crate::pool::Chain;
use crate::sequence::{Books, Sequence};
use crate::{GrammarError, GrammarMatcher, Request, RequestId, Search};

pub(crate) struct Job {
    pub(crate) id: RequestId,
    request: Rc<Request>,
    /// The hash of the source, from which every key of the job's blocks follows.
    chain: Chain,
    /// The one that its blocks were computed for.
    rope_length: usize,
    source_table: Vec<Block>,
    sequences: Vec<Sequence>,
    goal: Goal,
    /// The outcomes of the first so many sequences. Beams that catch up over several steps wait here for the rest.
    arrived: Vec<Outcome>,
    /// The prompt's scores so far, until they are reported.
    prompt_logprobs: Option<Vec<Sampled>>,
    start: Start,
    drafting: Drafting,
}

enum Goal {
    Choices(Range<u32>),
    Beams(BeamSearch),
}

#[derive(Clone, Copy)]
enum Start {
    Queued,
    Admitted { cached_tokens: usize },
    Reported,
}

impl Job {
    pub(crate) fn new(id: RequestId, request: Request, guide: Option<Box<dyn GrammarMatcher>>, start: Chain) -> Self {
        let chain = start.then(&request.source);
        Self {
            id,
            chain,
            rope_length: 0,
            source_table: Vec::new(),
            sequences: vec![Sequence::new(request.prompt.clone(), guide)],
            goal: match request.search {
                Search::Choices(count) => Goal::Choices(0..count),
                Search::Beams(settings) => Goal::Beams(BeamSearch::new(settings)),
            },
            arrived: Vec::new(),
            prompt_logprobs: request.score_prompt.then(Vec::new),
            start: Start::Queued,
            drafting: Drafting::default(),
            request: Rc::new(request),
        }
    }

    /// The most sequences that it may become.
    pub(crate) fn width(&self) -> usize {
        match &self.goal {
            Goal::Choices(choices) => choices.len(),
            Goal::Beams(search) => search.width(),
        }
    }

    pub(crate) fn serves_only(&self, choice: u32) -> bool {
        match &self.goal {
            Goal::Choices(choices) => *choices == (choice..choice + 1),
            Goal::Beams(_) => choice == 0,
        }
    }

    /// Each block, once for each hold that the job has on it.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.sequences.iter().flat_map(Sequence::blocks).chain(self.source_table.iter().copied())
    }

    fn rope_length(&self, books: &Books) -> usize {
        books
            .layout
            .rope_length
            .map_or(0, |rope_length| rope_length.of(self.request.prompt.len(), self.sequences[0].tokens.len()))
    }

    /// Whether it has grown to a length at which its cached keys no longer hold.
    pub(crate) fn is_stale(&self, books: &Books) -> bool {
        self.rope_length != self.rope_length(books)
    }

    /// Whether the step in flight decides which sequences it has next, or how long they are.
    pub(crate) fn is_at_a_fork(&self) -> bool {
        let is_single = matches!(&self.goal, Goal::Choices(choices) if choices.len() == 1);
        self.drafting.is_in_flight() || !is_single && self.sequences[0].gap() == 0
    }

    /// Whether `step`, the oldest in flight, brings its next token or its search's next round.
    pub(crate) fn is_answered_by(&self, step: u64) -> bool {
        self.sequences.last().is_some_and(|sequence| sequence.is_answered_by(step))
    }

    /// Counts on the token that is being sampled for it, unless that is its last.
    pub(crate) fn presume_token(&mut self) {
        if self.sequences[0].gap() == 0 && self.output_len() + 1 < self.request.max_new_tokens {
            self.sequences[0].presume_token();
        }
    }

    pub(crate) fn retract_token(&mut self) {
        self.sequences[0].retract_token();
    }

    fn output_len(&self) -> usize {
        self.sequences[0].known().len() - self.request.prompt.len()
    }

    /// How many free blocks [`Job::schedule`] needs.
    pub(crate) fn blocks_wanted(&self, books: &Books) -> usize {
        let open = self.sequences.iter().flat_map(|sequence| sequence.open_blocks(books.layout.block_tokens));
        let mut open: Vec<Block> = open.filter(|&block| books.pool.holders(block) > 1).collect();
        open.sort_unstable();
        // Each writer copies a shared block, but for the last holder, who finds it shared no longer.
        let copies = open.chunk_by(|a, b| a == b).map(|writers| writers.len().min(books.pool.holders(writers[0]) - 1));
        copies.sum::<usize>() + self.sequences.iter().map(|sequence| sequence.blocks_lacking(books)).sum::<usize>()
    }

    /// Adds an entry for each sequence in turn, as far as the budget goes.
    pub(crate) fn schedule(&mut self, books: &mut Books, budget: &mut usize, step: &mut Step) {
        let want = match &self.goal {
            Goal::Choices(choices) => Want::Sample(choices.clone()),
            Goal::Beams(search) => Want::Candidates(search.candidates(&self.request)),
        };
        self.sequences.iter_mut().for_each(|sequence| sequence.grow(books, step));
        for sequence in &mut self.sequences[self.arrived.len()..] {
            let mut count = sequence.gap();
            if count > 1 {
                count = count.min(*budget);
                *budget -= count;
            }
            if count > 0 {
                let mut entry = sequence.advance(books, count, step.number);
                let following =
                    self.prompt_logprobs.iter().flat_map(|_| self.request.prompt.iter().skip(entry.position + 1));
                entry.score.extend(following.take(count));
                if sequence.gap() == 0 {
                    entry.want = want.clone();
                    step.masked |= sequence.guide.is_some();
                }
                step.entries.push(entry);
            }
            if sequence.gap() > 0 {
                break;
            }
        }
    }

    /// Those of its sequences that want a token of `step`, the only one in flight.
    pub(crate) fn add_masks(&mut self, step: u64, masks: &mut Masks) -> Result<(), GrammarError> {
        for sequence in self.sequences.iter_mut().filter(|sequence| sequence.is_answered_by(step)) {
            if let (Some(id), Some(guide)) = (sequence.id, &mut sequence.guide) {
                masks.insert(id, guide.allowed(&sequence.tokens[self.request.prompt.len()..])?);
            }
        }
        Ok(())
    }

    /// Gives up every block. The job can be admitted again, and goes on as if nothing had happened.
    pub(crate) fn release(&mut self, books: &mut Books) {
        self.sequences.iter_mut().for_each(|sequence| sequence.stop(books));
        self.source_table.drain(..).for_each(|block| books.pool.release(block));
        self.arrived.clear();
        self.drafting.stop();
        self.prompt_logprobs.iter_mut().for_each(Vec::clear);
    }
}
