//! Decides what each step computes. It has no I/O and no clock: plan a step, then absorb its result.
//!
//! A sequence has tokens computed and tokens known, and a step spends its budget on closing those gaps, oldest job
//! first. Prefill, decode and resuming are all that. When the pool runs dry the newest job gives up its blocks and
//! waits, and finds them again in the prefix cache if nobody needed them meanwhile.
//!
//! A step may be planned ahead, while the last one's result is still out. Steps run in order, so a block that one step
//! uses can be given to the next at any time.

mod beams;
mod failure;
mod grammar;
mod job;
mod outcomes;
mod packer;
mod pool;
mod recovery;
mod request;
mod sequence;
mod speculation;
mod suspects;

use std::collections::{HashSet, VecDeque};
use std::mem::{swap, take};

use penstock_protocol::{CacheLayout, Masks, Step, StepOutput, Token};

pub use self::failure::Failure;
pub use self::grammar::{GrammarError, GrammarMatcher};
use self::job::Job;
use self::outcomes::Outcomes;
pub use self::packer::{Encoded, Packer};
use self::pool::{Chain, Pool};
use self::recovery::ANSWERS_THAT_CLEAR;
pub use self::request::{Beams, EarlyStopping, Event, Finish, Request, RequestId, Search};
use self::sequence::Books;
use self::speculation::Offers;
pub use self::speculation::{DraftCounts, Speculation};
use self::suspects::Suspects;

#[derive(Clone, Debug)]
pub struct Limits {
    pub layout: CacheLayout,
    pub blocks: usize,
    /// Prompt and source tokens in one step. Sequences that need only their newest token come on top.
    pub prefill_tokens: usize,
    /// Sequences running at once, counting every beam and choice.
    pub sequences: usize,
    /// Requests running at once.
    pub requests: usize,
}

impl Limits {
    /// The longest output that the pool can hold for a request running alone. A longer one could never end.
    pub fn longest_output(&self, source: usize, prompt: usize, beams: usize) -> usize {
        let size = self.layout.block_tokens;
        let per_group = self.blocks.saturating_sub(source.div_ceil(size)) / self.layout.groups.len();
        let shared = prompt.saturating_sub(1) / size;
        let per_beam = per_group.saturating_sub(shared) / beams;
        // The last token is never computed, so it needs no place.
        if per_beam == 0 { 0 } else { (shared + per_beam) * size + 1 - prompt }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub waiting: usize,
    pub running: usize,
    pub blocks_in_use: usize,
    /// Since the start.
    pub preemptions: u64,
    pub from_ngrams: DraftCounts,
    pub from_model: DraftCounts,
}

pub struct Scheduler {
    limits: Limits,
    speculation: Speculation,
    books: Books,
    /// Oldest first, like `running`.
    waiting: VecDeque<Job>,
    running: Vec<Job>,
    /// The numbers of the step last planned, and of the one last absorbed.
    planned: u64,
    absorbed: u64,
    preemptions: u64,
    suspects: Suspects,
    scratch: Scratch,
}

/// Empty between calls, and kept for its memory.
#[derive(Default)]
struct Scratch {
    jobs: Vec<Job>,
    offers: Offers,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self::speculating(limits, Speculation::default())
    }

    /// As [`Scheduler::new`], with drafts in the spare rows of small steps.
    pub fn speculating(limits: Limits, speculation: Speculation) -> Self {
        assert!(speculation.tokens <= Speculation::MOST_TOKENS, "no draft can be that long");
        let books = Books::new(limits.layout.clone(), Pool::new(limits.blocks));
        let (waiting, running, scratch) = Default::default();
        let suspects = Suspects::cleared_by(ANSWERS_THAT_CLEAR);
        Self {
            limits,
            speculation,
            books,
            waiting,
            running,
            planned: 0,
            absorbed: 0,
            preemptions: 0,
            suspects,
            scratch,
        }
    }

