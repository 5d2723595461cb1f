//! The numbers that the scheduler reports: its limits, its load, and the tokens that the prefix cache has spared.

use penstock_protocol::{AttentionType, PoolingInput};
use penstock_scheduler::{Event, Owner, Request, Scheduler, Search, Speculation};

use crate::sim::{Limits, Sim, beams, limits, request, tokens};

fn waiting_and_running(scheduler: &Scheduler) -> (usize, usize) {
    (scheduler.load().waiting, scheduler.load().running)
}

#[test]
fn the_longest_output_fills_the_pool_but_for_its_last_token() {
    // Ten blocks have 40 places, and a source of five tokens takes two blocks.
    let mut limits = limits(10).of_batches();
    assert_eq!([(0, 9), (5, 9), (0, 41)].map(|(source, prompt)| limits.longest_output(source, prompt, 1)), [32, 24, 0]);
    // Beams share the whole blocks before the prompt's last token, and divide the others among them.
    assert_eq!([2, 3, 8, 9].map(|beams| limits.longest_output(0, 9, beams)), [16, 8, 4, 0]);
    assert_eq!(limits.longest_output(0, 8, 2), 13);
    limits.layout.groups = vec![AttentionType::Full, AttentionType::SlidingWindow(4)];
    assert_eq!(limits.longest_output(0, 9, 2), 4);
}

#[test]
fn a_request_counts_once_in_the_load_however_many_choices_it_has() {
    let mut sim = Sim::new(Limits { requests: 2, ..limits(32) });
    (0..5).for_each(|_| _ = sim.submit(Request { search: Search::Choices(3), ..request("ab", 9) }));
    assert_eq!(waiting_and_running(&sim.scheduler), (5, 0));
    sim.step();
    assert_eq!(waiting_and_running(&sim.scheduler), (3, 2));
}

#[test]
fn a_list_to_pool_waits_until_its_first_input_is_scheduled() {
    let mut scheduler = Scheduler::new(Limits { prefill_tokens: 2, ..limits(0) }.of_batches(), Speculation::default());
    let input = PoolingInput { tokens: vec![0], ..PoolingInput::default() };
    (0..5).for_each(|id| scheduler.submit_pooling(id, Owner::anonymous(id), vec![input.clone(); 2]));
    assert_eq!(waiting_and_running(&scheduler), (5, 0));
    scheduler.plan();
    assert_eq!(waiting_and_running(&scheduler), (3, 2));
}

#[test]
fn the_cached_tokens_are_those_of_the_source_and_of_the_prompt() {
    let mut sim = Sim::new(limits(16));
    for cached_tokens in [0, 5 + 8] {
        let id = sim.submit(Request { source: tokens("vwxyz"), ..request("abcdefghi", 1) });
        sim.finish();
        assert_eq!(sim.events[&id][0], Event::Started { cached_tokens });
    }
}

#[test]
fn a_search_gives_one_output_however_many_beams_it_has() {
    assert_eq!([beams(4), Search::Choices(3)].map(|search| (search.beams(), search.choices())), [(4, 1), (1, 3)]);
}
