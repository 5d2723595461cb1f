//! Random traffic on small pools. `Sim` audits the pool and every cache read at each step.

use std::num::NonZeroU16;

use penstock_protocol::{AttentionType, ImageLimits, RopeLength, TowerSize};
use penstock_scheduler::{Event, Load, Owner, Request, Search, Speculation};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::sim::{END, Limits, POISON, Sim, TOWER, beams, limits, request, speculation, tokens, with_images};

/// Two letters make shared prefixes common.
fn text(rng: &mut StdRng, longest: usize) -> String {
    (0..rng.random_range(1..=longest)).map(|_| if rng.random_bool(0.9) { 'a' } else { 'b' }).collect()
}

/// A prompt with up to three images out of a few, none of which is longer than `longest`.
fn with_random_images(rng: &mut StdRng, request: Request, longest: usize) -> Request {
    let mut prompt = String::new();
    for _ in 0..rng.random_range(1..4) {
        prompt +=
            &(text(rng, 3) + &["1", "2"].choose(rng).unwrap().repeat(longest.min(*[1, 3, 9].choose(rng).unwrap())));
    }
    let Request { prompt, images, .. } = with_images(&(prompt + ["", "a", "b>"].choose(rng).unwrap()), 1);
    Request { prompt, images, ..request }
}

fn random_request(rng: &mut StdRng, limits: &Limits, has_encoder: bool) -> Option<Request> {
    let searches = [Search::Choices(1), Search::Choices(1), Search::Choices(3), beams(2), beams(4)];
    let mut request = Request {
        source: if has_encoder { tokens(&text(rng, 14)) } else { Vec::new() },
        end_tokens: if rng.random_bool(0.5) { vec![END] } else { Vec::new() },
        search: *searches.choose(rng).unwrap(),
        score_prompt: rng.random_bool(0.2),
        cache_salt: None,
        ..request(&text(rng, if has_encoder { 2 } else { 22 }), rng.random_range(1..30))
    };
    if limits.images.is_some() && !has_encoder && rng.random_bool(0.7) {
        request = with_random_images(rng, request, limits.prefill_tokens);
    }
    if limits.speculation.tokens > 0 && rng.random_bool(0.6) {
        // It copies, so that n-grams are often right.
        request.prompt.extend(tokens(">"));
    }
    let longest =
        limits.of_batches().longest_output(request.source.len(), request.prompt.len(), request.search.beams());
    request.max_new_tokens = request.max_new_tokens.min(longest);
    (longest > 0).then_some(request)
}

/// A request's events, choice by choice, without what may depend on the cache.
fn by_choice(events: &[Event]) -> Vec<Event> {
    let mut events: Vec<Event> = events.iter().filter(|it| !matches!(it, Event::Started { .. })).cloned().collect();
    events.sort_by_key(|event| if let Event::Token { choice, .. } = event { *choice } else { 0 });
    events
}

#[test]
fn any_traffic_ends_with_every_request_answered_as_it_would_be_alone() {
    assert_eq!(simulate(Sim::new, |_| Speculation::default()).0, 0);
}

#[test]
fn two_steps_in_flight_change_no_answer() {
    let (ahead, _) = simulate(Sim::overlapping, |_| Speculation::default());
    assert!(ahead > 10_000, "too few steps were planned ahead to test it: {ahead}");
}

#[test]
fn drafts_change_no_answer() {
    for start in [Sim::new, Sim::overlapping] {
        let (_, loads) = simulate(start, |rng| Speculation {
            early_row_cost: 0.02,
            row_cost: 0.02,
            learns_costs: rng.random_bool(0.2),
            model_cost: rng.random_bool(0.5).then_some(0.05),
            ..speculation(rng.random_range(1..12))
        });
        for from in [|load: &Load| load.from_ngrams, |load: &Load| load.from_model] {
            let accepted: u64 = loads.iter().map(|load| from(load).accepted).sum();
            let rejected = loads.iter().map(|load| from(load).drafted).sum::<u64>() - accepted;
            assert!(accepted.min(rejected) > 2000, "too few drafts to test them: {accepted} and {rejected}");
        }
    }
}

#[test]
fn late_masks_change_no_answer() {
    fn late(mut sim: Sim) -> Sim {
        sim.mask_delays = 30;
        sim
    }
    for start in [|limits| late(Sim::new(limits)), |limits| late(Sim::overlapping(limits))] {
        simulate(start, |rng| speculation(rng.random_range(0..8)));
    }
}

#[test]
fn crashing_shards_change_no_answer() {
    for start in [Sim::new, Sim::overlapping] {
        simulate_with_crashes(start, |rng| speculation(rng.random_range(0..8)), 0.1);
    }
}

