//! A stand-in for a shard. Its cache holds, for each position, a hash of everything that the position depends on, and
//! it checks every place that a real forward pass would read. A state slot likewise holds a hash of all tokens so far.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::{replace, take};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use penstock_protocol::{
    AttentionType, Block, CacheLayout, Change, Draft, Encode, Entry, Image, ImageKey, ImageLimits, LAST_SAMPLED, Mask,
    Masks, Outcome, PatchGrid, PlacedImage, Sampled, SequenceId, Sides, SourceView, Step, StepFailure, StepOutput,
    Token, TokenLogprob, TowerSize, Want,
};
use penstock_scheduler::{
    Beams, EarlyStopping, Event, GrammarError, GrammarMatcher, Owner, PromptImage, Request, RequestId, Scheduler,
    Search, Speculation,
};

use crate::grammars::delayed;

pub const BLOCK_TOKENS: usize = 4;
pub const END: Token = b'.' as Token;
/// A sequence that holds this token has logits that are not finite.
pub const POISON: Token = b'!' as Token;
pub const DRAFT_POSITIONS: usize = 300;
const COPY: Token = b'>' as Token;
const EDITED: Token = b'x' as Token;

/// Each of its three layers costs a token for each row of an image.
pub const TOWER: ImageLimits = ImageLimits {
    grid: PatchGrid { patch: 1, merge: 1, sides: Sides::Any },
    size: TowerSize { most_patches: 100, small_patches: 0, slice_patches: 100 },
    layers: 2,
    windowed: 0,
    patch_cost: 1.0,
    key_cost: 0.0,
    is_bidirectional: false,
    cached_rows: 100,
};
/// The token at the rows of every image.
const IMAGE: Token = b'#' as Token;

/// All that a scheduler starts from.
#[derive(Clone, Debug)]
pub struct Limits {
    pub layout: CacheLayout,
    pub blocks: usize,
    pub slots: usize,
    pub slot_bytes: usize,
    pub prefill_tokens: usize,
    pub sequences: usize,
    pub requests: usize,
    pub images: Option<ImageLimits>,
    pub speculation: Speculation,
}

impl Limits {
    pub fn of_batches(&self) -> penstock_scheduler::Limits {
        let Self { ref layout, blocks, slots, slot_bytes, prefill_tokens, sequences, requests, images, .. } = *self;
        penstock_scheduler::Limits {
            layout: layout.clone(),
            blocks,
            slots,
            slot_bytes,
            prefill_tokens,
            sequences,
            requests,
            images,
        }
    }
}

pub fn limits(blocks: usize) -> Limits {
    let layout = CacheLayout {
        block_tokens: BLOCK_TOKENS,
        groups: vec![AttentionType::Full],
        source_groups: 1,
        rope_length: None,
    };
    Limits {
        layout,
        blocks,
        slots: 0,
        slot_bytes: 1000,
        prefill_tokens: 100,
        sequences: 100,
        requests: 100,
        images: Some(TOWER),
        speculation: Speculation::default(),
    }
}

/// Drafts of up to `tokens` from n-grams, at the costs of a CPU.
pub fn speculation(tokens: usize) -> Speculation {
    Speculation { tokens, from_source: true, early_row_cost: 0.1, row_cost: 0.2, ..Speculation::default() }
}

/// A token a letter.
pub fn tokens(text: &str) -> Vec<Token> {
    text.bytes().map(Token::from).collect()
}

pub fn request(prompt: &str, max_new_tokens: usize) -> Request {
    Request {
        source: Vec::new(),
        prompt: tokens(prompt),
        max_new_tokens,
        end_tokens: Vec::new(),
        sampling: Arc::default(),
        search: Search::Choices(1),
        score_prompt: false,
        cache_salt: None,
        images: Vec::new(),
        audio: None,
        adapter: None,
    }
}

