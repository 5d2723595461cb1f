//! Decides what each step computes. It has no I/O and no clock: plan a step, then absorb its output.
//!
//! A step mixes decode tokens and prefill chunks under one token budget, and requests join and leave between any two steps
//! (continuous batching with chunked prefill). The budget and the batch are shared by weight among API keys, and equally
//! among the calls of a key. When the KV cache is full, a job of whoever holds the most is preempted: it frees its blocks
//! and waits, and finds them again in the prefix cache unless they were evicted.
//!
//! A model with recurrent layers also has a pool of state slots. A sequence holds one, and resumes only from a snapshot.
//!
//! A step may be planned while the one before is still running. Steps run in order, so a block that one step uses can
//! be given to the next at any time.

mod admission;
mod beams;
mod block_pool;
mod encoder_cache;
mod failure;
mod grammar;
mod job;
mod kv_cache;
mod limits;
mod needs;
mod outcomes;
mod poison;
mod pooling;
mod preemption;
mod recovery;
mod recurrent_state;
mod request;
mod sequence;
mod shares;
mod speculation;
mod speculator;
mod state_pool;
mod states;

use std::collections::{HashSet, VecDeque};
use std::mem::{swap, take};
use std::time::Duration;

use penstock_protocol::{Masks, ModelDrafts, PoolingInput, Step, StepOutput, Token};

use self::block_pool::BlockHash;
use self::encoder_cache::EncoderCache;
pub use self::failure::Failure;
pub use self::grammar::{GrammarError, GrammarMatcher, MaskSource};
use self::job::Job;
use self::kv_cache::KvCacheManager;
pub use self::limits::Limits;
use self::outcomes::Outcomes;
use self::poison::PoisonDetector;
use self::pooling::PoolingJob;
pub use self::request::{Beams, EarlyStopping, Event, Finish, PromptImage, Request, RequestId, Search};
pub use self::shares::Owner;
use self::shares::Shares;
pub use self::speculation::{DraftCounts, Speculation};
use self::speculator::Speculator;

/// A prefix cache that is limited to some tokens keeps a snapshot of recurrent state for every so many of them.
const TOKENS_PER_SNAPSHOT: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub waiting: usize,
    pub running: usize,
    pub blocks_in_use: usize,
    pub slots_in_use: usize,
    /// The recurrent states in the prefix cache.
    pub snapshots: usize,
    /// How many jobs have been preempted since the server started.
    pub preemptions: u64,
    pub from_ngrams: DraftCounts,
    pub from_grammar: DraftCounts,
    pub from_model: DraftCounts,
}

pub struct Scheduler {
    limits: Limits,
    kv: KvCacheManager,
    /// The jobs that generate, oldest first in both lists.
    waiting: VecDeque<Job>,
    running: Vec<Job>,
    /// The jobs that classify or embed.
    pooling: Vec<PoolingJob>,
    shares: Shares,
    /// Whether a waiting job would have had others preempted, if no step had been in flight.
    wants_preemption: bool,
    /// The numbers of the step last planned, and of the one last absorbed.
    planned: u64,
    absorbed: u64,
    preemptions: u64,
    speculator: Speculator,
    poison: PoisonDetector,
    /// It is empty between calls, and kept for its memory.
    spare_jobs: Vec<Job>,
}

impl Scheduler {
    pub fn new(limits: Limits, speculation: Speculation) -> Self {
        Self {
            kv: KvCacheManager::new(
                limits.layout.clone(),
                limits.cache_size(),
                limits.slot_bytes,
                limits.prefill_tokens,
                limits.images,
            ),
            limits,
            waiting: VecDeque::new(),
            running: Vec::new(),
            pooling: Vec::new(),
            shares: Shares::default(),
            wants_preemption: false,
            planned: 0,
            absorbed: 0,
            preemptions: 0,
            speculator: Speculator::new(speculation),
            poison: PoisonDetector::default(),
            spare_jobs: Vec::new(),
        }
    }

