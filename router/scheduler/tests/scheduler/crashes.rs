//! Shards that crash, by chance or because of a request.

use penstock_scheduler::{Request, RequestId, Search};

use crate::sim::{Limits, Sim, beams, limits, request};

#[test]
fn after_a_crash_everything_is_computed_again_from_an_empty_cache() {
    let mut sim = Sim::new(limits(16));
    let (first, second) = (sim.submit(request("abcdefgh", 5)), sim.submit(request("xy", 5)));
    sim.step();
    assert_eq!(sim.crash(), None);
    assert_eq!(sim.step(), [(first, 0..9), (second, 0..3)]);
}

#[test]
fn a_prefix_cache_that_is_off_stays_off_after_a_crash() {
    let mut sim = Sim::new(limits(16));
    sim.scheduler.limit_prefix_cache(0);
    sim.crash();
    let (first, second) = (sim.submit(request("abcde", 1)), sim.submit(request("abcde", 1)));
    assert_eq!(sim.step(), [(first, 0..5), (second, 0..5)]);
}

#[test]
fn only_a_request_that_ran_at_a_crash_is_suspected_and_only_until_it_comes_further() {
    let mut sim = Sim::new(limits(16));
    let ran = sim.submit(request("ab", 9));
    sim.crash();
    let later = sim.submit(request("cd", 9));
    assert_eq!([ran, later].map(|id| sim.scheduler.suspects(id)), [true, false]);
    (0..4).for_each(|_| drop(sim.step()));
    assert!(!sim.scheduler.suspects(ran));
}

#[test]
fn a_lone_request_is_blamed_at_its_third_crash_though_chunks_of_its_prompt_were_computed() {
    let mut sim = Sim::new(Limits { prefill_tokens: 2, ..limits(16) });
    let only = sim.submit(request("0123456789abcdef", 9));
    let blamed = [(); 3].map(|()| {
        (0..5).for_each(|_| drop(sim.step()));
        sim.crash()
    });
    assert_eq!(blamed, [None, None, Some(only)]);
}

#[test]
fn a_request_that_comes_further_between_crashes_is_never_blamed() {
    let mut sim = Sim::new(limits(64));
    let only = sim.submit(request("ab", 100));
    for _ in 0..20 {
        (0..4).for_each(|_| drop(sim.step()));
        assert_eq!(sim.crash(), None);
    }
    sim.finish();
    assert_eq!(sim.output(only, 0).len(), 100);
}

/// The poison request kills the shard in each step that reaches the `fatal` position, and with `in_decoding` only in a step
/// that has one token of it.
#[test]
fn the_request_that_kills_each_time_is_found_and_fails_alone() {
    for start in [Sim::new, Sim::overlapping] {
        for (fatal, in_decoding, place) in [(0, false, 0), (0, false, 3), (9, false, 1), (0, true, 2), (9, true, 0)] {
            let mut sim = start(limits(200));
            let searches = [Search::Choices(1), beams(3), Search::Choices(2), Search::Choices(1)];
            let ids = searches.map(|search| sim.submit(Request { search, ..request("abc", 40) }));
            let kills = |(id, at): &(RequestId, std::ops::Range<usize>)| {
                *id == ids[place] && at.end > fatal && (at.len() == 1 || !in_decoding)
            };
            let crashes = (0..1000).filter_map(|_| sim.step_unless(|work| work.iter().any(kills)).err());
            assert_eq!(
                Vec::from_iter(crashes.take(3)),
                [None, None, Some(ids[place])],
                "{fatal} {in_decoding} {place}"
            );
            sim.finish();
            for id in ids.into_iter().filter(|&id| id != ids[place]) {
                assert_eq!(sim.output(id, 0).len(), 40);
            }
        }
    }
}
