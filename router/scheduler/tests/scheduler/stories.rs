use penstock_protocol::{AttentionType, CacheLayout, Change, RopeLength, StepFailure};
use penstock_scheduler::{Event, Finish, Owner, Request, Search};

use crate::sim::{BLOCK_TOKENS, END, Limits, Sim, beams, limits, request, tokens};

fn translation(source: &str, max_new_tokens: usize) -> Request {
    Request { source: tokens(source), ..request("^", max_new_tokens) }
}

#[test]
fn chunked_prefill_keeps_a_stream_flowing_beside_a_long_prompt() {
    let mut sim = Sim::new(Limits { prefill_tokens: 4, ..limits(16) });
    let stream = sim.submit(request("ab", 9));
    assert_eq!(sim.step(), [(stream, 0..2)]);
    let long = sim.submit(request("0123456789", 2));
    assert_eq!(sim.step(), [(stream, 2..3), (long, 0..4)]);
    assert_eq!(sim.step(), [(stream, 3..4), (long, 4..8)]);
    assert_eq!(sim.step(), [(stream, 4..5), (long, 8..10)]);
    assert_eq!((sim.output(stream, 0).len(), sim.output(long, 0).len()), (4, 1));
}

#[test]
fn the_newest_request_is_preempted_then_resumes_from_its_cached_prefix() {
    let mut sim = Sim::new(limits(4));
    let (old, new) = (sim.submit(request("abcdefgh", 5)), sim.submit(request("stuvwxy", 5)));
    assert_eq!(sim.step(), [(old, 0..8), (new, 0..7)]); // the pool is now full
    assert_eq!(sim.step(), [(old, 8..9)]); // the older needs a third block, and gets the newer's last
    sim.scheduler.cancel(old, None);
    assert_eq!(sim.step(), [(new, 4..8)]); // "stuv" was still cached
}

#[test]
fn a_request_that_does_not_fit_is_not_overtaken() {
    let mut sim = Sim::new(limits(4));
    let first = sim.submit(request("abcde", 2));
    let (large, small) = (sim.submit(request("0123456789", 1)), sim.submit(request("z", 1)));
    assert_eq!(sim.step(), [(first, 0..5)]);
    assert_eq!(sim.step(), [(first, 5..6)]);
    assert_eq!(sim.step(), [(large, 0..10), (small, 0..1)]);
}

#[test]
fn a_shared_prefix_is_computed_once_even_within_one_step() {
    let mut sim = Sim::new(limits(8));
    let (first, second) = (sim.submit(request("system: one", 1)), sim.submit(request("system: two", 1)));
    assert_eq!(sim.step(), [(first, 0..11), (second, 8..11)]);
    assert_eq!(sim.events[&second][0], Event::Started { cached_tokens: 8 });
}

#[test]
fn a_prompt_that_is_cached_whole_still_computes_its_last_token() {
    let mut sim = Sim::new(limits(8));
    sim.submit(request("abcdefgh", 1));
    sim.finish();
    let again = sim.submit(request("abcdefgh", 1));
    assert_eq!(sim.step(), [(again, 4..8)]);
}

#[test]
fn a_prompt_to_be_scored_is_computed_though_it_is_cached() {
    let mut sim = Sim::new(Limits { prefill_tokens: 5, ..limits(8) });
    sim.submit(request("abcdefgh", 1));
    sim.finish();
    let scored = sim.submit(Request { score_prompt: true, ..request("abcdefgh", 1) });
    assert_eq!([sim.step(), sim.step()], [[(scored, 0..5)], [(scored, 5..8)]]);
    let Event::PromptLogprobs(scores) = &sim.events[&scored][1] else { panic!("no scores") };
    assert_eq!(scores.iter().map(|score| score.chosen.token).collect::<Vec<_>>(), tokens("bcdefgh"));
}

#[test]
fn a_source_is_encoded_whole_and_only_the_first_may_overrun_the_budget() {
    let mut sim = Sim::new(Limits { prefill_tokens: 4, ..limits(16) });
    let (first, second) = (sim.submit(translation("a long source", 3)), sim.submit(translation("another", 3)));
    assert_eq!(sim.step(), [(first, 0..1)]);
    assert_eq!(sim.planned.sources[0].tokens, tokens("a long source"));
    assert_eq!(sim.step(), [(first, 1..2), (second, 0..1)]);
}

#[test]
fn a_later_source_may_take_all_that_is_left_of_the_budget() {
    let mut sim = Sim::new(Limits { prefill_tokens: 8, ..limits(16) });
    let (first, second) = (sim.submit(translation("abc", 1)), sim.submit(translation("defgh", 1)));
    assert_eq!(sim.step(), [(first, 0..1), (second, 0..1)]);
}

#[test]
fn a_source_is_reused_only_if_all_of_it_is_the_same() {
    let mut sim = Sim::new(limits(16));
    for (source, encodings) in
        [("the same start, one end", 1), ("the same start, another", 1), ("the same start, one end", 0)]
    {
        sim.submit(translation(source, 1));
        sim.step();
        assert_eq!(sim.planned.sources.len(), encodings, "{source}");
    }
}