    /// Makes the prefix cache touch no more memory once it has about this many tokens that no request holds. 0 turns
    /// prefix caching off, so that requests share no blocks at all. A limit cannot be raised again.
    pub fn limit_prefix_cache(&mut self, tokens: usize) {
        let layout = &self.limits.layout;
        let blocks = tokens.div_ceil(layout.block_tokens).saturating_mul(layout.groups.len());
        self.kv.pool.max_cached = self.kv.pool.max_cached.min(blocks);
        self.kv.states.max_snapshots = self.kv.states.max_snapshots.min(tokens.div_ceil(TOKENS_PER_SNAPSHOT));
        self.kv.images.iter_mut().for_each(|cache| cache.limits.cached_rows = cache.limits.cached_rows.min(tokens));
    }

    /// Queues a request to generate, which must keep to [`Limits::longest_output`] and [`Limits::sequences`].
    pub fn submit(&mut self, id: RequestId, owner: Owner, request: Request, grammar: Option<Box<dyn MaskSource>>) {
        let longest = self.limits.longest_output(request.source_len(), request.prompt.len(), request.search.beams());
        assert!(!request.prompt.is_empty() && (1..=longest).contains(&request.max_new_tokens), "it cannot fit");
        // Without prefix caching the request's id salts its hashes, so that it still finds its own blocks if preempted.
        let own: &[Token] = if self.kv.pool.max_cached == 0 { &[id as Token, (id >> 32) as Token] } else { &[] };
        let start = BlockHash::start(request.cache_salt.as_deref()).under(request.adapter).then(own);
        if let Some(audio) = &request.audio {
            let blocks = self.limits.layout.source_blocks(audio.positions());
            let earlier = audio.follows.filter(|&earlier| earlier != audio.hash);
            earlier.into_iter().for_each(|earlier| self.kv.pool.forget_source(start.then_audio(earlier), blocks));
            self.kv.pool.caches_only_sources = true;
        }
        let mut job = Job::new(id, owner, request, grammar, start);
        assert!((1..=self.limits.sequences).contains(&job.width()), "it has too many sequences, or none");
        job.queue_behind(&mut self.kv, self.waiting.len());
        self.waiting.push_back(job);
    }

    /// Queues a request to classify or embed at least one input.
    pub fn submit_pooling(&mut self, id: RequestId, owner: Owner, inputs: Vec<PoolingInput>) {
        self.pooling.push(PoolingJob::new(id, owner, inputs));
    }

    /// Ends one choice of a request, or all of them. It may be called while a step runs.
    pub fn cancel(&mut self, id: RequestId, choice: Option<u32>) {
        let matches = |job: &mut Job| job.id == id && choice.is_none_or(|choice| job.serves_only(choice));
        self.pooling.retain(|job| job.id != id);
        self.waiting.retain_mut(|job| !matches(job));
        self.running.extract_if(.., matches).for_each(|mut job| job.release(&mut self.kv));
    }

    /// The next step, unless there is nothing to do, or nothing until the step in flight is absorbed.
    pub fn plan(&mut self) -> Option<Step> {
        assert!(self.planned - self.absorbed < 2, "two steps are in flight already");
        let is_ahead = self.planned > self.absorbed;
        // While a request is suspected of crashing the shards, a crash must point to one step.
        if is_ahead && (self.poison.suspects_any() || self.wants_preemption || !self.look_ahead()) {
            return None;
        }
        let isolated = self.isolate();
        let mut step = Step { number: self.planned + 1, ..Step::default() };
        self.requeue(Job::is_stale);
        self.kv.images.iter_mut().for_each(EncoderCache::evict);
        self.running.iter_mut().for_each(|job| job.sits_out = is_ahead && job.sits_out || job.awaits_masks());
        self.grow(&mut step);
        let pooled = self.spend_budget(&mut step, isolated, is_ahead);
        self.requeue(|job, _| !job.is_running());
        // Decode tokens come after all admissions, so that no job reads a block whose newest keys a draft could spoil.
        step.entries.reserve(self.running.len());
        for job in &mut self.running {
            if let Some(chunk) = job.chunk.take() {
                step.entries.extend(chunk);
            } else if !job.sits_out {
                let before = step.entries.len();
                job.schedule(&mut self.kv, &mut 0, &mut step);
                self.shares.charge(job.owner, step.entries.len() - before);
            }
        }
        step.entries.extend(pooled);
        if step.is_empty() {
            return None;
        }
        states::place(&mut self.running, &mut self.kv, &mut step);
        self.speculator.add_drafts(&mut self.running, &mut self.kv, &mut step, is_ahead);
        self.kv.states.end_step();
        self.planned = step.number;
        let evicted_images = self.kv.images.as_mut().map_or(Vec::new(), |cache| take(&mut cache.evicted));
        Some(Step { changes: take(&mut self.kv.changes), evicted_images, ..step })
    }

