//! What the router spends on a decode step, with a shard that takes no time: `cargo bench -p penstock-scheduler`.
//!
//! Items are sequences. Ten times the sequences should take ten times as long, and ten times the context no longer.

use std::sync::Arc;
use std::time::Duration;

use divan::counter::ItemsCount;
use divan::{AllocProfiler, Bencher};
use penstock_protocol::{AttentionType, CacheLayout, Outcome, Step, StepOutput, Token, TokenLogprob, Want};
use penstock_scheduler::{Limits, Owner, Request, Scheduler, Search, Speculation};

#[global_allocator]
static ALLOCATOR: AllocProfiler = AllocProfiler::system();

/// A sample is as many steps as a block has tokens, so that each sequence fills and hashes one.
const BLOCK_TOKENS: usize = 16;
const SIZES: [(usize, usize); 7] =
    [(1, 200), (1, 20_000), (10, 200), (100, 200), (100, 2000), (1000, 200), (1000, 2000)];

fn main() {
    divan::main();
}

/// `(sequences, tokens in each prompt)`
#[divan::bench(args = SIZES, sample_size = BLOCK_TOKENS as u32, sample_count = 20)]
fn decoder(bencher: Bencher, (sequences, context): (usize, usize)) {
    steps(bencher, sequences, 0, |text| (Vec::new(), text(context)));
}

/// `(sequences, tokens in each source)`
#[divan::bench(args = SIZES, sample_size = BLOCK_TOKENS as u32, sample_count = 20)]
fn encoder_decoder(bencher: Bencher, (sequences, context): (usize, usize)) {
    steps(bencher, sequences, 0, |text| (text(context), text(1)));
}

/// As many requests wait as run, and all are of eight keys, so that each step works out the shares.
#[divan::bench(args = [16, 160, 1600], sample_size = BLOCK_TOKENS as u32, sample_count = 20)]
fn queued(bencher: Bencher, sequences: usize) {
    steps(bencher, sequences, sequences, |text| (Vec::new(), text(200)));
}

/// `input` makes a source and a prompt, from texts of the lengths that it asks for.
fn steps(
    bencher: Bencher,
    sequences: usize,
    waiting: usize,
    input: impl Fn(&dyn Fn(usize) -> Vec<Token>) -> (Vec<Token>, Vec<Token>),
) {
    let limits = Limits {
        layout: CacheLayout {
            block_tokens: BLOCK_TOKENS,
            groups: vec![AttentionType::Full],
            source_groups: 1,
            rope_length: None,
        },
        blocks: 1 << 20,
        slots: 0,
        slot_bytes: 0,
        prefill_tokens: 1 << 30,
        sequences,
        requests: sequences,
        images: None,
    };
    let speculation =
        Speculation { tokens: 7, from_source: true, early_row_cost: 0.1, row_cost: 0.2, ..Speculation::default() };
    let mut scheduler = Scheduler::new(limits, speculation);
    for id in 0..(sequences + waiting) as u64 {
        let (source, prompt) = input(&|len| (0..len).map(|position| token(id, position)).collect());
        let (sampling, search) = (Arc::default(), Search::Choices(1));
        let end_tokens = vec![Token::MAX - 1];
        scheduler.submit(
            id,
            Owner { key: id % 8, ..Owner::anonymous(id) },
            Request {
                source,
                prompt,
                max_new_tokens: 1000,
                end_tokens,
                sampling,
                search,
                score_prompt: false,
                cache_salt: None,
                images: Vec::new(),
                audio: None,
                adapter: None,
            },
            None,
        );
    }
    let mut step = || {
        let step = scheduler.plan().expect("every request is running");
        assert_eq!(step.entries.len(), sequences);
        let output = answer(&step);
        scheduler.recycle(step);
        (scheduler.absorb(output, Duration::ZERO), scheduler.load())
    };
    // The first reads the prompts, and the second indexes their n-grams.
    _ = [step(), step()];
    bencher.counter(ItemsCount::new(sequences)).bench_local(|| _ = divan::black_box(step()));
}

/// One that looks random.
fn token(sequence: u64, position: usize) -> Token {
    let mixed = (sequence << 32 | position as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 49) as Token
}

fn answer(step: &Step) -> StepOutput {
    let outcomes = step.entries.iter().map(|entry| {
        let next = vec![TokenLogprob { token: token(entry.sequence << 16, entry.position), logprob: 0.0 }];
        let drafted = usize::from(matches!(entry.want, Want::Verify { .. }));
        (entry.sequence, Ok(Outcome { next, drafted, ..Outcome::default() }))
    });
    StepOutput { number: step.number, outcomes: outcomes.collect() }
}