#[test]
fn choices_read_the_prompt_once_and_copy_only_its_open_block() {
    let mut sim = Sim::new(limits(8));
    let id = sim.submit(Request { search: Search::Choices(3), ..request("abcdef", 4) });
    assert_eq!(sim.step(), [(id, 0..6)]);
    assert_eq!(sim.step(), [(id, 6..7), (id, 6..7), (id, 6..7)]);
    assert_eq!((sim.planned.copies.len(), sim.scheduler.load().blocks_in_use), (2, 4));
    assert!(matches!(sim.planned.changes[..], [Change::Fork { .. }, Change::Fork { .. }]));
    sim.scheduler.cancel(id, Some(1));
    sim.finish();
    assert_eq!([0, 1, 2].map(|choice| sim.output(id, choice).len()), [4, 2, 4]);
}

#[test]
fn the_last_beam_to_write_to_a_shared_block_needs_no_copy_of_it() {
    let mut sim = Sim::new(limits(4));
    let id = sim.submit(Request { search: beams(3), ..request("abcdef", 3) });
    sim.step();
    assert_eq!(sim.step(), [(id, 6..7), (id, 6..7), (id, 6..7)]);
    assert_eq!((sim.planned.copies.len(), sim.scheduler.load().preemptions), (2, 0));
}

#[test]
fn only_the_last_token_of_a_search_ends_its_output() {
    let mut sim = Sim::new(limits(16));
    let id = sim.submit(Request { search: beams(3), ..request("abc", 3) });
    sim.finish();
    let finish = |event: &Event| if let Event::Token { finish, .. } = event { Some(*finish) } else { None };
    assert_eq!(Vec::from_iter(sim.events[&id].iter().filter_map(finish)), [None, None, Some(Finish::Length)]);
}

#[test]
fn cancelling_the_one_choice_of_a_search_ends_all_its_beams() {
    let mut sim = Sim::new(limits(16));
    let id = sim.submit(Request { search: beams(3), ..request("abc", 9) });
    sim.step();
    sim.scheduler.cancel(id, Some(0));
    assert_eq!(sim.step(), []);
}

#[test]
fn beams_are_preempted_together_and_end_as_they_would_alone() {
    let search = Request { search: beams(3), end_tokens: vec![END], ..request("abcde", 12) };
    let mut alone = Sim::new(limits(64));
    let expected = alone.submit(search.clone());
    alone.finish();

    let mut crowded = Sim::new(limits(10));
    let (_, id) = (crowded.submit(request("0123456789abcdefghijklm", 17)), crowded.submit(search));
    crowded.finish();
    assert!(crowded.scheduler.load().preemptions > 0);
    assert_eq!(crowded.events[&id], alone.events[&expected]);
}

#[test]
fn a_window_lets_a_prompt_be_longer_than_an_even_share_of_the_pool() {
    let groups = vec![AttentionType::SlidingWindow(4), AttentionType::Full];
    let layout = CacheLayout { block_tokens: BLOCK_TOKENS, groups, source_groups: 1, rope_length: None };
    let roomy = Limits { layout, prefill_tokens: 6, ..limits(100) };
    let tight = Limits { blocks: 12, ..roomy.clone() };
    // The window and one chunk take three blocks, which leaves nine for the full group. An even share is six.
    assert_eq!(tight.of_batches().longest_output(0, 30, 1), 7);
    let [tight, roomy] = [tight, roomy].map(|limits| {
        let mut sim = Sim::new(limits);
        let id = sim.submit(request("0123456789abcdefghijklmnopqrst", 7));
        sim.finish();
        assert_eq!(sim.scheduler.load().preemptions, 0);
        sim.output(id, 0)
    });
    assert_eq!((tight.len(), tight), (7, roomy));
}

#[test]
fn a_scored_prompt_waits_until_its_whole_window_fits() {
    let groups = vec![AttentionType::SlidingWindow(4), AttentionType::Full];
    let layout = CacheLayout { block_tokens: BLOCK_TOKENS, groups, source_groups: 1, rope_length: None };
    let mut sim = Sim::new(Limits { layout, prefill_tokens: 6, ..limits(8) });
    let stream = sim.submit(request("ab", 3));
    sim.step();
    // Its first chunk would fit in the six free blocks, but its second needs seven.
    let scored = sim.submit(Request { score_prompt: true, ..request("0123456789abcdef", 1) });
    assert_eq!(sim.step(), [(stream, 2..3)]);
    sim.finish();
    assert_eq!((sim.scheduler.load().preemptions, sim.output(scored, 0).len()), (0, 1));
}

#[test]
fn a_window_frees_the_blocks_behind_it() {
    let layout = CacheLayout {
        block_tokens: BLOCK_TOKENS,
        groups: vec![AttentionType::Full, AttentionType::SlidingWindow(4)],
        source_groups: 1,
        rope_length: None,
    };
    let mut sim = Sim::new(Limits { layout, ..limits(16) });
    sim.submit(request("0123456789abcdef", 9));
    sim.step();
    assert_eq!(sim.scheduler.load().blocks_in_use, 4 + 1);
}

