//! Requests to classify or embed. Each input's vector is its length. Length 6 is not finite, and 7 crashes the shard.

use std::time::Duration;

use penstock_protocol::{Outcome, PoolingInput, Step, StepFailure, StepOutput};
use penstock_scheduler::{Event, Owner, RequestId, Scheduler, Speculation};

use crate::sim::{Limits, limits};

/// A scheduler without a KV cache, with a request for each list of lengths.
fn scheduler(prefill_tokens: usize, requests: &[&[usize]]) -> Scheduler {
    let mut scheduler = Scheduler::new(Limits { prefill_tokens, ..limits(0) }.of_batches(), Speculation::default());
    let input = |&length: &usize| PoolingInput { tokens: vec![0; length], ..PoolingInput::default() };
    (0..).zip(requests).for_each(|(id, lengths)| {
        scheduler.submit_pooling(id, Owner::anonymous(id), lengths.iter().map(input).collect())
    });
    scheduler
}

fn lengths(step: &Step) -> Vec<usize> {
    step.entries.iter().map(|entry| entry.tokens.len()).collect()
}

fn answer(step: &Step) -> StepOutput {
    let outcomes = step.entries.iter().map(|entry| match entry.tokens.len() {
        6 => (entry.sequence, Err(StepFailure::PooledNotFinite)),
        length => (entry.sequence, Ok(Outcome { pooled: vec![length as f32], ..Outcome::default() })),
    });
    StepOutput { number: step.number, outcomes: outcomes.collect() }
}

fn pooled(id: RequestId, lengths: &[usize]) -> (RequestId, Event) {
    (id, Event::Pooled(lengths.iter().map(|&length| vec![length as f32]).collect()))
}

#[test]
fn requests_take_turns_in_a_packed_step_and_each_gets_its_vectors_in_order() {
    let mut scheduler = scheduler(10, &[&[3, 4, 5, 30], &[2], &[6, 1]]);
    let mut step = || scheduler.plan().map(|step| (lengths(&step), scheduler.absorb(answer(&step), Duration::ZERO)));
    assert_eq!(step(), Some((vec![3, 2], vec![pooled(1, &[2])])));
    assert_eq!(step(), Some((vec![6, 4], vec![(2, Event::Failed(StepFailure::PooledNotFinite.into()))])));
    assert_eq!(step(), Some((vec![5], Vec::new())));
    assert_eq!(step(), Some((vec![30], vec![pooled(0, &[3, 4, 5, 30])])));
    assert_eq!(step(), None);
}

#[test]
fn an_input_that_crashes_each_time_fails_its_request_alone() {
    let mut scheduler = scheduler(20, &[&[1, 2], &[3, 7], &[4, 1]]);
    let (mut blamed, mut served) = (Vec::new(), Vec::new());
    while let Some(step) = scheduler.plan() {
        assert!(step.number < 100, "the requests never end");
        match lengths(&step).contains(&7) {
            true => blamed.push(scheduler.restart()),
            false => served.extend(scheduler.absorb(answer(&step), Duration::ZERO)),
        }
    }
    assert_eq!(blamed, [None, None, Some(1)]);
    assert_eq!(served, [pooled(0, &[1, 2]), pooled(2, &[4, 1])]);
}

#[test]
fn a_list_that_gets_a_vector_between_crashes_is_never_blamed() {
    let mut scheduler = scheduler(1, &[&[1; 5]]);
    for _ in 0..4 {
        let step = scheduler.plan().unwrap();
        scheduler.absorb(answer(&step), Duration::ZERO);
        assert!(scheduler.plan().is_some() && scheduler.restart().is_none());
    }
    let last = scheduler.plan().unwrap();
    assert_eq!(scheduler.absorb(answer(&last), Duration::ZERO), [pooled(0, &[1; 5])]);
}

#[test]
fn with_two_steps_in_flight_a_cancelled_request_hears_nothing_and_the_others_keep_their_order() {
    let mut scheduler = scheduler(5, &[&[1, 2, 3], &[4, 1], &[5]]);
    let steps = [(); 2].map(|()| scheduler.plan().unwrap());
    assert_eq!(steps.each_ref().map(lengths), [vec![1, 4], vec![5]]);
    scheduler.cancel(2, None);
    assert_eq!(scheduler.absorb(answer(&steps[0]), Duration::ZERO), []);
    let third = scheduler.plan().unwrap();
    assert_eq!(scheduler.absorb(answer(&steps[1]), Duration::ZERO), []);
    let fourth = scheduler.plan().unwrap();
    assert_eq!(scheduler.absorb(answer(&third), Duration::ZERO), [pooled(0, &[1, 2, 3])]);
    assert_eq!(scheduler.absorb(answer(&fourth), Duration::ZERO), [pooled(1, &[4, 1])]);
}
