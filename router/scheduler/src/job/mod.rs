//! A job is what is admitted, scheduled and preempted as one: a sequence, or all the beams of a search.
//!
//! A request for several choices is one job until its prefill is done, and then forks into a job for each.

mod absorb;
mod admit;
mod draft;
mod images;
mod masks;
mod share;
mod state;

use std::ops::Range;
use std::rc::Rc;

use penstock_protocol::{Block, Entry, Outcome, Sampled, Step, Want};

use self::images::JobImages;
use crate::beams::BeamSearch;
use crate::block_pool::BlockHash;
use crate::kv_cache::KvCacheManager;
use crate::sequence::Sequence;
use crate::speculation::DraftState;
use crate::{MaskSource, Owner, Request, RequestId, Search};

pub(crate) struct Job {
    pub(crate) id: RequestId,
    pub(crate) owner: Owner,
    request: Rc<Request>,
    /// The hash of the cache salt and the source, from which the hashes of all the job's blocks follow.
    hash: BlockHash,
    /// The RoPE length that its blocks were computed for.
    rope_length: usize,
    source_table: Vec<Block>,
    images: JobImages,
    sequences: Vec<Sequence>,
    /// While resumed beams wait for the first one's recurrent state, the position at which they take it.
    fork_at: Option<usize>,
    goal: Goal,
    /// The outcomes of its first sequences. When resumed beams take several steps, these wait here for the others.
    arrived: Vec<Outcome>,
    /// The prompt's logprobs so far, until they are reported.
    prompt_logprobs: Option<Vec<Sampled>>,
    start: Start,
    drafting: DraftState,
    /// Whether it has no part in the step that is being planned.
    pub(crate) sits_out: bool,
    /// The entries that its turn at the token budget has given it, while a step is being planned.
    pub(crate) chunk: Option<Vec<Entry>>,
    /// The length of its output from which it may have to give way to a job that holds nothing.
    time_slice_end: usize,
}

enum Goal {
    Choices(Range<u32>),
    Beams(BeamSearch),
}

#[derive(Clone, Copy)]
enum Start {
    /// It is expected to prefill so many tokens.
    Queued {
        tokens: usize,
    },
    Admitted {
        cached_tokens: usize,
    },
    Reported,
}

