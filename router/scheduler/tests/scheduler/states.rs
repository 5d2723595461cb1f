//! Models with recurrent layers. `Sim` checks every state that an entry starts from.

use penstock_protocol::{AttentionType, Token};
use penstock_scheduler::{Event, Request, Search, Speculation};

use crate::sim::{BLOCK_TOKENS, Limits, Sim, beams, limits, request, speculation};

const LARGE_STATE: usize = 19 << 20;

fn hybrid(slots: usize) -> Limits {
    Limits { slots, ..limits(4000) }
}

/// A text that shares no block with one of another `topic`.
fn text(topic: Token, len: usize) -> Vec<Token> {
    (1000 * topic..).take(len).collect()
}

fn prompted(prompt: &[Token], max_new_tokens: usize) -> Request {
    Request { prompt: prompt.to_vec(), ..request("", max_new_tokens) }
}

/// Runs a request to its end. Returns how many of its tokens were cached, and its prompt with its output.
fn turn(sim: &mut Sim, prompt: &[Token], max_new_tokens: usize) -> (usize, Vec<Token>) {
    let id = sim.submit_unguided(prompted(prompt, max_new_tokens));
    sim.finish();
    let Event::Started { cached_tokens } = sim.events[&id][0] else { panic!("it never started") };
    (cached_tokens, [prompt, &sim.output(id, 0)].concat())
}

fn cached(sim: &mut Sim, shared: &[Token], topic: Token) -> usize {
    turn(sim, &[shared, &text(topic, 9)].concat(), 1).0
}

#[test]
fn snapshots_are_stored_in_passing_and_found_from_the_next_step_on() {
    let mut sim = Sim::new(hybrid(8));
    let (first, second) = (sim.submit(request("system: one", 1)), sim.submit(request("system: two", 1)));
    assert_eq!(sim.step(), [(first, 0..11), (second, 0..11)]);
    let rows = |entry: usize| Vec::from_iter(sim.planned.entries[entry].state.stores.iter().map(|&(row, _)| row));
    assert_eq!((rows(0), rows(1)), (vec![3, 7, 10], vec![10]));
    let third = sim.submit(request("system: three", 1));
    assert_eq!(sim.step(), [(third, 8..13)]);
}

#[test]
fn a_next_turn_resumes_near_the_end_of_the_last_prompt_or_reply_even_in_a_small_busy_pool() {
    for (start, len) in [Sim::new, Sim::overlapping].into_iter().flat_map(|it| (140..148).map(move |len| (it, len))) {
        let mut sim = start(Limits { speculation: speculation(7), ..hybrid(8) });
        (2..6).for_each(|topic| drop(turn(&mut sim, &text(topic, 200), 30)));
        // The template keeps the reply, but for its last tokens.
        let (_, chat) = turn(&mut sim, &text(1, len), 100);
        let (reused, chat) = turn(&mut sim, &[&chat[..len + 98], &text(7, 30)].concat(), 100);
        assert!(reused > len + 98 - 2 * BLOCK_TOKENS, "{reused} of {len} and a reply");
        // The template drops the reply, and the end of the prompt with it.
        let reused = cached(&mut sim, &chat[..len + 126], 8);
        assert!(reused > len + 126 - BLOCK_TOKENS, "{reused} of {}", len + 126);
    }
}

#[test]
fn a_prompts_snapshot_outlasts_the_requests_that_come_during_its_long_output() {
    let mut sim = Sim::new(hybrid(16));
    sim.submit(prompted(&text(1, 147), 200));
    for topic in 2..50 {
        sim.submit(prompted(&text(topic, 30), 1));
        (0..4).for_each(|_| drop(sim.step()));
    }
    sim.finish();
    assert_eq!(cached(&mut sim, &text(1, 145), 99), 144);
}