/// Compares each request's events with those that it has alone, in lockstep and without drafts. Returns the steps planned
/// ahead, and each run's last load.
fn simulate(start: fn(Limits) -> Sim, speculation: fn(&mut StdRng) -> Speculation) -> (usize, Vec<Load>) {
    simulate_with_crashes(start, speculation, 0.0)
}

/// The shard dies before a step with the chance `crash_rate`. A request that is blamed for it is left out.
fn simulate_with_crashes(
    start: fn(Limits) -> Sim,
    speculation: fn(&mut StdRng) -> Speculation,
    crash_rate: f64,
) -> (usize, Vec<Load>) {
    let (mut loads, mut ahead, mut resumed) = (Vec::new(), 0, 0);
    for seed in 0..600 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let groups = [
            vec![AttentionType::Full],
            vec![AttentionType::SlidingWindow(6)],
            vec![AttentionType::SlidingWindow(3), AttentionType::Full, AttentionType::SlidingWindow(9)],
        ];
        let mut tight =
            Limits { prefill_tokens: rng.random_range(1..20), sequences: rng.random_range(4..12), ..limits(0) };
        tight.layout.groups = groups.choose(rng).unwrap().clone();
        tight.layout.source_groups = tight.layout.groups.len();
        let rope_lengths =
            [None, None, Some(RopeLength::Prompt { past: 9 }), Some(RopeLength::LongSequence { past: 13 })];
        tight.layout.rope_length = *rope_lengths.choose(rng).unwrap();
        tight.blocks = rng.random_range(6..24) * tight.layout.groups.len();
        let has_encoder = rng.random_bool(0.4);
        tight.speculation = speculation(rng);
        // The later seeds are hybrids, most of them short of slots.
        if seed >= 400 {
            tight.slots = *[1, 2, 3, 4, 6, 9, 16, 60].choose(rng).unwrap();
            tight.slot_bytes = if seed % 2 == 0 { 1 << 30 } else { 1 };
        }
        // Every fifth seed has images. No hybrid attends to them both ways.
        tight.images = (seed % 5 == 1).then(|| ImageLimits {
            patch_cost: *[0.1, 1.0].choose(rng).unwrap(),
            is_bidirectional: tight.slots == 0 && rng.random_bool(0.5),
            cached_rows: rng.random_range(0..12),
            size: TowerSize { small_patches: seed as usize % 4, slice_patches: 1 + seed as usize % 7, ..TOWER.size },
            ..TOWER
        });

        let (mut sim, mut kept) = (start(tight.clone()), Vec::new());
        if seed % 8 == 0 {
            sim.blunder = POISON;
        }
        for _ in 0..60 {
            if let Some(request) = random_request(rng, &tight, has_encoder).filter(|_| rng.random_bool(0.3)) {
                // Every third seed has one key and a call for each request. The others have few keys and calls.
                let key = rng.random_range(0..3);
                let owner =
                    Owner { key, weight: NonZeroU16::MIN.saturating_add(key as u16), call: kept.len() as u64 / 3 };
                let id =
                    if seed % 3 == 0 { sim.submit(request.clone()) } else { sim.submit_for(owner, request.clone()) };
                kept.push((id, request));
            }
            if crash_rate > 0.0 && rng.random_bool(crash_rate) {
                let poison_request = sim.crash();
                kept.retain(|(id, _)| Some(*id) != poison_request);
            }
            let leaver = (!kept.is_empty() && rng.random_bool(0.05)).then(|| rng.random_range(0..kept.len()));
            let leaver = leaver.map(|index| kept.swap_remove(index).0);
            sim.step_with(|scheduler| leaver.into_iter().for_each(|id| scheduler.cancel(id, None)));
        }
        sim.finish();
        let was_spared = |event: &Event| matches!(event, Event::Started { cached_tokens } if *cached_tokens > 0);
        if tight.slots > 0 && !has_encoder {
            resumed += sim.events.values().flatten().filter(|event| was_spared(event)).count();
        }
        loads.push(sim.scheduler.load());
        ahead += sim.ahead;

        for (id, request) in kept {
            let mut alone = Sim::new(Limits { layout: tight.layout.clone(), ..limits(1000) });
            let only = alone.submit(request);
            alone.finish();
            assert_eq!(by_choice(&sim.events[&id]), by_choice(&alone.events[&only]), "seed {seed}, request {id}");
        }
    }
    let preemptions: u64 = loads.iter().map(|load| load.preemptions).sum();
    assert!(preemptions > 400, "the pools were too roomy to test preemption: {preemptions}");
    assert!(resumed > 100, "too few requests started from a snapshot to test it: {resumed}");
    (ahead, loads)
}