impl Job {
    pub(crate) fn new(
        id: RequestId,
        owner: Owner,
        request: Request,
        grammar: Option<Box<dyn MaskSource>>,
        start: BlockHash,
    ) -> Self {
        let hash = match &request.audio {
            Some(audio) => start.then_audio(audio.hash),
            None => start.then(&request.source),
        };
        let images = JobImages::new(&request.images, hash);
        let sequence =
            Sequence::new(request.prompt.clone(), images.placed.clone(), grammar, request.search.beams() > 1);
        Self {
            id,
            owner,
            hash,
            rope_length: 0,
            source_table: Vec::new(),
            images,
            sequences: vec![sequence],
            fork_at: None,
            goal: match request.search {
                Search::Choices(count) => Goal::Choices(0..count),
                Search::Beams(settings) => Goal::Beams(BeamSearch::new(settings)),
            },
            arrived: Vec::new(),
            prompt_logprobs: request.score_prompt.then(Vec::new),
            start: Start::Queued { tokens: 0 },
            drafting: DraftState::default(),
            sits_out: false,
            chunk: None,
            time_slice_end: 0,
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

    /// Each block, once for each reference that the job has to it.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = Block> {
        self.sequences.iter().flat_map(Sequence::blocks).chain(self.source_table.iter().copied())
    }

    fn rope_length(&self, kv: &KvCacheManager) -> usize {
        kv.layout
            .rope_length
            .map_or(0, |rope_length| rope_length.of(self.request.prompt.len(), self.sequences[0].tokens.len()))
    }

    /// Whether it must be admitted again: it has grown to a length at which its cached keys were rotated by the wrong
    /// angles, or a failed draft has cost it its recurrent state.
    pub(crate) fn is_stale(&self, kv: &KvCacheManager) -> bool {
        self.rope_length != self.rope_length(kv) || self.sequences[0].lacks_state(kv)
    }

    /// Whether the step in flight decides which sequences it has next.
    pub(crate) fn may_fork(&self) -> bool {
        let is_single = matches!(&self.goal, Goal::Choices(choices) if choices.len() == 1);
        !is_single && self.sequences[0].uncomputed() == 0
    }

    /// Whether the step in flight decides how long it is.
    pub(crate) fn awaits_draft(&self) -> bool {
        self.drafting.in_flight.is_some()
    }

    /// Whether `step`, the oldest in flight, brings its next token or its search's next round.
    pub(crate) fn is_answered_by(&self, step: u64) -> bool {
        self.sequences.last().is_some_and(|sequence| sequence.is_answered_by(step))
    }

    /// Adds a placeholder for the token that is being sampled, unless that token is the job's last.
    pub(crate) fn push_placeholder(&mut self) {
        if self.sequences[0].uncomputed() == 0 && self.output_len() + 1 < self.request.max_new_tokens {
            self.sequences[0].push_placeholder();
        }
    }

    pub(crate) fn drop_placeholder(&mut self) {
        self.sequences[0].drop_placeholder();
    }

    fn output_len(&self) -> usize {
        self.sequences[0].known().len() - self.request.prompt.len()
    }

    /// How many free blocks [`Job::grow`] needs.
    pub(crate) fn blocks_needed(&self, kv: &KvCacheManager) -> usize {
        let open = self.sequences.iter().flat_map(|sequence| sequence.open_blocks(kv.layout.block_tokens));
        let mut open: Vec<Block> = open.filter(|&block| kv.pool.ref_count(block) > 1).collect();
        open.sort_unstable();
        // Each writer copies a shared block, but for the last holder, who finds it shared no longer.
        let copies = open.chunk_by(|a, b| a == b).map(|writers| writers.len().min(kv.pool.ref_count(writers[0]) - 1));
        copies.sum::<usize>()
            + self.sequences.iter().map(|sequence| sequence.missing_blocks(kv, self.tokens_ahead(kv))).sum::<usize>()
    }

    /// How many uncomputed tokens a sliding window takes blocks for: one chunk's, or all of a beam's, since the other beams
    /// share its blocks before it fills them.
    fn tokens_ahead(&self, kv: &KvCacheManager) -> usize {
        if self.request.search.beams() > 1 { usize::MAX } else { kv.chunk }
    }

    /// Allocates the blocks that its next entries write to.
    pub(crate) fn grow(&mut self, kv: &mut KvCacheManager, step: &mut Step) {
        let ahead = self.tokens_ahead(kv);
        self.sequences.iter_mut().for_each(|sequence| sequence.grow(kv, ahead, step));
    }

    /// Adds an entry for each sequence in turn. A decode token is free, while a prompt is cut to the `budget` and goes on
    /// in the next step (chunked prefill).
    pub(crate) fn schedule(&mut self, kv: &mut KvCacheManager, budget: &mut usize, step: &mut Step) {
        let want = match &self.goal {
            Goal::Choices(choices) => Want::Sample(choices.clone()),
            Goal::Beams(search) => Want::Candidates(search.candidates(&self.request)),
        };
        for sequence in &mut self.sequences[self.arrived.len()..] {
            let mut count = sequence.uncomputed();
            if count > 0 && !self.images.only_decodes(sequence) {
                count = count.min(*budget).min(self.fork_at.map_or(count, |position| position - sequence.computed));
                if let Some(cache) = kv.images.as_mut().filter(|_| count > 0) {
                    let chunk = sequence.computed..sequence.computed + count;
                    count = self.images.prepare(&self.request.images, chunk, cache, budget, step);
                }
                *budget -= count;
            }
            if count > 0 {
                let mut entry = sequence.advance(kv, count, step.number);
                let following =
                    self.prompt_logprobs.iter().flat_map(|_| self.request.prompt.iter().skip(entry.position + 1));
                entry.score.extend(following.take(count));
                if sequence.uncomputed() == 0 {
                    entry.want = want.clone();
                    step.masked |= sequence.grammar.is_some();
                }
                step.entries.push(entry);
            }
            if sequence.uncomputed() > 0 {
                break;
            }
        }
    }

    /// Releases a job that may have grown for the `step` that is being planned, but has no entry in it.
    pub(crate) fn preempt(&mut self, kv: &mut KvCacheManager, step: &mut Step) {
        self.release(kv);
        // Its copies would overwrite blocks that others may get in the same step.
        step.copies.retain(|&(_, own)| kv.pool.ref_count(own) > 0);
    }

    /// Frees every block and slot. The job can be admitted again, and goes on as if nothing had happened.
    pub(crate) fn release(&mut self, kv: &mut KvCacheManager) {
        // Nobody will learn whether a draft in flight has spoiled what was cached before it.
        if self.drafting.in_flight.is_some() {
            self.sequences[0].roll_back(kv);
        }
        self.sequences.iter_mut().for_each(|sequence| sequence.stop(kv));
        self.source_table.drain(..).for_each(|block| kv.pool.release(block));
        self.images.unpin();
        self.arrived.clear();
        self.drafting.stop();
        self.prompt_logprobs.iter_mut().for_each(Vec::clear);
    }
}