    /// Takes back a step that has been sent, so that the next step reuses its allocations.
    pub fn recycle(&mut self, step: Step) {
        self.kv.spare_entries = step.entries;
    }

    /// Lets every sequence go on from the token that is being sampled for it, or lets none and returns false. A
    /// preempted job resumes from its tokens, so no job may be preempted while one of them is unknown.
    ///
    /// A job that is about to fork, as beams are in every step, cannot go on, nor can one with a slow grammar. It sits
    /// the step out, unless more sequences would then lose a step than there are plain streams to gain.
    fn look_ahead(&mut self) -> bool {
        self.running.iter_mut().for_each(|job| job.sits_out = job.may_fork() || job.has_slow_mask_ahead());
        let sitting_out = || self.running.iter().filter(|job| job.sits_out);
        let streams = self.running.iter().filter(|job| job.width() == 1).count();
        // Resumed beams may need several steps for a round, and would never get the rest of them.
        if sitting_out().any(|job| !job.is_answered_by(self.planned))
            || sitting_out().map(Job::width).sum::<usize>() > streams
            || self.running.iter().any(Job::awaits_draft)
            || self.speculator.is_worth_waiting(&mut self.running)
        {
            return false;
        }
        self.running.iter_mut().filter(|job| !job.sits_out).for_each(Job::push_placeholder);
        let wanted: usize =
            self.running.iter().filter(|job| !job.sits_out).map(|job| job.blocks_needed(&self.kv)).sum();
        let fits = wanted <= self.kv.pool.free_blocks() && self.kv.states.has_room(0);
        let all_go_on = fits && !self.running.iter().any(|job| job.is_stale(&self.kv));
        if !all_go_on {
            self.running.iter_mut().for_each(Job::drop_placeholder);
        }
        all_go_on
    }

    /// Gives the running jobs their blocks for this step, and preempts as many as it must.
    fn grow(&mut self, step: &mut Step) {
        let (mut index, mut victims) = (0, None);
        while let Some(job) = self.running.get_mut(index) {
            if !job.is_running() || job.sits_out {
                index += 1;
            } else if job.blocks_needed(&self.kv) <= self.kv.pool.free_blocks() && self.kv.states.has_room(0) {
                job.grow(&mut self.kv, step);
                index += 1;
            } else {
                let victims =
                    victims.get_or_insert_with(|| preemption::victims(&self.running, &self.limits).into_iter());
                let victim = victims.next().expect("the job itself is among them");
                self.running[victim.index].preempt(&mut self.kv, step);
                self.preemptions += 1;
            }
        }
        if victims.is_some() {
            self.requeue(|job, _| !job.is_running());
        }
    }