/// As [`request`], but each run of one digit in the `prompt` is an image, whose pixels are that digit.
pub fn with_images(prompt: &str, max_new_tokens: usize) -> Request {
    let (mut request, mut start) = (request(prompt, max_new_tokens), 0);
    for run in prompt.as_bytes().chunk_by(|a, b| a == b) {
        let rows = start..start + run.len();
        start = rows.end;
        if run[0].is_ascii_digit() {
            let mut hash = [run[0]; 32];
            hash[0] = run.len() as u8;
            let image = Arc::new(Image { hash, width: run.len(), height: 1, rgb: run.repeat(3) });
            request.prompt[rows.clone()].fill(IMAGE);
            request.images.push(PromptImage { image, rows: vec![rows] });
        }
    }
    request
}

pub fn beams(width: usize) -> Search {
    Search::Beams(Beams { width, length_penalty: 1.0, early_stopping: EarlyStopping::WhenUnlikely })
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The made-up model's logprob for `token` after a context with this hash.
fn score(context: u64, token: Token) -> TokenLogprob {
    TokenLogprob { token, logprob: -((hash((context, token)) % 4096) as f32) / 1024.0 }
}

/// The made-up model's tokens after `tokens`, best first. After a `>` it copies the source, or else the prompt, and then
/// ends. It changes each `x` that it copies.
fn ranked(source: &[Token], rope_length: usize, tokens: &[Token]) -> Vec<TokenLogprob> {
    let context = hash((source, rope_length, tokens));
    let mut all: Vec<TokenLogprob> = self::tokens("abcd.").into_iter().map(|token| score(context, token)).collect();
    all.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
    if let Some(mark) = tokens.iter().position(|&token| token == COPY) {
        let original = if source.is_empty() { &tokens[..mark] } else { source };
        let token = original.get(tokens.len() - mark - 1).map_or(END, |&token| token + Token::from(token == EDITED));
        all.retain(|other| other.token != token);
        all.insert(0, TokenLogprob { token, logprob: 0.0 });
    }
    all
}

/// A grammar whose mask is the output that it was given, so that the shard can tell whose it is. It knows the `text`
/// that the output is to have, if any.
#[derive(Clone, Default)]
struct Echo {
    output: Vec<Token>,
    text: Vec<Token>,
}

impl GrammarMatcher for Echo {
    fn fork(&self) -> Box<dyn GrammarMatcher> {
        Box::new(self.clone())
    }

    fn allowed(&mut self, output: &[Token]) -> Result<Mask, GrammarError> {
        assert!(output.starts_with(&self.output), "a grammar went to another sequence");
        self.output = output.to_vec();
        Ok(output.into())
    }

    fn forced(&mut self, output: &[Token], most: usize) -> Vec<Token> {
        self.allowed(output).unwrap();
        self.text.iter().skip(output.len()).take(most).copied().collect()
    }
}

#[derive(Clone)]
struct Copy {
    request: RequestId,
    rope_length: usize,
    tokens: Vec<Token>,
    /// How many of the last tokens a draft has put in doubt.
    doubtful: usize,
    /// Whether the draft model has been asked about it.
    was_drafted: bool,
    tables: Vec<Vec<Block>>,
    source: Option<SourceView>,
    images: Arc<[PlacedImage]>,
    /// The step that last sampled for it, and the token. A row that fails leaves token 0.
    sampled: Option<(u64, Token)>,
    /// Only a sequence that has ended may go without its mask.
    missed_a_mask: bool,
}

pub struct Sim {
    pub scheduler: Scheduler,
    pub events: HashMap<RequestId, Vec<Event>>,
    /// The step last planned.
    pub planned: Step,
    /// How many steps were planned ahead.
    pub ahead: usize,
    /// Of a hundred tokens, how many the draft model gets right.
    pub agreement: u64,
    /// What the draft model says when it is wrong.
    pub blunder: Token,
    /// Whether the draft model has no room for any sequence, and so forgets each that it is asked about.
    pub draft_model_is_full: bool,
    /// Of a hundred masks of the requests to come, how many are late.
    pub mask_delays: u64,
    /// The seconds that a step takes, given its rows and the draft model's steps.
    pub timer: Box<dyn FnMut(usize, usize) -> f32>,
    /// The times of all steps so far.
    pub times: Vec<Duration>,
    /// Whether it answers a step only when it has the next, as a GPU does.
    overlaps: bool,
    unanswered: Option<StepOutput>,
    last_run: u64,
    limits: Limits,
    requests: Vec<Request>,
    guided: Vec<bool>,
    /// The owner of the request that is being submitted.
    owner: Option<Owner>,
    sequences: HashMap<SequenceId, Copy>,
    cache: Vec<[u64; BLOCK_TOKENS]>,
    states: Vec<u64>,
    /// The encoder cache, and the image that each of the tower's lanes has taken up to some part.
    pub encoded: HashMap<ImageKey, Arc<Image>>,
    in_tower: [Option<(ImageKey, Arc<Image>, usize)>; 2],
    /// How many images the tower has begun.
    pub encodings: usize,
}

impl Sim {
    pub fn new(limits: Limits) -> Self {
        Self {
            scheduler: Scheduler::new(limits.of_batches(), limits.speculation),
            events: HashMap::new(),
            planned: Step::default(),
            ahead: 0,
            agreement: 80,
            blunder: Token::from(b'z'),
            draft_model_is_full: false,
            mask_delays: 0,
            timer: Box::new(|rows, rounds| (4 + rows + rounds) as f32),
            times: Vec::new(),
            overlaps: false,
            unanswered: None,
            last_run: 0,
            cache: vec![[0; BLOCK_TOKENS]; limits.blocks],
            states: vec![0; limits.slots],
            limits,
            requests: Vec::new(),
            guided: Vec::new(),
            owner: None,
            sequences: HashMap::new(),
            encoded: HashMap::new(),
            in_tower: [None, None],
            encodings: 0,
        }
    }

    /// With two steps in flight.
    pub fn overlapping(limits: Limits) -> Self {
        Self { overlaps: true, ..Self::new(limits) }
    }

    /// Every second request has a grammar.
    pub fn submit(&mut self, request: Request) -> RequestId {
        self.submit_as(request, (self.requests.len() % 2 == 1).then_some("aab"))
    }

    /// With a grammar that says that the output begins with `text`.
    pub fn submit_guided(&mut self, request: Request, text: &str) -> RequestId {
        self.submit_as(request, Some(text))
    }

    pub fn submit_unguided(&mut self, request: Request) -> RequestId {
        self.submit_as(request, None)
    }

    /// Without an owner, each request is a call of its own.
    pub fn submit_for(&mut self, owner: Owner, request: Request) -> RequestId {
        self.owner = Some(owner);
        self.submit(request)
    }

    fn submit_as(&mut self, request: Request, forced: Option<&str>) -> RequestId {
        // Its own allocation is how `apply` tells whose sequence is being opened.
        let request = Request { sampling: Arc::new((*request.sampling).clone()), ..request };
        self.requests.push(request.clone());
        let id = self.requests.len() as RequestId - 1;
        self.guided.push(forced.is_some());
        let owner = self.owner.take().unwrap_or(Owner::anonymous(id));
        self.scheduler.submit(
            id,
            owner,
            request,
            forced.map(|text| delayed(Echo { output: Vec::new(), text: tokens(text) }, self.mask_delays)),
        );
        id
    }

    /// The positions that the step computed, for each entry's request.
    pub fn step(&mut self) -> Vec<(RequestId, Range<usize>)> {
        self.step_with(|_| {})
    }

    /// `meanwhile` runs between planning the step and absorbing an output: its own, or with two in flight the last one's.
    pub fn step_with(&mut self, meanwhile: impl FnOnce(&mut Scheduler)) -> Vec<(RequestId, Range<usize>)> {
        let step = self.scheduler.plan();
        self.scheduler.audit().unwrap();
        let output = step.as_ref().map(|step| self.run(step));
        self.complete(step, output, meanwhile);
        self.work(&self.planned)
    }

    fn complete(&mut self, step: Option<Step>, output: Option<StepOutput>, meanwhile: impl FnOnce(&mut Scheduler)) {
        let last = self.unanswered.take();
        self.ahead += usize::from(output.is_some() && last.is_some());
        meanwhile(&mut self.scheduler);
        let mut events = last.map_or(Vec::new(), |last| self.absorb(last));
        if let Some(step) = &step {
            let draft = |it: &Entry| (it.sequence, self.sequences[&it.sequence].tokens[it.position + 1..].to_vec());
            let drafts = step.entries.iter().filter(|it| step.reports_drafts && is_by_model(it)).map(draft).collect();
            let masks = if step.masked { self.scheduler.masks(drafts, &mut events) } else { Masks::new() };
            self.check_masks(step, masks);
        }
        match output {
            Some(output) if !self.overlaps => events.extend(self.absorb(output)),
            output => self.unanswered = output,
        }
        for (id, event) in events {
            self.events.entry(id).or_default().push(event);
        }
        self.scheduler.audit().unwrap();
        self.scheduler.recycle(replace(&mut self.planned, step.unwrap_or_default()));
    }

    fn absorb(&mut self, output: StepOutput) -> Vec<(RequestId, Event)> {
        let took = self.times[self.times.len() - 1 - usize::from(output.number < self.last_run)];
        self.scheduler.absorb(output, took)
    }

    fn work(&self, step: &Step) -> Vec<(RequestId, Range<usize>)> {
        let work = |entry: &Entry| {
            let copy = &self.sequences[&entry.sequence];
            (copy.request, entry.position..copy.tokens.len())
        };
        step.entries.iter().map(work).collect()
    }

    /// The shard dies with the next step planned, and a new one takes its place. Returns the poison request.
    pub fn crash(&mut self) -> Option<RequestId> {
        self.scheduler.plan();
        self.replace_shard()
    }

    /// A step, unless its work `is_fatal` to the shard.
    pub fn step_unless(&mut self, is_fatal: impl Fn(&[(RequestId, Range<usize>)]) -> bool) -> Result<(), Option<u64>> {
        let step = self.scheduler.plan();
        let output = step.as_ref().map(|step| self.run(step));
        if step.as_ref().is_some_and(|step| is_fatal(&self.work(step))) {
            return Err(self.replace_shard());
        }
        self.complete(step, output, |_| {});
        Ok(())
    }

    fn replace_shard(&mut self) -> Option<RequestId> {
        (self.unanswered, self.sequences, self.encoded, self.in_tower) = Default::default();
        self.cache.fill([0; BLOCK_TOKENS]);
        self.states.fill(0);
        let poison_request = self.scheduler.restart();
        self.scheduler.audit().unwrap();
        poison_request
    }

    pub fn finish(&mut self) {
        for _ in 0..100_000 {
            let load = self.scheduler.load();
            if load.waiting + load.running == 0 && self.unanswered.is_none() {
                return assert_eq!((load.blocks_in_use, load.slots_in_use), (0, 0));
            }
            self.step();
        }
        panic!("the requests never end");
    }

    /// The tokens reported so far for one choice.
    pub fn output(&self, id: RequestId, wanted: u32) -> Vec<Token> {
        let token = |event: &Event| match event {
            Event::Token { choice, sampled, .. } if *choice == wanted => Some(sampled.chosen.token),
            _ => None,
        };
        self.events.get(&id).into_iter().flatten().filter_map(token).collect()
    }

    fn run(&mut self, step: &Step) -> StepOutput {
        step.changes.iter().for_each(|change| self.apply(change));
        step.copies.iter().for_each(|&(from, to)| self.cache[to as usize] = self.cache[from as usize]);
        for source in &step.sources {
            assert_eq!(source.table.len(), self.limits.layout.source_blocks(source.tokens.len()));
            for (group, table) in source.table.chunks(source.tokens.len().div_ceil(BLOCK_TOKENS)).enumerate() {
                for at in 0..source.tokens.len() {
                    *place(&mut self.cache, table, at) = hash((&source.tokens, group, at));
                }
            }
        }
        let encoded: usize = step.sources.iter().map(|source| source.tokens.len()).sum();
        assert!(step.sources.len() == 1 || encoded <= self.limits.prefill_tokens);

        step.evicted_images.iter().for_each(|key| assert!(self.encoded.remove(key).is_some()));
        step.encodes.iter().for_each(|encode| self.encode(encode));
        step.entries.iter().for_each(|entry| self.store(entry, step.number));
        self.recur(&step.entries);
        let rows: usize = step.entries.iter().map(|it| self.sequences[&it.sequence].tokens.len() - it.position).sum();
        assert!(rows <= (self.limits.prefill_tokens + self.limits.sequences).max(self.limits.speculation.most_rows()));
        let rounds =
            step.entries.iter().filter(|it| is_by_model(it)).map(|it| self.sequences[&it.sequence].doubtful - 1);
        self.times.push(Duration::from_secs_f32((self.timer)(rows, rounds.max().unwrap_or(0))));
        self.last_run = step.number;
        let mut output = StepOutput { number: step.number, outcomes: Vec::new() };
        for entry in &step.entries {
            let Some(outcome) = self.answer(entry) else { continue };
            if matches!(&entry.want, Want::Sample(choices) if choices.len() == 1) {
                let token = outcome.as_ref().map_or(0, |outcome| outcome.next[0].token);
                self.sequences.get_mut(&entry.sequence).unwrap().sampled = Some((step.number, token));
            }
            output.outcomes.push((entry.sequence, outcome));
        }
        output
    }

    fn encode(&mut self, Encode { key, image, parts }: &Encode) {
        let limits = self.limits.images.unwrap();
        if let Some(image) = image {
            self.encodings += 1;
            self.in_tower[limits.size.lane(image.width * image.height)] = Some((*key, image.clone(), 0));
        }
        let lane = self.in_tower.iter_mut().find(|lane| lane.as_ref().is_some_and(|it| it.0 == *key)).unwrap();
        let (_, image, next_part) = lane.take().unwrap();
        let all = limits.parts(image.width * image.height);
        assert!(next_part == parts.start && !parts.is_empty() && parts.end <= all);
        *lane = (parts.end < all).then(|| (*key, image.clone(), parts.end));
        assert!(lane.is_some() || self.encoded.insert(*key, image).is_none());
    }

    fn check_masks(&mut self, step: &Step, mut masks: Masks) {
        for entry in step.entries.iter().filter(|entry| entry.want != Want::Nothing) {
            let copy = self.sequences.get_mut(&entry.sequence).unwrap();
            match masks.remove(&entry.sequence) {
                Some(masks) => {
                    let prompt = self.requests[copy.request as usize].prompt.len();
                    let ends = entry.position + entry.tokens.len()..=copy.tokens.len();
                    assert!(masks.iter().map(|mask| &**mask).eq(ends.map(|end| &copy.tokens[prompt..end])));
                }
                None => copy.missed_a_mask = self.guided[copy.request as usize],
            }
        }
        assert!(masks.is_empty(), "a mask is for no entry");
    }

    fn apply(&mut self, change: &Change) {
        match change.clone() {
            Change::Open { sequence, sampling, tokens, source, rope_length, .. } => {
                let request = self.requests.iter().position(|it| Arc::ptr_eq(&it.sampling, &sampling)).unwrap() as u64;
                let tables = vec![Vec::new(); self.limits.layout.groups.len()];
                let (doubtful, was_drafted, sampled, missed_a_mask) = Default::default();
                let copy = Copy {
                    request,
                    rope_length,
                    tokens,
                    doubtful,
                    was_drafted,
                    tables,
                    source,
                    images: Arc::default(),
                    sampled,
                    missed_a_mask,
                };
                assert!(self.sequences.insert(sequence, copy).is_none());
            }
            Change::Images { sequence, images } => {
                let copy = self.sequences.get_mut(&sequence).unwrap();
                for PromptImage { image, rows } in &self.requests[copy.request as usize].images {
                    let cached = copy.tokens.iter_mut().take(rows[0].end).skip(rows[0].start);
                    cached.for_each(|token| *token = row_of(image));
                }
                copy.images = images;
            }
            Change::Fork { from, to } => assert!(self.sequences.insert(to, self.sequences[&from].clone()).is_none()),
            Change::Close(sequence) => assert!(self.sequences.remove(&sequence).is_some()),
        }
    }

    fn store(&mut self, entry: &Entry, step: u64) {
        let copy = self.sequences.get_mut(&entry.sequence).unwrap();
        assert!(copy.tokens.drain(entry.position..).len() <= take(&mut copy.doubtful) && !copy.missed_a_mask);
        match copy.sampled.take() {
            Some((sampled_in, token)) if entry.tokens == [LAST_SAMPLED] && sampled_in + 1 == step => {
                copy.tokens.push(token)
            }
            _ => copy.tokens.extend(&entry.tokens),
        }
        assert!(!copy.tokens.contains(&LAST_SAMPLED));
        for image in &copy.images[PlacedImage::within(&copy.images, entry.position..copy.tokens.len())] {
            assert!(!self.limits.images.unwrap().is_bidirectional || image.span().end <= copy.tokens.len());
            let rows = image.span().start.max(entry.position)..image.span().end.min(copy.tokens.len());
            copy.tokens[rows].fill(row_of(&self.encoded[&image.key]));
        }
        let Request { source, prompt, max_new_tokens, .. } = &self.requests[copy.request as usize];
        if let Want::Verify { choice, draft } = &entry.want {
            assert!(self.unanswered.is_none() && entry.tokens.len() == 1);
            assert!(!matches!(draft, Draft::Model { most: 0, .. }) && *draft != Draft::Tokens(Vec::new()));
            match draft {
                Draft::Tokens(tokens) => copy.tokens.extend(tokens),
                Draft::Model { most, source: given } => {
                    assert_eq!(given[..], *if replace(&mut copy.was_drafted, true) { &[] } else { &source[..] });
                    let count = *most.min(&DRAFT_POSITIONS.saturating_sub(entry.position));
                    copy.was_drafted = count > 0 && !self.draft_model_is_full;
                    for _ in 0..count * usize::from(copy.was_drafted) {
                        let right = ranked(source, copy.rope_length, &copy.tokens)[*choice as usize % 5].token;
                        copy.tokens.push(if hash(&copy.tokens) % 100 < self.agreement { right } else { self.blunder });
                    }
                }
            }
            copy.doubtful = copy.tokens.len() - entry.position;
            assert!(copy.doubtful <= 1 + self.limits.speculation.tokens);
        }
        assert!(copy.tokens.len() < prompt.len() + max_new_tokens);
        for (group, (table, edit)) in copy.tables.iter_mut().zip(&entry.tables).enumerate() {
            assert!(edit.keep <= table.len());
            table.splice(edit.keep.., edit.append.clone());
            for at in entry.position..copy.tokens.len() {
                *place(&mut self.cache, table, at) = hash((source, group, copy.rope_length, &copy.tokens[..=at]));
            }
        }
    }

    /// Checks the state that each entry starts from, and that the entries could run in any order. Then stores states.
    fn recur(&mut self, entries: &[Entry]) {
        if self.states.is_empty() {
            return assert!(entries.iter().all(|entry| entry.state == Default::default()));
        }
        let mut stored = HashSet::new();
        assert!(entries.iter().flat_map(|entry| &entry.state.stores).all(|&(_, slot)| stored.insert(slot)));
        for Entry { sequence, position, tokens, state, want, .. } in entries {
            let copy = &self.sequences[sequence];
            let Request { source, cache_salt, .. } = &self.requests[copy.request as usize];
            let after = |len: usize| hash((source, cache_salt, copy.rope_length, &copy.tokens[..len]));
            assert_eq!(state.from.map(|slot| self.states[slot as usize]), (*position > 0).then(|| after(*position)));
            let is_own = |slot| state.stores.iter().any(|&(_, own)| own == slot);
            assert!(state.from.is_none_or(|slot| is_own(slot) || !stored.contains(&slot)));
            assert!(state.stores.is_sorted_by(|a, b| a.0 < b.0));
            assert!(matches!(want, Want::Verify { .. }) || state.stores.last().unwrap().0 == tokens.len() - 1);
            // A draft that is not finite spoils all the rows of its entry.
            let is_spoiled = copy.tokens[position + tokens.len()..].contains(&POISON);
            for &(row, slot) in state.stores.iter().filter(|(row, _)| position + row < copy.tokens.len()) {
                self.states[slot as usize] = if is_spoiled { 0 } else { after(position + row + 1) };
            }
        }
    }

    fn answer(&mut self, entry: &Entry) -> Option<Result<Outcome, StepFailure>> {
        let copy = &self.sequences[&entry.sequence];
        let source = &self.requests[copy.request as usize].source;
        assert_eq!(copy.source.as_ref().map_or(0, |view| view.len), source.len());
        let tables = copy.source.iter().flat_map(|view| view.table.chunks(view.len.div_ceil(BLOCK_TOKENS)));
        for (group, table) in tables.enumerate() {
            (0..source.len()).for_each(|at| assert_eq!(*place(&mut self.cache, table, at), hash((source, group, at))));
        }
        for (group, (table, reach)) in copy.tables.iter().zip(&self.limits.layout.groups).enumerate() {
            let first = if let AttentionType::SlidingWindow(size) = reach {
                (entry.position + 1).saturating_sub(*size)
            } else {
                0
            };
            for at in first..copy.tokens.len() {
                assert_eq!(
                    *place(&mut self.cache, table, at),
                    hash((source, group, copy.rope_length, &copy.tokens[..=at]))
                );
            }
        }

        let context = |len: usize| hash((source, copy.rope_length, &copy.tokens[..len]));
        let vocabulary = ranked(source, copy.rope_length, &copy.tokens);
        let (mut drafted, mut accepted) = (0, Vec::new());
        let next = match &entry.want {
            Want::Nothing if entry.score.is_empty() => return None,
            Want::Nothing => Vec::new(),
            Want::Pool { .. } => unreachable!("the simulated model generates"),
            Want::Sample(choices) => choices.clone().map(|choice| vocabulary[choice as usize % 5]).collect(),
            Want::Candidates(count) => vocabulary.into_iter().take(*count).collect(),
            Want::Verify { choice, .. } => {
                let chosen = |len: usize| ranked(source, copy.rope_length, &copy.tokens[..len])[*choice as usize % 5];
                let draft = entry.position + 1..copy.tokens.len();
                let right = draft.clone().take_while(|&at| chosen(at).token == copy.tokens[at]);
                (drafted, accepted) =
                    (draft.len(), right.map(|at| Sampled { chosen: chosen(at), top: Vec::new() }).collect());
                vec![chosen(draft.start + accepted.len())]
            }
        };
        let scored = |(len, &token): (usize, &Token)| Sampled { chosen: score(context(len), token), top: Vec::new() };
        let prompt_logprobs = (entry.position + 1..).zip(&entry.score).map(scored).collect();
        let outcome = Outcome { prompt_logprobs, drafted, accepted, next, ..Outcome::default() };
        Some(if copy.tokens.contains(&POISON) { Err(StepFailure::LogitsNotFinite) } else { Ok(outcome) })
    }
}

/// What stands for an image's row among a sequence's tokens, so that all hashes cover its pixels.
fn row_of(image: &Image) -> Token {
    1000 + hash(image.hash) as Token % 1000
}

fn is_by_model(entry: &Entry) -> bool {
    matches!(entry.want, Want::Verify { draft: Draft::Model { .. }, .. })
}

fn place<'a>(cache: &'a mut [[u64; BLOCK_TOKENS]], table: &[Block], position: usize) -> &'a mut u64 {
    &mut cache[table[position / BLOCK_TOKENS] as usize][position % BLOCK_TOKENS]
}