#[test]
fn an_edit_anywhere_reuses_four_fifths_of_the_blocks_before_it() {
    for shared in (BLOCK_TOKENS..900).step_by(37) {
        let mut sim = Sim::new(hybrid(40));
        turn(&mut sim, &text(1, 900), 1);
        let reused = cached(&mut sim, &text(1, shared), 2);
        assert!(5 * reused >= 4 * (shared - shared % BLOCK_TOKENS), "{reused} of {shared}");
    }
}

#[test]
fn a_snapshot_is_left_where_two_prompts_were_seen_to_part() {
    let mut sim = Sim::new(hybrid(40));
    assert_eq!([2, 3, 4].map(|topic| turn(&mut sim, &[text(1, 124), text(topic, 50)].concat(), 1).0), [0, 112, 124]);
}

#[test]
fn a_hit_needs_the_state_and_the_window_at_one_place() {
    let mut limits = hybrid(40);
    (limits.layout.groups, limits.blocks) = (vec![AttentionType::SlidingWindow(4)], 6);
    let reused = |shared: usize| {
        let mut sim = Sim::new(Limits { prefill_tokens: 4, ..limits.clone() });
        turn(&mut sim, &text(1, 64), 1);
        cached(&mut sim, &text(1, shared), 2)
    };
    // The blocks from position 40 on are cached. There are states at 40, 48 and 56, and none at 44 or 52.
    assert_eq!([53, 45].map(reused), [48, 0]);
}

#[test]
fn snapshots_keep_to_their_salt_and_to_the_limit_of_the_prefix_cache() {
    let mut sim = Sim::new(hybrid(40));
    turn(&mut sim, &text(1, 30), 1);
    let salted = sim.submit(Request { cache_salt: Some("salt".into()), ..prompted(&text(1, 30), 1) });
    assert_eq!(sim.step(), [(salted, 0..30)]);
    for (tokens, snapshots) in [(0, 0), (4096, 5)] {
        let mut sim = Sim::new(hybrid(40));
        sim.scheduler.limit_prefix_cache(tokens);
        (1..9).for_each(|topic| drop(turn(&mut sim, &text(topic, 99), 1)));
        assert_eq!(sim.scheduler.load().snapshots, snapshots);
    }
}

#[test]
fn the_limit_on_snapshots_holds_for_sequences_that_end_on_a_block_boundary() {
    let mut sim = Sim::new(hybrid(40));
    sim.scheduler.limit_prefix_cache(4096);
    (1..30).for_each(|topic| drop(turn(&mut sim, &text(topic, 8), 1)));
    assert!((4..=6).contains(&sim.scheduler.load().snapshots), "{}", sim.scheduler.load().snapshots);
}

#[test]
fn snapshots_give_way_to_requests_but_for_a_third_of_the_slots() {
    for (cached_tokens, running) in [(usize::MAX, 4), (0, 6)] {
        let mut sim = Sim::new(hybrid(6));
        sim.scheduler.limit_prefix_cache(cached_tokens);
        turn(&mut sim, &text(1, 30), 1);
        let ids = Vec::from_iter((2..9).map(|topic| sim.submit(prompted(&text(topic, 9), 2))));
        assert_eq!(sim.step(), Vec::from_iter(ids[..running].iter().map(|&id| (id, 0..9))));
    }
}

/// Runs as many chats as there are slots, each of which asks again as soon as it is answered. Returns the share of the
/// earlier turns' tokens that came from the cache.
fn reuse_under_load(keeps_reply: bool) -> f32 {
    const CHATS: usize = 24;
    let mut sim = Sim::new(Limits { blocks: 40_000, slot_bytes: LARGE_STATE, ..hybrid(CHATS) });
    let mut chats = Vec::from_iter((0..CHATS).map(|chat| (None, text(chat as Token, 200), 0)));
    let (mut shared, mut reused, mut turns) = (0, 0, 0);
    while turns < 6 * CHATS {
        for (id, history, new_tokens) in &mut chats {
            if let Some(id) = *id {
                let reply = sim.output(id, 0);
                if reply.len() < *new_tokens {
                    continue;
                }
                if let (Event::Started { cached_tokens }, true) = (&sim.events[&id][0], id >= CHATS as u64) {
                    (shared, reused) = (shared + history.len() - 10, reused + cached_tokens);
                }
                history.extend(reply.iter().filter(|_| keeps_reply).chain(&text(99, 10)));
            }
            (turns, *new_tokens) = (turns + 1, 10 + turns * 7 % 50);
            *id = Some(sim.submit_unguided(prompted(history, *new_tokens)));
        }
        sim.step();
    }
    reused as f32 / shared as f32
}