    /// Takes in the result of the oldest step in flight. Outcomes of sequences that have ended meanwhile are dropped.
    /// `took` is the time since the step began, or since the one before it ended if that was later.
    pub fn absorb(&mut self, output: StepOutput, took: Duration) -> Vec<(RequestId, Event)> {
        let step = self.absorbed + 1;
        assert!(output.number == step && step <= self.planned, "the output belongs to another step");
        self.absorbed = step;
        self.note_answers(step);
        let drafted = output.outcomes.iter().filter_map(|(_, outcome)| outcome.as_ref().ok()).map(|it| it.drafted);
        self.speculator.end_step(drafted.sum(), took);
        let mut events = Vec::with_capacity(output.outcomes.len());
        let (outcomes, jobs) = (&mut Outcomes::new(output.outcomes), &mut self.spare_jobs);
        swap(jobs, &mut self.running);
        for job in jobs.drain(..) {
            let id = job.id;
            let emit = &mut |event| events.push((id, event));
            job.absorb(step, outcomes, &mut self.speculator.stats, &mut self.kv, &mut self.running, emit);
        }
        self.pooling.retain_mut(|job| {
            let in_flight = job.in_flight.len();
            let end = job.absorb(outcomes);
            // An answered input is never computed again, so one answer is progress enough to clear the request.
            if job.in_flight.len() < in_flight {
                self.poison.clear(job.id);
            }
            end.map(|event| events.push((job.id, event))).is_none()
        });
        let failed = events.iter().filter(|(_, event)| matches!(event, Event::Failed(_)));
        failed.for_each(|(id, _)| self.cancel(*id, None));
        events
    }

    /// The grammar masks for the step last planned, once all steps before it are absorbed. A grammar that fails ends its
    /// request, and adds the failure to `events`. `drafts` are what the shard has reported for that step, if anything.
    ///
    /// A job whose mask is late is preempted, so what the step samples for it is dropped.
    pub fn masks(&mut self, drafts: ModelDrafts, events: &mut Vec<(RequestId, Event)>) -> Masks {
        assert_eq!(self.planned, self.absorbed + 1, "a mask follows from the tokens of the step before");
        self.running.iter_mut().for_each(|job| job.begin_masks(self.planned, &drafts));
        let (mut masks, mut index) = (Masks::new(), 0);
        while let Some(job) = self.running.get_mut(index) {
            match job.add_masks(self.planned, &drafts, &mut masks) {
                Ok(true) => index += 1,
                Ok(false) => {
                    job.release(&mut self.kv);
                    self.requeue(|job, _| !job.is_running());
                    self.preemptions += 1;
                }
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
        let pooling = self.pooling.iter().filter(|job| job.scheduled() > 0).count();
        Load {
            waiting: count_requests(self.waiting.iter()) + self.pooling.len() - pooling,
            running: count_requests(self.running.iter()) + pooling,
            blocks_in_use: self.limits.blocks - self.kv.pool.free_blocks(),
            slots_in_use: self.kv.states.slots_in_use(),
            snapshots: self.kv.states.snapshots(),
            preemptions: self.preemptions,
            from_ngrams: self.speculator.stats.from_ngrams,
            from_grammar: self.speculator.stats.from_grammar,
            from_model: self.speculator.stats.from_model,
        }
    }

    /// Checks that the pools' counts are those of the running jobs' tables, and says where they are not.
    pub fn audit(&self) -> Result<(), String> {
        if self.waiting.iter().flat_map(Job::blocks).next().is_some() {
            return Err("a waiting job holds a block".into());
        }
        let sequences = self.running.iter().map(Job::sequence_count).sum();
        self.kv.states.audit(sequences, self.running.iter().chain(&self.waiting).flat_map(Job::slots))?;
        self.kv.pool.audit(self.running.iter().flat_map(Job::blocks))
    }
}

fn count_requests<'a>(jobs: impl Iterator<Item = &'a Job> + Clone) -> usize {
    let ids = jobs.map(|job| job.id);
    // The ids are nearly always sorted, and can then be counted without a set.
    match ids.clone().is_sorted() {
        true => ids.fold((0, None), |(count, last), id| (count + usize::from(last != Some(id)), Some(id))).0,
        false => ids.collect::<HashSet<_>>().len(),
    }
}