    /// Makes the prefix cache touch no more memory once it has about this many tokens that no request holds. With
    /// 0, requests share no blocks at all. A limit cannot be raised again.
    pub fn limit_prefix_cache(&mut self, tokens: usize) {
        let layout = &self.limits.layout;
        let blocks = tokens.div_ceil(layout.block_tokens).saturating_mul(layout.groups.len());
        self.books.pool.most_cached = self.books.pool.most_cached.min(blocks);
    }

    /// Queues a request, which must keep to [`Limits::longest_output`] and [`Limits::sequences`].
    pub fn submit(&mut self, id: RequestId, request: Request) {
        self.submit_guided(id, request, None);
    }

    /// As [`Scheduler::submit`], for outputs that may have to keep to a grammar.
    pub fn submit_guided(&mut self, id: RequestId, request: Request, guide: Option<Box<dyn GrammarMatcher>>) {
        let longest = self.limits.longest_output(request.source.len(), request.prompt.len(), request.search.beams());
        assert!(!request.prompt.is_empty() && (1..=longest).contains(&request.max_new_tokens), "it cannot fit");
        // A preempted request still finds its own blocks.
        let own: &[Token] = if self.books.pool.most_cached == 0 { &[id as Token, (id >> 32) as Token] } else { &[] };
        let start = Chain::start(request.cache_salt.as_deref()).then(own);
        let job = Job::new(id, request, guide, start);
        assert!((1..=self.limits.sequences).contains(&job.width()), "it has too many sequences, or none");
        self.waiting.push_back(job);
    }

    /// Ends one choice of a request, or all of them. It may be called while a step runs.
    pub fn cancel(&mut self, id: RequestId, choice: Option<u32>) {
        let matches = |job: &mut Job| job.id == id && choice.is_none_or(|choice| job.serves_only(choice));
        self.waiting.retain_mut(|job| !matches(job));
        self.running.extract_if(.., matches).for_each(|mut job| job.release(&mut self.books));
    }

    /// The next step, unless there is nothing to do, or nothing until the step in flight is absorbed.
    pub fn plan(&mut self) -> Option<Step> {
        assert!(self.planned - self.absorbed < 2, "two steps are in flight already");
        let is_ahead = self.planned > self.absorbed;
        // While there are suspects, a death must point to one step.
        if is_ahead && !(self.suspects.is_empty() && self.look_ahead()) {
            return None;
        }
        let suspect = self.isolate_suspect();
        let (mut step, mut budget) = (Step { number: self.planned + 1, ..Step::default() }, self.limits.prefill_tokens);
        step.entries.reserve(self.running.len());
        self.set_aside(Job::is_stale);
        let (mut index, preemptions) = (0, self.preemptions);
        while index < self.running.len() {
            if self.running[index].blocks_wanted(&self.books) <= self.books.pool.free() {
                self.running[index].schedule(&mut self.books, &mut budget, &mut step);
                index += 1;
            } else if let Some(mut newest) = self.running.pop() {
                newest.release(&mut self.books);
                self.waiting.push_front(newest);
                self.preemptions += 1;
            }
        }
        if self.preemptions == preemptions {
            self.admit(suspect, &mut budget, &mut step);
        }
        if step.is_empty() {
            return None;
        }
        if !is_ahead {
            self.speculation.add_drafts(&mut self.running, &mut self.books, &mut step, &mut self.scratch.offers);
        }
        self.planned = step.number;
        Some(Step { changes: take(&mut self.books.changes), ..step })
    }

    /// Takes back a step that has been sent, so that the next is planned in its memory.
    pub fn recycle(&mut self, step: Step) {
        self.books.spare_entries = step.entries;
    }

    /// Lets every sequence go on from the token that is being sampled for it, or lets none and returns false. A job that
    /// gives up its blocks starts again from its tokens, so that has to wait until they are known.
    fn look_ahead(&mut self) -> bool {
        if self.running.iter().any(Job::is_at_a_fork) || self.speculation.is_worth_waiting(&mut self.running) {
            return false;
        }
        self.running.iter_mut().for_each(Job::presume_token);
        let wanted: usize = self.running.iter().map(|job| job.blocks_wanted(&self.books)).sum();
        let all_go_on = wanted <= self.books.pool.free() && !self.running.iter().any(|job| job.is_stale(&self.books));
        if !all_go_on {
            self.running.iter_mut().for_each(Job::retract_token);
        }
        all_go_on
    }