#[test]
fn between_chunks_a_window_holds_only_the_blocks_that_the_next_token_reads() {
    // Position 7 reads positions 4 to 7, which are one block. Full attention takes the whole prompt's at once.
    for (group, blocks) in [(AttentionType::SlidingWindow(4), 1), (AttentionType::Full, 4)] {
        let mut limits = Limits { prefill_tokens: 7, ..limits(16) };
        limits.layout.groups = vec![group];
        let mut sim = Sim::new(limits);
        sim.submit(request("0123456789abcdef", 1));
        sim.step();
        assert_eq!(sim.scheduler.load().blocks_in_use, blocks);
    }
}

#[test]
fn a_prefix_is_a_hit_though_the_blocks_behind_its_window_were_evicted() {
    let mut limits = limits(5);
    limits.layout.groups = vec![AttentionType::SlidingWindow(4)];
    let mut sim = Sim::new(limits);
    // The second prompt evicts the first two blocks of the first.
    for prompt in ["0123456789abcdefg", "rstuvwxyz"] {
        sim.submit(request(prompt, 1));
        sim.finish();
    }
    let again = sim.submit(request("0123456789abcdefg", 1));
    assert_eq!(sim.step(), [(again, 16..17)]);
}

#[test]
fn a_request_cancelled_while_its_step_runs_reports_nothing() {
    let mut sim = Sim::new(limits(8));
    let (gone, stays) = (sim.submit(request("abc", 5)), sim.submit(request("def", 5)));
    sim.step_with(|scheduler| scheduler.cancel(gone, None));
    assert!(!sim.events.contains_key(&gone));
    assert_eq!(sim.step(), [(stays, 3..4)]);
}

#[test]
fn logits_that_are_not_finite_fail_one_request() {
    let mut sim = Sim::new(limits(8));
    let (poisoned, healthy) = (sim.submit(request("ab!", 5)), sim.submit(request("abc", 2)));
    sim.finish();
    assert_eq!(sim.events[&poisoned].last(), Some(&Event::Failed(StepFailure::LogitsNotFinite.into())));
    assert!(matches!(sim.events[&healthy].last(), Some(Event::Token { finish: Some(Finish::Length), .. })));
}

#[test]
fn the_batch_holds_no_more_requests_than_its_limit() {
    let mut sim = Sim::new(Limits { requests: 1, ..limits(8) });
    let (first, second) = (sim.submit(request("ab", 1)), sim.submit(request("cd", 1)));
    assert_eq!([sim.step(), sim.step()], [[(first, 0..2)], [(second, 0..2)]]);
}

#[test]
fn every_beam_and_choice_counts_against_the_limit_on_sequences() {
    let mut sim = Sim::new(Limits { sequences: 5, ..limits(16) });
    let searches = [beams(3), Search::Choices(2), Search::Choices(1)];
    let [first, second, third] = searches.map(|search| sim.submit(Request { search, ..request("ab", 1) }));
    assert_eq!([sim.step(), sim.step()], [vec![(first, 0..2), (second, 0..2)], vec![(third, 0..2)]]);
}

#[test]
fn a_sequence_that_outgrows_its_rope_length_starts_over_without_its_old_blocks() {
    let mut limits = limits(8);
    limits.layout.rope_length = Some(RopeLength::LongSequence { past: 6 });
    let mut sim = Sim::new(limits);
    let id = sim.submit(request("abcde", 9));
    assert_eq!([sim.step(), sim.step(), sim.step(), sim.step()], [0..5, 5..6, 0..7, 7..8].map(|work| [(id, work)]));
}

#[test]
fn a_limited_prefix_cache_reuses_its_oldest_blocks_though_the_pool_has_room() {
    let mut sim = Sim::new(limits(64));
    sim.scheduler.limit_prefix_cache(2 * BLOCK_TOKENS);
    for prompt in ["abcdx", "efghx", "ijklx", "mnopx", "qrstx", "uvwyx"] {
        sim.submit(request(prompt, 1));
        sim.finish();
    }
    let (newest, oldest) = (sim.submit(request("uvwyz", 1)), sim.submit(request("abcdz", 1)));
    assert_eq!(sim.step(), [(newest, 4..5), (oldest, 0..5)]);
}

#[test]
fn without_a_prefix_cache_requests_share_nothing_even_within_one_step() {
    let mut sim = Sim::new(limits(64));
    sim.scheduler.limit_prefix_cache(0);
    let (first, second) = (sim.submit(request("abcdefghi", 2)), sim.submit(request("abcdefghi", 2)));
    assert_eq!(sim.step(), [(first, 0..9), (second, 0..9)]);
}

#[test]
fn without_a_prefix_cache_ids_that_differ_only_in_their_high_bits_share_nothing() {
    let mut scheduler = Sim::new(limits(64)).scheduler;
    scheduler.limit_prefix_cache(0);
    [1, 1 + (1 << 32)]
        .into_iter()
        .for_each(|id| scheduler.submit(id, Owner::anonymous(id), request("abcdefghi", 2), None));
    assert_eq!(Vec::from_iter(scheduler.plan().unwrap().entries.iter().map(|entry| entry.position)), [0, 0]);
}
