//! Fair shares among keys, and among the calls of one key. Times are the simulation's: a step takes 4, and 1 for each row.

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::time::Duration;

use penstock_protocol::{Outcome, PoolingInput, StepOutput, Token};
use penstock_scheduler::{Event, Finish, Owner, Request, RequestId, Scheduler, Search, Speculation};

use crate::sim::{Limits, Sim, beams, limits, request};

fn owner(key: u64, weight: u16, call: u64) -> Owner {
    Owner { key, weight: NonZeroU16::new(weight).unwrap(), call }
}

/// A prompt that shares no block with one of another `topic`.
fn prompted(topic: u64, len: usize, max_new_tokens: usize) -> Request {
    Request { prompt: (1000 * (1 + topic as Token)..).take(len).collect(), ..request("", max_new_tokens) }
}

fn has_ended(sim: &Sim, id: RequestId) -> bool {
    let last = sim.events.get(&id).and_then(|events| events.last());
    matches!(last, Some(Event::Token { finish: Some(Finish::Length), .. }))
}

/// A key that keeps so many requests of one shape open.
#[derive(Clone, Copy)]
struct Client {
    weight: u16,
    open: usize,
    prompt: usize,
    output: usize,
}

struct Traffic {
    sim: Sim,
    clients: Vec<(Client, Vec<RequestId>)>,
    keys: HashMap<RequestId, usize>,
    calls: u64,
}

impl Traffic {
    fn new(sim: Sim, clients: &[Client]) -> Self {
        Self {
            sim,
            clients: clients.iter().map(|&client| (client, Vec::new())).collect(),
            keys: HashMap::new(),
            calls: 0,
        }
    }

    fn submit(&mut self, key: usize, weight: u16, prompt: usize, output: usize) -> RequestId {
        self.calls += 1;
        let id = self.sim.submit_for(owner(key as u64, weight, self.calls), prompted(self.calls, prompt, output));
        self.keys.insert(id, key);
        id
    }

    /// Runs so many steps, and returns the tokens that were computed for each of the first two keys.
    fn run(&mut self, steps: usize) -> [usize; 2] {
        let mut tokens = [0; 2];
        for _ in 0..steps {
            for key in 0..self.clients.len() {
                self.clients[key].1.retain(|&id| !has_ended(&self.sim, id));
                let Client { weight, open, prompt, output } = self.clients[key].0;
                while self.clients[key].1.len() < open {
                    let id = self.submit(key, weight, prompt, output);
                    self.clients[key].1.push(id);
                }
            }
            for (id, rows) in self.sim.step() {
                tokens.get_mut(self.keys[&id]).into_iter().for_each(|tokens| *tokens += rows.len());
            }
        }
        tokens
    }

    /// The tokens that it takes to come as far as the clients' requests have, if none is computed twice.
    fn needed(&self) -> usize {
        let outputs = self.keys.iter().map(|(&id, &key)| (self.clients[key].0.prompt, self.sim.output(id, 0).len()));
        outputs.map(|(prompt, output)| if output > 0 { prompt + output - 1 } else { 0 }).sum()
    }

    /// The mean time to the first token of a key that sends one request at a time, at pauses of a few steps.
    fn light_ttft(&mut self, prompt: usize) -> f32 {
        const PROBES: usize = 12;
        let mut total = Duration::ZERO;
        for probe in 0..PROBES {
            self.run(5 + probe);
            // A request arrives while a step runs, so that step counts too.
            let (id, began) = (self.submit(9, 1, prompt, 1), self.sim.times.len() - 1);
            while self.sim.output(id, 0).is_empty() {
                self.run(1);
            }
            total += self.sim.times[began..].iter().sum::<Duration>();
        }
        total.as_secs_f32() / PROBES as f32
    }
}