    /// While a `suspect` is tried, it is the only one.
    fn admit(&mut self, suspect: Option<RequestId>, budget: &mut usize, step: &mut Step) {
        if self.waiting.is_empty() {
            return;
        }
        let mut sequences: usize = self.running.iter().map(Job::width).sum();
        let mut requests: HashSet<RequestId> = self.running.iter().map(|job| job.id).collect();
        while let Some(mut job) = self.waiting.pop_front() {
            sequences += job.width();
            requests.insert(job.id);
            let has_seat = sequences <= self.limits.sequences && requests.len() <= self.limits.requests;
            let has_seat = has_seat && suspect.is_none_or(|suspect| job.id == suspect);
            if *budget == 0 || !has_seat || !job.admit(&mut self.books, budget, step) {
                return self.waiting.push_front(job);
            }
            job.schedule(&mut self.books, budget, step);
            self.running.push(job);
        }
    }

    /// Takes in the result of the oldest step in flight. Outcomes of sequences that have ended meanwhile are dropped.
    pub fn absorb(&mut self, output: StepOutput) -> Vec<(RequestId, Event)> {
        let step = self.absorbed + 1;
        assert!(output.number == step && step <= self.planned, "the output belongs to another step");
        self.absorbed = step;
        self.note_answers(step);
        let mut events = Vec::with_capacity(output.outcomes.len());
        let (outcomes, jobs) = (&mut Outcomes::new(output.outcomes), &mut self.scratch.jobs);
        swap(jobs, &mut self.running);
        for job in jobs.drain(..) {
            let id = job.id;
            job.absorb(step, outcomes, &mut self.books, &mut self.running, &mut |event| events.push((id, event)));
        }
        let failed = events.iter().filter(|(_, event)| matches!(event, Event::Failed(_)));
        failed.for_each(|(id, _)| self.cancel(*id, None));
        events
    }

    /// For the step last planned, if it is `masked`, once all before it are absorbed. A guide that fails adds to `events`.
    pub fn masks(&mut self, events: &mut Vec<(RequestId, Event)>) -> Masks {
        assert_eq!(self.planned, self.absorbed + 1, "a mask follows from the tokens of the step before");
        let (mut masks, mut index) = (Masks::new(), 0);
        while let Some(job) = self.running.get_mut(index) {
            match job.add_masks(self.planned, &mut masks) {
                Ok(()) => index += 1,
                Err(cause) => {
                    let id = job.id;
                    events.push((id, Event::Failed(cause.into())));
                    index -= self.running[..index].iter().filter(|job| job.id == id).count();
                    self.cancel(id, None);
                }
            }
        }
        masks
    }

    pub fn load(&self) -> Load {
        Load {
            waiting: count_requests(self.waiting.iter()),
            running: count_requests(self.running.iter()),
            blocks_in_use: self.limits.blocks - self.books.pool.free(),
            preemptions: self.preemptions,
            from_ngrams: self.books.ledger.from_ngrams,
            from_model: self.books.ledger.from_model,
        }
    }

    /// Checks that the pool's counts are those of the running jobs' tables, and says where they are not.
    pub fn audit(&self) -> Result<(), String> {
        if self.waiting.iter().flat_map(Job::blocks).next().is_some() {
            return Err("a waiting job holds a block".into());
        }
        self.books.pool.audit(self.running.iter().flat_map(Job::blocks))
    }
}

fn count_requests<'a>(jobs: impl Iterator<Item = &'a Job> + Clone) -> usize {
    let ids = jobs.map(|job| job.id);
    // They nearly always are in order, and then need no set.
    match ids.clone().is_sorted() {
        true => ids.fold((0, None), |(count, last), id| (count + usize::from(last != Some(id)), Some(id))).0,
        false => ids.collect::<HashSet<_>>().len(),
    }
}
