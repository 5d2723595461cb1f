//! Shards that die, by chance or of a request.

use penstock_protocol::{PoolingInput, StepFailure, Token};
use penstock_scheduler::{Encoded, Packer, Request, RequestId, Search};

use crate::sim::{Sim, beams, limits, request};

#[test]
fn after_a_death_everything_is_computed_again_from_an_empty_cache() {
    let mut sim = Sim::new(limits(16));
    let (first, second) = (sim.submit(request("abcdefgh", 5)), sim.submit(request("xy", 5)));
    sim.step();
    assert_eq!(sim.crash(), None);
    assert_eq!(sim.step(), [(first, 0..9), (second, 0..3)]);
}

#[test]
fn a_request_that_comes_further_between_deaths_is_never_blamed() {
    let mut sim = Sim::new(limits(64));
    let only = sim.submit(request("ab", 100));
    for _ in 0..20 {
        (0..4).for_each(|_| drop(sim.step()));
        assert_eq!(sim.crash(), None);
    }
    sim.finish();
    assert_eq!(sim.output(only, 0).len(), 100);
}

/// The culprit kills the shard in each step that reaches the `fatal` position, and with `in_decoding` only in a step
/// that has one token of it.
#[test]
fn the_request_that_kills_each_time_is_found_and_fails_alone() {
    for start in [Sim::new, Sim::overlapping] {
        for (fatal, in_decoding, place) in [(0, false, 0), (0, false, 3), (9, false, 1), (0, true, 2), (9, true, 0)] {
            let mut sim = start(limits(200));
            let searches = [Search::Choices(1), beams(3), Search::Choices(2), Search::Choices(1)];
            let ids = searches.map(|search| sim.submit(Request { search, ..request("abc", 40) }));
            let (mut deaths, mut found) = (0, None);
            while found.is_none() {
                let kills = |(id, at): &(RequestId, std::ops::Range<usize>)| {
                    *id == ids[place] && at.end > fatal && (at.len() == 1 || !in_decoding)
                };
                if let Err(culprit) = sim.step_unless(|work| work.iter().any(kills)) {
                    (deaths, found) = (deaths + 1, culprit);
                }
            }
            assert_eq!((found, deaths), (Some(ids[place]), 3), "{fatal} {in_decoding} {place}");
            sim.finish();
            for id in ids.into_iter().filter(|&id| id != ids[place]) {
                assert_eq!(sim.output(id, 0).len(), 40);
            }
        }
    }
}

fn passages(lengths: &[usize]) -> Vec<PoolingInput> {
    lengths
        .iter()
        .map(|&length| PoolingInput { tokens: vec![length as Token; length], ..PoolingInput::default() })
        .collect()
}

/// Each vector is its passage's length. `None` is a death, which a passage of length 7 brings about.
fn encode(packer: &mut Packer) -> (Vec<usize>, Option<Vec<(RequestId, Encoded)>>) {
    let lengths: Vec<usize> = packer.plan().iter().map(|passage| passage.tokens.len()).collect();
    let vectors = lengths
        .iter()
        .map(|&length| if length == 6 { Err(StepFailure::PooledNotFinite) } else { Ok(vec![length as f32]) });
    let ended = (!lengths.contains(&7)).then(|| packer.absorb(vectors.collect()));
    (lengths, ended)
}

#[test]
fn requests_take_turns_in_a_packed_step_and_each_gets_its_vectors_in_order() {
    let mut packer = Packer::new(10);
    packer.submit(0, passages(&[3, 4, 5, 30]));
    packer.submit(1, passages(&[2]));
    packer.submit(2, passages(&[6, 1]));
    assert_eq!(encode(&mut packer), (vec![3, 2], Some(vec![(1, Ok(vec![vec![2.0]]))])));
    assert_eq!(encode(&mut packer), (vec![6, 4], Some(vec![(2, Err(StepFailure::PooledNotFinite))])));
    assert_eq!(encode(&mut packer), (vec![5], Some(Vec::new())));
    let whole = [3.0, 4.0, 5.0, 30.0].map(|length| vec![length]).to_vec();
    assert_eq!(encode(&mut packer), (vec![30], Some(vec![(0, Ok(whole))])));
    assert!(packer.plan().is_empty());
}

#[test]
fn a_passage_that_kills_each_time_fails_its_request_alone() {
    let mut packer = Packer::new(20);
    [[1, 2], [3, 7], [4, 1]].iter().zip(0..).for_each(|(lengths, id)| packer.submit(id, passages(lengths)));
    let (mut culprits, mut served) = (Vec::new(), Vec::new());
    while packer.load().waiting + packer.load().running > 0 {
        match encode(&mut packer).1 {
            Some(ended) => served.extend(ended),
            None => culprits.push(packer.restart()),
        }
    }
    assert_eq!(culprits, [None, None, Some(1)]);
    assert_eq!(served, [(0, Ok(vec![vec![1.0], vec![2.0]])), (2, Ok(vec![vec![4.0], vec![1.0]]))]);
}