/// Servers on which about eight requests of 60 tokens run at once, each for want of something else.
fn small_servers() -> [(&'static str, Limits); 4] {
    let roomy = Limits { prefill_tokens: 64, ..limits(1000) };
    [
        ("sequences", Limits { sequences: 8, ..roomy.clone() }),
        ("requests", Limits { requests: 8, ..roomy.clone() }),
        ("slots", Limits { slots: 12, ..roomy.clone() }),
        ("blocks", Limits { blocks: 120, ..roomy }),
    ]
}

#[test]
fn beside_a_flood_a_light_key_waits_at_most_twice_as_long_as_on_a_server_that_is_merely_full() {
    for start in [Sim::new, Sim::overlapping] {
        for (short_of, limits) in small_servers() {
            for ((prompt, output), light) in [((40, 20), 10), ((10, 50), 40), ((58, 2), 10), ((40, 20), 100)] {
                // The merely full server has no queue, and room for the light key's request.
                let [full, flooded] = [7, 70].map(|open| {
                    let limits =
                        Limits { blocks: limits.blocks + if open == 7 { light / 4 } else { 0 }, ..limits.clone() };
                    Traffic::new(start(limits), &[Client { weight: 1, open, prompt, output }]).light_ttft(light)
                });
                assert!(flooded <= 2.0 * full, "short of {short_of}, {prompt}+{output}, {light}: {flooded} and {full}");
            }
        }
    }
}

#[test]
fn keys_that_wait_get_tokens_by_weight_whatever_their_requests_are_like() {
    for (short_of, limits) in small_servers() {
        for (weight, (prompt, output)) in [(1, (40, 20)), (3, (40, 20)), (1, (10, 40)), (2, (58, 2))] {
            let clients =
                [Client { weight, open: 12, prompt, output }, Client { weight: 1, open: 40, prompt: 40, output: 20 }];
            let mut traffic = Traffic::new(Sim::new(limits.clone()), &clients);
            let [first, second] = traffic.run(500);
            let ratio = first as f32 / second as f32 / f32::from(weight);
            let (computed, needed) = (first + second, traffic.needed());
            assert!(
                (0.9..1.1).contains(&ratio),
                "short of {short_of}, {weight}, {prompt}+{output}: {first} and {second}"
            );
            assert!(3 * computed < 4 * needed, "short of {short_of}, {computed} tokens did the work of {needed}");
        }
    }
}

#[test]
fn a_key_alone_gets_the_whole_server_and_one_that_was_idle_has_banked_nothing() {
    let client = Client { weight: 1, open: 6, prompt: 64, output: 1 };
    let clients = [client, Client { open: 0, ..client }];
    let mut traffic = Traffic::new(Sim::new(Limits { prefill_tokens: 64, ..limits(1000) }), &clients);
    // A stream keeps the second key known to the scheduler all the while.
    traffic.submit(1, 1, 2, 500);
    traffic.run(2);
    assert_eq!(traffic.run(100), [6400, 100]);
    traffic.clients[1].0.open = 6;
    let [first, second] = traffic.run(10);
    assert!(first.abs_diff(second) <= 2 * 64, "{first} and {second}");
}

#[test]
fn streams_that_never_end_are_divided_by_weight_once_and_then_left_alone() {
    let mut sim = Sim::new(Limits { sequences: 8, ..limits(4000) });
    (0..20).for_each(|call| _ = sim.submit_for(owner(0, 1, call), prompted(call, 4, 300)));
    sim.step();
    (20..40).for_each(|call| _ = sim.submit_for(owner(1, 3, call), prompted(call, 4, 300)));
    (0..100).for_each(|_| drop(sim.step()));
    let second = sim.step().iter().filter(|(id, _)| *id >= 20).count();
    assert_eq!((second, sim.scheduler.load().preemptions), (6, 6));
}

#[test]
fn one_call_with_many_prompts_choices_or_beams_does_not_keep_a_newcomer_out() {
    let crowds =
        [(Search::Choices(1), 40), (Search::Choices(8), 1), (Search::Choices(4), 9), (beams(4), 9), (beams(8), 1)];
    for start in [Sim::new, Sim::overlapping] {
        let single = ("a place", Limits { requests: 1, ..limits(1000) });
        for (short_of, limits) in small_servers().into_iter().chain([single]) {
            // One place that runs one sequence is given up when that ends, whichever call it belongs to.
            for (search, prompts) in crowds.into_iter().skip(usize::from(limits.requests == 1)) {
                let mut sim = start(limits.clone());
                (0..prompts)
                    .for_each(|topic| _ = sim.submit_for(owner(0, 1, 0), Request { search, ..prompted(topic, 9, 48) }));
                (0..25).for_each(|_| drop(sim.step()));
                let newcomer = sim.submit_for(owner(0, 1, 1), prompted(99, 20, 1));
                (0..4).for_each(|_| drop(sim.step()));
                assert!(has_ended(&sim, newcomer), "short of {short_of}, beside {prompts} of {search:?}");
                sim.finish();
            }
        }
    }
}

#[test]
fn two_keys_share_one_place_over_time_and_plain_requests_of_one_key_do_not() {
    for (key, first_tokens) in [(1, 16), (0, 100)] {
        let mut sim = Sim::new(Limits { requests: 1, ..limits(100) });
        let first = sim.submit_for(owner(0, 1, 0), prompted(0, 8, 100));
        let second = sim.submit_for(owner(key, 1, 1), prompted(1, 8, 100));
        while sim.output(second, 0).is_empty() {
            sim.step();
        }
        assert_eq!(sim.output(first, 0).len(), first_tokens);
        sim.finish();
        assert!(sim.scheduler.load().preemptions <= 200 / 16);
    }
}

#[test]
fn a_full_cache_preempts_the_key_that_holds_the_most_though_its_jobs_are_older() {
    let mut sim = Sim::new(limits(8));
    let heavy = [0, 1, 2].map(|call| sim.submit_for(owner(0, 1, call), prompted(call, 7, 9)));
    let light = sim.submit_for(owner(1, 1, 3), prompted(3, 8, 9));
    sim.step();
    assert_eq!(Vec::from_iter(sim.step().iter().map(|(id, _)| *id)), [heavy[0], light, heavy[1]]);
}

#[test]
fn a_short_prompt_passes_a_long_one_and_prompts_of_one_length_keep_their_order() {
    let mut sim = Sim::new(Limits { prefill_tokens: 64, ..limits(1000) });
    let [first, second] = [0, 1].map(|topic| sim.submit(prompted(topic, 192, 1)));
    assert_eq!(sim.step(), [(first, 0..64)]);
    let short = sim.submit(prompted(2, 40, 1));
    assert_eq!(sim.step(), [(first, 64..88), (short, 0..40)]);
    assert_eq!([sim.step(), sim.step()], [vec![(first, 88..152)], vec![(first, 152..192), (second, 0..24)]]);
}

#[test]
fn a_request_that_needs_the_whole_cache_is_not_starved_by_small_ones_of_its_own_key_or_of_others() {
    for key in [0, 9] {
        let small = Client { weight: 1, open: 9, prompt: 8, output: 6 };
        let mut traffic = Traffic::new(Sim::new(Limits { prefill_tokens: 64, ..limits(50) }), &[small; 3]);
        traffic.run(10);
        let large = traffic.submit(key, 1, 190, 8);
        let steps = (0..2000).position(|_| (traffic.run(1), has_ended(&traffic.sim, large)).1);
        assert!(steps.is_some_and(|steps| steps < 400), "key {key}: {steps:?}");
    }
}

#[test]
fn a_prefix_that_takes_several_steps_is_computed_once_whoever_has_the_turn() {
    let mut sim = Sim::new(Limits { prefill_tokens: 64, ..limits(1000) });
    for key in 0..4 {
        let mut request = prompted(0, 400, 1);
        request.prompt.extend(prompted(1 + key, 8, 1).prompt);
        sim.submit_for(owner(key, 1, 0), request);
    }
    let rows = (0..40).flat_map(|_| sim.step()).map(|(_, rows)| rows.len());
    assert_eq!(rows.sum::<usize>(), 400 + 4 * 8);
}

#[test]
fn pooling_inputs_are_shared_by_weight_however_many_calls_a_key_has() {
    let mut scheduler =
        Scheduler::new(Limits { prefill_tokens: 200, ..limits(0) }.of_batches(), Speculation::default());
    let inputs = |len: usize| vec![PoolingInput { tokens: vec![0; len], ..PoolingInput::default() }; 500];
    (0..10).for_each(|call| scheduler.submit_pooling(call, owner(0, 1, call), inputs(50)));
    scheduler.submit_pooling(10, owner(1, 3, 10), inputs(10));
    let mut tokens = [0; 2];
    for _ in 0..20 {
        let step = scheduler.plan().unwrap();
        step.entries.iter().for_each(|entry| tokens[usize::from(entry.tokens.len() == 10)] += entry.tokens.len());
        let outcomes = step.entries.iter().map(|entry| (entry.sequence, Ok(Outcome::default()))).collect();
        scheduler.absorb(StepOutput { number: step.number, outcomes }, Duration::ZERO);
    }
    assert!((3 * tokens[0]).abs_diff(tokens[1]) <= 3 * 50 && tokens[0] > 800, "{tokens:?}");
}