#[test]
fn chats_that_could_fill_every_slot_keep_a_prefix_cache() {
    let shares = [false, true].map(reuse_under_load);
    // A third of the slots can keep a snapshot for a third of the chats.
    assert!(shares.iter().all(|&share| share > 0.25), "{shares:?}");
}

#[test]
fn large_states_get_few_spaced_snapshots_and_those_reuse_each_others_memory() {
    let mut sim = Sim::new(Limits { slot_bytes: LARGE_STATE, prefill_tokens: 128, ..hybrid(100) });
    let (mut stores, mut touched) = (0, 0);
    for topic in 0..10 {
        sim.submit(prompted(&text(topic, 503), 1));
        while !sim.step().is_empty() {
            let slots = &sim.planned.entries[0].state.stores;
            (stores, touched) = (stores + slots.len() - 1, slots.iter().map(|it| it.1 + 1).fold(touched, u32::max));
        }
    }
    // Each prompt keeps the snapshot of its end.
    assert!(stores <= 10 * 5 && touched <= 10 + 6, "{stores} {touched}");
    assert_eq!(cached(&mut sim, &text(9, 300), 20), 256);
    assert_eq!(cached(&mut sim, &text(0, 501), 21), 500);
}

#[test]
fn choices_start_from_one_slot_and_take_turns_if_slots_are_few() {
    let choices = || Request { search: Search::Choices(3), ..request("abc", 4) };
    let mut sim = Sim::new(hybrid(4));
    sim.submit(choices());
    _ = [sim.step(), sim.step()];
    let slots = Vec::from_iter(sim.planned.entries.iter().map(|it| (it.state.from, it.state.stores[0].1)));
    assert_eq!(slots, [(Some(0), 1), (Some(0), 2), (Some(0), 3)]);
    sim.finish();

    let mut scarce = Sim::new(hybrid(1));
    scarce.submit(choices());
    scarce.finish();
    assert_eq!([0, 1, 2].map(|choice| scarce.output(0, choice)), [0, 1, 2].map(|choice| sim.output(0, choice)));
}

#[test]
fn a_search_needs_a_slot_and_a_half_for_each_beam_and_resumes_with_its_prompt_computed_once() {
    assert_eq!([4, 5].map(|beams| hybrid(6).of_batches().longest_output(0, 9, beams) > 0), [true, false]);
    let mut sim = Sim::new(hybrid(6));
    let id = sim.submit(Request { search: beams(4), ..prompted(&text(1, 40), 9) });
    _ = [sim.step(), sim.step()];
    sim.crash();
    assert_eq!(sim.step(), [(id, 0..40)]);
    assert_eq!(sim.step(), vec![(id, 40..42); 4]);
    sim.finish();
    assert_eq!((sim.output(id, 0).len(), sim.scheduler.load().preemptions), (9, 0));
}

#[test]
fn a_draft_is_as_long_as_there_are_slots_for_its_states() {
    let longest = |slots: usize| {
        let speculation = Speculation { early_row_cost: 0.0, row_cost: 0.0, ..speculation(7) };
        let mut sim = Sim::new(Limits { speculation, ..hybrid(slots) });
        sim.scheduler.limit_prefix_cache(0);
        sim.submit(request("the quick brown fox jumps over the lazy dog>", 40));
        (0..12).flat_map(|_| sim.step()).skip(1).map(|(_, rows)| rows.len() - 1).max()
    };
    assert_eq!([1, 3, 40].map(longest), [Some(0), Some(2), Some(7)]);
}
